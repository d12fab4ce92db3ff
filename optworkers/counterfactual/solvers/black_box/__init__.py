"""The search through a model's own `predict`, which needs to know nothing else of the model.

A point is a whole row with some cells changed. Its height is how far its scores are inside the
target, and is negative where they fall short. docs/counterfactual-method.md describes the method.
"""
