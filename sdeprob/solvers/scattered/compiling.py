"""Compiling the stages of a solve, which are many small programs around a few matrix products."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from sdeprob.arrays import is_staging, is_traced
from sdeprob.devices import full_precision, is_accelerated

# XLA's newer emitters take half as long again to compile these, and run no faster. Later versions have no choice.
_OPTIONS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {}


def compiled(function: Callable[..., Any], static_argnames: Any = (), is_small: bool = False) -> Callable[..., Any]:
    """As `jax.jit`, with products in full precision, which a GPU would otherwise round.

    A program that `is_small` runs in less time than optimising it would take.
    """
    inner = jax.jit(function, static_argnames=static_argnames)
    options = _OPTIONS | ({"xla_backend_optimization_level": 0} if is_small else {})
    on_a_cpu = jax.jit(function, static_argnames=static_argnames, compiler_options=options)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        with full_precision():
            # Only an outermost call can have options, and these would slow an accelerator.
            is_plain = is_staging() or is_traced(arguments) or is_accelerated()
            return (inner if is_plain else on_a_cpu)(*arguments)

    return call
