"""The error of outcomes that ordinary paths were too few to meet, and that are not in the law.

`steering/` looks for such outcomes. Those that matter go into the law, and the rest come here.
"""

import jax
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob.accuracy.solution import ErrorSource, Shifts, Solution
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.state import ALIVE
from sdeprob.solvers.monte_carlo.saved import SavedPath

RARE_EVENTS = ErrorSource("rare events", "paths")

_FEW_PATHS = 16  # with fewer, even a common outcome may be missed
_LARGEST_EFFECT = 1e30  # an infinite effect is capped at this, so that shifts stay finite


def with_missed_tails(
    solution: Solution, missed: Float[Array, "start 2"], source: ErrorSource = RARE_EVENTS
) -> Solution:
    """Returns the solution with the error of lacking so much of the mean in its lower and its upper tail."""
    law = jax.lax.stop_gradient(solution.law) if is_traced(solution.law) else solution.law
    error = relative(missed.sum(-1), law.scale())

    def shifts() -> Shifts:
        return solution.shifts() | {source: _outer_cell_shifts(law, missed)}

    return solution._replace(errors=solution.errors | {source: error}, bias=shifts)


def _outer_cell_shifts(law: QuantileFunction, missed: Float[Array, "start 2"]) -> Float[Array, "start 2 cell"]:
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
