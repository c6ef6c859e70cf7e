"""What every plot shares: its axes, its colour and its legend. Matplotlib is imported only when a plot is made."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

AxesLike: TypeAlias = "Axes | Sequence[Axes] | np.ndarray | None"  # what a user may pass as `ax`


def panels(ax: AxesLike, rows: int, columns: int, size: tuple[float, float], **layout: Any) -> list["Axes"]:
    """Returns the axes to draw a plot's panels on: the user's `ax`, or else those of a new figure.

    Where the user gives fewer axes than there are panels, they are for the first panels, and the list is shorter.

    Args:
        size: The width and the height of a new figure, in inches.
        layout: Further arguments of `plt.subplots`.
    """
    import matplotlib.pyplot as plt

    if ax is None:
        _, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **layout)
        return list(grid.flat)
    given = list(np.asarray(ax).flat)
    if not given or not all(isinstance(axes, plt.Axes) for axes in given):
        raise ValueError(f"ax must be a Matplotlib Axes, or one for each panel, as in figure.axes; got {ax!r}.")
    return given[: rows * columns]


def next_colour(axes: "Axes") -> "ColorType":
    """Takes the next colour from the cycle of these axes, by drawing an empty line and removing it."""
    (line,) = axes.plot([], [])
    line.remove()
    return line.get_color()


def literal(*texts: object) -> str:
    """Returns the texts that are not empty or `None`, joined by commas, as a label that Matplotlib shows as it is.

    Matplotlib would otherwise read dollars as mathematics, and hide a label that starts with an underscore.
    """
    label = ", ".join(str(text) for text in texts if text not in (None, ""))
    label = label.replace("$", r"\$")
    return " " + label if label.startswith("_") else label


def finished(axes: "Axes", **legend: Any) -> "Figure":
    """Adds a legend to these axes if anything on them has a label, and returns their figure for a `plot` to return."""
    handles, _ = axes.get_legend_handles_labels()
    if handles:
        axes.legend(fontsize="small", **legend)
    figure = axes.figure.figure  # the axes may belong to a subfigure, and this is then the whole figure
    figure._repr_mimebundle_ = partial(_close_in_notebook, figure)  # type: ignore[attr-defined]
    return figure


def _close_in_notebook(figure: "Figure", **_: Any) -> dict[str, Any]:
    """Closes a figure when a notebook displays it as a cell's value, and adds no format of its own to that display.

    A notebook shows a cell's value and then every open figure, so it would otherwise show this one twice.
    """
    import matplotlib.pyplot as plt

    if "inline" in plt.get_backend():
        plt.close(figure)
    return {}
