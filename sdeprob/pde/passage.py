"""First passage between two absorbing barriers, in NumPy.

Where the return depends only on when and where a path ends, the equation for its CDF needs no axis of returns. One
march of its adjoint, the forward equation, gives the chance of leaving through each side in each step. Only the
evaluation of the coefficients is compiled, so even a first call is quick.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.clock import check_the_clock
from sdeprob._runtime.compiling import jit
from sdeprob.pde.coefficients import evaluated_in_chunks
from sdeprob.pde.forward_equation import MappedInterval, forward_stage_times, motion_changes_in_time, solve_forward
from sdeprob.problem.parts import Absorber, Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

_NARROWEST = 1e-6  # barriers that have met are held apart by this share of their first distance
_MOTION_CHUNK = 2**13  # the number of points at which one compiled call evaluates the motion


class Walls(NamedTuple):
    """The barriers, and what is paid, at some times. Last axes of length 2 are for the lower and the upper barrier.

    Attributes:
        place: The position of each barrier.
        velocity: The derivative of that position in time.
        payment: What a path is paid if it ends at each barrier.
        reward: The reward rate, which is the same in all states.
        rate: The discount rate, which is the same in all states.
    """

    place: Float[np.ndarray, "time 2"]
    velocity: Float[np.ndarray, "time 2"]
    payment: Float[np.ndarray, "time 2"]
    reward: Float[np.ndarray, " time"]
    rate: Float[np.ndarray, " time"]


class Passage(NamedTuple):
    """Where the mass from each start has gone.

    Attributes:
        exits: The chance of leaving in each step, through the lower and through the upper barrier.
        left: The mass that remains at each inner node at the last time.
        nodes: The mesh, from 0 at the lower barrier to 1 at the upper one.
    """

    exits: Float[np.ndarray, "start step 2"]
    left: Float[np.ndarray, "start inner"]
    nodes: Float[np.ndarray, "start node"]


@kept_with_first
def barriers_of(problem: FullProblem) -> tuple[Absorber, Absorber] | None:
    """Returns the lower and the upper barrier, or `None` if the problem lacks the form that this method needs.

    The return must depend only on when and where a path ends. So the state has one dimension and diffuses between two
    absorbing levels, nothing else happens to it, no payment is random, and neither the reward rate nor the discount
    rate depends on the path. No level may jump in time, since the mesh moves with the levels' velocities.

    The drift, the noise and any terminal reward must also be polynomials in the state, and no payment may be
    discontinuous in it.
    """
    other_events = (problem.reflectors, problem.jumps, problem.schedules, problem.custom_events)
    if problem.dimension != 1 or problem.noise is None or any(other_events) or len(problem.absorbers) != 2:
        return None
    by_sign = {absorber.excess.sign: absorber for absorber in problem.absorbers if isinstance(absorber.excess, Level)}
    if len(by_sign) != 2:
        return None
    if any(payment.is_random or payment.draw.may_jump_on_paths for payment in problem.payments):
        return None

    # A polynomial has no narrow feature that every mesh could step over.
    read_on_the_mesh = [problem.declared_drift, problem.noise.amplitude]
    if problem.terminal is not None:
        read_on_the_mesh.append(problem.terminal.draw)
    if not all(coefficient.is_polynomial for coefficient in read_on_the_mesh):
        return None
    if any(level.position.may_jump for level in problem.levels):
        return None
    if any(rate.follows_path for rate in (problem.reward, problem.discount_rate) if rate is not None):
        return None
    return by_sign[-1], by_sign[1]


def walls_at(problem: FullProblem, times: Float[Array, " time"]) -> Walls:
    """Returns the barriers, and what is paid, at these times."""
    return Walls(*evaluated_in_chunks(_walls, problem, times))


def motion_at(
    problem: FullProblem, times: Float[Array, " time"], x: Float[Array, "time ..."]
) -> list[Float[np.ndarray, "time ..."]]:
    """Returns the drift, half the variance and the terminal reward, at the states `x[i]` for each time `times[i]`."""
    time_of_each_state = np.repeat(times, x[0].size)
    columns = evaluated_in_chunks(_motion, problem, time_of_each_state, x.ravel(), size=_MOTION_CHUNK)
    return [column.reshape(x.shape) for column in columns]


def march(
    problem: FullProblem,
    starts: Float[np.ndarray, " start"],
    nodes: int,
    times: Float[np.ndarray, " time"],
    side_offset: float,
) -> Passage:
    """Solves the forward equation from a unit mass at each start, with steps that end at these times.

    The mesh has `nodes` cells. Coefficients are read `side_offset` before the end of a step, where they may switch.

    `nodes` must be even, and the starts must be strictly between the barriers.
    """
    lengths = np.diff(times)
    if motion_changes_in_time(problem):
        stages = forward_stage_times(times, np.minimum(side_offset, lengths / 4))
    else:
        # One reading serves all the stages.
        stages = times[:1]
    walls = walls_at(problem, np.r_[times[0], stages])
    interval = MappedInterval(walls.place[0], walls.place[1:], walls.velocity[1:], (True, True), _NARROWEST)

    def motion(states: Array) -> tuple[Array, Array]:
        drift, half_variance, _ = motion_at(problem, stages, states)
        return drift, half_variance

    solution = solve_forward(interval, motion, starts, nodes, lengths)
    check_the_clock()
    mesh, masses, _, exits = map(np.asarray, solution)
    return Passage(exits.swapaxes(0, 1), masses[-1], mesh)


@jit
def _walls(problem: FullProblem, times: Float[jax.Array, " time"]) -> tuple[Array, ...]:
    """Returns the fields of `Walls`, in their order."""
    barriers = barriers_of(problem)
    assert barriers is not None
    levels = [barrier.excess for barrier in barriers if isinstance(barrier.excess, Level)]

    def positions(t: jax.Array) -> jax.Array:
        return jnp.stack([level.position(Point(t, jnp.zeros(1))) for level in levels])

    def at(t: jax.Array) -> tuple[Array, ...]:
        place, velocity = jax.jvp(positions, (t,), (1.0,))
        payments = [barrier.payment.draw(Point(t, x[None]), None) for barrier, x in zip(barriers, place, strict=True)]
        any_state = Point(t, jnp.zeros(1))
        return place, velocity, jnp.stack(payments), problem.reward(any_state), problem.rate(any_state)

    return jax.vmap(at)(times)


@jit
def _motion(
    problem: FullProblem, times: Float[jax.Array, " point"], states: Float[jax.Array, " point"]
) -> tuple[Array, Array, Array]:
    """Returns the drift, half the variance and the terminal reward, at each pair of a time and a state."""

    def at(t: jax.Array, x: jax.Array) -> tuple[Array, Array, Array]:
        point = problem.floored(Point(t, x[None]))
        terminal = jnp.zeros(()) if problem.terminal is None else problem.terminal.draw(point, None)
        drift = problem.drift(point)[0]
        half_variance = (problem.loading(point, np.ones(1)) ** 2).sum() / 2
        return drift, half_variance, terminal

    return jax.vmap(at)(times, states)
