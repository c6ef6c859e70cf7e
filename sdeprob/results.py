"""From a solver's outcome to what the user gets, with the warning if it missed the tolerance."""

from typing import Any

import numpy as np

from sdeprob.arrays import namespace
from sdeprob.errors import warn
from sdeprob.fields.building import Tabulated
from sdeprob.fields.field import Metadata, ReturnField
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.returns import Returns
from sdeprob.problem.state import Layout
from sdeprob.solvers.base import Task
from sdeprob.solvers.refiner import Outcome


def as_returns(outcome: Outcome, task: Task, names: tuple[str, ...], shape: tuple[int, ...]) -> Returns:
    if outcome.warning:
        warn(outcome.warning)
    solution, error = outcome.solution, outcome.solution.error
    shifts = list(solution.bias().values())
    estimate = Estimate(
        law=solution.law,
        bias=namespace(shifts).concatenate(shifts, axis=-2),
        error=error,
        converged=error <= task.tol,
        draws=solution.draws,
        starts=task.starts,
        names=names,
        particles=solution.particles,
        sample=solution.sample,
        by_draw=solution.by_draw() if solution.by_draw else None,
        target=repr(task.target) if task.target else None,
    )
    return Returns(estimate.reshape(shape), outcome.solver, solution.diagnostics)


def as_field(built: Tabulated, tol: float, layout: Layout, centre: np.ndarray, **facts: Any) -> ReturnField:
    solution = built.outcome.solution
    if built.error > tol:
        cause = (
            built.warning
            or built.outcome.warning
            or "Its laws change too sharply to interpolate: give a smaller over=."
        )
        warn(f"The field missed tol={tol:g}, with an estimated error of {built.error:.2g}. {cause}")
    particles = None if solution.particles is None else solution.particles.shape[-1]
    known = Metadata(tol, built.error, centre.tolist(), particles=particles, **facts)
    return ReturnField(built.table, layout, known, built.outcome.solver, solution.diagnostics)
