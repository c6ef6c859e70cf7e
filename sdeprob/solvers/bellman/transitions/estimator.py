"""The estimator of the transitions form on scattered states, for barriers and jumps in any dimension.

Monte Carlo at a few starts comes first. It shows how long a transition should be and how many steps it needs, and it
checks the result. A run then draws nodes, places a basis, and has the solver solve at each level of size.
"""

import dataclasses
from functools import cached_property
from typing import Protocol

import numpy as np
from jaxtyping import Float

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
from sdeprob.solvers.bellman.basis import ScatteredBasis
from sdeprob.solvers.bellman.check import MonteCarloCheck
from sdeprob.solvers.bellman.nodes import sample_nodes
from sdeprob.solvers.bellman.ranges import clipped, return_range
from sdeprob.solvers.bellman.scattered_sizes import ScatteredSizes, unsupported_sizes
from sdeprob.solvers.bellman.transitions.bases import RegressionBasis, fitted_basis
from sdeprob.solvers.bellman.transitions.operator import TransitionPlan, TransitionSetting, TransitionSolution

_MOST_STARTS = 2**12
_NODES_PER_FUNCTION = 8
_FEWEST_NODES = 128
_NOISE_GROUPS = 16  # of nodes, each of which has noise of its own
_PILOT_PATHS = 64  # from each node, for the first guess at the mean return that places the basis
_USUAL_SWEEPS = 15  # that a solver takes to settle

_FIRST_STEPS_PER_PAIR = 1.5  # a transition first takes this many steps for each pair that Monte Carlo took in that time
_FEWEST_FIRST_STEPS = 8
_MOST_FIRST_STEPS = 256


class TransitionMethod(Protocol):
    """A solver's own part in the transitions form on scattered states."""

    @property
    def plan(self) -> TransitionPlan:
        """The transitions that it needs."""

    @property
    def size(self) -> Size:
        """How the number of particles or features affects the error."""

    def for_a_field(self) -> "TransitionMethod":
        """Returns it with the plan and the size for a field with an `Absorb`, whose rare tail needs many levels."""

    def solve(self, sizes: Sizes, setting: TransitionSetting, typical: QuantileFunction) -> TransitionSolution:
        """Solves at one level. The `typical` laws are Monte Carlo's, and show how far a return goes from its mean."""


@dataclasses.dataclass(eq=False)
class ScatteredTransitionsEstimator(Estimator):
    """Finds its errors by halving the particles or features, the steps and the basis, and checks them on paths.

    Attributes:
        method: The solver's own part.
    """

    method: TransitionMethod

    def __post_init__(self) -> None:
        steps = Size("steps", first=16, order=1, least=1, factor=1.0)
        basis = Size("basis", first=max(48, 3 * self.task.problem.dimension + 16), order=1, least=4, factor=1.0)
        sizes = [self.method.size, steps, basis]
        self._sizing = ScatteredSizes(
            self, sizes, self._cost, nodes_per_function=_NODES_PER_FUNCTION, fewest_nodes=_FEWEST_NODES
        )
        self._check = MonteCarloCheck(self.task)

    def first(self, budget: float) -> Sizes:
        """Returns the first sizes. Unless `steps` is given, it follows the steps that Monte Carlo needed."""
        self._check.budget = budget
        sizes = self._sizing.first()
        if count_of(self.given, "steps"):
            return sizes
        reference = self._check.reference
        transition_length = self._times[1] - self._times[0]
        needed = _FIRST_STEPS_PER_PAIR * reference.pairs * transition_length / reference.duration
        multiple_of_four = 4 * np.ceil(needed / 4)  # so that half as many are still whole pairs
        return sizes.replace(steps=int(np.clip(multiple_of_four, _FEWEST_FIRST_STEPS, _MOST_FIRST_STEPS)))

    def seconds(self, sizes: Sizes) -> float:
        return self._sizing.halving.seconds(sizes)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._sizing.finer(sizes, solution, budget)

    def unsupported(self) -> str | None:
        reason = self._unsupported_task() or unsupported_sizes(self.given) or self._sizing.halving.unsupported()
        return f'in form="transitions" on scattered states, {reason}' if reason else None

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Solves at all levels, reads the laws at the starts, and adds what Monte Carlo shows to their errors."""
        starts = np.asarray(self.task.starts)
        reference = self._check.reference
        nodes, functions = self._nodes_and_functions(sizes)

        solutions = {}
        laws = {}
        levels = self._sizing.halving.levels(sizes)
        for halved_size, level in levels.items():
            basis = RegressionBasis(functions, nodes)
            if level.basis != sizes.basis:
                basis = RegressionBasis(functions.coarse(), nodes[: len(nodes) // 2])
            solutions[halved_size] = self.method.solve(level, self._setting(basis), reference.laws)
            laws[halved_size] = solutions[halved_size].laws(starts, 0)
            report(0.99 / len(levels))

        finest = solutions[None]
        errors = with_richardson_errors(laws[None], laws).errors
        law = clipped(laws[None], return_range(self.task.problem, np.concatenate([starts, nodes])))
        errors |= {source: np.full(len(starts), error) for source, error in finest.errors.items()}
        checked = self._check.checked_laws(np.asarray(1 / reference.lifetime), errors)
        errors, _ = self._check.with_check(law, errors, checked)
        particles = law.quantile(law.for_each_law(middle_levels(finest.particles))) if finest.particles else None
        return Solution(law, errors, particles=particles, diagnostics=finest.diagnostics)

    def _nodes_and_functions(self, sizes: Sizes) -> tuple[Float[np.ndarray, "node d"], ScatteredBasis]:
        """Returns the nodes, and functions that suit them and what one transition pays from each."""
        task = self.task
        problem = task.problem
        rate = np.asarray(1 / self._check.reference.lifetime)
        nodes = np.asarray(sample_nodes(problem, task.starts, self._sizing.nodes(sizes), task.key, rate).states)
        pilot = simulate_transitions(problem, nodes, self._times[:2], _PILOT_PATHS, sizes.steps, task.key)
        # These only orient the basis, so a payment that is not finite can count as 0.
        payments = np.nan_to_num(pilot.gain + pilot.factor * pilot.terminal, posinf=0, neginf=0)
        return nodes, fitted_basis(nodes, payments.mean(-1), sizes.basis, problem.layout.periods)

    def _setting(self, basis: RegressionBasis) -> TransitionSetting:
        """Returns the setting of one level. Its nodes weigh alike, since they are draws from where paths go."""
        task = self.task
        node_count = len(basis.points)
        # The scale is 0 only if every checked return is certainly 0.
        scale = self._check.reference.laws.scale().max() or 1
        return TransitionSetting(
            task.problem,
            basis,
            self._times,
            is_stationary=not task.problem.is_timed,
            pays_terminal=True,
            weights=np.full(node_count, 1 / node_count / scale),
            starts=np.asarray(task.starts),
            key=task.key,
            groups=_NOISE_GROUPS,
            extra_paths=self._extra_paths,
        )

    @property
    def _extra_paths(self) -> int:
        """How many times as many paths a start takes as a node does. Only a few starts can afford many."""
        return 16 if len(self.task.starts) <= 8 else 4

    @cached_property
    def _times(self) -> Float[np.ndarray, " time"]:
        """The times between which transitions run."""
        problem = self.task.problem
        plan = self.method.plan
        if problem.horizon is None:
            return problem.t0 + np.array([0, plan.length * self._check.reference.lifetime])
        return np.linspace(problem.t0, problem.horizon, plan.per_horizon + 1)

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of one level's solve, with that of reading it at the starts. Its numbers are empirical."""
        problem = self.task.problem
        plan = self.method.plan
        functions = sizes.basis
        nodes = self._sizing.nodes(sizes)
        paths = sizes[self.method.size.name] * plan.paths  # from each node

        # These are nominal seconds for one path. Simulating it includes tabulating the basis at its end.
        simulating = sizes.steps * step_seconds(problem, Platen()) + 1.5e-8 * functions + 2e-7
        sweeping = _USUAL_SWEEPS * (3e-8 + 5e-10 * functions + plan.seconds / plan.paths)
        # The transitions to a horizon differ from the earlier ones, which are all alike unless the model changes.
        simulations = 2 if problem.is_timed else 1
        if problem.changes_in_time:
            simulations = plan.per_horizon
        at_nodes = nodes * (simulations * simulating + sweeping)
        at_starts = len(self.task.starts) * self._extra_paths * (simulating + sweeping)

        bytes_per_path = 150 + 8 * problem.dimension + 12 * functions
        return Cost(paths * (at_nodes + at_starts), paths * max(nodes, 256) * bytes_per_path)

    def _unsupported_task(self) -> str | None:
        """Returns a reason if the model or the number of starts rules this form out."""
        task = self.task
        problem = task.problem
        # With no horizon, `_times` has one transition that is repeated, so the model must not change in time.
        if problem.changes_in_time and problem.horizon is None:
            return "the model depends on t and has no horizon"
        if not task.is_traced and problem.horizon == problem.t0:
            return "the horizon is t0"
        if len(task.starts) > _MOST_STARTS:
            return f"there are more than {_MOST_STARTS} starts"
        return None
