"""Stochastic gradient descent with Adam, as one compiled loop that can stop and go on."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array

Carry = TypeVar("Carry")


class Adam(NamedTuple):
    rate: Array
    updates: Array = None  # by which the rate has fallen to 0; with none, it stays
    warmup: Array = 1  # the updates over which it first rises
    memory: float = 0.99  # the decay of the second moment
    clip: float | None = None  # the largest norm of a gradient

    def rate_at(self, index: Array) -> Array:
        annealed = 1.0 if self.updates is None else jnp.maximum(1 - index / self.updates, 0) ** 1.5
        return (self.rate * annealed * jnp.minimum((index + 1) / self.warmup, 1)).astype(np.float32)


class TrainingState(NamedTuple):
    weights: Any  # a network, or a pytree of them
    first_moment: Any
    second_moment: Any
    updates: Array  # made so far

    @classmethod
    def new(cls, weights: Any) -> "TrainingState":
        blank = jax.tree.map(np.zeros_like, weights)
        return jax.tree.map(jnp.array, cls(weights, blank, blank, np.int32(0)))


def train(
    gradient: Callable[[Any, Array, Carry], tuple[Any, Carry]],
    state: TrainingState,
    carry: Carry,
    until: Array,
    adam: Adam,
) -> tuple[TrainingState, Carry]:
    """Updates until there have been `until` in all. `gradient(weights, index, carry)` also gives the next carry."""
    import optax

    def update(index: Array, both: tuple[TrainingState, Carry]) -> tuple[TrainingState, Carry]:
        (weights, *moments, _), carry = both
        slope, carry = gradient(weights, index, carry)
        if adam.clip:
            slope, _ = optax.clip_by_global_norm(adam.clip).update(slope, optax.EmptyState())
        direction, after = optax.scale_by_adam(b2=adam.memory).update(slope, optax.ScaleByAdamState(index, *moments))
        weights = optax.apply_updates(weights, optax.tree.scale(-adam.rate_at(index), direction))
        return TrainingState(weights, after.mu, after.nu, index + 1), carry

    return jax.lax.fori_loop(state.updates, jnp.asarray(until, np.int32), update, (state, carry))
