"""Refusing a coefficient that takes an index out of range, where JAX would read the nearest entry or drop the write.

This module chooses the points at which a coefficient is tried. `_tracing/indices.py` checks the indices at one point.
It does not use `jax.experimental.checkify`, which also reports an entry that `jnp.where` discards, and an index that
the user has asked to clip or fill, and so would refuse sound models. `tests/_tracing/test_unit_indices.py` shows both.

A lookup is an equation that takes an index, and a misread is one whose index is out of range. A mark is a jump's size
or a date's index.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, ArrayLike, is_traced, namespace
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.indices import IndexOutOfRange, first_misread, indexing_equations
from sdeprob._tracing.sources import source_line
from sdeprob.errors import ModelError
from sdeprob.problem.dates import rounding_of
from sdeprob.problem.parts import Dated
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import CoefficientProgram, Traced

_SCATTERED_POINTS = 256  # at which a coefficient is tried before any path is known
_NEAREST = 1e-3  # the least distance of such a point from the start, relative to 1 + |start|
_FURTHEST = 1e6  # the greatest such distance
_SPAN_WITH_NO_HORIZON = 1e6  # in the model's unit of time
_END_MARGIN = 1e-9  # the share of the span that is left out at each end, since a table may end just where time does


def lookups_of(program: CoefficientProgram) -> list[JaxprEqn]:
    """Returns the equations in which a user's own code takes an index, without asking for it to be clipped."""
    return list(indexing_equations(program.jaxpr))


def misread(
    traced: Traced, problem: FullProblem, t: ArrayLike, x: Array, key_data: Array, mark: Array | None = None
) -> IndexOutOfRange:
    """Returns the first index out of range at one point. `key_data` and `mark` are used only if it takes them."""
    extra = [key_data, mark][: len(traced.extra_types)]
    return first_misread(traced.program.jaxpr, traced.inputs(problem.point(t, x), *extra))


def check_at(
    traced: Traced, problem: FullProblem, times: Float[Array, " point"], states: Float[Array, "point d"]
) -> None:
    """Refuses an index that is out of range at any of these points.

    `fit` gives it the observed points. The key and any mark are taken to be 0.
    """
    if lookups_of(traced.program):
        marks = np.zeros(len(times), np.int32)
        refuse(traced, _misreads_at(traced, problem, times, states, marks), times)


def check_fixed_indices(problem: FullProblem, start: Array) -> None:
    """Refuses an index that is out of range, and has the same value in every state and at all times.

    An index that varies may be out of range only where no path goes, so it is left to `check_lookups_on_paths`. An
    index counts as fixed if every one of the `scattered` points misreads, and all with the same value. A coefficient
    with traced numbers is skipped, since its indices have no values yet.
    """
    for traced in problem.coefficients:
        if lookups_of(traced.program) and not is_traced(traced, problem.t0, problem.horizon, start):
            misreads = scattered(traced, problem, start)
            if (misreads.lookup >= 0).all() and np.ptp(misreads.value) == 0:
                refuse(traced, misreads, None)


def check_dates(problem: FullProblem, start: Array, end: float) -> None:
    """Refuses an index that is out of range on a date up to `end`, whatever the state."""
    for traced, misreads, times in misreads_on_dates(problem, start, end):
        refuse(traced, misreads, times)


def misreads_on_dates(
    problem: FullProblem, start: Array, end: float
) -> Iterator[tuple[Traced, IndexOutOfRange, np.ndarray]]:
    """Yields each coefficient of an `At` that takes an index, its misreads on the dates up to `end`, and those dates.

    The dates must be known. The start and the coefficients may be traced, and the misreads then are too.
    """
    for dated in problem.dated:
        times, indices = _dates_that_come(dated, problem.t0, end)
        for part in (dated.reward, dated.update):
            if part is not None and len(times) and lookups_of(part.draw.program):
                yield part.draw, _misreads_in_any_state(part.draw, problem, start, times, indices), times


def _dates_that_come(dated: Dated, t0: Array, end: float) -> tuple[np.ndarray, Array]:
    """Returns the dates after `t0` and up to `end`, and the `index` that a user's function sees on each."""
    first_position, times = dated.schedule.between(float(t0), end)
    comes = (times > t0) & (times <= end + rounding_of(float) * abs(end))
    indices = dated.schedule.index(first_position + np.flatnonzero(comes))
    return times[comes], indices.astype(np.int32)


def _misreads_in_any_state(
    traced: Traced, problem: FullProblem, start: Array, times: np.ndarray, indices: Array
) -> IndexOutOfRange:
    """Returns the misreads on these dates. One matters only if it is the same at the start as in an unrelated state.

    Such an index is taken not to depend on the state, so every path that reaches the date will meet it.
    """

    def misreads_in(state: Array) -> IndexOutOfRange:
        return _misreads_at(traced, problem, times, namespace(state).tile(state, (len(times), 1)), indices)

    at_start = misreads_in(start)
    # The numbers are arbitrary. They only move every component, even one that is 0.
    elsewhere = misreads_in(3 * start + 7.3)
    is_fixed = (at_start.lookup == elsewhere.lookup) & (at_start.value == elsewhere.value)
    return at_start._replace(matters=is_fixed & (at_start.matters | elsewhere.matters))


def states_around(start: Float[Array, " d"], nearest: float, furthest: float) -> Float[Array, "point d"]:
    """Returns states in fixed random directions, at distances from the start that are relative to `1 + |start|`."""
    distances = np.geomspace(nearest, furthest, _SCATTERED_POINTS)
    directions = np.random.default_rng(0).normal(size=(_SCATTERED_POINTS, len(start)))
    return start + distances[:, None] * (1 + np.abs(start)) * directions


def scattered(traced: Traced, problem: FullProblem, start: Array) -> IndexOutOfRange:
    """Returns the first index out of range at each of many points, at distances of every size from the start.

    Paths may never reach these points, so a misread here shows only that one is possible.
    """
    states = states_around(start, _NEAREST, _FURTHEST)
    span = _SPAN_WITH_NO_HORIZON if problem.horizon is None else problem.horizon - problem.t0
    times = problem.t0 + span * np.linspace(_END_MARGIN, 1 - _END_MARGIN, _SCATTERED_POINTS)
    return _misreads_at(traced, problem, times, states, np.arange(_SCATTERED_POINTS, dtype=np.int32))


def refuse(traced: Traced, misreads: IndexOutOfRange, times: Array | None) -> None:
    """Raises an error for the first of the misreads that matters, if any does. `times` are those of their points."""
    points = np.flatnonzero(misreads.matters)
    if not len(points):
        return
    first = points[0]
    lookup, index, size, _ = (np.ravel(field)[first] for field in misreads)
    if index < 0:  # JAX has added the size to the index that the user wrote
        index = index - size
    place = source_line(lookups_of(traced.program)[lookup])
    when = "" if times is None else f" at t = {np.ravel(times)[first]:.4g}"
    raise ModelError(
        f"{traced.program.argument} takes the index {index} of an axis of {size} "
        f"entries{when}, in {place}. Lengthen the array, or if the last entry is meant to hold, jnp.clip the index."
    )


def _misreads_at(
    traced: Traced,
    problem: FullProblem,
    times: Float[Array, " point"],
    states: Float[Array, "point d"],
    marks: Int[Array, " point"],
) -> IndexOutOfRange:
    """Returns the first index out of range at each point, concretely unless the coefficient or a state is traced."""
    if is_traced(traced, states):
        return _compiled_misreads(traced, problem, times, states, marks)
    with jax.core.eval_context():
        # The problem only makes the points, so ones can stand in for any of its numbers that are traced.
        concrete = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf, problem)
        return jax.tree.map(np.asarray, _compiled_misreads(traced, concrete, times, states, marks))


@jit
def _compiled_misreads(
    traced: Traced, problem: FullProblem, times: jax.Array, states: jax.Array, marks: jax.Array
) -> IndexOutOfRange:
    """Returns the first index out of range at each point. A point's mark also serves as the data of its key."""
    mark_shape = traced.extra_types[-1].shape if traced.extra_types else ()

    def at_point(t: jax.Array, x: jax.Array, mark: jax.Array) -> IndexOutOfRange:
        return misread(traced, problem, t, x, jnp.full(2, mark, np.uint32), jnp.full(mark_shape, mark))

    return jax.vmap(at_point)(times, states, marks)
