"""The branches of a traced coefficient that differ between paths. `_tracing/branches.py` defines a branch."""

import jax
import numpy as np

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._runtime.caching import kept_with_first
from sdeprob._tracing.branches import Branches
from sdeprob.problem.priors import is_open
from sdeprob.problem.tracing import CoefficientProgram, Point, Traced


def branches_of(traced: Traced, uncertain: tuple[int, ...] | None = None) -> Branches:
    """Returns the coefficient's branches.

    Args:
        uncertain: The places of the constants that differ between paths. By default they are the `Open` ones.
    """
    return _branches(traced.program, open_places(traced) if uncertain is None else uncertain, len(traced.constants))


def open_places(traced: Traced) -> tuple[int, ...]:
    """Returns the places of the constants that each path supplies. Once it has, they can no longer be told."""
    return tuple(place for place, constant in enumerate(traced.constants) if is_open(constant))


def margins_of(traced: Traced, uncertain: tuple[int, ...], point: Point, *extra: ArrayLike) -> jax.Array:
    """Returns the margin of each side of the coefficient's branches, at this point."""
    return branches_of(traced, uncertain).margins(traced.inputs(point, *extra))


@kept_with_first
def _branches(program: CoefficientProgram, uncertain: tuple[int, ...], constant_count: int) -> Branches:
    variables = program.jaxpr.invars
    # All paths share the time, which follows the constants, and a date's index, which is the only input in int32.
    varies = [place in uncertain for place in range(constant_count)] + [False]
    varies += [variable.aval.dtype != np.int32 for variable in variables[constant_count + 1 :]]  # type: ignore[attr-defined]
    return Branches(program.jaxpr, varies)
