"""Solving backwards in time on a mesh, or at once where time does not matter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from sdeprob._runtime.clock import check_the_clock
from sdeprob.errors import SolverError
from sdeprob.pde.chain import Chain, build_chain, final_ending
from sdeprob.pde.dates import DateMap, Instant, date_map, is_same_on_each_date
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import Ending
from sdeprob.pde.sdirk import GAMMA
from sdeprob.pde.time_steps import instants_among
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.time.timeline import Timeline

SLICES = 16  # a solution that depends on time is kept at the ends of this many spans
NEVER_FADES = "Some paths never end, and no discount shrinks them. Give a horizon, or raise discount_rate."

# From a time, a shift s and values u, gives the v with `(s - A(t)) v = s u + source(t)`.
Resolvent = Callable[[float, float, np.ndarray], np.ndarray]
# From a time, a duration and values, gives the values that much earlier, were the state to stand still.
Carrier = Callable[[float, float, np.ndarray], np.ndarray]
# From the time of an instant, its map and the values after it, gives those before.
Crosser = Callable[[float, DateMap, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Grid:
    """A problem on a mesh.

    Attributes:
        is_cut: `[side, axis]`: the edges that the true state can pass.
        times: The ends of the time steps. A stationary problem has `t0` alone.
        timeline: Whose breakpoints are among `times`.
        wanted: The times at which to keep the solution, if not evenly spread ones.
    """

    problem: FullProblem
    mesh: Mesh
    is_cut: np.ndarray
    times: np.ndarray
    timeline: Timeline | None = None
    wanted: np.ndarray | None = None
    _chains: dict[tuple[float, bool], Chain] = field(default_factory=dict, init=False)
    _maps: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def is_stationary(self) -> bool:
        return len(self.times) == 1

    @property
    def reaches_horizon(self) -> bool:
        return self.problem.horizon is not None and self.times[-1] == self.problem.horizon

    @cached_property
    def kept_times(self) -> np.ndarray:
        if self.wanted is not None:
            return self.times[np.unique(abs(self.times[:, None] - self.wanted).argmin(0))]
        return self.times[np.unique(np.linspace(0, len(self.times) - 1, SLICES + 1).round().astype(int))]

    def chain(self, t: float, *, monotone: bool = False) -> Chain:
        """The one that holds from `t` on."""
        check_the_clock()
        key = (self.chain_time(t), monotone)
        if key not in self._chains:
            if len(self._chains) * self.mesh.size > 2**19:
                self._chains.clear()
            self._chains[key] = build_chain(
                self.problem, self.mesh, self.just_after(key[0]), self.is_cut, monotone=monotone
            )
        return self._chains[key]

    def chain_time(self, t: float) -> float:
        """The same for all times that share a chain."""
        return t if self.is_changing else self.times[0]

    @cached_property
    def is_changing(self) -> bool:
        return self.problem.between_dates().reads("t")

    @cached_property
    def is_instant(self) -> np.ndarray:
        """For each step."""
        return instants_among(self.times, self.timeline)

    def just_after(self, t: float) -> float:
        side_offset = 0.0 if self.timeline is None else self.timeline.side_offset
        return min(t + side_offset, self.times[-1] - side_offset)

    def instant(self, t: float) -> Instant | None:
        """Of the instant that ends at `t`, unless it leaves every path as it is."""
        timeline = self.timeline
        problem = self.problem
        if timeline is None:
            return None
        edge = np.searchsorted(timeline.times, t)
        due = tuple(map(range, *timeline.passed[edge - 1 : edge + 1]))
        walls = [*(barrier.excess for barrier in problem.barriers), *(one.level for one in problem.reflectors)]
        if not any(due) and not any(one.reads("t") for one in coefficients_in(walls)):
            return None
        return Instant(t, self.just_after(t), due)

    def date_map(self, t: float, *, monotone: bool = False) -> DateMap | None:
        if (instant := self.instant(t)) is None:
            return None
        key = (tuple(map(len, instant.due)) if is_same_on_each_date(self.problem) else t, monotone)
        if key not in self._maps:
            if sum(one.links.nnz for one in self._maps.values()) > 2**23:
                self._maps.clear()
            self._maps[key] = date_map(self.problem, self.mesh, instant, self.is_cut, monotone=monotone)
        return self._maps[key]

    def interpolation(self, points: np.ndarray) -> sparse.csr_array:
        # With no noise to smooth it, a solution can jump where a coefficient does.
        return self.mesh.interpolation(points, one_sided=self.problem.noise is None)

    def final(self) -> Ending:
        """What a path is paid if it lasts until the last time."""
        payment = self.problem.terminal if self.reaches_horizon else None
        return final_ending(self.problem, self.mesh, self.times[-1], payment, self.chain(self.times[-1]).is_free)

    def march(self, values: np.ndarray, resolve: Resolvent, cross: Crosser, carry: Carrier | None = None) -> np.ndarray:
        """The solution at `kept_times`, from its `values` at the last time.

        `resolve` is stepped by the L-stable scheme of order 2 with two implicit stages (Alexander, 1977).
        `carry` is split off symmetrically, and acts around the ends of the steps.
        """
        if self.is_stationary:
            return resolve(self.times[0], 0.0, values)[None]
        wanted = set(self.kept_times)
        kept = [values]
        owed = 0.0
        for late, early, length in self.steps():
            if length:
                values = carry(late, owed + length / 2, values) if carry else values
                shift = 1 / (GAMMA * length)
                owed = length / 2
                inner = resolve(stage_times(late, early)[0], shift, values)
                values = resolve(early, shift, values + (inner - values) * (1 / GAMMA - 1))
            else:
                values = carry(late, owed, values) if carry and owed else values
                owed = 0.0
                values = cross(late, found, values) if (found := self.date_map(late)) else values
            if early in wanted:
                kept.append(carry(early, owed, values) if carry and owed else values)
        return np.array(kept[::-1])

    def steps(self) -> Iterator[tuple[float, float, float]]:
        """Each step's ends and length, from the last. An instant has the length 0.

        Equal steps get equal lengths, and can share factors.
        """
        lengths = np.diff(self.times) * ~self.is_instant
        ordered = np.sort(lengths)
        distinct = ordered[np.diff(ordered, prepend=-1) > 1e-8 * ordered]
        group = np.searchsorted(distinct, lengths, "right") - 1
        lengths = (np.bincount(group, lengths) / np.bincount(group))[group]
        return zip(self.times[:0:-1], self.times[-2::-1], lengths[::-1], strict=True)


class Factors:
    """Solves `(diagonal - generator) v = u`, and keeps the factors while the matrix stays the same."""

    def __init__(self) -> None:
        self._generator = None
        self._diagonal = np.zeros(0)

    def solve(
        self, generator: sparse.csr_array, diagonal: np.ndarray, values: np.ndarray, trans: str = "N"
    ) -> np.ndarray:
        if generator is not self._generator or not np.array_equal(diagonal, self._diagonal):
            self._generator = generator
            self._diagonal = diagonal
            self._factors = factorised(sparse.diags_array(diagonal) - generator)
        return self._factors.solve(values, trans)


class ReturnMoments(NamedTuple):
    """Of the return from each node. They are finite even where the true ones are not."""

    mean: np.ndarray
    variance: np.ndarray


def stage_times(late: float, early: float) -> list[float]:
    return [late - GAMMA * (late - early), early]


def factorised(matrix: sparse.sparray) -> "sparse.linalg.SuperLU":
    try:
        return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", 0.01, options={"SymmetricMode": True})
    except RuntimeError as error:
        raise SolverError(NEVER_FADES) from error


def income(chain: Chain) -> np.ndarray:
    """The mean rate at which rewards, endings and jumps pay, from each node."""
    return (
        chain.reward
        + sum(ending.mean() for ending in chain.endings)
        + (chain.jumps.income.sum(1) if chain.jumps else 0)
    )


def means(grid: Grid) -> np.ndarray:
    """The mean return at `grid.kept_times`."""
    factors = Factors()

    def resolve(t: float, shift: float, values: np.ndarray) -> np.ndarray:
        chain = grid.chain(t)
        return factors.solve(chain.generator, shift + chain.rate, shift * values + income(chain))

    return grid.march(grid.final().mean(), resolve, lambda t, found, later: found.mean(later))
