"""A particle flow that is backed up through simulated transitions, on any basis."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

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
from sdeprob.solvers.bellman.transitions.bases import MeshBasis
from sdeprob.solvers.bellman.transitions.operator import (
    TransitionOperator,
    TransitionPlan,
    TransitionSetting,
    TransitionSolution,
)
from sdeprob.solvers.flows.flow import Flow
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.grid_estimator import GridWork
from sdeprob.solvers.grid_solution import GridSolution
from sdeprob.solvers.iteration import fixed_point

_SETTLED = 1e-4
_USUAL_LIFETIMES = 12  # that a flow takes to settle
_ADAPTING = 5  # lifetimes, after which the basis stays fixed, so that it cannot cycle
_PATHS_AT_ONCE = 2**20
_FLOW = ErrorSource(
    "flow", advice="The particles had not settled: the return fades too slowly. Give a horizon or more discount."
)


class ParticlesOnTransitions(NamedTuple):
    """The `TransitionMethod` of a flow. `initial` are the returns whose quantiles are the first particles."""

    flow: Flow
    initial: tuple[float, ...] | None

    @property
    def plan(self) -> TransitionPlan:
        return self.flow.transitions

    @property
    def size(self) -> Size:
        return Size("particles", 64, 0.8, 4, 1.0)

    def solve(
        self, sizes: Sizes, setting: TransitionSetting, typical: QuantileFunction | None = None
    ) -> TransitionSolution:
        plan = self.plan
        count = sizes.particles
        basis = setting.basis

        def operator(states: np.ndarray, index: int) -> TransitionOperator:
            return TransitionOperator(basis, setting.simulated(states, index, count * plan.paths, sizes.steps))

        first = np.tile(np.quantile(self.initial or 0.0, middle_levels(count)), (len(basis.points), 1))
        recorder = Recorder(basis.points, setting.weights, setting.starts, first)
        population = self.flow.population(first, recorder)
        last = len(setting.times) - 2
        # at the end of each transition
        backup = operator(basis.points, last)
        later = [first]
        unsettled = 0.0
        if setting.is_stationary:
            lifetimes = plan.length * plan.per_sweep
            elapsed = itertools.count(0, lifetimes)

            def sweep(_: np.ndarray) -> np.ndarray:
                particles = population.sweep(backup)
                if next(elapsed) < _ADAPTING:
                    basis.adapt(particles)
                return particles

            later[0], unsettled = fixed_point(sweep, first, recorder.distance, _SETTLED, lifetimes, _ADAPTING)
        for index in () if setting.is_stationary else range(last, -1, -1):
            if index == last - 1 or (index < last and setting.problem.changes_in_time):
                backup = operator(basis.points, index)
            basis.adapt(particles := population.step_back(backup))
            later[:0] = [particles] if index else []
        errors = {_FLOW: unsettled + population.residual}

        def laws(states: np.ndarray, time: int) -> QuantileFunction:
            if not setting.is_stationary:
                basis.adapt(later[time])
            blocks = np.array_split(
                states, -(-len(states) // max(_PATHS_AT_ONCE // count // plan.paths // setting.extra_paths, 1))
            )
            particles = np.concatenate([population.read(operator(block, time)(later[time])) for block in blocks])
            errors[_FLOW] = unsettled + population.residual
            return from_particles(particles)

        return TransitionSolution(laws, errors, recorder.history(), count)


@dataclasses.dataclass
class ParticlesOnAMesh:
    """The `GridMethod` of a flow, which is the same solve with a mesh as its basis. Its levels share the plan."""

    on_transitions: ParticlesOnTransitions
    declared: dict[str, Size]
    given_steps: int | None
    work: GridWork

    most_starts = 2**11
    uses_grid_steps = False

    @property
    def sizes(self) -> list[Size]:
        task = self.work.task
        problem = task.problem
        particles = 2 ** round(math.log2(np.clip(4 / task.tol / problem.dimension, 64, 1024)))
        nodes = 16 if problem.dimension == 2 else 32 if problem.absorbers else 20
        return [
            self.declared["nodes"]._replace(first=nodes),
            self.declared["steps"]._replace(first=self._first_steps()),
            self.declared["particles"]._replace(first=particles if problem.is_random else 8, grown=_power_of_two),
        ]

    def cost(self, sizes: Sizes) -> Cost:
        problem = self.work.task.problem
        particles = sizes.particles
        schedule = self.on_transitions.plan
        nodes = sizes.nodes**problem.dimension
        paths = particles * schedule.paths
        stencil = 4**problem.dimension
        transitions = self._transitions() if problem.is_timed else 1
        sweeps = transitions if transitions > 1 else 1 + _USUAL_LIFETIMES / (schedule.length * schedule.per_sweep)
        steps = sizes.steps * max(self.work.in_time[0] / transitions, 1)
        simulating = paths * (steps * step_seconds(problem, Platen()) + 1e-7 + 4e-8 * stencil)
        sweeping = paths * (2e-8 + 2e-9 * stencil) + particles * schedule.seconds * (1 if transitions == 1 else 4)
        seconds = nodes * (simulating * (transitions if problem.changes_in_time else 1) + sweeps * sweeping) + 0.05
        return Cost(
            seconds + len(self.work.task.starts) * (simulating + 6 * sweeping), nodes * paths * (150 + 12 * stencil)
        )

    def prepare(self, sizes: Sizes, plan: GridPlan) -> GridPlan:
        return plan

    def solve(self, sizes: Sizes, grid: Grid, plan: GridPlan, report: OnProgress, /) -> GridSolution:
        schedule = self.on_transitions.plan
        count = sizes.particles
        basis = MeshBasis(grid)
        times = grid.kept_times[:: 1 if plan.is_timed else SLICES // schedule.per_horizon]
        if grid.is_stationary:
            times = np.r_[times, times + schedule.length * _lifetime(plan)]

        setting = TransitionSetting(
            grid.problem,
            basis,
            times,
            grid.is_stationary,
            grid.reaches_horizon,
            _weights(plan, grid),
            plan.starts,
            self.work.task.key,
        )
        laws, errors, history, _ = self.on_transitions.solve(sizes, setting)
        report(1.0)
        finer = plan.grid(min(8 * len(grid.mesh.axes[0]), 800) if len(grid.mesh.axes) == 1 else 64, 4 * SLICES)[0]
        return GridSolution(laws, errors, history, count, finer)

    def _transitions(self) -> int:
        return self.on_transitions.plan.per_horizon if self.work.task.kept is None else len(self.work.task.kept) - 1

    def _first_steps(self) -> int:
        task = self.work.task
        problem = self.work.task.problem
        lifetimes = self.on_transitions.plan.length
        if self.given_steps or task.is_traced:
            return self.given_steps or 1
        rates = rates_at(problem, task.starts)
        length = lifetimes / rates.discount if rates.discount > 0 else 0.0
        least = 32 * lifetimes
        if problem.horizon is not None:
            length = float(problem.horizon - problem.t0) / self._transitions()
            least = 48 / self._transitions()
        return 4 * math.ceil(np.clip(length * max(rates.drift / 0.15, rates.jumps / 4), least, 256) / 4)


def _lifetime(plan: GridPlan) -> float:
    """The mean over the states that paths visit, which a start beside an ending does not shorten."""
    chain = plan.pilot.chains()[0]
    visits = plan.pilot.visits[0]
    return float(visits @ Factors().solve(chain.generator, chain.rate, np.ones(len(visits))) / visits.sum())


def _weights(plan: GridPlan, grid: Grid) -> np.ndarray:
    """Each node's share of the visits, over the scale of the starts' laws."""
    pilot = plan.pilot
    visits = pilot.visits.sum(0) @ grid.mesh.interpolation(pilot.grid.mesh.points, 2)
    return visits / visits.sum() / pilot.scales.min()


def _power_of_two(count: int, factor: float) -> int:
    """Returns the nearest one to so many times the count, since Sobol points are most even in powers of two."""
    return 2 ** math.ceil(math.log2(even(count * factor)) - 0.5)
