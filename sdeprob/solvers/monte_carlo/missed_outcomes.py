"""The effect of outcomes that are too rare for the paths of a run to have met.

Stressed paths (see `simulation/stress.py`) reach far into the tails by importance sampling. What they find beyond the
ordinary paths counts as error, and does not change the law. An absorber that no path reached gets a bound of its own.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import chunk_size
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.runs import simulate_all
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import ALIVE
from sdeprob.simulation.stress import FIRST_STRESSED, MOST_STRESSED, draw_stress
from sdeprob.solvers.monte_carlo.saved import SavedPath, observe

_SEEN_PATHS = 4  # that must have met an outcome, for the sampling error to show it
_TAIL_SHARE = 0.02  # of the law on each side, well beyond which stressed paths begin to count
_MOST_DISAGREEMENT = 4  # the ratio of a fine and a coarse return, from the median, at which a path counts as unstable
_FEW_PATHS = 16  # with fewer, even a common outcome may be missed
_LARGEST_EFFECT = 1e30  # an infinite effect is capped at this, so that shifts stay finite


class StressedReturns(NamedTuple):
    """The returns of the stressed paths and of their coarse paths, and the likelihood ratio of each."""

    fine: Float[Array, "start path"]
    coarse: Float[Array, "start path"]
    weights: Float[Array, " path"]


def with_stress(simulation: Simulation) -> tuple[Simulation, Float[np.ndarray, " path"]]:
    """Returns the simulation with the draws of its stressed paths filled in, and the weights of those paths."""
    problem = simulation.problem
    noise = simulation.noise
    assert noise.bridge is not None
    stress, weights = draw_stress(noise.bridge, problem.motions, len(problem.jumps))
    return simulation._replace(noise=noise._replace(stress=stress)), weights


def stressed_count(simulation: Simulation, starts: int, paths: int) -> int:
    """Returns how many stressed paths go with so many ordinary ones from each of so many starts.

    That is an eighth as many, or more if they are cheap, up to eight times as many and to `MOST_STRESSED`, for which
    draws are made. It is 0 if the model needs none.
    """
    if simulation.noise.stress is None:
        return 0
    # In one or two dimensions all the stressed paths are cheap, and in more, one chunk of them is.
    cheap_in_all = MOST_STRESSED if simulation.problem.dimension <= 2 else chunk_size(simulation.problem)
    wanted = max(cheap_in_all // starts, paths // 8, _FEW_PATHS)
    return min(wanted, MOST_STRESSED, 8 * paths)


def simulate_stressed(
    simulation: Simulation, starts: Float[Array, "start d"], count: int, scheme: Scheme, law: QuantileFunction
) -> StressedReturns:
    """Returns so many stressed paths from each start.

    Only those that end in a tail of the ordinary paths' `law` can count, so the others get no coarse path.
    """
    simulation, weights = with_stress(simulation)

    def returns(level: int, numbers: range | np.ndarray) -> np.ndarray:
        at_level = simulation.at_level(level)
        return simulate_all(at_level, starts, numbers, scheme, observe, lambda saved: saved.last.value)

    fine = returns(0, range(FIRST_STRESSED, FIRST_STRESSED + count))
    # A path that gets no coarse path stands for its own, and so passes the test of stability in `missed_tails`.
    coarse = fine.copy()
    # Each has the axes `(start, 1)`. All starts run the same numbered paths, so one in a tail from any start is taken.
    low, high = law.quantile(law.for_each_law([_TAIL_SHARE, 1 - _TAIL_SHARE])).T[..., None]
    in_a_tail = np.flatnonzero(((fine < low) | (fine > high)).any(0))
    if len(in_a_tail) and not has_exact_steps(simulation.problem):
        coarse[:, in_a_tail] = returns(1, FIRST_STRESSED + in_a_tail)
    return StressedReturns(fine, coarse, weights[:count])


def missed_tails(
    law: QuantileFunction, summary: SampleSummary, paths: int, stressed: StressedReturns | None
) -> Float[Array, "start 2"]:
    """Returns how much more of the mean the stressed paths find in the lower and the upper tail than the law has there.

    Both give the expected excess `E[(±G - c)⁺]` over a threshold `c`, which lies one spread beyond the return that
    `_SEEN_PATHS` of the ordinary paths pass. The extrapolated tails are taken off, as the sampling error has them.
    The result is in the return's units. It is never negative, since stressed paths that find less show no error.
    """
    xp = namespace(law, stressed)
    if stressed is None:
        return xp.zeros((*law.batch_shape, 2))
    share = min(_SEEN_PATHS / paths, 0.5)
    # The lower tail is negated, so that both are upper tails. Arrays below have the axes `(start, tail, path or cell)`.
    outward = np.array([[-1.0], [1.0]])
    # The lower tail is read just above its level, so that an atom which ends there is treated as in the upper tail.
    thresholds = outward * law.quantile(law.for_each_law([share + 1e-12, 1 - share]))[..., None]
    # The share of the scale keeps the threshold clear of a law that has no spread.
    thresholds += (summary.spread + 1e-3 * summary.scale)[:, None, None]

    # Stress can make a step unstable, and the fine and the coarse path then part. Such a path is put at the median,
    # which is short of both thresholds, so that it adds no excess.
    median = summary.median[:, None]
    deviation = stressed.fine - median
    distance = xp.abs(deviation)
    coarse_distance = (stressed.coarse - median) * xp.sign(deviation)  # negative if it is on the other side
    agree = (coarse_distance < _MOST_DISAGREEMENT * distance) & (distance < _MOST_DISAGREEMENT * coarse_distance)
    returns = xp.where(xp.isfinite(deviation + coarse_distance) & agree, stressed.fine, median)

    stressed_excess = (stressed.weights * xp.maximum(outward * returns[:, None] - thresholds, 0)).mean(-1)
    ordinary_excess = (law.mass[:, None] * xp.maximum(outward * law.middle[:, None] - thresholds, 0)).sum(-1)
    return xp.maximum(stressed_excess - ordinary_excess - summary.tails.excess, 0)


def missed_endings(problem: FullProblem, saved: SavedPath, paths: int) -> Float[Array, " start"]:
    """Returns a bound on the mean effect of the absorbers that no path reached, which stress may not reach either.

    Each has a chance of at most `1 / paths`. With no jumps it is also at most `exp(-m² / 4v)`, for the mean `m` and the
    variance `v` of the paths' distance from it. That is half the Gaussian exponent, which allows for fatter tails and
    for visits at earlier times.
    """
    xp = namespace(saved)
    total = np.zeros(len(saved.elapsed))
    for index, (excess, effect) in enumerate(zip(saved.excess, saved.ending_effect, strict=True)):
        exponent = 0 if problem.jumps else divide(excess.mean(-1) ** 2, 4 * excess.var(-1), xp.inf)
        is_unreached = (saved.absorber != index).all(-1)
        chance = xp.minimum(xp.exp(-exponent), 1 / paths) * is_unreached
        total = total + chance * effect.mean(-1) * problem.is_random
    return total


def outer_cell_shifts(law: QuantileFunction, missed: Float[Array, "start 2"]) -> Float[Array, "start 2 cell"]:
    """Returns shifts that move the lowest and the highest cell outwards, by enough to change the mean by `missed`.

    `missed` has the lower tail and then the upper one, and each becomes one form of the error, as `Shifts` has them.
    The missed outcomes lie beyond all the draws, so they move the mean and a CVaR, and no central quantile.
    """
    xp = namespace(law, missed)
    is_outer = xp.stack([law.edges[:, :-1] <= 0, law.edges[:, 1:] >= 1], 1)
    outer_mass = (is_outer * law.mass[:, None]).sum(-1)
    shifts = np.array([-1, 1]) * xp.minimum(missed, _LARGEST_EFFECT) / outer_mass
    return is_outer * shifts[..., None]


def may_hide_outcomes(problem: FullProblem, saved: SavedPath, paths: int) -> Bool[Array, " start"]:
    """Returns whether equal returns from all the paths could be due to a rare event that none of them met.

    That is so if the paths differ, and a state or an ending that none reached may pay something else. It is also so,
    whatever the paths did, if some draw is discrete, or if a random model has very few paths or custom events, whose
    payments cannot be inspected.
    """
    xp = namespace(saved)
    may_pay_elsewhere: Array | bool = _has_local_payments(problem)
    # Reaching the horizon is an ending too. Such a path has the index `ALIVE`, which is -1, just before the absorbers'.
    first_ending = 0 if problem.horizon is None else ALIVE
    for ending in range(first_ending, len(problem.absorbers)):
        is_unreached = (saved.absorber != ending).all(-1)
        may_pay_elsewhere = may_pay_elsewhere | is_unreached
    # Paths that all end in one state at one time are taken to be certain, so that no other outcome is within reach.
    paths_differ = (xp.ptp(saved.state_norm, axis=-1) > 0) | (xp.ptp(saved.elapsed, axis=-1) > 0)
    is_hard_to_judge = problem.is_random and (paths < _FEW_PATHS or bool(problem.custom_events))
    return (may_pay_elsewhere & paths_differ) | (_has_discrete_draw(problem) or is_hard_to_judge)


def _has_local_payments(problem: FullProblem) -> bool:
    """Returns whether a payment may be constant wherever the paths went, and yet differ in some other state."""
    amounts = [problem.reward, *(payment.draw for payment in problem.payments)]
    has_piecewise_amount = any(amount.is_piecewise and amount.follows_path for amount in amounts)
    has_varying_jump = any(jump.rate.follows_path or jump.reward.draw.is_piecewise for jump in problem.jumps)
    # An example of a piecewise amount is `jnp.maximum(x - 10, 0)`, which is 0 on every path that stays below 10.
    return bool(problem.reflectors) or has_piecewise_amount or has_varying_jump


def _has_discrete_draw(problem: FullProblem) -> bool:
    """Returns whether a payment, a jump or a parameter may have a discrete law, some of whose values may be rare."""
    parts = [*problem.payments, *(part for jump in problem.jumps for part in (jump.size, jump.reward))]
    return problem.has_discrete_prior or any(part.is_random and part.draw.may_jump for part in parts)
