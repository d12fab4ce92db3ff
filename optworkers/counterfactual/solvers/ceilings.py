"""Rising ceilings on cost: a whole search under a low ceiling proves more than half of a large one.

Its work grows about exponentially with the ceiling. So each search that ends tells how far the
next ceiling can rise, and which is the highest that the time left can rule out.
"""

from math import log

# The constants below were set on benchmarks/counterfactual_networks.py.
FIRST_CEILING = 0.55  # of the best cost
# Each trial aims at this many times the work of the last, until one takes this share of the rest.
# Longer trials predict better, and leave less time.
TRIAL_FACTOR, TRIAL_SHARE, MOST_TRIAL_SHARE = 4.0, 0.025, 0.15
# The rise that brings that factor, as a share of the best cost: the guess at first, and its limits.
USUAL_RISE, LEAST_RISE, MOST_RISE = 0.07, 0.023, 0.1
# The last search aims at this share of the rest, since one that is cut off proves far less.
LAST_SHARE = 0.6
# The whole proof is tried if it is predicted to take at most this many times the work that is left.
MOST_OVERRUN = 2.0


def next_rise(rise: float, factor: float, wanted_factor: float, least: float, most: float) -> float:
    """One rise multiplied the work by `factor`. The rise that would do so by `wanted_factor`."""
    return min(max(rise * log(wanted_factor) / log(max(factor, 1.001)), least), most)


class RisingCeilings:
    """For a row with an answer of this cost, whose proof may not end in time."""

    def __init__(self, cost: float) -> None:
        self._cost, self._rise = cost, USUAL_RISE * cost
        self._first = FIRST_CEILING * cost
        self._last: tuple[float, float] | None = None  # the last finished search's ceiling and work

    def next(self, best_cost: float, work_left: float) -> tuple[float, float]:
        """A ceiling, and the most work to spend under it. The best cost means the whole proof."""
        if self._last is None:
            return self._first, MOST_TRIAL_SHARE * work_left
        ceiling, work = self._last
        if work < TRIAL_SHARE * work_left:
            return ceiling + self._rise, MOST_TRIAL_SHARE * work_left
        safe, bold = (
            ceiling + self._rise * log(share * work_left / work, TRIAL_FACTOR)
            for share in (LAST_SHARE, MOST_OVERRUN)
        )
        return safe if ceiling <= safe and bold < best_cost else best_cost, work_left

    def note(self, ceiling: float, work: float, is_finished: bool) -> None:
        if self._last and ceiling > self._last[0]:
            rise, factor = ceiling - self._last[0], (work + 1) / self._last[1]
            if not is_finished:
                rise, factor = self._rise / 2, TRIAL_FACTOR
            limits = LEAST_RISE * self._cost, MOST_RISE * self._cost
            self._rise = next_rise(rise, factor, TRIAL_FACTOR, *limits)
        if is_finished:
            self._last = ceiling, work + 1
        else:
            self._first *= FIRST_CEILING
