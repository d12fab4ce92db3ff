"""A scorecard with raw numbers in a program: its trees, and a linear term in the moves."""

import numpy as np

from optworkers._util.arrays import Flags
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem.moves import effects
from optworkers.counterfactual.solvers.milp import ensembles
from optworkers.counterfactual.solvers.milp.actions import Actions
from optworkers.counterfactual.solvers.milp.program import Linear, Program


def supports(predictor: SlopedEnsemble) -> bool:
    return ensembles.supports(predictor.ensemble)


def encode(
    program: Program,
    actions: Actions,
    predictor: SlopedEnsemble,
    has_ends: tuple[Flags, Flags],
    deadline: float,
) -> Linear:
    trees = ensembles.encode(program, actions, predictor.ensemble, has_ends, deadline)
    return Linear(
        np.append(trees.columns, actions.amounts),
        np.hstack([trees.weights, effects(actions.moves, actions.row, predictor.weights)]),
        trees.constant + predictor.weights @ actions.space.encode(actions.row[None])[0],
    )
