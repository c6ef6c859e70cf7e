"""A model's arguments, stored as a pytree, with the checks that need no tracing."""

import dataclasses
import functools
import inspect
import itertools
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.labels import Labelled, Labels, aligned, is_pandas, is_series, labels_of, order_of
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.actions import action_set
from sdeprob.problem.boundaries import Absorb, Boundary, Periodic, Stop
from sdeprob.problem.correlation import declared_correlation
from sdeprob.problem.dates import At
from sdeprob.problem.events import Extreme, Jumps, declared_events
from sdeprob.problem.priors import Draws
from sdeprob.problem.start import declared_start, is_plain, typical_start
from sdeprob.problem.state import Layout, Period

MOST_COMPONENTS = 2**20


class _ArgumentError(ModelError, TypeError):
    """Python's own error for a wrong argument is a `TypeError`."""


def _checking_names(init: Callable[..., None]) -> Callable[..., None]:
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, *positional: Any, **arguments: Any) -> None:
        for name in arguments.keys() - known:
            raise _ArgumentError(f"Model has no argument {name!r}. {values.suggestion(name, known)}")
        if positional or "x0" not in arguments:
            raise _ArgumentError("Model needs x0, and takes every argument by name, as in Model(x0=1.0, drift=...).")
        init(self, **arguments)

    return checked


class Declaration(eqx.Module):
    """The fields of `Model`, which documents them."""

    x0: Any
    t0: Array
    drift: Any
    diffusion: Any
    correlation: Any
    reward: Any
    discount_rate: Any
    horizon: Array | None
    terminal_reward: Any
    boundaries: tuple[Boundary, ...]
    jumps: tuple[Jumps, ...]
    events: tuple[At | values.Function, ...]
    track: dict[str, Extreme]
    params: dict[str, Any]
    actions: Any
    policy: Any
    calculus: Literal["ito", "stratonovich"] = eqx.field(static=True)
    nonnegative: bool | tuple[str | int, ...] = eqx.field(static=True)
    _layout: Layout = eqx.field(static=True, repr=False)

    @_checking_names
    def __init__(
        self,
        *,
        x0: Any,
        t0: Any = 0.0,
        drift: Any = 0.0,
        diffusion: Any = None,
        correlation: Any = None,
        calculus: Literal["ito", "stratonovich"] = "ito",
        reward: Any = 0.0,
        discount_rate: Any = None,
        discount_factor: Any = None,
        horizon: Any = None,
        terminal_reward: Any = None,
        boundaries: Sequence[Boundary] = (),
        nonnegative: bool | str | int | Sequence[str | int] = False,
        jumps: Sequence[Jumps] = (),
        events: Sequence[At] = (),
        track: Mapping[str, Extreme] | None = None,
        params: Mapping[str, Any] | None = None,
        actions: Any = None,
        policy: Any = None,
    ):
        params = dict(params.items()) if params is not None and is_series(params) else params
        self.x0 = declared_start(x0)
        typical = self.x0 if is_plain(self.x0) else typical_start(self.x0, _params(params, ()))
        labels = next((labels_of(one) for one in (x0, typical) if is_series(one) or isinstance(one, Labelled)), ())
        self.track = _track(track)
        self.boundaries = _boundaries(boundaries)
        layout = Layout.of(declared_start(typical))
        if layout.size > MOST_COMPONENTS:
            raise ModelError(
                f"x0 has {layout.size:,} components, and the limit is {MOST_COMPONENTS:,}. "
                "For many starts, declare one state here, and give them all to evaluate_returns."
            )
        layout = dataclasses.replace(layout, labels=labels)
        self._layout = dataclasses.replace(layout, tracked=tuple(self.track), periods=_periods(layout, self.boundaries))
        if not layout.keys and not labels:
            named = {f"params[{name!r}]": one for name, one in params.items()} if isinstance(params, Mapping) else {}
            given = {"drift": drift, "diffusion": diffusion, "correlation": correlation, **named}
            _check_one_order({name: one for name, one in given.items() if len(labels_of(one)) == layout.size})
        correlation = declared_correlation(correlation, layout, diffusion)
        drift = layout.arranged("drift", drift)
        diffusion = layout.arranged("diffusion", diffusion)
        self.t0 = values.number("t0", t0)
        self.drift = values.coefficient("drift", 0.0 if drift is None else drift)
        self.diffusion = values.coefficient("diffusion", diffusion)
        self.correlation = correlation
        self.reward = values.reward("reward", 0.0 if reward is None else reward)
        self.discount_rate = _discount_rate(discount_rate, discount_factor)
        self.horizon = _horizon(horizon, self.t0)
        self.terminal_reward = values.reward("terminal_reward", terminal_reward, may_be_random=True)
        self.jumps = _jumps(jumps)
        self.events = declared_events(events)
        self.actions = action_set(actions)
        self.policy = values.coefficient("policy", policy)
        self.params = _params(params, labels)
        self.calculus = calculus
        if isinstance(nonnegative, bool | np.bool_):
            self.nonnegative = bool(nonnegative)
        else:
            self.nonnegative = tuple(np.atleast_1d(np.asarray(nonnegative, object)))

        if calculus not in ("ito", "stratonovich"):
            raise ModelError(f"calculus must be 'ito' or 'stratonovich'; got {calculus!r}.")
        if self.horizon is None and terminal_reward is not None:
            raise ModelError(
                "terminal_reward is paid at the horizon, and there is none: give horizon=, "
                "or pay at a boundary with Absorb(reward=)."
            )
        _check_names(self)

    @property
    def _start(self) -> Any:
        """`x0`, or a typical value of it."""
        return self.x0 if is_plain(self.x0) else declared_start(typical_start(self.x0, self.params))

    @property
    def _stops(self) -> dict[str, Stop]:
        """By their arguments."""
        return {f"boundaries[{at}]": one for at, one in enumerate(self.boundaries) if isinstance(one, Stop)}


def _check_one_order(arguments: Mapping[str, Any]) -> None:
    """A state with no labels cannot say which of two orders is meant."""
    for (name, one), (other_name, other) in itertools.combinations(arguments.items(), 2):
        if labels_of(one) != labels_of(other) and order_of(labels_of(one), labels_of(other)):
            raise ModelError(
                f"{name} and {other_name} have their labels in different orders, and x0 has none. "
                "Give x0 as a Series, whose order then holds."
            )


def _discount_rate(rate: Any, factor: Any) -> Any:
    if factor is None:
        return values.coefficient("discount_rate", rate)
    if rate is not None:
        raise ModelError("Give discount_rate or discount_factor, not both: the factor is exp(-rate).")
    if callable(factor):
        raise ModelError("discount_factor must be a number. For a function, use discount_rate.")
    factor = values.number("discount_factor", factor)
    if not is_traced(factor) and not 0 < factor <= 1:
        raise ModelError(f"discount_factor must be above 0 and at most 1; got {factor:g}.")
    return values.number("discount_factor", -namespace(factor).log(factor))


def _horizon(horizon: Any, t0: Array) -> Array | None:
    if horizon is None or (isinstance(horizon, float) and horizon == np.inf):
        return None
    horizon = values.number("horizon", horizon)
    if not is_traced(horizon, t0) and horizon < t0:
        raise ModelError(f"horizon is the end time, so it must be at least t0 = {t0:g}; got {horizon:g}.")
    return horizon


def _boundaries(boundaries: Any) -> tuple[Boundary, ...]:
    listed = tuple(boundaries) if isinstance(boundaries, list | tuple) else (boundaries,)
    if not all(isinstance(boundary, Boundary) for boundary in listed):
        raise ModelError(
            f"boundaries must be a list of sp.Absorb, sp.Reflect, sp.Stop and sp.Periodic; got {boundaries!r}."
        )
    names = [boundary.name for boundary in listed if isinstance(boundary, Absorb | Stop) and boundary.name]
    if len(set(names)) < len(names):
        raise ModelError(f"boundaries repeat a name: make each of {names} different.")
    return listed


def _periods(layout: Layout, boundaries: Sequence[Any]) -> tuple[Period, ...]:
    periods = [
        Period(component, one.low, one.high)
        for one in boundaries
        if isinstance(one, Periodic)
        for component in (
            [layout.component("Periodic's on=", None)]
            if one.on is None
            else layout.components("Periodic's on=", one.on)
        )
    ]
    if len({period.component for period in periods}) < len(periods):
        raise ModelError("boundaries has two Periodic on one component: keep one.")
    return tuple(periods)


def _jumps(jumps: Any) -> tuple[Jumps, ...]:
    listed = tuple(jumps) if isinstance(jumps, list | tuple) else (jumps,)
    if not all(isinstance(entry, Jumps) for entry in listed):
        raise ModelError(f"jumps must be a list of sp.Jumps; got {jumps!r}.")
    return listed


def _track(track: Any) -> dict[str, Extreme]:
    track = {} if track is None else track
    if not isinstance(track, Mapping) or not all(isinstance(extreme, Extreme) for extreme in track.values()):
        raise ModelError(f"track must be a dict such as {{'high': sp.Max()}}, of sp.Max and sp.Min; got {track!r}.")
    for name in track:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ModelError(f"track has the key {name!r}, which no function could name as an argument: rename it.")
    return dict(track)


def _params(params: Any, labels: Labels) -> dict[str, Any]:
    if params is None:
        return {}
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ModelError(f"params must be a dict from names to values; got {params!r}.")
    return {
        name: value if isinstance(value, Draws) else values.parameter(name, _in_order(value, labels))
        for name, value in params.items()
    }


def _in_order(value: Any, labels: Labels) -> Any:
    """Each axis of a parameter that has the state's labels takes their order."""
    for axis in range(value.ndim if is_pandas(value) else 0):
        value = aligned("params", value, labels, axis) if order_of(labels_of(value, axis), labels) else value
    return value


def _check_names(model: Declaration) -> None:
    taken = {"t": "the time", "action": "the action"}
    if model.policy is not None or (model.track and model.actions is not None):
        taken |= {"accrued": "the return so far", "discount": "the discount so far"}
    if model.jumps:
        taken |= {"size": "the size of a jump"}
    if model.events:
        taken |= {"index": "the place of a date"}
    for argument, names in (("x0", model._layout.keys), ("params", model.params), ("track", model.track)):
        for name in names:
            if name in taken:
                raise ModelError(f"{argument} has the key {name!r}, which clashes with {taken[name]}: rename it.")
        taken |= {"x": "the state"} | dict.fromkeys(names, f"a key of {argument}")
