"""A model's arguments, stored as a pytree, with the checks that need no tracing."""

import copy
import dataclasses
import functools
import inspect
import itertools
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob._runtime.labels import (
    Labelled,
    Labels,
    as_pandas,
    in_order_of,
    is_series,
    labels_by_axis,
    labels_of,
    order_of,
)
from sdeprob.errors import ModelError
from sdeprob.problem import programs, values
from sdeprob.problem.actions import declared_actions
from sdeprob.problem.boundaries import Absorb, Boundary, Periodic, Stop
from sdeprob.problem.correlation import declared_correlation
from sdeprob.problem.dates import At
from sdeprob.problem.events import Extreme, Jumps, declared_events
from sdeprob.problem.priors import Draws
from sdeprob.problem.start import declared_start, is_plain, typical_start
from sdeprob.problem.state import Layout, Period

MOST_COMPONENTS = 2**20  # in one state; a larger `x0` is more likely to be a batch of starts


class _ArgumentError(ModelError, TypeError):
    """A wrong argument of `Model`. It is also a `TypeError`, since that is what Python itself would raise."""


def _checking_names(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps the constructor, so that a misspelt, positional or missing argument gets a message that helps."""
    known = list(inspect.signature(init).parameters)[1:]  # without `self`

    @functools.wraps(init)
    def checked(self: object, *positional: Any, **arguments: Any) -> None:
        for name in arguments:
            if name not in known:
                raise _ArgumentError(f"Model has no argument {name!r}. {values.suggestion(name, known)}")
        if positional or "x0" not in arguments:
            raise _ArgumentError("Model needs x0, and takes every argument by name, as in Model(x0=1.0, drift=...).")
        init(self, **arguments)

    return checked


class Declaration(eqx.Module):
    """The fields of `Model`, which documents them.

    A coefficient is stored as `values.py` describes: as an array, a `Function`, a distribution, a dict of those, or
    `None`. So the constructor also takes each field in its stored form, which `Model.replace` relies on.
    """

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
    _policy: Any
    calculus: Literal["ito", "stratonovich"] = eqx.field(static=True)
    nonnegative: bool | tuple[str | int, ...] = eqx.field(static=True)
    _layout: Layout = eqx.field(static=True, repr=False)
    # For each parameter that was given with labels, those of each axis. Its later values are matched to them.
    _parameter_labels: tuple[tuple[str, tuple[Labels, ...]], ...] = eqx.field(static=True, repr=False)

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
        params: Mapping[str, Any] | Callable[[], Any] | None = None,
        actions: Any = None,
        policy: Any = None,
    ):
        x0, drift, diffusion, correlation, params = map(as_pandas, (x0, drift, diffusion, correlation, params))
        if params is not None and is_series(params):
            params = dict(params.items())
        params = as_dict_of_params(params, x0)

        # The state's form comes first, since the labels of the other arguments are matched against it.
        self.x0 = declared_start(x0)
        # A start that is a function needs the parameters, which cannot be put in the state's order yet.
        typical_x0 = self.x0 if is_plain(self.x0) else typical_start(self.x0, _declared_params(params, labels=()))
        labels = _state_labels(x0, typical_x0)
        self.track = _declared_track(track)
        self.boundaries = _declared_boundaries(boundaries)
        layout = _layout_of(typical_x0, labels, self.track, self.boundaries)
        self._layout = layout
        if not layout.keys and not labels:
            _check_one_order(layout, {"drift": drift, "diffusion": diffusion, "correlation": correlation}, params)
        self.correlation = declared_correlation(correlation, layout, diffusion)
        drift = layout.arranged("drift", drift)
        diffusion = layout.arranged("diffusion", diffusion)

        self.t0 = values.number("t0", t0)
        self.drift = values.coefficient("drift", 0.0 if drift is None else drift)
        self.diffusion = values.coefficient("diffusion", diffusion)
        self.reward = values.reward("reward", 0.0 if reward is None else reward)
        self.discount_rate = _declared_discount_rate(discount_rate, discount_factor)
        self.horizon = _declared_horizon(horizon, self.t0)
        self.terminal_reward = values.reward("terminal_reward", terminal_reward, may_be_random=True)
        self.jumps = _declared_jumps(jumps)
        self.events = declared_events(events)
        self.actions = declared_actions(actions, labels)
        self._policy = values.coefficient("policy", in_order_of(labels, policy))
        self.params = _declared_params(params, labels)
        self._parameter_labels = _labels_of_params(params or {}, labels)
        self.calculus = calculus
        self.nonnegative = _declared_nonnegative(nonnegative)

        if calculus not in ("ito", "stratonovich"):
            raise ModelError(f"calculus must be 'ito' or 'stratonovich'; got {calculus!r}.")
        if self.horizon is None and terminal_reward is not None:
            raise ModelError(
                "terminal_reward is paid at the horizon, and there is none: give horizon=, "
                "or pay at a boundary with Absorb(reward=)."
            )
        _check_name_clashes(self)

    @property
    def policy(self) -> Any:
        """The policy as it was given, or as `optimize_policy` found it."""
        return self._policy.as_given if isinstance(self._policy, values.Function) else self._policy

    def _with_policy(self, policy: Any) -> Self:
        """Returns the model with this policy, in its stored form, in place of its own. Nothing is checked."""
        changed = copy.copy(self)
        object.__setattr__(changed, "_policy", policy)
        return changed

    @property
    def _start(self) -> Any:
        """The start as numbers in the state's form: `x0` itself, or a typical value of it if it is uncertain."""
        if is_plain(self.x0):
            return self.x0
        return declared_start(typical_start(self.x0, self.params))

    @property
    def _resolved_params(self) -> dict[str, Any]:
        """The parameters, with each site of a program as the number or the prior that it now is."""
        return programs.resolved(self.params, self._layout).params

    def _with_params(self, params: Mapping[str, Any]) -> Self:
        """Returns the model with these parameters, in their stored form, in place of its own. Nothing is checked."""
        changed = copy.copy(self)
        object.__setattr__(changed, "params", {**self.params, **params})
        return changed

    @property
    def _stops(self) -> dict[str, Stop]:
        """The `Stop`s among the boundaries, each under its name in messages, such as `boundaries[1]`."""
        return {
            f"boundaries[{index}]": boundary
            for index, boundary in enumerate(self.boundaries)
            if isinstance(boundary, Stop)
        }


def as_dict_of_params(params: Any, x0: object) -> Any:
    """Returns the entries of `params` if that is a NumPyro program, and otherwise `params` as it is."""
    if not callable(params) or values.is_distribution(params):
        return params
    return programs.declared_entries(params, taken={"t", "x", *(x0 if isinstance(x0, Mapping) else ())})


def _state_labels(x0: object, typical_x0: object) -> Labels:
    """Returns the labels of a start that is a Series, or that is a function giving one."""
    for start in (x0, typical_x0):
        if is_series(start) or isinstance(start, Labelled):
            return labels_of(start)
    return ()


def _layout_of(typical_x0: Any, labels: Labels, track: Mapping[str, Extreme], boundaries: Sequence[Boundary]) -> Layout:
    """Returns the layout of the state, with its labels, its running extremes and its periodic components."""
    layout = Layout.of(declared_start(typical_x0))
    if layout.size > MOST_COMPONENTS:
        raise ModelError(
            f"x0 has {layout.size:,} components, and the limit is {MOST_COMPONENTS:,}. "
            "For many starts, declare one state here, and give them all to evaluate_returns."
        )
    layout = dataclasses.replace(layout, labels=labels)  # a `Periodic` may name its component by a label
    return dataclasses.replace(layout, tracked=tuple(track), periods=_periods(layout, boundaries))


def _periods(layout: Layout, boundaries: Sequence[Boundary]) -> tuple[Period, ...]:
    """Returns the range of each component that a `Periodic` wraps."""
    argument = "Periodic's on="
    periods = []
    for boundary in boundaries:
        if not isinstance(boundary, Periodic):
            continue
        if boundary.on is None:
            components = [layout.component(argument, None)]
        else:
            components = list(layout.components(argument, boundary.on))
        periods += [Period(component, boundary.low, boundary.high) for component in components]
    if len({period.component for period in periods}) < len(periods):
        raise ModelError("boundaries has two Periodic on one component: keep one.")
    return tuple(periods)


def _check_one_order(layout: Layout, coefficients: Mapping[str, object], params: object) -> None:
    """Refuses two arguments that have a label for each component, and have the same labels in different orders.

    This is for a state with no labels of its own, which cannot say which of the orders is meant.
    """
    arguments = dict(coefficients)
    if isinstance(params, Mapping):
        arguments |= {f"params[{name!r}]": value for name, value in params.items()}
    labels = {name: labels_of(value) for name, value in arguments.items()}
    labelled = [name for name in labels if len(labels[name]) == layout.size]
    for first, second in itertools.combinations(labelled, 2):
        have_the_same_labels = order_of(labels[first], labels[second]) is not None
        if have_the_same_labels and labels[first] != labels[second]:
            raise ModelError(
                f"{first} and {second} have their labels in different orders, and x0 has none. "
                "Give x0 as a Series, whose order then holds."
            )


def _declared_discount_rate(rate: object, factor: object) -> Any:
    """Returns the stored discount rate, from the rate itself or from the factor `exp(-rate)`."""
    if factor is None:
        return values.coefficient("discount_rate", rate)
    if rate is not None:
        raise ModelError("Give discount_rate or discount_factor, not both: the factor is exp(-rate).")
    if callable(factor):
        raise ModelError("discount_factor must be a number. For a function, use discount_rate.")
    checked_factor = values.number("discount_factor", factor)
    if not is_traced(checked_factor) and not 0 < checked_factor <= 1:
        raise ModelError(f"discount_factor must be above 0 and at most 1; got {checked_factor:g}.")
    return values.number("discount_factor", -namespace(checked_factor).log(checked_factor))


def _declared_horizon(horizon: object, t0: Array) -> Array | None:
    """Returns the checked end time, or `None` if there is none or it is infinite."""
    if horizon is None or (isinstance(horizon, float) and horizon == np.inf):
        return None
    end = values.number("horizon", horizon)
    if not is_traced(end, t0) and end < t0:
        raise ModelError(f"horizon is the end time, so it must be at least t0 = {t0:g}; got {end:g}.")
    return end


def _declared_boundaries(boundaries: object) -> tuple[Boundary, ...]:
    listed = values.as_tuple(boundaries)
    if not all(isinstance(boundary, Boundary) for boundary in listed):
        raise ModelError(
            f"boundaries must be a list of sp.Absorb, sp.Reflect, sp.Stop and sp.Periodic; got {boundaries!r}."
        )
    names = [boundary.name for boundary in listed if isinstance(boundary, Absorb | Stop) and boundary.name]
    if len(set(names)) < len(names):
        raise ModelError(f"boundaries repeat a name: make each of {names} different.")
    return listed


def _declared_jumps(jumps: object) -> tuple[Jumps, ...]:
    listed = values.as_tuple(jumps)
    if not all(isinstance(entry, Jumps) for entry in listed):
        raise ModelError(f"jumps must be a list of sp.Jumps; got {jumps!r}.")
    return listed


def _declared_track(track: object) -> dict[str, Extreme]:
    if track is None:
        return {}
    if not isinstance(track, Mapping) or not all(isinstance(extreme, Extreme) for extreme in track.values()):
        raise ModelError(f"track must be a dict such as {{'high': sp.Max()}}, of sp.Max and sp.Min; got {track!r}.")
    for name in track:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ModelError(f"track has the key {name!r}, which no function could name as an argument: rename it.")
    return dict(track)


def _declared_nonnegative(nonnegative: object) -> bool | tuple[str | int, ...]:
    """Returns a Boolean that applies to every component, or a tuple of the names and indices that were given."""
    if isinstance(nonnegative, bool | np.bool_):
        return bool(nonnegative)
    names = np.asarray(nonnegative, dtype=object)  # with another type, indices among names would become text
    return tuple(np.atleast_1d(names))


def _declared_params(params: object, labels: Labels) -> dict[str, Any]:
    """Returns the stored parameters. Those that have the state's `labels` are put in the state's order."""
    if params is None:
        return {}
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ModelError(f"params must be a dict from names to values, or a NumPyro program; got {params!r}.")
    return {
        name: value if isinstance(value, Draws | programs.Site) else values.parameter(name, in_order_of(labels, value))
        for name, value in params.items()
    }


def _labels_of_params(params: Mapping[str, Any], labels: Labels) -> tuple[tuple[str, tuple[Labels, ...]], ...]:
    """Returns `Declaration._parameter_labels`, for a state with these labels."""
    by_name = {name: labels_by_axis(in_order_of(labels, value)) for name, value in params.items()}
    return tuple((name, by_axis) for name, by_axis in by_name.items() if any(by_axis))


def _check_name_clashes(model: Declaration) -> None:
    """Refuses a key of `x0`, `params` or `track` that a function's argument could confuse with another name.

    `t` and `action` are always reserved, and so is `x`, except as a key of `x0`. The other names are reserved only in a
    model that can give them a meaning, so one with no jumps may have a parameter `size`. No two of the three dicts may
    share a key.
    """
    meanings = {"t": "the time", "action": "the action"}
    # An optimized policy takes the running extremes by keyword, beside `accrued` and `discount`.
    if model._policy is not None or (model.track and model.actions is not None):
        meanings["accrued"] = "the return so far"
        meanings["discount"] = "the discount so far"
    if model.jumps:
        meanings["size"] = "the size of a jump"
    if model.events:
        meanings["index"] = "the place of a date"
    for argument, names in (("x0", model._layout.keys), ("params", model.params), ("track", model.track)):
        for name in names:
            if name in meanings:
                raise ModelError(f"{argument} has the key {name!r}, which clashes with {meanings[name]}: rename it.")
        meanings["x"] = "the state"  # this is set only after the turn of `x0`, which may have a key `x`
        meanings |= dict.fromkeys(names, f"a key of {argument}")
