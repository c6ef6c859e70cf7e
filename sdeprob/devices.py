"""Where work runs: on JAX's default device, or with none chosen on all of its default kind."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# For programs of many small kernels, where splitting each among the cores costs more than it gains.
ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_prefer_vector_width": 512}


def chosen_devices() -> list[Any]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def is_accelerated() -> bool:
    return chosen_devices()[0].platform != "cpu"


def free_bytes() -> float:
    """On the fullest of those devices. A CPU reports none, and counts as unlimited."""
    reports = (device.memory_stats() or {} for device in chosen_devices())
    return min(report.get("bytes_limit", float("inf")) - report.get("bytes_in_use", 0) for report in reports)


def jit_on_one_core(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.jit`, for a program that each thread runs on a core of its own. An accelerator gets no CPU options."""
    on_cpu, plain = jax.jit(function, compiler_options=ONE_CORE, **settings), jax.jit(function, **settings)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (plain if is_accelerated() else on_cpu)(*arguments)

    return call


def call_on_the_host(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """From under a transformation. A device that waits for the result takes no other work, so this uses the CPU."""

    def on_the_cpu(*arguments: Any) -> Any:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return function(*jax.device_get(arguments))

    return jax.pure_callback(on_the_cpu, shapes, *arguments, vmap_method="sequential")
