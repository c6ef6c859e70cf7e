"""A small perceptron. It runs on NumPy as on JAX, so that reading a trained one compiles nothing."""

import itertools
from collections.abc import Callable, Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from sdeprob.arrays import Array, namespace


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
