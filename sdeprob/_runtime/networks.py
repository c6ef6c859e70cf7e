"""A small perceptron. It runs on NumPy as on JAX, so that reading a trained one compiles nothing."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, namespace


def _smooth_ramp(values: Array) -> Array:
    return values * (1 + namespace(values).tanh(values)) / 2


class Network(eqx.Module):
    """Files hold its arrays under their names in `weights`."""

    weights: dict[str, Array]

    @classmethod
    def new(cls, rng: np.random.Generator, sizes: Sequence[int], *, linear: int = 0, gain: float = 1.0) -> "Network":
        """With layers of these sizes, and a linear map beside them with so many outputs. All outputs start at 0."""
        weights = {"straight": np.zeros((sizes[0], linear))} if linear else {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            size = 0 if layer == len(sizes) - 2 else gain
            weights[f"matrix_{layer}"] = size * rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
            weights[f"bias_{layer}"] = size * rng.normal(0, min(0.5, 2 / inputs**0.5), outputs)
        return cls({name: array.astype(np.float32) for name, array in weights.items()})

    def __call__(
        self, values: Float[Array, "... input"], activation: Callable[[Array], Array] = _smooth_ramp
    ) -> Float[Array, "... output"]:
        """By default it is smooth, so that it has a generator."""
        for layer in range(sum(name.startswith("matrix_") for name in self.weights)):
            values = activation(values) if layer else values
            values = values @ self.weights[f"matrix_{layer}"] + self.weights[f"bias_{layer}"]
        return values

    def linear(self, values: Float[Array, "... input"]) -> Float[Array, "... output"]:
        return values @ self.weights["straight"]


def rising(outputs: Array, places: np.ndarray) -> Array:
    """Increasing numbers, one for each output, which are `places` less their mean where the outputs are 0.

    The first output stretches them all, and each other one a gap.
    """
    xp = namespace(outputs)
    gaps = np.diff(places).astype(np.float32) * _positive(outputs[..., :1]) * _positive(outputs[..., 1:])
    sums = np.triu(np.ones((len(places) - 1, len(places)), np.float32), 1)
    return xp.matmul(gaps, sums - sums.mean(-1, keepdims=True))


def _positive(values: Array) -> Array:
    """Exponential below 0, so that spreads can vanish, and linear above."""
    xp = namespace(values)
    return xp.exp(xp.where(values < 0, values, 0)) + xp.where(values < 0, 0, values)


# MERGED:
# Stochastic gradient descent with Adam, as one compiled loop that can stop and go on.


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
