"""The solver `HJB`, which solves the distributional HJB equation on a grid.

**Which equation is solved.** `HJB.estimator`, in `solver.py`, picks one of three estimators.

- As a rule it is the backward equation for the return's CDF. `method.py` has its sizes and its cost, and `equation.py`
  solves it, with the cells of `cells.py` and the linear solver of `sweeps.py`. `cdfs.py` makes laws of the result.
- For `target=sp.Mean()` it is the mean's own linear equation, in `mean.py`.
- If the return depends only on when and through which of two barriers a path leaves, it is the forward equation, in
  `passage.py`.

`Model.exit_times` uses a fourth, in `exits.py`.

**How the error of a call is found.** An error is a Wasserstein distance W₁, divided by the law's mean absolute
deviation from its median. For the CDF's equation these are the steps.

1. `accuracy.solving.solve` asks a `GridEstimator` (in `solvers/grid_estimator.py`) for first sizes, such as 48 nodes,
   24 cells and 22 steps, and has it run.
2. The run solves at those sizes, and then with the steps, the cells and the nodes halved, each on top of the last:
   (48, 24, 22), (48, 24, 11), (48, 12, 11) and (24, 12, 11). These are the *levels*, from `Halving.levels`. The user
   gets the law of the first. A stationary problem has no steps, and so one level fewer. With half the nodes the region
   is also a little narrower, since `GridPlan.grid` allows each cut an error in proportion to `1 / nodes²`.
3. Neighbouring levels differ in one size, so their distance shows that size's error. The error is taken to be half of
   that distance. Richardson's rule at order 2 would give only a third, but the order seldom holds exactly. This is
   `accuracy.halving.with_richardson_errors`, which also counts the effect of storing the law in fewer cells.
4. `MeshLevels` (in `solvers/grid_solution.py`) adds what halving cannot show. That is the effect of cutting the state
   space short, which a pilot run measured. A fault that cannot be measured at all, such as a pole in time, counts as an
   error of 1. Last, the law's mean is compared with the solution of the mean's own linear equation. If it misses by
   more than all the other errors together, the excess is added.
5. `solve` adds the effect of any rare component of a random payment. With a `target`, it restates each source as an
   error of that statistic. The sum of all the sources is `returns.error`.
6. If the sum is above `tol`, `Halving.finer` grows each size by what its own error asks for, and the run is repeated.
   That goes on until the tolerance is met, or the budget is spent.

The other estimators also compare coarser solves, and each one's module says how.
"""

from sdeprob.solvers.hjb.solver import HJB

__all__ = ["HJB"]
