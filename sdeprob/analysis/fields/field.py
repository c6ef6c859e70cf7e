"""`ReturnField` is the law of the return as a function of the start and its time.

It checks what the user asks for, and leaves the reading to a table of one of four kinds. `SolvedField` is what a
method of solving hands over, from which the field is made.
"""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced, middle_levels, renewed
from sdeprob._runtime.entry import public_class
from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.fields.endings import EndingTable
from sdeprob.analysis.fields.neural import NetworkTable
from sdeprob.analysis.fields.scattered import ScatteredTable
from sdeprob.analysis.fields.table import LawTable
from sdeprob.errors import warn
from sdeprob.laws import files
from sdeprob.laws.axes import AxesLike, finished, literal, next_colour, panels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import QuantileFunction, shift_and_dilation
from sdeprob.laws.returns import Returns
from sdeprob.pde.mesh import Mesh
from sdeprob.problem.state import Layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

_MOST_STARTS = 2**15  # that are read in one call
_FLOAT32_ROUNDING = 2e-7  # relative; `jnp.linspace` gives its ends in float32, so they may lie this far outside
_EXPORTED_STARTS = {1: 9, 2: 4}  # along each axis, by dimension
_EXPORTED_ON_THE_DIAGONAL = 9  # starts, past two dimensions
_MOST_SHOWN_COMPONENTS = 4  # in a plot, and in a message
_PLOTTED_STARTS = 65  # evenly spaced along each axis, beside the table's own nodes
_FAN_TAILS = (0.01, 0.05, 0.25)  # each band of a fan chart leaves out this probability on either side

# Each kind has `axes`, of which the first is time. It is read with `at`, and stored by `variables` and `from_arrays`.
FieldTable = LawTable | NetworkTable | ScatteredTable | EndingTable


class FieldMetadata(NamedTuple):
    """What a field knows beside its laws. A file holds it as JSON, under these names.

    Attributes:
        tol: The tolerance that was asked for.
        error: The largest estimated error at the starts that were checked.
        centre: The model's `x0`, as a flat state.
        is_stationary: Whether the law is the same at all times.
        is_discrete: Whether the starts are the indices of a Markov chain's states.
        particles: The number of particles in each law, if a flow made them.
    """

    tol: float
    error: float
    centre: list[float]
    is_stationary: bool
    is_discrete: bool = False
    particles: int | None = None


@public_class
@dataclass(frozen=True, repr=False, eq=False)
class ReturnField:
    """The law of the return at every start in a region, and at every time up to the horizon.

    A start outside the region is refused. On a grid, laws are interpolated by cubics, none of which crosses a date or a
    switch. Close to an ending the spread vanishes, so the error as a share of it grows.

    Attributes:
        solver: The solver with every size filled in.
        diagnostics: What the solver shows of its work, as for `Returns`.
    """

    _table: FieldTable
    _layout: Layout
    _metadata: FieldMetadata
    solver: Any
    diagnostics: Any = None

    @property
    def over(self) -> tuple[Any, Any]:
        """The region's lowest and highest corner, each in the state's form."""
        low, high = self._corners
        return self._layout.unflatten(low), self._layout.unflatten(high)

    @property
    def error(self) -> float:
        """The largest estimated error at starts all over the region. Each `Returns` from the field has its own."""
        return self._metadata.error

    @property
    def converged(self) -> bool:
        """Whether `error` met the tolerance."""
        return self.error <= self._metadata.tol

    def __call__(self, x: Any, t: float | None = None) -> Returns:
        """Returns the law from `x`, which may have leading batch axes, at time `t`. The return is discounted to `t`.

        Unless the field is on a lattice, it can be read under `jit`, `vmap` and `grad`. It cannot warn there, so a law
        from outside the solved region has an infinite `error`.
        """
        if is_traced(x, t):
            return self._read_traced(x, t)
        returns = self._read(self._checked_starts(x), t)
        if self.converged and not np.all(returns.converged):  # a field that did not converge has already warned
            warn(
                f"The field's estimated error here is {np.max(returns.error):.2g}, above tol={self._metadata.tol:g}. "
                "Close to an ending, or to the horizon, use evaluate_returns at that start."
            )
        return returns

    def plot(self, t: float | None = None, *, ax: AxesLike = None, label: str | None = None) -> "Figure":
        """Plots a fan chart of the quantiles against the start. Up to four components vary in turn about `x0`."""
        shown_count = min(len(self._state_axes), _MOST_SHOWN_COMPONENTS)
        lines = [self._read(self._starts_along(component), t)._estimate for component in range(shown_count)]
        all_axes = panels(ax, rows=1, columns=shown_count, size=(2 + 3.5 * shown_count, 3.5), sharey=True)
        colour = next_colour(all_axes[0])
        for component, (axes, line) in enumerate(zip(all_axes, lines, strict=False)):
            self._draw_fan(axes, np.asarray(line.starts[:, component]), line.law, colour, label)
            axes.set_xlabel(literal(f"start {line.names[component]}") + _where_held(line, component))
        all_axes[0].set_ylabel("return")
        return finished(all_axes[0])

    def to_arviz(self, t: float | None = None) -> Any:
        """Returns ArviZ draws at evenly spread starts, which are the coordinates.

        In more than two dimensions the starts lie on the region's diagonal. For others, use `field(x).to_arviz()`.
        """
        axes = self._state_axes
        if len(axes) > 2:
            low, high = self._corners
            starts = _evenly_between(low, high, _EXPORTED_ON_THE_DIAGONAL)
        else:
            if not self._metadata.is_discrete:
                axes = tuple(_evenly_between(nodes[0], nodes[-1], _EXPORTED_STARTS[len(axes)]) for nodes in axes)
            starts = Mesh(axes, breaks=()).points
        return self._read(starts, t).to_arviz()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a netCDF file for `sp.load`. If that fails, an older file at `path` stays whole."""
        layout = self._layout
        header = {
            "facts": self._metadata._asdict(),
            "keys": layout.keys,
            "shapes": layout.shapes,
            "labels": layout.labels,
        }
        files.write(path, "field", self._table.variables(), layout.names, self.solver, self.diagnostics, header)

    @classmethod
    def _from_contents(cls, contents: files.Contents, solver: Any, diagnostics: Any) -> "ReturnField":
        """Returns the field that `save` wrote. The names of the file's arrays tell the kind of its table."""
        header, arrays = contents
        table: FieldTable
        if "edges" in arrays:
            table = LawTable.from_arrays(arrays)
        elif "generator_factors" in arrays:
            table = ScatteredTable.from_arrays(arrays)
        elif "mixture_factors" in arrays:
            table = EndingTable.from_arrays(arrays)
        else:
            table = NetworkTable.from_arrays(arrays)
        shapes = tuple(map(tuple, header["shapes"]))
        layout = Layout(tuple(header["keys"]), shapes, labels=tuple(header.get("labels", ())))
        return cls(table, layout, FieldMetadata(**header["facts"]), solver, diagnostics)

    def __repr__(self) -> str:
        times = self._table.axes[0]
        covered = self._region_text()
        if len(times) > 1:
            covered += f", t from {times[0]:g} to {times[-1]:g}"
        verdict = "converged" if self.converged else "NOT converged"
        return f"ReturnField over {covered}\nerror   {self.error:.2g} of the spread, {verdict}\nsolver  {self.solver!r}"

    @property
    def _state_axes(self) -> tuple[np.ndarray, ...]:
        """The table's nodes along each component of the state."""
        return self._table.axes[1:]

    @property
    def _corners(self) -> Float[np.ndarray, "2 d"]:
        """The region's lowest and highest corner, as flat states."""
        return np.array([nodes[[0, -1]] for nodes in self._state_axes]).T

    def _region_text(self) -> str:
        """Returns the ranges of the first few components, as in `"s from 80 to 120, v from 0.01 to 0.09"`."""
        ends = zip(self._layout.names, *self._corners, strict=True)
        ranges = [f"{name} from {low:g} to {high:g}" for name, low, high in ends]
        if len(ranges) > _MOST_SHOWN_COMPONENTS:
            ranges[_MOST_SHOWN_COMPONENTS:] = ["..."]
        return ", ".join(ranges)

    def _checked_starts(self, x: Any) -> Float[np.ndarray, "*batch d"]:
        """Checks the user's `x`, and returns it as flat states. One that is outside only by rounding is moved in."""
        starts = np.asarray(self._layout.flatten_batch("x", x))
        low, high = self._corners
        inside = np.clip(starts, low, high)
        if self._metadata.is_discrete and not np.isin(starts, self._state_axes[0]).all():
            raise ValueError(f"x must be a state's index, from 0 to {high[0]:g}, or several.")
        if not np.allclose(starts, inside, rtol=_FLOAT32_ROUNDING, atol=0):
            raise ValueError(
                f"x lies outside the solved region, {self._region_text()}: solve again with a wider over=."
            )
        if starts.size > _MOST_STARTS * starts.shape[-1]:
            raise ValueError(f"x holds more than {_MOST_STARTS} starts, which is the limit: read them in parts.")
        return inside

    def _checked_time(self, t: float | None) -> float:
        """Checks the user's `t`, and returns the time at which to read the table. By default that is `t0`."""
        first, last = self._table.axes[0][[0, -1]]
        if t is None:
            return first
        is_real_number = np.ndim(t) == 0 and np.asarray(t).dtype.kind in "iuf"
        if not (is_real_number and np.isfinite(t)):
            raise ValueError(f"t must be one finite number; got {t!r}.")
        if self._metadata.is_stationary:
            return first
        inside = np.clip(t, first, last)
        if not np.isclose(t, inside, rtol=_FLOAT32_ROUNDING, atol=0):
            raise ValueError(
                f"t is {t:g}, and the field covers t from {first:g} to {last:g}. "
                f"Solve model.replace(t0={t:g}). Dates given by every= count from t0, so list those first."
            )
        return float(inside)

    def _read_traced(self, x: Any, t: Any) -> Returns:
        """Returns the laws from the user's `x` and `t`, of which one at least is traced."""
        if isinstance(self._table, LawTable):
            raise ValueError(
                "This field is on a lattice, which is read on the host, so x and t cannot come from jit, vmap or grad. "
                'Solve it with sp.JKO(form="generator") or sp.NeuralQuantiles().'
            )
        starts = jnp.asarray(self._layout.flatten_batch("x", x), float)
        if is_traced(t) and jnp.ndim(t):
            raise ValueError(f"t must be one number; got the shape {jnp.shape(t)}. Use vmap for several.")
        time = (
            t if is_traced(t) and not self._metadata.is_stationary else self._checked_time(None if is_traced(t) else t)
        )
        flat_starts = starts.reshape(-1, starts.shape[-1])
        points = jnp.c_[jnp.full(len(flat_starts), time, float), flat_starts]
        # JAX would otherwise reuse the table's casts from a call in another precision.
        found = renewed(self._table).at(points)
        low, high = np.c_[self._table.axes[0][[0, -1]], self._corners]
        slack = _FLOAT32_ROUNDING * np.maximum(np.abs(low), np.abs(high))
        is_covered = ((points >= low - slack) & (points <= high + slack)).all(1)
        return self._as_returns(starts, found.laws, jnp.where(is_covered, found.error, np.inf))

    def _read(self, starts: Float[np.ndarray, "*batch d"], t: float | None) -> Returns:
        """Returns the laws from flat starts within the region, at the user's `t`."""
        flat_starts = starts.reshape(-1, starts.shape[-1])
        times = np.full(len(flat_starts), self._checked_time(t))
        found = self._table.at(np.c_[times, flat_starts])
        return self._as_returns(starts, found.laws, found.error)

    def _as_returns(self, starts: Float[Array, "*batch d"], laws: QuantileFunction, error: Array) -> Returns:
        """Returns the result that has these laws, one for each of the starts in turn."""
        flat_starts = starts.reshape(-1, starts.shape[-1])
        particle_count = self._metadata.particles
        estimate = Estimate(
            law=laws,
            bias=shift_and_dilation(laws, error),
            error=error,
            converged=error <= self._metadata.tol,
            draws=None,
            starts=flat_starts,
            names=self._layout.names,
            # A table stores only laws, so a flow's particles are recovered as equally likely quantiles.
            particles=laws.quantile(laws.for_each_law(middle_levels(particle_count))) if particle_count else None,
        )
        return Returns(estimate.reshape(starts.shape[:-1]), self.solver, self.diagnostics)

    def _starts_along(self, component: int) -> Float[np.ndarray, "start d"]:
        """Returns starts that run across the region in one component. The others stay at their nodes nearest `x0`."""
        axes = self._state_axes
        centre = [nodes[np.abs(nodes - x0).argmin()] for nodes, x0 in zip(axes, self._metadata.centre, strict=True)]
        places = axes[component]
        if not self._metadata.is_discrete:
            places = np.union1d(places, np.linspace(places[0], places[-1], _PLOTTED_STARTS))
        starts = np.tile(centre, (len(places), 1))
        starts[:, component] = places
        return starts

    def _draw_fan(
        self,
        axes: "Axes",
        places: Float[np.ndarray, " start"],
        laws: QuantileFunction,
        colour: "ColorType",
        label: str | None,
    ) -> None:
        """Draws bands of quantiles, the median and the mean of a law at each place. A Markov chain's bands are bars.

        With the user's `label`, the legend has that alone, on the median.
        """
        from matplotlib.ticker import MaxNLocator

        is_discrete = self._metadata.is_discrete
        for rank, tail in enumerate(_FAN_TAILS, 1):
            low, high = laws.quantile(laws.for_each_law([tail, 1 - tail])).T
            band_label = f"{tail:.0%} to {1 - tail:.0%}" if label is None else ""
            style: dict[str, Any] = {"color": colour, "alpha": 0.12 * rank, "linewidth": 0, "label": band_label}
            if is_discrete:
                axes.bar(places, high - low, width=0.6, bottom=low, **style)
            else:
                axes.fill_between(places, low, high, **style)

        caveat = "" if self.converged else f"not converged: error {self.error:.2g}"
        median_label = literal(label or "median", caveat)
        mean_label = "mean" if label is None else ""
        axes.plot(places, laws.median(), "_" if is_discrete else "-", color=colour, label=median_label)
        axes.plot(places, laws.mean(), "x" if is_discrete else "--", color=colour, label=mean_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_discrete, steps=[1, 2, 5, 10]))


class SolvedField(NamedTuple):
    """What one method has made of a field.

    Attributes:
        table: The laws.
        error: The largest estimated error at the starts that were checked, with that of interpolation.
        tol: The tolerance for that error.
        outcome: The solver's last run. If it solved at each time apart, this is the least accurate one.
        warning: Why the field cannot meet the tolerance, if the cause is not the solver.
    """

    table: FieldTable
    error: float
    tol: float
    outcome: Outcome
    warning: str | None = None

    @property
    def converged(self) -> bool:
        """Whether the error met the tolerance."""
        return self.error <= self.tol

    @property
    def seconds(self) -> float:
        """The solver's nominal time."""
        return self.outcome.seconds

    def as_field(
        self, layout: Layout, centre: Float[Array, " d"], *, is_stationary: bool, is_discrete: bool = False
    ) -> ReturnField:
        """Returns the user's field, and warns if it missed the tolerance. `FieldMetadata` explains the arguments."""
        if self.error > self.tol:
            # If neither the method nor the solver gave a warning, only interpolation is left to blame.
            by_elimination = "Its laws change too sharply to interpolate: give a smaller over=."
            cause = self.warning or self.outcome.warning or by_elimination
            warn(f"The field missed tol={self.tol:g}, with an estimated error of {self.error:.2g}. {cause}")
        solution = self.outcome.solution
        particle_count = None if solution.particles is None else solution.particles.shape[-1]
        metadata = FieldMetadata(self.tol, self.error, centre.tolist(), is_stationary, is_discrete, particle_count)
        return ReturnField(self.table, layout, metadata, self.outcome.solver, solution.diagnostics)


def _where_held(line: Estimate, component: int) -> str:
    """Returns a further line for an axis' label, with the values of the components that do not vary along it."""
    held = [f"{name} = {value:.3g}" for name, value in zip(line.names, line.starts[0], strict=True)]
    del held[component]
    if len(held) >= _MOST_SHOWN_COMPONENTS:
        held[_MOST_SHOWN_COMPONENTS - 2 :] = ["the rest at x0"]
    return "\n" + literal("at " + ", ".join(held)) if held else ""


def _evenly_between(low: np.ndarray | float, high: np.ndarray | float, count: int) -> np.ndarray:
    """Returns so many evenly spaced points on the line from `low` to `high`, without those two ends."""
    return np.linspace(low, high, count + 2)[1:-1]
