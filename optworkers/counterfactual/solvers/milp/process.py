"""Runs HiGHS in a process of its own, since only a process can be stopped at any moment.

HiGHS looks at its clock between steps that can take very long, and hears no signal meanwhile.
"""

import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.milp.program import Outcome, Program

# HiGHS may pass its limit by this share, and these seconds, before its work is given up.
OVERRUN_SHARE, OVERRUN_SECONDS = 0.25, 0.1

_own = threading.local()


def solve(program: Program, is_exact: bool, cutoff: float, gap: float, deadline: float) -> Outcome:
    """By `disjunctive.branch_and_bound` if `is_exact`, else by `highs.branch_and_cut`."""
    for _ in range(2):  # the child may have died since its last program, and not of this one
        if getattr(_own, "parent", None) != os.getpid() or not _own.child.stop.alive:
            _own.parent, _own.child = os.getpid(), Child()
        with suppress(EOFError, ConnectionError):
            return _own.child.solve((is_exact, program, cutoff, gap), deadline)
    return Outcome(None, 0.0, Stop.CRASHED)


class Child:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent to hear
        )
        theirs.close()
        self.stop = weakref.finalize(self, _end, process, os.getpid())
        self._has_started = False

    def solve(self, request: tuple[object, ...], deadline: float) -> Outcome:
        try:
            if not self.is_ready(deadline) or (seconds := deadline - time.monotonic()) <= 0:
                return Outcome(None, 0.0, Stop.TIME_LIMIT)
            self.pipe.send((*request, seconds))
            if self.pipe.poll(min((1 + OVERRUN_SHARE) * seconds + OVERRUN_SECONDS, 1e6)):
                return self.pipe.recv()
        except BaseException:
            self.stop()
            raise
        self.stop()
        return Outcome(None, 0.0, Stop.TIME_LIMIT)

    def is_ready(self, deadline: float) -> bool:
        if not self._has_started and self.pipe.poll(min(max(deadline - time.monotonic(), 0), 1e6)):
            self._has_started = self.pipe.recv()
        return self._has_started


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # not in a fork of it
        process.kill()
        process.communicate()


def _serve(pipe: Connection) -> None:
    from optworkers.counterfactual.solvers.milp.disjunctive import branch_and_bound
    from optworkers.counterfactual.solvers.milp.highs import branch_and_cut

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    pipe.send(True)
    while pipe.poll(None):
        try:
            is_exact, *arguments = pipe.recv()
        except (EOFError, ConnectionError):
            return
        pipe.send((branch_and_bound if is_exact else branch_and_cut)(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
