"""First passage between two barriers, by the forward equation.

Where the return depends only on when and where a path ends, the equation for its CDF needs no return axis: one march of
its adjoint gives the chance of leaving through each side in each step. The interval is mapped onto (0, 1), so barriers
may move. Rates between nodes are exponentially fitted (Scharfetter and Gummel, 1969).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg.lapack import dgtsv
from scipy.special import exprel

from sdeprob._runtime.arrays import Array, namespace
from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.clock import check_the_clock
from sdeprob._runtime.compiling import jit
from sdeprob.pde.coefficients import evaluated_in_chunks
from sdeprob.pde.sdirk import GAMMA
from sdeprob.problem.parts import Absorber, Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

_NARROWEST = 1e-6  # of the interval at the start; barriers that have met are held this far apart


class Walls(NamedTuple):
    """At some times. Last axes of length 2 are for the lower barrier and the upper one."""

    place: Array
    speed: Array
    payment: Array
    reward: Array
    rate: Array


class Passage(NamedTuple):
    """Where the mass has gone."""

    exits: np.ndarray  # [start, step, side]
    left: np.ndarray  # [start, inner node], at the last time
    nodes: np.ndarray  # [start, node], from 0 to 1


@kept_with_first
def barriers_of(problem: FullProblem) -> tuple[Absorber, Absorber] | None:
    """The lower and the upper one, if the problem has the form that this method needs."""
    others = (problem.reflectors, problem.jumps, problem.schedules, problem.custom_events)
    if problem.dimension != 1 or problem.noise is None or any(others) or len(problem.absorbers) != 2:
        return None
    sides = {one.excess.sign: one for one in problem.absorbers if isinstance(one.excess, Level)}
    if len(sides) != 2 or any(one.is_random or one.draw.may_jump_on_paths for one in problem.payments):
        return None
    # A polynomial has no narrow feature that every mesh could step over.
    motion = (problem.declared_drift, problem.noise.amplitude, *([problem.terminal.draw] if problem.terminal else []))
    is_plain = all(one.is_polynomial for one in motion) and not any(one.position.may_jump for one in problem.levels)
    is_plain &= not any(one.follows_path for one in (problem.reward, problem.discount_rate) if one is not None)
    return (sides[-1], sides[1]) if is_plain else None


def walls_at(problem: FullProblem, times: np.ndarray) -> Walls:
    return Walls(*evaluated_in_chunks(_walls, problem, times))


def motion_at(problem: FullProblem, times: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
    """The drift, half the variance, and the terminal reward. `x` has a first axis for the times."""
    flat = np.repeat(times, x[0].size), x.ravel()
    return [column.reshape(x.shape) for column in evaluated_in_chunks(_motion, problem, *flat, size=2**13)]


def mesh_through(shares: Array, nodes: int) -> Array:
    """`[start, node]`. A start is the middle node, and the nodes crowd around one that is near a barrier."""
    xp = namespace(shares)
    near = xp.minimum(shares, 1 - shares)[:, None]
    even = np.linspace(0, 1, nodes // 2 + 1)
    below, above = (near * xp.sinh(even * xp.arcsinh(side[:, None] / near)) for side in (shares, 1 - shares))
    return shares[:, None] + xp.hstack([-below[:, :0:-1], above])


def march(problem: FullProblem, starts: np.ndarray, nodes: int, times: np.ndarray, side_offset: float) -> Passage:
    """From unit masses at the starts, by the L-stable scheme of order 2 that `Grid.march` uses."""
    lengths = np.diff(times)
    stages = np.c_[times[:-1] + GAMMA * lengths, times[1:] - np.minimum(side_offset, lengths / 4)].ravel()
    is_moving = any(one.reads("t") for one in (problem.declared_drift, problem.noise.amplitude, *_positions(problem)))  # type: ignore[union-attr]
    walls = walls_at(problem, np.r_[times[0], stages] if is_moving else times[[0, 0]])
    low = walls.place[:, 0]
    width = np.maximum(np.diff(walls.place)[:, 0], _NARROWEST * np.ptp(walls.place[0]))
    mesh = mesh_through((starts - low[0]) / width[0], nodes)
    inner = mesh[:, 1:-1]
    gaps = np.diff(mesh)
    (low, width, speed) = (one[1:] for one in (low, width, walls.speed))
    low = low[:, None, None]
    width = width[:, None, None]
    speed = speed[:, None, None]
    drift, spread, _ = motion_at(problem, stages[: len(low)], low + width * inner)
    drift = (drift - speed[..., 0] - inner * np.diff(speed)[..., 0]) / width
    spread = np.maximum(spread / width**2, 1e-200)
    scale = GAMMA * np.repeat(lengths, 2)[:, None, None]
    room = (gaps[:, 1:] + gaps[:, :-1]) / 2
    down, up = (
        scale * (spread / (room * gap * exprel(np.minimum(sign * drift * gap / spread, 500))))
        for sign, gap in ((1, gaps[:, :-1]), (-1, gaps[:, 1:]))
    )
    # The starts share one tridiagonal system, in which no rate joins them.
    is_joined = np.arange(inner.shape[1]) > 0
    lower, middle, upper = (
        one.reshape(len(stages), -1) for one in (-up * is_joined[::-1], 1 + down + up, -down * is_joined)
    )
    mass = np.tile(np.arange(inner.shape[1]) == inner.shape[1] // 2, len(starts)) * 1.0
    solved = np.empty_like(middle)
    for stage in range(len(stages)):
        source = mass + (solved[stage - 1] - mass) * (1 / GAMMA - 1) if stage % 2 else mass
        solved[stage] = dgtsv(lower[stage, :-1], middle[stage], upper[stage, 1:], source)[3]
        mass = solved[stage] if stage % 2 else mass
    check_the_clock()
    solved = solved.reshape(up.shape)
    leaving = np.stack([down[..., 0] * solved[..., 0], up[..., -1] * solved[..., -1]], -1)
    exits = leaving[::2] * (1 / GAMMA - 1) + leaving[1::2]
    return Passage(exits.swapaxes(0, 1), solved[-1], mesh)


def _positions(problem: FullProblem) -> list[Array]:
    return [level.position for level in problem.levels]


@jit
def _walls(problem: FullProblem, times: Array) -> Walls:
    def at(t: Array) -> Walls:
        sides = barriers_of(problem) or ()
        point = Point(t, jnp.zeros(1))
        levels = [one.excess for one in sides if isinstance(one.excess, Level)]
        place, speed = jax.jvp(lambda t: jnp.stack([one.position(point._replace(t=t)) for one in levels]), (t,), (1.0,))
        paid = [one.payment.draw(point._replace(x=x[None]), None) for one, x in zip(sides, place, strict=True)]
        return Walls(place, speed, jnp.stack(paid), problem.reward(point), problem.rate(point))

    return jax.vmap(at)(times)


@jit
def _motion(problem: FullProblem, times: Array, states: Array) -> tuple[Array, Array, Array]:
    def at(t: Array, x: Array) -> tuple[Array, Array, Array]:
        point = problem.floored(Point(t, x[None]))
        terminal = jnp.zeros(()) if problem.terminal is None else problem.terminal.draw(point, None)
        return problem.drift(point)[0], (problem.loading(point, np.ones(1)) ** 2).sum() / 2, terminal

    return jax.vmap(at)(times, states)
