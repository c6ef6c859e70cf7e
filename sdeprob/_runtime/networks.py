"""A small multilayer perceptron, and its training by Adam.

The network runs on NumPy as on JAX, so that evaluating a trained one compiles nothing. Training is one compiled loop,
which can stop and be resumed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from sdeprob._runtime.arrays import Array, ArrayLike, namespace

Carry = TypeVar("Carry")

_MOST_BIAS_DEVIATION = 0.5  # caps the standard deviation of a layer's initial biases, where it has few inputs
_ANNEALING_POWER = 1.5  # the learning rate is proportional to this power of the share of the updates that is left


def _swish(values: Array) -> Array:
    """Returns `x sigmoid(2x)`, a smooth version of `max(x, 0)`."""
    return values * (1 + namespace(values).tanh(values)) / 2


class Network(eqx.Module):
    """A multilayer perceptron, with an optional linear map of the same inputs beside it.

    Attributes:
        weights: Layer `i` has `matrix_i` and `bias_i`, and the linear map is `straight`. Files use these names.
    """

    weights: dict[str, Array]

    @classmethod
    def new(cls, rng: np.random.Generator, sizes: Sequence[int], *, linear: int = 0, gain: float = 1.0) -> "Network":
        """Returns a network with random hidden layers, all of whose outputs are 0.

        Args:
            sizes: The number of inputs, the width of each hidden layer, and the number of outputs.
            linear: The number of outputs of the linear map. With 0 there is no such map.
            gain: A factor on the hidden layers' weights and biases. The weights' variance is otherwise `2 / inputs`.
        """
        weights = {}
        if linear:
            weights["straight"] = np.zeros((sizes[0], linear))
        last_layer = len(sizes) - 2
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            # A last layer of zeros makes every output 0. The hidden layers are random, so that their units differ.
            scale = 0 if layer == last_layer else gain
            weight_deviation = (2 / inputs) ** 0.5
            bias_deviation = min(_MOST_BIAS_DEVIATION, 2 / inputs**0.5)
            weights[f"matrix_{layer}"] = scale * rng.normal(0, weight_deviation, (inputs, outputs))
            weights[f"bias_{layer}"] = scale * rng.normal(0, bias_deviation, outputs)
        return cls({name: array.astype(np.float32) for name, array in weights.items()})

    def __call__(
        self, values: Float[Array, "... input"], activation: Callable[[Array], Array] = _swish
    ) -> Float[Array, "... output"]:
        """Applies the perceptron. The default activation is smooth, so that an SDE's generator can be applied to it."""
        layers = sum(name.startswith("matrix_") for name in self.weights)
        for layer in range(layers):
            if layer > 0:
                values = activation(values)
            values = values @ self.weights[f"matrix_{layer}"] + self.weights[f"bias_{layer}"]
        return values

    def linear(self, values: Float[Array, "... input"]) -> Float[Array, "... output"]:
        """Applies the linear map alone."""
        return values @ self.weights["straight"]


def rising(outputs: Float[Array, "... n"], places: Float[np.ndarray, " n"]) -> Float[Array, "... n"]:
    """Maps a network's unconstrained outputs to increasing numbers with mean 0, such as centred quantiles.

    The gaps between the results are those between the increasing `places`, times positive factors. The first output
    sets a factor for all the gaps, and each other output a factor for one gap. Outputs of 0 give factors of 1.

    So quantiles that a network predicts cannot cross, and an untrained network gives the centred `places`.
    """
    xp = namespace(outputs)
    gaps = np.diff(places).astype(np.float32) * _positive(outputs[..., :1]) * _positive(outputs[..., 1:])
    # Column `j` of this matrix sums the gaps before place `j`. Centring its rows centres the results.
    summation = np.triu(np.ones((len(places) - 1, len(places)), np.float32), 1)
    return xp.matmul(gaps, summation - summation.mean(-1, keepdims=True))


def _positive(values: Array) -> Array:
    """Returns `exp(x)` below 0, so that spreads can vanish, and `1 + x` above."""
    xp = namespace(values)
    return xp.exp(xp.where(values < 0, values, 0)) + xp.where(values < 0, 0, values)


class Adam(NamedTuple):
    """The settings of the Adam optimiser, and the schedule of its learning rate.

    Attributes:
        rate: The learning rate, before warm-up and annealing reduce it.
        updates: The number of updates after which the rate has fallen to 0. With `None` it does not fall.
        warmup: The number of updates over which the rate first rises, linearly.
        memory: The decay of the average of squared gradients, which Adam calls β₂.
        clip: The largest norm of a gradient. A larger one is scaled down to it.
    """

    rate: ArrayLike
    updates: ArrayLike | None = None
    warmup: ArrayLike = 1
    memory: float = 0.99
    clip: float | None = None

    def rate_at(self, index: ArrayLike) -> jax.Array:
        """Returns the learning rate of the update with this index, which counts from 0."""
        rate = self.rate
        if self.updates is not None:
            share_left = jnp.maximum(1 - index / self.updates, 0)
            rate = rate * share_left**_ANNEALING_POWER
        warmed_up = jnp.minimum((index + 1) / self.warmup, 1)
        return (warmed_up * rate).astype(np.float32)


class TrainingState(NamedTuple):
    """All that is needed to resume training. Adam's two moments have the structure of the weights."""

    weights: PyTree  # a network, or a pytree of them
    first_moment: PyTree
    second_moment: PyTree
    updates: Array  # the number made so far

    @classmethod
    def new(cls, weights: PyTree) -> "TrainingState":
        """Returns the state before the first update, with a copy of every array on the device."""
        zeros = jax.tree.map(np.zeros_like, weights)
        return jax.tree.map(jnp.array, cls(weights, zeros, zeros, np.zeros((), np.int32)))


def train(
    gradient: Callable[[PyTree, jax.Array, Carry], tuple[PyTree, Carry]],
    state: TrainingState,
    carry: Carry,
    until: ArrayLike,
    adam: Adam,
) -> tuple[TrainingState, Carry]:
    """Makes Adam updates until there have been `until` in all, and returns the last state and carry.

    `gradient(weights, index, carry)` returns the gradient of the loss for the update with this index, and the next
    carry. The carry is whatever the caller passes from one update to the next.
    """
    import optax

    def update(index: jax.Array, before: tuple[TrainingState, Carry]) -> tuple[TrainingState, Carry]:
        state, carry = before
        slope, carry = gradient(state.weights, index, carry)
        if adam.clip:
            slope, _ = optax.clip_by_global_norm(adam.clip).update(slope, optax.EmptyState())
        # Optax's state is made from ours at each update. Its count, which corrects the moments' bias, is the index.
        moments = optax.ScaleByAdamState(index, state.first_moment, state.second_moment)
        direction, moments = optax.scale_by_adam(b2=adam.memory).update(slope, moments)
        change = optax.tree.scale(-adam.rate_at(index), direction)
        weights = optax.apply_updates(state.weights, change)
        return TrainingState(weights, moments.mu, moments.nu, index + 1), carry

    return jax.lax.fori_loop(state.updates, jnp.asarray(until, np.int32), update, (state, carry))
