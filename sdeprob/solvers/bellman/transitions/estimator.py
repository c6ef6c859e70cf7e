"""The estimator of the transitions form on scattered states, for barriers and jumps in any dimension."""

import dataclasses
from functools import cached_property
from typing import Protocol

import numpy as np

from sdeprob._runtime.arrays import middle_levels
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, with_richardson_errors
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import Solution
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.transitions import simulate_transitions
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.bellman.check import MonteCarloCheck
from sdeprob.solvers.bellman.nodes import sample_nodes
from sdeprob.solvers.bellman.scattered_sizes import ScatteredSizes, unsupported_sizes
from sdeprob.solvers.bellman.transitions.bases import RegressionBasis, fitted_basis
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan, TransitionSetting, TransitionSolution

_MOST_STARTS = 2**12
_PILOT_PATHS = 64
_USUAL_SWEEPS = 15
_GROUPS = 16


class TransitionMethod(Protocol):
    """A solver's own part in the transitions form on scattered states."""

    @property
    def plan(self) -> TransitionPlan: ...

    @property
    def size(self) -> Size:
        """That of the particles or the features."""

    def solve(self, sizes: Sizes, setting: TransitionSetting, typical: QuantileFunction) -> TransitionSolution:
        """The `typical` laws are from paths at a few starts, and show how far a return goes from its mean."""


@dataclasses.dataclass(eq=False)
class ScatteredEstimator(Estimator):
    """It finds its errors by halving the particles or features, the steps and the basis, and checks them on paths."""

    method: TransitionMethod

    def __post_init__(self) -> None:
        basis = max(48, 3 * self.task.problem.dimension + 16)
        sizes = [self.method.size, Size("steps", 16, 1, 1, 1.0), Size("basis", basis, 1, 4, 1.0)]
        self._sizing = ScatteredSizes(self, sizes, self._cost, nodes_each=8, fewest_nodes=128)
        self._check = MonteCarloCheck(self.task)

    def seconds(self, sizes: Sizes) -> float:
        return self._sizing.halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._sizing.finer(sizes, solution, budget)

    def unsupported(self) -> str | None:
        task = self.task
        problem = self.task.problem
        given = self.given
        reasons = {
            "the model depends on t and has no horizon": problem.changes_in_time and problem.horizon is None,
            "the horizon is t0": not task.is_traced and problem.horizon == problem.t0,
            f"there are more than {_MOST_STARTS} starts": len(task.starts) > _MOST_STARTS,
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None)
        reason = reason or unsupported_sizes(given) or self._sizing.halving.unsupported()
        return reason and f'in form="transitions" on scattered states, {reason}'

    def first(self, budget: float) -> Sizes:
        self._check.budget = budget
        sizes = self._sizing.first()
        if count_of(self.given, "steps"):
            return sizes
        needed = 1.5 * self._check.reference.pairs * np.diff(self._times)[0] / self._check.reference.duration
        return sizes.replace(steps=int(np.clip(4 * np.ceil(needed / 4), 8, 256)))

    def _cost(self, sizes: Sizes) -> Cost:
        problem = self.task.problem
        functions = sizes.basis
        plan = self.method.plan
        paths = sizes[self.method.size.name] * plan.paths
        nodes = self._sizing.nodes(sizes)
        each = sizes.steps * step_seconds(problem, Platen()) + 1.5e-8 * functions + 2e-7
        rounds = plan.per_horizon if problem.changes_in_time else 1 + problem.is_timed
        sweeping = _USUAL_SWEEPS * (3e-8 + 5e-10 * functions + plan.seconds / plan.paths)
        seconds = paths * (
            nodes * (rounds * each + sweeping) + len(self.task.starts) * self._extra_paths * (each + sweeping)
        )
        return Cost(seconds, paths * max(nodes, 256) * (150 + 8 * problem.dimension + 12 * functions))

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        problem = self.task.problem
        times = self._times
        reference = self._check.reference
        states = sample_nodes(
            problem, task.starts, self._sizing.nodes(sizes), task.key, np.asarray(1 / reference.lifetime)
        ).states
        pilot = simulate_transitions(problem, states, times[:2], _PILOT_PATHS, sizes.steps, task.key)
        guess = np.nan_to_num(pilot.gain + pilot.factor * pilot.terminal, posinf=0, neginf=0).mean(-1)
        functions = fitted_basis(states, guess, sizes.basis, problem.layout.periods)
        scale = reference.laws.scale().max()
        laws = {}
        solved = {}
        levels = self._sizing.halving.levels(sizes)
        for size, level in levels.items():
            basis = RegressionBasis(functions, states, level.basis != sizes.basis)
            weights = np.full(len(basis.points), 1 / len(basis.points) / (scale or 1))
            setting = TransitionSetting(
                problem, basis, times, not problem.is_timed, True, weights, task.starts, task.key
            )._replace(groups=_GROUPS, extra_paths=self._extra_paths)
            solved[size] = self.method.solve(level, setting, reference.laws)
            laws[size] = solved[size].laws(task.starts, 0)
            report(0.99 / len(levels))
        law = laws[None]
        finest = solved[None]
        errors = with_richardson_errors(law, laws).errors
        errors |= {source: np.full(len(task.starts), error) for source, error in finest.errors.items()}
        errors, _ = self._check.with_check(law, errors, reference[:3])
        particles = law.quantile(law.for_each_law(middle_levels(finest.particles))) if finest.particles else None
        return Solution(law, errors, particles=particles, diagnostics=finest.diagnostics)

    @property
    def _extra_paths(self) -> int:
        return 16 if len(self.task.starts) <= 8 else 4

    @cached_property
    def _times(self) -> np.ndarray:
        problem = self.task.problem
        plan = self.method.plan
        if problem.horizon is None:
            return problem.t0 + np.array([0, plan.length * self._check.reference.lifetime])
        return np.linspace(problem.t0, problem.horizon, plan.per_horizon + 1)
