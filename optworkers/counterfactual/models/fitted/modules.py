"""PyTorch modules that take tensors of (rows, inputs). Only an export can tell their structure."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.comparison import plain_rows
from optworkers.counterfactual.models.fitted.judges import in_words, quietly
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.readers.assembly import onnx_reading, unit_of
from optworkers.counterfactual.models.reading import Judge, JudgeError, Output, Reading
from optworkers.counterfactual.models.runtime import BATCH_ROWS, Feed, Runtime
from optworkers.counterfactual.models.writing import with_metadata
from optworkers.errors import InputError


class Names(NamedTuple):
    """What a module does not know of itself."""

    features: Sequence[str] | None = None
    levels: Mapping[str, Sequence[Any]] | None = None
    classes: Sequence[Any] | None = None


@dataclass(frozen=True, eq=False)
class ModuleJudge(Judge):
    module: torch.nn.Module
    feeds: tuple[Feed, ...]
    position: int  # among the tensors that it returns

    def predict(self, cells: Floats) -> Floats:
        try:
            batches = np.split(cells, range(BATCH_ROWS, len(cells), BATCH_ROWS))
            return np.vstack([self._predict(batch) for batch in batches])
        except Exception as error:
            raise JudgeError(f"its `forward` failed with {in_words(error)}") from error

    def _predict(self, cells: Floats) -> Floats:
        with torch.no_grad():
            results = self.module(*(torch.from_numpy(feed.tensor(cells)) for feed in self.feeds))
        results = list(results.values()) if isinstance(results, dict) else results
        result = results if isinstance(results, torch.Tensor) else results[self.position]
        return result.reshape(len(cells), -1).double().numpy()


def read_module(fitted: torch.nn.Module, example: Any, names: Names) -> Reading:
    try:
        return judged_by(fitted, onnx_reading(exported(fitted, example, names), None))
    except InputError as error:
        module = _for_inference(fitted)
        given = example if isinstance(example, tuple) else (_example_input(module, example, names),)
        feeds, width = [], 0
        for tensor in map(torch.Tensor.numpy, given):
            own = slice(width, width := width + tensor[0].size)
            feeds.append(Feed("", (-1, *tensor.shape[1:]), tensor.dtype, own))
        judge, inputs = ModuleJudge(module, tuple(feeds), 0), (ModelInput(),) * width
        numbers, reason = judge.predict(plain_rows(inputs, spread=True)), str(error).rstrip(".")
        return Reading(
            inputs, [Output(judge, "output", numbers.shape[1], unit_of(numbers), reason)]
        )


def judged_by(fitted: torch.nn.Module, reading: Reading) -> Reading:
    """The reading of a module's export, with the module in place of onnxruntime."""
    module, outputs = _for_inference(fitted), []
    for output in reading.outputs:
        assert isinstance(output.judge, Runtime)
        judge = ModuleJudge(module, output.judge.feeds, output.judge.position)
        outputs.append(output._replace(judge=judge))
    return reading._replace(outputs=outputs)


def run_module(fitted: torch.nn.Module, table: Any) -> Floats:
    """On what the steps of a pipeline give."""
    cells = np.asarray(table.toarray() if hasattr(table, "toarray") else table, float)
    dtype = torch.empty(0, dtype=_float_type(fitted)).numpy().dtype
    feed = Feed("", (-1, cells.shape[1]), dtype, slice(None))
    is_ready = not any(x.training for x in fitted.modules()) and all(
        x.is_cpu for x in fitted.parameters()
    )
    return ModuleJudge(fitted if is_ready else _for_inference(fitted), (feed,), 0).predict(cells)


def exported(fitted: torch.nn.Module, example: Any, names: Names) -> bytes:
    module, file = _for_inference(fitted), io.BytesIO()
    if not any(names):  # a module may know them, under the keys of the metadata
        keys = "feature_names", "feature_levels", "class_names"
        names = Names(*(getattr(module, key, None) for key in keys))
    inputs = example if isinstance(example, tuple) else (_example_input(module, example, names),)
    input_names = [f"input::{at}" if at else "input" for at in range(len(inputs))]
    try:
        # The tracing exporter takes milliseconds, where the default one takes seconds.
        with quietly():
            torch.onnx.export(
                module,
                inputs,
                file,  # type: ignore[arg-type]
                dynamo=False,
                input_names=input_names,
                output_names=["output"],
                dynamic_axes={name: {0: "rows"} for name in input_names},
            )
    except Exception as error:
        raise InputError(f"PyTorch cannot export it ({in_words(error)}).") from error
    proto = onnx.load_model_from_string(file.getvalue())
    return with_metadata(
        proto,
        feature_names=None if names.features is None else list(map(str, names.features)),
        feature_levels=names.levels
        and {key: list(map(str, own)) for key, own in names.levels.items()},
        class_names=None if names.classes is None else list(map(str, names.classes)),
        integer_features=getattr(module, "integer_features", None),
    )


def _for_inference(module: torch.nn.Module) -> torch.nn.Module:
    return deepcopy(module).cpu().eval()


def _float_type(module: torch.nn.Module) -> torch.dtype:
    floats = (weights.dtype for weights in module.parameters() if weights.is_floating_point())
    return next(floats, torch.float32)


def _example_input(module: torch.nn.Module, example: Any, names: Names) -> torch.Tensor:
    for width in _widths(module, example, names):
        inputs = torch.zeros(2, width, dtype=_float_type(module))
        with suppress(RuntimeError, IndexError, ValueError, TypeError), torch.no_grad():
            module(inputs)
            return inputs
    raise InputError(
        "it does not take one tensor of (rows, inputs), of any width that we can tell. Give "
        "`load_model` or `save_model` an `example`: a tuple of the tensors that it takes."
    )


def _widths(module: torch.nn.Module, example: Any, names: Names) -> Iterator[int]:
    """How many inputs it may have, likeliest first. Embeddings hide that from the weights."""
    embeds = any(isinstance(layer, torch.nn.Embedding) for layer in module.modules())
    if names.features is not None:
        levels = (names.levels or {}).values()
        one_hot = len(names.features) + sum(len(own) - 1 for own in levels)
        yield from () if embeds else (one_hot, one_hot - len(levels))
        yield len(names.features)
    if not embeds:
        yield from (weights.shape[-1] for weights in module.parameters() if weights.ndim == 2)
    yield from getattr(example, "shape", ())[-1:]
