"""The exact method for any ReLU network under any rules, one row at a time."""

from optworkers.counterfactual.milp.solve import RowOutcome, compile_kernels, reach, solve_row

__all__ = ["RowOutcome", "compile_kernels", "reach", "solve_row"]
