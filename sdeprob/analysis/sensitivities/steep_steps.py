"""Finding the coefficients that are continuous, and yet rise so steeply somewhere that they act as jumps.

Hardly any path falls within a step such as `tanh(1e5 x)`. The mean of the paths' own derivatives then misses it, and
nothing in their scatter shows that. Such a step can be written in any number of ways, so it is found from values alone:
each coefficient is scanned along segments between the states of a pilot run.

A *cell* is the stretch between two neighbouring points of a scan. A step is a cell whose change stands out from those
on both sides of it, by more than those vary among themselves. Neither a kink nor a smooth bend does that. A second,
closer scan then looks at the highest step of each segment.
"""

import dataclasses
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, divide, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.primitives import AFFINE, POLYNOMIAL, UNKNOWN
from sdeprob.accuracy.gradients import bias_of_gradients
from sdeprob.accuracy.solution import Task
from sdeprob.errors import SolverError
from sdeprob.problem.priors import is_open, supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.planning import plan_simulation, timeline_of

_PILOT_NUMBERS = 2**18  # the pilot run's paths times their components
_PILOT_PATHS = (64, 4096)  # the least and the greatest number of its paths
_SAVES = 4  # the times at which it keeps their states

_CELLS = 256  # of a scan, so a step is found if it is narrower than about a hundredth of the states' spread
_APART = 2  # cells: a cell is compared with those that lie this far and twice as far from it
_ZOOMED_CELLS = 16  # of the first scan, that the closer one covers
# These heights are shares of the coefficient's standard deviation.
_LEAST_HEIGHT = 1e-3  # of a step that the closer scan finds; a lower one changes no derivative much
_LEAST_WIDE_HEIGHT = 0.02  # of one that only the first scan finds, which two kinks close together do not reach
_POLE_GROWTH = 4  # a change that grows by this factor on a closer look is at a pole, and is no step
_ROUNDINGS = 100  # machine epsilons of a coefficient's size, below which a change is no step
_SCAN_OPERATIONS = 2**26  # for one coefficient
_SEGMENTS = (16, 256)  # the least and the greatest number of segments
_EXTREME_SHARE = 1 / 8  # of the segments, that begin at the coefficient's highest values, and again at its lowest
_OUTWARD_REACH = 2.0  # times the distance of the outermost places from the centre, to which payments are scanned


class _Place(NamedTuple):
    """All that a coefficient reads of one path at one time."""

    point: Point
    params: dict[str, Array]
    date: Array | None = None  # the index of a date, for a coefficient that takes one


class SteepSteps(NamedTuple):
    """What the scans have found.

    Attributes:
        arguments: The model's arguments that have a steep step.
        largest_payment: The height of the highest such step in anything that is paid.
    """

    arguments: frozenset[str] = frozenset()
    largest_payment: float = 0.0


def find_steep_steps(task: Task, *, only_narrowest: bool = False) -> SteepSteps:
    """Returns the steep steps that lie where paths from the task's first start go.

    A step in a payment may matter however rarely it is passed, so payments are scanned beyond all the paths too. With
    `only_narrowest` they are not, and a step counts only if the closer scan finds it.
    """
    problem = task.problem
    suspects = [coefficient for coefficient in problem.coefficients if _may_hide_a_step(coefficient)]
    if not suspects:
        return SteepSteps()
    places = _pilot_places(task)
    # The terminal reward is only ever read at the horizon.
    at_horizon = places._replace(point=places.point._replace(t=0 * places.point.t + (problem.horizon or 0)))
    arguments = set()
    largest_payment = 0.0
    for suspect in suspects:
        is_paid = any(suspect is amount for amount in problem._amounts)
        own_places = at_horizon if problem.terminal is not None and suspect is problem.terminal.draw else places
        height = _highest_step(suspect, own_places, only_narrowest, looks_outwards=is_paid and not only_narrowest)
        if height > 0:
            arguments.add(suspect.program.argument)
            largest_payment = max(largest_payment, height * is_paid)
    return SteepSteps(frozenset(arguments), largest_payment)


def with_steps_as_jumps(problem: FullProblem, arguments: Collection[str]) -> FullProblem:
    """Returns the problem in which the coefficients of these arguments say that they may jump.

    A grid then averages them over its cells, and Monte Carlo allows for outcomes that no path has met.
    """

    def marked(node: Any) -> Any:
        if not isinstance(node, Traced) or node.program.argument not in arguments:
            return node
        program = node.program
        # Compiled code is keyed on the fingerprint, and may depend on whether a coefficient jumps.
        fingerprint = program.fingerprint._replace(digest=f"{program.fingerprint.digest} with a step")
        jumping = dataclasses.replace(
            program,
            fingerprint=fingerprint,
            operations=program.operations | {UNKNOWN},
            on_paths=program.on_paths | {UNKNOWN},
        )
        return dataclasses.replace(node, program=jumping)

    return jax.tree.map(marked, problem, is_leaf=lambda node: isinstance(node, Traced)) if arguments else problem


def refusing_steep_steps(task: Task, own_start: Float[Array, " d"]) -> Task:
    """Returns the same traced task, which raises an error when it is differentiated if the model has a steep step.

    A user may have smoothed a jump on purpose, so only a step that is a thousandth of the states' spread is refused.
    The scan needs the problem's numbers, so it cannot be made if `jit` or `vmap` hides those. If they hide only the
    starts, the model's `own_start` stands in.
    """
    if bias_of_gradients(task.problem) or not any(map(_may_hide_a_step, task.problem.coefficients)):
        return task
    varying, fixed = eqx.partition((task.problem, task.starts), is_traced)

    @jax.custom_jvp
    def checked(varying: Any) -> Any:
        return varying

    @checked.defjvp
    def check(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        problem, starts = eqx.combine(primals[0], fixed)
        starts = own_start[None] if is_traced(starts) else starts
        if is_traced(problem, starts):  # an outer `grad` may still know the numbers
            return checked(*primals), tangents[0]
        with jax.core.eval_context():
            problem, starts = jax.device_get((problem, starts))
            concrete = Task(problem, starts, task.tol, np.zeros(2, np.uint32))
            steep = find_steep_steps(concrete, only_narrowest=True).arguments
        if steep:
            raise SolverError(
                f"This gradient would miss a term: {min(steep)} has a step so steep that hardly any path falls within "
                "it. Widen the step, or call model.sensitivities."
            )
        return primals[0], tangents[0]

    problem, starts = eqx.combine(checked(varying), fixed)
    return task._replace(problem=problem, starts=starts)


def _may_hide_a_step(coefficient: Traced) -> bool:
    """Returns whether it passes for continuous, and is no polynomial in what differs between paths."""
    is_uncertain = any(map(is_open, coefficient.constants))
    if not is_uncertain and (not coefficient.follows_path or coefficient.program.on_paths <= POLYNOMIAL | AFFINE):
        return False
    return not coefficient.jumps_on_paths


def _pilot_places(task: Task) -> _Place:
    """Returns where some paths are at several times. Each array has the places on its first axis."""
    task = task._replace(starts=np.asarray(task.starts[:1]), target=None, bound=None)
    paths = int(np.clip(_PILOT_NUMBERS // task.problem.dimension, *_PILOT_PATHS))
    sizes = MonteCarlo(paths=paths).path_estimator(task).first(np.inf)
    simulation = plan_simulation(task, sizes).simulation
    save_pairs = np.ceil(simulation.save_pairs[-1] * np.arange(1, _SAVES + 1) / _SAVES).astype(int)
    simulation = simulation._replace(save_pairs=save_pairs)
    saved = simulate_levels(simulation, task.starts, range(paths), Platen(), _observe, levels=1)

    def by_place(array: np.ndarray) -> np.ndarray:
        # The axes are (save, level, ..., start, path).
        by_path = np.moveaxis(np.asarray(array)[:, 0, ..., 0, :], -1, 1)
        return by_path.reshape(_SAVES * paths, *by_path.shape[2:])

    schedules = [dated.schedule for dated in task.problem.dated]
    date_count = max([1, *(len(times) for schedule in schedules if (times := schedule.times) is not None)])
    if any(schedule.times is None for schedule in schedules):
        date_count = max(date_count, timeline_of(task, sizes.until).pieces)
    indices = np.random.default_rng(0).integers(date_count, size=_SAVES * paths, dtype=np.int32)
    return jax.tree.map(by_place, saved)._replace(date=indices)


def _observe(problem: FullProblem, state: PathState) -> _Place:
    point = problem.floored(state.point(problem))
    return _Place(point._replace(tracked=point.tracked if problem.tracks else None), state.origin.params)


def _highest_step(coefficient: Traced, places: _Place, only_narrowest: bool, *, looks_outwards: bool) -> float:
    """Returns the height of the coefficient's highest step on some segments between these places, or 0 for none.

    Some segments begin where it is highest or lowest, so that a large step is crossed even if few paths pass it.
    """
    values = np.asarray(_at_places(coefficient, places), float)
    is_finite = np.isfinite(values).all(1)
    if not is_finite.any():
        return 0.0
    values = values[is_finite]
    places = jax.tree.map(lambda array: array[is_finite], places)

    affordable = _SCAN_OPERATIONS // (_CELLS * (coefficient.program.cost + values.shape[1]))
    count = int(np.clip(affordable, *_SEGMENTS))
    extreme_count = min(round(_EXTREME_SHARE * count), len(values))
    deviations = values - values.mean(0)
    by_value = np.argsort(np.take_along_axis(deviations, abs(deviations).argmax(1)[:, None], 1)[:, 0])
    extremes = np.r_[by_value[:extreme_count], by_value[-extreme_count:]]
    ends = np.random.default_rng(0).choice(len(values), (count, 2))
    ends[: len(extremes), 0] = extremes
    segments = jax.tree.map(lambda array: array[ends], places)

    rounding = _ROUNDINGS * np.finfo(coefficient.type_of("t").dtype).eps * abs(values).max(0)
    least = np.maximum(_LEAST_HEIGHT * values.std(0), rounding + np.finfo(np.float32).tiny)
    wide, narrow = np.asarray(_scanned(coefficient, segments, least))
    found = [narrow] if only_narrowest else [narrow, wide * (wide > _LEAST_WIDE_HEIGHT * values.std(0))]
    if looks_outwards:
        outermost = np.resize(np.r_[extremes, np.argsort(-_remoteness(places))], count)
        _, beyond = np.asarray(_scanned(coefficient, jax.tree.map(partial(_outwards, outermost), places), least))
        found.append(beyond)
    return float(np.max(found))


def _remoteness(places: _Place) -> Float[np.ndarray, " place"]:
    """Returns how far each place's state and parameters are from their means, as a sum of squared standard scores."""
    arrays = jax.tree.leaves((places.point.x, places.params))
    columns = np.concatenate([np.reshape(array, (len(array), -1)) for array in arrays], 1).astype(float)
    return (divide(columns - columns.mean(0), columns.std(0)) ** 2).sum(1)


def _outwards(chosen: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Returns one array of the segments that lead from the centre through the chosen places, and on beyond them."""
    own = array[chosen]
    if not eqx.is_inexact_array(array):
        return np.stack([own, own], 1)
    centre = array.mean(0)
    return np.stack([(own + centre) / 2, centre + _OUTWARD_REACH * (own - centre)], 1)


def _value(coefficient: Traced, place: _Place) -> Float[jax.Array, " entry"]:
    """Returns the coefficient's entries at a place. Any random key, and any size of a jump, is 0."""
    extras = [place.date if extra.dtype == np.int32 else None for extra in coefficient.extra_types]
    return jnp.ravel(supplied(coefficient, place.params)(place.point, *extras)).astype(float)


@jit
def _at_places(coefficient: Traced, places: _Place) -> Float[jax.Array, "place entry"]:
    return jax.vmap(partial(_value, coefficient))(places)


@jit
def _scanned(
    coefficient: Traced, segments: _Place, least_height: Float[Array, " entry"]
) -> Float[jax.Array, "2 segment entry"]:
    """Returns the height of each segment's steps by a first scan, and by a closer one around the highest of those.

    The arrays of `segments` have the axes `(segment, end, ...)`.
    """

    def value_along(segment: _Place, share: jax.Array) -> jax.Array:
        def between(ends: jax.Array) -> jax.Array:
            return ends[0] + share * (ends[1] - ends[0]) if eqx.is_inexact_array(ends) else ends[0]

        place = jax.tree.map(between, segment)
        # The time is held, since the steps of a simulation already follow whatever changes fast with it.
        return _value(coefficient, place._replace(point=place.point._replace(t=jnp.asarray(segment.point.t)[0])))

    def scan(segment: _Place, first_share: ArrayLike, cell: float) -> tuple[jax.Array, jax.Array]:
        """Returns each entry's highest step, and the share of the segment at which the highest of all begins."""
        shares = jnp.clip(first_share + cell * jnp.arange(_CELLS + 1), 0, 1)
        heights = _step_heights(jax.vmap(partial(value_along, segment))(shares))
        heights = jnp.where((heights > least_height) & jnp.isfinite(heights), heights, 0)
        return heights.max(0), shares[(heights / least_height).max(1).argmax() + 2 * _APART]

    def both_scans(segment: _Place) -> jax.Array:
        wide, share = scan(segment, 0.0, 1 / _CELLS)
        narrow, _ = scan(segment, share - _ZOOMED_CELLS / 2 / _CELLS, _ZOOMED_CELLS / _CELLS**2)
        return jnp.where(narrow > _POLE_GROWTH * wide, 0, jnp.stack([wide, narrow]))

    return jnp.moveaxis(jax.lax.map(both_scans, segments), 1, 0)


def _step_heights(values: Float[jax.Array, "point entry"]) -> Float[jax.Array, "cell entry"]:
    """Returns how far the change in each inner cell stands out if it is a step, and otherwise 0."""
    changes = jnp.diff(values, axis=0)
    count = len(changes) - 4 * _APART
    far_before, before, own, after, far_after = (changes[shift * _APART :][:count] for shift in range(5))
    standing_out = abs(own - jnp.clip(own, jnp.minimum(before, after), jnp.maximum(before, after)))
    variation = abs(before - far_before) + abs(after - far_after)
    return jnp.where(standing_out > variation, standing_out, 0)
