"""Rewards that are dicts of named parts.

A problem pays a weighted sum of the parts. Weights of 1 give the total, and a single 1 among zeros picks out one part.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.errors import ModelError
from sdeprob.problem.binding import Scope, evaluate
from sdeprob.problem.finishing import one_number
from sdeprob.problem.values import is_distribution

MOST_PARTS = 64  # the number of different names that a model's rewards may have


class _RandomSum(NamedTuple):
    """The law of `known + Σ weight X`, for independent `X`. It has as much of NumPyro's interface as a payment uses."""

    known: ArrayLike
    terms: list[tuple[ArrayLike, Any]]  # each weight, with the distribution of its `X`
    batch_shape: tuple[int, ...] = ()

    @property
    def is_discrete(self) -> bool:
        """Whether any term is discrete. It serves only to keep `weighed_draw` from asking for a quantile."""
        return any(law.is_discrete for _, law in self.terms)

    def sample(self, key: jax.Array) -> ArrayLike:
        term_keys = jax.random.split(key, len(self.terms))
        draws = (weight * law.sample(term_key) for (weight, law), term_key in zip(self.terms, term_keys, strict=True))
        return self.known + sum(draws)

    def icdf(self, level: Array) -> Array:
        """Returns the quantile at this level, which is known only for a single random term.

        Its weight must not be negative, which holds since the weights of parts are 0 or 1.
        """
        if len(self.terms) > 1:
            raise NotImplementedError
        weight, law = self.terms[0]
        return self.known + weight * law.icdf(level)

    def log_prob(self, value: Array) -> Array:
        """The density is unknown, so draws get equal weights. The method exists because `is_distribution` needs it."""
        raise NotImplementedError


def summed(argument: str, value: Any, scope: Scope, weights: Mapping[str, Array] | None = None) -> Any:
    """Returns the weighted sum of a dict reward's parts, as one number or one distribution.

    Parts that are functions are called in `scope`. The weights default to 1. Any other reward is returned as it is.
    """
    if not isinstance(value, Mapping):
        return value
    known: ArrayLike = 0.0
    random_terms: list[tuple[ArrayLike, Any]] = []
    for name, declared in value.items():
        if not isinstance(name, str):
            raise ModelError(f"{argument} is a dict with the key {name!r}, and the names of parts are strings.")
        part_argument = f"{argument}[{name!r}]"
        part = evaluate(part_argument, declared, scope)
        weight = weights[name] if weights else 1.0
        if is_distribution(part):
            random_terms.append((weight, part))
            continue
        # `evaluate` returns a constant as it is. A function must pick its own amount, by naming `index`.
        is_constant = part is declared
        if "index" in scope and is_constant and np.ndim(part) == 1 and len(part) > 1:  # one amount for each date
            part = jnp.asarray(part)[scope["index"]()]
        known += weight * one_number(part_argument, part)
    return _RandomSum(known, random_terms) if random_terms else known


def part_names(seen: Mapping[str, tuple[str, ...] | None]) -> tuple[str, ...]:
    """Returns the names of all parts of a model's rewards, in the order in which they first appear.

    `seen` maps the argument of each reward that may pay anything to its keys, or to `None` if it is no dict. Either
    all of those rewards must be dicts, or none.
    """
    names: list[str] = []
    for keys in seen.values():
        if keys is not None:
            names += [key for key in keys if key not in names]
    for argument, keys in seen.items():
        if names and keys is None:
            raise ModelError(
                f"{argument} is one number, and other rewards are dicts with the keys {names}: make it a dict too."
            )
    if len(names) > MOST_PARTS:
        raise ModelError(f"The rewards have {len(names)} keys, and the limit is {MOST_PARTS}: merge some.")
    return tuple(names)
