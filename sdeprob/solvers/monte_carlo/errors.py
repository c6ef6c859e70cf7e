"""What is kept of each path, and the estimate of each error from that."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide, namespace, root
from sdeprob.laws.empirical import graded_levels, paired_distance
from sdeprob.laws.quantiles import QuantileFunction, equal_atoms, relative
from sdeprob.laws.statistics import UNRESOLVED, Sample
from sdeprob.paths.events import events_of
from sdeprob.paths.state import Origin, PathState, terminal_payment
from sdeprob.paths.step import Stepper
from sdeprob.paths.time_grid import TimeGrid
from sdeprob.problem.problem import Problem
from sdeprob.problem.sizes import numbered_words
from sdeprob.solvers.monte_carlo.planning import SCRAMBLES

SLOWEST_FADING = 0.98
_REPLICATE_CELLS, _BIAS_CELLS = 512, 48


class SavedPath(NamedTuple):
    """What is kept of a path at one time."""

    value: Array  # the return, with the part still to come extrapolated
    absorber: Array
    elapsed: Array
    weight: Array  # the discount, or 0 once the path has ended
    stake: Array  # what a later ending could change
    position: Array  # any summary of the state, to tell whether paths differ at all
    excess: Array  # for each absorber
    prize: Array  # for each absorber: what ending there would change

    def essentials(self) -> "SavedPath":
        """All of the returns, and the rest for the fine path at the last save time."""
        return SavedPath(self.value, *(array[-1, 0] for array in self[1:]))


def observe(problem: Problem, state: PathState) -> SavedPath:
    point, words = state.point(problem), jnp.stack(state.origin.words)
    weight = jnp.where(state.is_going, point.discount, 0)
    stake = rest = jnp.zeros(())
    if problem.horizon is not None:
        value = point.accrued + terminal_payment(problem, state)
    else:
        if problem.has_constant_discount:
            rest = divide(state.reward, problem.rate(point))
        value = point.accrued + jnp.where(state.is_going, weight * rest, 0)
    excess = jnp.array([absorber.excess(point) for absorber in problem.absorbers])
    prize = jnp.array([one.payment.draw(problem.floored(point), words) for one in problem.absorbers])
    prize = jnp.where(jnp.isfinite(prize - rest), abs(prize - rest), 0)
    if problem.absorbers and problem.horizon is None:
        # With no discount, a path that has moved away from a boundary may never come back.
        matters = is_still_watched(problem, state) & (is_nearer(problem, state) | (problem.discount_rate is not None))
        # XLA hands an array's own max to a library that is slow on so short an axis.
        stake = weight * reduce(jnp.maximum, prize * matters)
    value = jnp.where(jnp.isfinite(point.flat).all(), value, jnp.nan)
    return SavedPath(value, state.ending, state.elapsed, weight, stake, abs(point.x).sum(), excess, prize)


def is_nearer(problem: Problem, state: PathState) -> Array:
    """For each absorber: whether the path is nearer to it than at its start."""
    now, first = state.point(problem), problem.point(problem.t0, state.origin.start)
    return jnp.array([one.excess(now) > one.excess(first) for one in problem.absorbers], bool)


def is_still_watched(problem: Problem, state: PathState) -> Array:
    """For each absorber: whether it has a date to come, or needs none."""
    listed = [one.schedule and one.schedule.times for one in problem.absorbers]
    return jnp.array([times is None or (times > problem.t0 + state.elapsed).any() for times in listed], bool)


def replicates_of(draws: Array) -> Array | None:
    """`[start, scramble, cell]`, if each scramble has draws enough to show anything."""
    xp, each = namespace(draws), draws.shape[-1] // SCRAMBLES
    if each < 32:
        return None
    size = -(-each // _REPLICATE_CELLS)
    dealt = draws[:, : each // size * size * SCRAMBLES].reshape(len(draws), -1, SCRAMBLES).swapaxes(1, 2)
    return xp.sort(dealt.copy(), axis=-1).reshape(len(draws), SCRAMBLES, -1, size).mean(-1)


def sampling_error(law: QuantileFunction, sample: Sample) -> Array:
    """For independent draws this is 1.25 times their mean distance, and so it is for scrambles."""
    plain = law.sampling_distance(sample.count)
    if sample.replicates is None:
        return relative(plain, law.scale())
    apart = sample.replicates - sample.replicates[:, :1]
    seen = 1.25 * abs(apart - apart.mean(1, keepdims=True)).mean((1, 2)) / (SCRAMBLES - 1) ** 0.5
    return relative(root(seen**2 + (UNRESOLVED * plain) ** 2) * (law.spread() > 0), law.scale())


def estimate_errors(
    problem: Problem, grid: TimeGrid, starts: Array, law: QuantileFunction, sample: Sample, seen: SavedPath
) -> tuple[dict[str, Array], Callable[[], dict[str, Array]]]:
    xp, scale = namespace(law, seen), law.scale()
    fine, coarse = seen.value[-1]
    rivals = {}

    def against(source: str, other: Array, factor: Array) -> Array:
        is_sound = xp.isfinite(other).all(-1)
        rivals[source] = (xp.where(is_sound[:, None], other, fine), factor)
        return relative(xp.where(is_sound, factor * paired_distance(fine, rivals[source][0]), xp.inf), scale)

    def bias() -> dict[str, Array]:
        return {source: (by[:, None] * shifts(law, fine, other))[:, None] for source, (other, by) in rivals.items()}

    errors = {"sampling": sampling_error(law, sample)}
    # The coarse path's distance equals the bias at order 1, which barriers have, and triples it at order 2.
    errors["time step"] = against("time step", coarse, xp.ones_like(scale)) + _unfollowed(problem, grid, seen)
    if problem.horizon is None:
        early, middle = seen.value[:2, 0]
        fading = xp.minimum(divide(abs(fine - middle).mean(-1), abs(middle - early).mean(-1), 1.0), SLOWEST_FADING)
        extrapolated = against("horizon cut", middle, fading / (1 - fading))
        errors["horizon cut"] = xp.maximum(extrapolated, _unsettled(problem, seen, scale))
    errors["rare events"] = relative(_unsampled(problem, starts, seen, sample.count), scale)
    may_hide = _may_hide_outcomes(problem, seen, sample.count)
    errors["unseen outcomes"] = xp.where((law.spread() == 0) & may_hide, 1.0, 0.0)
    return errors, bias


def shifts(law: QuantileFunction, first: Array, second: Array) -> Array:
    """How far each cell moves from one sample to the other, averaged over enough draws to mean something."""
    xp, levels = namespace(law, first), graded_levels(_BIAS_CELLS)
    moves = equal_atoms(xp.sort(second, axis=-1) - xp.sort(first, axis=-1))
    totals = moves.integral(law.for_each_law(levels), xp.zeros(law.batch_shape))
    cell = xp.clip(xp.searchsorted(levels, law.edges[:, :-1] + law.mass / 2) - 1, 0, _BIAS_CELLS - 1)
    return xp.take_along_axis(xp.diff(totals) / np.diff(levels), cell, -1)


def _unfollowed(problem: Problem, grid: TimeGrid, seen: SavedPath) -> Array:
    """1 where nearly all paths cross in their first steps. Fine and coarse then agree, and miss the way there."""
    if not (problem.barriers and (problem.tracks or problem.reward.follows_path)):
        return 0.0
    return 1.0 * (((seen.elapsed > 0) & (seen.elapsed < grid.elapsed(2))).mean(-1) > 0.9)


def _unsettled(problem: Problem, seen: SavedPath, scale: Array) -> Array:
    """A floor on the cut's error, for returns that are quiet now but may change later."""
    xp, weight = namespace(seen), seen.weight.mean(-1)
    floor = relative(seen.stake.mean(-1), scale)
    if not problem.has_constant_discount:
        floor = xp.maximum(floor, weight / 10)
    return xp.where(weight >= 0.9999, xp.inf, floor)


def _unsampled(problem: Problem, starts: Array, seen: SavedPath, paths: int) -> Array:
    """The mean effect of the endings and jumps that are so rare that these paths may have missed them."""
    xp = namespace(seen)
    effect = xp.zeros(len(starts))
    for which, (excess, prize) in enumerate(zip(seen.excess, seen.prize, strict=True)):
        # Half the Gaussian exponent, for fatter tails and for visits at earlier times.
        far = 0 if problem.jumps else divide(excess.mean(-1) ** 2, 4 * excess.var(-1), xp.inf)
        chance = xp.minimum(xp.exp(-far), 1 / paths) * (seen.absorber != which).all(-1)
        effect += chance * prize.mean(-1) * problem.is_random
    if problem.jumps:
        elapsed = seen.elapsed.mean(-1)
        chances, changes = map(xp.asarray, _jumps_at_the_start(problem, starts, elapsed))
        effect += (chances * changes * xp.exp(-paths * chances / 3)).sum(-1)
    return effect


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def _jumps_at_the_start(problem: Problem, start: Array, elapsed: Array) -> tuple[Array, Array]:
    """For each kind of jump, how many a path has while it matters, and roughly what one changes."""
    point = problem.confined(problem.point(problem.t0, start))
    life = 1 / jnp.maximum(problem.rate(point), 1 / jnp.maximum(elapsed, 1e-30))

    def worth(x: Array, words: Array) -> Array:
        stepper = Stepper(problem, events_of(problem), Origin(0, x, {}, tuple(words), 0.5, (0.5, 0.5), 0.5, 0.5, None))
        state = stepper.resolved(stepper.started())
        on_dates = sum(dated.reward.draw(state.point(problem), words, 0) for dated in problem.dated)
        return state.accrued + state.is_going * (life * state.reward + on_dates) + terminal_payment(problem, state)

    def changes(words: Array) -> Array:
        outcomes = [jump.outcome(point, words, ~words) for jump in problem.jumps]
        return jnp.array([paid + worth(point.x + size, words) - worth(point.x, words) for size, paid in outcomes])

    return life * problem.jump_rates(point), jnp.nan_to_num(abs(jax.vmap(changes)(numbered_words(16)))).mean(0)


def _may_hide_outcomes(problem: Problem, seen: SavedPath, paths: int) -> Array:
    """Whether equal returns from all paths could be due to a rare event that none of them met."""
    xp = namespace(seen)
    paying = [problem.reward, *(payment.draw for payment in problem.payments)]
    hidden = bool(problem.reflectors) or any(rate.is_piecewise and rate.follows_path for rate in paying)
    hidden |= any(jump.rate.follows_path or jump.reward.draw.is_piecewise for jump in problem.jumps)
    for ending in range(-1 if problem.horizon is not None else 0, len(problem.absorbers)):
        hidden = hidden | (seen.absorber != ending).all(-1)
    paths_differ = (xp.ptp(seen.position, axis=-1) > 0) | (xp.ptp(seen.elapsed, axis=-1) > 0)
    random_rewards = [*problem.payments, *(part for jump in problem.jumps for part in (jump.size, jump.reward))]
    has_discrete_draw = any(payment.is_random and payment.draw.may_jump for payment in random_rewards)
    has_discrete_draw |= any(getattr(prior, "is_discrete", False) for prior in problem.priors.values())
    return (hidden & paths_differ) | has_discrete_draw | (problem.is_random and paths < 16)
