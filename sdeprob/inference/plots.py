"""A picture of a fit's residuals."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

from sdeprob.inference.posterior import Posterior
from sdeprob.laws.plots import literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS, _MOST_COLUMNS = 32, 6


def plot_residuals(posterior: Posterior, ax: Any, label: str | None) -> "Figure":
    table, ordered = posterior.table, None
    scores = posterior.at(posterior.some_positions(_DRAWS)).scores.mean(0)[table.rows][:, table.places]
    scores = np.where(np.isnan(table.values), np.nan, scores)
    if ax is None:
        ordered, ax = plt.subplots(1, 2, figsize=(9, 3.2), width_ratios=(2, 1), sharey=True, layout="constrained")[1]
    places = table.coords["time"] if table.dimension == "time" else np.arange(len(scores))
    columns = [(name, own) for name, own in zip(table.columns, scores.T, strict=True) if np.isfinite(own).any()]
    for name, own in columns[:_MOST_COLUMNS]:
        seen = np.sort(own[np.isfinite(own)])
        ranks = np.arange(1, len(seen) + 1)
        normal, text = (
            stats.norm.ppf((ranks - 0.5) / len(seen)),
            ", ".join([label] * bool(label) + [name] * (len(columns) > 1)),
        )
        (points,) = ax.plot(normal, seen, ".", markersize=3, label=literal(text) or None)
        if ordered is not None:
            ordered.plot(places, own, ".", markersize=3, color=points.get_color())
            ordered.set(xlabel=table.dimension, ylabel="residual")
    band = stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, ranks[::-1]))
    ax.fill_between(normal, *band, color="0.85", linewidth=0, zorder=0)
    ax.set(xlabel="normal quantile", ylabel="residual" if ordered is None else None)
    if label or len(columns) > 1:
        ax.legend()
    return ax.figure
