"""A picture of where a rule stops."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.axes import finished, literal, panels
from sdeprob.problem.stopping import StoppingRule
from sdeprob.problem.tracing import Point

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POINTS, _TIMES = 401, 161


def plot_rule(rule: StoppingRule, t: float | None, ax: Any, label: str | None) -> "Figure":
    (ax,) = panels(ax, 1, 1, (5.3, 3.5))
    view, names = rule.view, rule.view.layout.names + rule.view.layout.tracked
    first, last = float(view.t0), float(view.end)
    for which, name in enumerate(rule.names):
        (line,) = ax.plot([], [], label=literal(label or f"stop: {name}" if len(rule.names) > 1 or label else "stop"))
        dates, colour = np.asarray(rule.dates)[np.asarray(rule.is_due)[:, which]], line.get_color()
        if len(names) > 1:
            moment = (first + last) / 2 if t is None else t
            moment = moment if rule.is_watched[which] or not len(dates) else dates[abs(dates - moment).argmin()]
            across, up = np.meshgrid(*np.linspace(view.region[0, :2], view.region[1, :2], _TIMES).T)
            states = np.tile(view.centre, (*across.shape, 1))
            states[..., 0], states[..., 1] = across, up
            _shade(ax, across, up, _excess(rule, which, moment + 0 * across, states), colour)
            ax.set(xlabel=literal(names[0]), ylabel=literal(names[1]), title=f"t = {moment:.4g}")
            continue
        times = np.linspace(first, last - 1e-4 * (last - first), _TIMES) if rule.is_watched[which] else dates
        across, up = np.meshgrid(
            times if t is None else [t], np.linspace(view.region[0, 0], view.region[1, 0], _POINTS)
        )
        excess = _excess(rule, which, across, up[..., None])
        if rule.is_watched[which] and t is None:
            _shade(ax, across, up, excess, colour)
        else:
            _columns(ax, across[0], up[:, 0], excess > 0, colour)
        ax.set(xlabel="time", ylabel=literal(names[0]), ylim=view.region[:, 0])
    return finished(ax)


def _excess(rule: StoppingRule, which: int, times: np.ndarray, states: np.ndarray) -> np.ndarray:
    def at(rule: StoppingRule, t: Any, x: Any) -> Any:
        return rule._excess(which, Point(t, x))

    with jax.enable_x64(True):
        arguments = jax.tree.map(jnp.asarray, rule), times.ravel(), states.reshape(times.size, -1)
        return np.asarray(jax.jit(jax.vmap(at, (None, 0, 0)))(*arguments)).reshape(times.shape)


def _shade(ax: Any, across: np.ndarray, up: np.ndarray, excess: np.ndarray, colour: str) -> None:
    if excess.max() > 0:
        ax.contourf(across, up, excess, [0, np.inf], colors=[colour], alpha=0.2)
    if excess.min() < 0 < excess.max():
        ax.contour(across, up, excess, [0], colors=[colour])


def _columns(ax: Any, dates: np.ndarray, places: np.ndarray, stops: np.ndarray, colour: str) -> None:
    """On each date, a line over the states that stop, and a dot where that set ends."""
    edges = np.diff(stops.T, axis=1, prepend=False, append=False)
    column, row = np.nonzero(edges)
    ends = np.r_[places[0], (places[1:] + places[:-1]) / 2, places[-1]][row]
    ax.vlines(dates[column[::2]], ends[::2], ends[1::2], color=colour, alpha=0.3)
    is_inner = (row > 0) & (row < len(places))
    ax.plot(dates[column[is_inner]], ends[is_inner], ".", color=colour)
