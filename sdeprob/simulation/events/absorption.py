"""Absorption: on dates, or within a step by taking the path there to be a Brownian bridge."""

import dataclasses
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob.problem.parts import Absorber, Level
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.quadrature import discounting
from sdeprob.simulation.state import ALIVE, Origin, PathState, choose
from sdeprob.simulation.threefry import normal_quantile
from sdeprob.simulation.time_grid import Due


class Crossing(NamedTuple):
    survival: Array  # the chance of not having crossed, given the states so far
    end: Array  # flat
    length: Array  # 0 if the path ended at an instant


class Absorption(Event):
    can_end = True

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Crossing:
        return Crossing(jnp.ones(()), state.point(problem).flat, jnp.zeros(()))

    def renewed(self, memory: Crossing, origin: Origin) -> Crossing:
        return memory._replace(survival=jnp.ones_like(memory.survival))

    def on_step(self, problem: FullProblem, step: Step, memory: Crossing, origin: Origin) -> tuple[Step, Crossing]:
        if not problem.barriers:
            return step, memory
        start = problem.within_step(step.start)
        end = problem.within_step(step.end)
        if problem.noise is None:
            chance = reduce(jnp.logical_or, (barrier.excess(end) > 0 for barrier in problem.barriers))
        else:
            # The path's uniform has float32's precision, so a quicker exponential loses nothing.
            chance = jnp.exp(-crossing_exponent(problem, start, end, step.length).astype(np.float32))
        survival = memory.survival - memory.survival * chance
        ending = jnp.where((survival < origin.survival) & (step.ending < 0), _barriers(problem)[0], step.ending)
        return step._replace(ending=ending), Crossing(survival, step.end.flat, step.length)

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Crossing
    ) -> tuple[PathState, Crossing]:
        point = state.point(problem)
        ending = jnp.int32(ALIVE)
        schedule = len(problem.schedules)
        for which, absorber in reversed(list(enumerate(problem.absorbers))):  # so that the first one listed wins a tie
            if absorber.schedule is None:
                ending = jnp.where(is_beyond(problem, absorber, problem.within_step(point)), which, ending)
            elif due is not None:
                schedule -= 1
                on_date = dataclasses.replace(problem, side_offset=None).floored(point._replace(t=due.t))
                ending = jnp.where((due.count[schedule] > 0) & (absorber.excess(on_date) > 0), which, ending)
        ending = jnp.where(state.is_alive, ending, state.ending)
        return state._replace(ending=ending), memory._replace(length=jnp.zeros(()))

    def finalise(self, problem: FullProblem, state: PathState, memory: Crossing) -> PathState:
        ended = state
        if problem.barriers:
            crossed = _at_the_crossing(problem.in_step(problem.t0 + state.elapsed, memory.length), state, memory)
            ended = choose(memory.length > 0, crossed, state)
        point = problem.floored(ended.point(problem))
        key_data = jnp.stack(state.origin.key_data)
        payment = jnp.stack([absorber.payment.draw(point, key_data) for absorber in problem.absorbers])[ended.ending]
        return choose(~state.is_alive & (state.ending < len(problem.absorbers)), ended.paid(payment), state)


def is_beyond(problem: FullProblem, absorber: Absorber, point: Point) -> Array:
    """Whether a path that starts here ends at once."""
    excess = absorber.excess(point)
    return (excess > 0) | ((excess == 0) & (_variance(problem, absorber, point) > 0))


def crossing_exponent(problem: FullProblem, start: Point, end: Point, length: Array) -> Array:
    """Minus the log of the chance that the path met a barrier between two points.

    The nearest boundary decides, which is exact for repeated and nested ones. For opposite ones the
    error falls exponentially with the step.
    """
    exponents = [_exponent(problem, barrier, start, end, length) for barrier in problem.barriers]
    return reduce(jnp.minimum, exponents)


def _barriers(problem: FullProblem) -> np.ndarray:
    """Their indices among the absorbers."""
    return np.flatnonzero([absorber.schedule is None for absorber in problem.absorbers]).astype(np.int32)


def _at_the_crossing(problem: FullProblem, state: PathState, last: Crossing) -> PathState:
    """Given that the last step crossed: which barrier, when, and at what state."""
    first = state.point(problem)
    final = problem.point(first.t + last.length, last.end)._replace(accrued=first.accrued, discount=first.discount)
    start = problem.within_step(first)
    end = problem.within_step(final)
    ranks = []
    shares = []
    states = []
    for barrier in problem.barriers:
        before = jnp.maximum(-barrier.excess(start), 0)
        after = abs(barrier.excess(end))
        share = _hitting_fraction(before, after, _variance(problem, barrier, start) * last.length, state.origin)
        exponent = _exponent(problem, barrier, start, end, last.length)
        ranks.append(jnp.where(exponent > 0, 2 + exponent, divide(before, before + after)))  # certain ones come first
        shares.append(share)
        between = first._replace(t=first.t + share * last.length, x=first.x + share * (final.x - first.x))
        states.append(_projected(problem, barrier, problem.within_step(between)))
    which = jnp.argmin(jnp.stack(ranks))
    lived = jnp.stack(shares)[which] * last.length
    decay = jnp.where(lived > 0, lived * problem.rate(problem.floored(start)), 0)
    weights = discounting(decay, Loops())
    accrued = state.accrued + state.discount * jnp.where(
        lived > 0, lived * (weights.early + weights.late) * state.reward, 0
    )
    discount = state.discount * weights.factor
    there = problem.tracking(Point(first.t + lived, jnp.stack(states)[which], accrued, discount, state.tracked))
    return state.moved_to(there)._replace(elapsed=state.elapsed + lived, ending=jnp.asarray(_barriers(problem))[which])


def _variance(problem: FullProblem, absorber: Absorber, point: Point) -> Array:
    return (problem.loading(point, absorber.normal(point)) ** 2).sum()


def _exponent(problem: FullProblem, absorber: Absorber, start: Point, end: Point, length: Array) -> Array:
    before = absorber.excess(start)
    after = absorber.excess(end)
    # Each distance is measured in the noise at its own end, which follows curvature to first order.
    variance = root(_variance(problem, absorber, start) * _variance(problem, absorber, end)) * length
    # Where the variance is the same for all paths, so is its reciprocal, and no path needs a division of its own.
    return jnp.where(after > 0, 0, jnp.where(variance > 0, before * after * divide(2.0, variance), jnp.inf))


def _hitting_fraction(before: Array, after: Array, variance: Array, origin: Origin) -> Array:
    """When a bridge known to cross first does so, as a share `s` of the step.

    `s / (1 - s)` is inverse Gaussian, drawn as Michael, Schucany and Haas (1976) do, and written so
    that it holds with no noise and with an end on the boundary.
    """
    product = before * after
    chi_squared = variance * normal_quantile(jnp.maximum(jnp.float32(origin.crossing[0]) / 2, 2.0**-25)) ** 2 / 2
    larger = product + chi_squared + root(chi_squared * (chi_squared + 2 * product))
    early = origin.crossing[1] * (larger + product) <= larger
    return jnp.where(early, divide(before**2, before**2 + larger), divide(larger, larger + after**2))


def _projected(problem: FullProblem, absorber: Absorber, point: Point) -> Array:
    """The likeliest state on the boundary: noise that carries the path there moves other components too."""
    for _ in range(1 if isinstance(absorber.excess, Level) else 3):
        normal = absorber.normal(point)
        direction = normal
        if problem.noise is not None:
            load = problem.loading(point, normal)
            carried = problem.noise.apply(problem.noise.amplitude(problem.confined(point)), load)
            direction = jnp.where((load**2).sum() > 0, carried, normal)
        move = divide(absorber.excess(point), (direction * normal).sum())
        point = point._replace(x=point.x - move * direction)
    return (absorber.excess.onto(point) if isinstance(absorber.excess, Level) else point).x
