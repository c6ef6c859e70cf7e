"""The estimator of the transitions form on scattered states, for barriers and jumps in any dimension."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sdeprob._runtime.arrays import middle_levels
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.halving import Cost, with_richardson_errors
from sdeprob.accuracy.sizes import Size, count_of
from sdeprob.accuracy.solution import Solution
from sdeprob.pde.transitions import simulate_transitions
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.bellman.check import Checked
from sdeprob.solvers.bellman.nodes import sample_nodes
from sdeprob.solvers.bellman.transitions.bases import RegressionBasis, fitted_basis
from sdeprob.solvers.bellman.transitions.operator import Transitioning

if TYPE_CHECKING:
    from sdeprob.solvers.bellman.forms import BellmanSolver

_MOST_STARTS = 2**12
_PILOT_PATHS = 64
_USUAL_SWEEPS = 15
_GROUPS = 16


class ScatteredTransitionEstimator(Checked["BellmanSolver"]):
    nodes_each = 8
    fewest_nodes = 128

    @cached_property
    def sizes(self) -> list[Size]:
        basis = int(min(max(48, 3 * self.task.problem.dimension + 16), self.most_functions()))
        return [self.given._transition_size(), Size("steps", 16, 1, 1, 1.0), Size("basis", basis, 1, 4, 1.0)]

    def unsupported(self) -> str | None:
        task = self.task
        problem = self.task.problem
        given = self.given
        reasons = {
            "the model depends on t and has no horizon": problem.changes_in_time and problem.horizon is None,
            "the horizon is t0": not task.is_traced and problem.horizon == problem.t0,
            f"there are more than {_MOST_STARTS} starts": len(task.starts) > _MOST_STARTS,
            "it needs at least 4 functions in basis, and twice as many nodes": not (
                4 <= (given.basis or 4) <= (given.nodes or np.inf) / 2
            ),
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None) or super().unsupported()
        return reason and f'in form="transitions" on scattered states, {reason}'

    def first(self, budget: float) -> "BellmanSolver":
        solver = super().first(budget)
        if self.given.steps:
            return solver
        needed = 1.5 * self.reference.pairs * np.diff(self._times)[0] / self.reference.duration
        return dataclasses.replace(solver, steps=int(np.clip(4 * np.ceil(needed / 4), 8, 256)))

    def cost(self, solver: "BellmanSolver") -> Cost:
        problem = self.task.problem
        functions = solver.basis or 0
        plan = solver._transition_plan
        paths = count_of(solver, self.sizes[0].name) * plan.paths
        nodes = self.nodes(solver)
        each = (solver.steps or 0) * step_seconds(problem, Platen()) + 1.5e-8 * functions + 2e-7
        rounds = plan.per_horizon if problem.changes_in_time else 1 + problem.is_timed
        sweeping = _USUAL_SWEEPS * (3e-8 + 5e-10 * functions + plan.seconds / plan.paths)
        seconds = paths * (
            nodes * (rounds * each + sweeping) + len(self.task.starts) * self._extra_paths * (each + sweeping)
        )
        return Cost(seconds, paths * max(nodes, 256) * (150 + 8 * problem.dimension + 12 * functions))

    def run(self, solver: "BellmanSolver", report: OnProgress) -> Solution:
        task = self.task
        problem = self.task.problem
        times = self._times
        reference = self.reference
        states = sample_nodes(
            problem, task.starts, self.nodes(solver), task.key, np.asarray(1 / reference.lifetime)
        ).states
        pilot = simulate_transitions(problem, states, times[:2], _PILOT_PATHS, solver.steps or 1, task.key)
        guess = np.nan_to_num(pilot.gain + pilot.factor * pilot.terminal, posinf=0, neginf=0).mean(-1)
        functions = fitted_basis(states, guess, solver.basis, problem.layout.periods)
        scale = reference.laws.scale().max()
        laws = {}
        found = {}
        solvers = self.levels(solver)
        for size, one in solvers.items():
            basis = RegressionBasis(functions, states, one.basis != solver.basis)
            weights = np.full(len(basis.points), 1 / len(basis.points) / (scale or 1))
            setting = Transitioning(problem, basis, times, not problem.is_timed, True, weights, task.starts, task.key)
            setting = setting._replace(groups=_GROUPS, extra_paths=self._extra_paths)
            read, *found[size] = one._on_transitions(setting, reference.laws)
            laws[size] = read(task.starts, 0)
            report(0.99 / len(solvers))
        solution = with_richardson_errors(laws[None], laws)
        (own, diagnostics) = found[None]
        errors = solution.errors | {source: np.full(len(task.starts), error) for source, error in own.items()}
        count = getattr(solver, "particles", None)
        law = solution.law
        particles = count and law.quantile(law.for_each_law(middle_levels(count)))
        return Solution(law, self.with_check(law, errors, reference[:3]), particles=particles, diagnostics=diagnostics)

    @property
    def _extra_paths(self) -> int:
        return 16 if len(self.task.starts) <= 8 else 4

    @cached_property
    def _times(self) -> np.ndarray:
        problem = self.task.problem
        plan = self.given._transition_plan
        if problem.horizon is None:
            return problem.t0 + np.array([0, plan.length * self.reference.lifetime])
        return np.linspace(problem.t0, problem.horizon, plan.per_horizon + 1)
