"""Runs a kernel's own source as plain Python, with numba's arithmetic.

numba widens each number that it reads, lets unsigned integers wrap, and reads a record's fields as
attributes. The views here do the same to the arrays of a call, and copy nothing.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

NARROW_TYPES = {np.uint8, np.uint16, np.uint32, np.uint64, np.int8, np.int16, np.int32, np.float32}
# When the call of a kernel began, and when the interpreter must give up.
call_times: ContextVar[tuple[float, float]] = ContextVar("call_times")


def interpreted_as(twin: Callable[..., Any]) -> Callable[[Function], Function]:
    """Gives an operation that only compiled code can run a twin for the interpreter."""

    def attach(operation: Any) -> Any:
        operation.interpreted = twin
        return operation

    return attach


def interpret(kernel: Any, give_up_at: float, *arguments: Any) -> Any:
    call_times.set((time.monotonic(), give_up_at))
    stopped_clock()
    with np.errstate(all="ignore"):
        return _plain(_translated(kernel)(*_translated(arguments)))


def stopped_clock(*_: Any) -> float:
    """No time passes inside an interpreted kernel, so that no row is charged for its slowness."""
    began, give_up_at = call_times.get()
    if time.monotonic() > give_up_at:
        raise TimeoutError
    return began


def _translated(value: Any) -> Any:
    """What the interpreter uses in place of an argument, or of a name in a kernel's module."""
    if isinstance(value, np.ndarray):
        return value if value.dtype in (np.float64, np.bool_) else value.view(_Cells)
    if isinstance(value, np.generic):
        return _widened(value)
    if isinstance(value, tuple):
        return _each(_translated, value)
    if isinstance(value, ModuleType):
        return _Module(value) if value is np or value.__name__.startswith("optworkers") else value
    if isinstance(value, type):
        return _Cast(value) if value in NARROW_TYPES else value
    if hasattr(value, "interpreted"):
        return value.interpreted
    return _function(value.py_func) if hasattr(value, "py_func") else value


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return _each(_plain, value)
    if isinstance(value, _Record):
        return value.fields
    return value.view(np.ndarray) if isinstance(value, _Cells) else value


def _each(change: Callable[[Any], Any], items: tuple[Any, ...]) -> tuple[Any, ...]:
    return getattr(items, "_make", tuple)(map(change, items))


@cache
def _function(source: FunctionType) -> FunctionType:
    names = _Names(source.__globals__)
    return FunctionType(source.__code__, names, None, source.__defaults__, source.__closure__)


class _Names(dict[str, Any]):
    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__(__builtins__=module["__builtins__"])
        self._module = module

    def __missing__(self, name: str) -> Any:
        if name not in self._module:
            return self.setdefault(name, self["__builtins__"][name])
        return self.setdefault(name, _translated(self._module[name]))


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, _translated(getattr(self._module, name)))


class _Cast:
    """Stands for a narrow type, as a function and as a dtype."""

    def __init__(self, kind: type) -> None:
        self.dtype = np.dtype(kind)
        self._mask = (1 << 8 * self.dtype.itemsize) - 1 if self.dtype.kind == "u" else None

    def __call__(self, number: Any) -> Any:
        return int(number) & self._mask if self._mask else _widened(self.dtype.type(number))


def _widened(cell: Any) -> Any:
    if isinstance(cell, np.integer):
        return int(cell)
    if isinstance(cell, np.void):
        return _record_type(cell.dtype)(cell)
    return np.float64(cell) if isinstance(cell, np.float32) else cell


def _stored(store: Callable[..., None], holder: Any, key: Any, value: Any) -> None:
    try:
        store(holder, key, value.fields if isinstance(value, _Record) else value)
    except OverflowError:
        kind = holder.dtype[key] if holder.dtype.names else holder.dtype
        store(holder, key, np.uint64(int(value) % 2**64).astype(kind))


class _Cells(np.ndarray):
    def __getitem__(self, key: Any) -> Any:
        return _widened(np.ndarray.__getitem__(self, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        _stored(np.ndarray.__setitem__, self, key, value)


class _Record:
    def __init__(self, fields: np.void) -> None:
        self.fields = fields


@cache
def _record_type(dtype: np.dtype[Any]) -> type[_Record]:
    def field(name: str) -> property:
        return property(
            lambda record: _widened(record.fields[name]),
            lambda record, value: _stored(np.void.__setitem__, record.fields, name, value),
        )

    return type("Record", (_Record,), {name: field(name) for name in dtype.names or ()})
