"""Where each library's binning step cuts its columns, from its fitted attributes.

What it makes of a bin, such as a code, an indicator or a weight of evidence, is asked of the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.trees import just_below
from optworkers.counterfactual.models.structure import Unreadable


class Binning(NamedTuple):
    """Of one column. A value that equals a cut is in the bin below it."""

    cuts: Floats = np.empty(0)
    ends: tuple[float, float] = (-np.inf, np.inf)  # beyond these, it gives an empty cell
    dtype: Any = None  # that it converts numbers to first
    levels: Any = None  # in place of cuts, if it groups the levels of a category


def _k_bins(step: Any) -> list[Binning | None]:
    return [Binning(just_below(edges[1:-1]), dtype=step.dtype) for edges in step.bin_edges_]


def _binarizer(step: Any) -> list[Binning | None]:
    return [Binning(np.array([step.threshold], float))] * step.n_features_in_


def _feature_engine(step: Any) -> list[Binning | None]:
    def one(edges: Any) -> Binning:
        if hasattr(edges, "best_estimator_"):  # a tree's prediction stands for the bin
            tree = edges.best_estimator_.tree_
            return Binning(tree.threshold[tree.children_left >= 0], dtype=np.float32)
        return Binning(np.array(edges[1:-1], float), (edges[0], edges[-1]))

    edges = step.binner_dict_
    return [one(edges[name]) if name in edges else None for name in step.feature_names_in_]


def _optbinning(process: Any) -> list[Binning | None]:
    def one(binning: Any) -> Binning:
        if "PW" in type(binning).__name__:
            raise Unreadable("fits a curve within each bin")
        codes = binning.special_codes if binning.special_codes is not None else []
        groups = codes.values() if isinstance(codes, dict) else codes
        codes = [code for group in groups for code in np.ravel(group).tolist()]
        if getattr(binning, "dtype", "numerical") == "categorical":
            return Binning(levels=[*(level for group in binning.splits for level in group), *codes])
        return Binning(np.append(just_below(np.append(binning.splits, codes)), codes))

    return [one(process.get_binned_variable(name)) for name in process.variable_names]


class ScorecardBins(NamedTuple):
    """The step with which optbinning's `Scorecard` feeds its estimator."""

    card: Any

    def transform(self, table: Any) -> Any:
        metrics = self.card._metric_special, self.card._metric_missing
        return self.card.binning_process_.transform(table, None, *metrics)

    @property
    def variable_names(self) -> list[str]:
        return list(self.card.binning_process_.variable_names)

    def get_support(self, indices: bool) -> Any:
        return self.card.binning_process_.get_support(indices=indices)


FEATURE_ENGINE = "EqualFrequency", "EqualWidth", "GeometricWidth", "Arbitrary", "DecisionTree"
# Each gives the binning of every column that the step takes, or None for one that it leaves alone.
DISCRETIZERS: dict[str, Callable[[Any], list[Binning | None]]] = {
    "sklearn.KBinsDiscretizer": _k_bins,
    "sklearn.Binarizer": _binarizer,
    **{f"feature_engine.{kind}Discretiser": _feature_engine for kind in FEATURE_ENGINE},
    "optbinning.BinningProcess": _optbinning,
    "optworkers.ScorecardBins": lambda step: _optbinning(step.card.binning_process_),
}
