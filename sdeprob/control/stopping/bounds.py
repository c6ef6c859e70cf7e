"""An upper bound on the value of any rule, by duality (Rogers, 2002; Haugh and Kogan, 2004).

No rule beats the mean of each path's best stop, in hindsight, once any martingale is subtracted. Here the martingale's
increment on each date is the rule's own value less its mean from one date before, which nested paths give without bias.

Leg `k` of a path is the stretch of time that ends on date `k`. One more leg runs from the last date to the end.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import OnProgress
from sdeprob.control.stopping.problem import SolvedRule, StoppingProblem
from sdeprob.pde.starts import place
from sdeprob.simulation.engine import Simulation
from sdeprob.solvers.monte_carlo.restarts import arrivals

_NESTED_LEGS = 2**22  # the legs of nested paths that are simulated over all dates, at an effort of 1
_OUTER_PATHS = (96, 512)  # the least and the greatest number of paths that the bound averages, at an effort of 1
_INNER_PATHS = (128, 1024)  # the least and the greatest number of nested paths from each state
_MOST_LAST_LEG = 64  # the last leg counts as at most this many times as long as all the others together

# Each leg has a stream of noise of its own. These are the first, beyond those that the regression uses.
_INNER_STREAMS = 2**21
_OUTER_STREAMS = 2**22


class DualBound(NamedTuple):
    """An upper bound on the best value from `x0`.

    Attributes:
        value: The bound.
        bar: Three of its standard errors.
        gap: How far it is above the rule's own value on the same paths, which is far less noisy than either. It is
            `None` for a rule that also stops between the dates at which those paths are seen.
    """

    value: float
    bar: float
    gap: float | None


def best_reward(
    stopping: StoppingProblem, t: float, is_due: np.ndarray, states: Float[np.ndarray, "state d"]
) -> Float[np.ndarray, " state"]:
    """Returns, for each state, the most that any right pays at time `t` among those that `is_due` marks."""
    return np.where(is_due, stopping.rewards(t, states), -np.inf).max(1)


def reward_and_value(
    stopping: StoppingProblem, solved: SolvedRule, date: int, states: Float[np.ndarray, "state d"]
) -> tuple[Float[np.ndarray, " state"], Float[np.ndarray, " state"]]:
    """Returns, for each state on a date, the most that stopping pays, and the rule's estimate of the value."""
    reward = best_reward(stopping, solved.times[date], solved.is_due[date], states)
    return reward, np.maximum(reward, solved.continuation(date, states))


def advance(
    leg: Simulation, states: Float[np.ndarray, "state d"], rng: np.random.Generator
) -> tuple[Float[np.ndarray, "state d"], Float[np.ndarray, " state"]]:
    """Returns where one path from each state is after a leg, and its discount over the leg, or 0 if it has ended."""
    order = rng.permutation(len(states))  # without this, a path would take related Sobol points on every leg
    arrived = arrivals(leg, states[order], 1)
    restored = np.argsort(order)
    return np.asarray(arrived.flat)[restored, 0], np.asarray(arrived.weight)[restored, 0]


def mean_value_ahead(
    stopping: StoppingProblem,
    solved: SolvedRule,
    date: int,
    states: Float[np.ndarray, "state d"],
    paths: int,
    steps: int,
    stream: int,
) -> Float[np.ndarray, " state"]:
    """Returns, for each state at the start of leg `date`, the mean of what the leg pays plus the value at its end.

    Both are discounted to the leg's start. The mean is over so many nested `paths`, with `steps` on an average leg.
    """
    if date == len(solved.times):
        return _mean_of_last_leg(stopping, solved, states, paths, steps, stream)
    start = np.r_[stopping.task.problem.t0, solved.times][date]
    arrived = arrivals(stopping.leg(start, solved.times[date], steps, stream), states, paths)
    ends = np.asarray(arrived.flat)
    _, values = reward_and_value(stopping, solved, date, ends.reshape(-1, ends.shape[-1]))
    # The axes are [state, path]. A path that has ended has the weight 0, and its value may not be finite.
    values = np.where(arrived.weight > 0, values.reshape(arrived.paid.shape), 0)
    return np.asarray(arrived.paid + arrived.weight * values).mean(1)


def _mean_of_last_leg(
    stopping: StoppingProblem,
    solved: SolvedRule,
    states: Float[np.ndarray, "state d"],
    paths: int,
    steps: int,
    stream: int,
) -> Float[np.ndarray, " state"]:
    """Returns, for each state on the last date, the mean of all that is paid afterwards.

    No right is left to use on this leg, so its mean needs no fitted value. With no dates, the leg starts at `t0`.
    """
    start = np.r_[stopping.task.problem.t0, solved.times][-1]
    length = stopping.timeline.times[-1] - start
    # The last date may be the horizon itself. The leg then has no length, but a terminal reward is still paid in it.
    if not length and stopping.task.problem.terminal is None:
        return np.zeros(len(states))
    # This leg may be far longer than the others, so it gets steps in proportion to its length.
    # `elapsed / len(solved.times)` is the mean length of the other legs, for which `steps` is meant. The floor
    # on `elapsed` bounds the cost where all the dates are early, and `1e-300` avoids 0 / 0 where no time passes.
    elapsed = max(start - stopping.timeline.times[0], length / _MOST_LAST_LEG, 1e-300)
    steps *= max(round(length / elapsed * len(solved.times)), 1)
    return np.asarray(arrivals(stopping.leg(start, None, steps, stream), states, paths).paid).mean(1)


def upper_bound(
    stopping: StoppingProblem, solved: SolvedRule, steps: int, effort: float, report: OnProgress
) -> DualBound:
    """Returns the dual bound on the best value. `steps` is for the whole span.

    The bound is `E max over k of (Z[k] - M[k])`, where `Z[k]` is the return from stopping on date `k`, and `M` is the
    martingale. On date `k`, let `g[k]` be the reward, `V[k]` the rule's estimate of the value and `D[k]` the discount
    since `t0`. Let `A[k]` be `mean_value_ahead` for leg `k`. With `H` for `hedged`, the loop computes

        Z[k] - M[k] = H[k] + D[k] (g[k] - V[k]),
        H[k + 1] = H[k] + D[k] (A[k + 1] - V[k]),    from H[0] = A[0].

    What an outer path is paid on the way is in both `Z` and `M`, so it cancels and is never read. Any `V` gives a valid
    bound, and a better one gives a tighter bound.

    The choice at `t0` needs no hindsight, so the maximum leaves it out, and the mean is compared with stopping at once.
    A rule from regression considers a right to stop at any time only on its dates. What that loses is added to the
    mean, so that the bound is for rules that stop between them too.

    The rule's own value is the mean of `Z - M` on the date on which it stops (Andersen and Broadie, 2004).
    """
    problem = stopping.task.problem
    date_count = len(solved.times)
    # The key is inverted, since the regression has already seeded a generator with the key itself.
    rng = np.random.default_rng(~stopping.task.key)
    # With no randomness all paths are equal, and two outer ones are the fewest that have a standard error.
    outer, inner = _path_counts(date_count, effort) if problem.is_random else (2, 1)
    times = np.r_[problem.t0, solved.times]
    # Steps come in pairs. Every leg takes the number that a leg of mean length would get as its share of `steps`.
    pairs_per_leg = steps / 2 * (times[-1] - times[0]) / max(date_count, 1) / stopping.span
    leg_steps = 2 * max(math.ceil(pairs_per_leg), 1)
    # This is true only for a rule from a grid that may stop at any time, between `solved.times` too.
    is_watched = any(solved.rule.is_watched)

    states = np.tile(problem.point(problem.t0, stopping.task.starts[0]).flat, (outer, 1))
    discount = np.ones(outer)
    # At `t0` only a right to stop at any time can be used, and not by a path that an `Absorb` ends there.
    has_ended = place(problem, np.asarray(stopping.task.starts), times[:1]).ending[0] >= 0
    at_once = best_reward(stopping, times[0], stopping.is_anytime & ~has_ended, states[:1])[0]
    stops_at_once = False
    # This is each path's running maximum of `Z - M`. Until the first date, the value at `t0` stands for the reward.
    best = np.full(outer, solved.grid_value()[0] if is_watched and solved.grid_value else -np.inf)
    earned = np.full(outer, np.nan)  # its `Z - M` on the date on which the rule stops
    # For each path, this is the return so far plus the discounted value on the next date, less the martingale then.
    hedged = mean_value_ahead(stopping, solved, 0, states, inner, leg_steps, _INNER_STREAMS)
    for date in range(date_count):
        leg = stopping.leg(times[date], times[date + 1], leg_steps, _OUTER_STREAMS + date)
        states, leg_discount = advance(leg, states, rng)
        discount = discount * leg_discount
        # A path that has ended may have values that are not finite, so it is masked, and its `hedged` stays as it is.
        is_alive = discount > 0
        reward = best_reward(stopping, solved.times[date], solved.is_due[date], states)
        continuation = solved.continuation(date, states)
        value = np.maximum(reward, continuation)
        if solved.times[date] == times[0]:
            stops_at_once = at_once > continuation[0]
        elif is_watched:
            # Between the dates, a right to stop at any time pays no more than the value, which then stands for it.
            best = np.maximum(best, hedged)
        else:
            best = np.maximum(best, hedged + discount * np.where(is_alive, reward - value, 0))
            earned = np.where(np.isnan(earned) & is_alive & (reward > continuation), hedged, earned)
        ahead = mean_value_ahead(stopping, solved, date + 1, states, inner, leg_steps, _INNER_STREAMS + date + 1)
        hedged = hedged + discount * np.where(is_alive, ahead - value, 0)
        report(1 / date_count)
    best = np.maximum(best, hedged)  # a path may also never stop
    earned = np.where(np.isnan(earned), hedged, earned)

    going_on = float(best.mean()) + solved.loss_from_dates
    bar = float(3 * best.std(ddof=1) / math.sqrt(outer))
    bound = max(going_on, float(at_once))
    gap = None if is_watched else bound - float(at_once if stops_at_once else earned.mean())
    # If stopping at once is best, the noise matters only as far as it could change that.
    return DualBound(bound, max(going_on + bar - bound, 0), gap)


def _path_counts(date_count: int, effort: float) -> tuple[int, int]:
    """Returns the number of outer paths, and of nested paths from each, which is a power of two for Sobol points.

    Their product with the number of legs aims at `effort * _NESTED_LEGS`. Noise from the nested paths biases the bound
    upwards, since a maximum is taken over it, whereas the outer paths only set its standard error. So `effort`
    multiplies each by its square root.
    """
    nested_paths = _NESTED_LEGS / (date_count + 1)
    usual_inner = 2 * _INNER_PATHS[0]
    outer = np.clip(nested_paths / usual_inner, *_OUTER_PATHS)
    inner = np.clip(nested_paths / outer, *_INNER_PATHS)
    # A standard error needs two paths.
    factor = math.sqrt(effort)
    return max(round(factor * outer), 2), 2 ** max(round(math.log2(factor * inner)), 0)
