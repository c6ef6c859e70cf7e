"""The forward (Fokker-Planck) equation of a diffusion on an interval, discretised once for NumPy and for JAX.

The interval is mapped onto (0, 1) by `y = (x - lower end) / width`, so that its ends may move. On a mesh of `y`, the
diffusion becomes a birth-and-death chain with exponentially fitted rates (Scharfetter and Gummel, 1969). The masses `m`
at the inner nodes then follow

    dm[i]/dt = up[i - 1] m[i - 1] - (down[i] + up[i]) m[i] + down[i + 1] m[i + 1],

which is stepped by SDIRK2. What jumps down from the first inner node, or up from the last, has left the interval.

With concrete arrays all of this runs in NumPy and compiles nothing, as `passage.py` needs. With tracers it runs in JAX
and can be differentiated, as `exit_density.py` needs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, namespace
from sdeprob.pde.sdirk import EXTRAPOLATION, GAMMA, sdirk2_step
from sdeprob.pde.tridiagonal import tridiagonal_solve, tridiagonal_solve_in_numpy
from sdeprob.problem.problem import FullProblem

_LEAST_DIFFUSIVITY = 1e-30  # of `y`, per unit of time: it keeps the Péclet number finite where there is no noise
_SMALL_PECLET = 1e-5  # below this, the Bernoulli function is taken from its series, since its formula is 0 / 0 at 0
_LARGEST_PECLET = 300  # past this the Bernoulli function is as good as 0, and its exponential would soon overflow

# A function from states `[stage, start, inner node]` to the drift and half the variance there.
Motion = Callable[[Array], tuple[Array, Array]]


class MappedInterval(NamedTuple):
    """The interval that is mapped onto (0, 1). Last axes of length 2 are for its lower end and its upper end.

    Attributes:
        initial: The positions of the ends at the first time.
        positions: Their positions at the `forward_stage_times`. One row is enough if the motion never changes.
        velocities: Their velocities at the same times.
        absorbs: Whether each end absorbs. If not, it reflects.
        narrowest: Ends that have met are held apart by this share of the initial width.
    """

    initial: Float[Array, " 2"]
    positions: Float[Array, "stage 2"]
    velocities: Float[Array, "stage 2"]
    absorbs: tuple[bool, bool]
    narrowest: float


class ForwardSolution(NamedTuple):
    """Where the mass from each start has gone. Last axes of length 2 are for the lower side and the upper side.

    Attributes:
        mesh: The nodes, from 0 to 1.
        masses: The mass at each inner node, at the end of each step.
        fluxes: The rate at which mass leaves through each side, at the end of each step.
        exits: The mass that leaves through each side during each step. With the last `masses`, these add up to 1.
    """

    mesh: Float[Array, "start node"]
    masses: Float[Array, "step start inner"]
    fluxes: Float[Array, "step start 2"]
    exits: Float[Array, "step start 2"]


def motion_changes_in_time(problem: FullProblem) -> bool:
    """Returns whether the drift, the noise or a boundary depends on time. If not, all stages share their rates."""
    assert problem.noise is not None
    positions = [level.position for level in problem.levels]
    return any(part.reads("t") for part in (problem.declared_drift, problem.noise.amplitude, *positions))


def forward_stage_times(times: Float[Array, " time"], margins: ArrayLike) -> Float[Array, " stage"]:
    """Returns the times at which coefficients are needed: those of the two stages of each step, in order.

    The second stage is read its margin before the end of the step, so that it does not see a switch at that end.
    """
    xp = namespace(times, margins)
    first = times[:-1] + GAMMA * xp.diff(times)
    second = times[1:] - margins
    return xp.stack([first, second], 1).ravel()


def solve_forward(
    interval: MappedInterval, motion: Motion, starts: Float[Array, " start"], cells: int, lengths: Float[Array, " step"]
) -> ForwardSolution:
    """Solves the forward equation from a unit mass at each start, over steps of these lengths.

    Each start gets a mesh of its own, with an even number of `cells`.
    """
    initial_width = interval.initial[1] - interval.initial[0]
    mesh = mesh_through((starts - interval.initial[0]) / initial_width, cells)
    drift, diffusivity = _mapped_motion(interval, motion, mesh[:, 1:-1])
    down, up = fitted_rates(mesh, drift, diffusivity, interval.absorbs)

    xp = namespace(down, up, lengths)
    steps = len(lengths)
    # The axes go from `[stage, start, inner]`, where one row may serve all stages, to `[step, 2, start, inner]`.
    down, up = (xp.broadcast_to(rate, (2 * steps, *rate.shape[1:])) for rate in (down, up))
    down, up = (rate.reshape(steps, 2, *rate.shape[1:]) for rate in (down, up))
    implicit_lengths = GAMMA * lengths[:, None, None, None]
    first_masses, masses = _march(implicit_lengths * down, implicit_lengths * up)

    def fluxes_at(stage: int, masses: Array) -> Array:
        return xp.stack([down[:, stage, :, 0] * masses[..., 0], up[:, stage, :, -1] * masses[..., -1]], -1)

    fluxes = fluxes_at(1, masses)
    # This is `length * ((1 - GAMMA) * first flux + GAMMA * second flux)`. Those are the weights that SDIRK2 gives to
    # its stages, so no mass is lost or gained.
    exits = GAMMA * lengths[:, None, None] * (EXTRAPOLATION * fluxes_at(0, first_masses) + fluxes)
    return ForwardSolution(mesh, masses, fluxes, exits)


def mesh_through(starts: Float[Array, " start"], cells: int) -> Float[Array, "start node"]:
    """Returns, for each start in (0, 1), a mesh from 0 to 1 that has the start as its middle node.

    The distances from the start are `near sinh(u)` for evenly spaced `u`, where `near` is the distance to the nearer
    end. So the nodes crowd around a start that is close to an end.

    The unit mass can then begin exactly on a node, and at the same index in every mesh. `cells` must be even.
    """
    xp = namespace(starts)
    near = xp.minimum(starts, 1 - starts)[:, None]
    even = np.linspace(0, 1, cells // 2 + 1)
    below = near * xp.sinh(even * xp.arcsinh(starts[:, None] / near))
    above = near * xp.sinh(even * xp.arcsinh((1 - starts)[:, None] / near))
    return starts[:, None] + xp.hstack([-below[:, :0:-1], above])


def fitted_rates(
    mesh: Float[Array, "start node"],
    drift: Float[Array, "stage start inner"],
    diffusivity: Float[Array, "stage start inner"],
    absorbs: tuple[bool, bool],
) -> tuple[Float[Array, "stage start inner"], Float[Array, "stage start inner"]]:
    """Returns the Scharfetter-Gummel rates of jumping down and of jumping up from each inner node.

    With drift `μ`, diffusivity `D` (half the variance) and the Bernoulli function `B`, the rate across a gap `h` is
    `D B(μ h / D) / (w h)` downwards and `D B(-μ h / D) / (w h)` upwards, where `w` is the width of the node's control
    volume. The rates are never negative, however strong the drift is.
    """
    gaps = namespace(mesh).diff(mesh)
    gap_below = gaps[:, :-1]
    gap_above = gaps[:, 1:]
    can_go_down = np.ones(gap_below.shape[1], bool)
    can_go_down[0] = absorbs[0]
    can_go_up = np.ones(gap_above.shape[1], bool)
    can_go_up[-1] = absorbs[1]
    # A control volume reaches halfway to each neighbour, and all the way to a reflecting end.
    volume = gap_below * np.where(can_go_down, 0.5, 1.0) + gap_above * np.where(can_go_up, 0.5, 1.0)
    peclet_per_length = drift / diffusivity
    down = can_go_down / (volume * gap_below) * diffusivity * _bernoulli(peclet_per_length * gap_below)
    up = can_go_up / (volume * gap_above) * diffusivity * _bernoulli(peclet_per_length * -gap_above)
    return down, up


def _mapped_motion(
    interval: MappedInterval, motion: Motion, y: Float[Array, "start inner"]
) -> tuple[Float[Array, "stage start inner"], Float[Array, "stage start inner"]]:
    """Returns the drift and the diffusivity of the mapped state, at these values of it.

    By Itô's formula they are `(μ - v(y)) / width` and `σ² / (2 width²)`, where `v(y)` is the velocity of the point
    that is mapped to `y`.
    """
    xp = namespace(interval.initial, interval.positions)
    lower = interval.positions[:, 0, None, None]
    upper = interval.positions[:, 1, None, None]
    lower_velocity = interval.velocities[:, 0, None, None]
    upper_velocity = interval.velocities[:, 1, None, None]
    width = xp.maximum(upper - lower, interval.narrowest * (interval.initial[1] - interval.initial[0]))
    drift, half_variance = motion(lower + width * y)
    mapped_drift = (drift - lower_velocity - y * (upper_velocity - lower_velocity)) / width
    diffusivity = half_variance / width**2
    return mapped_drift, namespace(diffusivity).maximum(diffusivity, _LEAST_DIFFUSIVITY)


def _march(
    down: Float[Array, "step 2 start inner"], up: Float[Array, "step 2 start inner"]
) -> tuple[Float[Array, "step start inner"], Float[Array, "step start inner"]]:
    """Returns the masses after the first stage and at the end of each step, from a unit mass at each middle node.

    `down` and `up` are the rates at the two stages of each step, times `GAMMA` times the step's length. Each stage
    solves `(1 + down[i] + up[i]) m[i] - up[i - 1] m[i - 1] - down[i + 1] m[i + 1] = source[i]`.
    """
    xp = namespace(down, up)
    solve = tridiagonal_solve_in_numpy if xp is np else tridiagonal_solve
    steps, _, starts, inner = down.shape

    # All the starts share one tridiagonal system, in which no rate joins one start's nodes to another's. Its bands
    # have the axes `[step, stage, start * inner]`.
    zeros = xp.zeros_like(down[..., :1])
    lower = xp.concatenate([zeros, -up[..., :-1]], -1)
    upper = xp.concatenate([-down[..., 1:], zeros], -1)
    matrices = tuple(band.reshape(steps, 2, -1) for band in (lower, 1 + down + up, upper))

    def step(mass: Array, matrix: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        lower, diagonal, upper = matrix
        # `sdirk2_step` returns only its second stage, and the mass that leaves in a step needs the first as well.
        stages = []

        def solve_stage(stage: int, source: Array) -> Array:
            stages.append(solve(lower[stage], diagonal[stage], upper[stage], source))
            return stages[-1]

        mass = sdirk2_step(solve_stage, mass)  # type: ignore[type-var]  # it keeps whichever kind of array it gets
        return mass, (stages[0], mass)

    # `mesh_through` has put each start on its middle node.
    mass: Array = np.tile(np.arange(inner) == inner // 2, starts).astype(float)
    if xp is np:
        history = np.empty((2, steps, starts * inner))
        for index, matrix in enumerate(zip(*matrices, strict=True)):
            mass, (history[0, index], history[1, index]) = step(mass, matrix)
        first_masses, masses = history
    else:
        _, (first_masses, masses) = jax.lax.scan(step, mass, matrices)
    return first_masses.reshape(steps, starts, inner), masses.reshape(steps, starts, inner)


def _bernoulli(z: Array) -> Array:
    """Returns the Bernoulli function `z / (exp(z) - 1)`, with a finite value and gradient at 0."""
    xp = namespace(z)
    is_small = xp.abs(z) < _SMALL_PECLET
    safe = xp.where(is_small, 1, xp.minimum(z, _LARGEST_PECLET))
    return xp.where(is_small, 1 - z / 2, safe / xp.expm1(safe))
