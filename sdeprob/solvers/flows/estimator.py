"""A particle flow on a mesh, backed up through simulated transitions."""

import math
from typing import TYPE_CHECKING

import numpy as np

from sdeprob.grid.marching import SLICES, Factors, Grid
from sdeprob.grid.planning import GridPlan
from sdeprob.refinement import OnProgress
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.bellman.basis import MeshBasis
from sdeprob.solvers.bellman.operators import Transitioning
from sdeprob.solvers.flows.transitions import through_transitions
from sdeprob.solvers.gridded.estimator import GridEstimator
from sdeprob.solvers.gridded.solution import GridSolution
from sdeprob.solvers.halving import Cost

if TYPE_CHECKING:
    from sdeprob.solvers.flows.solver import ParticleSolver

_USUAL_LIFETIMES = 12  # that a flow takes to settle


class FlowEstimator(GridEstimator["ParticleSolver", GridPlan]):
    most_starts, uses_grid_steps = 2**11, False

    def first_sizes(self) -> dict[str, int | None]:
        problem = self.task.problem
        particles = 2 ** round(math.log2(np.clip(4 / self.task.tol / problem.dimension, 64, 1024)))
        nodes = 16 if problem.dimension == 2 else 32 if problem.absorbers else 20
        return {"nodes": nodes, "particles": particles if problem.is_random else 8, "steps": self._first_steps()}

    def grown(self, name: str, count: int, factor: float) -> int:
        """Sobol points are most even in powers of two."""
        wanted = super().grown(name, count, factor)
        return 2 ** math.ceil(math.log2(wanted) - 0.5) if name == "particles" else wanted

    def cost(self, solver: "ParticleSolver") -> Cost:
        problem, particles, schedule = self.task.problem, solver.particles or 0, solver._transition_plan
        nodes, paths, stencil = (
            (solver.nodes or 0) ** problem.dimension,
            particles * schedule.paths,
            4**problem.dimension,
        )
        transitions = self._transitions() if problem.is_timed else 1
        sweeps = transitions if transitions > 1 else 1 + _USUAL_LIFETIMES / (schedule.length * schedule.per_sweep)
        steps = (solver.steps or 0) * max(self.in_time[0] / transitions, 1)
        simulating = paths * (steps * step_seconds(problem, Platen()) + 1e-7 + 4e-8 * stencil)
        sweeping = paths * (2e-8 + 2e-9 * stencil) + particles * schedule.seconds * (1 if transitions == 1 else 4)
        seconds = nodes * (simulating * (transitions if problem.changes_in_time else 1) + sweeps * sweeping) + 0.05
        return Cost(seconds + len(self.task.starts) * (simulating + 6 * sweeping), nodes * paths * (150 + 12 * stencil))

    def prepare(self, solver: "ParticleSolver", plan: GridPlan) -> GridPlan:
        return plan

    def solve_on(self, solver: "ParticleSolver", grid: Grid, plan: GridPlan, report: OnProgress) -> GridSolution:
        schedule, count, basis = solver._transition_plan, solver.particles or 0, MeshBasis(grid)
        times = grid.kept_times[:: 1 if plan.is_timed else SLICES // schedule.per_horizon]
        if grid.is_stationary:
            times = np.r_[times, times + schedule.length * _lifetime(plan)]

        setting = Transitioning(
            grid.problem,
            basis,
            times,
            grid.is_stationary,
            grid.reaches_horizon,
            _weights(plan, grid),
            plan.starts,
            self.task.key,
        )
        laws, errors, history = through_transitions(solver, setting)
        report(1.0)
        finer = plan.grid(min(8 * len(grid.mesh.axes[0]), 800) if len(grid.mesh.axes) == 1 else 64, 4 * SLICES)[0]
        return GridSolution(laws, errors, history, count, finer)

    def _transitions(self) -> int:
        return self.given._transition_plan.per_horizon if self.task.kept is None else len(self.task.kept) - 1

    def _first_steps(self) -> int:
        task, problem, lifetimes = self.task, self.task.problem, self.given._transition_plan.length
        if self.given.steps or task.is_traced:
            return self.given.steps or 1
        rates = rates_at(problem, task.starts)
        length, least = lifetimes / rates.discount if rates.discount > 0 else 0.0, 32 * lifetimes
        if problem.horizon is not None:
            length, least = float(problem.horizon - problem.t0) / self._transitions(), 48 / self._transitions()
        return 4 * math.ceil(np.clip(length * max(rates.drift / 0.15, rates.jumps / 4), least, 256) / 4)


def _lifetime(plan: GridPlan) -> float:
    """The mean over the states that paths visit, which a start beside an ending does not shorten."""
    chain, visits = plan.pilot.chains()[0], plan.pilot.visits[0]
    return float(visits @ Factors().solve(chain.generator, chain.rate, np.ones(len(visits))) / visits.sum())


def _weights(plan: GridPlan, grid: Grid) -> np.ndarray:
    """Each node's share of the visits, over the scale of the starts' laws."""
    pilot = plan.pilot
    visits = pilot.visits.sum(0) @ grid.mesh.interpolation(pilot.grid.mesh.points, 2)
    return visits / visits.sum() / pilot.scales.min()
