"""Restates targets for a model that differs from the scorecard by a constant at each row."""

from optworkers._util.arrays import Floats
from optworkers.counterfactual.problem import Instances, Problem


def in_scores_of(problem: Problem, instances: Instances) -> tuple[Instances, Floats]:
    """Also returns what this problem's scores lack at each row."""
    scores = problem.score(instances.limits.rows)
    constants = instances.scores - scores
    lower, upper = instances.lower - constants, instances.upper - constants
    return instances._replace(scores=scores, lower=lower, upper=upper), constants
