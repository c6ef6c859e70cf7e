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
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.sizes import numbered_words
from sdeprob.solvers.monte_carlo.planning import SCRAMBLES
from sdeprob.solvers.solution import UNSEEN, Errors, ErrorSource, Shifts

SAMPLING, RARE_EVENTS = ErrorSource("sampling", "paths", is_sampling=True), ErrorSource("rare events", "paths")
TIME_STEP, HORIZON_CUT = ErrorSource("time step", "steps"), ErrorSource("horizon cut", "until")
SLOWEST_FADING = 0.98
_REPLICATE_CELLS, _BIAS_CELLS = 512, 48


class SavedPath(NamedTuple):
    """What is kept of a path at one time."""

    value: Array  # the return, with the part still to come extrapolated
    absorber: Array
    elapsed: Array
    weight: Array  # the discount, or 0 once the path has ended
    pending: Array  # what a later ending could change
    position: Array  # any summary of the state, to tell whether paths differ at all
    excess: Array  # for each absorber
    payoff: Array  # for each absorber: what ending there would change

    def essentials(self) -> "SavedPath":
        """All of the returns, and the rest for the fine path at the last save time."""
        return SavedPath(self.value, *(array[-1, 0] for array in self[1:]))


def observe(problem: FullProblem, state: PathState) -> SavedPath:
    point, words = state.point(problem), jnp.stack(state.origin.words)
    weight = jnp.where(state.is_alive, point.discount, 0)
    pending = rest = jnp.zeros(())
    if problem.horizon is not None:
        value = point.accrued + terminal_payment(problem, state)
    else:
        if problem.has_constant_discount:
            rest = divide(state.reward, problem.rate(point))
        value = point.accrued + jnp.where(state.is_alive, weight * rest, 0)
    excess = jnp.array([absorber.excess(point) for absorber in problem.absorbers])
    payoff = jnp.array([one.payment.draw(problem.floored(point), words) for one in problem.absorbers])
    payoff = jnp.where(jnp.isfinite(payoff - rest), abs(payoff - rest), 0)
    if problem.absorbers and problem.horizon is None:
        # With no discount, a path that has moved away from a boundary may never come back.
        matters = is_still_watched(problem, state) & (is_nearer(problem, state) | (problem.discount_rate is not None))
        # XLA hands an array's own max to a library that is slow on so short an axis.
        pending = weight * reduce(jnp.maximum, payoff * matters)
    value = jnp.where(jnp.isfinite(point.flat).all(), value, jnp.nan)
    return SavedPath(value, state.ending, state.elapsed, weight, pending, abs(point.x).sum(), excess, payoff)


def is_nearer(problem: FullProblem, state: PathState) -> Array:
    """For each absorber: whether the path is nearer to it than at its start."""
    now, first = state.point(problem), problem.point(problem.t0, state.origin.start)
    return jnp.array([one.excess(now) > one.excess(first) for one in problem.absorbers], bool)


def is_still_watched(problem: FullProblem, state: PathState) -> Array:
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
    scatter = 1.25 * abs(apart - apart.mean(1, keepdims=True)).mean((1, 2)) / (SCRAMBLES - 1) ** 0.5
    return relative(root(scatter**2 + (UNRESOLVED * plain) ** 2) * (law.spread() > 0), law.scale())


def estimate_errors(
    problem: FullProblem, grid: TimeGrid, starts: Array, law: QuantileFunction, sample: Sample, saved: SavedPath
) -> tuple[Errors, Callable[[], Shifts]]:
    xp, scale = namespace(law, saved), law.scale()
    fine, coarse = saved.value[-1]
    others = {}

    def against(source: ErrorSource, other: Array, factor: Array) -> Array:
        is_sound = xp.isfinite(other).all(-1)
        others[source] = (xp.where(is_sound[:, None], other, fine), factor)
        return relative(xp.where(is_sound, factor * paired_distance(fine, others[source][0]), xp.inf), scale)

    def bias() -> Shifts:
        return {source: (by[:, None] * shifts(law, fine, other))[:, None] for source, (other, by) in others.items()}

    errors = {SAMPLING: sampling_error(law, sample)}
    # The coarse path's distance equals the bias at order 1, which barriers have, and triples it at order 2.
    errors[TIME_STEP] = against(TIME_STEP, coarse, xp.ones_like(scale)) + _unfollowed(problem, grid, saved)
    if problem.horizon is None:
        early, middle = saved.value[:2, 0]
        fading = xp.minimum(divide(abs(fine - middle).mean(-1), abs(middle - early).mean(-1), 1.0), SLOWEST_FADING)
        extrapolated = against(HORIZON_CUT, middle, fading / (1 - fading))
        errors[HORIZON_CUT] = xp.maximum(extrapolated, _unsettled(problem, saved, scale))
    errors[RARE_EVENTS] = relative(_unsampled(problem, starts, saved, sample.count), scale)
    may_hide = _may_hide_outcomes(problem, saved, sample.count)
    errors[UNSEEN] = xp.where((law.spread() == 0) & may_hide, 1.0, 0.0)
    return errors, bias


def shifts(law: QuantileFunction, first: Array, second: Array) -> Array:
    """How far each cell moves from one sample to the other, averaged over enough draws to mean something."""
    xp, levels = namespace(law, first), graded_levels(_BIAS_CELLS)
    moves = equal_atoms(xp.sort(second, axis=-1) - xp.sort(first, axis=-1))
    totals = moves.integral(law.for_each_law(levels), xp.zeros(law.batch_shape))
    cell = xp.clip(xp.searchsorted(levels, law.edges[:, :-1] + law.mass / 2) - 1, 0, _BIAS_CELLS - 1)
    return xp.take_along_axis(xp.diff(totals) / np.diff(levels), cell, -1)


def _unfollowed(problem: FullProblem, grid: TimeGrid, saved: SavedPath) -> Array:
    """1 where nearly all paths cross in their first steps. Fine and coarse then agree, and miss the way there."""
    if not (problem.barriers and (problem.tracks or problem.reward.follows_path)):
        return 0.0
    return 1.0 * (((saved.elapsed > 0) & (saved.elapsed < grid.elapsed(2))).mean(-1) > 0.9)


def _unsettled(problem: FullProblem, saved: SavedPath, scale: Array) -> Array:
    """A floor on the cut's error, for returns that are quiet now but may change later."""
    xp, weight = namespace(saved), saved.weight.mean(-1)
    floor = relative(saved.pending.mean(-1), scale)
    if not problem.has_constant_discount:
        floor = xp.maximum(floor, weight / 10)
    return xp.where(weight >= 0.9999, xp.inf, floor)


def _unsampled(problem: FullProblem, starts: Array, saved: SavedPath, paths: int) -> Array:
    """The mean effect of the endings and jumps that are so rare that these paths may have missed them."""
    xp = namespace(saved)
    effect = xp.zeros(len(starts))
    for which, (excess, payoff) in enumerate(zip(saved.excess, saved.payoff, strict=True)):
        # Half the Gaussian exponent, for fatter tails and for visits at earlier times.
        far = 0 if problem.jumps else divide(excess.mean(-1) ** 2, 4 * excess.var(-1), xp.inf)
        chance = xp.minimum(xp.exp(-far), 1 / paths) * (saved.absorber != which).all(-1)
        effect += chance * payoff.mean(-1) * problem.is_random
    if problem.jumps:
        elapsed = saved.elapsed.mean(-1)
        chances, changes = map(xp.asarray, _jumps_at_the_start(problem, starts, elapsed))
        effect += (chances * changes * xp.exp(-paths * chances / 3)).sum(-1)
    return effect


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def _jumps_at_the_start(problem: FullProblem, start: Array, elapsed: Array) -> tuple[Array, Array]:
    """For each kind of jump, how many a path has while it matters, and roughly what one changes."""
    point = problem.confined(problem.point(problem.t0, start))
    life = 1 / jnp.maximum(problem.rate(point), 1 / jnp.maximum(elapsed, 1e-30))

    def worth(x: Array, words: Array) -> Array:
        stepper = Stepper(problem, events_of(problem), Origin.at(x, words))
        state = stepper.finalised(stepper.started())
        on_dates = sum(dated.reward.draw(state.point(problem), words, 0) for dated in problem.dated)
        return state.accrued + state.is_alive * (life * state.reward + on_dates) + terminal_payment(problem, state)

    def changes(words: Array) -> Array:
        outcomes = [jump.outcome(point, words, ~words) for jump in problem.jumps]
        return jnp.array([paid + worth(point.x + size, words) - worth(point.x, words) for size, paid in outcomes])

    return life * problem.jump_rates(point), jnp.nan_to_num(abs(jax.vmap(changes)(numbered_words(16)))).mean(0)


def _may_hide_outcomes(problem: FullProblem, saved: SavedPath, paths: int) -> Array:
    """Whether equal returns from all paths could be due to a rare event that none of them met."""
    xp = namespace(saved)
    paying = [problem.reward, *(payment.draw for payment in problem.payments)]
    hidden = bool(problem.reflectors) or any(rate.is_piecewise and rate.follows_path for rate in paying)
    hidden |= any(jump.rate.follows_path or jump.reward.draw.is_piecewise for jump in problem.jumps)
    for ending in range(-1 if problem.horizon is not None else 0, len(problem.absorbers)):
        hidden = hidden | (saved.absorber != ending).all(-1)
    paths_differ = (xp.ptp(saved.position, axis=-1) > 0) | (xp.ptp(saved.elapsed, axis=-1) > 0)
    random_rewards = [*problem.payments, *(part for jump in problem.jumps for part in (jump.size, jump.reward))]
    has_discrete_draw = any(payment.is_random and payment.draw.may_jump for payment in random_rewards)
    has_discrete_draw |= any(getattr(prior, "is_discrete", False) for prior in problem.priors.values())
    may_be_rare = has_discrete_draw or (problem.is_random and (paths < 16 or bool(problem.custom_events)))
    return (hidden & paths_differ) | may_be_rare
