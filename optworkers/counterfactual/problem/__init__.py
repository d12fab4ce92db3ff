"""A counterfactual problem: an action space, and requirements on the scores of predictors.

This is all that models and solvers know of each other.
"""

from optworkers.counterfactual.problem.action_space import ActionSpace, Limits
from optworkers.counterfactual.problem.constraints import Constraint, LevelTerm
from optworkers.counterfactual.problem.features import Feature, Share, Switch
from optworkers.counterfactual.problem.prices import Prices
from optworkers.counterfactual.problem.requirements import Instances, Predictor, Problem, Targets

__all__ = [
    "ActionSpace",
    "Constraint",
    "Feature",
    "Instances",
    "LevelTerm",
    "Limits",
    "Predictor",
    "Prices",
    "Problem",
    "Share",
    "Switch",
    "Targets",
]
