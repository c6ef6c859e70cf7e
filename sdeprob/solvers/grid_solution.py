"""Reading a grid solver's levels at any starts and times, with the error at each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import middle_levels
from sdeprob.accuracy.halving import with_richardson_errors
from sdeprob.accuracy.sizes import Size
from sdeprob.accuracy.solution import ALL_SOURCES, MEAN, UNSEEN, ErrorSource, Shifts, Solution
from sdeprob.laws.empirical import rebinned
from sdeprob.laws.quantiles import QuantileFunction, concatenated, relative
from sdeprob.pde.marching import Grid, means
from sdeprob.pde.starts import ConfinedStates, ended_laws, place
from sdeprob.problem.problem import FullProblem

REGION = ErrorSource(
    "region", advice="Far states matter too much: the mean return may be infinite. Give a horizon or more discount."
)
_MOST_NUMBERS = 2**23  # cells of all the laws together
_BLOCK = 2048  # starts read at a time

# The laws at points within the boundaries, at one of `Grid.kept_times`.
LawsAt = Callable[[np.ndarray, int], QuantileFunction]


class GridSolution(NamedTuple):
    """The outcome of one solve."""

    laws: LawsAt
    errors: Mapping[ErrorSource, float] = {}  # those that no coarser level would show
    diagnostics: Any = None
    particles: int | None = None  # if each law is so many cells of equal mass
    finer: Grid | None = None  # on which to check the mean, if the solve's own grid is too coarse for that


class MeshLevel(NamedTuple):
    """No grid is needed if every start has ended."""

    nodes: int
    grid: Any = None
    solution: Any = None  # a `GridSolution`
    cut_error: float = 0.0


@dataclass(frozen=True)
class MeshLevels:
    problem: FullProblem
    levels: dict[Size | None, MeshLevel]  # as in `Halving.levels`
    shared_errors: Mapping[ErrorSource, float]  # added at every start

    def read(self, starts: np.ndarray, times: np.ndarray) -> Solution:
        distinct, index = np.unique(np.c_[starts, times], axis=0, return_inverse=True)
        cells = int(np.clip(_MOST_NUMBERS // len(starts), 64, 2048))
        blocks = np.split(distinct, range(_BLOCK, len(distinct), _BLOCK))
        parts = [self._read_block(block[:, :-1], block[:, -1], cells) for block in blocks]
        law = concatenated([part.law for part in parts]).map(lambda array: array[index])
        errors = {
            source: np.concatenate([part.errors.get(source, np.zeros_like(part.error)) for part in parts])[index]
            for part in parts
            for source in part.errors
        }

        def bias() -> Shifts:
            def widened(shift: np.ndarray) -> np.ndarray:
                return np.pad(shift, ((0, 0), (0, 0), (0, law.low.shape[-1] - shift.shape[-1])))

            shifts = [part.shifts() for part in parts]
            return {name: np.concatenate([widened(shift[name]) for shift in shifts])[index] for name in shifts[0]}

        particles = None if parts[0].particles is None else np.concatenate([part.particles for part in parts])[index]
        finest = self.levels[None].solution
        return Solution(law, errors, bias, particles=particles, diagnostics=finest and finest.diagnostics)

    @cached_property
    def _means(self) -> tuple[Grid, np.ndarray]:
        grid = self.levels[None].solution.finer or self.levels[None].grid
        return grid, means(grid)

    def _read_block(self, starts: np.ndarray, times: np.ndarray, cells: int) -> Solution:
        placed = place(self.problem, starts, times)
        finest = self.levels[None]
        laws = {size: self._laws(level, placed, times) for size, level in self.levels.items()}
        solution = with_richardson_errors(rebinned(laws[None], cells), laws)
        if finest.grid is None:
            return solution
        law = solution.law
        errors = dict(solution.errors)
        is_alive = placed.ending < 0
        errors |= {source: error * is_alive for source, error in finest.solution.errors.items()}
        errors |= {source: errors.get(source, 0) + error * is_alive for source, error in self.shared_errors.items()}
        errors[REGION] = relative(finest.cut_error * is_alive, law.scale())
        errors[UNSEEN] = 1.0 * ((law.spread() == 0) & is_alive & _may_hide_outcomes(finest.grid))
        # The mean has a linear equation of its own, which catches a fault that all levels share.
        grid, values = self._means
        expected = (grid.interpolation(placed.points) @ values.T)[np.arange(len(times)), _slices(grid, times)]
        expected += placed.paid
        miss = np.maximum(abs(law.mean() - expected) - 1e-9 * abs(expected), 0) * is_alive
        with np.errstate(invalid="ignore"):
            errors[MEAN] = np.fmax(relative(miss, law.scale()) - sum(errors.values()), 0)
        shift = np.broadcast_to((finest.cut_error * is_alive + miss)[:, None, None], law.low[:, None].shape)
        count = finest.solution.particles
        particles = None
        if count:
            particles = laws[None].quantile(law.for_each_law(middle_levels(count)))
        return Solution(law, errors, lambda: solution.shifts() | {ALL_SOURCES: shift}, particles=particles)

    def _laws(self, level: MeshLevel, placed: ConfinedStates, times: np.ndarray) -> QuantileFunction:
        groups, member = np.unique(np.c_[placed.ending, times], axis=0, return_inverse=True)
        parts = []
        for group, (ending, t) in enumerate(groups):
            points = placed.points[member == group]
            if ending >= 0:
                parts.append(ended_laws(self.problem, int(ending), t, points, draws=min(256 * level.nodes, 2**17)))
            else:
                parts.append(level.solution.laws(points, int(_slices(level.grid, np.array([t]))[0])))
        back = np.argsort(np.argsort(member, kind="stable"))
        return concatenated(parts).map(lambda array: array[back]).shifted(placed.paid)


def _slices(grid: Grid, times: np.ndarray) -> np.ndarray:
    return abs(grid.kept_times[:, None] - times).argmin(0)


def _may_hide_outcomes(grid: Grid) -> bool:
    """Whether something that pays could lie beyond the mesh, or between its nodes."""
    problem = grid.problem
    paying = [problem.reward, *(payment.draw for payment in problem.payments)]
    is_cut_off = (problem.absorbers or problem.reflectors) and grid.is_cut.any()
    paying += [jump.reward.draw for jump in problem.jumps]
    is_moved = problem.moves_at_random
    return bool(is_moved and (is_cut_off or any(one.follows_path for one in paying)))
