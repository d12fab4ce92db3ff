"""`project` as a PyTorch layer. Needs the extra `torch`.

The projection is piecewise linear, so every derivative of it is a product with one Jacobian, from
the right (`jvp`) or from the left (`vjp`), and each of those two is the other's derivative. All
three are registered operators, which `torch.func`, `torch.compile` and `torch.export` need.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from optworkers._util.lazy import needs_extra

with needs_extra("torch", "The projection layer"):
    import torch
    from torch import Tensor

from optworkers.errors import InputError
from optworkers.io.frames import as_doubles
from optworkers.projection import operators
from optworkers.projection.derivatives import as_rows, with_batch
from optworkers.projection.limits import Library, gather_limits
from optworkers.projection.projector import Method, Projector
from optworkers.projection.tree import Tree

_EXACT_ENOUGH = (torch.float32, torch.float64)


class Projection(torch.nn.Module):
    """Makes proposals (..., k) feasible. It is differentiable by them, the total and the bounds.

    The options are those of `project`. With `round`, derivatives are those of the unrounded point.
    The work is done on the CPU, and results return to the device of the proposals. Proposals of
    less than single precision get float32 results, since their own type cannot hold the answer.
    """

    def __init__(
        self,
        tree: Tree,
        method: Method = "greedy",
        *,
        group_columns: bool = False,
        round: bool = False,
    ) -> None:
        super().__init__()
        self.projector = Projector(tree, method, group_columns, round)
        self.text = operators.to_text(self.projector)

    def forward(self, y: Tensor, total: Any = None, *, low: Any = None, high: Any = None) -> Tensor:
        if not (isinstance(y, Tensor) and y.is_floating_point()):
            raise InputError("`y` must be a floating-point tensor")
        if not y.is_cpu:
            return self.forward(y.cpu(), total, low=low, high=high).to(y.device)
        if y.dtype not in _EXACT_ENOUGH:
            y = y.float()
        projector, batch, is_eager = self.projector, tuple(y.shape[:-1]), _is_eager(y)
        projector.check_shape(y.shape)
        limits: Any
        if is_eager and low is None and high is None and not isinstance(total, Tensor):
            limits, ranged = projector.limits(batch, total, None, None)
        else:
            limits, ranged = gather_limits(_TORCH, projector.tree, batch, total, low, high)
        if is_eager:
            return _ProjectEagerly.apply(y, limits, (self, ranged))
        limits = torch.as_tensor(limits).expand(*batch, -1)
        return torch.ops.optworkers.project(y, limits, self.text, ranged)[0]

    def extra_repr(self) -> str:
        return f"{self.projector.tree}, {self.projector.method}"


def _as_doubles(values: Any, argument: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu().double()
    if isinstance(values, list | tuple) and any(isinstance(value, Tensor) for value in values):
        return torch.stack([_as_doubles(value, argument) for value in values])
    if not torch.compiler.is_compiling():
        values = as_doubles(values, argument).copy()
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


_TORCH = Library.of(torch, _as_doubles)


def _is_eager(tensor: Tensor) -> bool:
    """Whether the tensor holds its own numbers, and nothing is tracing or transforming the call."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or not torch._C._has_storage(tensor)
    )


class _ProjectEagerly(torch.autograd.Function):
    """Calls the kernels directly. Through the operators, a training step takes up to three times as
    long (`benchmarks.projection relu`)."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, limits: Any, constants: tuple[Projection, bool]) -> Tensor:
        ctx.layer, ranged = constants
        ctx.limits_shape = limits.shape
        limits = limits.numpy(force=True) if isinstance(limits, Tensor) else limits
        projected = ctx.layer.projector(y.contiguous().numpy(), limits, ranged)
        ctx.derivatives = projected.derivatives
        return torch.from_numpy(projected.allocation)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        needs_limits, batch = ctx.needs_input_grad[1], ctx.derivatives.batch_shape
        count = ctx.limits_shape[-1] if needs_limits else 1
        # A gradient that carries a tangent, or that will be differentiated, must stay a tensor.
        if torch.is_grad_enabled() or not _is_eager(upstream) or _has_tangent(upstream):
            by_proposal, by_limit = torch.ops.optworkers.vjp(
                _codes(ctx), upstream, ctx.layer.text, count
            )
        else:
            rows = ctx.derivatives.pull_back(as_rows(upstream.contiguous().numpy()), count)
            by_proposal = torch.from_numpy(with_batch(rows[0], batch))
            by_limit = torch.from_numpy(with_batch(rows[1], batch)) if needs_limits else None
        return by_proposal, by_limit.sum_to_size(ctx.limits_shape) if needs_limits else None, None

    @staticmethod
    def jvp(ctx: Any, y: Tensor, limits: Tensor | None, _: None) -> Tensor:
        limits = torch.zeros(1, dtype=torch.float64) if limits is None else limits
        return torch.ops.optworkers.jvp(
            _codes(ctx), y, limits.expand(*y.shape[:-1], -1), ctx.layer.text
        )


def _has_tangent(tensor: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _codes(ctx: Any) -> Tensor:
    return torch.from_numpy(with_batch(ctx.derivatives.codes(), ctx.derivatives.batch_shape))


class _Operator(torch.autograd.Function):
    """An operator's schema, its results' shapes (`fake`) and its derivatives."""

    schema: str

    @classmethod
    def vmap(cls, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> Any:
        """The mapped axis becomes one more leading axis of every tensor."""

        def leading(argument: Any, axis: int | None) -> Any:
            if axis is not None:
                return argument.movedim(axis, 0)
            is_tensor = isinstance(argument, Tensor)
            return argument.expand(info.batch_size, *argument.shape) if is_tensor else argument

        found = cls.apply(*map(leading, arguments, axes))
        return found, (0, 0) if isinstance(found, tuple) else 0


class _Project(_Operator):
    schema = "(Tensor y, Tensor limits, str projector, bool ranged) -> (Tensor, Tensor)"

    @staticmethod
    def forward(y: Tensor, limits: Tensor, text: str, ranged: bool) -> tuple[Tensor, Tensor]:
        return _undifferentiated(torch.ops.optworkers.project, y, limits, text, ranged)

    @staticmethod
    def fake(y: Tensor, limits: Tensor, text: str, ranged: bool) -> tuple[Tensor, Tensor]:
        tree = operators.from_text(text).tree
        return _empty(y, len(tree.leaf_names), y.dtype), _empty(y, len(tree.names), torch.uint8)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, output[1], inputs[2], inputs[1].shape[-1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> Any:
        return *_vjp(ctx, upstream), None, None

    @staticmethod
    def jvp(ctx: Any, y: Tensor, limits: Tensor, *_: None) -> Any:
        return _jvp(ctx, y, limits), None


class _Jvp(_Operator):
    schema = "(Tensor codes, Tensor y, Tensor limits, str projector) -> Tensor"

    @staticmethod
    def forward(codes: Tensor, y: Tensor, limits: Tensor, text: str) -> Tensor:
        return _undifferentiated(torch.ops.optworkers.jvp, codes, y, limits, text)

    @staticmethod
    def fake(codes: Tensor, y: Tensor, limits: Tensor, text: str) -> Tensor:
        return _empty(y, operators.from_text(text).leaves, y.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, inputs[0], inputs[3], inputs[2].shape[-1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return None, *_vjp(ctx, upstream), None

    @staticmethod
    def jvp(ctx: Any, codes: None, y: Tensor, limits: Tensor, text: None) -> Any:
        return _jvp(ctx, y, limits)


class _Vjp(_Operator):
    schema = "(Tensor codes, Tensor upstream, str projector, SymInt limits) -> (Tensor, Tensor)"

    @staticmethod
    def forward(codes: Tensor, upstream: Tensor, text: str, count: int) -> tuple[Tensor, Tensor]:
        return _undifferentiated(torch.ops.optworkers.vjp, codes, upstream, text, count)

    @staticmethod
    def fake(codes: Tensor, upstream: Tensor, text: str, count: int) -> tuple[Tensor, Tensor]:
        width = operators.from_text(text).width
        return _empty(upstream, width, upstream.dtype), _empty(upstream, count, torch.float64)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, inputs[0], inputs[2], inputs[3])

    @staticmethod
    def backward(ctx: Any, y: Tensor, limits: Tensor) -> Any:
        return None, _jvp(ctx, y, limits), None, None

    @staticmethod
    def jvp(ctx: Any, codes: None, upstream: Tensor, *_: None) -> Any:
        return _vjp(ctx, upstream)


def _remember(ctx: Any, codes: Tensor, text: str, limit_count: int) -> None:
    ctx.save_for_backward(codes)
    ctx.save_for_forward(codes)
    ctx.text, ctx.limit_count = text, limit_count


def _jvp(ctx: Any, y: Tensor, limits: Tensor) -> Tensor:
    return torch.ops.optworkers.jvp(*ctx.saved_tensors, y, limits, ctx.text)


def _vjp(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.optworkers.vjp(*ctx.saved_tensors, upstream, ctx.text, ctx.limit_count)


def _empty(rows: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], columns), dtype=dtype)


def _on_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
    found = function(
        *(each.numpy(force=True) if isinstance(each, Tensor) else each for each in arguments)
    )
    return (
        tuple(map(torch.from_numpy, found)) if isinstance(found, tuple) else torch.from_numpy(found)
    )


def _undifferentiated(operator: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def _register(name: str, rules: Any, function: Callable[..., Any]) -> None:
    """`register_autograd` would give zeros in forward mode, and fail under `torch.func`.

    So the operator applies an autograd function, and under `torch.func` does so before any
    transform.
    """
    _LIBRARY.define(name + rules.schema)
    _LIBRARY.impl(name, partial(_on_arrays, function), "CPU")
    torch.library.register_fake(f"optworkers::{name}", rules.fake, lib=_LIBRARY)
    for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(name, rules.apply, key)


_LIBRARY = torch.library.Library("optworkers", "DEF")
_register("project", _Project, operators.solve)
_register("jvp", _Jvp, operators.push_forward)
_register("vjp", _Vjp, operators.pull_back)
