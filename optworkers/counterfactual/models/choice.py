"""The one place that finds what a job's `output` or `class` names, among all a model returns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import listed
from optworkers.counterfactual.models.link import SATURATED, Link
from optworkers.counterfactual.models.reading import Output
from optworkers.counterfactual.models.structure import Structure
from optworkers.errors import InputError, did_you_mean

# Stands for an infinite score, where a calibration never passes from one class to the other.
OUT_OF_REACH = 1e6
OPPOSITE = "opposite"


class Choice(NamedTuple):
    """One number of one output, or one class."""

    output: Output  # with the structure of all its numbers
    column: int  # of the output's numbers, or the position of the class
    name: str
    label: str | None = None  # the class that it speaks for
    is_class: bool = False  # the target is that this class is the one predicted
    is_probability: bool = False  # the prediction is the class's probability, not a number as it is
    is_bare_logit: bool = False  # a class or an index picked it, and it is no probability
    # If each row is to get the one of these two classes that it lacks. The score is the second's.
    opposites: tuple[str, ...] = ()

    @property
    def meaning(self) -> str:
        """What a prediction is, in words."""
        unit = self.output.unit
        if self.opposites:
            return "the probability of the row's `wanted_class`"
        if self.label is not None and (self.is_probability or unit == "probability"):
            return f"the probability of class {self.label!r}"
        if self.label is not None:
            return f"the raw score of class {self.label!r}, not its probability"
        if not unit and self.output.width == 1:
            return "the model's raw output; if that is a logit, `output = 1` gives its probability"
        if self.name == "prediction":
            return "the number that the model gives"
        return f"the model's {self.name}" if self.name.isalpha() else self.name

    def prediction(self, numbers: Floats) -> Floats:
        """From all the numbers that the judge gives for each row."""
        is_share = self.output.unit == "probability"
        if not self.is_probability or (is_share and self.output.width > 1):
            return numbers[:, self.column]
        if is_share:
            return numbers[:, 0] if self.column else 1 - numbers[:, 0]
        logits = self._logits(numbers)
        if self.output.width == 1:
            return expit(logits[:, self.column] - logits[:, 1 - self.column])
        return softmax(logits, axis=1)[:, self.column]

    def leads(self, numbers: Floats) -> Floats:
        """By how much the class leads each other class, in log-odds."""
        logits = self._logits(numbers)
        if (threshold := self.output.threshold) is not None:
            is_tie = numbers[:, -1] == threshold
            logits[:, 1] = np.where(is_tie, logits[:, 0], logits[:, 1] - self.threshold_in_log_odds)
        return logits[:, [self.column]] - np.delete(logits, self.column, axis=1)

    def is_predicted(self, numbers: Floats) -> Flags:
        """A tie goes to the earlier class, but a threshold belongs to the second."""
        leads = self.leads(numbers)
        wins_tie = (np.arange(leads.shape[1]) >= self.column) == (self.output.threshold is None)
        return np.all((leads > 0) | ((leads == 0) & wins_tie), axis=1)

    @property
    def threshold_in_log_odds(self) -> float:
        link, threshold = Link("sigmoid" if self.output.unit == "probability" else "identity"), 0.0
        if self.output.threshold is not None:
            threshold = float(link.to_score(self.output.threshold))
        return float(np.clip(threshold, -SATURATED, SATURATED))

    def scores(self) -> Structure | str:
        """The structure of the number, or of the class's leads; or why there is none."""
        structure, column = self.output.structure, self.column
        if isinstance(structure, str):
            return structure
        links, unit = structure.links, np.eye(len(structure.links))
        if len(links) == 2 and (self.is_class or links[0].curve == "softmax"):
            structure = self._second_class(structure)
        if len(structure.links) == 1:
            return self._of_one_sum(structure)
        if self.is_class:
            are_votes = links[0] == Link() and self.output.unit == "probability"
            share = 1 / len(links)
            link = Link("identity", share, share) if are_votes else Link("sigmoid")
            return structure.combined(unit[column] - np.delete(unit, column, axis=0), link)
        if links[column].curve == "softmax":
            return (
                f"one probability among {len(links)} depends on the scores of all classes, unlike "
                "a `class` under [target]"
            )
        return structure.combined(unit[[column]], links[column])

    def _second_class(self, structure: Structure) -> Structure:
        """One sum in place of one for each of two classes."""
        link, lead = structure.links[1], np.array([[-1.0, 1.0]])
        if link == Link() and self.output.unit == "probability":
            return structure.combined(lead / 2, Link("identity", 1, 0.5))
        # Each of two probabilities is a curve of the whole lead already.
        counts_twice = link.curve not in ("identity", "softmax")
        return structure.combined(lead / (1 + counts_twice), Link("sigmoid"))

    def _of_one_sum(self, structure: Structure) -> Structure:
        (link,), threshold, edge = structure.links, self.output.threshold, 0.0
        is_share = self.output.unit == "probability"
        if self.is_class and threshold is not None:
            edge = float(link.to_score(threshold))
        elif self.is_class and is_share:
            edge = float(link.to_score(0.5, -1))  # a tie goes to the first class
        edge = float(np.clip(edge, -OUT_OF_REACH, OUT_OF_REACH))
        link = Link("sigmoid") if self.is_probability and not is_share else link
        link = Link("identity", 1, edge).then(link)
        if self.column == 0 and (self.is_probability or self.output.width == 2):
            return structure.combined(-np.ones((1, 1)), link.complement(), edge)
        return structure.combined(np.ones((1, 1)), link, -edge)

    def _logits(self, numbers: Floats) -> Floats:
        structure, width = self.output.structure, self.output.width
        link = Link() if isinstance(structure, str) else structure.links[0]
        if self.output.unit == "probability":
            link = Link("sigmoid" if width == 1 else "exp")
        elif width > 1 and link.curve != "sigmoid":  # logits, or logarithms of probabilities
            link = Link()
        far = np.log(np.finfo(float).max)
        logits = np.nan_to_num(link.to_score(numbers), nan=np.nan, posinf=far, neginf=-far)
        return np.insert(logits, 0, 0, axis=1) if width == 1 else logits


def choose(outputs: Sequence[Output], wanted: str | int | None, wanted_class: object) -> Choice:
    if wanted_class is None:
        return _number(outputs, wanted)
    named = [output for output in outputs if wanted in (None, output.name)]
    named = [output for output in named if output.unit != "value"] or named
    if len(named) != 1 and not (named and all(x.judge.decides for x in named)):
        raise InputError(
            "with `class`, `output` must name the output that has a number for each class: one of "
            f"{listed(repr(output.name) for output in outputs)}."
        )
    output = min(named, key=lambda each: isinstance(each.structure, str))
    if output.unit == "value":
        raise InputError("it is a regressor, so it has no `class`. Give a limit under [target].")
    classes = output.classes or tuple(map(str, range(max(output.width, 2))))
    if len(classes) != max(output.width, 2):
        raise InputError(
            f"it names {len(classes)} classes, but {output.name!r} has {output.width} numbers."
        )
    if is_same_class(str(wanted_class), OPPOSITE) and OPPOSITE not in map(plain_label, classes):
        if len(classes) > 2:
            raise InputError(
                f'`class = "{OPPOSITE}"` needs two classes, but it has {len(classes)}. Name one of '
                f"{listed(map(repr, classes))}."
            )
        return Choice(output, 1, "the opposite class", classes[1], True, True, opposites=classes)
    at = find_class(str(wanted_class), classes)
    return Choice(output, at, f"class {classes[at]}", classes[at], True, True)


def _number(outputs: Sequence[Output], wanted: str | int | None) -> Choice:
    """`wanted` is a class, else a name, else an index among all the numbers."""
    choices = [_column(output, at) for output in outputs for at in range(output.width)]
    named = [each for each in choices if wanted in (None, each.name, each.output.name)]
    labelled = [each for each in choices if each.label == str(wanted)]
    labelled = [each for each in labelled if each.output.unit == "probability"] or labelled
    matches = labelled or named or [each for at, each in enumerate(choices) if at == wanted]
    output = choices[0].output
    if len(choices) == 1 and output.unit in ("", "probability") and not named:
        second = output.classes[-1] if output.classes else "1"
        first = output.classes[0] if len(output.classes) == 2 else None
        for at, label in ((0, first), (1, second)):
            if label is not None and (is_same_class(str(wanted), label) or at == wanted == 1):
                return Choice(output, at, f"class {label}", label, is_probability=True)
    matches = matches[-1:] if wanted is None and output.implies_second else matches
    if len(matches) == 1:
        choice, output = matches[0], matches[0].output
        may_classify = choice.label is not None or output.width > 1
        is_logit = (
            output.unit in ("", "logit")
            and may_classify
            and wanted not in (choice.name, output.name)
        )
        is_plain = isinstance(output.structure, str) or set(output.structure.links) == {Link()}
        return choice._replace(is_bare_logit=is_logit and is_plain)
    names = list(dict.fromkeys(each.label or each.name for each in matches or choices))
    remedy = (
        f"Set `output` under [target] to one of {listed(map(repr, names))}, or to an index from 0; "
        "or set `class` to the class that must be predicted."
    )
    if matches:
        subject = "it" if wanted is None else f"its output {wanted!r}"
        raise InputError(f"{subject} gives {len(matches)} numbers. {remedy}")
    raise InputError(f"it has no output {wanted!r}.{did_you_mean(str(wanted), names)} {remedy}")


def _column(output: Output, at: int) -> Choice:
    # A lone number of a classifier with two classes speaks for the second.
    labels = output.classes[(output.width, len(output.classes)) == (1, 2) :]
    name = output.name if output.width == 1 else f"{output.name}[{at}]"
    name = output.columns[at] if output.columns else name
    return Choice(output, at, name, labels[at] if len(labels) == output.width else None)


def find_class(wanted: str | float, labels: Sequence[str]) -> int:
    """The position of a class: as it is spelt, or else the one that means the same."""
    for key in (str, plain_label):
        matches = [at for at, label in enumerate(labels) if key(label) == key(wanted)]
        if len(matches) == 1:
            return matches[0]
    raise InputError(
        f"it has no class {wanted!r}.{did_you_mean(str(wanted), labels)} Its classes are "
        f"{listed(map(repr, labels))}."
    )


def is_same_class(one: str | None, other: str | None) -> bool:
    return (one is None) == (other is None) and plain_label(one) == plain_label(other)


def plain_label(label: object) -> object:
    """`1`, `1.0` and `true` are one class, as exporters make them."""
    text = str(label).strip().casefold()
    try:
        return float({"true": 1, "false": 0}.get(text, text))
    except ValueError:
        return text
