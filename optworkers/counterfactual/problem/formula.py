"""Formulas of a row's columns: parsed from text, written back, and evaluated."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.errors import InputError, did_you_mean

MOST_TOKENS = 200  # of a formula that a job writes
MOST_DIGITS = 15  # of `round`

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "negative": np.negative,
    "log": np.log,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "floor": np.floor,
    "round": lambda values, digits: np.round(values, int(digits)),
}
FUNCTIONS = ("log", "log1p", "exp", "sqrt", "abs", "min", "max", "round", "floor")
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "negative": 3, "**": 4}
_NAME = r"[^\W\d]\w*"
_TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{_NAME})"
    r"|`(?P<quoted>(?:[^`]|``)+)`|(?P<sign>\*\*|[-+*/(),])|(?P<other>\S)"
)


@dataclass(frozen=True)
class Formula:
    """One of `OPERATIONS` on other formulas; or a `column`, or a `number`."""

    operation: str
    operands: tuple["Formula", ...] = ()
    name: str = ""
    value: float = 0.0
    doubt: float = 0.0  # of a rounding: within this share of a tie, it may go either way

    @classmethod
    def column(cls, name: str) -> "Formula":
        return cls("column", name=name)

    @classmethod
    def number(cls, value: float) -> "Formula":
        return cls("number", value=float(value))

    def then(self, operation: str, *others: "Formula | float") -> "Formula":
        operands = (each if isinstance(each, Formula) else self.number(each) for each in others)
        return Formula(operation, (self, *operands))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The columns that it reads, each once."""
        return tuple(dict.fromkeys(part.name for part in self.parts() if part.name))

    @property
    def is_linear(self) -> bool:
        varying = [bool(operand.names) for operand in self.operands]
        is_scaled = (self.operation == "*" and not all(varying)) or (
            self.operation == "/" and not varying[1]
        )
        is_sum = self.operation in ("+", "-", "negative") or not self.operands
        return (is_scaled or is_sum) and all(operand.is_linear for operand in self.operands)

    def parts(self) -> Iterator["Formula"]:
        """Each operand before the operation that takes it."""
        for operand in self.operands:
            yield from operand.parts()
        yield self

    def with_columns(self, formulas: Mapping[str, "Formula"]) -> "Formula":
        operands = tuple(operand.with_columns(formulas) for operand in self.operands)
        return formulas.get(self.name) or replace(self, operands=operands)

    def __call__(self, columns: Mapping[str, Floats], if_sure: bool = False) -> Floats:
        """NaN where it is undefined: where a cell is empty, or some part is no finite number."""
        with np.errstate(all="ignore"):
            return self._evaluate(columns, if_sure)

    def _evaluate(self, columns: Mapping[str, Floats], if_sure: bool) -> Floats:
        if not self.operands:
            return columns[self.name] if self.name else np.array(self.value)
        operands = [operand._evaluate(columns, if_sure) for operand in self.operands]
        operation = OPERATIONS[self.operation]
        values = operation(*operands)
        if if_sure and self.doubt:
            ends = (operation(operands[0] * (1 + s * self.doubt), *operands[1:]) for s in (1, -1))
            values = np.where(np.equal(*ends), values, np.nan)
        if self.operation == "**":  # NaN ** 0 and 1 ** NaN would be 1
            values = values + 0 * sum(operands)
        return values + 0 * values  # which makes NaN of an infinity

    def __str__(self) -> str:
        if self.name:
            is_plain = re.fullmatch(_NAME, self.name)
            return self.name if is_plain else "`{}`".format(self.name.replace("`", "``"))
        if not self.operands:
            return repr(self.value).removesuffix(".0")
        if self.operation in FUNCTIONS:
            return f"{self.operation}({', '.join(map(str, self.operands))})"
        own = self._precedence
        if self.operation == "negative":
            return f"-{self.operands[0]._within(own)}"
        left = self.operands[0]._within(own + (self.operation == "**"))
        return f"{left} {self.operation} {self.operands[1]._within(own + 1)}"

    @property
    def _precedence(self) -> int:
        return _PRECEDENCE.get("negative" if self.value < 0 else self.operation, 9)

    def _within(self, precedence: int) -> str:
        return str(self) if self._precedence >= precedence else f"({self})"


def parse(text: str, most_tokens: float = np.inf) -> Formula:
    """Python's grammar sees only signs and placeholders, and nothing is ever run."""
    leaves: dict[str, Formula] = {}
    words: list[str] = []
    for token in _TOKEN.finditer(text):
        if token["other"]:
            power = " Write a power as **." * (token[0] == "^")
            raise InputError(
                f"has {token[0]!r}, which is no part of a formula.{power} Put a name that holds "
                "spaces or signs between `backticks`"
            )
        if len(words) == most_tokens:
            raise InputError(f"is longer than {most_tokens} names, numbers and signs. Split it")
        words.append(token["sign"] or f"leaf{len(words)}")
        if token["number"]:
            leaves[words[-1]] = _constant(Formula.number(float(token[0])))
        elif not token["sign"]:
            leaves[words[-1]] = Formula.column(token["name"] or token["quoted"].replace("``", "`"))
    try:
        formula = _from_syntax(ast.parse(" ".join(words), mode="eval").body, leaves)
    except SyntaxError:
        raise InputError(
            'is no formula, such as "amount / price". Check its signs and brackets, and put a '
            "name that holds spaces between `backticks`"
        ) from None
    if not formula.names:
        raise InputError("names no column")
    return formula


def _from_syntax(node: ast.expr, leaves: Mapping[str, Formula]) -> Formula:
    match node:
        case ast.Name(placeholder):
            return leaves[placeholder]
        case ast.UnaryOp(ast.UAdd(), operand):
            return _from_syntax(operand, leaves)
        case ast.UnaryOp(ast.USub(), operand):
            own = _from_syntax(operand, leaves)
            return (
                own.operands[0] if own.operation == "negative" else _constant(own.then("negative"))
            )
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            operands = _from_syntax(left, leaves), _from_syntax(right, leaves)
            return _constant(Formula(_SIGNS[type(sign)], operands))
        case ast.Call(ast.Name(placeholder), arguments, []) if leaves[placeholder].name:
            values = [_from_syntax(argument, leaves) for argument in arguments]
            return _constant(_call(leaves[placeholder].name, values))
    raise SyntaxError


def _call(function: str, arguments: list[Formula]) -> Formula:
    if function not in FUNCTIONS:
        hint = did_you_mean(function, FUNCTIONS) or f" The functions are {', '.join(FUNCTIONS)}."
        raise InputError(f"calls {function!r}, which is no function.{hint}".removesuffix("."))
    if function in ("min", "max"):
        if len(arguments) < 2:
            raise InputError(f"should give `{function}` two values or more")
        return reduce(lambda first, second: first.then(function, second), arguments)
    if function == "round":
        digits = arguments[1] if len(arguments) == 2 else Formula.number(0)
        is_count = not digits.names and digits.value in range(-MOST_DIGITS, MOST_DIGITS + 1)
        if len(arguments) not in (1, 2) or not is_count:
            raise InputError("should give `round` a value and a count of decimals: round(x, 2)")
        return arguments[0].then(function, digits)
    if len(arguments) != 1:
        raise InputError(f"should give `{function}` one value")
    return arguments[0].then(function)


def _constant(formula: Formula) -> Formula:
    """A formula that reads no column, as its value."""
    if formula.names:
        return formula
    if not np.isfinite(value := formula({})):
        raise InputError(f"has {formula}, which is no finite number")
    return Formula.number(float(value))


def in_order(formulas: Mapping[str, Formula]) -> list[str]:
    """The derived columns, each after those that it reads. Refuses a circle."""
    try:
        order = TopologicalSorter({name: own.names for name, own in formulas.items()})
        return [name for name in order.static_order() if name in formulas]
    except CycleError as error:
        circle = " from ".join(map(repr, error.args[1][::-1]))
        raise InputError(
            f"[derived] goes in a circle: it computes {circle}. Remove one of these formulas."
        ) from None
