"""Small networks as flat dicts of arrays, which files can hold by name. They run on NumPy and on JAX."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sdeprob.arrays import Array, namespace

Weights = dict[str, Array]


def dense_weights(rng: np.random.Generator, sizes: Sequence[int]) -> Weights:
    """Of a perceptron with these layers, whose outputs start at 0."""
    weights = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        size = 0 if layer == len(sizes) - 2 else 1
        weights[f"matrix_{layer}"] = size * rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        weights[f"bias_{layer}"] = size * rng.normal(0, min(0.5, 2 / inputs**0.5), outputs)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def dense(weights: Weights, values: Array, ramp: Callable[[Array], Array] | None = None) -> Array:
    """The perceptron on the last axis. By default it is smooth, so that it has a generator."""
    for layer in range(sum(name.startswith("matrix_") for name in weights)):
        values = (ramp or _smooth_ramp)(values) if layer else values
        values = values @ weights[f"matrix_{layer}"] + weights[f"bias_{layer}"]
    return values


def rising(outputs: Array, places: np.ndarray) -> Array:
    """Increasing numbers, one for each output, which are `places` less their mean where the outputs are 0.

    The first output stretches them all, and each other one a gap.
    """
    xp = namespace(outputs)
    gaps = np.diff(places).astype(np.float32) * _positive(outputs[..., :1]) * _positive(outputs[..., 1:])
    sums = np.triu(np.ones((len(places) - 1, len(places)), np.float32), 1)
    return xp.matmul(gaps, sums - sums.mean(-1, keepdims=True))


def _smooth_ramp(values: Array) -> Array:
    return values * (1 + namespace(values).tanh(values)) / 2


def _positive(values: Array) -> Array:
    """Exponential below 0, so that spreads can vanish, and linear above."""
    xp = namespace(values)
    return xp.exp(xp.where(values < 0, values, 0)) + xp.where(values < 0, 0, values)
