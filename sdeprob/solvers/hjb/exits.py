"""The estimator of `exit_times` with `HJB`: how and when paths end, from the density of exits in one dimension.

`pde.exit_density` tabulates the log density of leaving through each side. Integrating it gives each ending's chance and
the law of its time. Their errors have two sources: `MESH` is the change when the resolution is halved, and `CUT` is
what ends in the last half of the time that is followed, which stands for what would end later.

The last axis of an array is as in `Exits`: a column for each absorber, and then one for paths that no absorber ends.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.capabilities import MARKOV, not_taken
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import Sizes, count_of
from sdeprob.accuracy.solution import Errors, ErrorSource, Exits, Solution
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.pde.exit_density import GOING, NODES, ExitTable, FrozenCoefficients, sides_of, table_of
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.monte_carlo.exits import COMMON_ENDING

MESH = ErrorSource("mesh", "nodes")
CUT = ErrorSource("paths still going", advice="Give a horizon.")
_TAKES = tuple(name for name in MARKOV if name not in ("jumps", "pulses"))

_PICKLED_SPANS = 8  # times the span within which nearly all paths end
_MOST_STARTS = 256  # since each has a solve of its own
_LEAST_RESOLUTION = 2  # which can still be halved
_MOST_RESOLUTION = 32
_CELLS = 2048  # of the law of an ending's time
_TINY = 1e-300  # stands for a time or a scale of 0, which has no logarithm or reciprocal
_LARGEST_TIME_ERROR = 10  # at which the error of such a law is capped, before its ending's rarity discounts it

# With no horizon, the span of time grows until hardly any path ends in its last half.
_SPAN_GROWTH = 2.5
_MOST_SPANS = 24  # that are tried
_NEGLIGIBLE = 1e-7  # the share of an absorber's chance that may come in that half
_ROUNDING = 1e-14  # of the likeliest absorber's chance, which may come then in any case

_table_of = jit(table_of, static_argnums=3)
_frozen_coefficients = jit(FrozenCoefficients.of)


class _IntegratedExits(NamedTuple):
    """What one table gives for one start.

    Attributes:
        chances: The chance of each ending.
        laws: The law of the time since `t0`, given each ending.
        late: The chance that each absorber ends a path in the last half of the span.
    """

    chances: Float[np.ndarray, " column"]
    laws: QuantileFunction
    late: Float[np.ndarray, " absorber"]


class _ExitErrors(NamedTuple):
    """One source's errors: those of the chances, and those of the times' laws as shares of their scales."""

    of_chances: Float[np.ndarray, "*start column"]
    of_times: Float[np.ndarray, "*start column"]

    @classmethod
    def stacked(cls, by_start: list["_ExitErrors"]) -> "_ExitErrors":
        """Returns the errors of several starts, on a new first axis."""
        of_chances, of_times = zip(*by_start, strict=True)
        return cls(np.array(of_chances), np.array(of_times))

    def worst(self, chances: Float[np.ndarray, "start column"]) -> Float[np.ndarray, " start"]:
        """Returns each start's largest error, of any chance or time. A rare ending's time counts for less.

        A tolerance on the law of a very rare ending's time would otherwise decide the cost of the whole run. The
        weights are those of `solvers/monte_carlo/exits.py`, so that `tol` means the same with both solvers.
        """
        weights = np.sqrt(np.minimum(chances / COMMON_ENDING, 1))
        of_times = weights * np.minimum(self.of_times, _LARGEST_TIME_ERROR)
        return np.maximum(self.of_chances, of_times).max(-1)


@dataclasses.dataclass(eq=False)
class DensityEstimator(Estimator):
    """The estimator whose solution has `exits`, by the forward equation. Its one size, `nodes`, sets the steps too.

    Attributes:
        column: If the task has a bound, the errors are those of the chance of the ending in this column.
    """

    column: int = 0

    def __post_init__(self) -> None:
        self._given_nodes = count_of(self.given, "nodes")
        self._spans: dict[int, float] = {}  # the results of `_span`, by the index of the start

    @property
    def _starts(self) -> Float[np.ndarray, " start"]:
        """The starts, each as one number."""
        return np.asarray(self.task.starts)[:, 0]

    def unsupported(self) -> str | None:
        """Returns the reason why the problem, its starts or the given nodes do not suit this method, if any."""
        problem = dataclasses.replace(self.task.problem, terminal=None)  # what the horizon pays does not matter here
        sides = sides_of(problem)
        if isinstance(sides, str):
            return sides
        # This is the size of the finer mesh at the greatest resolution, as in `_resolution`.
        most_nodes = 2 * NODES * _MOST_RESOLUTION
        if len(self._starts) > _MOST_STARTS or self._given_nodes > most_nodes:
            return f"the limits are {_MOST_STARTS} starts and {most_nodes} nodes"
        for start in self._starts:
            # The span of 1 is arbitrary, since it only places the far boundary of a side that has none. Where there is
            # no noise a distance may be NaN, which fails the test too.
            distances = np.asarray(_frozen_coefficients(problem, start, 1.0).distance)
            if not (distances > 0).all():
                return "each start must be strictly inside the boundaries, where there is noise"
        return not_taken(_TAKES, self.task._replace(problem=problem))

    def first(self, budget: float) -> Sizes:
        """Returns the given nodes, or else those of the least resolution."""
        return Sizes(nodes=self._given_nodes or 2 * NODES * _LEAST_RESOLUTION)

    def seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of a run. The steps grow with the nodes, so it goes as their square."""
        return 1e-6 * sizes.nodes**2 * len(self.task.starts)

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns twice the nodes, if the mesh has more than its share of the tolerance and doubling is allowed."""
        tol = self.task.tol
        doubled = Sizes(nodes=2 * sizes.nodes)
        # The mesh's share is what the cut leaves of the tolerance, but at least half, since no mesh reduces the cut's
        # error.
        would_help = solution.worst(MESH) > max(tol - solution.worst(CUT), tol / 2)
        fits = _resolution(doubled) <= _MOST_RESOLUTION and self.seconds(doubled) < budget
        return doubled if would_help and fits and not self._given_nodes else None

    def run(self, sizes: Sizes, report: OnProgress) -> Solution:
        """Solves from each start at full and at half resolution, and returns the exits with their errors."""
        problem = self.task.problem
        resolution = _resolution(sizes)
        by_start = []
        mesh_errors = []
        cut_errors = []
        for index, start in enumerate(self._starts):
            span = self._span(index)
            fine = _integrated_exits(problem, start, span, resolution)
            coarse = _integrated_exits(problem, start, span, resolution // 2)
            by_start.append(fine)
            mesh_errors.append(_mesh_errors(fine, coarse))
            cut_errors.append(_cut_errors(fine, span, is_cut=problem.horizon is None))

        chances = np.array([exits.chances for exits in by_start])
        # The axes of the laws become `[start, column, cell]`.
        laws = concatenated([exits.laws for exits in by_start]).map(lambda array: array.reshape(*chances.shape, -1))
        mesh = _ExitErrors.stacked(mesh_errors)
        cut = _ExitErrors.stacked(cut_errors)
        bars = mesh.of_chances + cut.of_chances
        time_errors = mesh.of_times + cut.of_times
        spans = [self._span(index) for index in range(len(self._starts))]
        log_density = _LogDensity(self.task.problem, self._starts, spans, resolution)
        exits = Exits(chances, bars, chances > 0, laws, time_errors, log_density)
        return self._solution(exits, bars, {MESH: mesh, CUT: cut})

    def _solution(
        self, exits: Exits, bars: Float[np.ndarray, "start column"], by_source: dict[ErrorSource, _ExitErrors]
    ) -> Solution:
        """Returns the exits with the errors that the tolerance bounds: all, or with a `bound` only one chance's."""
        task = self.task
        errors: Errors
        if not task.bound:
            errors = {source: its_errors.worst(exits.chances) for source, its_errors in by_source.items()}
            return Solution(exits.laws, errors, exits=exits)
        # In this unit, an error of `tol` is the largest bar that meets the bound.
        unit = task.bound.allowed(exits.chances, bars)[:, self.column] / task.tol
        errors = {
            source: relative(its_errors.of_chances[:, self.column], unit) for source, its_errors in by_source.items()
        }
        return Solution(exits.laws, errors, error_unit=unit, exits=exits)

    def _span(self, index: int) -> float:
        """Returns for how long paths are followed from the start with this index."""
        problem = self.task.problem
        if problem.horizon is not None:
            return max(float(problem.horizon - problem.t0), _TINY)
        if index not in self._spans:
            self._spans[index] = _span_of_exits(problem, self._starts[index])
        return self._spans[index]


class _LogDensity:
    """Gives the log density of an ending at any times. In the last column it is the log chance of lasting.

    It solves again at each call, over a longer span for times that are later than paths were followed. A problem
    cannot be pickled, so a pickle holds solutions instead: over each start's span, and over `_PICKLED_SPANS` of them.
    """

    def __init__(self, problem: FullProblem, starts: Float[np.ndarray, " start"], spans: list[float], resolution: int):
        self._problem: FullProblem | None = problem
        self._starts = starts
        self._spans = spans
        self._resolution = resolution
        self._t0 = float(problem.t0)
        self._columns = _table_columns(problem)
        self._kept: list[list[ExitTable]] = []  # in a pickle, the two tables of each start

    def __call__(self, column: int, times: Float[np.ndarray, " time"]) -> Float[np.ndarray, "start time"]:
        elapsed = np.maximum(times - self._t0, _TINY)
        latest = float(elapsed[np.isfinite(elapsed)].max(initial=0))
        with jax.enable_x64(True):
            logs = np.array([_logs_at(self._table(index, latest), elapsed) for index in range(len(self._starts))])
        # An infinite time was left out of the span, and is given a density and a chance of 0.
        return np.where(np.isposinf(elapsed), -np.inf, logs[..., self._columns[column]])

    def _table(self, index: int, latest: float) -> ExitTable:
        """Returns a solution from the start with this index, which reaches at least so long after `t0`."""
        span = self._spans[index]
        if self._problem is not None:
            return _table_of(self._problem, self._starts[index], max(span, latest), self._resolution)
        if latest > _PICKLED_SPANS * span:
            raise ValueError(
                f"A pickled ExitTimes holds densities up to t = {self._t0 + _PICKLED_SPANS * span:.4g}: "
                "for a later time, call exit_times again."
            )
        return self._kept[index][latest > span]

    def __getstate__(self) -> dict[str, Any]:
        with jax.enable_x64(True):
            kept = [
                [jax.device_get(self._table(index, latest)) for latest in (span, _PICKLED_SPANS * span)]
                for index, span in enumerate(self._spans)
            ]
        return vars(self) | {"_problem": None, "_kept": kept}


def _span_of_exits(problem: FullProblem, start: float) -> float:
    """Returns a span of time in whose last half hardly any path ends, or else the longest span that is tried."""
    # With unit noise, reaching a side takes about the square of its distance. The search begins well short of that.
    frozen = _frozen_coefficients(problem, start, 1.0)
    is_absorbing = frozen.sign < 0
    span = float(np.min(np.where(is_absorbing, frozen.distance**2, np.inf))) / 16
    for _ in range(_MOST_SPANS):
        span *= _SPAN_GROWTH
        exits = _integrated_exits(problem, start, span, _LEAST_RESOLUTION)
        absorbed = exits.chances[:-1]
        if (exits.late <= _NEGLIGIBLE * absorbed + _ROUNDING * absorbed.max()).all():
            break
    return span


def _integrated_exits(problem: FullProblem, start: float, span: float, resolution: int) -> _IntegratedExits:
    """Solves from one start over this span of time, and integrates the densities of exit by the midpoint rule."""
    table = _table_of(problem, start, span, resolution)
    # The cells are graded in time as the table's steps are.
    even = np.linspace(0, 1, _CELLS + 1)
    edges = np.interp(even, np.linspace(0, 1, len(table.times)), table.times)
    middles = (edges[1:] + edges[:-1]) / 2
    # The rows are the cells and then the end of the span. The columns are the absorbers and then the chance of lasting.
    logs = np.asarray(_logs_at(table, np.r_[middles, span]))[:, _table_columns(problem)]
    if np.isnan(logs).any():
        raise SolverError("A coefficient is not finite between the boundaries: check where it is defined.")
    log_densities = logs[:-1, :-1].T  # of each absorber, in each cell
    log_lasting = logs[-1, -1]

    masses = np.exp(log_densities) * np.diff(edges)
    cumulative = np.pad(masses.cumsum(1), ((0, 0), (1, 0)))
    levels = divide(cumulative, cumulative[:, -1:], even)  # an absorber that no path reaches gets an arbitrary law
    low = np.broadcast_to(edges[:-1], masses.shape)
    high = np.broadcast_to(edges[1:], masses.shape)
    laws = concatenated([QuantileFunction(levels, low, high), point_masses(np.array([span]))])
    chances = np.r_[cumulative[:, -1], math.exp(log_lasting)]
    # The densities and the chance of lasting are extrapolated apart, so they add up to 1 only to within their errors.
    return _IntegratedExits(chances / chances.sum(), laws, late=masses @ (edges[:-1] > span / 2))


def _mesh_errors(fine: _IntegratedExits, coarse: _IntegratedExits) -> _ExitErrors:
    """Returns the whole change from half the resolution, which is taken to be the error."""
    of_times = relative(wasserstein(fine.laws, coarse.laws), fine.laws.scale())
    return _ExitErrors(abs(fine.chances - coarse.chances), np.asarray(of_times))


def _cut_errors(exits: _IntegratedExits, span: float, *, is_cut: bool) -> _ExitErrors:
    """Returns the errors of following paths only for this span. They are 0 unless it `is_cut` short of any horizon.

    As much again as ended in the last half is taken to be missing, and to lie a whole span away in time.
    """
    missing = exits.late * is_cut
    share_missing = divide(missing, exits.chances[:-1])
    of_times = share_missing * span / (exits.laws.scale()[:-1] + _TINY)
    # What the absorbers miss is counted among the paths that last. The time of those is the span, and has no error.
    return _ExitErrors(np.r_[missing, missing.sum()], np.r_[of_times, 0])


def _table_columns(problem: FullProblem) -> list[int]:
    """Returns, for each column of `Exits`, the column of an `ExitTable` that holds it."""
    sides = sides_of(problem)
    assert not isinstance(sides, str), sides
    absorber_of_side = [side.ending for side in sides]
    return [*(absorber_of_side.index(absorber) for absorber in range(len(problem.absorbers))), GOING]


def _resolution(sizes: Sizes) -> int:
    """Returns the resolution at which the finer mesh of `table_of`, of `2 * NODES * resolution` cells, nears `nodes`.

    It is even, since `DensityEstimator.run` also solves at half of it.
    """
    return max(2 * round(sizes.nodes / NODES / 4), _LEAST_RESOLUTION)


@jit
def _logs_at(table: ExitTable, times: Float[Array, " time"]) -> Float[jax.Array, "time 3"]:
    """Returns `table.at` each of these times since `t0`."""
    return jax.vmap(table.at)(times)
