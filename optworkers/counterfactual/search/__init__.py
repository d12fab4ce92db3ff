"""Branch and cut over the changes to a row, for convex networks.

One tree serves both directions. `lowering` cuts off points that score too high, `raising` those
that score too low, and `rule_cuts` those that break a rule. See docs/counterfactual-method.md.
"""
