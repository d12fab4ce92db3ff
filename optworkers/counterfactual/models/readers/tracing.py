"""Follows one row through a graph, to find each output as a function of the inputs.

The first stage is the preprocessing, in `columnwise`. The second starts from those columns, or
from the sums of the trees that read them, and keeps each tensor as an `Affine`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from optworkers.counterfactual.models.column import Column, Origin
from optworkers.counterfactual.models.ensembles.onnx_operators import read_tree_operator
from optworkers.counterfactual.models.inputs import ModelInput, space_of
from optworkers.counterfactual.models.readers.affine import Affine, NotAffineError, Variables
from optworkers.counterfactual.models.readers.causes import unsupported
from optworkers.counterfactual.models.readers.columnwise import (
    NotColumnwiseError,
    apply_columnwise,
    dtype_of,
    input_columns,
    is_columns,
)
from optworkers.counterfactual.models.readers.graph import (
    DTYPES,
    MAX_INPUTS,
    TREE_OPERATORS,
    Graph,
    Operation,
    check_size,
)
from optworkers.counterfactual.models.readers.operators import MOVES, OPERATORS, after_trees
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.errors import InputError

CODES = {dtype: code for code, dtype in DTYPES.items()}
RETURN_FLOAT32 = ("Scaler", "LinearRegressor", "LinearClassifier", "Normalizer", *TREE_OPERATORS)


class Trace:
    """`outputs` holds an `Affine` for each, or the exception that stands in its way."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        origins, self.input_tensors = input_columns(graph)
        self.trees: Any = None
        self.tree_columns: list[Column] = []
        self._values: dict[str, Any] = graph.constants | self.input_tensors
        self._dtypes = {tensor.name: tensor.dtype for tensor in graph.inputs}  # of what varies
        operations = graph.leading_to(graph.outputs)
        self._tree_operations = [op for op in operations if op.operator in TREE_OPERATORS]
        later = [operation for operation in operations if not self._in_first_stage(operation)]
        self._settle_inputs(origins, later)
        last_reader = {name: operation for operation in later for name in operation.inputs}
        for operation in later:
            with self._keeping_faults(operation):
                self._in_second_stage(operation)
            for name in set(operation.inputs).difference(graph.outputs):
                if last_reader[name] is operation:
                    self._values.pop(name, None)
        self.outputs = {name: self._output(name) for name in graph.outputs}

    def precision(self, output: str) -> np.dtype:
        """The coarsest type of number that an output is computed in."""
        operations = self.graph.leading_to([output])
        names = {output, *(name for operation in operations for name in operation.inputs)}
        floats = [t for name, t in self._dtypes.items() if name in names and t.kind == "f"]
        return min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32))

    def _in_first_stage(self, operation: Operation) -> bool:
        if not all(name in self._values for name in operation.inputs if name):
            return False
        with suppress(NotColumnwiseError), self._keeping_faults(operation):
            operation, arguments = self._arguments(operation)
            if any(map(is_columns, arguments)):
                results = apply_columnwise(operation, arguments, bool(self._tree_operations))
            else:
                results = _on_constants(operation, arguments)
            self._store(operation, results)
        return operation.outputs[0] in self._values

    def _settle_inputs(self, origins: list[Origin], later: list[Operation]) -> None:
        read = dict.fromkeys([*(name for op in later for name in op.inputs), *self.graph.outputs])
        tensors = filter(is_columns, map(self._value, read))
        columns = [column for tensor in tensors for column in tensor.flat if column.origin]
        used = {column.origin for column in columns}
        # The trees of a library that knows no missing values send them all one way.
        takes_nan = self.graph.metadata.producer in ("CatBoost", "OnnxMLTools") or any(
            np.any(operation.attributes.get("nodes_missing_value_tracks_true", 0))
            for operation in self._tree_operations
        )
        stored = self.graph.metadata.accepts_empty
        refusing = {o for o in origins if o.empty is None or o not in used}
        if stored is not None:
            refusing |= {o for o in origins if (o.name or f"input::{o.position}") not in stored}
        for column in columns:
            if column.origin in refusing or ((takes_nan or stored) and self._tree_operations):
                continue
            if np.isnan(column(np.array([np.nan]))).all():
                refusing.add(column.origin)
        # Text that the model never reads has no levels, so it is no input of ours.
        self.origins = [o for o in origins if o.levels or o.dtype.kind != "U" or o in used]
        for position, origin in enumerate(self.origins):
            origin.position = position
        self.inputs = tuple(self._input(origin, origin not in refusing) for origin in self.origins)
        self._space = space_of(self.inputs)
        check_size(self._space.n_inputs, MAX_INPUTS, "inputs")
        self._variables = Variables(self._space.n_inputs, len(self._space.may_be_empty))

    def _input(self, origin: Origin, accepts_empty: bool) -> ModelInput:
        metadata, name = self.graph.metadata, origin.name
        is_whole = origin.dtype.kind in "iub" and not origin.levels
        own = ModelInput(name, tuple(origin.levels), is_whole, accepts_empty)
        is_narrow = origin.dtype.itemsize < 4 and not origin.levels and origin.dtype.kind != "U"
        details = metadata.feature_details.get(name or f"input::{origin.position}", {})
        return own._replace(
            seen_whole=name in metadata.integer_features,
            is_pandas_category=bool(details.get("is_pandas_category")),
            blanks=tuple(details.get("blanks", ())),
            dtype=np.dtype(details.get("dtype", origin.dtype)).name
            * (is_narrow or "dtype" in details),
            lowest=float(details.get("lowest", -np.inf)),
        )

    def _in_second_stage(self, operation: Operation) -> None:
        operation, arguments = self._arguments(operation)
        if operation.operator in TREE_OPERATORS:
            self._dtypes[operation.outputs[-1]] = np.dtype(np.float32)
            sums = self._read_trees(operation, arguments[0])
            self._store(operation, (None, sums)[-len(operation.outputs) :])
            return
        if all(x is None or (isinstance(x, np.ndarray) and not is_columns(x)) for x in arguments):
            self._store(operation, _on_constants(operation, arguments))
            return
        if operation.operator not in OPERATORS:
            raise unsupported(operation, self.graph)
        self._note_type(operation)
        self._variables.current_node = str(operation)
        operands = [self._operand(argument, operation) for argument in arguments]
        self._store(operation, OPERATORS[operation.operator](*operands, **operation.attributes))

    def _read_trees(self, operation: Operation, columns: Any) -> Affine:
        if len(self._tree_operations) > 1:
            raise NotAffineError("is one of several ensembles")
        for column in columns.flat:
            if not (column.is_monotone or column.origin.levels):
                raise Unreadable(column.cause or f"{operation} reads a column that is not monotone")
        self.trees = read_tree_operator(operation.operator, operation.attributes)
        self.tree_columns = list(columns.flat)
        self._variables = Variables(self.trees.n_outputs, current_node=str(operation))
        return after_trees(self._variables.tensor(0, (1, self.trees.n_outputs)), operation)

    def _note_type(self, operation: Operation) -> None:
        """Refuses arithmetic that would round to whole numbers."""
        given = next(self._dtypes[name] for name in operation.inputs[::-1] if name in self._dtypes)
        dtype = DTYPES[operation.attributes["to"]] if operation.operator == "Cast" else given
        dtype = np.dtype(np.float32) if operation.operator in RETURN_FLOAT32 else dtype
        is_narrower = given.kind == "f" or dtype.itemsize < min(given.itemsize, 4)
        if dtype.kind != "f" and (is_narrower or operation.operator in ("Div", "ReduceMean")):
            raise NotAffineError("rounds a value that depends on the input")
        self._dtypes.update(dict.fromkeys(operation.outputs, dtype))

    def _arguments(self, operation: Operation) -> tuple[Operation, list[Any]]:
        """Also rewrites CastLike as the Cast that it is."""
        values = [self._value(name) if name else None for name in operation.inputs]
        if error := next((value for value in values if isinstance(value, Exception)), None):
            raise error
        if operation.operator != "CastLike":
            return operation, values
        like = operation.inputs[1]
        dtype = self._dtypes[like] if like in self._dtypes else dtype_of(self._values[like])
        cast = Operation("Cast", operation.inputs[:1], operation.outputs, {"to": CODES[dtype]})
        return cast._replace(name=operation.name), values[:1]

    def _operand(self, value: Any, operation: Operation) -> Any:
        if not is_columns(value):
            is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            return value.astype(np.float64) if is_float else value
        if self._tree_operations:
            raise Unreadable(f"{operation} mixes the inputs before its trees, or goes around them")
        return self._lifted(value)

    def _lifted(self, tensor: np.ndarray) -> Affine:
        vector = self._variables.lifted(list(tensor.flat), self._space)
        return vector.take(vector.positions.reshape(tensor.shape))

    def _store(self, operation: Operation, results: Any) -> None:
        results = results if type(results) is tuple else (results,)
        for name, value in zip(operation.outputs, results, strict=False):
            if value is None:
                value = Unreadable(f"{operation} gives a predicted label, which is no amount")
            value = np.asarray(value) if isinstance(value, np.generic | Column) else value
            self._values[name] = value
            if is_columns(value) and value.size:
                self._dtypes[name] = dtype_of(value)

    def _value(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        return InputError(f"nothing in it computes {name!r}. Export the model again.")

    def _output(self, name: str) -> Any:
        value = self._value(name)
        try:
            return self._lifted(value) if is_columns(value) and not self.trees else value
        except Unreadable as error:
            return error

    @contextmanager
    def _keeping_faults(self, operation: Operation) -> Iterator[None]:
        """A fault is kept as the operation's value: it matters only if the output needs that."""
        try:
            with np.errstate(all="ignore"):
                yield
            return
        except (InputError, Unreadable) as error:
            fault = error.with_traceback(None)
        except NotAffineError as error:
            fault = unsupported(operation, self.graph, str(error))
        except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError) as error:
            fault = Unreadable(f"{operation} cannot be read: {error}")
        self._values.update(dict.fromkeys(operation.outputs, fault))


def _on_constants(operation: Operation, arguments: list[Any]) -> Any:
    if operation.operator in MOVES:
        return MOVES[operation.operator](*arguments, **operation.attributes)
    if operation.on_constants is None:  # a CastLike that was rewritten
        return arguments[0].astype(DTYPES[operation.attributes["to"]])
    return operation.on_constants(*arguments)
