"""The network that every agent uses: a multilayer perceptron, which follows convolutions if observations are images.

A saved agent is its weights alone, so how this module reads them is part of the file format.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.networks import Network
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting


class _Convolution(NamedTuple):
    """A layer of square filters, with no padding. Its side and its stride are in pixels."""

    filters: int
    side: int
    stride: int


# Large images take the layers of DQN (Mnih and others, 2015), and small ones that of MinAtar (Young and Tian, 2019).
_LARGE_IMAGE_LAYERS = (_Convolution(32, 8, 4), _Convolution(64, 4, 2), _Convolution(64, 3, 1))
_SMALL_IMAGE_LAYERS = (_Convolution(16, 3, 1),)
_LEAST_LARGE_SIDE = 36  # pixels, which is the least of which DQN's layers leave one

_VECTOR_WIDTH = 64  # units in each of two hidden layers, by default
_SMALL_IMAGE_WIDTH = 128  # units in the one hidden layer, by default
_LARGE_IMAGE_WIDTH = 512  # units in the one hidden layer, by default
_LINEAR_RANGE = 6  # in an observation's spread; beyond it, an input grows only as the square root


def new_network(setting: TaskSetting, width: int | None, outputs: int, rng: np.random.Generator) -> Network:
    """Returns an untrained network for the setting's observations, whose outputs all start at 0."""
    if setting.is_image:
        return _new_image_network(setting, width, outputs, rng)
    width = width or _VECTOR_WIDTH
    return Network.new(rng, [setting.size, width, width, outputs])


def _new_image_network(setting: TaskSetting, width: int | None, outputs: int, rng: np.random.Generator) -> Network:
    """Returns convolutions, whose filters have the variance `2 / inputs`, followed by one hidden layer."""
    weights: dict[str, Array] = {}
    channels, *image_sides = sorted(setting.shape)  # the shortest axis holds the channels
    for index, layer in enumerate(_convolutions(setting)):
        inputs = layer.side * layer.side * channels
        deviation = (2 / inputs) ** 0.5
        weights[f"filters_{index}"] = rng.normal(0, deviation, (inputs, layer.filters)).astype(np.float32)
        weights[f"offsets_{index}"] = np.zeros(layer.filters, np.float32)
        channels = layer.filters
        image_sides = [(length - layer.side) // layer.stride + 1 for length in image_sides]

    default_width = _LARGE_IMAGE_WIDTH if _is_large_image(setting) else _SMALL_IMAGE_WIDTH
    perceptron = Network.new(rng, [channels * math.prod(image_sides), width or default_width, outputs])
    return Network(weights | perceptron.weights)


def outputs(
    setting: TaskSetting, scales: AgentScales, network: Network, observations: ObservationBatch
) -> Float[Array, "batch output"]:
    """Normalises the observations, and returns the network's outputs for them."""
    if setting.categories:
        one_hot = jax.nn.one_hot(observations - setting.first_category, setting.size)
        return network(one_hot * setting.size**0.5)  # the inputs' mean square is then 1
    inputs = (observations.astype(np.float32) - scales["centre"]) / scales["reach"]
    if setting.is_image:
        return _image_outputs(setting, network, inputs)
    # Large inputs are compressed, since a trained policy may go far beyond where the warm-up went.
    compressed = inputs / (1 + inputs**2 / _LINEAR_RANGE**2) ** 0.25
    return network(compressed.reshape(len(inputs), -1))


def _image_outputs(setting: TaskSetting, network: Network, images: ObservationBatch) -> Float[Array, "batch output"]:
    """Applies the convolutions and then the perceptron to normalised images, with ReLU between all layers."""
    channel_axis = 1 + int(np.argmin(setting.shape))
    features = jnp.moveaxis(images, channel_axis, -1)
    for index, layer in enumerate(_convolutions(setting)):
        filters = network.weights[f"filters_{index}"]
        offsets = network.weights[f"offsets_{index}"]
        features = jax.nn.relu(_patches(features, layer.side, layer.stride) @ filters + offsets)
    return network(features.reshape(len(features), -1), jax.nn.relu)


def at_action(values: Float[Array, "batch action ..."], actions: Int[Array, " batch"]) -> Float[jax.Array, "batch ..."]:
    """Returns `values[i, actions[i]]` for each `i` of the batch, as a product with one-hot vectors."""
    one_hot = jax.nn.one_hot(actions, values.shape[1])
    return jnp.einsum("ra,ra...->r...", one_hot, values, precision="highest")


def _patches(
    images: Float[jax.Array, "batch height width channel"], side: int, stride: int
) -> Float[jax.Array, "batch row column patch"]:
    """Returns the pixels under each position of a filter, flattened, so that a convolution is a matrix product.

    XLA's own convolution is slow inside a loop on a CPU. `side` must be a multiple of `stride`: the image is cut into
    square blocks of `stride` pixels a side, and each patch is then a square of neighbouring blocks.
    """
    size = len(images)
    block_rows = images.shape[1] // stride
    block_columns = images.shape[2] // stride
    cropped = images[:, : block_rows * stride, : block_columns * stride]
    # The axes are (batch, block row, row in block, block column, column in block and channel). The next line gathers
    # each block's pixels on the last axis.
    blocks = cropped.reshape(size, block_rows, stride, block_columns, -1)
    blocks = blocks.swapaxes(2, 3).reshape(size, block_rows, block_columns, -1)

    blocks_a_side = side // stride
    patch_rows = block_rows - blocks_a_side + 1
    patch_columns = block_columns - blocks_a_side + 1
    shifted_blocks = [
        blocks[:, down : down + patch_rows, across : across + patch_columns]
        for down, across in np.ndindex(blocks_a_side, blocks_a_side)
    ]
    return jnp.concatenate(shifted_blocks, -1)


def _is_large_image(setting: TaskSetting) -> bool:
    _channels, shorter_side, _longer_side = sorted(setting.shape)
    return shorter_side >= _LEAST_LARGE_SIDE


def _convolutions(setting: TaskSetting) -> tuple[_Convolution, ...]:
    return _LARGE_IMAGE_LAYERS if _is_large_image(setting) else _SMALL_IMAGE_LAYERS
