"""Proofs through formulas: a spatial branch and bound around the other searches.

Within a box of its operands, a derived column may take any value that its interval and some linear
cuts allow. That problem has no formulas, so any search solves it, and its cost is a lower bound.
Where its answer fails once the formulas are recomputed, the box is split.
"""
