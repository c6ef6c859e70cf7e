"""A latent path, as a differentiable function of standard normal increments.

In these coordinates the prior does not depend on the parameters, so NUTS meets no funnel between the path and the size
of its noise, however many steps there are.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.devices import full_precision
from sdeprob.errors import ModelError
from sdeprob.inference.sites.motion import is_linear
from sdeprob.inference.sites.recurrence import recurrence
from sdeprob.inference.sites.steps import Steps
from sdeprob.problem.parts import OneSidedLimit
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events import events_of
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.scheme import ExponentialPlaten, Scheme
from sdeprob.simulation.state import Origin
from sdeprob.simulation.step import Stepper, channels
from sdeprob.simulation.time_grid import Due

_SCHEME = ExponentialPlaten()
_EXACT_SCHEME = ExponentialPlaten(most_growth=np.inf)

_STEPS_IN_A_GAP = 4  # by default. A rate that the data can measure is at most about 1 in a gap, and then errs by 1%.
_FEWEST_STEPS = 64  # of a whole path by default, since a few times may span all that the process does
_MORE_FOR_AN_ODE = 4  # times as many steps: they add no unknowns, and no noise of the path hides their error
_FLOOR = 1e-12  # at which a `nonnegative` component is read in place of 0, where a root has no gradient
_TOLERABLE_ERROR = 0.02  # of a gap's typical change, by which a rate would then be biased
_NOISE_OF_ROUNDING = 1e4  # roundings of a component: a smaller change is too small to measure an error against


class _StepInputs(NamedTuple):
    """What each step is given, with the steps on a first axis. `Steps` describes the times and the dates."""

    elapsed: Array
    length: Array
    normals: Array
    due: Due | None


def check_latent(problem: FullProblem) -> None:
    """Raises if a path would be no smooth function of normal increments."""
    if problem.absorbers:
        raise ModelError(
            "A latent path has no sound gradient with an Absorb or a Stop. If the path is known to have survived, "
            "sample model.replace(boundaries=[]). For times of exit, use fit_exits."
        )
    if problem.jumps:
        raise ModelError(
            "A latent path has no sound gradient with Jumps. Give the states as obs=, use fit with latent= or noise=, "
            "or sample model.replace(jumps=[])."
        )
    if any(dated.update is not None and dated.update.is_random for dated in problem.dated):
        raise ModelError(
            "A latent path has no site for the random update of an At. Draw its values with numpyro.sample, give them "
            "as a parameter, and let the update read that at its index."
        )
    if problem.reads("accrued", "discount"):
        raise ModelError("sample needs dynamics that depend on t and x alone, but policy reads accrued or discount.")


def has_exact_steps(problem: FullProblem) -> bool:
    """Returns whether the components are independent Ornstein-Uhlenbeck processes, which the scheme steps exactly."""
    if problem.changes_in_time or not is_linear(problem):
        return False
    noise = problem.noise
    has_own_noises = noise is None or (noise.correlated is None and len(noise.amplitude.shape) == 1)
    are_independent = problem.declared_drift.is_elementwise and has_own_noises
    return problem.layout.size == 1 or are_independent or problem.declared_drift.is_constant


def default_cells(problem: FullProblem, time_count: int) -> int:
    """Returns the number of increments that a path through so many times has by default."""
    if has_exact_steps(problem):
        return time_count
    return max(_STEPS_IN_A_GAP * time_count, _FEWEST_STEPS) * (_MORE_FOR_AN_ODE if problem.noise is None else 1)


def normals_in_a_step(problem: FullProblem) -> int:
    """Returns the number of normals in a step: one for each Brownian motion, and any for areas and reflections."""
    return channels(problem, _SCHEME, events_of(problem)).total


@partial(jit, static_argnames="is_exact")
def latent_path(
    problem: FullProblem,
    start: Float[Array, " d"],
    normals: Float[Array, "cell channel"],
    steps: Steps,
    side_offset: Array | None,
    is_exact: bool,
) -> tuple[Float[jax.Array, "time d"], Float[jax.Array, ""]]:
    """Returns the states at the saved times, and the error of the steps as a share of what is tolerable.

    For the error, each gap is taken again with no noise, in the same steps and in steps of half their length. The
    result is the root mean square of the difference, over that of the path's changes, in the worst component. With
    noise, the two would also differ by chance, in ways that bias nothing.
    """
    problem = dataclasses.replace(problem, floor=_FLOOR)
    shared = (problem, side_offset)
    with full_precision():
        stepper = _stepper(*shared, start).in_step(steps.elapsed[0], steps.lengths[0])
        first = jnp.asarray(stepper.started().point(problem).flat)
        step = partial(_step, _EXACT_SCHEME if is_exact else _SCHEME)
        states = recurrence(step, shared, first, _step_inputs(problem, normals, steps))
        path = _saved(problem, first, states, steps)
        if is_exact:
            return path, jnp.zeros(())
        coarse, fine = _gaps_taken_again(*jax.lax.stop_gradient((shared, first, states, 0 * normals, steps)))

    changes = jnp.diff(path, axis=0, prepend=first[None, : len(start)])
    least_change = _NOISE_OF_ROUNDING * jnp.finfo(path.dtype).eps * abs(path).max(0)
    errors = divide(_root_mean_square(fine - coarse), _root_mean_square(changes) + least_change)
    # A path that is not finite has an error that is NaN, which `divide` would hide.
    error = errors.max() / _TOLERABLE_ERROR + 0 * path.sum()
    return jnp.asarray(problem.layout.wrapped(path)), jax.lax.stop_gradient(error)


def end_of_a_gap(
    problem: FullProblem,
    start: Float[Array, " d"],
    times: Float[Array, " step+1"],
    normals: Float[Array, "step channel"],
    side_offset: Array | None,
) -> Float[Array, " d"]:
    """Returns the state after one step between each two times. The problem must have no dates and no tracks."""
    shared = (dataclasses.replace(problem, floor=_FLOOR), side_offset)
    inputs = _StepInputs(times[:-1] - problem.t0, jnp.diff(times), normals, None)

    def advance(state: Array, step: _StepInputs) -> tuple[Array, None]:
        return _step(_SCHEME, shared, state, step), None

    end, _ = jax.lax.scan(advance, start, inputs)
    return end


def _stepper(problem: FullProblem, side_offset: Array | None, start: Array) -> Stepper:
    limit = None if side_offset is None else OneSidedLimit(side_offset, None)
    return Stepper.of(problem, events_of(problem), Origin.at(start), limit, Loops())


def _step_inputs(problem: FullProblem, normals: Array, steps: Steps) -> _StepInputs:
    # Only the Brownian increments add up over a cell's steps. The other normals serve each of them as they are.
    scales = jnp.where(np.arange(normals.shape[1]) < problem.motions, steps.shares[:, None], 1)
    return _StepInputs(steps.elapsed, steps.lengths, jnp.asarray(normals)[steps.cells] * scales, steps.due)


def _step(scheme: Scheme, shared: tuple[FullProblem, Array | None], flat: Array, inputs: _StepInputs) -> Array:
    """Returns the flat state and its running extremes after one step of the engine, and after any dates at its end."""
    problem, side_offset = shared
    elapsed, length, normals, due = inputs
    point = problem.point(problem.t0 + elapsed, flat)
    stepper = _stepper(problem, side_offset, point.x).in_step(elapsed, length)
    # With nothing paid and no ending, the rest of a path's state is as it was at the start.
    state = stepper.started()._replace(x=point.x, tracked=point.tracked)
    drawn = channels(problem, scheme, stepper.events).increments(normals)
    state = stepper.advanced(scheme, state, elapsed, length, drawn)
    if due is not None:
        state = stepper.in_step(elapsed + length, length).past_breakpoint(state, elapsed + length, due)
    return state.point(problem).flat


def _gaps_taken_again(shared: Any, first: Array, states: Array, normals: Array, steps: Steps) -> list[jax.Array]:
    """Returns the end of each gap, from the path's own state at its start: in these steps, and then in halved ones."""
    problem, _ = shared
    before = jnp.concatenate([first[None], states[:-1]])
    ends = []
    for own_steps, restarts in ((steps, before), (steps.halved(), jnp.repeat(before, 2, 0))):
        inputs = ((jnp.roll(own_steps.ends_gap, 1), restarts), _step_inputs(problem, normals, own_steps))
        ends.append(_saved(problem, first, recurrence(_restarted_step, shared, first, inputs), own_steps))
    return ends


def _restarted_step(shared: Any, flat: Array, inputs: tuple[tuple[Array, Array], _StepInputs]) -> Array:
    (restarts, restart), step_inputs = inputs
    return _step(_SCHEME, shared, jnp.where(restarts, restart, flat), step_inputs)


def _saved(problem: FullProblem, first: Array, states: Array, steps: Steps) -> Float[jax.Array, "time d"]:
    """Returns the states at the saved times, with none below its floor and without the running extremes."""
    saved = jnp.concatenate([first[None], states])[steps.saved, : problem.layout.size]
    has_a_floor = np.isin(np.arange(problem.layout.size), problem.nonnegative)
    return jnp.where(has_a_floor, jnp.maximum(saved, problem.floor), saved)


def _root_mean_square(values: Float[Array, "time d"]) -> Float[Array, " d"]:
    return root((values**2).mean(0))
