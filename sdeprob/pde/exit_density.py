"""The density of each ending's time in one dimension, from the forward equation, in pure JAX so that it can be fitted.

The interval is mapped onto (0, 1) as in `passage.py`, whose NumPy march needs no compiling but has no gradient.
A side with no boundary gets a reflecting one that paths do not reach. Two meshes are extrapolated in the log density.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.pde.passage import mesh_through
from sdeprob.pde.sdirk import GAMMA
from sdeprob.pde.tridiagonal import tridiagonal_solve
from sdeprob.problem.parts import Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

BELOW, ABOVE, GOING = range(3)  # the two sides, and not having ended
# of the coarser mesh, at a resolution of 1
NODES = 24
STEPS = 32
_NARROWEST = 1e-4  # of the interval at the start; barriers that have met are held this far apart
_EARLIEST = 4.0  # the exponent of the density, beyond which the coarsest mesh cannot follow its rise
_REACH = 6.0
_TINY = 1e-100
_TERMS = 24


class Side(NamedTuple):
    level: Level | None
    ending: int | None  # among the absorbers, if it is one


def sides_of(problem: FullProblem) -> tuple[Side, Side] | str:
    """The lower and the upper one, or why the problem has not the form that this needs."""
    others: dict[str, object] = {
        "jumps": problem.jumps,
        "dates": problem.schedules,
        "custom events": problem.custom_events,
    }
    others |= {
        "a Periodic": problem.layout.periods,
        "a policy that reads accrued": problem.reads("accrued", "discount"),
    }
    if problem.dimension != 1 or problem.noise is None:
        return "it needs one component, with a diffusion and no running extreme"
    if found := next((name for name, parts in others.items() if parts), None):
        return f"it does not take {found}"
    if not problem.absorbers or not all(isinstance(one.excess, Level) for one in problem.absorbers):
        return "it needs an Absorb, and each must have below= or above="
    walls = [Side(one.excess, which) for which, one in enumerate(problem.absorbers)]  # type: ignore[arg-type]
    walls += [Side(one.level, None) for one in problem.reflectors]
    lower, upper = ([one for one in walls if one.level and one.level.sign == sign] for sign in (-1, 1))
    if len(lower) > 1 or len(upper) > 1:
        return "it takes one boundary on each side"
    return (*lower, Side(None, None))[0], (*upper, Side(None, None))[0]


def has_a_series(problem: FullProblem) -> bool:
    """Constant coefficients between two fixed absorbing levels."""
    constant = (problem.declared_drift, problem.noise.amplitude, *(level.position for level in problem.levels))  # type: ignore[union-attr]
    return len(problem.absorbers) == 2 and not problem.nonnegative and all(one.is_constant for one in constant)


class FrozenCoefficients(NamedTuple):
    """The model as it is at its start. Each array has an entry for each side."""

    distance: Array  # in units of the noise
    speed: Array  # towards the side
    sign: Array  # of its image: -1 if it absorbs

    @classmethod
    def of(cls, problem: FullProblem, start: Array, span: Array) -> "FrozenCoefficients":
        place, speed = _walls(problem, start, span, problem.t0 + jnp.zeros(()))
        drift, spread = _motion(problem, problem.t0, start)
        outward = np.array([-1, 1]) / jnp.sqrt(2 * spread)
        signs = np.array([1.0 if side.ending is None else -1.0 for side in sides_of(problem)])  # type: ignore[union-attr]
        nodes, weights = np.polynomial.legendre.leggauss(6)
        between = start + (jnp.where(signs < 0, place, start) - start)[:, None] * (1 + nodes) / 2
        spreads = jax.vmap(jax.vmap(lambda x: _motion(problem, problem.t0, x)[1]))(between)
        distance = np.array([-1, 1]) * (place - start) * ((2 * spreads + 1e-12 * spread) ** -0.5 @ weights / 2)
        return cls(distance, outward * (drift - speed), signs)

    def earliest(self, steps: int) -> Array:
        """The time before which so many steps cannot follow the rise of each density."""
        exponent = _EARLIEST * (steps / STEPS) ** 0.5
        return self.distance**2 / (2 * exponent + 2 * abs(self.speed * self.distance))

    def leading(self, t: Array) -> Array:
        """`[side]`: the log density if the other side were not there."""
        return (
            jnp.log(self.distance) - 1.5 * jnp.log(t) - (self.distance - self.speed * t) ** 2 / (2 * t) - 0.9189385332
        )

    def by_series(self, t: Array, side: Array) -> Array:
        """The log density between two absorbing sides: by images early, and by sines late."""
        width = self.distance.sum()
        own = FrozenCoefficients(*(jnp.where(side == BELOW, one[0], one[1]) for one in self))
        early = jnp.minimum(t, width**2 / 4)
        late = jnp.maximum(t, width**2 / 4)
        shifts = (2 * width * count for count in (-2, -1, 1, 2))
        images = sum((own.distance + by) * jnp.exp(-by * (own.distance + by / 2) / early) for by in shifts)
        angle = np.pi * own.distance / width
        rate = (np.pi / width) ** 2 / 2
        double = 2 * jnp.cos(angle)
        sines = jnp.sin(angle) * (
            1 + 2 * double * jnp.exp(-3 * rate * late) + 3 * (double**2 - 1) * jnp.exp(-8 * rate * late)
        )
        by_sines = _log(np.pi / width**2 * sines) + own.speed * own.distance - (rate + own.speed**2 / 2) * t
        return jnp.where(t < width**2 / 4, own.leading(t) + _log(1 + images / own.distance), by_sines)

    def lasting(self, t: Array) -> Array:
        """The log chance that it has left through neither by then."""
        width = self.distance.sum()
        count = np.arange(1, _TERMS)[:, None]
        rates = (np.pi * count / width) ** 2 / 2 + self.speed**2 / 2
        t = jnp.maximum(t, width**2 / _TERMS**2 * 4)  # before which the sum has not settled
        terms = count * jnp.sin(np.pi * count * self.distance / width) / rates
        total = (terms * jnp.exp(self.speed * self.distance - (rates - rates[0]) * t)).sum()
        return jnp.minimum(_log(np.pi / width**2 * total) - rates[0, 0] * t, 0)


class ExitTable(NamedTuple):
    """At the ends of the steps."""

    times: Array  # since `t0`
    logs: Array  # [time, 3]; for each side, less its leading term
    frozen: FrozenCoefficients

    def at(self, t: Array) -> Array:
        """The logs at `BELOW`, `ABOVE` and `GOING`."""
        earliest = jnp.minimum(self.frozen.earliest(len(self.times) - 1), self.times[-1])
        held = jnp.append(jnp.maximum(t, earliest), t)
        # The times are even in this, so no search is needed.
        first = _first_time(self.frozen, self.times[-1], len(self.times) - 1)
        rank = jnp.arcsinh(held / first) / jnp.arcsinh(self.times[-1] / first) * (len(self.times) - 1)
        cell = jnp.clip(jax.lax.stop_gradient(rank).astype(np.int32) - 1, 0, len(self.times) - 4)
        share = rank - cell
        knots = self.logs[cell + np.arange(4)[:, None], np.arange(3)]
        cubic = sum(knots[own] * _lagrange(share, own) for own in range(4))
        inside = jnp.clip(cubic, knots.min(0) - 0.1, knots.max(0) + 0.1)
        return jnp.append(inside[:2] + self.frozen.leading(t), jnp.minimum(inside[2], 0))


def table_of(problem: FullProblem, start: Array, span: Array, resolution: int) -> ExitTable:
    frozen = FrozenCoefficients.of(problem, start, span)
    first = _first_time(frozen, span, resolution * STEPS)
    times = first * jnp.sinh(jnp.arcsinh(span / first) * np.linspace(0, 1, 2 * resolution * STEPS + 1))
    coarse = _log(_marched(problem, start, span, resolution * NODES, times[::2]))
    fine = _log(_marched(problem, start, span, 2 * resolution * NODES, times))[::2]
    logs = fine + jnp.clip(fine - coarse, -0.6, 0.6) / 3
    times = times[::2]
    leading = jax.vmap(frozen.leading)(jnp.maximum(times, times[1]))
    return ExitTable(times, logs - jnp.pad(leading, ((0, 0), (0, 1))), frozen)


def _first_time(frozen: FrozenCoefficients, span: Array, steps: int) -> Array:
    """Below which the steps are even."""
    return jnp.minimum(jnp.where(frozen.sign < 0, frozen.earliest(steps), jnp.inf).min(), span) / 2


def _marched(problem: FullProblem, start: Array, span: Array, nodes: int, times: Array) -> Array:
    """`[time, 3]`: the flux through each side, and the mass that is left."""
    lengths, absorbs = jnp.diff(times), [side.ending is not None for side in sides_of(problem)]  # type: ignore[union-attr]
    stages = problem.t0 + jnp.stack([times[:-1] + GAMMA * lengths, times[1:] - 1e-9 * lengths], 1).ravel()
    first = _walls(problem, start, span, problem.t0 + jnp.zeros(()))[0]
    mesh = mesh_through(((start - first[0]) / (first[1] - first[0]))[None], nodes)[0]
    inner = mesh[1:-1]
    gaps = jnp.diff(mesh)
    room = (gaps[1:] + gaps[:-1]) / 2 + jnp.zeros(nodes - 1).at[np.array([0, -1])].set(
        gaps[np.array([0, -1])] / 2 * ~np.array(absorbs)
    )

    def rates(t: Array) -> tuple[Array, Array]:
        place, speed = _walls(problem, start, span, t)
        width = jnp.maximum(place[1] - place[0], _NARROWEST * (first[1] - first[0]))
        drift, spread = jax.vmap(lambda x: _motion(problem, t, x))(place[0] + width * inner)
        drift = (drift - speed[0] - inner * (speed[1] - speed[0])) / width
        spread = spread / width**2 + 1e-30
        down, up = (
            spread / (room * gap) * _bernoulli(sign * drift * gap / spread)
            for sign, gap in ((1, gaps[:-1]), (-1, gaps[1:]))
        )
        return down.at[0].multiply(absorbs[0]), up.at[-1].multiply(absorbs[1])

    def solved(down: Array, up: Array, source: Array) -> Array:
        lower = jnp.append(0, -up[:-1])
        upper = jnp.append(-down[1:], 0)
        return tridiagonal_solve(lower, 1 + down + up, upper, source)

    def step(mass: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = solved(own[0][0], own[1][0], mass)
        mass = solved(own[0][1], own[1][1], mass + (middle - mass) * (1 / GAMMA - 1))
        return mass, mass

    down, up = (one.reshape(len(lengths), 2, -1) for one in jax.vmap(rates)(stages))
    scale = GAMMA * lengths[:, None, None]
    masses = jax.lax.scan(step, 1.0 * (np.arange(nodes - 1) == nodes // 2 - 1), (scale * down, scale * up))[1]
    found = jnp.stack([down[:, 1, 0] * masses[:, 0], up[:, 1, -1] * masses[:, -1], masses.sum(1)], 1)
    return jnp.concatenate([found[:1].at[0, GOING].set(1), found])


def _walls(problem: FullProblem, start: Array, span: Array, t: Array) -> tuple[Array, Array]:
    """Their places and their speeds."""

    def place(side: Side, sign: int, t: Array) -> Array:
        if side.level is not None:
            return side.level.position(Point(t, jnp.zeros(1)))

        def further(_: Array, x: Array) -> Array:
            drift, spread = jax.vmap(lambda t: _motion(problem, t, x))(problem.t0 + span * np.linspace(0, 1, 5))
            # A drift towards the other side leaves only a short excursion against it.
            reach = _REACH * jnp.sqrt(2 * spread.max() * span + 1e-300) + span * jnp.maximum(sign * drift, 0).max()
            return x + sign * jnp.minimum(reach, 30 * spread.max() / jnp.maximum(-sign * drift, 1e-30).min()) / 32

        far = jax.lax.fori_loop(0, 32, further, start + jnp.zeros(()))
        return jnp.maximum(far, 0) if problem.nonnegative else far

    sides = sides_of(problem)
    return jax.jvp(lambda t: jnp.stack([place(sides[0], -1, t), place(sides[1], 1, t)]), (t,), (jnp.ones_like(t),))  # type: ignore[arg-type]


def _motion(problem: FullProblem, t: Array, x: Array) -> tuple[Array, Array]:
    """The drift, and half the variance."""
    point = problem.floored(Point(t, jnp.reshape(x, 1)))
    return problem.drift(point)[0], (problem.noise.matrix(point) ** 2).sum() / 2  # type: ignore[union-attr]


def _bernoulli(z: Array) -> Array:
    """`z / (exp(z) - 1)`"""
    safe = jnp.where(abs(z) < 1e-5, 1, jnp.minimum(z, 300))
    return jnp.where(abs(z) < 1e-5, 1 - z / 2, safe / jnp.expm1(safe))


def _lagrange(share: Array, own: int) -> Array:
    first, second, third = ((share - other) / (own - other) for other in range(4) if other != own)
    return first * second * third


def _log(value: Array) -> Array:
    return jnp.log(jnp.maximum(value, _TINY))
