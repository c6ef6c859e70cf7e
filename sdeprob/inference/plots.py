"""A picture of a fit's residuals."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from sdeprob.inference.posterior import Posterior
from sdeprob.laws.axes import finished, literal, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 32
_MOST_COLUMNS = 6


def plot_residuals(posterior: Posterior, ax: Any, label: str | None) -> "Figure":
    table = posterior.table
    (*ordered, ax) = panels(ax, 1, 2, (9, 3.3), width_ratios=(2, 1), sharey=True)
    scores = posterior.at(posterior.some_positions(_DRAWS)).scores.mean(0)[table.rows][:, table.places]
    scores = np.where(np.isnan(table.values), np.nan, scores)
    places = table.coords["time"] if table.dimension == "time" else np.arange(len(scores))
    columns = [(name, own) for name, own in zip(table.columns, scores.T, strict=True) if np.isfinite(own).any()]
    for name, own in columns[:_MOST_COLUMNS]:
        seen = np.sort(own[np.isfinite(own)])
        ranks = np.arange(1, len(seen) + 1)
        normal = stats.norm.ppf((ranks - 0.5) / len(seen))
        (points,) = ax.plot(normal, seen, ".", markersize=3, label=literal(label, name * (len(columns) > 1)))
        for axes in ordered:
            axes.plot(places, own, ".", markersize=3, color=points.get_color())
            axes.set(xlabel=table.dimension, ylabel="residual")
            axes.tick_params("x", labelrotation=30 * (places.dtype.kind == "M"))
    band = stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, ranks[::-1]))
    ax.fill_between(normal, *band, color="0.85", linewidth=0, zorder=0)
    ax.set(xlabel="normal quantile", ylabel=None if ordered else "residual")
    return finished(ax)
