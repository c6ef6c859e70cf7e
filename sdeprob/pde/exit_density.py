"""The density of the time at which a path leaves through each side, in one dimension and in JAX, so it can be fitted.

Constant coefficients between two fixed absorbing levels have a series. Other problems are solved by the forward
equation, on two meshes whose log densities are extrapolated. A side with no boundary gets a reflecting one, so far away
that paths do not reach it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob.pde.forward_equation import MappedInterval, forward_stage_times, motion_changes_in_time, solve_forward
from sdeprob.problem.parts import Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

# These are the columns of a table: leaving through the lower side, leaving through the upper side, and not having left.
BELOW = 0
ABOVE = 1
GOING = 2

NODES = 24  # the cells of the coarser mesh, at a resolution of 1
STEPS = 32  # the time steps on the coarser mesh, at a resolution of 1

_NARROWEST = 1e-4  # barriers that have met are held apart by this share of their first distance
_END_MARGIN = 1e-9  # coefficients are read this share of a step before its end, where they may switch
_STEEPEST_EXPONENT = 4.0  # `STEPS` steps cannot follow the rise of a density while its exponent is below minus this
_LARGEST_LOG_GAP = 0.6  # a greater difference between the two meshes' log densities is extrapolated as if it were this
_OVERSHOOT = 0.1  # how far an interpolated log density may be outside the range of the four that it comes from
_TINY = 1e-100  # the least density whose logarithm is taken
_LOG_SQRT_2PI = 0.9189385332
_SURVIVAL_TERMS = 24  # the sine series for the chance of not having left stops before this term
_QUADRATURE_NODES = 6  # of the Gauss-Legendre rule for the distance to a side

# These place the reflecting boundary of a side that has none.
_FAR_DEVIATIONS = 6.0  # its distance from the start, in standard deviations of the noise over the span
_FAR_EXPONENT = 30  # against a drift, it need only be so far that the chance of getting there is about exp(-this)
_FAR_STEPS = 32  # the steps in which that distance is covered, each with the coefficients where it begins
_FAR_TIMES = 5  # the times in the span at which those coefficients are read


class Side(NamedTuple):
    """The boundary on one side of the start.

    Attributes:
        level: Where it is, or `None` if the side has no boundary.
        ending: Its index in `problem.absorbers`, or `None` if it does not absorb.
    """

    level: Level | None
    ending: int | None


def sides_of(problem: FullProblem) -> tuple[Side, Side] | str:
    """Returns the lower and the upper side, or else the reason why this method cannot take the problem."""
    if problem.dimension != 1 or problem.noise is None:
        return "it needs one component, with a diffusion and no running extreme"
    unsupported: dict[str, object] = {
        "jumps": problem.jumps,
        "dates": problem.schedules,
        "custom events": problem.custom_events,
        "a Periodic": problem.layout.periods,
        "a policy that reads accrued": problem.reads("accrued", "discount"),
    }
    for name, is_present in unsupported.items():
        if is_present:
            return f"it does not take {name}"

    levels = [absorber.excess for absorber in problem.absorbers if isinstance(absorber.excess, Level)]
    if not levels or len(levels) < len(problem.absorbers):
        return "it needs an Absorb, and each must have below= or above="
    by_sign: dict[int, list[Side]] = {-1: [], 1: []}
    # Every absorber has a level by this point, so an index in `levels` is also one in `problem.absorbers`.
    for ending, level in enumerate(levels):
        by_sign[level.sign].append(Side(level, ending))
    for reflector in problem.reflectors:
        by_sign[reflector.level.sign].append(Side(reflector.level, None))
    if any(len(sides) > 1 for sides in by_sign.values()):
        return "it takes one boundary on each side"
    lower, upper = (sides[0] if sides else Side(None, None) for sides in by_sign.values())
    return lower, upper


def has_a_series(problem: FullProblem) -> bool:
    """Returns whether the coefficients are constant between two fixed absorbing levels, so that a series is exact.

    The problem must be one that `sides_of` accepts. Fitting then uses `FrozenCoefficients.by_series`, and needs no
    table.
    """
    assert problem.noise is not None
    positions = [level.position for level in problem.levels]
    is_constant = all(part.is_constant for part in (problem.declared_drift, problem.noise.amplitude, *positions))
    return len(problem.absorbers) == 2 and not problem.nonnegative and is_constant


class FrozenCoefficients(NamedTuple):
    """The Brownian motion with drift that approximates the model at its start, scaled to have unit noise.

    Each array has an entry for the lower side and one for the upper side. Times are counted from `t0`.

    Attributes:
        distance: The distance `a` from the start to the side.
        speed: The drift `m` towards the side, relative to the side's own motion.
        sign: The sign of the side's mirror image in the method of images: -1 if it absorbs, and 1 if it reflects.
    """

    distance: Float[Array, " 2"]
    speed: Float[Array, " 2"]
    sign: Float[Array, " 2"]

    @classmethod
    def of(cls, problem: FullProblem, start: ArrayLike, span: ArrayLike) -> "FrozenCoefficients":
        """Returns those of a problem at `t0`, for paths that are followed for the time `span`.

        The distance to an absorbing side is `∫ dx / σ(x)`. That to a reflecting side takes `σ` at the start.

        The result is exact if `has_a_series`. Otherwise `table_of` divides its densities by the one-sided ones and
        `ExitTable.at` multiplies them back, so the approximation matters mainly before `earliest_resolved`.
        """
        positions, velocities = _boundaries_at(problem, start, span, problem.t0 + jnp.zeros(()))
        drift, half_variance = _motion(problem, problem.t0, start)
        outward = np.array([-1, 1])
        speed = outward / jnp.sqrt(2 * half_variance) * (drift - velocities)
        signs = np.where(_absorbs(problem), -1.0, 1.0)

        nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
        # `states` has the axes `[side, quadrature node]`. For a reflecting side, all of them are the start.
        ends = jnp.where(signs < 0, positions, start)
        states = start + (ends - start)[:, None] * (1 + nodes) / 2
        half_variances = jax.vmap(jax.vmap(lambda x: _motion(problem, problem.t0, x)[1]))(states)
        # The small term keeps the integral finite where the noise vanishes.
        mean_inverse_noise = (2 * half_variances + 1e-12 * half_variance) ** -0.5 @ weights / 2
        return cls(outward * (positions - start) * mean_inverse_noise, speed, signs)

    def earliest_resolved(self, steps: int) -> Float[Array, " 2"]:
        """Returns, for each side, the time before which its density rises too steeply for so many steps to follow.

        Early on, the density goes as `exp(-a² / (2 t))`. With no drift, the result is the time at which that exponent
        reaches the steepest that the steps can follow. A drift in either direction makes it earlier.
        """
        exponent = _STEEPEST_EXPONENT * (steps / STEPS) ** 0.5
        return self.distance**2 / (2 * exponent + 2 * jnp.abs(self.speed * self.distance))

    def one_sided_log_density(self, t: ArrayLike) -> Float[jax.Array, " 2"]:
        """Returns, for each side, the log density of leaving through it at `t` if the other side were not there.

        That density is the inverse Gaussian, `a exp(-(a - m t)² / (2 t)) / √(2π t³)`.
        """
        exponent = (self.distance - self.speed * t) ** 2 / (2 * t)
        return jnp.log(self.distance) - 1.5 * jnp.log(t) - exponent - _LOG_SQRT_2PI

    def by_series(self, t: ArrayLike, side: ArrayLike) -> Float[jax.Array, ""]:
        """Returns the log density of leaving through this side at `t`, where both sides absorb.

        For the width `w` between the sides, it sums images before the time `w² / 4`, and sines after it. With the
        chosen side's distance `a` and speed `m`, and the shifts `s = 2 k w`, the two forms of the density are

            one-sided density * Σ (1 + s / a) exp(-s (a + s / 2) / t)                 over all integers k,
            π / w² exp(m a - m² t / 2) Σ k sin(k π a / w) exp(-(k π / w)² t / 2)      over k ≥ 1.

        The first keeps `|k| ≤ 2` and the second `k ≤ 3`. They are least accurate at `w² / 4`, where the first sine that
        is left out has decayed by about 1e-8 against the leading one.
        """
        width = self.distance.sum()
        chosen = FrozenCoefficients(*(jnp.where(side == BELOW, pair[BELOW], pair[ABOVE]) for pair in self))
        crossover = width**2 / 4

        # Each image at the distance `a + shift` adds to the one-sided density, in proportion to it.
        # Both series are evaluated, each at a time within its own range, so that the one that is not chosen stays
        # finite.
        early = jnp.minimum(t, crossover)
        shifts = [2 * width * count for count in (-2, -1, 1, 2)]
        images = sum(
            (chosen.distance + shift) * jnp.exp(-shift * (chosen.distance + shift / 2) / early) for shift in shifts
        )
        by_images = chosen.one_sided_log_density(t) + _log(1 + images / chosen.distance)

        # These are three terms of `Σ k sin(k θ) exp(-(k² - 1) rate t)`, with each sine as a multiple of `sin θ`.
        late = jnp.maximum(t, crossover)
        angle = np.pi * chosen.distance / width
        rate = (np.pi / width) ** 2 / 2
        twice_cosine = 2 * jnp.cos(angle)
        second_term = 2 * twice_cosine * jnp.exp(-3 * rate * late)
        third_term = 3 * (twice_cosine**2 - 1) * jnp.exp(-8 * rate * late)
        sines = jnp.sin(angle) * (1 + second_term + third_term)
        by_sines = _log(np.pi / width**2 * sines) + chosen.speed * chosen.distance - (rate + chosen.speed**2 / 2) * t
        return jnp.where(t < crossover, by_images, by_sines)

    def log_survival(self, t: ArrayLike) -> Float[jax.Array, ""]:
        """Returns the log chance that a path has left through neither side by `t`, where both sides absorb.

        It sums sines at late times, and images at the early ones for which that would need many sines.
        """
        # From this time on, the first sine that is left out has decayed by `exp(-2 π²)` or more.
        crossover = (2 * self.distance.sum() / _SURVIVAL_TERMS) ** 2
        early = self._log_survival_by_images(jnp.minimum(t, crossover))
        late = self._log_survival_by_sines(jnp.maximum(t, crossover))
        return jnp.minimum(jnp.where(t < crossover, early, late), 0)

    def _log_survival_by_images(self, t: ArrayLike) -> Float[jax.Array, ""]:
        """Returns the log chance of survival at a time so early that no path has crossed the whole width twice.

        The chance of having left through a side is `P(a) - P(2w - a)`, where `w` is the width between the sides. The
        second term is the image in the other side, and with the Gaussian CDF `Φ`,

            P(b) = exp(m (a - b)) Φ((m t - b) / √t) + exp(m (a + b)) Φ(-(m t + b) / √t).
        """

        def passage(b: Array) -> jax.Array:
            direct = self.speed * (self.distance - b) + log_ndtr((self.speed * t - b) / jnp.sqrt(t))
            mirrored = self.speed * (self.distance + b) + log_ndtr(-(self.speed * t + b) / jnp.sqrt(t))
            return jnp.exp(direct) + jnp.exp(mirrored)

        has_left = passage(self.distance) - passage(2 * self.distance.sum() - self.distance)
        return _log(1 - has_left.sum())

    def _log_survival_by_sines(self, t: ArrayLike) -> Float[jax.Array, ""]:
        """Returns the log chance of survival from its expansion in the interval's eigenfunctions.

        The chance is `π / w² Σ k sin(k π a / w) exp(m a - λₖ t) / λₖ`, summed over `k` and over both sides, where `w`
        is the width between them and `λₖ = (k π / w)² / 2 + m² / 2`.
        """
        width = self.distance.sum()
        # The axes are `[k, side]`. The sides are fixed, so their speeds are opposite and they have the same rates.
        k = np.arange(1, _SURVIVAL_TERMS)[:, None]
        rates = (np.pi * k / width) ** 2 / 2 + self.speed**2 / 2
        amplitudes = k * jnp.sin(np.pi * k * self.distance / width) / rates
        # The slowest decay is taken out of the sum, which would otherwise underflow at late times.
        total = (amplitudes * jnp.exp(self.speed * self.distance - (rates - rates[0]) * t)).sum()
        return _log(np.pi / width**2 * total) - rates[0, 0] * t


class ExitTable(NamedTuple):
    """The solution of the forward equation, at the ends of its steps.

    Attributes:
        times: The times since `t0`.
        logs: In the columns `BELOW` and `ABOVE`, the log density of leaving less `frozen.one_sided_log_density`, which
            leaves a function that is smooth enough to interpolate. In `GOING`, the log chance of not having left.
        frozen: The approximation of the model at its start.
    """

    times: Float[Array, " time"]
    logs: Float[Array, "time 3"]
    frozen: FrozenCoefficients

    def at(self, t: ArrayLike) -> Float[jax.Array, " 3"]:
        """Returns the log densities of leaving `BELOW` and `ABOVE` at `t`, and the log chance of still `GOING`.

        It interpolates the table by cubics. Before the earliest time that the steps resolve, a density keeps the ratio
        to the one-sided density that it has at that time.
        """
        steps = len(self.times) - 1
        span = self.times[-1]
        earliest = jnp.minimum(self.frozen.earliest_resolved(steps), span)
        time_by_column = jnp.append(jnp.maximum(t, earliest), t)

        # This inverts the formula for the times in `table_of`, so no search is needed.
        scale = _time_scale(self.frozen, span, steps)
        row = jnp.arcsinh(time_by_column / scale) / jnp.arcsinh(span / scale) * steps
        first_row = jnp.clip(jax.lax.stop_gradient(row).astype(np.int32) - 1, 0, len(self.times) - 4)
        # The axes are `[knot, column]`. Each column has its own time, and so its own four rows.
        knots = self.logs[first_row + np.arange(4)[:, None], np.arange(3)]
        weights = lagrange_weights(range(4), row - first_row)
        cubic = sum(knots[index] * weight for index, weight in enumerate(weights))
        # A cubic overshoots where the table changes abruptly, as where a density falls to the floor `_TINY`.
        logs = jnp.clip(cubic, knots.min(0) - _OVERSHOOT, knots.max(0) + _OVERSHOOT)
        return jnp.append(logs[:GOING] + self.frozen.one_sided_log_density(t), jnp.minimum(logs[GOING], 0))


def table_of(problem: FullProblem, start: ArrayLike, span: ArrayLike, resolution: int) -> ExitTable:
    """Solves the forward equation from one start, for the time `span`.

    It solves with `resolution` times `NODES` and `STEPS`, and with twice as many. The scheme has order 2, so
    Richardson's extrapolation of the logarithms is `fine + (fine - coarse) / 3`.
    """
    frozen = FrozenCoefficients.of(problem, start, span)
    scale = _time_scale(frozen, span, resolution * STEPS)
    fine_times = scale * jnp.sinh(jnp.arcsinh(span / scale) * np.linspace(0, 1, 2 * resolution * STEPS + 1))
    times = fine_times[::2]
    coarse = _log(_fluxes_and_survival(problem, start, span, resolution * NODES, times))
    fine = _log(_fluxes_and_survival(problem, start, span, 2 * resolution * NODES, fine_times))[::2]
    # Where the two meshes are far apart, as at the earliest times, the order does not hold, so the correction is
    # capped.
    logs = fine + jnp.clip(fine - coarse, -_LARGEST_LOG_GAP, _LARGEST_LOG_GAP) / 3
    # The first step's time stands in for 0, as its fluxes do in `_fluxes_and_survival`.
    one_sided = jax.vmap(frozen.one_sided_log_density)(jnp.maximum(times, times[1]))
    return ExitTable(times, logs - jnp.pad(one_sided, ((0, 0), (0, 1))), frozen)


def _time_scale(frozen: FrozenCoefficients, span: ArrayLike, steps: int) -> Float[jax.Array, ""]:
    """Returns the time before which the steps are about even, and after which they grow geometrically."""
    earliest_exit = jnp.where(frozen.sign < 0, frozen.earliest_resolved(steps), jnp.inf).min()
    return jnp.minimum(earliest_exit, span) / 2


def _fluxes_and_survival(
    problem: FullProblem, start: ArrayLike, span: ArrayLike, cells: int, times: Float[jax.Array, " time"]
) -> Float[jax.Array, "time 3"]:
    """Returns the flux through each side and the mass that remains, at these times since `t0`, on one mesh."""
    lengths = jnp.diff(times)
    stages = problem.t0 + forward_stage_times(times, _END_MARGIN * lengths)
    if not motion_changes_in_time(problem):
        stages = stages[:1]
    initial, _ = _boundaries_at(problem, start, span, problem.t0 + jnp.zeros(()))
    positions, velocities = jax.vmap(lambda t: _boundaries_at(problem, start, span, t))(stages)
    interval = MappedInterval(initial, positions, velocities, _absorbs(problem), _NARROWEST)

    def motion(states: Array) -> tuple[Array, Array]:
        at_one_time = jax.vmap(partial(_motion, problem), (None, 0))
        drift, half_variance = jax.vmap(at_one_time)(stages, states[:, 0])  # there is only one start
        return drift[:, None], half_variance[:, None]

    solution = solve_forward(interval, motion, jnp.reshape(start, 1), cells, lengths)
    rows = jnp.concatenate([solution.fluxes[:, 0], solution.masses[:, 0].sum(1, keepdims=True)], 1)
    # At time 0 all the mass remains. The fluxes are 0, which has no logarithm, so the first step's stand in for them.
    return jnp.concatenate([rows[:1].at[0, GOING].set(1), rows])


def _sides(problem: FullProblem) -> tuple[Side, Side]:
    """Returns the lower and the upper side of a problem that `sides_of` accepts."""
    sides = sides_of(problem)
    assert not isinstance(sides, str), sides
    return sides


def _absorbs(problem: FullProblem) -> tuple[bool, bool]:
    """Returns whether the lower side absorbs, and whether the upper side does."""
    lower, upper = _sides(problem)
    return lower.ending is not None, upper.ending is not None


def _boundaries_at(
    problem: FullProblem, start: ArrayLike, span: ArrayLike, t: ArrayLike
) -> tuple[Float[jax.Array, " 2"], Float[jax.Array, " 2"]]:
    """Returns the positions and the velocities of the lower and the upper boundary at time `t`.

    A side with no boundary gets the fixed one of `_far_boundary`, which is all that `start` and `span` are needed for.
    """
    lower, upper = _sides(problem)

    def position(side: Side, sign: int, t: jax.Array) -> Array:
        if side.level is None:
            return _far_boundary(problem, start, span, sign)
        return side.level.position(Point(t, jnp.zeros(1)))

    def positions(t: jax.Array) -> jax.Array:
        return jnp.stack([position(lower, -1, t), position(upper, 1, t)])

    return jax.jvp(positions, (t,), (jnp.ones_like(t),))


def _far_boundary(problem: FullProblem, start: ArrayLike, span: ArrayLike, sign: int) -> Float[jax.Array, ""]:
    """Returns a state that paths hardly reach within `span`: above the start if `sign` is 1, and below it if -1.

    The distance is covered in small steps, since the coefficients may grow or shrink on the way, as they do in
    geometric Brownian motion. The stationary density against a drift `μ` falls as `exp(-|μ| x / D)`, for half the
    variance `D`, which gives the length of an excursion.
    """

    def step_outwards(_: jax.Array, x: jax.Array) -> jax.Array:
        times = problem.t0 + span * np.linspace(0, 1, _FAR_TIMES)
        drift, half_variance = jax.vmap(lambda t: _motion(problem, t, x))(times)
        by_noise = _FAR_DEVIATIONS * jnp.sqrt(2 * half_variance.max() * span + 1e-300)
        by_drift = span * jnp.maximum(sign * drift, 0).max()
        # A drift towards the other side leaves only a short excursion against it. The weakest such drift over the
        # times counts. If at any of them there is none, the tiny divisor makes this limit too large to matter.
        excursion = _FAR_EXPONENT * half_variance.max() / jnp.maximum(-sign * drift, 1e-30).min()
        return x + sign * jnp.minimum(by_noise + by_drift, excursion) / _FAR_STEPS

    far = jax.lax.fori_loop(0, _FAR_STEPS, step_outwards, start + jnp.zeros(()))
    return jnp.maximum(far, 0) if problem.nonnegative else far


def _motion(problem: FullProblem, t: ArrayLike, x: ArrayLike) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the drift and half the variance, at one time and in one state."""
    assert problem.noise is not None
    point = problem.floored(Point(t, jnp.reshape(x, 1)))
    return problem.drift(point)[0], (problem.noise.matrix(point) ** 2).sum() / 2


def _log(value: ArrayLike) -> jax.Array:
    """Returns the logarithm, with values below `_TINY` raised to that first."""
    return jnp.log(jnp.maximum(value, _TINY))
