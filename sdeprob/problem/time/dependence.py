"""Which parts of a traced coefficient depend on the time and on parameters alone."""

import functools

import jax

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._tracing.time_dependence import TimeDependence, marked_as_unsearched, time_dependence
from sdeprob.problem.tracing import CoefficientProgram, Traced

_MOST_REMEMBERED = 256  # analyses of programs


def unsearched(t: ArrayLike) -> jax.Array:
    """Returns the same time, marked so that no switch is looked for in what a coefficient computes from it."""
    return marked_as_unsearched(t)


def dependence_of(traced: Traced, *, has_clocks: bool = False) -> TimeDependence:
    """Returns how the coefficient depends on the time.

    A constant that is `None` is taken as unknown: `Probe.of` puts that in place of each one that is traced. With
    clocks, the state is taken to follow the time.
    """
    is_unknown = tuple(constant is None for constant in traced.constants)
    return _remembered_dependence(traced.program, is_unknown, has_clocks)


@functools.lru_cache(_MOST_REMEMBERED)
def _remembered_dependence(
    program: CoefficientProgram, is_unknown: tuple[bool, ...], has_clocks: bool
) -> TimeDependence:
    return time_dependence(program.jaxpr, is_unknown, state_follows_time=has_clocks)
