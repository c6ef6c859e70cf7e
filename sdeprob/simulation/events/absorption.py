"""Absorption: on dates, or within a step by taking the path there to be a Brownian bridge.

A *barrier* is an absorber that is watched all the time. Each step multiplies the path's probability of survival by that
of the bridge, and the path ends when the product falls below a uniform number that it drew at its start. The loop only
notes that a step crossed. Which barrier it met, when and where are worked out when the path is saved.

A boundary's *excess* is positive beyond it, and negative within. A *level* is a boundary on one component. A *loading*
is `σᵀ n` for a boundary's normal `n`: how much each Brownian motion moves the path across it.
"""

import dataclasses
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int32

from sdeprob._runtime.arrays import Array, ArrayLike, divide, root
from sdeprob.problem.parts import Absorber, Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.quadrature import discounting
from sdeprob.simulation.state import ALIVE, Origin, PathState, Scalar, choose
from sdeprob.simulation.threefry import LEAST_LEVEL, normal_quantile
from sdeprob.simulation.time_grid import Due

_NEWTON_STEPS = 3  # that move a state onto a curved boundary; a level needs only one


class Crossing(NamedTuple):
    """The memory of `Absorption`.

    Attributes:
        survival: The probability that the path has met no barrier, given its states at the ends of the steps so far.
        end: The flat state, with its running extremes, at the end of the last step.
        length: The length of that step. It is 0 after a discontinuity, where a path ends at an instant if it does.
    """

    survival: Scalar
    end: Float[Array, " d"]
    length: Scalar


class Absorption(Event):
    """All of a problem's absorbers."""

    can_end = True

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Crossing:
        return Crossing(survival=jnp.ones(()), end=state.point(problem).flat, length=jnp.zeros(()))

    def renewed(self, memory: Crossing, origin: Origin) -> Crossing:
        """Counts the probability of survival from 1 again, since the new origin brings a new uniform number."""
        return memory._replace(survival=jnp.ones_like(memory.survival))

    def on_step(self, problem: FullProblem, step: Step, memory: Crossing, origin: Origin) -> tuple[Step, Crossing]:
        """Decides whether the step crossed a barrier. If so, the first barrier is its ending until `finalise`.

        With `pₖ` the chance that the bridge crosses in step `k`, the path ends in the first step at which `∏ (1 - pₖ)`
        falls below `origin.survival`. That has the law of a new draw in each step, but takes only one uniform number,
        which the fine and the coarse path share and which a Sobol point can choose.
        """
        if not problem.barriers:
            return step, memory
        start = problem.within_step(step.start)
        end = problem.within_step(step.end)
        if problem.noise is None:
            crossing_chance = reduce(jnp.logical_or, (barrier.excess(end) > 0 for barrier in problem.barriers))
        else:
            # The path's uniform has float32's precision, so a quicker exponential loses nothing.
            crossing_chance = jnp.exp(-crossing_exponent(problem, start, end, step.length).astype(np.float32))
        # The form `survival * (1 - crossing_chance)` would round a small chance away in float32.
        survival = memory.survival - memory.survival * crossing_chance
        # An ending that an earlier event has set in this step stands.
        ends_here = (survival < origin.survival) & (step.ending < 0)
        ending = jnp.where(ends_here, _barrier_indices(problem)[0], step.ending)
        return step._replace(ending=ending), Crossing(survival, step.end.flat, step.length)

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Crossing
    ) -> tuple[PathState, Crossing]:
        """Ends a path that has landed beyond a barrier, or that is beyond another absorber on one of its dates.

        `due` has the dates of a breakpoint. It is `None` at the path's start and after an interruption, where only the
        barriers are tested, and at the start an absorber that `acts_at_start`. A barrier is read from inside the step
        that follows, since the path goes on under it. An absorber with dates is read on the date itself, and spares a
        path that is exactly on its boundary.
        """
        point = state.point(problem)
        ending = jnp.int32(ALIVE)
        # The absorbers are visited from the last, so that the first one listed wins a tie. Their schedules are the
        # last of the problem's, in the same order.
        schedule = len(problem.schedules)
        for index, absorber in reversed(list(enumerate(problem.absorbers))):
            if absorber.schedule is None:
                ending = jnp.where(is_beyond(problem, absorber, problem.within_step(point)), index, ending)
            elif due is not None:
                schedule -= 1
                on_the_date = dataclasses.replace(problem, side_offset=None).floored(point._replace(t=due.t))
                is_watched = due.count[schedule] > 0
                ending = jnp.where(is_watched & (absorber.excess(on_the_date) > 0), index, ending)
            elif absorber.acts_at_start:
                is_watched = (state.interruptions == 0) & absorber.is_due_at_start(point.t)
                ending = jnp.where(is_watched & (absorber.excess(point) > 0), index, ending)
        ending = jnp.where(state.is_alive, ending, state.ending)
        # The length of 0 tells `finalise` that there is no crossing to find within a step.
        return state._replace(ending=ending), memory._replace(length=jnp.zeros(()))

    def finalise(self, problem: FullProblem, state: PathState, memory: Crossing) -> PathState:
        """Moves an absorbed path to where it ended, and pays that absorber's reward. Other paths stay as they are."""
        ended = state
        if problem.barriers:
            in_last_step = problem.in_step(problem.t0 + state.elapsed, memory.length)
            crossed = _at_the_crossing(in_last_step, state, memory)
            # A length of 0 means that the path ended at a discontinuity, and so is already where it ended.
            ended = choose(memory.length > 0, crossed, state)
        point = problem.floored(ended.point(problem))
        draws = (absorber.payment.draw for absorber in problem.absorbers)
        payments = jnp.stack([state.origin.final_payment(draw, point) for draw in draws])
        # For a path that is alive or `STOPPED` this picks an arbitrary payment, which the choice below discards.
        payment = payments[ended.ending]
        is_absorbed = ~state.is_alive & (state.ending < len(problem.absorbers))  # and not `STOPPED`
        return choose(is_absorbed, ended.paid(payment), state)


def is_beyond(problem: FullProblem, absorber: Absorber, point: Point) -> Bool[Array, ""]:
    """Whether a path that starts here ends at once: it is past the boundary, or on it with noise across it.

    A Brownian motion that starts on a boundary crosses it at once, but a path with no noise across it may drift away.
    """
    excess = absorber.excess(point)
    return (excess > 0) | ((excess == 0) & (_variance_rate(problem, absorber, point) > 0))


def crossing_exponent(problem: FullProblem, start: Point, end: Point, length: ArrayLike) -> Float[jax.Array, ""]:
    """Returns minus the logarithm of the probability that a path met a barrier in a step between two points.

    The nearest barrier decides, which is exact for repeated and nested ones. For opposite ones the error falls
    exponentially with the step.
    """
    exponents = [_barrier_exponent(problem, barrier, start, end, length) for barrier in problem.barriers]
    return reduce(jnp.minimum, exponents)


def _barrier_exponent(
    problem: FullProblem, barrier: Absorber, start: Point, end: Point, length: ArrayLike
) -> Float[jax.Array, ""]:
    """Returns `2 a b / v`, or 0 for a step that ends beyond the barrier.

    A Brownian bridge with the variance `v`, whose ends are at the distances `a` and `b` within a barrier, meets it
    with the probability `exp(-2 a b / v)`.
    """
    start_excess = barrier.excess(start)
    end_excess = barrier.excess(end)
    # Each distance is measured in the noise at its own end, which follows curvature to first order.
    variance = root(_variance_rate(problem, barrier, start) * _variance_rate(problem, barrier, end)) * length
    ends_beyond = end_excess > 0
    # Where the variance is the same for all paths, so is its reciprocal, and no path needs a division of its own.
    exponent = jnp.where(variance > 0, start_excess * end_excess * divide(2.0, variance), jnp.inf)
    return jnp.where(ends_beyond, 0, exponent)


def _variance_rate(problem: FullProblem, absorber: Absorber, point: Point) -> Scalar:
    """Returns the variance, per unit time, of the distance beyond the absorber's boundary."""
    return (problem.loading(point, absorber.normal(point)) ** 2).sum()


def _barrier_indices(problem: FullProblem) -> Int32[np.ndarray, " barrier"]:
    """Returns the index of each barrier among the absorbers."""
    return np.flatnonzero([absorber.schedule is None for absorber in problem.absorbers]).astype(np.int32)


class _Hit(NamedTuple):
    """How a step met one barrier, if it was that one that it met.

    Attributes:
        rank: The barrier with the least rank is taken to be the one.
        fraction: The share of the step that had passed.
        x: The state then.
    """

    rank: Scalar
    fraction: Scalar
    x: Float[Array, " d"]


def _at_the_crossing(problem: FullProblem, state: PathState, last_step: Crossing) -> PathState:
    """Returns a path at the time and the state at which it met a barrier, given that its last step met one.

    `state` is at the start of that step. The reward and the discount rate keep their values there until the crossing.
    `problem` must be `in_step` of it. Each barrier gives a `_Hit`, and the one of the lowest rank is taken to be met.
    """
    start = state.point(problem)
    end = problem.point(start.t + last_step.length, last_step.end)
    # `Crossing` keeps no return and no discount for the step's end, so those of its start stand in.
    end = end._replace(accrued=start.accrued, discount=start.discount)
    inside = (problem.within_step(start), problem.within_step(end))
    hits = [
        _hit(problem, barrier, (start, end), inside, last_step.length, state.origin) for barrier in problem.barriers
    ]
    met = jnp.argmin(jnp.stack([hit.rank for hit in hits]))
    duration = jnp.stack([hit.fraction for hit in hits])[met] * last_step.length

    # A path that ends at once gains nothing, even if its coefficients are not finite there.
    decay = jnp.where(duration > 0, duration * problem.rate(problem.floored(inside[0])), 0)
    weights = discounting(decay, Loops())
    # `early + late` is the mean discount over the duration, relative to that at its start.
    gain = jnp.where(duration > 0, duration * (weights.early + weights.late) * state.reward, 0)
    accrued = state.accrued + state.discount * gain
    discount = state.discount * weights.factor

    t = start.t + duration
    x = jnp.stack([hit.x for hit in hits])[met]
    crossed = state.moved_to(problem.tracking(Point(t, x, accrued, discount, state.tracked)))
    return crossed._replace(elapsed=state.elapsed + duration, ending=jnp.asarray(_barrier_indices(problem))[met])


def _hit(
    problem: FullProblem,
    barrier: Absorber,
    ends: tuple[Point, Point],
    inside: tuple[Point, Point],
    length: Scalar,
    origin: Origin,
) -> _Hit:
    """Returns how a step met this barrier. `inside` has its two `ends` as the coefficients see them, from within it."""
    start, end = ends
    start_inside, end_inside = inside
    # The end may be on either side. By the reflection principle, the time of the first meeting has the same law for
    # both.
    start_distance = jnp.maximum(-barrier.excess(start_inside), 0)
    end_distance = jnp.abs(barrier.excess(end_inside))
    variance = _variance_rate(problem, barrier, start_inside) * length
    fraction = _hitting_fraction(start_distance, end_distance, variance, origin)

    # A barrier that the step is certain to have crossed is ranked from 0 to 1, by when the straight line meets it.
    # The others come after those, from 2 up, with the likeliest first.
    exponent = _barrier_exponent(problem, barrier, start_inside, end_inside, length)
    rank = jnp.where(exponent > 0, 2 + exponent, divide(start_distance, start_distance + end_distance))

    on_the_line = start._replace(t=start.t + fraction * length, x=start.x + fraction * (end.x - start.x))
    return _Hit(rank, fraction, _projected(problem, barrier, problem.within_step(on_the_line)))


def _hitting_fraction(start_distance: Scalar, end_distance: Scalar, variance: Scalar, origin: Origin) -> Scalar:
    """Draws the share `s` of the step at which a Brownian bridge first meets a barrier, given that it does.

    With the distances `a` and `b` and the variance `v`, the odds `s / (1 - s)` are inverse Gaussian, with the mean
    `a / b` and the shape `a² / v`. Michael, Schucany and Haas (1976) draw that as one of two roots, `a² / L` or
    `L / b²`, where `L = a b + c + √(c (c + 2 a b))` and `c = v Z² / 2` for a normal `Z`. The first has the probability
    `L / (L + a b)`. In this form it holds with no noise, and with an end on the boundary.
    """
    product = start_distance * end_distance
    # Only `Z²` is needed, so the level is halved. That draws `Z` from the lower half, where float32 is finest.
    normal = normal_quantile(jnp.maximum(jnp.float32(origin.crossing[0]) / 2, LEAST_LEVEL))
    noise_term = variance * normal**2 / 2
    larger = product + noise_term + root(noise_term * (noise_term + 2 * product))  # which is `L`
    takes_early_root = origin.crossing[1] * (larger + product) <= larger
    # The odds `p / q` give the share `p / (p + q)`.
    early = divide(start_distance**2, start_distance**2 + larger)
    late = divide(larger, larger + end_distance**2)
    return jnp.where(takes_early_root, early, late)


def _projected(problem: FullProblem, absorber: Absorber, point: Point) -> Float[Array, " d"]:
    """Returns the likeliest state on the boundary near a point, by Newton's method.

    The noise that carries a path to the boundary moves other components too. So the state moves along `σ σᵀ n`, where
    `n` is the boundary's normal, or along `n` itself if no noise crosses the boundary.

    With that direction `d` and the excess `g`, each of Newton's steps is `x ← x - d g(x) / (d · n)`.
    """
    boundary = absorber.excess
    for _ in range(1 if isinstance(boundary, Level) else _NEWTON_STEPS):
        normal = absorber.normal(point)
        direction = normal
        if problem.noise is not None:
            loading = problem.loading(point, normal)
            along_noise = problem.noise.apply(problem.noise.amplitude(problem.confined(point)), loading)
            direction = jnp.where((loading**2).sum() > 0, along_noise, normal)
        distance = divide(boundary(point), (direction * normal).sum())
        point = point._replace(x=point.x - distance * direction)
    if isinstance(boundary, Level):
        point = boundary.onto(point)  # which leaves no rounding
    return point.x
