"""Sketch-DP on a mesh: a sketch at each node, backed up through the Markov chain that stands for the SDE there.

A step of length `h` is split symmetrically (Strang splitting). The state stands still for half the step, while it earns
its reward and is discounted. It then takes the chain's exact transition `exp(h L)`, and stands still for the other
half:

    U ← B(h/2) (exp(h L) B(h/2) U + ended).

A stationary problem repeats that step until it settles, and any other marches back in time. `grid_estimator.py` runs
it.
"""

import dataclasses
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from sdeprob._runtime.progress import OnProgress, no_progress
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.chain import Chain
from sdeprob.pde.jump_operator import JumpPayments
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
from sdeprob.solvers.sketch_dp.space import SketchSpace, feature_size, focused, imputation_seconds, trial_starts
from sdeprob.solvers.sketch_dp.sweeps import (
    SETTLED,
    JumpSeries,
    SketchBackup,
    applied,
    errors_of_stopping,
    relative_change,
    swept,
    zeroed_if_diverged,
)

_FIRST_NODES_IN_A_PLANE = 30  # along each of the two axes
_USUAL_LIFETIMES = 7  # that sweeps cover before they settle, for the cost
_TRIAL_FEATURES = 40  # the sigmoids of the solve that finds where the laws lie
_TRIAL_NODES = {1: 32, 2: 18}  # along each axis of its mesh, by the dimension
_PAYMENT_CELLS = 2**12  # are shared among the laws of one ending's payments, when those are embedded
_FEWEST_PAYMENT_CELLS = 32  # of one such law


class _SharedByLevels(NamedTuple):
    """The range on which every level places its features, and the mean discounted life of a path."""

    span: Range
    lifetime: float


class _NodeSketches(NamedTuple):
    """The outcome of the sweeps on one grid.

    Attributes:
        embeddings: Those at each of the grid's kept times.
        matrices: Each node's Bellman matrix of a whole step, at the first time.
        residual: The largest residual of the regressions for the matrices.
        unsettled: The distance of the embeddings from their fixed point, which is 0 after a march in time.
    """

    embeddings: Float[np.ndarray, "kept node feature"]
    matrices: Float[np.ndarray, "node feature feature"]
    residual: float
    unsettled: float


@dataclasses.dataclass
class SketchesOnAMesh:
    """The `GridMethod` of Sketch-DP.

    Attributes:
        declared: The sizes that `SketchDP` declares, by name.
    """

    family: Features
    declared: dict[str, Size]
    work: GridWork

    most_starts = 2**17
    uses_grid_steps = True

    @property
    def sizes(self) -> list[Size]:
        """The nodes, the features and the steps. In a stationary problem the steps are those of one lifetime."""
        nodes = self.declared["nodes"]
        if self.work.task.problem.dimension > 1:
            nodes = nodes._replace(first=_FIRST_NODES_IN_A_PLANE)
        return [nodes, feature_size(self.family, expects_atoms=False), self.declared["steps"]]

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one solve, whose transitions are dense. The coefficients are empirical."""
        task = self.work.task
        problem = task.problem
        size = sizes.features + 1
        nodes = sizes.nodes**problem.dimension
        steps = sizes.steps * self.work.in_time.step_factor
        # A *backup* is the operator of one step, and a *sweep* applies it once. One backup serves all the steps, unless
        # the model changes in time. In a stationary problem, `steps` is for one lifetime.
        backups = steps if problem.changes_in_time else 1
        sweeps = steps if problem.is_timed else steps * _USUAL_LIFETIMES
        landings, terms = self.work.jump_terms(sizes.nodes)

        # Building a backup takes a matrix exponential, a Bellman matrix for each node, and the jumps' operator.
        building = backups * (5e-3 + 2e-10 * nodes**3 + nodes * size**2 * (5e-8 + 5e-10 * size) + 2e-6 * landings)
        sweeping = sweeps * nodes * size * (3e-11 * nodes + 7e-10 * size)
        # `JumpSeries` divides a step into parts, which are counted here as one for each paying jump, and at least one.
        jump_parts = sweeps * max(self.work.paying_jumps / steps, 1)
        jumping = 5e-10 * jump_parts * terms * nodes * size * (nodes + size)
        seconds = 0.1 + building + sweeping + jumping + imputation_seconds(size, len(task.starts))
        # The bytes are those of a few dense transition matrices, and of a few Bellman matrices for each node.
        return Cost(seconds, 8 * (6 * nodes**2 + 5 * nodes * size**2))

    def prepare(self, sizes: Sizes, plan: GridPlan) -> _SharedByLevels:
        """Returns a range that covers every node's law, graded towards the laws that a coarse solve finds."""
        problem = self.work.task.problem
        pilot = plan.pilot
        grid, _ = plan.grid(min(sizes.nodes, _TRIAL_NODES[problem.dimension]), SLICES)
        span = return_range(pilot, grid, plan.starts, Annuity())
        if span.low == span.high or not problem.is_random:
            # A return that is certain needs only the readout, for which any range that holds all the means will do.
            reach = (np.ptp(pilot.moments.mean) + abs(pilot.moments.mean).max()) or 1.0
            return _SharedByLevels(span._replace(low=-2 * reach, high=2 * reach), pilot.lifetime)

        with_sigmoids = dataclasses.replace(self, family=Sigmoid())
        trial_sizes = Sizes(features=_TRIAL_FEATURES, steps=SLICES)
        trial = with_sigmoids.solve(trial_sizes, grid, _SharedByLevels(span, pilot.lifetime), no_progress)
        return _SharedByLevels(focused(span, trial.laws(trial_starts(plan.starts), 0)), pilot.lifetime)

    def solve(self, sizes: Sizes, grid: Grid, shared: _SharedByLevels, report: OnProgress) -> GridSolution:
        """Solves for the embeddings at the nodes. At any other point, a law is imputed from an interpolated one."""
        space = SketchSpace.on(shared.span, self.family, sizes.features)
        if grid.is_stationary:
            solved = _swept_until_settled(grid, space, shared.lifetime, sizes.steps)
        else:
            solved = _marched_back(grid, space)
        report(1.0)
        is_certain = not grid.problem.is_random or has_one_return(grid)

        def laws_at(points: Float[np.ndarray, "point d"], time: int) -> QuantileFunction:
            embeddings = zeroed_if_diverged(grid.interpolation(points) @ solved.embeddings[time])
            return point_masses(embeddings @ space.readout) if is_certain else space.imputed(embeddings)

        diagnostics = Sketch(
            space.features, grid.mesh.points, solved.embeddings[0], solved.matrices, space.readout, solved.residual
        )
        return GridSolution(laws_at, errors_of_stopping(solved.unsettled), diagnostics)


def _swept_until_settled(grid: Grid, space: SketchSpace, lifetime: float, steps: int) -> _NodeSketches:
    """Solves a stationary problem, with so many steps in each lifetime.

    The half steps between two transitions are taken as one whole step, so only the very last sweep ends with a half.
    """
    chain = grid.chain(grid.times[0])
    length = lifetime / steps
    whole_step, residual = _matrices(chain, space, length)
    half_step, _ = _matrices(chain, space, length / 2)
    backup = _backup(chain, space, whole_step, length)

    at_the_means = space.at(means(grid)[0])  # which needs half the sweeps that a return of 0 would
    embeddings, unsettled = fixed_point(backup.repeated(steps), at_the_means, relative_change, SETTLED, 1.0)
    embeddings = np.asarray(swept(backup._replace(matrices=half_step), embeddings, 1))
    return _NodeSketches(embeddings[None], whole_step, residual, unsettled)


def _marched_back(grid: Grid, space: SketchSpace) -> _NodeSketches:
    """Solves a problem that depends on time, step by step from the grid's last time."""

    @lru_cache(1)  # neighbouring steps mostly share a backup, which is too large to keep for all of them
    def backup_of_step(t: float, length: float) -> tuple[SketchBackup, float]:
        chain = grid.chain(t)
        half_step, residual = _matrices(chain, space, length / 2)
        return _backup(chain, space, half_step, length), residual

    embeddings = _embedded_payments(grid.final(), space)
    kept = [embeddings]
    kept_times = set(grid.kept_times)
    largest_residual = 0.0
    for late, early, length in grid.steps():
        if length:  # otherwise it is the instant of a switch, in which nothing happens
            backup, residual = backup_of_step(grid.chain_time((late + early) / 2), length)
            largest_residual = max(largest_residual, residual)
            # The backup takes the transition and then the earlier half step, so the later half step comes first.
            before_later_half = applied(backup.matrices, embeddings)
            embeddings = np.asarray(swept(backup, before_later_half, 1))
        if early in kept_times:
            kept.append(embeddings)
    # The last backup is that of the first time. Its whole step is only for the diagnostics.
    whole_step = np.asarray(backup.matrices @ backup.matrices)
    return _NodeSketches(np.array(kept[::-1]), whole_step, largest_residual, unsettled=0.0)


def _matrices(
    chain: Chain, space: SketchSpace, length: float
) -> tuple[Float[np.ndarray, "node feature feature"], float]:
    """Returns the Bellman matrix of standing still at each node for this long, and the largest residual.

    No time passes at a node where a path cannot be, so its matrix is the identity.
    """
    gains, factors = accrual(chain.reward, chain.rate, length * chain.is_free)
    return space.matrices(gains, factors)


def _backup(
    chain: Chain, space: SketchSpace, matrices: Float[np.ndarray, "node feature feature"], length: float
) -> SketchBackup:
    """Returns the backup that takes the chain's exact transition over this length of time, and then these matrices."""
    # This is the rate of ending from each node, times the embedding of what is paid then.
    endings = [*chain.endings, Ending.unpaid(chain.lost)]
    over_step = [spread_over_step(ending, chain, 0.0, length, Annuity()) for ending in endings]
    ending_rates = np.asarray(sum(_embedded_payments(ending, space) for ending in over_step))

    generator = chain.generator
    jumps = None
    if chain.payments is not None:
        # A jump that pays changes the return as well as the state, so those jumps are split off from the transition.
        paying_rates = (chain.generator - chain.unpaid).sum(1)
        # `JumpSeries` takes away the mass that leaves by them, so their rates are put back on the diagonal here.
        generator = chain.unpaid + sparse.diags_array(paying_rates)
        jumps = _jump_series(chain.payments, paying_rates, space, length)
    transition, ended = exponential(generator, ending_rates, length)
    return SketchBackup(matrices, transition, ended, jumps)


def _jump_series(
    payments: JumpPayments, rates: Float[np.ndarray, " node"], space: SketchSpace, length: float
) -> JumpSeries:
    """Returns the action of the jumps that pay, over half a step of this length. `rates` is their total rate."""
    parts = max(math.ceil(length * rates.max()), 1)  # so a part has at most half a jump on average
    matrices = []
    for chances in payments.chances:
        is_possible = chances > 0
        matrix, _ = space.expected_matrix(payments.amounts[is_possible], chances[is_possible], factor=1.0)
        matrices.append(matrix)
    links = payments.links.toarray() * length / 2 / parts
    leaving = rates * length / 2 / parts
    return JumpSeries(links, np.array(matrices), leaving, parts)


def _embedded_payments(ending: Ending, space: SketchSpace) -> Float[np.ndarray, "node feature"]:
    """Returns, for each node, the embeddings of the ending's payments, summed with that node's weights on them.

    An `Ending` holds a few laws of what is paid, and a weight on each for each node. The laws are rebinned first, to
    bound the number of returns at which the features are evaluated.
    """
    [laws] = ending.laws.batch_shape
    cells = max(_PAYMENT_CELLS // laws, _FEWEST_PAYMENT_CELLS)
    return ending.weights @ space.embedded(rebinned(ending.laws, cells))
