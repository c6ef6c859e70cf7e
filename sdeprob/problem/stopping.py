"""The rule by which a model uses its rights to stop, and the plot of where it does.

Each `Stop` is one such right. Once a model has a rule, the builder turns each right into absorbers whose excess is the
rule, so that solvers need know nothing of stopping.

An excess is a function of the point that is positive where the path ends. A right is watched if the rule considers it
at all times, and is due on the dates on which the rule considers it.
"""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt32

from sdeprob._runtime.arrays import Array, KeyData, namespace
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
from sdeprob.problem.values import Function

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

ModelType = TypeVar("ModelType", bound=Declaration)

_SAME_TIME = 1e-6  # a time within this relative distance of a date counts as that date

_FIGURE_INCHES = (5.3, 3.5)
_STATE_POINTS = 401  # along the state's axis, in a plot against time
_TIME_POINTS = 161  # along the time axis, for a right that may be used at any time
_MAP_POINTS = 161  # along each side of a plot over two components
_END_MARGIN = 1e-4  # the share of the span of time that a plot leaves out at its end


class Rights(eqx.Module):
    """The reward of each `Stop`, with the parameters for which a rule was made."""

    rewards: tuple[Any, ...]
    params: dict[str, Any]
    _layout: Layout = eqx.field(static=True)

    @classmethod
    def of(cls, model: Declaration) -> "Rights":
        return cls(tuple(stop.reward for stop in model._stops.values()), model._resolved_params, model._layout)

    def __call__(self, point: Point) -> Float[jax.Array, " right"]:
        """Returns what each right pays if it is used at this point."""
        argument = "Stop's reward"
        scope = state_scope(self, point)
        amounts = []
        for reward in self.rewards:
            total = summed(argument, evaluate(argument, reward, scope), scope)
            amounts.append(finishing.one_number(argument, total))
        return jnp.stack(amounts)


class Contract(eqx.Module):
    """What a model without its rule computes. A rule is the best one only for the contract that it was found for.

    Attributes:
        digest: A hash of the traced problem's structure and of its coefficients' operations.
        numbers: All the numbers of that problem, and its start. They include those that functions close over.
        declared: The numbers of the model's own arguments, which can be compared even under `jit`.
    """

    digest: UInt32[Array, " word"]
    numbers: Float[Array, " number"]
    declared: Float[Array, " declared"]


class Optimality(eqx.Module):
    """What a rule is the best for, how it was found, and how good it is.

    Attributes:
        contract: The model for which it was found.
        over: The region that was given to `optimize_policy`.
        effort: The effort that was given to it.
        key: The seed that was given to it.
        covered: The low and the high corner of the box of starts for which the rule was solved.
        reported: The table that `StoppingRule.bounds` shows.
        shortfall: How far the rule's mean return from `x0` may be below the best.
    """

    contract: Contract
    over: Float[Array, "2 d"] | None
    effort: Float[Array, ""]
    key: KeyData
    covered: Float[Array, "2 d"]
    reported: Float[Array, "bound column"]
    shortfall: Float[Array, ""]

    def has_settings(self, over: Float[Array, "2 d"] | None, effort: float, key: KeyData) -> bool:
        """Returns whether the rule was found with these arguments of `optimize_policy`."""
        pairs = ((self.over, over), (self.effort, effort), (self.key, key))
        return all(np.array_equal(np.asarray(own), np.asarray(given)) for own, given in pairs)

    def covers(self, starts: Float[Array, "start d"]) -> Bool[Array, " start"]:
        """Returns whether the rule was solved for each of these starts."""
        low, high = self.covered[:, : starts.shape[-1]]
        return ((starts >= low) & (starts <= high)).all(-1)

    def shortfalls(self, starts: Float[Array, "start d"]) -> Float[Array, " start"]:
        """Returns the shortfall from each start. It is infinite, for unknown, where the rule was not solved for."""
        return namespace(self, starts).where(self.covers(starts), self.shortfall, np.inf)


class StoppingRule(Policy):
    """When to stop: a function of the state and the time, which gives true where a `Stop` is to be used.

    For a `Stop` with dates, it gives the decision on the date nearest to `t`.

    A model's calls treat its best rule as follows:

    - `evaluate_returns` counts in its error how far the rule may be short of the best. From a start far from `x0` and
      outside `over`, that is unknown, and the result is not converged.
    - `exit_times`, `value_at`, `solve` and `simulate` describe following the rule as it was found, and warn of such a
      start.
    - `replace` finds the rule again. Where it cannot, as under `vmap`, the copy has none.
    - Every call refuses the rule after a global that a function reads, or a leaf of the model, has changed.
    """

    rights: Rights
    dates: Float[Array, " date"]  # the dates on which any right is considered
    is_due: Bool[Array, "date right"]  # whether the right is considered on the date
    schedules: tuple[Schedule | None, ...]  # for each right, the dates on which it is due, if there are any
    optimality: Optimality | None  # it is `None` for a `fixed` rule, which makes no claim to be the best
    is_watched: tuple[bool, ...] = eqx.field(static=True)  # for each right, whether it is also considered all the time
    # For each right, whether it may be used at any time but is considered only on dates, of which `t0` is the first.
    acts_at_start: tuple[bool, ...] = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)  # for each right, the name of its ending
    # This is `None` in the user's rule. In a copy that serves as an absorber's excess, it holds the index of the right,
    # and whether the absorber is the one for that right's dates.
    shown: tuple[int, bool] | None = eqx.field(static=True)

    @property
    def bounds(self) -> "pd.DataFrame":
        """The best mean return from `x0` lies between these. The columns are `value` and `error`.

        The row `lower` is this rule's own value, on fresh paths, and `upper` is a dual bound on that of any rule.
        """
        import pandas as pd

        if self.optimality is None:
            raise ModelError("A fixed rule has no bounds: call optimize_policy() for the best rule and its bounds.")
        reported = np.asarray(self.optimality.reported)
        return pd.DataFrame(reported, index=["lower", "upper"], columns=["value", "error"])

    def fixed(self) -> "StoppingRule":
        """Returns the same decisions as a policy of your own, which stays as it is when the model changes.

        Give it as `policy=`. Results are then those of following it, and say nothing of the best rule.
        """
        return dataclasses.replace(self, optimality=None)

    def plot(self, t: float | None = None, *, ax: Any = None, label: str | None = None) -> "Figure":  # type: ignore[override]
        """The exercise boundary: against time, or over the first two components at `t`, with the rest at `x0`."""
        (axes,) = panels(ax, 1, 1, _FIGURE_INCHES)
        for right in range(len(self.names)):
            # An empty line takes the next colour, and gives the right its entry in the legend.
            (line,) = axes.plot([], [], label=literal(label or _default_label(self, right)))
            if len(self.view.names) > 1:
                _plot_over_two_components(axes, self, right, t, line.get_color())
            else:
                _plot_against_time(axes, self, right, t, line.get_color())
        return finished(axes)

    def __repr__(self) -> str:
        if self.optimality is None:
            return "StoppingRule(fixed)"
        reported = self.optimality.reported
        if not isinstance(reported, np.ndarray):  # it may be traced
            return "StoppingRule"
        lower, upper = (f"{rounded(value, error)} ± {error:.2g}" for value, error in reported.tolist())
        return f"StoppingRule(worth {lower}; no rule is worth more than {upper})"

    @abc.abstractmethod
    def _gains(self, date: Array, point: Point) -> Float[Array, " right"]:
        """Returns, for each right, what it pays on the date with this index, less the value of continuing."""

    def _depths(self, point: Point) -> Float[Array, " right"]:
        """Returns, for each right that is watched, how far the point is inside the region where it is used."""
        raise NotImplementedError

    def _on_nearest_date(self, right: int, point: Point) -> tuple[Float[jax.Array, ""], Float[jax.Array, ""]]:
        """Returns a right's excess on its date nearest to the point's time, and the distance to that date.

        The excess is positive if the right's gain is positive, and is the largest of all the rights that are due then.
        So at most one right is used on a date, and it is the one that pays most.
        """
        is_due = jnp.asarray(self.is_due)
        distances = jnp.where(is_due[:, right], jnp.abs(self.dates - point.t), jnp.inf)
        date = distances.argmin()
        gains = jnp.where(is_due[date], self._gains(date, point), -jnp.inf)
        is_best = gains.argmax() == right
        excess = jnp.where(is_best, gains[right], -abs(gains[right]))
        return excess, distances[date]

    def _excess(self, right: int, point: Point) -> Float[Array, ""]:
        """Returns a number that is positive where the rule uses this right.

        A right that is not watched is decided on its nearest date. One that is watched is decided by its depth, except
        on a date of its own.

        This joins the two for the user's calls and for plots. Solvers get them as separate absorbers, from `_parts`.
        """
        if not self.is_watched[right]:
            # The rule has no date on which to use the right.
            if len(self.dates) == 0:
                return -jnp.ones(())
            excess, _ = self._on_nearest_date(right, point)
            return excess
        depth = self._depths(point)[right]
        if self.schedules[right] is None:
            return depth
        excess, distance = self._on_nearest_date(right, point)
        is_on_the_date = distance <= _SAME_TIME * jnp.abs(point.t)
        return jnp.where(is_on_the_date, excess, depth)

    def _act(self, point: Point) -> Array:
        """Returns whether to stop. A copy that serves as an absorber's excess returns that excess instead."""
        if self.shown is None:
            excesses = jnp.stack([self._excess(right, point) for right in range(len(self.names))])
            return excesses.max() > 0
        right, is_dated = self.shown
        if is_dated:
            excess, _ = self._on_nearest_date(right, point)
            return excess
        return self._depths(point)[right]

    def _parts(self, right: int) -> list[tuple["StoppingRule", Schedule | None]]:
        """Returns the excess and the schedule of each absorber that stands for this right.

        There is one without a schedule if the right is watched all the time, and one with a schedule if it has dates.
        """
        absorbers: list[tuple[StoppingRule, Schedule | None]] = []
        if self.is_watched[right]:
            absorbers.append((dataclasses.replace(self, shown=(right, False)), None))
        if self.schedules[right] is not None:
            absorbers.append((dataclasses.replace(self, shown=(right, True)), self.schedules[right]))
        return absorbers


def rule_of(model: Declaration) -> StoppingRule | None:
    """Returns the model's policy if that is a stopping rule, and refuses a policy that does not suit its `Stop`s."""
    policy = model.policy
    stops = model._stops
    has_another_policy = policy is not None and not isinstance(policy, StoppingRule)
    if stops and (model.actions is not None or has_another_policy):
        raise ModelError(
            "boundaries has a Stop, whose rule is the model's policy, so it cannot also have actions or a policy of "
            "yours. Write a known action into the coefficients, or a known rule as an Absorb."
        )
    if not isinstance(policy, StoppingRule):
        return None
    if len(policy.names) != len(stops) or policy.view.layout != model._layout:
        raise ModelError(
            "policy is a rule for other Stops, or for another state: give policy=None, and optimize again."
        )
    return policy


def optimality_of(model: Declaration) -> Optimality | None:
    """Returns what the model's stopping rule claims to be the best for, if it has a rule that is not `fixed`."""
    rule = rule_of(model)
    return None if rule is None else rule.optimality


def with_rule(model: ModelType, rule: StoppingRule | None) -> ModelType:
    """Returns the model with this rule, or with none. Unlike `Model.replace`, it checks and traces nothing."""
    policy = None if rule is None else Function(rule)
    return model._with_policy(policy)


def _default_label(rule: StoppingRule, right: int) -> str:
    return f"stop: {rule.names[right]}" if len(rule.names) > 1 else "stop"


def _time_span(rule: StoppingRule) -> tuple[float, float]:
    """Returns the first and the last time to plot."""
    assert rule.view.end is not None
    return float(rule.view.t0), float(rule.view.end)


def _dates_of(rule: StoppingRule, right: int) -> Float[np.ndarray, " date"]:
    """Returns the dates on which this right is due."""
    is_due = np.asarray(rule.is_due)[:, right]
    return np.asarray(rule.dates)[is_due]


def _plot_over_two_components(
    axes: "Axes", rule: StoppingRule, right: int, t: float | None, colour: "ColorType"
) -> None:
    """Shades where a right is used, over the first two components, at time `t` or else in the middle of the span.

    For a right that may be used only on dates, the nearest of those is shown.
    """
    view = rule.view
    if t is None:
        first, last = _time_span(rule)
        t = (first + last) / 2
    dates = _dates_of(rule, right)
    if not rule.is_watched[right] and len(dates) > 0:
        t = float(dates[abs(dates - t).argmin()])

    low, high = view.region[:, :2]
    horizontal, vertical = np.meshgrid(*np.linspace(low, high, _MAP_POINTS).T)
    states = np.tile(view.centre, (*horizontal.shape, 1))
    states[..., 0] = horizontal
    states[..., 1] = vertical
    excess = _tabulated_excess(rule, right, np.full(horizontal.shape, t, float), states)
    _shade(axes, horizontal, vertical, excess, colour)
    axes.set(xlabel=literal(view.names[0]), ylabel=literal(view.names[1]), title=f"t = {t:.4g}")


def _plot_against_time(axes: "Axes", rule: StoppingRule, right: int, t: float | None, colour: "ColorType") -> None:
    """Shows where a right is used, for a state with one component.

    A right that is watched all the time gets a shaded region. On dates, or at the one time `t`, it gets vertical lines.
    """
    view = rule.view
    is_region = t is None and rule.is_watched[right]
    if is_region:
        first, last = _time_span(rule)
        times = np.linspace(first, last - _END_MARGIN * (last - first), _TIME_POINTS)
    elif t is None:
        times = _dates_of(rule, right)
    else:
        times = np.array([t])
    states = np.linspace(view.region[0, 0], view.region[1, 0], _STATE_POINTS)

    time_mesh, state_mesh = np.meshgrid(times, states)
    excess = _tabulated_excess(rule, right, time_mesh, state_mesh[..., None])
    if is_region:
        _shade(axes, time_mesh, state_mesh, excess, colour)
    else:
        _draw_stopping_intervals(axes, times, states, excess > 0, colour)
    axes.set(xlabel="time", ylabel=literal(view.names[0]), ylim=view.region[:, 0])


def _tabulated_excess(
    rule: StoppingRule, right: int, times: Float[np.ndarray, "*mesh"], states: Float[np.ndarray, "*mesh d"]
) -> Float[np.ndarray, "*mesh"]:
    """Returns a right's excess at each pair of a time and a flat state, computed in float64."""

    def at_one_point(rule: StoppingRule, t: Array, x: Array) -> Array:
        return rule._excess(right, Point(t, x))

    at_all_points = jax.jit(jax.vmap(at_one_point, in_axes=(None, 0, 0)))
    with jax.enable_x64(True):
        excess = at_all_points(jax.tree.map(jnp.asarray, rule), times.ravel(), states.reshape(times.size, -1))
        return np.asarray(excess).reshape(times.shape)


def _shade(axes: "Axes", horizontal: np.ndarray, vertical: np.ndarray, excess: np.ndarray, colour: "ColorType") -> None:
    """Shades the part of a mesh where the excess is positive, and draws its boundary."""
    if excess.max() > 0:
        axes.contourf(horizontal, vertical, excess, [0, np.inf], colors=[colour], alpha=0.2)
    if excess.min() < 0 < excess.max():
        axes.contour(horizontal, vertical, excess, [0], colors=[colour])


def _draw_stopping_intervals(
    axes: "Axes",
    dates: Float[np.ndarray, " date"],
    states: Float[np.ndarray, " state"],
    stops: Bool[np.ndarray, "state date"],
    colour: "ColorType",
) -> None:
    """Draws on each date a line over each interval of states that stop, and a dot at each end inside the plot."""
    # A face is the midpoint between two states, or an end of the range. With `False` added beyond both ends, the
    # decision changes at an even number of faces on each date, which alternate between starts and ends of intervals.
    faces = np.r_[states[0], (states[1:] + states[:-1]) / 2, states[-1]]
    changes = np.diff(stops.T, axis=1, prepend=False, append=False)
    date_index, face_index = np.nonzero(changes)
    times = dates[date_index]
    ends = faces[face_index]
    axes.vlines(times[::2], ends[::2], ends[1::2], color=colour, alpha=0.3)
    is_inside = (face_index > 0) & (face_index < len(states))
    axes.plot(times[is_inside], ends[is_inside], ".", color=colour)
