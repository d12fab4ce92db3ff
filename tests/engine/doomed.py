"""`python -m tests.engine.doomed N ...`: the command line, killed as it stores its Nth file."""

import itertools
import os
import signal
import sys

from optworkers.cli import main
from optworkers.engine.plan import Plan

PARTS = 12
in_many_parts = property(lambda plan: -(-plan.rows // PARTS))

if __name__ == "__main__":
    fatal_write, writes = int(sys.argv.pop(1)), itertools.count(1)
    os.fsync = lambda _: next(writes) == fatal_write and os.kill(os.getpid(), signal.SIGKILL)
    Plan.part_rows = in_many_parts
    main()
