"""How, and when, paths end, from the density of exits in one dimension."""

import dataclasses
import math
from functools import partial

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.capabilities import MARKOV, not_taken
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import Sizes, count_of
from sdeprob.accuracy.solution import ErrorSource, Exits, Solution
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.pde.exit_density import GOING, NODES, ExitTable, FrozenCoefficients, sides_of, table_of

MESH = ErrorSource("mesh", "nodes")
CUT = ErrorSource("paths still going", advice="Give a horizon.")
TAKES = tuple(name for name in MARKOV if name not in ("jumps", "pulses"))
_MOST_RESOLUTION = 32
_MOST_STARTS = 256
_CELLS = 2048
_NEGLIGIBLE = 1e-7  # of the chance of ending, that may come in the last half of the time followed


@dataclasses.dataclass(eq=False)
class DensityEstimator(Estimator):
    """Its solution has `exits`. `nodes` sets the steps too.

    Attributes:
        column: With a bound, the errors are those of the chance of the ending in this column of `Exits`.
    """

    column: int = 0

    def __post_init__(self) -> None:
        self._given_nodes = count_of(self.given, "nodes")
        self._spans: dict[int, float] = {}  # for how long paths are followed from each start

    def unsupported(self) -> str | None:
        problem = dataclasses.replace(self.task.problem, terminal=None)
        if isinstance(sides := sides_of(problem), str):
            return sides
        if len(self.task.starts) > _MOST_STARTS or self._given_nodes > 2 * NODES * _MOST_RESOLUTION:
            return f"the limits are {_MOST_STARTS} starts and {2 * NODES * _MOST_RESOLUTION} nodes"
        if not all((np.asarray(_frozen(problem, start, 1.0).distance) > 0).all() for start in self.task.starts[:, 0]):
            return "each start must be strictly inside the boundaries, where there is noise"
        return not_taken(TAKES, self.task._replace(problem=problem))

    def first(self, budget: float) -> Sizes:
        return Sizes(nodes=self._given_nodes or 4 * NODES)

    def seconds(self, sizes: Sizes) -> float:
        return 1e-6 * sizes.nodes**2 * len(self.task.starts)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        finer = Sizes(nodes=2 * sizes.nodes)
        is_of_use = solution.worst(MESH) > max(self.task.tol - solution.worst(CUT), self.task.tol / 2)
        is_possible = not self._given_nodes and _resolution(finer) <= _MOST_RESOLUTION and self.seconds(finer) < budget
        return finer if is_of_use and is_possible else None

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        task = self.task
        resolution = _resolution(sizes)
        rows = []
        for at, start in enumerate(task.starts[:, 0]):
            (chances, laws, late), (coarse, coarse_laws, _) = (
                self._endings(start, self._span(at), one) for one in (resolution, resolution // 2)
            )
            late = late * (task.problem.horizon is None)
            cut = (
                np.r_[late, late.sum()],
                np.r_[divide(late, chances[:-1]) * self._span(at) / (laws.scale()[:-1] + 1e-300), 0],
            )
            rows.append(
                (
                    chances,
                    laws,
                    abs(chances - coarse),
                    cut[0],
                    relative(wasserstein(laws, coarse_laws), laws.scale()),
                    cut[1],
                )
            )
        chances, laws, *parts = zip(*rows, strict=True)
        chance = np.array(chances)
        (mesh, cut, mesh_in_time, cut_in_time) = np.array(parts)
        law = concatenated(laws).map(lambda array: array.reshape(*chance.shape, -1))
        log_density = partial(self._log_prob, resolution)
        exits = Exits(chance, mesh + cut, chance > 0, law, mesh_in_time + cut_in_time, log_density)
        if task.bound:
            unit = task.bound.allowed(chance, mesh + cut)[:, self.column] / task.tol
            errors = {source: relative(one[:, self.column], unit) for source, one in ((MESH, mesh), (CUT, cut))}
            return Solution(law, errors, error_unit=unit, exits=exits)
        weight = np.sqrt(np.minimum(chance / 0.05, 1))  # as for paths, a rare ending's time counts for less
        pairs = {MESH: (mesh, mesh_in_time), CUT: (cut, cut_in_time)}
        return Solution(
            law,
            {source: np.maximum(one, weight * np.minimum(other, 10)).max(-1) for source, (one, other) in pairs.items()},
            exits=exits,
        )

    def _log_prob(self, resolution: int, column: int, times: np.ndarray) -> np.ndarray:
        """`[start, time]`. Later times than were followed get a table of their own."""
        elapsed = np.maximum(times - float(self.task.problem.t0), 1e-300)
        rows = []
        with jax.enable_x64(True):
            for at, start in enumerate(self.task.starts[:, 0]):
                span = max(self._span(at), float(elapsed[np.isfinite(elapsed)].max(initial=0)))
                rows.append(np.asarray(_read(_table(self.task.problem, start, span, resolution), elapsed)))
        return np.where(np.isposinf(elapsed), -np.inf, np.array(rows)[..., self._columns[column]])

    @property
    def _columns(self) -> list[int]:
        """For each column of `Exits`, its own in a table."""
        endings = [side.ending for side in sides_of(self.task.problem)]  # type: ignore[union-attr]
        return [*map(endings.index, range(len(self.task.problem.absorbers))), GOING]

    def _span(self, at: int) -> float:
        problem = self.task.problem
        start = self.task.starts[at, 0]
        if problem.horizon is not None:
            return max(float(problem.horizon - problem.t0), 1e-300)
        if at not in self._spans:
            frozen = _frozen(problem, start, 1.0)
            span = float(np.min(np.where(frozen.sign < 0, frozen.distance**2, np.inf))) / 16
            for _ in range(24):
                chances, _, late = self._endings(start, span := 2.5 * span, 2)
                if (late <= _NEGLIGIBLE * chances[:-1] + 1e-14 * chances[:-1].max()).all():
                    break
            self._spans[at] = span
        return self._spans[at]

    def _endings(self, start: float, span: float, resolution: int) -> tuple[np.ndarray, QuantileFunction, np.ndarray]:
        """For each column: its chance, and the law of its time. And for each absorber, its chance in the last half."""
        table = _table(self.task.problem, start, span, resolution)
        edges = np.interp(np.linspace(0, 1, _CELLS + 1), np.linspace(0, 1, len(table.times)), table.times)
        logs = np.asarray(_read(table, np.r_[(edges[1:] + edges[:-1]) / 2, span]))[:, self._columns]
        if np.isnan(logs).any():
            raise SolverError("A coefficient is not finite between the boundaries: check where it is defined.")
        masses = np.exp(logs[:-1, :-1].T) * np.diff(edges)
        totals = np.pad(masses.cumsum(1), ((0, 0), (1, 0)))
        levels = divide(totals, totals[:, -1:], np.linspace(0, 1, _CELLS + 1))
        laws = QuantileFunction(levels, *(np.broadcast_to(one, masses.shape) for one in (edges[:-1], edges[1:])))
        chances = np.r_[totals[:, -1], math.exp(logs[-1, -1])]
        return (
            chances / chances.sum(),
            concatenated([laws, point_masses(np.array([span]))]),
            masses @ (edges[:-1] > span / 2),
        )


def _resolution(sizes: Sizes) -> int:
    return max(2 * round(sizes.nodes / NODES / 4), 2)


_table = jit(table_of, static_argnums=3)
_frozen = jit(FrozenCoefficients.of)


@jit
def _read(table: ExitTable, times: Array) -> Array:
    return jax.vmap(table.at)(times)
