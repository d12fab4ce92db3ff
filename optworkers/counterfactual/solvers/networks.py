"""What the two searches over networks share: which one takes a problem, and how hard they try."""

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.network_model import NetworkPredictor
from optworkers.counterfactual.problem import ActionSpace, Problem

REACH_SHARE = 0.25  # of a row's time, since a reach only words a message
REACH_GAP = 1e-4  # it is wanted to four digits


def has_only_networks(problem: Problem) -> bool:
    return all(isinstance(predictor, NetworkPredictor) for predictor in problem.predictors)


def are_convex_or_concave(problem: Problem) -> bool:
    return all(score.is_convex or score.negated().is_convex for score in score_networks(problem))


def score_networks(problem: Problem) -> list[Network]:
    """Each requirement's score, as a network of its own."""
    networks = [p.network for p in problem.predictors if isinstance(p, NetworkPredictor)]
    return [
        Network(network.hidden, Layer(weights[None], bias[None]))
        for network in networks
        for weights, bias in zip(*network.output, strict=True)
    ]


def written_sides(space: ActionSpace) -> tuple[Ints, Floats]:
    """For each finite end of a constraint: that constraint, and 1 if it is the low end or -1."""
    ends = np.reshape([(each.low, each.high) for each in space.constraints], (-1, 2))
    end, constraint = np.nonzero(np.isfinite(ends.T))
    return constraint.astype(np.int64), np.where(end == 0, 1.0, -1.0)
