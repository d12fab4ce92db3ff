"""The one owner of each row's time."""

import numpy as np

from optworkers._jit.first_call import extra_seconds
from optworkers._util.arrays import Floats, Ints

# A retry may take a row past its time limit, since an answer is otherwise lost: each by this share
# of the limit, and all together by that.
RETRY_SHARE, OVERTIME_SHARE = 0.2, 0.5


class Clock:
    """For one chunk of rows. Those from `n_kept` on were cut off by the deadline, unsolved."""

    def __init__(self, n_rows: int, time_limit: Floats | float, deadline: float) -> None:
        self.deadline = deadline
        self.spent, self._limits = np.zeros(n_rows), np.full(n_rows, time_limit + extra_seconds())
        self.n_kept = n_rows

    def allowance(self, rows: Ints, share: float, is_retry: bool) -> Floats:
        """The seconds that each row gets for one attempt; 0 or less if its time is up."""
        limit = self._limits[rows]
        left = limit - self.spent[rows]
        if not is_retry:
            return share * left
        return np.clip(share * left, RETRY_SHARE * limit, left + OVERTIME_SHARE * limit)

    def shorten(self, seconds: float) -> None:
        """Give each row at most so much more time."""
        np.minimum(self._limits, self.spent + seconds + extra_seconds(), out=self._limits)

    def charge(self, rows: Ints, seconds: Floats) -> Ints:
        """Book the time of the leading rows that a backend got to, and return those."""
        solved, cut_off = rows[: len(seconds)], rows[len(seconds) :]
        self.spent[solved] += seconds
        self.n_kept = int(cut_off.min(initial=self.n_kept))
        return solved
