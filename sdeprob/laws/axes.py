"""What every plot shares: its axes, its colour and its legend."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def panels(ax: Any, rows: int, columns: int, size: tuple[float, float], **layout: Any) -> list[Any]:
    """New axes, or those given. Where fewer are given, they are for the first panels."""
    import matplotlib.pyplot as plt

    if ax is None:
        return list(plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **layout)[1].flat)
    given = list(np.ravel(ax))
    if not given or not all(isinstance(one, plt.Axes) for one in given):
        raise ValueError(f"ax must be a Matplotlib Axes, or one for each panel, as in figure.axes; got {ax!r}.")
    return given[: rows * columns]


def next_colour(axes: Any) -> Any:
    (line,) = axes.plot([], [])
    line.remove()
    return line.get_color()


def literal(*texts: Any) -> str:
    """A user's texts, joined. Matplotlib would read dollars as mathematics, and hide a label that starts with `_`."""
    text = ", ".join(str(one) for one in texts if one not in (None, "")).replace("$", r"\$")
    return " " * text.startswith("_") + text


def finished(axes: Any, **legend: Any) -> "Figure":
    """Its figure, with a legend here if anything has a label."""
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", **legend)
    figure = axes.figure.figure  # that of a subfigure too
    figure._repr_mimebundle_ = partial(_shown_once, figure)
    return figure


def _shown_once(figure: "Figure", **_: Any) -> dict[str, Any]:
    """A notebook shows a cell's value, and then every open figure."""
    import matplotlib.pyplot as plt

    if "inline" in plt.get_backend():
        plt.close(figure)
    return {}
