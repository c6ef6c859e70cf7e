"""`Paths` holds sample paths at chosen times, and plots and exports them.

The paths take as many steps between those times as a pilot run finds that their laws need.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from sdeprob._runtime.arrays import Array, KeyData
from sdeprob.accuracy.save_times import accurate_steps, checked_times, saved_states, saving_at, timeline_through
from sdeprob.errors import warn
from sdeprob.laws import export
from sdeprob.laws.axes import AxesLike, finished, literal, next_colour, panels
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.simulation.failure import explain_failure
from sdeprob.simulation.scheme import Platen

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NUMBERS = 2**28  # in one result, which is 2 GiB of float64
_STEP_TOLERANCE = 0.005  # of a component's spread: how far halving the number of steps may move its law
_MOST_PLOTTED_COMPONENTS = 5
_MOST_PLOTTED_PATHS = 30


@dataclass(frozen=True, repr=False, eq=False)
class Paths:
    """Simulated paths. An absorbed path stays where it ended. On a date, a path is seen after what happens then.

    Attributes:
        times: The times at which the paths are seen, in the order in which they were given.
        accrued: The discounted return so far, of shape `batch + (paths, times)`.
    """

    times: Float[np.ndarray, " time"]
    accrued: Float[np.ndarray, "*batch path time"]
    _flat: Float[np.ndarray, "*batch path time component"]  # the flat states, followed by any running extremes
    _starts: Float[np.ndarray, "*batch d"]
    _layout: Layout

    @property
    def states(self) -> Any:
        """The states in the form of `x0`, with leading axes `batch + (paths, times)`."""
        return self._layout.unflatten(self._flat)

    @property
    def tracked(self) -> dict[str, np.ndarray]:
        """Each running extreme in the model's `track`, of shape `batch + (paths, times)`."""
        extremes = np.moveaxis(self._flat[..., self._layout.size :], -1, 0)
        return dict(zip(self._layout.tracked, extremes, strict=True))

    @property
    def _names(self) -> tuple[str, ...]:
        """The name of each component of `_flat`."""
        return self._layout.names + self._layout.tracked

    def plot(self, *, ax: AxesLike = None, label: str | None = None) -> "Figure":
        """Plots up to 30 paths of the first five components, and of the return so far, each in a panel of its own."""
        components = list(zip(self._names, np.moveaxis(self._flat, -1, 0), strict=True))
        curves = [*components[:_MOST_PLOTTED_COMPONENTS], ("accrued return", self.accrued)]
        rows = panels(ax, rows=len(curves), columns=1, size=(7, 0.4 + 1.7 * len(curves)), sharex=True)
        colour = next_colour(rows[0])
        marker = "." if len(self.times) == 1 else None  # a line through a single time would not show
        in_order = np.argsort(self.times)
        for axes, (name, values) in zip(rows, curves, strict=False):
            paths = values.reshape(-1, len(self.times))
            stride = max(len(paths) // _MOST_PLOTTED_PATHS, 1)  # spreads the choice over a batch of starts
            shown = paths[::stride][:_MOST_PLOTTED_PATHS, in_order]
            lines = axes.plot(self.times[in_order], shown.T, color=colour, linewidth=0.7, alpha=0.6, marker=marker)
            lines[0].set_label(literal(label))
            axes.set_ylabel(literal(name))
        rows[-1].set_xlabel("time")
        return finished(rows[0])

    def to_arviz(self) -> Any:
        """Returns the paths as ArviZ draws of `states` and `accrued`, over the dimension `time`."""
        batch_dims, batch_coords = export.start_axes(self._starts, self._layout.names)
        # ArviZ takes the draws, which are the paths, on the first axis.
        variables = {
            "states": ([*batch_dims, "time", "component"], np.moveaxis(self._flat, -3, 0)),
            "accrued": ([*batch_dims, "time"], np.moveaxis(self.accrued, -2, 0)),
        }
        coords = {**batch_coords, "time": self.times, "component": list(self._names)}
        return export.posterior(variables, coords, attrs={}, origin=export.PATHS)

    def __repr__(self) -> str:
        *batch, paths, times = self.accrued.shape
        of_the_batch = f", from starts of shape {tuple(batch)}" if batch else ""
        return f"Paths({paths} paths at {times} times{of_the_batch})"


def sample_paths(
    problem: FullProblem, starts: Float[Array, "*batch d"], times: ArrayLike, paths: int, key: KeyData
) -> Paths:
    """Returns the result of `Model.simulate`: so many paths from each start, seen at the user's `times`."""
    exact_times = checked_times(problem, times)
    starts = np.asarray(starts)
    flat_starts = starts.reshape(-1, problem.layout.size)
    numbers = len(flat_starts) * paths * len(exact_times) * (problem.dimension + 1)
    if numbers > _MOST_NUMBERS:
        raise ValueError(
            f"simulate would return {numbers:.3g} numbers, and its limit is {_MOST_NUMBERS:.3g}: lower paths or times."
        )

    timeline, distinct_times, time_indices = timeline_through(
        problem, flat_starts, exact_times, np.asarray(times).dtype
    )
    steps, step_error = accurate_steps(problem, flat_starts, timeline, distinct_times, key, _STEP_TOLERANCE)
    simulation = saving_at(problem, timeline, distinct_times, steps, key)
    saved = saved_states(simulation, flat_starts, paths, levels=1)[:, 0]  # its axes are (time, component, path)
    if not np.isfinite(saved).all():
        raise explain_failure(simulation, flat_starts, paths, Platen(), np.isfinite(saved).all((0, 1)))
    if step_error > _STEP_TOLERANCE:
        warn(
            f"simulate stopped at {2 * simulation.grid.pairs} steps, with an estimated error of {step_error:.2g} of "
            "the spread. Simulate a shorter span of times."
        )

    # The axes become (*batch, path, time, component), with the times in the user's order. The last component is the
    # accrued return.
    by_path = np.moveaxis(saved[time_indices], -1, 0).reshape(*starts.shape[:-1], paths, len(exact_times), -1)
    states = np.asarray(problem.layout.wrapped(by_path[..., :-1]))
    accrued = by_path[..., -1]
    return Paths(exact_times, accrued, states, starts, problem.layout)
