"""The estimator of a field with an `Absorb`, in any dimension, through transitions from scattered states.

One set of transitions shows the chance of each ending and the law given it (`mixture.py`). The solver finds the law of
the paths that go on (`survivors.py`). The task's starts are those at which the error is estimated, and its
`extra_starts` cover the region.
"""

import dataclasses
import itertools
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob._runtime.host_or_compiled import held_constant
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Solution
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction, relative, wasserstein
from sdeprob.pde.transitions import Transitions, simulate_transitions
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.bellman.basis import ScatteredBasis
from sdeprob.solvers.bellman.check import MISS, MonteCarloCheck
from sdeprob.solvers.bellman.generator.standardised import LEVELS
from sdeprob.solvers.bellman.nodes import ScatteredNodes, sample_nodes
from sdeprob.solvers.bellman.ranges import clipped, return_range
from sdeprob.solvers.bellman.scattered_sizes import ScatteredSizes, unsupported_sizes
from sdeprob.solvers.bellman.smoothing import Smoother
from sdeprob.solvers.bellman.transitions.bases import RegressionBasis, fitted_basis
from sdeprob.solvers.bellman.transitions.estimator import TransitionMethod
from sdeprob.solvers.bellman.transitions.mixture import EndingLaws, MixtureLaws
from sdeprob.solvers.bellman.transitions.operator import TransitionSetting
from sdeprob.solvers.bellman.transitions.survivors import Survivors
from sdeprob.solvers.reference import TRANSITION_LIFETIMES

_FIRST_BASIS = 256
_NODES_PER_FUNCTION = 8
_FEWEST_NODES = 256
_FIRST_PATHS = 128  # from each node, at the method's first size
_FEWEST_PATHS = 8
_SOLVERS_SHARE = 4  # the solver has one in so many of the nodes and of the functions
_LEAST_SURVIVAL = 0.125  # the share of a node's paths that must go on, for the solver to have that node
_STEPS_PER_TIME_SCALE = 8  # of the drift
_FIRST_STEPS = (16, 256)  # the fewest and the most, in a transition
# Endings before and after each of these shares of a transition count as different ones. The chance of an early one
# changes fast with the start, and that of a late one hardly does, so each is far simpler than their sum.
_WINDOW_ENDS = (0.25, 0.5)
_USUAL_SWEEPS = 15  # that a solver takes to settle


class MixtureField(NamedTuple):
    """The law and its errors at any state. Its field names are part of the format of a saved field.

    Attributes:
        levels: The finest solve; one with half the paths and particles; one with half the basis too; and one with half
            the steps too.
        factors: For each of the three halvings, the error over the change that it makes.
        limits: The range of returns that the rewards allow.
    """

    basis: ScatteredBasis
    levels: list[MixtureLaws]
    factors: Float[Array, " 3"]
    limits: Float[Array, " 2"]

    def read(self, states: Float[Array, "state d"]) -> tuple[QuantileFunction, Float[Array, "3 state"]]:
        """Returns the laws at these states, and the error from each halving."""
        values = self.basis(states)
        law = clipped(self.levels[0].at(values), self.limits)
        laws = held_constant([law, *(clipped(level.at(values), self.limits) for level in self.levels[1:])])
        changes = [wasserstein(finer, coarser) for finer, coarser in itertools.pairwise(laws)]
        return law, relative(self.factors[:, None] * namespace(law).stack(changes), laws[0].scale())


@dataclasses.dataclass(eq=False)
class MixtureEstimator(Estimator):
    """Finds its errors by halving each size in turn, and checks them on paths. Its `details` are a `MixtureField`.

    Attributes:
        method: The solver's own part.
    """

    method: TransitionMethod

    def __post_init__(self) -> None:
        self._method = self.method.for_a_field()
        # Much of each change is noise, of which the finer level has less than the coarser.
        of_the_method = self._method.size._replace(order=0.6, factor=0.7)
        basis = Size("basis", first=_FIRST_BASIS, order=1, least=16, factor=0.6)
        steps = Size("steps", first=_FIRST_STEPS[0], order=1, least=2, factor=0.6)
        self._sizes = [of_the_method, basis, steps]
        self._sizing = ScatteredSizes(
            self, self._sizes, self._cost, nodes_per_function=_NODES_PER_FUNCTION, fewest_nodes=_FEWEST_NODES
        )
        # An ending would always be measured by steered paths, at many times the cost of the solve.
        self._check = MonteCarloCheck(self.task, searches=False)

    def unsupported(self) -> str | None:
        reason = unsupported_sizes(self.given) or self._sizing.halving.unsupported()
        return f'in form="transitions" on scattered states, {reason}' if reason else None

    def first(self, budget: float) -> Sizes:
        """Returns the first sizes. Unless `steps` is given, it resolves the drift."""
        self._check.budget = budget
        sizes = self._sizing.first()
        if count_of(self.given, "steps"):
            return sizes
        wanted = _STEPS_PER_TIME_SCALE * self._duration * float(self._pilot.stiffness)
        return sizes.replace(steps=int(np.clip(4 * np.ceil(wanted / 4), *_FIRST_STEPS)))

    def seconds(self, sizes: Sizes) -> float:
        return 2 * self._cost(sizes).seconds

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        return self._sizing.finer(sizes, solution, budget)

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Solves at all levels. If Monte Carlo shows more error than they do, all errors grow in proportion."""
        task = self.task
        nodes = self._nodes(self._sizing.nodes(sizes))
        paths = self._paths(sizes)
        count = sizes[self._method.size.name]
        simulated = partial(simulate_transitions, task.problem, nodes, self._times, paths // 2, shares_noise=False)
        half = simulated(sizes.steps, task.key)
        transitions = half.with_paths_of(simulated(sizes.steps, task.key + np.uint32(1)))
        coarse = simulated(max(sizes.steps // 2, 2), task.key)  # with the same Sobol points as `half`
        report(0.4)
        basis = fitted_basis(nodes, transitions.gain.mean(1), sizes.basis, task.problem.layout.periods)

        levels = []
        unsettled: dict[ErrorSource, float] = {}
        half_count = max(count // 2, self._method.size.least)
        for its_basis, its_transitions, its_count in [
            (basis, transitions, count),
            (basis, half, half_count),
            (basis.coarse(), half, half_count),
            (basis.coarse(), coarse, half_count),
        ]:
            its_sizes = sizes.replace(**{self._method.size.name: its_count})
            level, its_errors = self._solve_level(its_basis, nodes, its_transitions, its_sizes)
            levels.append(level)
            unsettled = unsettled or its_errors
            report(0.14)

        limits = return_range(task.problem, nodes)
        field = MixtureField(basis, levels, np.array([size.factor for size in self._sizes]), limits)
        law, by_size = field.read(np.asarray(task.starts))
        errors = {size.source: error for size, error in zip(self._sizes, by_size, strict=True)}
        known = by_size.sum(0)
        checked = self._check.checked_laws(self._pilot.rate, errors)
        growth = max(divide(self._check.misses(law, known, checked), known[checked.rows]).max(), 1)
        errors[MISS] = (growth - 1) * np.nan_to_num(known, posinf=0)
        errors |= {source: np.full(len(known), error) for source, error in unsettled.items()}
        return Solution(law, errors, details=field._replace(factors=growth * field.factors))

    def _solve_level(
        self, basis: ScatteredBasis, nodes: Float[np.ndarray, "node d"], transitions: Transitions, sizes: Sizes
    ) -> tuple[MixtureLaws, dict[ErrorSource, float]]:
        """Returns the mixture from these transitions, and the errors that the solver itself reports."""
        task = self.task
        windows = np.searchsorted(_WINDOW_ENDS, transitions.elapsed / self._duration)
        kinds = np.where(transitions.ending < 0, -1, windows * len(task.problem.absorbers) + transitions.ending)
        endings = EndingLaws.fitted(basis, np.asarray(basis(nodes)), transitions.gain, kinds)
        survivors = Survivors(basis, nodes, transitions, endings)
        baseline = survivors.baseline()

        rows = np.flatnonzero((transitions.factor > 0).mean(1) >= _LEAST_SURVIVAL)
        rows = rows[: _NODES_PER_FUNCTION * max(basis.count // _SOLVERS_SHARE, 2)]
        if len(rows) < 2:
            raise SolverError("Nearly every path from the region ends at once: give an over= within the boundaries.")
        few = basis.first(max(len(rows) // _NODES_PER_FUNCTION, 1))
        reference = self._check.reference
        setting = TransitionSetting(
            task.problem,
            RegressionBasis(few, nodes[rows]),
            self._times,
            is_stationary=True,
            pays_terminal=False,
            weights=np.full(len(rows), 1 / len(rows) / (reference.laws.scale().min() or 1)),
            starts=np.asarray(task.starts),
            key=task.key,
            prepared=partial(survivors.for_a_solver, rows, baseline),
        )
        solution = self._method.solve(sizes, setting, reference.laws)
        at_nodes = solution.at_points()
        quantiles = np.asarray(at_nodes.quantile(at_nodes.for_each_law(LEVELS)))
        weights = Smoother(few, few(nodes[rows]), np.ones(len(rows)))(quantiles)
        return MixtureLaws(endings, baseline, weights), solution.errors

    @cached_property
    def _pilot(self) -> ScatteredNodes:
        """Some nodes, which show how long paths live and how fast they move."""
        task = self.task
        assert task.extra_starts is not None
        rate = rates_at(task.problem, task.starts).discount or 1 / self._check.reference.lifetime
        return sample_nodes(task.problem, task.extra_starts, _FEWEST_NODES, task.key, np.asarray(abs(rate)))

    @property
    def _duration(self) -> float:
        return TRANSITION_LIFETIMES * float(self._pilot.lifetime)

    @property
    def _times(self) -> Float[np.ndarray, " 2"]:
        return self.task.problem.t0 + np.array([0, self._duration])

    def _nodes(self, count: int) -> Float[np.ndarray, "node d"]:
        """Returns nodes in a random order, of which half cover the region, and half are where paths from there go."""
        task = self.task
        assert task.extra_starts is not None
        rng = np.random.default_rng(0)
        starts = np.asarray(task.extra_starts)
        visited = sample_nodes(task.problem, starts, count - count // 2, task.key, self._pilot.rate).states
        return rng.permutation(np.concatenate([starts[np.arange(count // 2) % len(starts)], visited]))

    def _paths(self, sizes: Sizes) -> int:
        """Returns the number of paths from each node, which follows that of the particles or features."""
        size = self._method.size
        return max(_FIRST_PATHS * sizes[size.name] // (size.first or 1), _FEWEST_PATHS)

    def _cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of the finest level. Its numbers are empirical."""
        problem = self.task.problem
        plan = self._method.plan
        nodes = self._sizing.nodes(sizes)
        paths = nodes * self._paths(sizes)
        simulating = paths * (2 * sizes.steps * step_seconds(problem, Platen()) + 6e-9 * sizes.basis)
        fitting = len(problem.absorbers) * (len(_WINDOW_ENDS) + 1) * 2e-9 * nodes * sizes.basis**2
        functions = sizes.basis / _SOLVERS_SHARE
        draws = _NODES_PER_FUNCTION * functions * sizes[self._method.size.name] * plan.paths
        solving = draws * _USUAL_SWEEPS * (3e-8 + 5e-10 * functions + plan.seconds / plan.paths)
        memory = paths * (100 + 32 * problem.dimension + sizes.basis) + draws * (
            150 + 8 * problem.dimension + 12 * functions
        )
        return Cost(simulating + fitting + solving, memory)
