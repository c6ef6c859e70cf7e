"""Several laws of one return, side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from sdeprob._runtime.arrays import is_traced
from sdeprob.laws import export, given
from sdeprob.laws.display import statistics
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.given import from_distribution
from sdeprob.laws.plots import plot_laws
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.laws.returns import Returns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_RESULTS = 64


class Comparison(pd.DataFrame):
    """The table that `compare` gives. `attrs["error"][statistic][row]` is each statistic's error bar."""

    _metadata = ["_estimates"]  # noqa: RUF012
    _estimates: dict[str, Estimate]

    def plot(
        self, *, kind: Literal["density", "cdf", "tail"] | None = None, ax: Any = None, label: str | None = None
    ) -> "Figure":
        """The laws, overlaid as by `Returns.plot`. `label` goes before each name."""
        return plot_laws(
            {f"{label}, {name}" if label else name: one for name, one in self._estimates.items()}, kind, None, ax
        )

    def to_arviz(self) -> Any:
        """Stratified draws of each law, as `returns` along the dimension `solver`, which also has each `error`."""
        estimates = list(self._estimates.values())
        dims, coords = export.start_axes(estimates[0].starts, estimates[0].names)
        coords |= {
            "solver": list(self._estimates),
            "error": ("solver", [one.reported_error.max() for one in estimates]),
            "converged": ("solver", [int(one.converged.all()) for one in estimates]),
        }
        draws = np.random.default_rng(0).permuted([export.stratified(one.law) for one in estimates], axis=-1)
        return export.posterior(
            {"returns": (["solver", *dims], np.moveaxis(draws, -1, 0))}, coords, {}, export.STRATIFIED
        )


def compare(results: Mapping[str, Any]) -> Comparison:
    """A table with a row for each result: its statistics, its `error`, and its `distance` to each of the others.

    The table also has `plot()` and `to_arviz()`. Batches of one shape have a row for each result and start.

    Args:
        results: From names to `Returns`, arrays of draws, or exact laws as SciPy or NumPyro distributions.

    Example:
        >>> table = sp.compare({"grid": model.evaluate_returns(solver=sp.HJB()), "paths": model.evaluate_returns()})
        >>> table["mean"].round(2).to_dict()
        {'grid': 0.5, 'paths': 0.5}
    """
    if not isinstance(results, Mapping) or not 0 < len(results) == len(set(map(str, results))) <= MOST_RESULTS:
        raise ValueError(
            f"results must be a dict from 1 to {MOST_RESULTS} names to results, as in {{'grid': returns}}."
        )
    estimates = {str(name): _estimate_of(f"results[{name!r}]", one) for name, one in results.items()}
    if len(shapes := {one.shape for one in estimates.values()}) > 1:
        raise ValueError(f"results has batches of the shapes {sorted(shapes)}: index them down to one shape.")
    first = next(iter(estimates.values()))
    index = pd.Index(list(estimates), name="solver")
    if first.shape:
        index = pd.MultiIndex.from_product([index, first.start_labels()], names=["solver", "start"])
    found = [statistics(one) for one in estimates.values()]
    laws = [one.law for one in estimates.values()]
    columns, bars = ({name: np.ravel([one[name][at] for one in found]) for name in found[0]} for at in (0, 1))
    columns["error"] = np.ravel([one.reported_error for one in estimates.values()])
    columns["converged"] = np.ravel([one.converged for one in estimates.values()])
    for name, truth in zip(estimates, laws, strict=True):
        columns[f"distance to {name}"] = np.ravel([relative(wasserstein(law, truth), truth.scale()) for law in laws])
    table = Comparison(columns, index)
    table._estimates = estimates
    table.attrs["error"] = pd.DataFrame(bars, index).to_dict()
    return table


def _estimate_of(argument: str, result: Any) -> Estimate:
    if isinstance(result, Returns):
        if is_traced(result):
            raise ValueError(f"{argument} comes from inside jit, vmap or grad: compare it outside.")
        return result._estimate
    if (law := from_distribution(argument, result)) is not None:
        return given.of_an_exact_law(law)
    try:
        return given.of_draws(result, None)
    except ValueError as error:
        raise ValueError(f"{argument} must be a Returns, a distribution or draws: {error}") from error
