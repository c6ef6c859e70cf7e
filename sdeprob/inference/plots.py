"""A picture of a fit's residuals."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy import stats

from sdeprob._runtime.arrays import middle_levels
from sdeprob.inference.posterior import Posterior
from sdeprob.laws.axes import finished, literal, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DRAWS = 32  # of the posterior, over which each residual is averaged
_MOST_COLUMNS = 6  # of the data, that are shown


def plot_residuals(posterior: Posterior, ax: "Axes | None", label: str | None) -> "Figure":
    """Draws the residuals in their order, and in a normal Q-Q plot. If `ax` is given, it gets the Q-Q plot alone."""
    data = posterior.data
    # `sequence_panels` holds the panel of the residuals in their order, or is empty if `ax` is given.
    *sequence_panels, qq_panel = panels(ax, 1, 2, (9, 3.3), width_ratios=(2, 1), sharey=True)
    abscissae = data.coords["time"] if data.dimension == "time" else np.arange(len(data.rows))
    date_rotation = 30 if abscissae.dtype.kind == "M" else 0
    columns = _residuals_by_column(posterior)

    for name, residuals in columns[:_MOST_COLUMNS]:
        ordered = np.sort(residuals[np.isfinite(residuals)])
        normal_quantiles = stats.norm.ppf(middle_levels(len(ordered)))
        legend = literal(label, name if len(columns) > 1 else None)
        (points,) = qq_panel.plot(normal_quantiles, ordered, ".", markersize=3, label=legend)
        for panel in sequence_panels:
            panel.plot(abscissae, residuals, ".", markersize=3, color=points.get_color())
            panel.set(xlabel=data.dimension, ylabel="residual")
            panel.tick_params("x", labelrotation=date_rotation)

    # The band is for a sample as large as the last column that was drawn.
    band = _order_statistics_band(len(normal_quantiles))
    qq_panel.fill_between(normal_quantiles, *band, color="0.85", linewidth=0, zorder=0)
    qq_panel.set(xlabel="normal quantile", ylabel=None if sequence_panels else "residual")
    return finished(qq_panel)


def _residuals_by_column(posterior: Posterior) -> list[tuple[str, Float[np.ndarray, " row"]]]:
    """Returns the name and the mean normal scores of each column that has any, with NaN where nothing was observed."""
    data = posterior.data
    scores = posterior.predictions_at(posterior.some_positions(_DRAWS)).scores.mean(0)
    scores = np.where(np.isnan(data.values), np.nan, scores[data.rows][:, data.column_indices])
    return [(name, column) for name, column in zip(data.columns, scores.T, strict=True) if np.isfinite(column).any()]


def _order_statistics_band(count: int) -> Float[np.ndarray, "2 rank"]:
    """Returns the central 95% interval of each order statistic of so many standard normals.

    The `k`th smallest of `n` uniforms has the law Beta(k, n + 1 - k).
    """
    ranks = np.arange(1, count + 1)
    return stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, ranks[::-1]))
