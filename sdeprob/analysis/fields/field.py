"""`ReturnField`: the law of the return as a function of the start."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sdeprob._runtime.arrays import is_traced, middle_levels
from sdeprob.analysis.fields.neural import NetworkTable
from sdeprob.analysis.fields.scattered import ScatteredTable
from sdeprob.analysis.fields.table import LawTable
from sdeprob.errors import warn
from sdeprob.laws import files
from sdeprob.laws.axes import finished, literal, next_colour, panels
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.quantiles import shift_and_dilation
from sdeprob.laws.returns import Returns
from sdeprob.pde.mesh import Mesh
from sdeprob.problem.state import Layout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_EXPORTED = {1: 9, 2: 4}  # starts along each axis
_MOST_STARTS = 2**15
_MOST_SHOWN = 4


class Metadata(NamedTuple):
    """What a field knows beside its laws. All of it is JSON."""

    tol: float
    error: float
    centre: list[float]  # the model's x0, flat
    is_stationary: bool
    is_discrete: bool = False
    particles: int | None = None


@dataclass(frozen=True, repr=False, eq=False)
class ReturnField:
    """The law of the return at every start in a region, and at every time up to the horizon.

    Attributes:
        solver: The solver with every size filled in.
        diagnostics: As for `Returns`.
    """

    _table: LawTable | NetworkTable | ScatteredTable
    _layout: Layout
    _metadata: Metadata
    solver: Any
    diagnostics: Any = None

    @property
    def over(self) -> tuple[Any, Any]:
        """The region's lowest and highest corner, each in the state's form."""
        low, high = self._corners
        return self._layout.unflatten(low), self._layout.unflatten(high)

    @property
    def error(self) -> float:
        """The largest estimated error at evenly spread starts. Each `Returns` from the field has its own."""
        return self._metadata.error

    @property
    def converged(self) -> bool:
        """Whether `error` met the tolerance."""
        return self.error <= self._metadata.tol

    def __call__(self, x: Any, t: float | None = None) -> Returns:
        """The law from `x`, which may have leading batch axes, at time `t`. Returns are discounted to `t`."""
        if is_traced(x, t):
            raise ValueError("A field is read on the host, so x and t cannot come from jit, vmap or grad.")
        starts = self._layout.flatten_batch("x", x)
        returns = self._returns(self._inside(starts), t)
        if not np.all(returns.converged) and self.converged:
            warn(
                f"The field's estimated error here is {np.max(returns.error):.2g}, above tol={self._metadata.tol:g}. "
                "Close to an ending, or to the horizon, use evaluate_returns at that start."
            )
        return returns

    def plot(self, t: float | None = None, *, ax: Any = None, label: str | None = None) -> "Figure":
        """A fan chart of the quantiles against the start. Up to four components vary in turn about `x0`."""
        axes = self._table.axes[1:]
        centre = [nodes[abs(nodes - place).argmin()] for nodes, place in zip(axes, self._metadata.centre, strict=True)]
        lines = []
        for axis, nodes in enumerate(axes[:_MOST_SHOWN]):
            nodes = nodes if self._metadata.is_discrete else np.union1d(nodes, np.linspace(nodes[0], nodes[-1], 65))
            starts = np.where(np.arange(len(axes)) == axis, nodes[:, None], centre)
            lines.append(self._returns(starts, t)._estimate)
        return fan_chart(
            lines,
            is_discrete=self._metadata.is_discrete,
            error=None if self.converged else self.error,
            ax=ax,
            label=label,
        )

    def to_arviz(self, t: float | None = None) -> Any:
        """Draws at evenly spread starts, which are the coordinates. For others, use `field(x).to_arviz()`.

        In more than two dimensions they lie on the region's diagonal.
        """
        axes = self._table.axes[1:]
        if len(axes) > 2:
            return self._returns(np.linspace(self._corners[0], self._corners[1], 11)[1:-1], t).to_arviz()
        if not self._metadata.is_discrete:
            axes = tuple(np.linspace(nodes[0], nodes[-1], _EXPORTED[len(axes)] + 2)[1:-1] for nodes in axes)
        return self._returns(Mesh(axes, ()).points, t).to_arviz()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `sp.load`. If that fails, an older file at `path` stays whole."""
        extra = {"facts": self._metadata._asdict(), "keys": self._layout.keys, "shapes": self._layout.shapes}
        extra["labels"] = self._layout.labels
        files.write(path, "field", self._table.variables(), self._layout.names, self.solver, self.diagnostics, extra)

    @classmethod
    def _from_contents(cls, contents: files.Contents, solver: Any, diagnostics: Any) -> "ReturnField":
        arrays = contents.arrays
        header = contents.header
        kind = LawTable if "edges" in arrays else ScatteredTable if "generator_factors" in arrays else NetworkTable
        table = kind.from_arrays(arrays)
        layout = Layout(
            tuple(header["keys"]), tuple(map(tuple, header["shapes"])), labels=tuple(header.get("labels", ()))
        )
        return cls(table, layout, Metadata(**header["facts"]), solver, diagnostics)

    def __repr__(self) -> str:
        times = self._table.axes[0]
        verdict = "converged" if self.converged else "NOT converged"
        spans = self._spans() + (f", t from {times[0]:g} to {times[-1]:g}" if len(times) > 1 else "")
        return f"ReturnField over {spans}\nerror   {self.error:.2g} of the spread, {verdict}\nsolver  {self.solver!r}"

    @property
    def _corners(self) -> np.ndarray:
        return np.array([nodes[[0, -1]] for nodes in self._table.axes[1:]]).T

    def _spans(self) -> str:
        ends = zip(self._layout.names, *self._corners, strict=True)
        spans = [f"{name} from {low:g} to {high:g}" for name, low, high in ends]
        return ", ".join(spans[:_MOST_SHOWN] + ["..."] * (len(spans) > _MOST_SHOWN))

    def _inside(self, starts: np.ndarray) -> np.ndarray:
        low, high = self._corners
        inside = np.clip(starts, low, high)
        if self._metadata.is_discrete and not np.isin(starts, self._table.axes[1]).all():
            raise ValueError(f"x must be a state's index, from 0 to {high[0]:g}, or several.")
        if not np.allclose(starts, inside, rtol=2e-7, atol=0):  # jnp.linspace gives its ends in float32
            raise ValueError(f"x lies outside the solved region, {self._spans()}: solve again with a wider over=.")
        if starts.size > _MOST_STARTS * starts.shape[-1]:
            raise ValueError(f"x holds more than {_MOST_STARTS} starts, which is the limit: read them in parts.")
        return inside

    def _time(self, t: Any) -> float:
        times = self._table.axes[0]
        if t is not None and (np.ndim(t) or np.asarray(t).dtype.kind not in "iuf" or not np.isfinite(t)):
            raise ValueError(f"t must be one finite number; got {t!r}.")
        if t is None or self._metadata.is_stationary:
            return times[0]
        if not np.isclose(t, np.clip(t, times[0], times[-1]), rtol=2e-7, atol=0):
            raise ValueError(
                f"t is {t:g}, and the field covers t from {times[0]:g} to {times[-1]:g}. "
                f"Solve model.replace(t0={t:g}). Dates given by every= count from t0, so list those first."
            )
        return float(np.clip(t, times[0], times[-1]))

    def _returns(self, starts: np.ndarray, t: float | None) -> Returns:
        flat = starts.reshape(-1, starts.shape[-1])
        count = self._metadata.particles
        law, solved, added = self._table.at(np.c_[np.full(len(flat), self._time(t)), flat])
        error = solved + added
        particles = law.quantile(law.for_each_law(middle_levels(count))) if count else None
        converged = error <= self._metadata.tol
        estimate = Estimate(
            law, shift_and_dilation(law, error), error, converged, None, flat, self._layout.names, particles
        )
        return Returns(estimate.reshape(starts.shape[:-1]), self.solver, self.diagnostics)


# MERGED:
# The fan chart.


_TAILS = (0.01, 0.05, 0.25)


def fan_chart(lines: list[Estimate], *, is_discrete: bool, error: float | None, ax: Any, label: str | None) -> "Figure":
    """Panel `i` shows a batch of starts that differ in component `i`."""
    from matplotlib.ticker import MaxNLocator

    drawn = panels(ax, 1, len(lines), (2 + 3.5 * len(lines), 3.5), sharey=True)
    colour = next_colour(drawn[0])
    flag = "" if error is None else f"not converged: error {error:.2g}"
    for component, (axes, line) in enumerate(zip(drawn, lines, strict=False)):
        law = line.law
        places = line.starts[:, component]
        for rank, tail in enumerate(_TAILS, 1):
            low, high = law.quantile(law.for_each_law([tail, 1 - tail])).T
            style = {"color": colour, "alpha": 0.12 * rank, "linewidth": 0}
            style["label"] = f"{tail:.0%} to {1 - tail:.0%}" * (label is None)
            if is_discrete:
                axes.bar(places, high - low, 0.6, low, **style)
            else:
                axes.fill_between(places, low, high, **style)
        axes.plot(
            places, law.median(), "_" if is_discrete else "-", color=colour, label=literal(label or "median", flag)
        )
        axes.plot(places, law.mean(), "x" if is_discrete else "--", color=colour, label="mean" * (label is None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_discrete, steps=[1, 2, 5, 10]))
        others = [
            f"{line.names[other]} = {line.starts[0, other]:.3g}"
            for other in np.arange(len(lines))
            if other != component
        ]
        axes.set_xlabel(literal(f"start {line.names[component]}" + (f", at {others[0]}" if len(others) == 1 else "")))
    drawn[0].set_ylabel("return")
    return finished(drawn[0])
