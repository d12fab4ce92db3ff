"""Box-simplex projection: the nearest point that lies in a box and has a given sum.

That point is `clip(proposal + weight * shift, lower, upper)` for one scalar shift. Its sum rises
with the shift, piecewise linearly, so Newton's method ends on the exact answer in a few passes.
"""

import numpy as np

from optworkers._jit.decorators import subroutine
from optworkers._jit.simd import Mask, Vector, any_true, clip, minimum, where
from optworkers.projection.kernels.layout import LARGEST_NUMBER, Nodes
from optworkers.projection.kernels.simd import Ranges, Tile, splat, weight_of

EPSILON = float(np.finfo(np.float64).eps)
TINY = 1e-300  # keeps tolerances clear of the subnormal numbers


@subroutine
def rounding_error(terms: int, size: Vector) -> Vector:
    """A bound on the error of a sum, from the number of its terms and their summed magnitudes."""
    return (terms + 64) * EPSILON * size + TINY


@subroutine
def project_box_simplex(
    total: Vector, members: Nodes, proposal: Tile, weight: Tile | None, box: Ranges, share: Tile
) -> None:
    """Set the members' shares. A total that the box cannot hold gets the box's nearer corner."""
    proposed = weights = least = most = splat(0.0)
    for node in members:
        share[node] = proposal[node]
        proposed += proposal[node]
        if weight is not None:
            weights += weight[node]
        least += box.lower[node]
        most += box.upper[node]
    error = rounding_error(len(members), minimum(abs(total), LARGEST_NUMBER))
    empty, full = total <= least + error, total >= most - error

    shortfall = total - proposed
    weights = splat(len(members)) if weight is None else weights
    shift = where(abs(shortfall) > error, shortfall / weights, 0.0)
    shift = where(empty, -np.inf, where(full, np.inf, shift))
    if any_true(~(empty | full)):
        shift = _find_shift(total, members, share, weight, box, shift, ~(empty | full))
    for node in members:
        wanted = share[node] + weight_of(weight, node) * shift
        share[node] = clip(wanted, box.lower[node], box.upper[node])


@subroutine
def _find_shift(
    total: Vector,
    members: Nodes,
    point: Tile,
    weight: Tile | None,
    box: Ranges,
    shift: Vector,
    searching: Mask,
) -> Vector:
    """Newton's method, kept inside a bracket. May move `point`, to which the shift then applies."""
    below, above = splat(-np.inf), splat(np.inf)
    for _ in range(1000 + 4 * len(members)):
        placed, size, slope = _try_shift(members, point, weight, box, shift)
        searching &= abs(placed - total) > rounding_error(len(members), size)
        if not any_true(searching):
            return shift
        below = where(placed < total, shift, below)
        above = where(placed > total, shift, above)

        guess = shift + (total - placed) / slope
        astray = searching & ~((below < guess) & (guess < above))
        if any_true(astray):
            relaxed = _relaxed_shift(total, members, point, weight, box, below, above)
            guess = where(astray, relaxed, guess)
            # Only rounding puts this guess outside, so the answer may lie just inside that end.
            end = clip(guess, below, above)
            step = rounding_error(len(members), abs(end))
            guess = where(astray & ~(guess > below), end + step, guess)
            guess = where(astray & (end >= above), end - step, guess)
            # If the bracket is narrower still, the proposals dwarf the answer, and no float is the
            # right shift. Moving them by the nearest one makes room for the lost digits.
            stalled = astray & ~((below < guess) & (guess < above))
            if any_true(stalled):
                origin = where(stalled, end, 0.0)
                for node in members:
                    point[node] += weight_of(weight, node) * origin
                guess = where(stalled, 0.0, guess)
                below, above = where(stalled, -np.inf, below), where(stalled, np.inf, above)
        shift = where(searching, guess, shift)
    raise ArithmeticError("the search for a projection's shift did not converge")


@subroutine
def _try_shift(
    members: Nodes, point: Tile, weight: Tile | None, box: Ranges, shift: Vector
) -> tuple[Vector, Vector, Vector]:
    """The sum of the shares at a shift, the sum of their magnitudes, and the first's slope."""
    placed = size = slope = splat(0.0)
    for node in members:
        rate = weight_of(weight, node)
        wanted = point[node] + rate * shift
        share = clip(wanted, box.lower[node], box.upper[node])
        placed += share
        size += abs(share)
        slope = where((share <= wanted) & (share >= wanted), slope + rate, slope)
    return placed, size, slope


@subroutine
def _relaxed_shift(
    total: Vector,
    members: Nodes,
    point: Tile,
    weight: Tile | None,
    box: Ranges,
    below: Vector,
    above: Vector,
) -> Vector:
    """The shift if members on a bound all through the bracket stay, and the rest have no bounds.

    It lies inside the bracket, and is either the answer or pins one more member.
    """
    placed = moving = splat(0.0)
    for node in members:
        rate = weight_of(weight, node)
        at_lower = point[node] + rate * above <= box.lower[node]
        at_upper = point[node] + rate * below >= box.upper[node]
        placed += where(at_lower, box.lower[node], where(at_upper, box.upper[node], point[node]))
        moving += where(at_lower | at_upper, 0.0, rate)
    return (total - placed) / moving
