"""Solving a backward equation on a mesh: step by step from the last time, or at once where time does not matter.

The equations have the form `-du/dt = A(t) u + source(t)`. For the mean return, `A` is the chain's generator less the
discount rate, and the source is the rate at which the chain pays.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from sdeprob._runtime.clock import check_the_clock
from sdeprob.errors import SolverError
from sdeprob.pde.chain import Chain, build_chain, final_ending
from sdeprob.pde.dates import DateMap, Instant, date_map, is_same_on_each_date
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.payouts import Ending
from sdeprob.pde.sdirk import GAMMA, sdirk2_step
from sdeprob.pde.time_steps import instants_among
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.time.timeline import Timeline

SLICES = 16  # a solution that depends on time is kept at the ends of this many spans
NEVER_FADES = "Some paths never end, and no discount shrinks them. Give a horizon, or raise discount_rate."

_MOST_CACHED_NODES = 2**19  # over all the chains that a grid keeps, which bounds their memory
_MOST_CACHED_LINKS = 2**23  # over all the date maps that a grid keeps, which bounds their memory
_SAME_LENGTH = 1e-8  # steps whose lengths differ by less than this share are taken to be equal

# `resolve(t, shift, u)` returns the `v` for which `(shift - A(t)) v = shift u + source(t)`.
Resolvent = Callable[[float, float, np.ndarray], np.ndarray]
# `carry(t, duration, u)` returns the values that much earlier than `u`, if the state were to stand still.
Carrier = Callable[[float, float, np.ndarray], np.ndarray]
# `cross(t, date_map, u)` returns the values just before the instant at `t`, from the values `u` just after it.
Crosser = Callable[[float, DateMap, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Grid:
    """A problem with a mesh and steps in time. It builds its chains and date maps on demand, and keeps them.

    Attributes:
        is_cut: For the lower and the upper edge of each axis, whether the true state can pass it.
        times: The ends of the time steps. A stationary problem has `t0` alone.
        timeline: The dates and switches, which are all among `times`.
        wanted: The times at which to keep the solution. By default they are evenly spread over the steps.
    """

    problem: FullProblem
    mesh: Mesh
    is_cut: Bool[np.ndarray, "2 d"]
    times: Float[np.ndarray, " time"]
    timeline: Timeline | None = None
    wanted: np.ndarray | None = None
    _chains: dict[tuple[float, bool], Chain] = field(default_factory=dict, init=False)
    _maps: dict[Hashable, DateMap | None] = field(default_factory=dict, init=False)

    @property
    def is_stationary(self) -> bool:
        """Whether the solution does not depend on time, so that there are no steps."""
        return len(self.times) == 1

    @property
    def reaches_horizon(self) -> bool:
        """Whether the last time is the horizon, and not a time at which paths are cut short."""
        return self.problem.horizon is not None and self.times[-1] == self.problem.horizon

    @cached_property
    def is_changing(self) -> bool:
        """Whether the chain depends on time."""
        return self.problem.between_dates().reads("t")

    @cached_property
    def is_instant(self) -> Bool[np.ndarray, " step"]:
        """Whether each step is an instant: the very short step that a date or a switch ends."""
        return instants_among(self.times, self.timeline)

    @cached_property
    def kept_times(self) -> Float[np.ndarray, " kept"]:
        """Those of `times` at which `march` returns the solution."""
        if self.wanted is None:
            indices = np.linspace(0, len(self.times) - 1, SLICES + 1).round().astype(int)
        else:
            indices = abs(self.times[:, None] - self.wanted).argmin(0)
        return self.times[np.unique(indices)]

    def chain(self, t: float, *, monotone: bool = False) -> Chain:
        """Returns the chain that holds just after `t`. A `monotone` one has no negative rates, but is less accurate."""
        check_the_clock()
        chain_time = self.chain_time(t)
        key = (chain_time, monotone)
        if key not in self._chains:
            if len(self._chains) * self.mesh.size > _MOST_CACHED_NODES:
                self._chains.clear()
            self._chains[key] = build_chain(
                self.problem, self.mesh, self.just_after(chain_time), self.is_cut, monotone=monotone
            )
        return self._chains[key]

    def chain_time(self, t: float) -> float:
        """Returns a time that stands for `t`, and is the same for all times that share a chain."""
        return t if self.is_changing else self.times[0]

    def just_after(self, t: float) -> float:
        """Returns the time at which to read coefficients that may switch at `t`. It stays before the last time."""
        side_offset = 0.0 if self.timeline is None else self.timeline.side_offset
        return min(t + side_offset, self.times[-1] - side_offset)

    def instant(self, t: float) -> Instant | None:
        """Returns the instant that ends at `t`, or `None` if no date is due then and no boundary can move."""
        timeline = self.timeline
        problem = self.problem
        if timeline is None:
            return None
        index = np.searchsorted(timeline.times, t)
        # `t` is one of the timeline's times. The dates that are due are those that have passed by it, but not by the
        # one before.
        passed_before, passed_after = timeline.passed[index - 1 : index + 1]
        due = tuple(map(range, passed_before, passed_after))
        # A boundary that reads `t` may jump over some paths here, which ends them or pushes them back at once.
        boundaries = [barrier.excess for barrier in problem.barriers]
        boundaries += [reflector.level for reflector in problem.reflectors]
        if not any(due) and not any(coefficient.reads("t") for coefficient in coefficients_in(boundaries)):
            return None
        return Instant(t, self.just_after(t), due)

    def date_map(self, t: float, *, monotone: bool = False) -> DateMap | None:
        """Returns what the instant that ends at `t` does to the paths, or `None` if it leaves them as they are."""
        instant = self.instant(t)
        if instant is None:
            return None
        # If no date differs from another, all instants at which equally many dates are due share one map.
        occasion = tuple(map(len, instant.due)) if is_same_on_each_date(self.problem) else t
        key = (occasion, monotone)
        if key not in self._maps:
            if sum(cached.links.nnz for cached in self._maps.values() if cached) > _MOST_CACHED_LINKS:
                self._maps.clear()
            self._maps[key] = date_map(self.problem, self.mesh, instant, self.is_cut, monotone=monotone)
        return self._maps[key]

    def interpolation(self, points: Float[np.ndarray, "point d"]) -> sparse.csr_array:
        """Returns the matrix that takes a solution at the nodes to its values at these points."""
        # With no noise to smooth it, a solution can jump where a coefficient does.
        return self.mesh.interpolation(points, one_sided=self.problem.noise is None)

    def final(self) -> Ending:
        """Returns what a path is paid if it lasts until the last time, which is 0 unless that is the horizon."""
        payment = self.problem.terminal if self.reaches_horizon else None
        return final_ending(self.problem, self.mesh, self.times[-1], payment, self.chain(self.times[-1]).is_free)

    def march(self, values: np.ndarray, resolve: Resolvent, cross: Crosser, carry: Carrier | None = None) -> np.ndarray:
        """Returns the solution at `kept_times`, on a new first axis, from its `values` at the last time.

        Each step is one of SDIRK2, whose stages `resolve` solves. `cross` takes the values through an instant. `carry`
        is a part of the equation that is split off symmetrically (Strang splitting): it acts for half a step on each
        side of the SDIRK2 step. The two halves between neighbouring steps are done in one call.
        """
        if self.is_stationary:
            return resolve(self.times[0], 0.0, values)[None]

        def carried(t: float, duration: float, values: np.ndarray) -> np.ndarray:
            return carry(t, duration, values) if carry and duration else values

        kept_times = set(self.kept_times)
        kept = [values]
        pending = 0.0  # the time for which `carry` has yet to act on the values
        for late, early, length in self.steps():
            if length:
                values = carried(late, pending + length / 2, values)
                values = _step_back(resolve, late, early, length, values)
                pending = length / 2
            else:
                values = carried(late, pending, values)
                pending = 0.0
                if date := self.date_map(late):
                    values = cross(late, date, values)
            # Only the copy that is kept gets its pending half step. The march goes on without it, and joins it to the
            # next.
            if early in kept_times:
                kept.append(carried(early, pending, values))
        return np.array(kept[::-1])

    def steps(self) -> Iterator[tuple[float, float, float]]:
        """Yields the later end, the earlier end and the length of each step, from the last step to the first.

        An instant has the length 0. Steps that are equal but for rounding all get their mean length, so that they can
        share the factors of one matrix.
        """
        lengths = np.where(self.is_instant, 0.0, np.diff(self.times))
        ordered = np.sort(lengths)
        # Sorted lengths that are within rounding of their neighbours form a group, which is known by its shortest.
        distinct = ordered[np.diff(ordered, prepend=-1) > _SAME_LENGTH * ordered]
        group = np.searchsorted(distinct, lengths, "right") - 1
        group_means = np.bincount(group, lengths) / np.bincount(group)
        return zip(self.times[:0:-1], self.times[-2::-1], group_means[group][::-1], strict=True)


class Factors:
    """A sparse linear solver that keeps its LU factors for as long as the matrix stays the same."""

    def __init__(self) -> None:
        self._generator: sparse.csr_array | None = None
        self._diagonal = np.zeros(0)

    def solve(
        self, generator: sparse.csr_array, diagonal: Float[np.ndarray, " node"], values: np.ndarray, trans: str = "N"
    ) -> np.ndarray:
        """Returns the `v` for which `(diag(diagonal) - generator) v = values`, or solves the transposed system.

        `trans="T"` asks for the transposed one. The generator is recognised by its identity, so it must not be changed
        in place between calls.
        """
        if generator is not self._generator or not np.array_equal(diagonal, self._diagonal):
            self._generator = generator
            self._diagonal = diagonal
            self._factors = factorised(sparse.diags_array(diagonal) - generator)
        return self._factors.solve(values, trans)


class ReturnMoments(NamedTuple):
    """The mean and the variance of the return from each node. They are finite even where the true ones are not."""

    mean: Float[np.ndarray, "time node"]
    variance: Float[np.ndarray, "time node"]


def stage_times(late: float, early: float) -> list[float]:
    """Returns the times of the two stages of an SDIRK2 step backwards from `late` to `early`."""
    return [late - GAMMA * (late - early), early]


def factorised(matrix: sparse.sparray) -> SuperLU:
    """Returns the LU factors of a matrix `shift + discount - generator`, which is singular if the return never ends."""
    try:
        # The pattern of a generator is nearly symmetric and its diagonal is large, so pivots are sought there first.
        return splu(
            sparse.csc_array(matrix),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0.01,
            options={"SymmetricMode": True},
        )
    except RuntimeError as error:
        raise SolverError(NEVER_FADES) from error


def income(chain: Chain) -> Float[np.ndarray, " node"]:
    """Returns the mean rate at which rewards, endings and jumps pay, from each node."""
    from_endings = sum(ending.mean() for ending in chain.endings)
    from_jumps = chain.jumps.income.sum(1) if chain.jumps else 0
    return chain.reward + from_endings + from_jumps


def means(grid: Grid) -> Float[np.ndarray, "kept node"]:
    """Returns the mean return `V` at `grid.kept_times`.

    It solves `-dV/dt = (L - β) V + income`, for the chain's generator `L` and discount rate `β`.
    """
    factors = Factors()

    def resolve(t: float, shift: float, values: np.ndarray) -> np.ndarray:
        chain = grid.chain(t)
        return factors.solve(chain.generator, shift + chain.rate, shift * values + income(chain))

    def cross(t: float, date: DateMap, later: np.ndarray) -> np.ndarray:
        return date.mean(later)

    return grid.march(grid.final().mean(), resolve, cross)


def _step_back(resolve: Resolvent, late: float, early: float, length: float, values: np.ndarray) -> np.ndarray:
    """Returns the values at `early` from those at `late`, by one SDIRK2 step of this length."""
    shift = 1 / (GAMMA * length)
    times = stage_times(late, early)
    return sdirk2_step(lambda stage, source: resolve(times[stage], shift, source), values)
