"""The increasing map from a model's score to its output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from optworkers._util.arrays import Floats

# Past this score, a sigmoid is at the end of its range in every runtime and precision.
SATURATED = 40.0
# The error of a runtime's sigmoid, in units of rounding. onnxruntime's is absolute, even near 0.
CURVE_ERROR = 6
EXACT_CURVES = ("identity", "knots", "rounded")  # on their level parts, where rounding would matter


class Curve(NamedTuple):
    """Each function takes the link's `knots` after the values; the inverse takes its side too."""

    forward: Callable[..., Floats]
    inverse: Callable[..., Floats]
    lowest: float = -np.inf
    highest: float = np.inf
    formula: str = ""  # in `x`, and `p` for its power, as a file computes it


def _knots_inverse(outputs: Floats, knots: Any, side: int) -> Floats:
    x, y = np.array(knots)
    above = np.searchsorted(y, outputs, "left" if side > 0 else "right")
    high, low = above.clip(0, len(x) - 1), (above - 1).clip(0)
    between = x[low] + (outputs - y[low]) / (y[high] - y[low]) * (x[high] - x[low])
    return np.select([above == 0, above == len(x)], [-np.inf, np.inf], between)


def _sigmoid(x: Floats, *_: Any) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def _from_box_cox(x: Floats, power: float) -> Floats:
    """Past the end of its domain, where a model gives NaN, it stays at the end of its range."""
    return np.exp(np.log1p(np.maximum(power * x, -1)) / power)


def _box_cox(y: Floats, power: float, *_: Any) -> Floats:
    return np.where(np.isinf(np.log(y)), np.log(y), np.expm1(power * np.log(y)) / power)


def _from_yeo_johnson(x: Floats, power: float) -> Floats:
    return _from_box_cox(np.maximum(x, 0), power) - _from_box_cox(np.maximum(-x, 0), 2 - power)


def _yeo_johnson(y: Floats, power: float, *_: Any) -> Floats:
    return _box_cox(1 + np.maximum(y, 0), power) - _box_cox(1 + np.maximum(-y, 0), 2 - power)


CURVES = {
    "identity": Curve(lambda x, *_: x, lambda y, *_: y, formula="x"),
    "sigmoid": Curve(_sigmoid, lambda y, *_: np.log(y) - np.log1p(-y), 0, 1, "sigmoid(x)"),
    "softplus": Curve(
        lambda x, *_: np.logaddexp(0, x),
        lambda y, *_: y + np.log(-np.expm1(-y)),
        lowest=0,
        formula="softplus(x)",
    ),
    "exp": Curve(lambda x, *_: np.exp(x), lambda y, *_: np.log(y), lowest=0, formula="exp(x)"),
    # The inverses of the transforms that a regressor's target is given.
    "normal": Curve(
        lambda x, *_: ndtr(x), lambda y, *_: ndtri(y), 0, 1, "(1 + erf(x / 2 ** 0.5)) / 2"
    ),
    "box-cox": Curve(_from_box_cox, _box_cox, lowest=0, formula="(1 + p * x) ** (1 / p)"),
    "yeo-johnson": Curve(
        _from_yeo_johnson,
        _yeo_johnson,
        formula="(1 + p * max(x, 0)) ** (1 / p) - (1 - (2 - p) * min(x, 0)) ** (1 / (2 - p))",
    ),
    "rounded": Curve(lambda x, *_: np.rint(x), lambda y, _, side: side * (np.ceil(side * y) - 0.5)),
    # Straight between points, and level outside them, as isotonic calibration is.
    "knots": Curve(lambda x, knots: np.asarray(np.interp(x, *knots)), _knots_inverse),
}


class Link(NamedTuple):
    """`scale * curve(score) + offset`; the score is negated first where `scale` is negative.

    The curve "softmax" has no line in `CURVES`, as it takes all of a model's sums. Choosing a
    class replaces it.
    """

    curve: str = "identity"
    scale: float = 1.0
    offset: float = 0.0
    knots: Any = ()  # the curve's parameter: scores and their outputs, or a power
    before: "Link | None" = None  # takes the score first

    def then(self, outer: "Link") -> "Link":
        inner = self.then(outer.before) if outer.before else self
        if outer.curve == "identity":
            factor = abs(outer.scale)
            return inner._replace(
                scale=factor * inner.scale, offset=factor * inner.offset + outer.offset
            )
        return outer._replace(before=None if inner == Link() else inner)

    def mirrored(self) -> "Link":
        """From minus the score to minus the output."""
        scale = self.scale if self.curve == "identity" else -self.scale
        before = self.before and self.before.mirrored()
        return self._replace(scale=scale, offset=0 - self.offset, before=before)

    def complement(self) -> "Link":
        """From minus the score to the probability of the other class."""
        if self[:3] == ("sigmoid", 1, 0):  # the same, but with all digits near 0
            return self._replace(before=self.before and self.before.mirrored())
        return self.mirrored().then(Link("identity", 1, 1))

    def to_output(self, scores: ArrayLike) -> Floats:
        scores = self.before.to_output(scores) if self.before else np.asarray(scores)
        with np.errstate(all="ignore"):
            curved = CURVES[self.curve].forward(np.sign(self.scale) * scores, self.knots)
        return self.scale * curved + self.offset

    def to_score(self, outputs: ArrayLike, side: int = 1) -> Floats:
        """The least score with each output or more; for side -1, the greatest with it or less.

        Infinite for outputs at or beyond an end of the curve's range.
        """
        curve, sign = CURVES[self.curve], int(np.sign(self.scale))
        curved = (np.asarray(outputs, np.float64) - self.offset) / self.scale
        with np.errstate(all="ignore"):
            curved = np.clip(curved, curve.lowest, curve.highest)
            scores = sign * curve.inverse(curved, self.knots, sign * side)
        return self.before.to_score(scores, side) if self.before else scores

    def error(self, scores: Floats, roundoff: float) -> Floats:
        """How far a runtime's output can be from the true one, given the exact score."""
        if self.before:
            own, inner = self._replace(before=None), self.before.to_output(scores)
            moved = own.to_output(inner + self.before.error(scores, roundoff))
            return own.error(inner, roundoff) + moved - own.to_output(inner)
        if self.curve in EXACT_CURVES:
            return np.zeros_like(scores)
        outputs = self.to_output(scores)
        size = np.abs(outputs - self.offset)
        if self.curve != "exp":
            size = np.maximum(size, abs(self.scale))
        return roundoff * (CURVE_ERROR * size + abs(outputs))

    def allowance(self, edges: Floats, inward: int, roundoff: float) -> Floats:
        """How far from each edge a score must be for the rounded output to be on its side."""
        if self.curve in EXACT_CURVES:
            return (
                self.before.allowance(edges, inward, roundoff)
                if self.before
                else np.zeros_like(edges)
            )
        with np.errstate(invalid="ignore"):
            safe = self.to_output(edges) + inward * self.error(edges, roundoff)
            safe = self.to_score(safe, inward)
            safe = np.where(np.isinf(safe), inward * SATURATED, safe)
            return np.where(np.isfinite(edges), np.maximum(inward * (safe - edges), 0), 0)
