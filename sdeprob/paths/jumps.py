"""A step that stops at each jump within it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide, root
from sdeprob.paths import threefry
from sdeprob.paths.barriers import Luck
from sdeprob.paths.scheme import Scheme
from sdeprob.paths.shocks import Channels, Shock
from sdeprob.paths.walker import Walker, advance, choose, land
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Point

MOST_IN_A_STEP = 256


class Waiting(NamedTuple):
    hazard: Array  # how much more of the integrated rate must pass
    count: Array  # of the jumps so far, which keys the next one's randomness


def first_wait(luck: Luck) -> Waiting:
    return Waiting(-jnp.log(luck.patience), jnp.uint32(0))


def advance_with_jumps(
    problem: Problem,
    scheme: Scheme,
    layout: Channels,
    walker: Walker,
    elapsed: Array,
    length: Array,
    shock: Shock,
    luck: Luck,
) -> Walker:
    """The rate at the start of each part places the jump, and the trapezoid rule corrects the hazard after."""

    def at(walker: Walker, done: Array) -> Point:
        return problem.confined(Point(problem.t0 + elapsed + done, *walker[:3]))

    def part(carry: tuple[Walker, Array, Array, Any, Array]) -> Any:
        walker, done, increment, _, turns = carry
        (hazard, count), left = walker.waiting, length - done
        rates = problem.jump_rates(at(walker, done))
        wait = divide(jnp.maximum(hazard, 0), rates.sum(), jnp.inf)
        is_due = wait < left
        span = jnp.where(is_due, wait, left)
        whole, share = shock._replace(increment=increment), divide(span, left, 1.0)
        own, increment = _split(layout, whole, share, is_due, luck, count)
        moved = advance(problem, scheme, walker._replace(waiting=None), elapsed + done, span, own, luck)
        before = at(moved, done + span)
        rates = (rates + problem.jump_rates(before)) / 2
        is_alive = True if moved.last is None else moved.last.survival != 0
        is_due &= is_alive

        *words, chances = (threefry.hashed(luck.words, count, np.uint32(use)) for use in range(3))
        pick, gap = map(threefry.uniform, chances)
        outcomes = [jump.outcome(before, *map(jnp.stack, words)) for jump in problem.jumps]
        size, reward = outcomes[0]
        for which in range(1, len(outcomes)):
            size, reward = choose(rates[:which].sum() < pick * rates.sum(), outcomes[which], (size, reward))
        accrued = moved.accrued + moved.discount * reward
        landed = land(problem, elapsed + done + span, moved.x + size, accrued, moved.discount)
        if moved.last is not None and landed.last is not None:
            landed = landed._replace(last=landed.last._replace(survival=landed.last.survival * moved.last.survival))
        moved = choose(is_due, landed, moved)
        is_sound = ~jnp.asarray(is_alive) | ((rates >= 0).all() & (turns < MOST_IN_A_STEP))
        waiting = Waiting(hazard - span * rates.sum() - is_due * jnp.log(gap), count + is_due)
        moved = moved._replace(accrued=jnp.where(is_sound, moved.accrued, jnp.nan), waiting=waiting)
        return moved, done + span, increment, is_due & jnp.isfinite(moved.accrued), turns + 1

    carry = (walker, jnp.zeros(()), shock.increment, jnp.bool_(True), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[3], part, carry)[0]


def _split(
    layout: Channels, whole: Shock, share: Array, is_due: Array, luck: Luck, count: Array
) -> tuple[Shock, Array]:
    """The shock up to a jump, along the Brownian bridge; and the increment of the rest."""
    numbers = np.arange(1, layout.total + 1, dtype=np.uint32)
    fresh = layout.shock(threefry.normal_pairs(luck.words, numbers, count, np.uint32(0)).real.astype(share.dtype))
    early, late = root(share), root(1 - share)

    def peak(reflector: int, direction: Array) -> Array:
        return jnp.where(is_due, fresh.peak(reflector, direction), whole.peak(reflector, direction))

    own = Shock(early * whole.increment + late * fresh.increment, jnp.where(is_due, fresh.area, whole.area), peak)
    return own, late * whole.increment - early * fresh.increment
