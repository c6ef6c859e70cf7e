"""From observations to a network's outputs: a perceptron, after convolutions if they are images."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Network
from sdeprob.agents.setting import Scales, Setting

# Filters, their side and their stride: for DQN (Mnih and others, 2015), and for MinAtar (Young and Tian, 2019).
_LARGE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((16, 3, 1),)
_LEAST_LARGE = 36


def new_network(setting: Setting, width: int | None, outputs: int, rng: np.random.Generator) -> Network:
    if not setting.is_image:
        return Network.new(rng, [setting.size, width or 64, width or 64, outputs])
    weights = {}
    (channels, *sides) = sorted(setting.shape)
    for layer, (filters, side, stride) in enumerate(_convolutions(setting)):
        size = (2 / (side * side * channels)) ** 0.5
        weights[f"filters_{layer}"] = rng.normal(0, size, (side * side * channels, filters)).astype(np.float32)
        weights[f"offsets_{layer}"] = np.zeros(filters, np.float32)
        channels = filters
        sides = [(length - side) // stride + 1 for length in sides]
    width = width or (512 if _convolutions(setting) is _LARGE else 128)
    return Network(weights | Network.new(rng, [channels * math.prod(sides), width, outputs]).weights)


def outputs(setting: Setting, scales: Scales, network: Network, observations: Array) -> Array:
    """For observations on one leading axis."""
    if setting.categories:
        return network(jax.nn.one_hot(observations - setting.first_category, setting.size) * setting.size**0.5)
    values = (observations.astype(np.float32) - scales["centre"]) / scales["reach"]
    if not setting.is_image:
        # A trained policy may go far beyond where first experience went.
        return network((values / (1 + values**2 / 36) ** 0.25).reshape(len(values), -1))
    values = jnp.moveaxis(values, 1 + int(np.argmin(setting.shape)), -1)
    for layer, (_, side, stride) in enumerate(_convolutions(setting)):
        filters = network.weights[f"filters_{layer}"]
        offsets = network.weights[f"offsets_{layer}"]
        values = jax.nn.relu(_patches(values, side, stride) @ filters + offsets)
    return network(values.reshape(len(values), -1), jax.nn.relu)


def of_action(values: Array, actions: Array) -> Array:
    """From `[row, action, ...]`, each row's own."""
    return jnp.einsum("ra,ra...->r...", jax.nn.one_hot(actions, values.shape[1]), values, precision="highest")


def _patches(images: Array, side: int, stride: int) -> Array:
    """On a last axis, for a side that is a multiple of the stride. XLA's own convolution is slow in a loop on a CPU."""
    rows = images.shape[1] // stride
    columns = images.shape[2] // stride
    reach = side // stride
    blocks = images[:, : rows * stride, : columns * stride].reshape(len(images), rows, stride, columns, -1)
    blocks = blocks.swapaxes(2, 3).reshape(len(images), rows, columns, -1)
    shifts = np.ndindex(reach, reach)
    return jnp.concatenate([blocks[:, i : rows - reach + 1 + i, j : columns - reach + 1 + j] for i, j in shifts], -1)


def _convolutions(setting: Setting) -> tuple[tuple[int, int, int], ...]:
    return _LARGE if sorted(setting.shape)[1] >= _LEAST_LARGE else _SMALL
