"""`project` as a PyTorch layer. Needs the extra `optworkers[torch]`."""

from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note("The projection layer needs PyTorch: pip install 'optworkers[torch]'")
    raise

from optworkers.errors import InputError
from optworkers.projection.projector import Method, Projector
from optworkers.projection.tree import Tree


class Projection(torch.nn.Module):
    """Makes proposals (..., k) feasible, and passes gradients back to them and to the total.

    The options are those of `project`. With `round`, gradients are those of the unrounded point.
    The work is done on the CPU; results return to the device and dtype of the proposals.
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

    def forward(
        self, y: torch.Tensor, total: Any = None, *, low: Any = None, high: Any = None
    ) -> torch.Tensor:
        if not (isinstance(y, torch.Tensor) and y.is_floating_point()):
            raise InputError("`y` must be a floating-point tensor")
        for name, bound in (("low", low), ("high", high)):
            if getattr(bound, "requires_grad", False) and torch.is_grad_enabled():
                raise InputError(f"no gradient flows to `{name}`; pass `{name}.detach()`")
        return _Project.apply(y, total, low, high, self.projector)

    def extra_repr(self) -> str:
        return f"{self.projector.tree}, {'joint' if self.projector.joint else 'greedy'}"


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: torch.Tensor, total: Any, low: Any, high: Any, projector: Projector
    ) -> torch.Tensor:
        projected = projector(_array(y), _array(total), _array(low), _array(high))
        ctx.derivatives = projected.derivatives
        if ctx.needs_input_grad[1]:
            ctx.total = total.detach()
        return torch.from_numpy(projected.allocation).to(y)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        by_proposal, by_row_total = map(torch.from_numpy, ctx.derivatives.vjp(_array(upstream)))
        by_total = None
        if ctx.needs_input_grad[1]:
            by_total = _summed_like(ctx.total, by_row_total)
        return by_proposal.to(upstream), by_total, None, None, None


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype in (torch.float16, torch.bfloat16):
        value = value.float()
    return value.numpy(force=True)


def _summed_like(total: torch.Tensor, by_row: torch.Tensor) -> torch.Tensor:
    """The gradient by a total that several rows may share."""
    if total.numel() != by_row.numel():
        by_row = by_row.sum() if total.numel() == 1 else by_row.sum_to_size(total.shape)
    return by_row.reshape(total.shape).to(total)
