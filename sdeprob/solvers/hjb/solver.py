"""`HJB`: its arguments, and the choice among its estimators."""

import dataclasses

from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import size
from sdeprob.accuracy.solution import Task
from sdeprob.laws.statistics import Mean
from sdeprob.solvers.hjb.mean import MeanEstimator
from sdeprob.solvers.hjb.method import cdf_estimator
from sdeprob.solvers.hjb.passage import PassageEstimator


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HJB(BuiltIn):
    """Solves the distributional HJB equation for the CDF: `∂F/∂t + L F - (r - βz) ∂F/∂z = 0` (Wiltzer, 2021).

    Here `F(t, x, z)` is the chance that the return from `x` is at most `z`, `L` is the state's generator, `r` is the
    reward rate and `β` is the discount rate.

    Choose it in one or two state dimensions, for many starts or more than two digits. It has no sampling noise, and
    each further digit costs about tenfold in one dimension. Where the return depends only on when and through which of
    two barriers a path leaves, it marches the forward equation, and needs no `cells`. With `target=sp.Mean()`, `nodes`
    and `steps` serve the mean's own equation, and the law stays coarse.

    The forward equation needs all of these, and serves no field:

    - One dimension with noise, and on each side an `Absorb` at a level that does not jump in time.
    - A drift, a diffusion and any `terminal_reward` that are polynomials in the state, and a reward and a discount that
      do not read it.
    - No jumps, dates or random payments, at most 64 starts, and at most 64 switches or turns in time.

    With `Jumps`, the state must have one dimension.

    Args:
        nodes: The number of nodes along each axis of the state.
        cells: The number of cells along the return's axis, each with a quadratic of its own.
        steps: The number of time steps, where the law depends on time. Dates and switches add more.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.HJB()).mean():.1f}")
        0.5
    """

    # These first values are the usual ones in one dimension. Each estimator replaces them by values that suit its task,
    # as `_CdfMethod.sizes` in `method.py` does. The orders are empirical, and only decide how much a size grows. They
    # do not change the estimate of error, whose factor is 0.5 for any order of 2 or more.
    nodes: int | None = size(48, order=2.2, least=8)
    cells: int | None = size(24, order=2.5, least=4)
    steps: int | None = size(22, order=2)

    takes = (*MARKOV, "dates", "track")

    def estimator(self, task: Task) -> Estimator | None:
        """Returns the estimator of the cheapest equation that answers the task, or `None` for a Markov chain."""
        if task.is_chain:
            return None
        # Under `jit`, `vmap` or `grad`, the mean is read from the whole law.
        if task.target == Mean() and not task.is_traced:
            return MeanEstimator(self, task)
        # The forward equation has no cells, so a user who gives `cells` has asked for the CDF's equation.
        if not self.cells and (passage := PassageEstimator.if_suitable(self, task)):
            return passage
        return cdf_estimator(self, task)
