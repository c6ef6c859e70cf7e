"""A latent path, as a differentiable function of standard normal increments.

In these coordinates the prior does not depend on the parameters, so NUTS meets no funnel between the path and the size
of its noise, however many steps there are.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.devices import full_precision
from sdeprob.errors import ModelError
from sdeprob.inference.sites.motion import is_linear
from sdeprob.inference.sites.steps import Steps
from sdeprob.problem.parts import OneSidedLimit
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events import events_of
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.scheme import ExponentialPlaten
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.step import Stepper, channels

SCHEME = ExponentialPlaten()

_STEPS_IN_A_GAP = 4  # by default. A rate that the data can measure is at most about 1 in a gap, and then errs by 1%.
_FEWEST_STEPS = 64  # of a whole path by default, since a few times may span all that the process does
_FLOOR = 1e-12  # at which a `nonnegative` component is read in place of 0, where a root has no gradient
_TOLERABLE_ERROR = 0.02  # of a gap's typical change, by which a rate would then be biased
_NOISE_OF_ROUNDING = 1e4  # roundings of a component: a smaller change is too small to measure an error against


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
    return time_count if has_exact_steps(problem) else max(_STEPS_IN_A_GAP * time_count, _FEWEST_STEPS)


def normals_in_a_step(problem: FullProblem) -> int:
    """Returns the number of normals in a step: one for each Brownian motion, and any for areas and reflections."""
    return channels(problem, SCHEME, events_of(problem)).total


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

    For the error, each gap is taken again from the path's state at its start, in steps of half the length. The result
    is the root mean square of the difference, over that of the path's changes, in the worst component.
    """
    problem = dataclasses.replace(problem, floor=_FLOOR)
    limit = None if side_offset is None else OneSidedLimit(side_offset, None)
    stepper = Stepper.of(problem, events_of(problem), Origin.at(start), limit, Loops())
    with full_precision():
        first = stepper.in_step(0.0, steps.lengths[0]).started()
        states = _states(stepper, first, normals, steps)
        path = _saved(problem, first.x, states.x, steps)
        if is_exact:
            return path, jnp.zeros(())
        restarts = jax.tree.map(lambda array: jnp.repeat(array, 2, 0), states)
        halved = steps.halved()
        finer = _saved(problem, first.x, _states(stepper, first, normals, halved, restarts).x, halved)

    changes = jnp.diff(path, axis=0, prepend=first.x[None])
    least_change = _NOISE_OF_ROUNDING * jnp.finfo(path.dtype).eps * abs(path).max(0)
    errors = divide(_root_mean_square(finer - path), _root_mean_square(changes) + least_change)
    # A path that is not finite has an error that is NaN, which `divide` would hide.
    error = errors.max() / _TOLERABLE_ERROR + 0 * path.sum()
    return jnp.asarray(problem.layout.wrapped(path)), jax.lax.stop_gradient(error)


def _states(
    stepper: Stepper, first: PathState, normals: Array, steps: Steps, restarts: PathState | None = None
) -> PathState:
    """Returns the path after each step. With `restarts`, it goes on from that state after the end of each gap."""
    layout = channels(stepper.problem, SCHEME, stepper.events)
    by_step = jnp.asarray(normals)[steps.cells]
    # Only the Brownian increments add up over a cell's steps. The other normals serve each as they are.
    by_step = by_step * jnp.where(np.arange(layout.total) < layout.motions, steps.shares[:, None], 1)

    def advance(state: PathState, step: tuple) -> tuple[PathState, PathState]:
        elapsed, length, step_normals, due, ends_gap, restart = step
        state = stepper.in_step(elapsed, length).advanced(
            SCHEME, state, elapsed, length, layout.increments(step_normals)
        )
        if due is not None:
            state = stepper.in_step(elapsed + length, length).past_breakpoint(state, elapsed + length, due)
        if restart is None:
            return state, state
        return jax.tree.map(partial(jnp.where, ends_gap), restart, state), state

    inputs = (steps.elapsed, steps.lengths, by_step, steps.due, steps.ends_gap, restarts)
    return jax.lax.scan(advance, first, inputs)[1]


def _saved(problem: FullProblem, start: Array, states: Array, steps: Steps) -> Float[jax.Array, "time d"]:
    """Returns the states at the saved times, with none below its floor."""
    saved = jnp.concatenate([start[None], states])[steps.saved]
    has_a_floor = np.isin(np.arange(len(start)), problem.nonnegative)
    return jnp.where(has_a_floor, jnp.maximum(saved, problem.floor), saved)


def _root_mean_square(values: Float[Array, "time d"]) -> Float[Array, " d"]:
    return root((values**2).mean(0))
