"""Checking and storing the values that a user declares.

Numbers are stored as float64 arrays, which are leaves of the model's pytree. A function is stored as a `Function`,
whose code is static structure. A NumPyro distribution is a pytree already.
"""

import difflib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTreeDef

from sdeprob._runtime.arrays import Array, as_float, is_traced
from sdeprob._runtime.labels import Labelled, as_pandas, is_series, labels_of
from sdeprob.errors import ModelError

_SYNONYMS = {"time": "t", "state": "x", "a": "action", "u": "action"}  # names that users try, and those that they mean
_LEAST_SIMILARITY = 0.4  # on difflib's scale from 0 to 1, for a known name to be suggested


class _Leaves(NamedTuple):
    """A callable, taken apart.

    Attributes:
        arrays: For each leaf of the callable, the leaf if it is an array, and otherwise `None`.
        others: For each leaf, `None` if it is an array, and otherwise the leaf. A plain function is one such leaf.
        structure: The tree that the leaves came from.
    """

    arrays: list[Array | None]
    others: tuple[object, ...]
    structure: PyTreeDef


@jax.tree_util.register_pytree_with_keys_class
class Function:
    """Any callable as a pytree. Its arrays, such as a network's weights, are leaves, and the rest is static.

    A user's callable that is a pytree may be changed in place, as a Flax NNX module is by training. So it is read again
    whenever it is used. The copies that JAX's transformations make no longer follow it.
    """

    def __init__(self, function: object):
        self._read(function)
        may_change = not (jax.tree_util.all_leaves([function]) or type(function).__module__.startswith("sdeprob."))
        self._source = function if may_change else None

    def _read(self, function: object) -> None:
        self._as_read, structure = jax.tree.flatten(function)
        arrays = [_in_float64(leaf) if eqx.is_array(leaf) else None for leaf in self._as_read]
        others = tuple(None if eqx.is_array(leaf) else leaf for leaf in self._as_read)
        self._leaves = _Leaves(arrays, others, structure)

    def _source_has_changed(self) -> bool:
        """Returns whether the user's pytree has other leaves than were read, or NumPy arrays that were written to."""
        leaves, structure = jax.tree.flatten(self._source)
        if structure != self._leaves.structure:
            return True
        for leaf, as_read, copy in zip(leaves, self._as_read, self._leaves.arrays, strict=True):
            is_writable = isinstance(leaf, np.ndarray)
            if leaf is not as_read or (is_writable and not np.array_equal(leaf, np.asarray(copy), equal_nan=True)):
                return True
        return False

    @property
    def leaves(self) -> _Leaves:
        """The callable's leaves as they are now."""
        if self._source is not None and self._source_has_changed():
            self._read(self._source)
        return self._leaves

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Hashable]:
        arrays, others, structure = self.leaves
        return [(jax.tree_util.GetAttrKey("arrays"), arrays)], (others, structure)

    @classmethod
    def tree_unflatten(cls, static: tuple[tuple[object, ...], PyTreeDef], children: Sequence[Any]) -> "Function":
        function = object.__new__(cls)
        function._leaves = _Leaves(children[0], *static)
        function._source = None
        return function

    @property
    def original(self) -> Any:
        """The callable, put together again from its leaves."""
        arrays, others, structure = self.leaves
        pairs = zip(arrays, others, strict=True)
        return structure.unflatten([other if array is None else array for array, other in pairs])

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """Copies and pickles the callable itself. A copy of its tree would lose the identity of Equinox's sentinels."""
        return Function, (self.original,)

    @property
    def as_given(self) -> Any:
        """The user's own object, with its arrays in their own types, or else the `original`."""
        return self.original if self._source is None else self._source

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.original)


def is_distribution(value: object) -> bool:
    """Returns whether this is a NumPyro distribution, without importing NumPyro."""
    return all(hasattr(value, name) for name in ("sample", "log_prob", "batch_shape"))


def numbers(argument: str, value: object) -> Array:
    """Returns the value as a float array of any shape, and refuses it unless it is real and finite."""
    try:
        array = as_float(value)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{argument} must be a real number or a rectangular array of them; got {value!r}.") from error
    if not is_traced(array) and not np.isfinite(array).all():
        raise ModelError(f"{argument} must be finite; got {value!r}.")
    return array


def number(argument: str, value: object) -> Array:
    """Returns the value as an array of shape `()`, and refuses it unless it is one finite number."""
    array = numbers(argument, value)
    if array.size != 1:
        raise ModelError(f"{argument} must be one number; got shape {array.shape}.")
    return array.reshape(())


def constant(argument: str, value: object) -> Any:
    """Returns finite numbers as an array, or a dict of such numbers as a dict of arrays."""
    if isinstance(value, Mapping):
        return {key: numbers(f"{argument}[{key!r}]", entry) for key, entry in value.items()}
    return numbers(argument, value)


def coefficient(argument: str, value: object, *, may_be_random: bool = False) -> Any:
    """Returns the stored form of a constant, a function or, if it `may_be_random`, a distribution.

    `None` stays as it is, and so does a value that is in its stored form already.
    """
    if value is None or isinstance(value, Function):
        return value
    # A distribution is callable too, so it is tested for first.
    if is_distribution(value):
        if not may_be_random:
            raise ModelError(f"{argument} cannot be a distribution: give a number or a function.")
        return jax.tree.map(_in_float64, value)
    if callable(value):
        return Function(value)
    if isinstance(value, Mapping) and any(map(callable, value.values())):
        raise ModelError(f"{argument} is a dict of functions: give one function that returns a dict.")
    return constant(argument, value)


def reward(argument: str, value: object, *, may_be_random: bool = False) -> Any:
    """Returns the stored form of a reward, which is a coefficient, or a dict of coefficients for its named parts."""
    if not isinstance(value, Mapping):
        return coefficient(argument, value, may_be_random=may_be_random)
    if not all(isinstance(key, str) for key in value):
        raise ModelError(f"{argument} is a dict, whose keys must be the names of parts; got {list(value)}.")
    parts = {}
    for key, part in value.items():
        amount = 0.0 if part is None else part
        parts[key] = coefficient(f"{argument}[{key!r}]", amount, may_be_random=may_be_random)
    return parts


def random_state(argument: str, value: Any) -> Any:
    """Returns the stored form of a coefficient that is shaped like the state, and whose parts may be distributions.

    This is the size of a jump, or an update. It may be anything that `coefficient` takes, or a dict that has numbers or
    a distribution for each part of the state. A Series of several numbers keeps its labels, since the state's order is
    not known until the model is declared.
    """
    value = as_pandas(value)
    if is_series(value) and len(value) > 1 and labels_of(value):
        return Labelled(numbers(argument, value), labels_of(value))
    if isinstance(value, Mapping):
        has_function = any(callable(part) and not is_distribution(part) for part in value.values())
        if not has_function:  # `coefficient` refuses a dict that has one, in the last line
            return {key: coefficient(argument, part, may_be_random=True) for key, part in value.items()}
    return coefficient(argument, value, may_be_random=True)


def parameter(name: str, value: Any) -> Any:
    """Returns the stored form of a value in `params`. Integer arrays keep their type, so that they can index.

    So do Boolean arrays. A single whole number becomes a float, like any other number.
    """
    if eqx.is_array(value) and value.ndim > 0 and value.dtype.kind in "biu":
        return value
    return coefficient(f"params[{name!r}]", value, may_be_random=True)


def as_tuple(value: object) -> tuple[Any, ...]:
    """Returns a list or a tuple as a tuple. Anything else is taken to be the only entry of a list."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def suggestion(name: Any, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name, which gives the nearest known name and then all of them."""
    known = list(known)
    if not known:
        return "None are declared."
    synonym = _SYNONYMS.get(name)
    if synonym is not None and synonym in known:
        nearest = [synonym]
    else:
        nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=_LEAST_SIMILARITY)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known names: {', '.join(known)}."


def _in_float64(leaf: Any) -> Any:
    """Returns a floating-point leaf in the widest precision that is available, and any other leaf as it is."""
    is_float = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
    return as_float(leaf) if is_float else leaf
