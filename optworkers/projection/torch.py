"""`project` as a PyTorch layer. Needs the extra `torch`.

Every derivative of the projection is made of products with its Jacobian, from the right (`jvp`) or
from the left (`vjp`), and each of those two is the other's derivative. All three are registered
operators, which `torch.func`, `torch.compile` and `torch.export` need.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from optworkers._util.lazy import needs_extra

with needs_extra("torch", "The projection layer"):
    import torch
    from torch import Tensor
    from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual

from optworkers.errors import InputError
from optworkers.io.frames import as_doubles
from optworkers.projection import operators
from optworkers.projection.derivatives import as_rows, with_batch
from optworkers.projection.limits import Library, gather_limits, gather_weights, with_weights
from optworkers.projection.operators import pushes, result_width
from optworkers.projection.projector import Method, OnInfeasible, Projector
from optworkers.projection.row_order import RowOrder
from optworkers.projection.tree import Tree

_EXACT_ENOUGH = (torch.float32, torch.float64)


class Projection(torch.nn.Module):
    """Makes proposals (..., k) feasible. It is differentiable by them and by all else in a call.

    The options are those of `project`, and a call's `weights` replace the constructor's.
    The work is done on the CPU, and results return to the device of the proposals. Proposals of
    less than single precision get float32 results, since their own type cannot hold the answer.
    """

    def __init__(
        self,
        tree: Tree,
        method: Method = "greedy",
        *,
        weights: Any = None,
        group_columns: bool = False,
        round: bool = False,
        on_infeasible: OnInfeasible = "raise",
    ) -> None:
        super().__init__()
        self.projector = Projector(tree, method, group_columns, round, on_infeasible)
        self.text = operators.to_text(self.projector)
        self.ancestry = torch.from_numpy(tree.ancestry())
        # Numbers are read once. Tensors may be trained or changed, so each call reads them again.
        gathered = weights if weights is None else gather_weights(_TORCH, tree, (), weights)
        is_constant = isinstance(gathered, Tensor) and not gathered.requires_grad
        self.weights = gathered if is_constant and not isinstance(weights, Tensor) else weights

    def forward(
        self,
        y: Tensor,
        total: Any = None,
        *,
        low: Any = None,
        high: Any = None,
        weights: Any = None,
    ) -> Tensor:
        if not (isinstance(y, Tensor) and y.is_floating_point()):
            raise InputError("`y` must be a floating-point tensor")
        if not y.is_cpu:
            return self.forward(y.cpu(), total, low=low, high=high, weights=weights).to(y.device)
        if y.dtype not in _EXACT_ENOUGH:
            y = y.float()
        projector, batch, is_eager = self.projector, tuple(y.shape[:-1]), _is_eager(y)
        projector.check_shape(y.shape)
        if not (low is None and high is None and weights is None):
            _, total, low, high, weights = RowOrder().of_call(None, total, low, high, weights)
        limits: Any
        if is_eager and low is None and high is None and not isinstance(total, Tensor):
            limits, ranged = projector.limits(batch, total, None, None)
        else:
            limits, ranged = gather_limits(_TORCH, projector.tree, batch, total, low, high)
        weights = self.weights if weights is None else weights
        if weights is not None:
            weights = gather_weights(_TORCH, projector.tree, batch, weights)
            is_learned = isinstance(weights, Tensor) and weights.requires_grad
            is_eager = is_eager and not (is_learned or any(map(_has_tangent, (y, limits, weights))))
        if is_eager:
            return _ProjectEagerly.apply(y, limits, (self, ranged, weights))
        return self._by_operators(y, limits, ranged, weights)

    def _by_operators(self, y: Tensor, limits: Any, ranged: bool, weights: Any) -> Tensor:
        limits = torch.as_tensor(limits)
        limits = (limits if y.ndim > 1 else limits.flatten()).expand(*y.shape[:-1], -1)
        if weights is None:
            return torch.ops.optworkers.project(y, limits, self.text, ranged)[0]
        tree, proportional = self.projector.tree, isinstance(weights, str)
        limits = with_weights(torch, _add_at, tree, self.ancestry, y.double(), limits, weights)
        result, _ = torch.ops.optworkers.project(y, limits, self.text, ranged, proportional)
        return result[..., len(tree.names) :].clone()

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


def _add_at(values: Tensor, columns: Tensor, width: int) -> Tensor:
    return values.new_zeros((*values.shape[:-1], width)).index_add(-1, columns, values)


_TORCH = Library.of(torch, Tensor, _as_doubles)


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
    """Calls the kernels directly, since the operators are slower (`benchmarks.projection relu`)."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, limits: Any, constants: tuple[Projection, bool, Any]
    ) -> Tensor:
        ctx.layer, ranged, weights = constants
        ctx.limits_shape = limits.shape
        if weights is not None:
            ctx.save_for_backward(y, torch.as_tensor(limits, device="cpu"))
            ctx.ranged, ctx.weights = ranged, weights
        limits = limits.numpy(force=True) if isinstance(limits, Tensor) else limits
        weights = weights.numpy() if isinstance(weights, Tensor) else weights
        projected = ctx.layer.projector.project(y.contiguous().numpy(), limits, ranged, weights)
        ctx.derivatives = projected.derivatives
        return torch.from_numpy(projected.allocation)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        needs_limits, batch = ctx.needs_input_grad[1], ctx.derivatives.batch_shape
        count = ctx.limits_shape[-1] if needs_limits else 1
        # A gradient that carries a tangent, or that will be differentiated, must stay a tensor.
        if torch.is_grad_enabled() or not _is_eager(upstream) or _has_tangent(upstream):
            if ctx.derivatives.weighing is not None:  # the Jacobian then depends on the inputs
                again = partial(ctx.layer._by_operators, ranged=ctx.ranged, weights=ctx.weights)
                by_proposal, by_limit = torch.func.vjp(again, *ctx.saved_tensors)[1](upstream)
                return by_proposal, by_limit if needs_limits else None, None
            by_proposal, by_limit = torch.ops.optworkers.vjp(
                _codes(ctx), upstream, None, ctx.layer.text, count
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
            _codes(ctx), y, limits.expand(*y.shape[:-1], -1), None, ctx.layer.text
        )


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and unpack_dual(value)[1] is not None


def _codes(ctx: Any) -> Tensor:
    return torch.from_numpy(with_batch(ctx.derivatives.codes(), ctx.derivatives.batch_shape))


class _Operator(torch.autograd.Function):
    """An operator's schema, its results' shapes (`fake`) and its derivatives."""

    schema: str
    operator: Any

    @classmethod
    def forward(cls, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return cls.operator(*arguments)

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
    schema = (
        "(Tensor y, Tensor limits, str projector, bool ranged, bool proportional=False)"
        " -> (Tensor, Tensor)"
    )

    @staticmethod
    def fake(y: Tensor, limits: Tensor, text: str, *_: bool) -> tuple[Tensor, Tensor]:
        nodes = len(operators.from_text(text).tree.names)
        return _empty(y, result_width(limits, text), y.dtype), _empty(y, nodes, torch.uint8)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (_, limits, text, *_), (result, codes) = inputs, output
        weighted = operators.is_weighted(limits, codes.shape[-1])
        _remember(ctx, codes, limits if weighted else None, result, text, limits.shape[-1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> Any:
        codes, weights, result = _recall(ctx)
        by_y, by_limit = torch.ops.optworkers.vjp(codes, upstream, weights, ctx.text, ctx.count)
        if weights is not None:
            by_limit = operators.as_pushes(torch.cat, codes, result, by_limit)
        return by_y, by_limit, None, None, None

    @staticmethod
    def jvp(ctx: Any, y: Tensor, limits: Tensor, *_: None) -> Any:
        with _forward_mode(ctx) as (codes, weights, result):
            if weights is not None:
                limits = operators.as_pushes(torch.cat, codes, result, limits)
        return torch.ops.optworkers.jvp(codes, y, limits, weights, ctx.text), None


class _Jvp(_Operator):
    schema = "(Tensor codes, Tensor y, Tensor limits, Tensor? weights, str projector) -> Tensor"

    @staticmethod
    def fake(codes: Tensor, y: Tensor, limits: Tensor, weights: Any, text: str) -> Tensor:
        return _empty(y, result_width(limits, text), y.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        codes, _, limits, weights, text = inputs
        _remember(ctx, codes, weights, output, text, limits.shape[-1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        codes, weights, result = _recall(ctx)
        by_y, by_limit = torch.ops.optworkers.vjp(codes, upstream, weights, ctx.text, ctx.count)
        by_weight = None if weights is None else pushes(codes, result, by_limit)
        return None, by_y, by_limit, by_weight, None

    @staticmethod
    def jvp(ctx: Any, _: None, y: Tensor, limits: Tensor, change: Any, text: None) -> Any:
        with _forward_mode(ctx) as (codes, weights, result):
            if weights is not None:
                limits = operators.pushed_limits(torch.cat, codes, limits, result, change)
        return torch.ops.optworkers.jvp(codes, y, limits, weights, ctx.text)


class _Vjp(_Operator):
    schema = (
        "(Tensor codes, Tensor upstream, Tensor? weights, str projector, SymInt limits)"
        " -> (Tensor, Tensor)"
    )

    @staticmethod
    def fake(codes: Tensor, upstream: Tensor, weights: Any, text: str, count: int) -> Any:
        width = operators.from_text(text).width
        return _empty(upstream, width, upstream.dtype), _empty(upstream, count, torch.float64)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        codes, _, weights, text, count = inputs
        _remember(ctx, codes, weights, output[1], text, count)

    @staticmethod
    def backward(ctx: Any, y: Tensor, limits: Tensor) -> Any:
        codes, weights, by_limit = _recall(ctx)
        result = torch.ops.optworkers.jvp(codes, y, limits, weights, ctx.text)
        by_weight = None if weights is None else pushes(codes, result, by_limit)
        return None, result, by_weight, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, upstream: Tensor, change: Any, *constants: None) -> Any:
        with _forward_mode(ctx) as (codes, weights, by_limit):
            if weights is not None:
                pushed = operators.pushed_upstream(torch.cat, codes, upstream, by_limit, change)
                upstream = pushed.to(upstream.dtype)
        return torch.ops.optworkers.vjp(codes, upstream, weights, ctx.text, ctx.count)


def _remember(ctx: Any, codes: Tensor, weights: Any, output: Tensor, text: str, count: int) -> None:
    saved = codes, weights, None if weights is None else output
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)
    ctx.text, ctx.count = text, count  # of the limits


@contextmanager
def _forward_mode(ctx: Any) -> Iterator[tuple[Tensor, Any, Any]]:
    """`_recall` for a `jvp`. PyTorch turns forward mode off there, so an outer one would miss the
    arithmetic on pushes. With it on, the weights must shed the tangent that is being computed."""
    with _set_fwd_grad_enabled(True):
        codes, weights, output = _recall(ctx)
        yield codes, None if weights is None else unpack_dual(weights).primal, output


def _recall(ctx: Any) -> tuple[Tensor, Any, Any]:
    """What `_remember` was given. Of limits in place of weights, their last columns."""
    codes, weights, output = ctx.saved_tensors
    return codes, None if weights is None else weights[..., -codes.shape[-1] :], output


def _empty(rows: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], columns), dtype=dtype)


def _on_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
    arrays = (each.numpy(force=True) if isinstance(each, Tensor) else each for each in arguments)
    if isinstance(found := function(*arrays), tuple):
        return tuple(map(torch.from_numpy, found))
    return torch.from_numpy(found)


def _register(name: str, rules: Any, function: Callable[..., Any]) -> None:
    """`register_autograd` would give zeros in forward mode, and fail under `torch.func`.

    So the operator applies an autograd function, and under `torch.func` does so before any
    transform.
    """
    _LIBRARY.define(name + rules.schema)
    rules.operator = getattr(torch.ops.optworkers, name)
    _LIBRARY.impl(name, partial(_on_arrays, function), "CPU")
    torch.library.register_fake(f"optworkers::{name}", rules.fake, lib=_LIBRARY)
    for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(name, rules.apply, key)


_LIBRARY = torch.library.Library("optworkers", "DEF")
_register("project", _Project, operators.solve)
_register("jvp", _Jvp, operators.push_forward)
_register("vjp", _Vjp, operators.pull_back)
