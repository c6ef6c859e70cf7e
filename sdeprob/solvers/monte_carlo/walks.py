"""From Monte Carlo's sizes to the walk that its paths take."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from sdeprob.arrays import Array, namespace
from sdeprob.paths.clocks import Clock, GradedClock, LeadClock
from sdeprob.paths.guide import make_guide
from sdeprob.paths.kernel import Sharing, Walk
from sdeprob.problem.problem import Problem
from sdeprob.problem.tracing import Point
from sdeprob.solvers.base import Task

SCRAMBLES = 8


class Sizes(NamedTuple):
    paths: Any
    steps: Any
    until: Any
    growth: Any


def plan_walk(task: Task, sizes: Sizes) -> Walk:
    problem, steps, lead_steps = task.problem, sizes.steps, 0
    if problem.horizon is not None:
        span = problem.horizon - problem.t0
    else:
        span = sizes.until or 8 / jax.lax.stop_gradient(problem.rate(Point(problem.t0, task.starts[0])))
    if problem.hold is None:
        clock: Clock = GradedClock(*_floats(span, steps, sizes.growth))
    else:
        lead = problem.hold if problem.horizon is None else namespace(span, problem.hold).minimum(problem.hold, span)
        lead_steps = 2 * math.ceil(steps / 8)
        rest = GradedClock(*_floats(span - lead * (problem.horizon is not None), steps, sizes.growth))
        clock, lead_steps = LeadClock._make([*_floats(lead, lead_steps), rest]), lead_steps + 2

    # Paths are read near half time, at the end, and midway between, to see how fast returns settle.
    pairs = -(-steps // 2)
    late_share = math.log(2 / (1 + 1 / sizes.growth)) / math.log(sizes.growth) if sizes.growth > 1 else 0.5
    window = max(round(pairs * late_share / 2), 1)
    marks = np.array([pairs] if problem.horizon is not None else [max(pairs - k * window, 0) for k in (2, 1, 0)])
    decay = 1.5 * sizes.growth if problem.horizon is None or sizes.growth > 1.5 else 0.5
    guide = make_guide(_motions(problem), steps + lead_steps, sizes.growth, min(decay, 30), SCRAMBLES)
    sharing = Sharing(task.key, np.uint32(1), np.uint32(2**32 - 1)) if problem.priors else None
    return Walk(problem, clock, marks + lead_steps // 2, task.key, guide, sharing)


def _motions(problem: Problem) -> int:
    return 0 if problem.noise is None else problem.noise.count


def _floats(*values: Any) -> list[Array]:
    return [namespace(values).asarray(value, float) for value in values]
