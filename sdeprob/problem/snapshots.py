"""All that tracing a model could read, as a key, so that an unchanged model need not be traced again.

A function's identity is no such key, since a global or a closure may have changed. So this follows everything that
its code names. At anything whose state cannot be read in full it gives up, and the model is traced afresh.
"""

import builtins
import dis
import functools
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

_LIBRARIES = ("jax", "numpy", "math", "numpyro.distributions")  # whose results follow from their arguments, but for:
_READERS = ("load", "fromfile", "fromregex", "genfromtxt", "memmap", "open", "config", "datetime", "__")
_BUILTINS = (abs, all, any, bool, dict, enumerate, float, int, len, list, map, max, min, pow, range, sum, tuple, zip)
_ATOMS = (type(None), bool, int, str)
_LEAF = jax.tree.structure(0)
_MOST_PARTS = 4096
_MOST_NUMBERS = 2**18


class _Unreadable(Exception):
    pass


def snapshot(value: Any) -> Hashable | None:
    """Or `None`, if something that it reaches could change unseen."""
    pending = [value]
    parts = list[Hashable]()
    size = 0
    try:
        while pending:
            if (
                isinstance(value := pending.pop(), np.ndarray | jax.Array)
                and (size := size + value.size) > _MOST_NUMBERS
            ):
                return None
            part, inner = _opened(value)
            parts.append((part, len(inner)))
            pending += inner
            if len(parts) + len(pending) > _MOST_PARTS:  # which also ends a recursion
                return None
    except _Unreadable:
        return None
    return tuple(parts)


def _opened(value: Any) -> tuple[Any, list[Any]]:
    """What identifies the value itself, and the values within it."""
    kind = type(value)
    if kind in _ATOMS:
        return (kind, value), []
    if kind is np.ndarray or isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or not _is_numeric(value.dtype):
            raise _Unreadable
        # With its identity, since a trace may share its memory.
        return (id(value), value.dtype, value.shape, np.asarray(value).tobytes()), []
    if kind is float or isinstance(value, np.number | np.bool_):
        return (kind, repr(value)), []
    if kind in (tuple, list):
        return kind, list(value)
    if kind is dict:
        return kind, [*value, *value.values()]
    if kind is functools.partial:
        return kind, [value.func, value.args, value.keywords, vars(value)]
    if kind is type(_LEAF) and value == _LEAF:
        return kind, []
    if kind is types.ModuleType and _is_in(value.__name__, _LIBRARIES):
        return value, []
    if callable(value) and _is_published(value):
        return value, []
    if kind is types.FunctionType:
        return value.__code__, [value.__defaults__, value.__kwdefaults__, vars(value), *_named_by(value)]
    if _is_in(kind.__module__, ("sdeprob", "numpyro.distributions")) and (
        isinstance(value, tuple) or hasattr(value, "__dict__")
    ):
        return kind, list(value) if isinstance(value, tuple) else [vars(value)]
    raise _Unreadable


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _is_in(module: Any, packages: tuple[str, ...]) -> bool:
    return isinstance(module, str) and any(f"{module}.".startswith(f"{one}.") for one in packages)


def _is_published(value: Any) -> bool:
    """Whether it is a library's own function or class, and not one that the library made of a user's."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not _is_in(module, _LIBRARIES) or not isinstance(name, str) or name.startswith(_READERS):
        return any(value is one for one in _BUILTINS)
    return getattr(sys.modules.get(str(module)), name, None) is value


def _named_by(function: Any) -> list[Any]:
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        known = function.__globals__
        return cells + [
            known[name] if name in known else getattr(builtins, name) for name in _globals(function.__code__)
        ]
    except (ValueError, AttributeError) as error:  # a name that is not bound yet
        raise _Unreadable from error


@functools.lru_cache(256)
def _globals(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_loaded(code)))


def _loaded(code: types.CodeType) -> Iterator[str]:
    if any(name.startswith(_READERS) for name in code.co_names):
        raise _Unreadable
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "STORE_GLOBAL", "LOAD_NAME"):
            raise _Unreadable
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _loaded(inner)
