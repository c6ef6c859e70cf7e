"""One path: how it starts, takes a step, and is read."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdeprob.arrays import Array
from sdeprob.paths import barriers
from sdeprob.paths.barriers import Luck
from sdeprob.paths.scheme import Scheme
from sdeprob.paths.shocks import Shock
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Point


class LastStep(NamedTuple):
    """The step in which a path was absorbed. It is resolved when the path is read, not in the loop."""

    survival: Array  # the chance of not having crossed, given the states so far; 0 once absorbed
    end: Array
    elapsed: Array  # at the step's start
    length: Array


class Walker(NamedTuple):
    """A path. Once absorbed it stays at the start of its last step."""

    x: Array
    accrued: Array
    discount: Array
    reward: Array  # the rate at `x`
    last: LastStep | None
    waiting: Any = None  # for the next jump


class Reading(NamedTuple):
    """A path at some time, or at its absorption if that came first, with that ending paid."""

    point: Point
    reward: Array
    absorber: Array  # -1 while the path goes on


def launch(problem: Problem, x0: Array) -> Walker:
    return land(problem, jnp.zeros(()), x0, jnp.zeros(()), jnp.ones(()))


def land(problem: Problem, elapsed: Array, x0: Array, accrued: Array, discount: Array) -> Walker:
    """A path that starts at, or jumps to, a state that may be beyond a boundary."""
    zero, one = jnp.zeros(()), jnp.ones(())
    start = Point(problem.t0 + elapsed, x0, accrued, discount)
    x, paid = barriers.pushed_inside(problem, start)
    last = None
    if problem.absorbers:
        ended = jnp.stack([barriers.is_beyond(problem, absorber, start) for absorber in problem.absorbers]).any()
        x, paid = jnp.where(ended, x0, x), jnp.where(ended, 0, paid)
        last = LastStep(jnp.where(ended, zero, one), x, elapsed, zero)
    accrued += discount * paid
    return Walker(x, accrued, discount, problem.reward(problem.confined(start._replace(x=x, accrued=accrued))), last)


def advance(
    problem: Problem, scheme: Scheme, walker: Walker, elapsed: Array, length: Array, shock: Shock, luck: Luck
) -> Walker:
    start = Point(problem.t0 + elapsed, walker.x, walker.accrued, walker.discount)
    rate = problem.rate(problem.floored(start))
    ahead = Point(
        start.t + length,
        walker.x,
        walker.accrued + length * walker.discount * walker.reward,
        walker.discount * (1 - rate * length),
    )
    end = ahead._replace(x=scheme.step(problem, start, ahead, length, shock))
    x, pushed = barriers.reflect(problem, start, end, length, shock)
    end = end._replace(x=x)
    inside = problem.confined(end)
    reward = problem.reward(inside)
    decay = length * (rate if problem.has_constant_discount else (rate + problem.rate(inside)) / 2)
    early, late = _weights(decay)
    gain = length * (early * walker.reward + late * reward)
    if problem.reflectors:
        gain += (early + late) * pushed
    accrued = walker.accrued + walker.discount * gain
    moved = Walker(x, accrued, walker.discount * jnp.exp(-decay), reward, None)
    if walker.last is None:
        return moved

    was_alive = walker.last.survival != 0
    survival = walker.last.survival * (1 - barriers.crossing_chance(problem, start, end, length))
    ended = ~was_alive | (survival < luck.threshold)
    last = choose(was_alive, LastStep(survival, x, elapsed, length), walker.last)
    kept = choose(ended, walker._replace(last=None), moved)
    return kept._replace(last=last._replace(survival=jnp.where(ended, 0, survival)))


def read(problem: Problem, walker: Walker, elapsed: Array, luck: Luck) -> Reading:
    now = Reading(Point(problem.t0 + elapsed, *walker[:3]), walker.reward, jnp.int32(-1))
    if walker.last is None:
        return now
    last = walker.last
    start = now.point._replace(t=problem.t0 + last.elapsed)
    end = start._replace(t=start.t + last.length, x=last.end)
    which, share, x = barriers.crossing(problem, start, end, last.length, luck)
    lived = share * last.length
    decay = jnp.where(lived > 0, lived * problem.rate(problem.floored(start)), 0)
    gain = jnp.where(lived > 0, lived * sum(_weights(decay)) * walker.reward, 0)
    at = Point(start.t + lived, x, walker.accrued + walker.discount * gain, walker.discount * jnp.exp(-decay))
    words = jnp.stack(luck.words)
    payments = jnp.stack([absorber.payment.draw(problem.floored(at), words) for absorber in problem.absorbers])
    paid = at._replace(accrued=at.accrued + at.discount * payments[which])
    return choose(last.survival == 0, Reading(paid, walker.reward, which.astype(jnp.int32)), now)


def terminal_payment(problem: Problem, reading: Reading, luck: Luck) -> Array:
    """What the horizon pays a path that is read there, discounted."""
    if problem.terminal is None:
        return jnp.zeros(())
    payment = problem.terminal.draw(problem.floored(reading.point), jnp.stack(luck.words))
    return jnp.where(reading.absorber < 0, reading.point.discount * payment, 0)


def _weights(decay: Array) -> tuple[Array, Array]:
    """`∫₀¹ exp(-decay s) (1 - s, s) ds`: a rule that is exact for a constant reward at any step."""
    is_small = abs(decay) < 1e-3
    safe = jnp.where(is_small, 1, decay)
    whole = jnp.where(
        is_small,
        1 - decay / 2 * (1 - decay / 3 * (1 - decay / 4 * (1 - decay / 5))),
        -jnp.expm1(-safe) / safe,
    )
    late = jnp.where(is_small, 1 / 2 - decay / 3 + decay**2 / 8, (whole - jnp.exp(-safe)) / safe)
    return whole - late, late


def choose(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda one, other: jnp.where(condition, one, other), chosen, otherwise)
