"""Steps that bend each number by an increasing function."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.fitted.numbers import (
    Columns,
    applied,
    in_precision_of,
    is_asked,
    scale,
    table_column,
    type_of,
)
from optworkers.counterfactual.models.structure import Unreadable

TINY = float(np.finfo(np.float32).tiny)
# Increasing functions, each with its formula if it has one, and the least value that it takes.
FUNCTIONS: dict[Any, tuple[str, float]] = {
    np.log1p: ("log1p({x})", -1 + 2.0**-24),
    np.log: ("log({x})", TINY),
    np.log2: (f"log({{x}}) / {np.log(2)}", TINY),
    np.log10: (f"log({{x}}) / {np.log(10)}", TINY),
    np.sqrt: ("sqrt({x})", 0),
    np.exp: ("exp({x})", -np.inf),
    np.expm1: ("exp({x}) - 1", -np.inf),
    **dict.fromkeys([np.cbrt, np.arcsinh, np.tanh, np.arctan], ("", -np.inf)),
}
SYMMETRIC = (np.add, np.multiply, np.maximum, np.minimum)


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for a table in the user's function, which may do only what keeps columns apart."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **keys: Any) -> "Traced":
        first, *constants = operands[
            :: -1 if function in SYMMETRIC and operands[0] is not self else 1
        ]
        if (
            method != "__call__"
            or keys
            or first is not self
            or not all(isinstance(x, Real) for x in constants)
        ):
            raise TypeError("it mixes columns")
        if function in (*SYMMETRIC, np.subtract, np.divide):
            return Traced(
                _each_curved(self.columns, lambda _, x: applied(function, [x], *constants)[0])
            )

        def one(_: int, column: Column) -> Column:
            # NumPy takes the logarithm of a short integer in a short float.
            narrow = column.cast(np.result_type(type_of(column), np.float16))
            return curved(narrow, function, function.__name__, *FUNCTIONS[function])

        return Traced(_each_curved(self.columns, one))

    def clip(self, lower: Any = None, upper: Any = None, out: None = None) -> Any:
        clipped: Any = self if lower is None else np.maximum(self, lower)  # type: ignore[call-overload]
        return clipped if upper is None else np.minimum(clipped, upper)

    def astype(self, dtype: Any) -> "Traced":
        if dtype in (str, object, "str", "category"):  # an encoder follows
            return self
        if np.dtype(dtype).kind != "f":
            raise TypeError("it rounds")
        return Traced([x if x.origin is None else x.cast(dtype) for x in self.columns])


def through_function(step: Any, columns: Columns) -> Columns | None:
    """None if a FunctionTransformer does more than clip, scale or bend each column."""
    checks_only = getattr(getattr(step.func, "func", None), "__name__", "") == "check_array"
    if step.func is None or checks_only:
        return columns
    with suppress(Exception):
        given = in_precision_of(step, columns) if step.validate else columns
        return list(step.func(Traced(given), **(step.kw_args or {})).columns)
    return None


def log_one(step: Any, name: Any, column: Column) -> Column:
    function: Any = np.log if step.base == "e" else np.log10
    return function(Traced([column])).columns[0]


def power_one(step: Any, name: Any, column: Column) -> Column:
    is_box_cox = "BoxCox" in type(step).__name__
    return _each_curved(
        [column], lambda _, x: _with_lambda(step, x, step.lambda_dict_[name], is_box_cox)
    )[0]


def power_all(step: Any, columns: Columns) -> Columns:
    def one(at: int, column: Column) -> Column:
        return _with_lambda(step, column, step.lambdas_[at], step.method == "box-cox")

    columns = _each_curved(in_precision_of(step, columns), one)
    return scale(step._scaler, columns) if step.standardize else columns


def quantiles(step: Any, columns: Columns) -> Columns:
    def one(at: int, column: Column) -> Column:
        alone = copy(step)
        vars(alone).pop("feature_names_in_", None)
        alone.quantiles_, alone.n_features_in_ = step.quantiles_[:, [at]], 1
        return column.curved(partial(_transformed, alone), type(step).__name__)

    return _each_curved(in_precision_of(step, columns), one)


def curved(column: Column, function: Any, name: str, formula: str, lowest: float) -> Column:
    """After an increasing function that is defined from `lowest` on."""
    own, line = table_column(column), column.line
    if column.fixed is not None:  # it only flags empty cells
        return column.then(function)
    if own and lowest > -np.inf:
        if line is None or column.bend or line.slope <= 0:
            raise Unreadable("follows another curve, and is not defined for all numbers")
        if line.low < lowest:
            own.lowest = max(own.lowest, float((lowest - line.intercept) / line.slope))
    return column.curved(partial(_within_domain, function, lowest), name, formula)


def _with_lambda(step: Any, column: Column, power: Any, is_box_cox: bool) -> Column:
    from scipy import special, stats

    function, formula, lowest = special.boxcox, _power_formula("{x}", power), TINY
    if not is_box_cox:
        function, lowest = stats.yeojohnson, -np.inf
        formula = _power_formula("(1 + max({x}, 0))", power)
        formula += " - " + _power_formula("(1 - min({x}, 0))", 2 - power)
    powered = partial(_with_power, function, power)
    return curved(column, powered, type(step).__name__, formula, lowest).cast(column.dtype)


def _each_curved(columns: Columns, one: Callable[[int, Column], Column]) -> Columns:
    if any(column.origin is None and column.cause for column in columns):
        raise Unreadable("bends a mixture of columns")
    return [x if is_asked(x) else one(at, x) for at, x in enumerate(columns)]


def _power_formula(base: str, power: float) -> str:
    return (
        f"({base} ** ({float(power)!r}) - 1) / ({float(power)!r})"
        if abs(power) > 1e-9
        else f"log({base})"
    )


# The functions that columns are made of. They are here so that they pickle.


def _within_domain(function: Callable[..., Any], lowest: float, values: Any) -> Any:
    return function(np.maximum(values, lowest))


def _with_power(function: Callable[..., Any], power: Any, values: Any) -> Any:
    return function(values, power)


def _transformed(step: Any, values: Any) -> Any:
    largest = np.finfo(values.dtype).max
    return np.ravel(step.transform(values.clip(-largest, largest)[:, None]))
