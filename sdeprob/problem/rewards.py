"""Rewards that are dicts of named parts. A problem pays their sum, with a weight for each that can pick one out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.problem.binding import Scope, evaluate
from sdeprob.problem.finishing import one_number
from sdeprob.problem.values import is_distribution

MOST_PARTS = 64


class _RandomSum(NamedTuple):
    """As much of a distribution as a payment uses."""

    known: Array
    terms: list[tuple[Array, Any]]  # weights, and independent distributions
    batch_shape: tuple[int, ...] = ()

    @property
    def is_discrete(self) -> bool:
        return any(law.is_discrete for _, law in self.terms)

    def sample(self, key: Array) -> Array:
        keys = jax.random.split(key, len(self.terms))
        return self.known + sum(weight * law.sample(own) for (weight, law), own in zip(self.terms, keys, strict=True))

    def icdf(self, level: Array) -> Array:
        if len(self.terms) > 1:
            raise NotImplementedError
        return self.known + self.terms[0][0] * self.terms[0][1].icdf(level)

    def log_prob(self, value: Array) -> Array:
        raise NotImplementedError


def summed(argument: str, value: Any, scope: Scope, weights: Mapping[str, Array] | None = None) -> Any:
    """A reward's value, as one number or distribution."""
    if not isinstance(value, Mapping):
        return value
    known = 0.0
    terms = []
    for name, entry in value.items():
        if not isinstance(name, str):
            raise ModelError(f"{argument} is a dict with the key {name!r}, and the names of parts are strings.")
        part = evaluate(f"{argument}[{name!r}]", entry, scope)
        weight = weights[name] if weights else 1.0
        if is_distribution(part):
            terms.append((weight, part))
        else:
            is_listed = "index" in scope and entry is part and np.ndim(part) == 1 and len(part) > 1
            amount = jax.numpy.asarray(part)[scope["index"]()] if is_listed else part
            known += weight * one_number(f"{argument}[{name!r}]", amount)
    return _RandomSum(known, terms) if terms else known


def part_names(seen: Mapping[str, tuple[str, ...] | None]) -> tuple[str, ...]:
    """From the keys of each reward that may pay anything, which are `None` if it is no dict."""
    names = tuple(dict.fromkeys(name for keys in seen.values() for name in keys or ()))
    for argument in (argument for argument, keys in seen.items() if keys is None and names):
        raise ModelError(
            f"{argument} is one number, and other rewards are dicts with the keys {list(names)}: make it a dict too."
        )
    if len(names) > MOST_PARTS:
        raise ModelError(f"The rewards have {len(names)} keys, and the limit is {MOST_PARTS}: merge some.")
    return names
