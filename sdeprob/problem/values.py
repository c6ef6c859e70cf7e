"""How a declared value is stored: numbers as float64 leaves, functions as static structure."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from sdeprob._runtime.arrays import Array, as_float, is_traced
from sdeprob._runtime.labels import Labelled, is_series, labels_of
from sdeprob.errors import ModelError


class Function(eqx.Module):
    """Any callable as a pytree. A network's weights are leaves; the rest is static."""

    arrays: list[Array]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, function: Any):
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = [_widen(leaf) if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)

    @property
    def original(self) -> Any:
        pairs = zip(self.arrays, self.others, strict=True)
        return self.structure.unflatten([other if array is None else array for array, other in pairs])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    @property
    def plot(self) -> Any:
        """That of a policy which the library made."""
        return self.original.plot

    @property
    def bounds(self) -> Any:
        """Those of a stopping rule."""
        return self.original.bounds

    def __repr__(self) -> str:
        return repr(self.original)


def is_distribution(value: Any) -> bool:
    """Whether this is a NumPyro distribution, told without importing NumPyro."""
    return all(hasattr(value, name) for name in ("sample", "log_prob", "batch_shape"))


def numbers(argument: str, value: Any) -> Array:
    """Finite numbers as one array."""
    try:
        array = as_float(value)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{argument} must be a real number or a rectangular array of them; got {value!r}.") from error
    if not is_traced(array) and not np.isfinite(array).all():
        raise ModelError(f"{argument} must be finite; got {value!r}.")
    return array


def number(argument: str, value: Any) -> Array:
    """One finite number."""
    array = numbers(argument, value)
    if array.size != 1:
        raise ModelError(f"{argument} must be one number; got shape {array.shape}.")
    return array.reshape(())


def constant(argument: str, value: Any) -> Any:
    """Numbers, or a dict of them."""
    if isinstance(value, Mapping):
        return {key: numbers(f"{argument}[{key!r}]", entry) for key, entry in value.items()}
    return numbers(argument, value)


def coefficient(argument: str, value: Any, *, may_be_random: bool = False) -> Any:
    """A constant, a function or, where allowed, a distribution. `None` stays as it is."""
    if value is None or isinstance(value, Function):
        return value
    if is_distribution(value):
        if not may_be_random:
            raise ModelError(f"{argument} cannot be a distribution: give a number or a function.")
        return jax.tree.map(_widen, value)
    if callable(value):
        return Function(value)
    if isinstance(value, Mapping) and any(map(callable, value.values())):
        raise ModelError(f"{argument} is a dict of functions: give one function that returns a dict.")
    return constant(argument, value)


def reward(argument: str, value: Any, *, may_be_random: bool = False) -> Any:
    """A coefficient, or a dict of them."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ModelError(f"{argument} is a dict, whose keys must be the names of parts; got {list(value)}.")
        return {
            key: coefficient(f"{argument}[{key!r}]", 0.0 if part is None else part, may_be_random=may_be_random)
            for key, part in value.items()
        }
    return coefficient(argument, value, may_be_random=may_be_random)


def random_state(argument: str, value: Any) -> Any:
    """A coefficient in the state's form, whose parts may be distributions."""
    if is_series(value) and len(value) > 1 and labels_of(value):
        return Labelled(numbers(argument, value), labels_of(value))
    if isinstance(value, Mapping) and all(is_distribution(part) or not callable(part) for part in value.values()):
        return {key: coefficient(argument, part, may_be_random=True) for key, part in value.items()}
    return coefficient(argument, value, may_be_random=True)


def parameter(name: str, value: Any) -> Any:
    """A value in `params`. Integer arrays keep their type, so that they can index."""
    if eqx.is_array(value) and value.ndim > 0 and value.dtype.kind in "biu":
        return value
    return coefficient(f"params[{name!r}]", value, may_be_random=True)


def suggestion(name: Any, known: Iterable[str]) -> str:
    """The tail of a message about an unknown name: the nearest known one, then all of them."""
    known = list(known)
    if not known:
        return "None are declared."
    spelled_out = {"time": "t", "state": "x", "a": "action", "u": "action"}.get(name)
    nearest = [spelled_out] if spelled_out in known else difflib.get_close_matches(str(name), known, 1, 0.4)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known names: {', '.join(known)}."


def _widen(leaf: Any) -> Any:
    is_float = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
    return as_float(leaf) if is_float else leaf
