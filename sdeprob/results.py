"""From a solver's outcome to what the user gets, with the warning if it missed the tolerance."""

from typing import Any

import numpy as np

from sdeprob.arrays import namespace
from sdeprob.errors import warn
from sdeprob.fields.building import Built
from sdeprob.fields.field import Facts, ReturnField
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.returns import Returns
from sdeprob.problem.state import Layout
from sdeprob.solvers.base import Task
from sdeprob.solvers.refiner import Outcome


def as_returns(outcome: Outcome, task: Task, names: tuple[str, ...], shape: tuple[int, ...]) -> Returns:
    if outcome.complaint:
        warn(outcome.complaint)
    attempt, error = outcome.attempt, outcome.attempt.error
    shifts = list(attempt.bias().values())
    estimate = Estimate(
        law=attempt.law,
        bias=namespace(shifts).concatenate(shifts, axis=-2),
        error=error,
        converged=error <= task.tol,
        draws=attempt.draws,
        starts=task.starts,
        names=names,
        particles=attempt.particles,
        sample=attempt.sample,
        by_draw=attempt.by_draw() if attempt.by_draw else None,
        target=repr(task.target) if task.target else None,
    )
    return Returns(estimate.reshape(shape), outcome.solver, attempt.diagnostics)


def as_field(built: Built, tol: float, layout: Layout, centre: np.ndarray, **facts: Any) -> ReturnField:
    attempt = built.outcome.attempt
    if built.error > tol:
        cause = (
            built.doubt
            or built.outcome.complaint
            or "Its laws change too sharply to interpolate: give a smaller over=."
        )
        warn(f"The field missed tol={tol:g}, with an estimated error of {built.error:.2g}. {cause}")
    particles = None if attempt.particles is None else attempt.particles.shape[-1]
    known = Facts(tol, built.error, centre.tolist(), particles=particles, **facts)
    return ReturnField(built.table, layout, known, built.outcome.solver, attempt.diagnostics)
