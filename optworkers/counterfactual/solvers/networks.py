"""What the two searches over networks share: which one takes a problem, and how hard they try."""

from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.network_model import NetworkPredictor
from optworkers.counterfactual.problem import Problem

REACH_SHARE = 0.25  # of a row's time, since a reach only words a message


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
