"""Decorators for kernels that only other kernels call.

They allocate nothing, so they go without reference counts. Passing a tuple of arrays costs more
than most of them do, so they are inlined.
"""

from optworkers.compiled import REORDER_SUMS, kernel

_INNER = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

step = kernel(**_INNER, forceinline=True)
vector_step = kernel(**_INNER, forceinline=True, fastmath=REORDER_SUMS)
# Does enough work to repay a call, and would slow the compile if each caller held a copy.
stage = kernel(**_INNER)
# Pasted into its caller's source: to return an array, or to spare compiling all its callees again.
pasted = kernel(inline="always")
