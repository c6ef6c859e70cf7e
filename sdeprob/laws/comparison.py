"""Several laws of one return, side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from sdeprob._runtime.arrays import is_traced
from sdeprob.laws import export, given
from sdeprob.laws.axes import AxesLike
from sdeprob.laws.display import statistics
from sdeprob.laws.estimate import Estimate
from sdeprob.laws.plots import plot_laws
from sdeprob.laws.quantiles import relative, wasserstein
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import SUMMARY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_RESULTS = 64  # in one table, which has a distance for every pair of them


class Comparison(pd.DataFrame):
    """The table that `compare` gives. `attrs["error"][statistic][row]` is each statistic's error bar."""

    _metadata = ["_estimates"]  # noqa: RUF012  (pandas reads this list of the attributes that are not columns)
    _estimates: dict[str, Estimate]

    def plot(
        self,
        *,
        kind: Literal["density", "cdf", "tail", "lower_tail"] | None = None,
        ax: AxesLike = None,
        label: str | None = None,
    ) -> "Figure":
        """Plots the laws, overlaid as by `Returns.plot`. `label` goes before each name."""
        prefix = f"{label}, " if label else ""
        by_label = {prefix + name: estimate for name, estimate in self._estimates.items()}
        return plot_laws(by_label.items(), kind, risk=None, ax=ax)

    def to_arviz(self) -> Any:
        """Returns stratified draws of each law, as `returns` along the dimension `solver`, which has each `error`."""
        estimates = list(self._estimates.values())
        start_dims, coords = export.start_axes(estimates[0].starts, estimates[0].names)
        coords |= {
            "solver": list(self._estimates),
            "error": ("solver", [estimate.reported_error.max() for estimate in estimates]),
            "converged": ("solver", [int(estimate.converged.all()) for estimate in estimates]),
        }
        draws = np.array([export.stratified(estimate.law) for estimate in estimates])
        # `stratified` shuffles every result in the same way, which would make their draws look correlated.
        draws = np.random.default_rng(0).permuted(draws, axis=-1)
        variables = {"returns": (["solver", *start_dims], np.moveaxis(draws, -1, 0))}
        return export.posterior(variables, coords, {}, export.STRATIFIED)


def compare(results: Mapping[str, Any]) -> Comparison:
    """Returns a table with a row for each result: its statistics, its `error`, and its `distance` to each other one.

    The table also has `plot()` and `to_arviz()`. Batches of one shape have a row for each result and start.

    Args:
        results: From names to `Returns`, arrays of draws, or exact laws as SciPy or NumPyro distributions.

    Example:
        >>> table = sp.compare({"grid": model.evaluate_returns(solver=sp.HJB()), "paths": model.evaluate_returns()})
        >>> table["mean"].round(2).to_dict()
        {'grid': 0.5, 'paths': 0.5}
    """
    by_name = _checked_estimates(results)
    estimates = list(by_name.values())
    index = pd.Index(list(by_name), name="solver")
    if estimates[0].shape:
        index = pd.MultiIndex.from_product([index, estimates[0].start_labels()], names=["solver", "start"])

    columns = {}
    bars = {}
    summaries = [statistics(estimate) for estimate in estimates]
    for statistic in SUMMARY:
        values, errors = zip(*(summary[statistic] for summary in summaries), strict=True)
        columns[statistic] = np.ravel(values)
        bars[statistic] = np.ravel(errors)
    columns["error"] = np.ravel([estimate.reported_error for estimate in estimates])
    columns["converged"] = np.ravel([estimate.converged for estimate in estimates])
    for name, truth in by_name.items():
        distances = [relative(wasserstein(estimate.law, truth.law), truth.law.scale()) for estimate in estimates]
        columns[f"distance to {name}"] = np.ravel(distances)

    table = Comparison(columns, index)
    table._estimates = by_name
    table.attrs["error"] = pd.DataFrame(bars, index).to_dict()
    return table


def _checked_estimates(results: Mapping[str, Any]) -> dict[str, Estimate]:
    """Returns an estimate for each of the user's results. They must have distinct names, and one batch shape."""
    has_distinct_names = isinstance(results, Mapping) and len(set(map(str, results))) == len(results)
    if not (has_distinct_names and 0 < len(results) <= _MOST_RESULTS):
        raise ValueError(
            f"results must be a dict from 1 to {_MOST_RESULTS} names to results, as in {{'grid': returns}}."
        )
    estimates = {str(name): _estimate_of(f"results[{name!r}]", result) for name, result in results.items()}
    shapes = {estimate.shape for estimate in estimates.values()}
    if len(shapes) > 1:
        raise ValueError(f"results has batches of the shapes {sorted(shapes)}: index them down to one shape.")
    return estimates


def _estimate_of(argument: str, result: Any) -> Estimate:
    """Returns the estimate for a `Returns`, a distribution or draws. Error messages call the result `argument`."""
    if isinstance(result, Returns):
        if is_traced(result):
            raise ValueError(f"{argument} comes from inside jit, vmap or grad: compare it outside.")
        return result._estimate
    law = given.law_of_distribution(argument, result)
    if law is not None:
        return given.estimate_of_exact_law(law)
    try:
        return given.estimate_of_draws(result, weights=None)
    except ValueError as error:
        raise ValueError(f"{argument} must be a Returns, a distribution or draws: {error}") from error
