"""Monte Carlo on a finite chain."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from scipy import sparse

from sdeprob.laws.empirical import from_draws
from sdeprob.laws.quantiles import relative, stretches
from sdeprob.laws.statistics import Sample
from sdeprob.problem.finite import FiniteProblem
from sdeprob.solvers.base import OnProgress, Solution, Task
from sdeprob.solvers.finite.base import checked, states
from sdeprob.solvers.finite.outcomes import cumulative, lifetime, moments, outcomes
from sdeprob.solvers.ladder import Cost, LadderSolver, Size


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ChainMonteCarlo(LadderSolver):
    """What `MonteCarlo` does on a chain. A path that is cut short is paid its exact mean from there."""

    paths: int | None = None
    steps: int | None = None
    integrator: Any = None
    until: float | None = None
    growth: float | None = None

    _name = "MonteCarlo"
    _SIZES = (Size("paths", "sampling", 0.5, 1), Size("steps", "horizon cut", 4, 1))

    def _objection(self, task: Task) -> str | None:
        if self.integrator is not None or self.until or self.growth:
            return "integrator, until and growth are for SDEs; leave them out"
        return super()._objection(task)

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        return {"paths": max(min(2**13, 2**20 // len(task.starts)), 64), "steps": math.ceil(8 * lifetime(task.problem))}

    def _cost(self, task: Task) -> Cost:
        draws = (self.paths or 0) * len(task.starts)
        return Cost((self.steps or 0) * (5e-8 * draws + 3e-5) + 3e-7 * draws, 100 * draws)

    def _forecast(self, task: Task) -> float:
        return self._first(task, math.inf)._resized({"paths": math.ceil((2.6 / task.tol) ** 2)})._seconds(task)

    def _ladder(self) -> dict[str, Self]:
        return {"": self}

    def _climb(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        problem, paths, steps = task.problem, self.paths or 0, self.steps or 0
        rewards, rng = outcomes(problem, 2**13 + 1), np.random.default_rng(task.key)
        known, paying, (moving, targets) = moments(problem, rewards), rewards.thresholds(), moves(problem)
        state = np.repeat(states(task), paths)
        draws, going = np.zeros(len(state)), np.arange(len(state))
        for step in range(steps):
            outcome = (
                np.searchsorted(paying, state + rng.random(len(state)), "right") if problem.random_rewards else state
            )
            draws[going] += problem.factor**step * rewards.value[outcome]
            state = targets[np.searchsorted(moving, state + rng.random(len(state)), "right")]
            going, state = going[state < problem.size], state[state < problem.size]
            report(1 / steps)
        draws[going] += problem.factor**steps * known.mean[state]
        unknown = problem.factor**steps * np.bincount(going // paths, known.deviation[state], len(task.starts)) / paths
        law = from_draws(draws.reshape(-1, paths))
        cut = relative(unknown, law.scale())
        errors = {"sampling": relative(law.sampling_distance(paths), law.scale()), "horizon cut": cut}
        solution = Solution(law, errors, lambda: {"horizon cut": stretches(law, cut)}, draws.reshape(-1, paths))
        return checked(solution._replace(sample=Sample(paths)), task, known)


def moves(problem: FiniteProblem) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds as in `Outcomes`, and the state that each leads to, where one past the last is the end."""
    links = sparse.hstack([problem.transition, sparse.csr_array(problem.ending[:, None])], "csr").tocoo()
    return cumulative(links.row, links.data), links.col
