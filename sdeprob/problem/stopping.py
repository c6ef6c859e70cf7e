"""The rule by which a model uses its rights to stop, and the absorbers that it makes of them."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.laws.axes import finished, literal, panels
from sdeprob.laws.display import rounded
from sdeprob.problem import finishing
from sdeprob.problem.binding import evaluate
from sdeprob.problem.dates import Schedule
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy
from sdeprob.problem.rewards import summed
from sdeprob.problem.scope import state_scope
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Rights(eqx.Module):
    """What each `Stop` pays, under the parameters for which a rule was made."""

    rewards: tuple[Any, ...]
    params: dict[str, Any]
    _layout: Layout = eqx.field(static=True)

    @classmethod
    def of(cls, model: Declaration) -> "Rights":
        return cls(tuple(stop.reward for stop in model._stops.values()), model.params, model._layout)

    def __call__(self, point: Point) -> Array:
        scope, name = state_scope(self, point), "Stop's reward"  # type: ignore[arg-type]
        paid = (summed(name, evaluate(name, one, scope), scope) for one in self.rewards)
        return jnp.stack([finishing.one_number(name, one) for one in paid])


class StoppingRule(Policy):
    """When to stop: a fixed function of the state and the time, which gives true where a `Stop` is to be used.

    For a `Stop` with dates, it gives the decision on the date nearest to `t`.
    """

    rights: Rights
    dates: Array  # on which any right is looked at
    is_due: Array  # [date, right]
    schedules: tuple[Schedule | None, ...]  # for each right: its own of those dates
    reported: Array  # [bound, column]
    is_watched: tuple[bool, ...] = eqx.field(static=True)  # for each right: whether it is also looked at all the time
    names: tuple[str, ...] = eqx.field(static=True)
    shown: tuple[int, bool] | None = eqx.field(static=True)  # as an absorber: the right, and whether on its dates

    @property
    def bounds(self) -> "pd.DataFrame":
        """The best mean return from `x0` lies between these. The columns are `value` and `error`.

        The row `lower` is this rule's own value, on fresh paths, and `upper` is a dual bound on that of any rule.
        """
        import pandas as pd

        return pd.DataFrame(np.asarray(self.reported), ["lower", "upper"], ["value", "error"])

    def plot(self, t: float | None = None, *, ax: Any = None, label: str | None = None) -> "Figure":  # type: ignore[override]
        """The exercise boundary: against time, or over the first two components at `t`, with the rest at `x0`."""

        return plot_rule(self, t, ax, label)

    def __repr__(self) -> str:
        if not isinstance(self.reported, np.ndarray):
            return "StoppingRule"
        lower, upper = (f"{rounded(value, bar)} ± {bar:.2g}" for value, bar in self.reported.tolist())
        return f"StoppingRule(worth {lower}; no rule is worth more than {upper})"

    @abc.abstractmethod
    def _gains(self, date: Array, point: Point) -> Array:
        """For each right: what it pays on this date, less the value of going on."""

    def _depths(self, point: Point) -> Array:
        """For each right that is watched: how far the point is inside the region where it is used."""
        raise NotImplementedError

    def _on_the_date(self, which: int, point: Point) -> tuple[Array, Array]:
        """Positive where this right is the one to use on its nearest date; and how far off that date is."""
        is_due = jnp.asarray(self.is_due)
        apart = jnp.where(is_due[:, which], abs(self.dates - point.t), jnp.inf)
        gains = jnp.where(is_due[date := apart.argmin()], self._gains(date, point), -jnp.inf)
        return jnp.where(gains.argmax() == which, gains[which], -abs(gains[which])), apart[date]

    def _excess(self, which: int, point: Point) -> Array:
        """Positive where the right is used."""
        if not self.is_watched[which]:
            return self._on_the_date(which, point)[0] if len(self.dates) else -jnp.ones(())
        depth = self._depths(point)[which]
        if self.schedules[which] is None:
            return depth
        excess, apart = self._on_the_date(which, point)
        return jnp.where(apart <= 1e-6 * abs(point.t), excess, depth)

    def _act(self, point: Point) -> Array:
        if self.shown is None:
            return jnp.stack([self._excess(which, point) for which in range(len(self.names))]).max() > 0
        which, is_dated = self.shown
        return self._on_the_date(which, point)[0] if is_dated else self._depths(point)[which]

    def _parts(self, which: int) -> list[tuple["StoppingRule", Schedule | None]]:
        """For each absorber that stands for this right: its excess, and its dates."""
        kinds = [False] * self.is_watched[which] + [True] * (self.schedules[which] is not None)
        return [
            (dataclasses.replace(self, shown=(which, dated)), self.schedules[which] if dated else None)
            for dated in kinds
        ]


def rule_of(model: Declaration) -> StoppingRule | None:
    """Its policy, if that is a rule for its `Stop`s."""
    rule = getattr(model.policy, "original", model.policy)
    stops = model._stops
    if stops and (model.actions is not None or not isinstance(rule, StoppingRule | None)):
        raise ModelError(
            "boundaries has a Stop, whose rule is the model's policy, so it cannot also have actions or a policy of "
            "yours. Write a known action into the coefficients, or a known rule as an Absorb."
        )
    if not isinstance(rule, StoppingRule):
        return None
    if len(rule.names) != len(stops) or rule.view.layout != model._layout:
        raise ModelError(
            "policy is a rule for other Stops, or for another state: give policy=None, and optimize again."
        )
    return rule


# MERGED:
# A picture of where a rule stops.


_POINTS = 401
_TIMES = 161


def plot_rule(rule: StoppingRule, t: float | None, ax: Any, label: str | None) -> "Figure":
    (ax,) = panels(ax, 1, 1, (5.3, 3.5))
    view = rule.view
    names = rule.view.layout.names + rule.view.layout.tracked
    first = float(view.t0)
    last = float(view.end)
    for which, name in enumerate(rule.names):
        (line,) = ax.plot([], [], label=literal(label or f"stop: {name}" if len(rule.names) > 1 or label else "stop"))
        dates = np.asarray(rule.dates)[np.asarray(rule.is_due)[:, which]]
        colour = line.get_color()
        if len(names) > 1:
            moment = (first + last) / 2 if t is None else t
            moment = moment if rule.is_watched[which] or not len(dates) else dates[abs(dates - moment).argmin()]
            across, up = np.meshgrid(*np.linspace(view.region[0, :2], view.region[1, :2], _TIMES).T)
            states = np.tile(view.centre, (*across.shape, 1))
            states[..., 0] = across
            states[..., 1] = up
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
