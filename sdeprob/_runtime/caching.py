"""Small caches of results. Choosing a solver's sizes asks for the same result many times."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np

_Result = TypeVar("_Result")

_MOST_CACHED = 32  # results of one function that is `cached_by_value`
_MOST_KEPT = 64  # results that `kept_with_first` stores on one object, beyond which it drops them all


@dataclass(frozen=True)
class Keyed:
    """Carries unhashable `arguments` through `functools.lru_cache`, which hashes and compares only the `key`."""

    key: Hashable
    arguments: tuple[Any, ...] = field(compare=False)


def cached_by_value(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a function of pytrees of concrete arrays, by the trees' structure and the arrays' contents.

    Callers with equal arguments share one result, so they must not change it.
    """

    @functools.lru_cache(_MOST_CACHED)
    def cached(keyed: Keyed) -> _Result:
        return function(*keyed.arguments)

    @functools.wraps(function)
    def call(*arguments: object) -> _Result:
        leaves, structure = jax.tree.flatten(arguments)
        return cached(Keyed((structure, _digest(leaves)), arguments))

    return call


def _digest(leaves: Iterable[Any]) -> bytes:
    """Returns a hash of the shape, the type and the contents of each array or random key."""
    digest = hashlib.sha256()
    for leaf in leaves:
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        header = repr((array.shape, array.dtype.str)).encode()
        digest.update(header + array.tobytes())
    return digest.digest()


def kept_with_first(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a function's results on its first argument, so that they live as long as that does.

    The first argument must never change. The others must be hashable, or small NumPy arrays.
    """

    @functools.wraps(function)
    def call(owner: object, *others: Any) -> _Result:
        kept = vars(owner).setdefault("_kept", {})  # a frozen dataclass would refuse an assignment
        key = (function.__qualname__, *map(_hashable, others))
        if key in kept:
            return kept[key]
        if len(kept) > _MOST_KEPT:
            kept.clear()
        return kept.setdefault(key, function(owner, *others))

    return call


def _hashable(argument: Hashable | np.ndarray) -> Hashable:
    if isinstance(argument, np.ndarray):
        return argument.shape, argument.tobytes()
    return argument
