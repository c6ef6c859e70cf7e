"""Reading a grid solver's laws at any starts and times, with the error of each.

A run solves at several *levels*: at its own sizes, and then with one size after another halved. The law that is
returned is the finest level's. Its error at a start is the sum of these sources, each as a share of the law's scale:

- For each size, Richardson's estimate from the two levels that differ in that size alone.
- Storage: the distance by which the law moves when it is kept in fewer cells than it was solved in.
- Any error that the solver reports itself, or that all the levels share.
- `REGION`: the effect of cutting the state space and time short, as the pilot run measured it.
- `UNSEEN`: 1 if the law is a single atom, although the grid could have missed another outcome.
- `MEAN`: whatever the law's mean misses by beyond all those, against the solution of the mean's own linear equation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array, middle_levels
from sdeprob.accuracy.halving import with_richardson_errors
from sdeprob.accuracy.sizes import Size, Sizes
from sdeprob.accuracy.solution import ALL_SOURCES, MEAN, UNSEEN, Errors, ErrorSource, Shifts, Solution
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative
from sdeprob.laws.returns import Diagnostics
from sdeprob.pde.marching import Grid, means
from sdeprob.pde.payouts import MOST_DRAWS
from sdeprob.pde.starts import ConfinedStates, ended_laws, place
from sdeprob.problem.problem import FullProblem

REGION = ErrorSource(
    "region", advice="Far states matter too much: the mean return may be infinite. Give a horizon or more discount."
)

_TOTAL_CELLS = 2**23  # are shared among the laws of all the starts, which bounds their memory
_FEWEST_CELLS = 64  # of one law
_MOST_CELLS = 2048  # of one law
_STARTS_AT_ONCE = 2048  # whose laws are held at every level together
_DRAWS_PER_NODE = 256  # of the payment to a start that has ended; halving the nodes then shows this error too
_ROUNDING = 1e-9  # a miss of the mean by this share of its size is no error

# `laws_at(points, index)` returns the laws at points within the boundaries, at the time `grid.kept_times[index]`.
LawsAt = Callable[[np.ndarray, int], QuantileFunction]


class GridSolution(NamedTuple):
    """The outcome of one solve on one grid.

    Attributes:
        laws: Returns the laws at any points.
        errors: Those that no coarser level would show, such as that of an iteration which stopped early.
        diagnostics: What the user gets as `returns.diagnostics`.
        particles: The number of cells of equal mass in each law, if it is made of particles.
        finer: A grid on which to check the mean, if the solve's own is too coarse for that.
    """

    laws: LawsAt
    errors: Mapping[ErrorSource, float] = {}
    diagnostics: Diagnostics | None = None
    particles: int | None = None
    finer: Grid | None = None


class MeshLevel(NamedTuple):
    """The solve at one level. `cut_error` is the effect of the grid's cuts in space and time, in the return's units."""

    grid: Grid
    solution: GridSolution
    cut_error: float


@dataclass(frozen=True)
class MeshLevels:
    """All the solves of one run. As in `Halving.levels`, a level's key is the size that it halves, or `None`.

    Attributes:
        sizes: Those of each level.
        levels: The solve at each level. There are none if every start has ended, since no grid is needed then.
        shared_errors: Those that are the same at every level and at every start.
    """

    problem: FullProblem
    sizes: dict[Size | None, Sizes]
    levels: dict[Size | None, MeshLevel]
    shared_errors: Mapping[ErrorSource, float]

    def read(self, starts: Float[Array, "start d"], times: Float[Array, " start"]) -> Solution:
        """Returns the laws from these starts, each at its own time, with their errors.

        Equal starts are read once. They are read in blocks, since the laws of all the levels at full size would take
        too much memory for many starts.
        """
        distinct, row_of_start = np.unique(np.c_[starts, times], axis=0, return_inverse=True)
        cells = int(np.clip(_TOTAL_CELLS // len(starts), _FEWEST_CELLS, _MOST_CELLS))
        blocks = np.split(distinct, range(_STARTS_AT_ONCE, len(distinct), _STARTS_AT_ONCE))
        solutions = [self._read_block(block[:, :-1], block[:, -1], cells) for block in blocks]
        diagnostics = self.levels[None].solution.diagnostics if self.levels else None
        return _joined(solutions, row_of_start)._replace(diagnostics=diagnostics)

    def _read_block(
        self, starts: Float[np.ndarray, "start d"], times: Float[np.ndarray, " start"], cells: int
    ) -> Solution:
        """Returns the laws from some starts, in at most so many cells, with the errors that the module lists."""
        placed = place(self.problem, starts, times)
        laws = {halved: self._laws(halved, placed, times) for halved in self.sizes}
        by_halving = with_richardson_errors(rebinned(laws[None], cells), laws)
        if not self.levels:
            return by_halving

        # The grid's other errors do not touch a start that has already ended.
        law = by_halving.law
        finest = self.levels[None]
        is_alive = placed.ending < 0
        errors = dict(by_halving.errors)
        for source, error in finest.solution.errors.items():
            errors[source] = error * is_alive
        for source, error in self.shared_errors.items():
            errors[source] = errors.get(source, 0) + error * is_alive
        cut_error = finest.cut_error * is_alive
        errors[REGION] = relative(cut_error, law.scale())
        errors[UNSEEN] = 1.0 * ((law.spread() == 0) & is_alive & _may_hide_outcomes(finest.grid))
        miss = self._miss_of_the_mean(law, placed, times) * is_alive
        # A miss of the mean is a lower bound on W₁, and the other errors may already explain it. So only the excess
        # counts.
        with np.errstate(invalid="ignore"):  # both terms may be infinite
            errors[MEAN] = np.fmax(relative(miss, law.scale()) - sum(errors.values()), 0)

        # The shifts give each statistic its bar in `Returns.summary`. The cuts and the miss of the mean are taken to
        # move all the cells alike. The whole miss counts here, so that the mean's bar always covers it. The shift has
        # the key of no single source, so a target charges those two as errors of unknown form, as it does all the rest.
        shift = np.broadcast_to((cut_error + miss)[:, None, None], law.low[:, None].shape)
        particles = None
        if count := finest.solution.particles:
            particles = laws[None].quantile(law.for_each_law(middle_levels(count)))
        return Solution(law, errors, lambda: by_halving.shifts() | {ALL_SOURCES: shift}, particles=particles)

    def _laws(
        self, halved: Size | None, placed: ConfinedStates, times: Float[np.ndarray, " start"]
    ) -> QuantileFunction:
        """Returns one level's laws. The starts are read in groups that share their time, and their ending if any."""
        groups, group_of_start = np.unique(np.c_[placed.ending, times], axis=0, return_inverse=True)
        by_group = []
        for group, (ending, t) in enumerate(groups):
            points = placed.points[group_of_start == group]
            if ending >= 0:
                draws = min(_DRAWS_PER_NODE * self.sizes[halved].nodes, MOST_DRAWS)
                by_group.append(ended_laws(self.problem, int(ending), t, points, draws))
            else:
                level = self.levels[halved]
                by_group.append(level.solution.laws(points, int(nearest_kept_time(level.grid, t))))
        # The laws are in the order of their groups, and this permutation puts them back in the order of the starts.
        row_of_start = np.argsort(np.argsort(group_of_start, kind="stable"))
        return concatenated(by_group).map(lambda array: array[row_of_start]).shifted(placed.paid)

    def _miss_of_the_mean(
        self, law: QuantileFunction, placed: ConfinedStates, times: Float[np.ndarray, " start"]
    ) -> Float[np.ndarray, " start"]:
        """Returns how far each law's mean is from that of the mean's own equation, in the return's units.

        That equation needs no axis of returns, so it catches a fault there that all the levels share.
        """
        grid, at_nodes = self._means
        # The axes are `[start, kept]`, and each start then takes the column of its own time.
        at_starts = grid.interpolation(placed.points) @ at_nodes.T
        expected = at_starts[np.arange(len(times)), nearest_kept_time(grid, times)] + placed.paid
        return np.maximum(abs(law.mean() - expected) - _ROUNDING * abs(expected), 0)

    @cached_property
    def _means(self) -> tuple[Grid, Float[np.ndarray, "kept node"]]:
        """The grid on which the mean is checked, and the solution of the mean's equation there."""
        finest = self.levels[None]
        grid = finest.solution.finer or finest.grid
        return grid, means(grid)


def nearest_kept_time(grid: Grid, times: Float[np.ndarray, " *start"] | float) -> Int[np.ndarray, " *start"]:
    """Returns, for each time, the index of the nearest of `grid.kept_times`."""
    return abs(np.subtract.outer(grid.kept_times, times)).argmin(0)


def _joined(solutions: Sequence[Solution], rows: Int[np.ndarray, " start"]) -> Solution:
    """Returns these rows of the solutions, once those have been joined end to end.

    The solutions are those of the blocks of distinct starts, and `rows` puts the starts back in the user's order, with
    any repeats. The laws of different blocks may have different numbers of cells, so joining pads the shorter ones.
    """
    law = concatenated([solution.law for solution in solutions]).map(lambda array: array[rows])

    errors: Errors = {}
    for source in dict.fromkeys(source for solution in solutions for source in solution.errors):
        by_block = [solution.errors.get(source, np.zeros_like(solution.error)) for solution in solutions]
        errors[source] = np.concatenate(by_block)[rows]

    def widened(shift: Float[Array, "start form cell"]) -> np.ndarray:
        """Adds a shift of 0 for each empty cell that joining has added to a law."""
        added_cells = law.low.shape[-1] - shift.shape[-1]
        return np.pad(shift, ((0, 0), (0, 0), (0, added_cells)))

    def bias() -> Shifts:
        by_block = [solution.shifts() for solution in solutions]
        return {
            source: np.concatenate([widened(shifts[source]) for shifts in by_block])[rows] for source in by_block[0]
        }

    particles = [solution.particles for solution in solutions if solution.particles is not None]
    return Solution(law, errors, bias, particles=np.concatenate(particles)[rows] if particles else None)


def _may_hide_outcomes(grid: Grid) -> bool:
    """Returns whether a path could meet something that pays, either beyond the mesh or between its nodes.

    It decides whether to trust a law that is a single atom. If every level misses a rare payment, all give the same
    atom, and halving shows no error. A boundary may lie beyond a cut edge, and a payment that reads the state may
    differ from its values at the nodes.
    """
    problem = grid.problem
    if not problem.moves_at_random:
        return False
    if (problem.absorbers or problem.reflectors) and grid.is_cut.any():
        return True
    payments = [*problem.payments, *(jump.reward for jump in problem.jumps)]
    return problem.reward.follows_path or any(payment.draw.follows_path for payment in payments)
