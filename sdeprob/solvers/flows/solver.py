"""What the particle flows share: their sizes, their hops, and the iteration to a fixed point."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from sdeprob.arrays import Array, middle_levels, whole_number
from sdeprob.errors import SolverError
from sdeprob.grid.marching import SLICES, Factors, Grid
from sdeprob.grid.planning import GridPlan
from sdeprob.grid.transitions import Transitions, simulate_transitions
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.paths.chunks import step_seconds
from sdeprob.paths.scheme import Platen
from sdeprob.paths.time_scales import rates_at
from sdeprob.solvers.base import OnProgress, Task
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.particles import Cloud, Lookup, as_laws
from sdeprob.solvers.gridded import Found, GridSolver
from sdeprob.solvers.ladder import Cost, Size

_SETTLED = 1e-4
_MOST_LIFETIMES, _USUAL_LIFETIMES = 80, 12
_CHOOSING = 5  # lifetimes, after which the way to interpolate stays fixed, so that it cannot cycle
_PATHS_AT_ONCE = 2**20


class Flow(Protocol):
    """Moves the particles of all nodes. `lag` is the furthest that it has stopped short of a target."""

    lag: float

    def use(self, hops: Transitions) -> None:
        """Take the hops from the nodes."""

    def sweep(self, mixes: np.ndarray) -> np.ndarray:
        """Go through the hops once, towards a fixed point."""

    def step_back(self, mixes: np.ndarray, final: np.ndarray | None) -> np.ndarray:
        """Move to one hop earlier in time. `final` holds the returns of the hops, if they are the last."""

    def read(self, returns: np.ndarray) -> np.ndarray:
        """The particles at other states, from the returns of their hops."""


class Prepared(NamedTuple):
    survey: GridPlan
    key: Array
    lifetime: float


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ParticleSolver(GridSolver):
    particles: int | None = None
    steps: int | None = None
    initial: Any = None

    _HOP: ClassVar[float]  # its length, in lifetimes
    _HOPS_IN_A_SWEEP: ClassVar[int]
    _HOPS_TO_THE_HORIZON: ClassVar[int]
    _PATHS_EACH: ClassVar[int]  # for each particle
    _SECONDS_EACH: ClassVar[float]  # to move one particle through one sweep

    _SIZES = (
        Size("particles", "particles", 0.8, 2, 1),
        Size("steps", "time step", 1.5, 1),
        Size("nodes", "mesh", 2.5, 8, 0.35),
    )
    _FINE_IN_TIME = False
    _MOST_STARTS = 2**11
    _DEAD_ENDS: ClassVar[Mapping[str, str]] = {
        **GridSolver._DEAD_ENDS,
        "flow": "The particles had not settled: the return fades too slowly. Give a horizon or more discount.",
    }

    @abc.abstractmethod
    def _flow(self, grid: Grid, particles: np.ndarray, recorder: Recorder) -> Flow: ...

    def __post_init__(self) -> None:
        self._check(whole_number, "nodes", least=8)
        self._check(whole_number, "particles", least=4)
        self._check(whole_number, "steps")
        self._check(_initial_returns, "initial")

    def _first_sizes(self, task: Task) -> dict[str, Any]:
        problem = task.problem
        particles = (
            2 ** round(math.log2(np.clip(4 / task.tol / problem.dimension, 64, 1024))) if problem.is_random else 8
        )
        nodes = 16 if problem.dimension == 2 else 32 if problem.absorbers else 20
        return {"nodes": nodes, "particles": particles, "steps": self._first_steps(task)}

    def _first_steps(self, task: Task) -> int:
        if self.steps or task.is_traced:
            return self.steps or 1
        problem, rates = task.problem, rates_at(task.problem, task.starts)
        length = self._HOP / rates.discount if rates.discount > 0 else 0.0
        if problem.horizon is not None:
            length = float(problem.horizon - problem.t0) / self._hops(task)
        least = 32 * self._HOP if problem.horizon is None else 48 / self._hops(task)
        return 4 * math.ceil(np.clip(length * max(rates.drift / 0.15, rates.jumps / 4), least, 256) / 4)

    def _grown(self, name: str, factor: float) -> int:
        """Sobol points are most even in powers of two."""
        wanted = super()._grown(name, factor)
        return 2 ** math.ceil(math.log2(wanted) - 0.5) if name == "particles" else wanted

    def _hops(self, task: Task) -> int:
        return self._HOPS_TO_THE_HORIZON if task.kept is None else len(task.kept) - 1

    def _cost(self, task: Task) -> Cost:
        problem, particles = task.problem, self.particles or 0
        nodes, paths, stencil = (
            (self.nodes or 0) ** problem.dimension,
            particles * self._PATHS_EACH,
            4**problem.dimension,
        )
        hops = self._hops(task) if problem.is_timed else 1
        sweeps = hops if hops > 1 else 1 + _USUAL_LIFETIMES / (self._HOP * self._HOPS_IN_A_SWEEP)
        steps = (self.steps or 0) * max(self._in_time(task)[0] / hops, 1)
        hopping = paths * (steps * step_seconds(problem, Platen()) + 1e-7 + 4e-8 * stencil)
        sweeping = paths * (2e-8 + 2e-9 * stencil) + particles * self._SECONDS_EACH * (1 if hops == 1 else 4)
        seconds = nodes * (hopping * (hops if problem.changes_in_time else 1) + sweeps * sweeping) + 0.05
        return Cost(seconds + len(task.starts) * (hopping + 6 * sweeping), nodes * paths * (150 + 12 * stencil))

    def _grid(self, survey: GridPlan) -> tuple[Grid, float]:
        return survey.grid(self.nodes or 0, 2 * SLICES)

    def _prepare(self, survey: GridPlan, task: Task) -> Prepared:
        """The lifetime is that of the paths under way, which a start beside an ending does not shorten."""
        chain, visits = survey.pilot.chains()[0], survey.pilot.visits[0]
        if not survey.pilot.grid.is_stationary:
            return Prepared(survey, task.key, math.inf)
        lifetimes = Factors().solve(chain.generator, chain.rate, np.ones(len(visits)))
        return Prepared(survey, task.key, float(visits @ lifetimes / visits.sum()))

    def _solve(self, grid: Grid, prepared: Prepared, report: OnProgress) -> Found:
        survey, points, count = prepared.survey, grid.mesh.points, self.particles or 0
        times = grid.kept_times[:: 1 if survey.is_timed else SLICES // self._HOPS_TO_THE_HORIZON]
        if grid.is_stationary:
            times = np.r_[times, times + self._HOP * prepared.lifetime]

        def hops_from(states: np.ndarray, index: int) -> Transitions:
            sizes = (count * self._PATHS_EACH, self.steps or 1)
            return simulate_transitions(grid.problem, states, times[index : index + 2], *sizes, prepared.key)

        first = np.tile(np.quantile(self.initial or 0.0, middle_levels(count)), (len(points), 1))
        recorder = Recorder(points, _weights(survey, grid), survey.starts, first)
        flow, cloud = self._flow(grid, first, recorder), Cloud.on(grid.mesh, first)
        later: list[Cloud | None] = [None]  # at the end of each hop
        unsettled = 0.0
        if grid.is_stationary:
            flow.use(hops_from(points, 0))
            later[0], unsettled = self._settled(grid, flow, cloud, recorder)
        for index in () if grid.is_stationary else range(len(times) - 2, -1, -1):
            if later[0] is None or grid.is_changing:
                flow.use(hops := hops_from(points, index))
            cloud = Cloud.on(grid.mesh, flow.step_back(cloud.mixes, None if later[0] else _final(grid, hops)))
            later[:0] = [cloud] if index else []
        report(1.0)
        errors = {"flow": unsettled + flow.lag}

        def solution(states: np.ndarray, time: int) -> QuantileFunction:
            parts, ahead = [], later[time]
            for block in np.array_split(states, -(-len(states) // max(_PATHS_AT_ONCE // count // self._PATHS_EACH, 1))):
                hops = hops_from(block, time)
                parts.append(flow.read(Lookup(grid, hops)(ahead) if ahead else _final(grid, hops)))
            errors["flow"] = unsettled + flow.lag
            return as_laws(np.concatenate(parts))

        finer = survey.grid(min(8 * len(grid.mesh.axes[0]), 800) if len(grid.mesh.axes) == 1 else 64, 4 * SLICES)[0]
        return Found(solution, errors, recorder.history(), count, finer)

    def _settled(self, grid: Grid, flow: Flow, cloud: Cloud, recorder: Recorder) -> tuple[Cloud, float]:
        """The fixed point, and how far from it the particles may still be."""
        length, last, unsettled = self._HOP * self._HOPS_IN_A_SWEEP, math.inf, math.inf
        for elapsed in np.arange(0, _MOST_LIFETIMES, length):
            particles = flow.sweep(cloud.mixes)
            change = recorder.distance(particles, cloud.particles)
            cloud = Cloud.on(grid.mesh, particles) if elapsed < _CHOOSING else cloud._replace(particles=particles)
            fading = np.clip(change / (last or math.inf), math.exp(-length), 0.99)
            last, unsettled = change, float(change * fading / (1 - fading))
            if unsettled < _SETTLED and elapsed >= _CHOOSING:
                break
        return cloud, unsettled


def _final(grid: Grid, hops: Transitions) -> np.ndarray:
    returns = hops.final() if grid.reaches_horizon else hops.gain
    if not np.isfinite(returns).all():
        raise SolverError("terminal_reward is not finite where a path from the grid ended: check it, or raise steps.")
    return returns


def _weights(survey: GridPlan, grid: Grid) -> np.ndarray:
    """Each node's share of the visits, over the scale of the starts' laws."""
    pilot = survey.pilot
    visits = pilot.visits.sum(0) @ grid.mesh.interpolation(pilot.grid.mesh.points, 2)
    return visits / visits.sum() / pilot.scales.min()


def _initial_returns(name: str, value: Any) -> tuple[float, ...]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite return, or a list of them; got {value!r}.")
    return tuple(np.ravel(array).astype(float).tolist())
