"""The devices that work runs on: JAX's default device, or if none is chosen, all devices of its default kind."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from sdeprob._runtime.arrays import Array

_WORTH_A_TRANSFER = 2**19  # numbers, which a CPU takes some milliseconds to sort


def chosen_devices() -> list[Any]:
    """Returns the `jax.Device`s to work on. JAX's setting is a device, the name of a platform, or `None`."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def is_accelerated() -> bool:
    """Returns whether work runs on a GPU or another device that is not a CPU."""
    return chosen_devices()[0].platform != "cpu"


def free_bytes() -> float:
    """Returns the free memory of the fullest chosen device. A CPU reports none, and counts as unlimited."""
    reports = (device.memory_stats() or {} for device in chosen_devices())
    return min(report.get("bytes_limit", math.inf) - report.get("bytes_in_use", 0) for report in reports)


def full_precision() -> AbstractContextManager[object]:
    """Matrix products that are traced within it keep all their digits. By default a GPU keeps three in float32."""
    return jax.default_matmul_precision("highest")


@overload
def sorted_rows(values: np.ndarray) -> np.ndarray: ...
@overload
def sorted_rows(values: jax.Array) -> Array: ...
def sorted_rows(values: Array) -> Array:
    """Returns the floats in order along their last axis. Many concrete ones are sorted on an accelerator, if any."""
    if isinstance(values, jax.core.Tracer):
        return jnp.sort(values, axis=-1)
    if values.size < _WORTH_A_TRANSFER or not is_accelerated():
        return np.sort(values, axis=-1)

    # Each length is compiled anew, so rows are filled up to a power of two, with NaNs since those are sorted last.
    length = values.shape[-1]
    padded_length = 1 << (length - 1).bit_length()
    padding = [(0, 0)] * (values.ndim - 1) + [(0, padded_length - length)]
    padded = np.pad(values, padding, constant_values=np.nan)
    with jax.enable_x64(True):
        ordered = jnp.sort(jax.device_put(padded), axis=-1)
    return np.array(jax.device_get(ordered)[..., :length])


def call_on_the_host(function: Callable[..., PyTree], shapes: PyTree, *arguments: PyTree) -> PyTree:
    """Calls a function of concrete arrays from under a JAX transformation. Its results must have these `shapes`.

    A device that waits for the result takes no other work, so any JAX code in the function runs on the CPU.
    """

    def on_the_cpu(*arguments: PyTree) -> PyTree:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return function(*jax.device_get(arguments))

    return jax.pure_callback(on_the_cpu, shapes, *arguments, vmap_method="sequential")
