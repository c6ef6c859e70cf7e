"""Paths saved at chosen times."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.axes import finished, literal, next_colour, panels
from sdeprob.errors import warn
from sdeprob.laws import export
from sdeprob.laws.empirical import paired_distance
from sdeprob.problem.dates import rounding_of
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.refinement import Measured, OnProgress, refine
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState, terminal_payment
from sdeprob.simulation.time_grid import FIRST_PAIRS, TimeGrid, piece_weights
from sdeprob.timing.timeline import Timeline, find_timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_NUMBERS = 2**28
_TOLERANCE = 0.005
_PILOT_PATHS, _PILOT_TIMES, _PILOT_STARTS = 2048, 8, 3
_MOST_TO_MEND_NAN = 10_000  # steps; paths that are NaN with more are the model's fault
_MOST_PANELS, _MOST_LINES = 6, 30


@dataclass(frozen=True, repr=False, eq=False)
class Paths:
    """Simulated paths. An absorbed path stays where it ended. On a date, a path is seen after what happens then.

    Attributes:
        times: As given.
        accrued: The discounted return so far, of shape `batch + (paths, times)`.
    """

    times: np.ndarray
    accrued: np.ndarray
    _flat: np.ndarray
    _starts: np.ndarray
    _layout: Layout

    @property
    def states(self) -> Any:
        """The states in the form of `x0`, with leading axes `batch + (paths, times)`."""
        return self._layout.unflatten(self._flat)

    @property
    def tracked(self) -> dict[str, np.ndarray]:
        """Each running extreme in the model's `track`, of shape `batch + (paths, times)`."""
        return dict(zip(self._layout.tracked, np.moveaxis(self._flat[..., self._layout.size :], -1, 0), strict=True))

    @property
    def _names(self) -> tuple[str, ...]:
        return self._layout.names + self._layout.tracked

    def plot(self, *, ax: Any = None, label: str | None = None) -> "Figure":
        """Up to 30 paths of the first five components, and of the return so far."""
        curves = [*zip(self._names, np.moveaxis(self._flat, -1, 0), strict=True)][: _MOST_PANELS - 1]
        curves.append(("accrued return", self.accrued))
        order, rows = np.argsort(self.times), panels(ax, len(curves), 1, (7, 0.4 + 1.7 * len(curves)), sharex=True)
        colour = next_colour(rows[0])
        for axes, (name, values) in zip(rows, curves, strict=False):
            lines = values.reshape(-1, len(order))
            shown = lines[:: max(len(lines) // _MOST_LINES, 1)][:_MOST_LINES]
            style = {"color": colour, "linewidth": 0.7, "alpha": 0.6, "marker": "." if len(order) == 1 else None}
            axes.plot(self.times[order], shown[:, order].T, **style)[0].set_label(literal(label))
            axes.set_ylabel(literal(name))
        rows[-1].set_xlabel("time")
        return finished(rows[0])

    def to_arviz(self) -> Any:
        """The paths as draws of `states` and `accrued`, over the dimension `time`."""
        dims, coords = export.start_axes(self._starts, self._layout.names)
        return export.posterior(
            {
                "states": ([*dims, "time", "component"], np.moveaxis(self._flat, -3, 0)),
                "accrued": ([*dims, "time"], np.moveaxis(self.accrued, -2, 0)),
            },
            {**coords, "time": self.times, "component": list(self._names)},
            {},
            export.PATHS,
        )

    def __repr__(self) -> str:
        *batch, paths, times = self.accrued.shape
        return f"Paths({paths} paths at {times} times" + (f", from starts of shape {tuple(batch)})" if batch else ")")


def sample_paths(problem: FullProblem, starts: np.ndarray, times: Any, paths: int, key: Array) -> Paths:
    times, dtype = checked_times(problem, times), np.asarray(times).dtype
    flat_starts = starts.reshape(-1, problem.layout.size)
    numbers = len(flat_starts) * paths * len(times) * (problem.dimension + 1)
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"simulate would return {numbers:.3g} numbers, and its limit is {MOST_NUMBERS:.3g}: lower paths or times."
        )
    timeline, distinct, order = timeline_through(problem, flat_starts, times, dtype)
    steps, error = accurate_steps(problem, flat_starts, timeline, distinct, key, _TOLERANCE)
    simulation = saving_at(problem, timeline, distinct, steps, key)
    values = _run(simulation, flat_starts, paths, levels=1)[:, 0]
    if not np.isfinite(values).all():
        raise explain_failure(simulation, flat_starts, paths, Platen(), np.isfinite(values).all((0, 1)))
    if error > _TOLERANCE:
        warn(
            f"simulate stopped at {2 * simulation.grid.pairs} steps, with an estimated error of {error:.2g} of the "
            "spread. Simulate a shorter span of times."
        )
    values = np.moveaxis(values[order], -1, 0).reshape(*starts.shape[:-1], paths, len(times), -1)
    return Paths(times, values[..., -1], np.asarray(problem.layout.wrapped(values[..., :-1])), starts, problem.layout)


def checked_times(problem: FullProblem, times: Any) -> np.ndarray:
    given = np.atleast_1d(np.asarray(times))
    if given.dtype.kind not in "iuf" or given.ndim != 1 or not given.size or not np.isfinite(given).all():
        raise ValueError("times must be a list of finite numbers, in the model's unit of time.")
    first, last = problem.t0, np.inf if problem.horizon is None else problem.horizon
    exact = given.astype(float)
    for end in (first, last):  # jnp.linspace gives its ends in float32
        exact[np.isclose(exact, end, rtol=2e-7 if given.dtype == np.float32 else 1e-14, atol=0)] = end
    if exact.min() < first or exact.max() > last:
        raise ValueError(
            f"times must lie from t0 = {first:g} to the horizon, {last:g}; got {exact.min():g} to {exact.max():g}."
        )
    return exact


def timeline_through(
    problem: FullProblem, starts: np.ndarray, times: np.ndarray, dtype: Any
) -> tuple[Timeline, np.ndarray, np.ndarray]:
    """Up to the last time; the distinct times, each on any date that it misses by rounding; and each time's index."""
    (distinct, order), rounding = np.unique(times, return_inverse=True), rounding_of(dtype)
    timeline = find_timeline(problem, distinct[-1], starts, with_clocks=True, rounding=rounding)
    if timeline.warning:
        warn(timeline.warning)
    whole, places = timeline.split(distinct, rounding if timeline.inset else 0)
    return timeline, whole.times[places], order


def saving_at(problem: FullProblem, timeline: Timeline, times: np.ndarray, steps: int, key: Array) -> Simulation:
    """With `steps` over the whole span, and more where breakpoints and save times need them."""
    if timeline.times[-1] == timeline.times[0]:
        return Simulation(problem, TimeGrid.of(timeline, np.ones(1)), NoiseSource(key), np.zeros(len(times), int))
    finer, saved = timeline.split(times, 0)
    wanted = np.interp(finer.times, timeline.times, np.r_[0, piece_weights(timeline).cumsum()]) * steps / 2
    grid = TimeGrid.of(finer, np.maximum(np.ceil(np.diff(wanted) - 1e-6), 1))
    return Simulation(problem, grid, NoiseSource(key), grid.indices[saved] // 2)


def _observe(problem: FullProblem, state: PathState) -> Array:
    accrued = state.accrued
    if problem.horizon is not None:
        accrued += jnp.where(state.elapsed >= problem.horizon - problem.t0, terminal_payment(problem, state), 0)
    return jnp.append(problem.floored(state.point(problem)).flat, accrued)


def _run(simulation: Simulation, starts: np.ndarray, paths: int, levels: int) -> np.ndarray:
    """Axes `(time, level, component, path)`, with the return as the last component."""
    values = simulate_levels(simulation, starts, range(paths), Platen(), _observe, levels=levels)
    return values.reshape(*values.shape[:3], -1)


def accurate_steps(
    problem: FullProblem, starts: np.ndarray, timeline: Timeline, times: np.ndarray, key: Array, tol: float
) -> Measured[int]:
    """So many steps over the timeline that half as many hardly change the law of any component, at these times."""
    if times[-1] == problem.t0:
        return Measured(2, 0.0)
    checked = times[np.linspace(len(times) - 1, 0, _PILOT_TIMES).astype(int)[::-1]]
    starts = starts[np.unique(np.linspace(0, len(starts) - 1, _PILOT_STARTS).astype(int))]
    paths, first = (_PILOT_PATHS, 2 * FIRST_PAIRS) if problem.is_random else (1, 32 * FIRST_PAIRS)
    simulation = partial(saving_at, problem, timeline, checked, key=key)

    def run(steps: int, _: OnProgress) -> Measured[bool]:
        """Whether the fine paths stayed finite, and their error."""
        values = _run(simulation(steps), starts, paths, levels=2)
        fine, coarse = np.moveaxis(values, 1, 0).reshape(2, len(checked), -1, len(starts), paths)
        if not np.isfinite(values).all():
            return Measured(bool(np.isfinite(fine).all()), np.inf)
        spread = np.abs(fine - np.median(fine, axis=-1, keepdims=True)).mean(-1).max(0)
        size = np.abs(fine).mean(-1).max(0)
        scale = np.where(spread > 1e-10 * size, spread, size) + np.finfo(float).tiny
        return Measured(True, (paired_distance(fine, coarse).max(0) / scale).max())

    def seconds(steps: int) -> float:
        return 2 * int(simulation(steps).grid.pairs) * max(paths * len(starts) * step_seconds(problem, Platen()), 5e-6)

    def finer(steps: int, last: Measured[bool], budget: float) -> int | None:
        return 2 * steps if seconds(2 * steps) <= budget and (last.value or steps < _MOST_TO_MEND_NAN) else None

    refined = refine(first, run, finer, tol, seconds=seconds)
    return Measured(refined.sizes, refined.result.error)
