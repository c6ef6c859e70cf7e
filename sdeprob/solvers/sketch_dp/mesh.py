"""Sketch-DP on a mesh: a sketch at each node, backed up through the Markov chain that stands for the generator."""

import dataclasses
import math

import numpy as np
from scipy import sparse

from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import ErrorSource
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.chain import Chain
from sdeprob.pde.marching import SLICES, Grid, means
from sdeprob.pde.payouts import Ending
from sdeprob.pde.planning import GridPlan
from sdeprob.pde.ranges import Annuity, Range, accrual, has_one_return, return_range
from sdeprob.pde.semigroup import exponential, spread_over_step
from sdeprob.solvers.grid_estimator import GridWork
from sdeprob.solvers.grid_solution import GridSolution
from sdeprob.solvers.iteration import fixed_point
from sdeprob.solvers.sketch_dp.diagnostics import Sketch
from sdeprob.solvers.sketch_dp.features import Features, Sigmoid
from sdeprob.solvers.sketch_dp.sizing import feature_size, space_on
from sdeprob.solvers.sketch_dp.space import SketchSpace, focused
from sdeprob.solvers.sketch_dp.sweeps import Backup, JumpSeries, applied, relative_change, swept

_SETTLED = 2e-5
_LIFETIMES = 7  # that sweeps typically take to settle


@dataclasses.dataclass
class SketchesOnAMesh:
    """The `GridMethod` of Sketch-DP. Its levels share the range of returns, and the lifetime of a path."""

    family: Features
    declared: dict[str, Size]
    work: GridWork

    most_starts = 2**17
    uses_grid_steps = True

    @property
    def sizes(self) -> list[Size]:
        nodes = self.declared["nodes"]
        if self.work.task.problem.dimension > 1:
            nodes = nodes._replace(first=30)
        return [nodes, feature_size(self.family, expects_atoms=False), self.declared["steps"]]

    def cost(self, sizes: Sizes) -> Cost:
        problem = self.work.task.problem
        size = sizes.features + 1
        steps = sizes.steps * self.work.in_time[0]
        nodes = sizes.nodes**problem.dimension
        setups = steps if problem.changes_in_time else 1
        sweeps = steps * (1 if problem.is_timed else _LIFETIMES)
        setup = 5e-3 + 2e-10 * nodes**3 + nodes * size**2 * (5e-8 + 5e-10 * size)
        seconds = setups * setup + sweeps * nodes * size * (3e-11 * nodes + 7e-10 * size) + 0.1
        landings, terms = self.work.jump_terms(sizes.nodes)
        seconds += 2e-6 * landings * setups + 5e-10 * max(
            sweeps, sweeps * self.work.paying_jumps / steps
        ) * terms * nodes * size * (nodes + size)
        return Cost(seconds + 6e-9 * size**3 * len(self.work.task.starts), 8 * (6 * nodes**2 + 5 * nodes * size**2))

    def prepare(self, sizes: Sizes, plan: GridPlan) -> tuple[Range, float]:
        problem = self.work.task.problem
        pilot = plan.pilot
        grid = plan.grid(min(sizes.nodes, 32 if problem.dimension == 1 else 18), SLICES)[0]
        span = return_range(pilot, grid, plan.starts, Annuity())
        if span.low == span.high or not problem.is_random:
            reach = np.ptp(pilot.moments.mean) + abs(pilot.moments.mean).max() or 1.0
            return span._replace(low=-2 * reach, high=2 * reach), pilot.lifetime
        trial = dataclasses.replace(self, family=Sigmoid())
        laws = trial.solve(Sizes(features=40, steps=SLICES), grid, (span, pilot.lifetime), no_progress).laws
        return focused(span, laws(plan.starts[:: len(plan.starts) // 16 + 1], 0)), pilot.lifetime

    def solve(self, sizes: Sizes, grid: Grid, shared: tuple[Range, float], report: OnProgress) -> GridSolution:
        space = space_on(shared[0], self.family, sizes.features)
        steps = sizes.steps
        if grid.is_stationary:
            embeddings, matrices, residual, unsettled = _stationary(grid, space, shared[1] / steps, steps)
        else:
            (embeddings, matrices, residual) = _marched(grid, space)
            unsettled = 0.0
        report(1.0)
        is_certain = not grid.problem.is_random or has_one_return(grid)

        def laws(points: np.ndarray, time: int) -> QuantileFunction:
            at_points = np.nan_to_num(grid.interpolation(points) @ embeddings[time], posinf=0, neginf=0)
            return point_masses(at_points @ space.readout) if is_certain else space.imputed(at_points)

        sketch = Sketch(space.features, grid.mesh.points, embeddings[0], matrices, space.readout, residual)
        return GridSolution(laws, {ErrorSource("sweeps"): 10 * unsettled if unsettled < 1 else np.inf}, sketch)


def _stationary(
    grid: Grid, space: SketchSpace, length: float, steps: int
) -> tuple[np.ndarray, np.ndarray, float, float]:
    """The halves of two steps in a row are taken as one. Starting at the means halves the sweeps."""
    chain = grid.chain(grid.times[0])
    (whole, residual) = _matrices(chain, space, length)
    (half, _) = _matrices(chain, space, length / 2)
    backup = Backup(whole, *_transition_terms(chain, space, length))
    embeddings, unsettled = fixed_point(
        backup.repeated(steps), space.at(means(grid)[0]), relative_change, _SETTLED, 1.0
    )
    return np.asarray(swept(backup._replace(matrices=half), embeddings, 1))[None], whole, residual, unsettled


def _marched(grid: Grid, space: SketchSpace) -> tuple[np.ndarray, np.ndarray, float]:
    embeddings = _paid(grid.final(), space)
    kept = [embeddings]
    wanted = set(grid.kept_times)
    residual = 0.0
    built = None
    for late, early, length in grid.steps():
        if length and built != (key := (grid.chain_time((late + early) / 2), length)):
            chain = grid.chain(key[0])
            built = key
            half, error = _matrices(chain, space, length / 2)
            backup = Backup(half, *_transition_terms(chain, space, length))
            residual = max(residual, error)
        embeddings = np.asarray(swept(backup, applied(half, embeddings), 1)) if length else embeddings
        if early in wanted:
            kept.append(embeddings)
    return np.array(kept[::-1]), half @ half, residual


def _matrices(chain: Chain, space: SketchSpace, length: float) -> tuple[np.ndarray, float]:
    return space.matrices(*accrual(chain.reward, chain.rate, length * chain.is_free))


def _transition_terms(
    chain: Chain, space: SketchSpace, length: float
) -> tuple[np.ndarray, np.ndarray, JumpSeries | None]:
    endings = [*chain.endings, Ending.unpaid(chain.lost)]
    paid = sum(_paid(spread_over_step(ending, chain, 0.0, length, Annuity()), space) for ending in endings)
    if chain.payments is None:
        return *exponential(chain.generator, np.asarray(paid), length), None
    links, chances, amounts = chain.payments
    leaving = (chain.generator - chain.unpaid).sum(1)
    parts = max(math.ceil(length * leaving.max()), 1)
    matrices = np.array([space.expected_matrix(amounts[row > 0], row[row > 0], 1.0)[0] for row in chances])
    jumps = JumpSeries(links.toarray() * length / 2 / parts, matrices, leaving * length / 2 / parts, parts)
    return *exponential(chain.unpaid + sparse.diags_array(leaving), np.asarray(paid), length), jumps


def _paid(ending: Ending, space: SketchSpace) -> np.ndarray:
    return ending.weights @ space.embedded(rebinned(ending.laws, max(2**12 // len(ending.laws.low), 32)))
