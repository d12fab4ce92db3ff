"""The first stage of reading a graph: the operations that keep the inputs apart.

Their tensors are NumPy arrays of `Column` objects. They tell which inputs are categories, with
which levels, and which may be empty.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from optworkers.counterfactual.models.column import (
    Column,
    Origin,
    cast,
    derived,
    impute,
    indicate,
    look_up,
)
from optworkers.counterfactual.models.readers.graph import (
    DTYPES,
    MAX_INPUTS,
    MAX_NEURONS,
    Graph,
    Operation,
    check_size,
)
from optworkers.counterfactual.models.readers.operators import MOVES
from optworkers.errors import InputError

# How exporters spell an empty cell among an encoder's categories, unless it is a stored level.
EMPTY_KEYS = ("", "nan", "None", "<NA>")
# What scikit-learn's imputer writes into an empty cell of text. Nobody can change to that.
DEFAULT_FILL = "missing_value"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide},
    **{"Neg": np.negative, "IsNaN": np.isnan, "IsInf": np.isinf, "Where": np.where},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Equal": np.equal},
    **{"Less": np.less, "Greater": np.greater},
    **{"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal},
}


class NotColumnwiseError(Exception):
    """The operation is left to the second stage."""


def is_columns(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def input_columns(graph: Graph) -> tuple[list[Origin], dict[str, np.ndarray]]:
    """The model's inputs, and each input tensor of the graph as columns of them."""
    check_size(sum(tensor.width for tensor in graph.inputs), MAX_INPUTS, "inputs")
    dtypes = [tensor.dtype for tensor in graph.inputs for _ in range(tensor.width)]
    stored_levels, origins = graph.metadata.feature_levels, []
    columns: list[Column] = []
    names, skipped = _feature_names(graph, len(dtypes))
    for position, name in enumerate(names):
        dtype, levels = dtypes[len(columns)], stored_levels.get(name or "", ())
        is_one_hot = bool(levels) and skipped is not None
        origin = Origin(position, name, np.dtype(np.int64) if is_one_hot else dtype)
        origin.levels = {level: level if dtype.kind == "U" else k for k, level in enumerate(levels)}
        origin.has_stored_levels = bool(levels)
        origin.empty = np.nan if origin.dtype.kind == "f" else None
        origins.append(origin)
        cell = Column.of(origin)
        if is_one_hot:
            flags = [_lookup(cell, partial(indicate, level=k)) for k in range(len(levels))]
            columns += [_lookup(flag, partial(cast, dtype=dtype)) for flag in flags[skipped:]]
        else:
            columns.append(cell)
    ends = np.cumsum([tensor.width for tensor in graph.inputs])
    parts = zip(graph.inputs, np.split(np.array(columns, object), ends[:-1]), strict=False)
    return origins, {tensor.name: part.reshape(tensor.shape) for tensor, part in parts}


def _feature_names(graph: Graph, width: int) -> tuple[Sequence[str | None], int | None]:
    """The names; and if the stored categories come one-hot, how many levels of each are dropped."""
    names, levels = graph.metadata.feature_names, graph.metadata.feature_levels
    for name, own in levels.items():
        if name not in (names or ()) or not 0 < len(own) == len(set(own)):
            raise InputError(
                f"its `feature_levels` do not fit {name!r}. Each key must be one of the "
                "`feature_names`, with a list of different levels."
            )
    if names is None:
        own = tuple(tensor.name for tensor in graph.inputs)
        are_features = len(own) == width > 1 and not any("::" in str(name) for name in own)
        return own if are_features else [None] * width, None
    one_hot = len(names) + sum(len(own) - 1 for own in levels.values())
    layouts = {one_hot - len(levels): 1, one_hot: 0, len(names): None}
    if len(set(names)) < len(names) or width not in layouts:
        filled = f", which fill {one_hot} one-hot," if levels else ""
        raise InputError(
            f"its `feature_names` hold {len(set(names))} different names{filled} for {width} "
            "inputs. Store one name for each input, or each category's `feature_levels`."
        )
    return names, layouts[width]


def apply_columnwise(operation: Operation, arguments: list[Any], before_trees: bool) -> Any:
    """The operation's results, where one of its arguments is columns."""
    operator, attributes = operation.operator, operation.attributes
    each = partial(_each, str(operation))
    if operator in MOVES and not (operator == "Gather" and is_columns(arguments[1])):
        data = len(arguments) if operator in ("Concat", "FeatureVectorizer") else 1
        if any(map(is_columns, arguments[data:])):
            raise NotColumnwiseError
        moved = MOVES[operator](
            *map(_as_columns, arguments[:data]), *arguments[data:], **attributes
        )
        is_cast = operator == "FeatureVectorizer"
        return each(partial(cast, dtype=DTYPES[1]), moved) if is_cast else moved
    x = arguments[0]
    match operator:
        case "Div" if dtype_of(x).kind != "f":
            raise NotColumnwiseError
        case _ if operator in ELEMENTWISE and not attributes:
            return each(ELEMENTWISE[operator], *arguments)
        case "Cast" if "U" not in (DTYPES[attributes["to"]].kind, dtype_of(x).kind):
            return each(partial(cast, dtype=DTYPES[attributes["to"]]), x)
        case "Cast" if DTYPES[attributes["to"]].kind == dtype_of(x).kind:
            return x
        case "Scaler":
            # The runtime takes an integer as a float32, and rounds a double only at the end.
            x = x if dtype_of(x).kind == "f" else each(partial(cast, dtype=DTYPES[1]), x)
            centred = each(np.subtract, x, attributes.get("offset", np.float32(0)))
            scaled = each(np.multiply, centred, attributes.get("scale", np.float32(1)))
            return each(partial(cast, dtype=DTYPES[1]), scaled)
        case "Imputer":
            return _imputed(each, x, **attributes)
        case "Binarizer":
            above = each(np.greater, x, attributes.get("threshold", np.float32(0)))
            return each(partial(cast, dtype=dtype_of(x)), above)
        case "Clip" if before_trees and not attributes:
            for function, limit in zip((np.maximum, np.minimum), arguments[1:], strict=False):
                x = x if limit is None else each(function, x, limit)
            return x
        case "Max" | "Min" if before_trees:
            return reduce(partial(each, np.maximum if operator == "Max" else np.minimum), arguments)
    return _encoded(operation, *arguments)


def dtype_of(tensor: np.ndarray) -> np.dtype:
    return tensor.flat[0].dtype if is_columns(tensor) else tensor.dtype


def _imputed(each: Callable[..., Any], x: np.ndarray, **attributes: Any) -> np.ndarray:
    kind = "float" if dtype_of(x).kind == "f" else "int64"
    fills = attributes[f"imputed_value_{kind}s"]
    marker = attributes.get(f"replaced_value_{kind}", 0)
    if np.isnan(marker):
        return each(impute, x, fills)
    return each(np.where, each(np.equal, x, np.asarray(marker)), fills, x)


def _encoded(operation: Operation, x: np.ndarray, *others: Any) -> np.ndarray:
    """An encoder or an embedding: a table over the levels of each column that it is given."""
    attributes = operation.attributes
    tables: list[Callable[..., Any]]
    match operation.operator:
        case "LabelEncoder" if any(name.startswith("keys_") for name in attributes):
            keys, table = (np.asarray(_by_prefix(attributes, p)) for p in ("keys_", "values_"))
            kind = {"U": "string", "f": "float"}.get(table.dtype.kind, "int64")
            usual = {"string": "_Unused", "float": np.float32(0), "int64": -1}[kind]
            default = attributes.get("default_tensor", attributes.get(f"default_{kind}", usual))
            tables = [partial(look_up, keys=keys, table=table, default=np.ravel(default)[0])]
            shape = x.shape
        case "OneHotEncoder":
            keys = np.asarray(_by_prefix(attributes, "cats_"))
            tables, shape = [partial(indicate, level=key) for key in keys], (*x.shape, len(keys))
        case "OneHot" if attributes.get("axis", -1) == -1 and others[1].tolist() == [0, 1]:
            keys = np.arange(int(others[0].item()))
            tables, shape = [partial(indicate, level=key) for key in keys], (*x.shape, len(keys))
        case "Gather" if not is_columns(x) and attributes.get("axis", 0) == 0:
            embedding, x = x, others[0]
            keys, shape = np.arange(len(embedding)), x.shape + embedding.shape[1:]
            by_dimension = embedding.reshape(len(keys), -1).T
            tables = [partial(look_up, keys=keys, table=t, default=np.nan) for t in by_dimension]
        case _:
            raise NotColumnwiseError
    check_size(x.size * len(tables), MAX_NEURONS, "values in one layer")
    for column in x.flat:
        if column.origin and column.is_cell:
            _note_levels(column.origin, keys)
    cause = f"{operation} looks up a value that is computed from a number"
    encoded = [_lookup(column, table, cause) for column in x.flat for table in tables]
    return np.array(encoded, object).reshape(shape)


def _by_prefix(attributes: dict[str, Any], prefix: str) -> Any:
    (value,) = (value for name, value in attributes.items() if name.startswith(prefix))
    return value


def _note_levels(origin: Origin, keys: np.ndarray) -> None:
    known, imputes = set(origin.levels.values()), origin.empty is not None
    for key in keys.tolist():
        if str(key) in EMPTY_KEYS and key not in known:
            origin.empty = key if origin.empty is None else origin.empty
        elif not (origin.has_stored_levels or key in known or (key == DEFAULT_FILL and imputes)):
            is_whole = not isinstance(key, str) and float(key).is_integer()
            origin.levels[str(int(key) if is_whole else keys.dtype.type(key))] = key


def _lookup(column: Column, table: Callable[..., Any], cause: str = "") -> Column:
    if column.origin is None:
        return Column.constant(table(column.fixed))
    return Column(column.origin, table, (column,), cause=column.cause or cause)


def _as_columns(tensor: Any) -> np.ndarray:
    if is_columns(tensor):
        return tensor
    return np.array([Column.constant(x) for x in np.ravel(tensor)], object).reshape(
        np.shape(tensor)
    )


def _each(label: str, function: Callable[..., Any], *tensors: Any) -> np.ndarray:
    shape = np.broadcast_shapes(*map(np.shape, tensors))
    if np.prod(shape) > MAX_NEURONS:
        raise NotColumnwiseError
    operands = list(np.broadcast(*map(_as_columns, tensors)))
    if any(len({column.origin for column in each} - {None}) > 1 for each in operands):
        raise NotColumnwiseError
    return np.array([derived(label, function, each) for each in operands], object).reshape(shape)
