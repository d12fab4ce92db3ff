"""The ways to split a box in two. Those that return a flag say whether they found cause to."""

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats, Record
from optworkers.counterfactual.problem.moves import nearest_multiple
from optworkers.counterfactual.solvers.ensembles.boxes import (
    cheapest_literal,
    cheapest_switch,
    cheapest_value,
    first_allowed,
    furthest,
    is_changed,
    mirror,
)
from optworkers.counterfactual.solvers.ensembles.rules import (
    NO_RULE,
    best_factor,
    factor_at,
    first_broken,
)
from optworkers.counterfactual.solvers.ensembles.state import BinBox, Factual, Grid, Rules

# The repair's values are taken for a step's multiple within this share of the step.
LATTICE_TOLERANCE = 1e-7


@inline
def visit_again(box: BinBox, frame: Record) -> None:
    """Make the box its own last child."""
    frame.side, frame.near, frame.is_far_done = 1, box.least[0], True


@inline
def split_at_literal(grid: Grid, frame: Record, literal: int) -> None:
    frame.side = grid.side_of[literal]
    frame.far, frame.near = grid.start[literal], grid.start[mirror(grid, frame.side, literal) + 1]


@inline
def split_on_new_change(row: Factual, box: BinBox, point: Floats, frame: Record) -> bool:
    """Decide whether a feature that the repair moves is changed, which settles its fee."""
    for side, own in enumerate(row.own):
        if point[side] > own and not is_changed(row, box, side >> 1):
            frame.side, frame.far, frame.near = side, own + max(1e-15 * abs(own), 1e-30), -own
            return True
    return False


@inline
def split_on_value(grid: Grid, row: Factual, box: BinBox, point: Floats, frame: Record) -> bool:
    """Split if the repair leaves the cheapest point's bins, or ends on a barred value."""
    for side in range(len(point)):
        value, traits = point[side], grid.traits[side >> 1]
        if value <= cheapest_value(row, box, side):
            continue
        if traits.numerator:
            multiple = nearest_multiple(value, traits.numerator, traits.denominator)
            if abs(multiple - value) * traits.denominator < LATTICE_TOLERANCE * traits.numerator:
                value = point[side] = multiple
                point[side ^ 1] = -value
        here = cheapest_literal(grid, row, box, side)
        if here < furthest(grid, box.held, side) and value >= grid.start[here + 1]:
            split_at_literal(grid, frame, here + 1)
            return True
        is_inside = box.least[side] < value < -box.least[side ^ 1]
        if is_inside and first_allowed(grid, side, value) != value:
            frame.side, frame.far, frame.near = side, value, -value
            return True
    return False


@subroutine
def split_on_level(
    grid: Grid, rules: Rules, row: Factual, box: BinBox, point: Floats, frame: Record
) -> bool:
    """Split if the repair breaks a rule, having counted on another level than the point's."""
    rule = first_broken(grid, rules, row, point)
    if rule == NO_RULE:
        return False
    for term in range(rules.first_category[rule], rules.first_category[rule + 1]):
        side, best = 2 * rules.category[term], best_factor(grid, rules, row, box, term)
        here = cheapest_literal(grid, row, box, side)
        if factor_at(grid, rules, row, term, here) >= best:
            continue
        for literal in range(box.held[side], furthest(grid, box.held, side) + 1):
            if factor_at(grid, rules, row, term, literal) == best:
                split_at_literal(
                    grid, frame, literal if literal > here else mirror(grid, side, literal)
                )
                return True
    return False


@subroutine
def split_on_switch_cost(grid: Grid, row: Factual, box: BinBox, frame: Record) -> bool:
    """Split if a listed category has a cheaper level in the box than the nearest one."""
    for side in range(len(row.own)):
        if grid.traits[side >> 1].is_listed:
            here, last = cheapest_literal(grid, row, box, side), furthest(grid, box.held, side)
            cheapest = cheapest_switch(grid, row, box, side)
            for literal in range(here + 1, last + 1):
                if row.switch_costs[here] > row.switch_costs[literal] == cheapest:
                    split_at_literal(grid, frame, literal)
                    return True
    return False
