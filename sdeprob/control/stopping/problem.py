"""A stopping problem: the model without its rights, and when each of them may be used."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.solution import Task
from sdeprob.errors import ModelError
from sdeprob.pde.coefficients import evaluated_in_chunks
from sdeprob.pde.time_steps import MOST_PIECES
from sdeprob.problem.build import build_problem
from sdeprob.problem.dates import Schedule
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.stopping import Rights, StoppingRule
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.planning import path_sizes
from sdeprob.solvers.monte_carlo.restarts import restarted

MOMENT = 1e-5  # of the span: how long before a date a right to stop at any time has its last look
_LIFETIMES = 10  # for which a problem with no horizon is solved
_CHUNK = 4096


class StoppingProblem(NamedTuple):
    model: Declaration
    task: Task  # whose problem has no `Stop`
    dated: FullProblem  # with the dates of the rights, on which nothing happens yet
    timeline: Timeline  # of `dated`, up to the end
    is_due: np.ndarray  # [time of the timeline, right]
    payments: tuple[Payment, ...]  # of the rights

    @classmethod
    def of(cls, model: Declaration, start: np.ndarray, key: Array) -> "StoppingProblem":
        whole = build_problem(model)
        stops = list(model._stops.values())
        others = whole.absorbers[: -len(stops)]
        rights = whole.absorbers[-len(stops) :]
        if whole.priors:
            raise ModelError(
                "optimize_policy does not take a Stop with uncertain params. Optimize at fixed values, "
                "and then give the result its distributions with replace(params=...)."
            )
        plain = dataclasses.replace(whole, absorbers=others)
        dated = dataclasses.replace(whole, absorbers=(*others, *(one for one in rights if one.schedule)))
        if (end := whole.horizon) is None:
            if (discount := rates_at(plain, start[None]).discount) <= 0:
                raise ModelError("A Stop needs a horizon, or a discount_rate that is positive at x0: give one.")
            listed = [float(one.times.max(initial=-np.inf)) for one in dated.schedules if one.times is not None]
            end = max([whole.t0 + _LIFETIMES / discount, *listed])
        timeline = find_timeline(dated, end, start[None])
        if timeline.pieces > MOST_PIECES:
            raise ModelError(
                f"The model has {timeline.pieces:,} dates and switches, and with a Stop the limit is {MOST_PIECES:,}. "
                "For so frequent a right, leave at and every out, which allows any time."
            )
        columns = iter(np.diff(timeline.passed, axis=0, prepend=timeline.passed[:1]).T[len(plain.schedules) :] > 0)
        is_due = np.array([next(columns) if one.schedule else np.zeros(len(timeline.times), bool) for one in stops]).T
        return cls(
            model, Task(plain, start[None], np.inf, key), dated, timeline, is_due, tuple(one.payment for one in rights)
        )

    @property
    def is_anytime(self) -> np.ndarray:
        return np.array([stop.schedule is None for stop in self.model._stops.values()])

    @property
    def span(self) -> float:
        return float(np.ptp(self.timeline.times))

    @property
    def is_steady(self) -> bool:
        """Whether what lies ahead is the same at every chance to stop."""
        schedules = [stop.schedule for stop in self.model._stops.values()]
        periods = {0.0 if one is None else None if one.every is None else float(one.every) for one in schedules}
        is_timed = self.task.problem.is_timed or any(one.draw.reads("t") for one in self.payments)
        return not is_timed and len(periods) == 1 and None not in periods

    def chances(self, further: np.ndarray = np.zeros(0)) -> tuple[np.ndarray, np.ndarray]:  # noqa: B008
        """The dates on which any right is looked at, and `[date, right]`: whether each is.

        A right to stop at any time is looked at on the `further` dates too, at the horizon, and just before anything
        happens at an instant, since the best rule may stop only then.
        """
        timeline = self.timeline
        plain = self.task.problem
        events = find_timeline(plain, timeline.times[-1], self.task.starts)
        looks = np.r_[
            further, events.times[events.is_sharp] - MOMENT * self.span, [plain.horizon] * (plain.horizon is not None)
        ]
        looks = looks[(looks > timeline.times[0]) & self.is_anytime.any()].astype(float)
        whole, places = timeline.split(looks)
        is_due = np.zeros((len(whole.times), len(self.is_anytime)), bool)
        is_due[np.searchsorted(whole.times, timeline.times)] = self.is_due
        is_due[places] |= self.is_anytime
        return whole.times[is_due.any(1)], is_due[is_due.any(1)]

    def rule_parts(self, dates: np.ndarray, is_due: np.ndarray, *, is_watched: bool) -> dict[str, Any]:
        """The fields of a `StoppingRule`, but for its view."""
        stops = self.model._stops
        schedules = tuple(
            stop.schedule or (Schedule.of("Stop", "at", dates[own], None) if own.any() else None)
            for stop, own in zip(stops.values(), is_due.T, strict=True)
        )
        return {
            "rights": Rights.of(self.model),
            "dates": dates,
            "is_due": is_due,
            "schedules": schedules,
            "reported": np.full((2, 2), np.nan),
            "is_watched": tuple((self.is_anytime & is_watched).tolist()),
            "names": tuple(stop.name or argument for argument, stop in stops.items()),
            "shown": None,
        }

    def rewards(self, t: float, states: np.ndarray) -> np.ndarray:
        """`[state, right]`. One that is not defined is never worth taking."""
        (found,) = at_states(_rewards, (self.payments, np.asarray(t, float)), states)
        return np.where(np.isfinite(found), found, -np.inf)

    def leg(self, start: float, end: float | None, steps: int, stream: int) -> Any:
        """The simulation from one time to the next, or with no `end` to the last, where the horizon pays."""
        task = self.task
        if end is None and task.problem.horizon is None:
            end = self.timeline.times[-1]
        return restarted(task, start, path_sizes(None, steps), stream, end)


class SolvedRule(NamedTuple):
    """A rule, with the values that it came from at some times after `t0`."""

    rule: StoppingRule
    times: np.ndarray
    is_due: np.ndarray  # [time, right]
    going_on: Callable[[int, np.ndarray], np.ndarray]  # the value of not stopping at one of those times, in each state


def at_states(function: Callable[..., Any], fixed: Any, states: np.ndarray) -> list[np.ndarray]:
    """The arrays of `function(fixed, state)` for each of any number of states."""
    return evaluated_in_chunks(
        lambda fixed, chunk: _mapped(function, fixed, chunk), jax.device_put(fixed), states, size=_CHUNK
    )


@eqx.filter_jit
def _mapped(function: Callable[..., Any], fixed: Any, states: Array) -> Any:
    return jax.vmap(function, (None, 0))(fixed, states)


def _rewards(fixed: tuple[tuple[Payment, ...], Array], x: Array) -> tuple[Array]:
    return (jnp.stack([payment.draw(Point(fixed[1], x), None) for payment in fixed[0]]),)
