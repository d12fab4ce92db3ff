"""Runs one output of an ONNX model in onnxruntime, which is the judge of every answer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.reading import Judge, JudgeError

# More rows at once are no faster, and a wide layer's values for all of them are held in memory.
BATCH_ROWS = 1024


class Feed(NamedTuple):
    """One input tensor of the graph."""

    name: str
    shape: tuple[int, ...]  # a leading -1 is the batch axis
    dtype: np.dtype
    columns: tuple[Column, ...] | slice  # a slice where it takes those cells as they are

    def tensor(self, cells: Floats) -> np.ndarray:
        if isinstance(self.columns, slice):
            values = cells[:, self.columns]
        else:
            parts = (c.raw(cells[:, c.source or 0]) for c in self.columns)
            values = np.column_stack([np.broadcast_to(part, len(cells)) for part in parts])
        with np.errstate(over="ignore"):
            return values.astype(self.dtype, order="C").reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Runtime(Judge):
    content: bytes
    output: str  # the only one of that graph
    feeds: tuple[Feed, ...]
    position: int  # of the output, in the file
    fixed_rows: int = 0  # the size of batch that the graph insists on, if any

    def predict(self, cells: Floats) -> Floats:
        size, outputs = self.fixed_rows or BATCH_ROWS, []
        for start in range(0, len(cells), size):
            batch = cells[start : start + size]
            if len(batch) < self.fixed_rows:
                batch = np.resize(batch, (size, cells.shape[1]))
            try:
                (output,) = self._session.run(None, {f.name: f.tensor(batch) for f in self.feeds})
                outputs.append(output.reshape(len(batch), -1))
            except Exception as error:  # onnxruntime's errors have no base of their own
                raise JudgeError(f"onnxruntime cannot run it: {error}") from error
        return np.concatenate(outputs, dtype=np.float64)[: len(cells)]

    @cached_property
    def _session(self) -> Any:
        return open_session(self.content)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_session"}


def open_session(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # its faults reach us as exceptions
    return onnxruntime.InferenceSession(
        content, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
