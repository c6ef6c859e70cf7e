"""A flow's part in the transitions form, on scattered states or on a mesh.

Transitions are simulated from each node, and the flow's population of particles is backed up through them: again and
again until it settles if the problem is stationary, and otherwise once for each transition back from the last time. The
law at any other state is one more backup, through transitions from that state itself.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import middle_levels
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, even
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.laws.empirical import from_particles
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.marching import SLICES, Factors, Grid
from sdeprob.pde.planning import GridPlan
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.bellman.transitions.bases import MeshBasis, TransitionBasis
from sdeprob.solvers.bellman.transitions.operator import (
    TransitionOperator,
    TransitionPlan,
    TransitionSetting,
    TransitionSolution,
)
from sdeprob.solvers.flows.flow import Flow, ParticlePopulation
from sdeprob.solvers.flows.history import HistoryRecorder
from sdeprob.solvers.grid_estimator import GridWork
from sdeprob.solvers.grid_solution import GridSolution
from sdeprob.solvers.iteration import fixed_point
from sdeprob.solvers.reference import TRANSITION_LIFETIMES

_SETTLED = 1e-4  # the distance from the fixed point at which sweeps stop, as a share of the return's spread
_USUAL_LIFETIMES = 12  # that a flow takes to settle
_ADAPTING_LIFETIMES = 5  # after which the basis stays fixed, so that it cannot cycle
_DRAWS_IN_A_FIELD = 1024  # at each node, at first
_PATHS_AT_ONCE = 2**20  # from the states at which laws are read, which bounds their memory

# These choose the steps in a transition on a mesh that are tried first.
_STEPS_PER_LIFETIME = 32  # at the least, if there is no horizon
_STEPS_PER_HORIZON = 48  # at the least
_LONGEST_STEP = 0.15  # as a share of the drift's quickest time scale
_MOST_JUMPS_PER_STEP = 4  # on average
_MOST_FIRST_STEPS = 256

_UNSETTLED = ErrorSource(
    "flow", advice="The particles had not settled: the return fades too slowly. Give a horizon or more discount."
)


class ParticlesOnTransitions(NamedTuple):
    """The `TransitionMethod` of a flow. `initial` are the returns whose quantiles are the first particles."""

    flow: Flow
    initial: tuple[float, ...] | None
    first_particles: int = 64

    @property
    def plan(self) -> TransitionPlan:
        return self.flow.transitions

    @property
    def size(self) -> Size:
        return Size("particles", first=self.first_particles, order=0.8, least=4, factor=1.0)

    def for_a_field(self) -> "ParticlesOnTransitions":
        plan = self.plan._replace(paths=self.plan.paths_in_a_field, length=TRANSITION_LIFETIMES)
        return ParticlesOnTransitions(
            self.flow._replace(transitions=plan), self.initial, _DRAWS_IN_A_FIELD // plan.paths
        )

    def solve(
        self, sizes: Sizes, setting: TransitionSetting, typical: QuantileFunction | None = None
    ) -> TransitionSolution:
        """Finds the particles at the nodes, and returns how to read laws from them. It needs no `typical` laws."""
        basis = setting.basis
        count = sizes.particles
        paths = count * self.plan.paths

        def operator_from(states: np.ndarray, time_index: int) -> TransitionOperator:
            return TransitionOperator(basis, setting.simulated(states, time_index, paths, sizes.steps))

        first_quantiles = np.quantile(self.initial or 0.0, middle_levels(count))
        first = np.tile(first_quantiles, (len(basis.points), 1))
        recorder = HistoryRecorder(basis.points, setting.weights, setting.starts, first)
        population = self.flow.population(first, recorder)

        # `at_times[index]` has the particles at `setting.times[index]`.
        if setting.is_stationary:
            lifetimes = self.plan.length * self.plan.per_sweep
            sweep = _adapting_sweep(population, operator_from(basis.points, 0), basis, lifetimes)
            settled, unsettled = fixed_point(sweep, first, recorder.distance, _SETTLED, lifetimes, _ADAPTING_LIFETIMES)
            at_times = [settled, settled]
        else:
            # `first` only fills the place of the last time. The last transition ends every path, so none reads it.
            at_times = [*_march_back(population, operator_from, setting), first]
            unsettled = 0.0
        errors = {_UNSETTLED: unsettled + population.residual}

        def laws(states: np.ndarray, time_index: int) -> QuantileFunction:
            later = at_times[time_index + 1]
            if not setting.is_stationary:
                # The march left the basis adapted to the first time, and not to the time that is read.
                basis.adapt(later)
            states_at_once = max(_PATHS_AT_ONCE // (paths * setting.extra_paths), 1)
            particles = []
            for block in np.array_split(states, math.ceil(len(states) / states_at_once)):
                draws = operator_from(block, time_index)(later)
                particles.append(population.read(draws))
            errors[_UNSETTLED] = unsettled + population.residual  # which reading may have raised
            return from_particles(np.concatenate(particles))

        return TransitionSolution(laws, lambda: from_particles(at_times[0]), errors, recorder.history(), count)


def _adapting_sweep(
    population: ParticlePopulation, operator: TransitionOperator, basis: TransitionBasis, lifetimes: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the backup for `fixed_point`: one sweep, which covers so many lifetimes. Early ones adapt the basis.

    To adapt is to choose, at each node of a mesh, how laws are interpolated (`MeshBasis.adapt`). That changes the
    operator, so it must stop before a fixed point can be reached.
    """
    elapsed_lifetimes = itertools.count(0, lifetimes)

    def sweep(_particles: np.ndarray) -> np.ndarray:
        particles = population.sweep(operator)  # the population holds the last particles itself
        if next(elapsed_lifetimes) < _ADAPTING_LIFETIMES:
            basis.adapt(particles)
        return particles

    return sweep


def _march_back(
    population: ParticlePopulation,
    operator_from: Callable[[np.ndarray, int], TransitionOperator],
    setting: TransitionSetting,
) -> list[Float[np.ndarray, "node particle"]]:
    """Backs the particles up from the last time. Returns those at each earlier time, from the first on."""
    last = len(setting.times) - 2
    backed_up = []
    for index in range(last, -1, -1):
        # The last transition ends every path, so it has its own operator. All earlier ones share the second operator,
        # unless the model changes in time.
        if index >= last - 1 or setting.problem.changes_in_time:
            operator = operator_from(setting.basis.points, index)
        particles = population.step_back(operator)
        setting.basis.adapt(particles)
        backed_up.append(particles)
    return backed_up[::-1]


@dataclasses.dataclass
class ParticlesOnAMesh:
    """The `GridMethod` of a flow, which is the same solve with a mesh as its basis.

    Attributes:
        on_transitions: That solve.
        declared: The sizes that the solver's class declares, by name.
        given_steps: The steps in a transition, if the user gave them.
        work: The task, with what it adds to the cost.
    """

    on_transitions: ParticlesOnTransitions
    declared: dict[str, Size]
    given_steps: int | None
    work: GridWork

    most_starts = 2**11
    uses_grid_steps = False

    @property
    def sizes(self) -> list[Size]:
        """The declared sizes, with first values that suit the task."""
        return [
            self.declared["nodes"]._replace(first=self._first_nodes()),
            self.declared["steps"]._replace(first=self._first_steps()),
            self.declared["particles"]._replace(first=self._first_particles(), grown=_grown_to_a_power_of_two),
        ]

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the cost of one solve, with that of reading it at the starts. The coefficients are empirical."""
        problem = self.work.task.problem
        plan = self.on_transitions.plan
        nodes = sizes.nodes**problem.dimension
        stencil = 4**problem.dimension  # the nodes that a cubic reads
        paths = sizes.particles * plan.paths  # from each node

        transitions = self._transitions_in_time() if problem.is_timed else 1
        simulations = transitions if problem.changes_in_time else 1
        sweeps = transitions if transitions > 1 else 1 + _USUAL_LIFETIMES / (plan.length * plan.per_sweep)
        moves_per_sweep = 1 if transitions == 1 else 4  # in time the particles go all the way to each target
        step_factor = self.work.in_time.step_factor  # which is above 1 if switches need steps of their own
        steps = sizes.steps * max(step_factor / transitions, 1)

        # These are nominal seconds for one state. Simulating its paths includes preparing their interpolation.
        simulating = paths * (steps * step_seconds(problem, Platen()) + 1e-7 + 4e-8 * stencil)
        sweeping = paths * (2e-8 + 2e-9 * stencil) + sizes.particles * plan.seconds * moves_per_sweep
        solving = nodes * (simulating * simulations + sweeps * sweeping) + 0.05
        reading = len(self.work.task.starts) * (simulating + 6 * sweeping)
        bytes_per_path = 150 + 12 * stencil
        return Cost(solving + reading, nodes * paths * bytes_per_path)

    def prepare(self, sizes: Sizes, plan: GridPlan) -> GridPlan:
        """Returns the grid's plan, which is all that the levels share."""
        return plan

    def solve(self, sizes: Sizes, grid: Grid, plan: GridPlan, report: OnProgress, /) -> GridSolution:
        """Solves on one level's grid."""
        setting = TransitionSetting(
            grid.problem,
            MeshBasis(grid),
            self._transition_times(grid, plan),
            is_stationary=grid.is_stationary,
            pays_terminal=grid.reaches_horizon,
            weights=_node_weights(plan, grid),
            starts=plan.starts,
            key=self.work.task.key,
        )
        solution = self.on_transitions.solve(sizes, setting)
        report(1.0)
        # A flow's mesh is too coarse for the linear equation by which the mean is checked.
        axes = grid.mesh.axes
        finer_nodes = min(8 * len(axes[0]), 800) if len(axes) == 1 else 64
        finer_grid, _ = plan.grid(finer_nodes, 4 * SLICES)
        return GridSolution(solution.laws, solution.errors, solution.diagnostics, sizes.particles, finer_grid)

    def _transition_times(self, grid: Grid, plan: GridPlan) -> Float[np.ndarray, " time"]:
        """Returns the times between which transitions run. They include any at which the task needs laws."""
        transition_plan = self.on_transitions.plan
        if grid.is_stationary:
            start = grid.kept_times[0]
            return np.array([start, start + transition_plan.length * _mean_lifetime(plan)])
        # Unless the task needs laws at given times, the grid keeps `SLICES` spans, which `per_horizon` must divide.
        stride = 1 if plan.is_timed else SLICES // transition_plan.per_horizon
        return grid.kept_times[::stride]

    def _transitions_in_time(self) -> int:
        """Returns the number of transitions in a row that span the time of a problem that is not stationary."""
        kept_times = self.work.task.kept
        return self.on_transitions.plan.per_horizon if kept_times is None else len(kept_times) - 1

    def _first_nodes(self) -> int:
        """Returns the number of nodes along each axis that is tried first."""
        problem = self.work.task.problem
        if problem.dimension == 2:
            return 16
        return 32 if problem.absorbers else 20

    def _first_particles(self) -> int:
        """Returns the power of two that is tried first. The error falls almost as one over the number of particles."""
        task = self.work.task
        # With no noise each law is one atom, which a few particles hold exactly.
        if not task.problem.is_random:
            return 8
        # The constant and the limits are empirical, and only choose where refinement begins. A mesh in two dimensions
        # has far more nodes, so its first run takes fewer particles, to stay cheap.
        wanted = np.clip(4 / task.tol / task.problem.dimension, 64, 1024)
        return 2 ** round(math.log2(wanted))

    def _first_steps(self) -> int:
        """Returns the number of steps in a transition that is tried first, which resolves the drift and the jumps."""
        task = self.work.task
        problem = task.problem
        # The rates of a traced model have no values yet, so 1 is only a placeholder.
        if self.given_steps or task.is_traced:
            return self.given_steps or 1
        rates = rates_at(problem, task.starts)
        if problem.horizon is None:
            lifetimes = self.on_transitions.plan.length
            # With no discount the lifetime is not known before the grid is planned, so the fewest steps are tried.
            duration = lifetimes / rates.discount if rates.discount > 0 else 0.0
            fewest = _STEPS_PER_LIFETIME * lifetimes
        else:
            duration = float(problem.horizon - problem.t0) / self._transitions_in_time()
            fewest = _STEPS_PER_HORIZON / self._transitions_in_time()
        steps_per_time = max(rates.drift / _LONGEST_STEP, rates.jumps / _MOST_JUMPS_PER_STEP)
        steps = np.clip(duration * steps_per_time, fewest, _MOST_FIRST_STEPS)
        return 4 * math.ceil(steps / 4)  # so that half as many are still whole pairs


def _mean_lifetime(plan: GridPlan) -> float:
    """Returns the discounted life of a path, which solves `(β - L) u = 1`, averaged over the states that paths visit.

    Unlike the life from the start, that average is not shortened by a start beside an ending.
    """
    chain = plan.pilot.chains()[0]
    visits = plan.pilot.visits[0]
    lifetimes = Factors().solve(chain.generator, chain.rate, np.ones(len(visits)))
    return float(visits @ lifetimes / visits.sum())


def _node_weights(plan: GridPlan, grid: Grid) -> Float[np.ndarray, " node"]:
    """Returns each node's share of the visits in the pilot run, over the least scale among the starts' laws.

    These are the `weights` of a `TransitionSetting`, by which the sweeps judge whether they have settled. The least
    scale makes that test strict enough for the narrowest law.
    """
    pilot = plan.pilot
    linear_interpolation = grid.mesh.interpolation(pilot.grid.mesh.points, 2)
    visits = pilot.visits.sum(0) @ linear_interpolation
    return visits / visits.sum() / pilot.scales.min()


def _grown_to_a_power_of_two(count: int, factor: float) -> int:
    """Returns the power of two that is nearest to so many times the count, since Sobol points are most even then."""
    return 2 ** math.ceil(math.log2(even(count * factor)) - 0.5)
