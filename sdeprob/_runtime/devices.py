"""Where work runs: on JAX's default device, or with none chosen on all of its default kind."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WORTH_A_TRANSFER = 2**19  # numbers, which a CPU takes some milliseconds to sort


def chosen_devices() -> list[Any]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def is_accelerated() -> bool:
    return chosen_devices()[0].platform != "cpu"


def free_bytes() -> float:
    """On the fullest of those devices. A CPU reports none, and counts as unlimited."""
    reports = (device.memory_stats() or {} for device in chosen_devices())
    return min(report.get("bytes_limit", float("inf")) - report.get("bytes_in_use", 0) for report in reports)


def full_precision() -> AbstractContextManager[Any]:
    """Matrix products that are traced within it keep all their digits. By default a GPU keeps three in float32."""
    return jax.default_matmul_precision("highest")


def sorted_rows(values: Any) -> Any:
    """Returns the floats in order along their last axis. Many concrete ones are sorted on an accelerator, if any."""
    if isinstance(values, jax.core.Tracer):
        return jnp.sort(values, axis=-1)
    if values.size < _WORTH_A_TRANSFER or not is_accelerated():
        return np.sort(values, axis=-1)
    count = values.shape[-1]
    padding = [(0, 0)] * (values.ndim - 1) + [(0, (1 << (count - 1).bit_length()) - count)]
    with jax.enable_x64(True):
        # Each length is compiled anew, so rows are filled up to a power of two, with NaNs since those are sorted last.
        ordered = jnp.sort(jax.device_put(np.pad(values, padding, constant_values=np.nan)), axis=-1)
    return np.array(jax.device_get(ordered)[..., :count])


def call_on_the_host(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """From under a transformation. A device that waits for the result takes no other work, so this uses the CPU."""

    def on_the_cpu(*arguments: Any) -> Any:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return function(*jax.device_get(arguments))

    return jax.pure_callback(on_the_cpu, shapes, *arguments, vmap_method="sequential")
