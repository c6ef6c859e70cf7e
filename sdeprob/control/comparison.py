"""Comparing a new policy with the one that the model had, on fresh paths with common random numbers."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.control.spans import growth_of, span_for
from sdeprob.control.task import ControlTask
from sdeprob.problem.binding import evaluate
from sdeprob.problem.build import build_problem
from sdeprob.problem.feedback import Policy, View
from sdeprob.problem.priors import is_uncertain
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.scope import policy_scope
from sdeprob.problem.state import Layout
from sdeprob.problem.time.timeline import find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function
from sdeprob.simulation import costs
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import Rates, rates_at
from sdeprob.solvers.monte_carlo.saved import SavedPath, observe

_LIFETIMES = 8  # of the discount, for which paths are simulated if there is no horizon
_FIRST_PATHS = 2048
_LEAST_TAIL = 100  # paths in a CVaR's tail
_FEWEST_STEPS = 128
_MOST_FIRST_STEPS = 4096
_STEPS_PER_TIME_SCALE = 4  # of the drift, so that the coarse paths are stable too
_STARTS = 64  # over which the paths are shared, if there is a region of them
_STANDARD_ERRORS = 2.5  # in the error of a difference
_BUDGET = 5.0  # nominal seconds, past which no larger sample is taken
_MOST_PATHS = 2**18


class Comparison(NamedTuple):
    """The objective under the old policy and the new, as gains, and the noise and bias of their difference."""

    old: float
    new: float
    error: float

    @property
    def is_better(self) -> bool:
        return self.new - self.old > self.error

    @property
    def is_worse(self) -> bool:
        return self.old - self.new > self.error


def compared(task: ControlTask, policy: Function, rng: np.random.Generator) -> Comparison:
    """Compares the policy with the model's own. Paths and steps are added until one wins, or the budget is spent."""
    models = (task.model, task.model._with_policy(policy))
    problems = [task.from_its_starts(build_problem(model)) for model in models]
    starts = task.starts(1 if task.over is None else _STARTS, rng).T
    rates = [rates_at(problem, starts) for problem in problems]
    noise = NoiseSource(rng.integers(2**32, size=2, dtype=np.uint32))

    def steps_for(span: float) -> int:
        wanted = _STEPS_PER_TIME_SCALE * span * max(rate.drift for rate in rates)
        return int(np.clip(wanted, _FEWEST_STEPS, _MOST_FIRST_STEPS))

    def span_of(problem: FullProblem, rate: Rates) -> float:
        def weight_after(span: float) -> float:
            return float(_simulated(problem, starts, noise, span, steps_for(span), _FIRST_PATHS).weight[0, 0].mean())

        return span_for(problem, rate, _LIFETIMES, weight_after)

    span = max(map(span_of, problems, rates))
    steps = steps_for(span)
    paths = min(max(_FIRST_PATHS, math.ceil(_LEAST_TAIL / task.objective.alpha)), _MOST_PATHS)
    while True:
        old, new = (_terms(task, _simulated(problem, starts, noise, span, steps, paths)) for problem in problems)
        if not np.isfinite([old[0], new[0]]).all():  # a policy whose paths fail loses to any other
            old_score, new_score = np.nan_to_num([old[0].mean(), new[0].mean()], nan=-np.inf, neginf=-np.inf)
            return Comparison(old_score, new_score, 0.0)
        fine, coarse = new - old
        sampling_error = _STANDARD_ERRORS * fine.std() / len(fine) ** 0.5
        step_error = abs((fine - coarse).mean()) if np.isfinite(coarse).all() else np.inf
        comparison = Comparison(old[0].mean(), new[0].mean(), sampling_error + step_error)
        if comparison.is_better or comparison.is_worse or comparison.error == 0:
            return comparison
        if step_error > sampling_error:
            steps *= 2
        else:
            paths *= 4
        if (
            paths > _MOST_PATHS
            or sum(costs.forecast(each, Platen(), paths, steps).seconds for each in problems) > _BUDGET
        ):
            return comparison


def _simulated(
    problem: FullProblem, starts: Float[Array, "start d"], noise: NoiseSource, span: float, steps: int, paths: int
) -> SavedPath:
    """Returns the ends of about so many fine and coarse paths, with the axes `(1, level, start, path)`."""
    end = problem.t0 + span if problem.horizon is None else problem.horizon
    grid = TimeGrid.over(find_timeline(problem, end, np.asarray(starts)), steps + steps % 2, growth_of(problem))
    simulation = Simulation(problem, grid, noise, np.array([grid.pairs]))
    return simulate_levels(simulation, starts, range(-(-paths // len(starts))), Platen(), observe, shares_noise=False)


def _terms(task: ControlTask, saved: SavedPath) -> Float[np.ndarray, "level path"]:
    gains = task.objective.sense * np.reshape(saved.value, (2, -1))
    with np.errstate(all="ignore"):
        return np.array([np.where(np.isfinite(row), task.objective.terms(row), np.nan) for row in gains])


class KeptPolicy(Policy):
    """A user's constant or function that was not improved on. Like any result, it takes batches and can be plotted."""

    given: Any
    params: dict[str, Any]

    @classmethod
    def of(cls, task: ControlTask, view: View) -> "KeptPolicy":
        params = {name: value for name, value in task.model._resolved_params.items() if not is_uncertain(value)}
        return cls(view, task.model._policy, params)

    @property
    def _layout(self) -> Layout:
        return self.view.layout

    def _act(self, point: Point) -> Array:
        return evaluate("policy", self.given, policy_scope(self, point))
