"""`jax.jit` for the library's own functions, with a bound on the memory that their compiled code takes.

JAX keeps every program for as long as its function lives, so a sweep over many models would fill the memory. Each
`Compiled` function counts its programs. Past the bound, the functions that were used least recently drop theirs. A
user's own compiled code is never touched.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from sdeprob._runtime.arrays import is_staging, is_traced
from sdeprob._runtime.casts import own_casts
from sdeprob._runtime.devices import full_precision, is_accelerated
from sdeprob._runtime.entry import default_promotion
from sdeprob._runtime.forks import refuse_if_forked

_MOST_PROGRAMS = 120  # of 1 to 15 MB each, and about 600 MB in all

# These suit a program of many small kernels, where splitting each among the cores costs more than it gains.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_prefer_vector_width": 512}
# XLA's newer emitters take half as long again to compile linear algebra, and run no faster. JAX 0.11 has no others.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {}

_functions: list["Compiled"] = []
_ticks = itertools.count()


class Compiled:
    """A function that XLA compiles. Make these once, when a module is imported.

    Args:
        cpu_options: XLA's options for a CPU. An accelerator, or a call within another compiled function, gets none.
        settings: The other arguments of `jax.jit`.

    Attributes:
        jitted: The function as `jax.jit` gives it, with no options.
        programs: The number of times that it has been traced, since its code was last dropped.
    """

    def __init__(self, function: Callable[..., Any], cpu_options: Mapping[str, Any] | None = None, **settings: Any):
        @functools.wraps(function)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            self.programs += 1  # JAX runs this Python code only when it needs a new program
            with own_casts(), default_promotion():
                return function(*arguments, **keywords)

        functools.update_wrapper(self, function)
        self.programs = 0
        self.jitted = jax.jit(counted, **settings)
        self._with_options = jax.jit(counted, compiler_options=dict(cpu_options), **settings) if cpu_options else None
        self.last_used = next(_ticks)
        _functions.append(self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        refuse_if_forked()
        self.last_used = next(_ticks)
        # The options are for a CPU, and JAX accepts compiler options only on an outermost `jit`.
        if self._with_options is None or is_accelerated() or is_staging() or is_traced(arguments):
            result = self.jitted(*arguments, **keywords)
        else:
            result = self._with_options(*arguments, **keywords)
        _drop_old_programs()
        return result

    def clear_cache(self) -> None:
        """Drops this function's compiled programs."""
        self.programs = 0
        self.jitted.clear_cache()  # type: ignore[attr-defined]
        if self._with_options is not None:
            self._with_options.clear_cache()  # type: ignore[attr-defined]


def jit(function: Callable[..., Any], **settings: Any) -> Compiled:
    """Returns `jax.jit(function, **settings)`, with its programs counted."""
    return Compiled(function, **settings)


def jit_on_one_core(function: Callable[..., Any], **settings: Any) -> Compiled:
    """Compiles a program that each thread runs on a core of its own."""
    return Compiled(function, _ONE_CORE, **settings)


def jit_linear_algebra(function: Callable[..., Any], *, is_small: bool = False, **settings: Any) -> Compiled:
    """Compiles a function with its matrix products in full precision, which a GPU would otherwise round.

    A program that `is_small` runs in less time than optimising it would take.
    """

    @functools.wraps(function)
    def precise(*arguments: Any, **keywords: Any) -> Any:
        with full_precision():
            return function(*arguments, **keywords)

    cpu_options: dict[str, bool | int] = dict(_OLDER_EMITTERS)
    if is_small:
        cpu_options["xla_backend_optimization_level"] = 0
    return Compiled(precise, cpu_options, **settings)


def _drop_old_programs() -> None:
    """Clears the functions that were used least recently, until the programs in all are within the bound."""
    while sum(function.programs for function in _functions) > _MOST_PROGRAMS:
        # Functions with no programs sort last. They are not filtered out, since another thread may have dropped
        # everything meanwhile, and any function is then as good as another.
        oldest = min(_functions, key=lambda function: (function.programs == 0, function.last_used))
        oldest.clear_cache()
