"""`Paths`: sample paths at chosen times, with their plot and their export."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import warn
from sdeprob.laws import export
from sdeprob.laws.axes import finished, literal, next_colour, panels
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.scheme import Platen

if TYPE_CHECKING:
    from matplotlib.figure import Figure
from sdeprob.accuracy.save_times import accurate_steps, checked_times, saved_states, saving_at, timeline_through

MOST_NUMBERS = 2**28
_TOLERANCE = 0.005
_MOST_PANELS = 6
_MOST_LINES = 30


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
        order = np.argsort(self.times)
        rows = panels(ax, len(curves), 1, (7, 0.4 + 1.7 * len(curves)), sharex=True)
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
    values = saved_states(simulation, flat_starts, paths, levels=1)[:, 0]
    if not np.isfinite(values).all():
        raise explain_failure(simulation, flat_starts, paths, Platen(), np.isfinite(values).all((0, 1)))
    if error > _TOLERANCE:
        warn(
            f"simulate stopped at {2 * simulation.grid.pairs} steps, with an estimated error of {error:.2g} of the "
            "spread. Simulate a shorter span of times."
        )
    values = np.moveaxis(values[order], -1, 0).reshape(*starts.shape[:-1], paths, len(times), -1)
    return Paths(times, values[..., -1], np.asarray(problem.layout.wrapped(values[..., :-1])), starts, problem.layout)
