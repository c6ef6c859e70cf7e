"""The effect of outcomes that are too rare for the paths of a run to have met."""

from typing import NamedTuple

import numpy as np

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.tails import SampleSummary
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.costs import chunk_size
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.stress import MOST_STRESSED, draw_stress
from sdeprob.solvers.monte_carlo.saved import SavedPath

_SEEN = 4  # paths that must have met an outcome, for the sampling error to show it


class Stressed(NamedTuple):
    """The returns of stressed paths, with axes `[start, path]`."""

    fine: Array
    coarse: Array
    weights: Array

    @classmethod
    def of(cls, saved: SavedPath, weights: np.ndarray) -> "Stressed":
        return cls(saved.value[-1, 0], saved.value[-1, 1], weights[: saved.value.shape[-1]])


def with_stress(simulation: Simulation) -> tuple[Simulation, np.ndarray]:
    """And the weights of its stressed paths."""
    problem = simulation.problem
    noise = simulation.noise
    assert noise.bridge is not None
    stress, weights = draw_stress(noise.bridge, problem.motions, len(problem.jumps))
    return simulation._replace(noise=noise._replace(stress=stress)), weights


def stressed_count(simulation: Simulation, starts: int, paths: int) -> int:
    if simulation.noise.stress is None:
        return 0
    fewest = MOST_STRESSED if simulation.problem.dimension <= 2 else chunk_size(simulation.problem)
    return min(max(fewest // starts, paths // 8, 16), MOST_STRESSED, 8 * paths)


def missed_tails(law: QuantileFunction, outline: SampleSummary, paths: int, stressed: Stressed | None) -> Array:
    """`[start, side]`: how much more of the mean stressed paths find far out in each tail than the law has there."""
    xp = namespace(law, stressed)
    if stressed is None:
        return xp.zeros((*law.batch_shape, 2))
    share = min(_SEEN / paths, 0.5)
    outward = np.array([[-1.0], [1.0]])
    # The lower edge is read just above its level, so that an atom which ends there is treated as at the upper edge.
    edges = outward * law.quantile(law.for_each_law([share + 1e-12, 1 - share]))[..., None]
    edges += (outline.spread + 1e-3 * outline.scale)[:, None, None]
    fine = stressed.fine - outline.median[:, None]
    coarse = (stressed.coarse - outline.median[:, None]) * xp.sign(fine)
    # Stress can make a step unstable, and the fine and the coarse path then part.
    is_sound = xp.isfinite(fine + coarse) & (coarse < 4 * abs(fine)) & (abs(fine) < 4 * coarse)
    sound = xp.where(is_sound, stressed.fine, outline.median[:, None])
    found = (stressed.weights * xp.maximum(outward * sound[:, None] - edges, 0)).mean(-1)
    held = (law.mass[:, None] * xp.maximum(outward * law.middle[:, None] - edges, 0)).sum(-1)
    return xp.maximum(found - held - outline.tails.excess, 0)


def missed_endings(problem: FullProblem, saved: SavedPath, paths: int) -> Array:
    """A bound on the mean effect of the absorbers that no path reached, which stress may not reach either."""
    xp = namespace(saved)
    effect = np.zeros(len(saved.elapsed))
    for which, (excess, payoff) in enumerate(zip(saved.excess, saved.payoff, strict=True)):
        # Half the Gaussian exponent, for fatter tails and for visits at earlier times.
        far = 0 if problem.jumps else divide(excess.mean(-1) ** 2, 4 * excess.var(-1), xp.inf)
        chance = xp.minimum(xp.exp(-far), 1 / paths) * (saved.absorber != which).all(-1)
        effect = effect + chance * payoff.mean(-1) * problem.is_random
    return effect


def as_shifts(law: QuantileFunction, missed: Array) -> Array:
    """`[start, side, cell]`: the outermost cells move by what it takes to change the mean by so much."""
    xp = namespace(law, missed)
    is_outer = xp.stack([law.edges[:, :-1] <= 0, law.edges[:, 1:] >= 1], 1)
    outward = np.array([-1, 1]) * xp.minimum(missed, 1e30) / (is_outer * law.mass[:, None]).sum(-1)
    return is_outer * outward[..., None]


def may_hide_outcomes(problem: FullProblem, saved: SavedPath, paths: int) -> Array:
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
