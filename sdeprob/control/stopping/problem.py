"""An optimal stopping problem, in the form that the grid, the regression and the dual bound all take.

Each `Stop` of the model is a *right*: to end the path and take a reward, on given dates or at any time. The problem
holds the model without those rights, and says when each of them may be used and what it pays.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike, KeyData
from sdeprob.accuracy.solution import Task
from sdeprob.control.state_grid import LIFETIMES
from sdeprob.errors import ModelError
from sdeprob.pde.coefficients import evaluated_in_chunks
from sdeprob.pde.time_steps import MOST_PIECES
from sdeprob.problem.dates import Schedule
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.stopping import Rights, StoppingRule
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.problem.tracing import Point
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.time_scales import rates_at
from sdeprob.solvers.monte_carlo.planning import path_sizes
from sdeprob.solvers.monte_carlo.restarts import restarted

JUST_BEFORE = 1e-5  # of the span: a right to stop at any time is last considered so long before a date or a switch
_CHUNK = 4096  # the number of states at which one compiled call evaluates a function


class StoppingProblem(NamedTuple):
    """A model with rights to stop, and no rule yet for using them.

    Attributes:
        model: The declaration, with its `Stop`s.
        task: The problem without the rights, with the start and the seed. It has no tolerance.
        dated: The same problem with the dates of the rights, on which nothing happens yet.
        timeline: The breakpoints of the model and its rights, from `t0` to the last time that is solved for.
        events: The dates and switches of the model, and the switches of what a right at any time pays.
        is_due: Whether each time of the timeline is one of each right's dates.
        payments: What each right pays.
    """

    model: Declaration
    task: Task
    dated: FullProblem
    timeline: Timeline
    events: Float[np.ndarray, " event"]
    is_due: Bool[np.ndarray, "time right"]
    payments: tuple[Payment, ...]

    @classmethod
    def of(
        cls, model: Declaration, whole: FullProblem, start: Float[np.ndarray, " d"], key: KeyData
    ) -> "StoppingProblem":
        """Returns the stopping problem of a model that has no rule, or refuses a model that cannot be optimized.

        `whole` is the model's problem, or that problem with a number bumped.
        """
        if whole.priors:
            raise ModelError(
                "optimize_policy does not take a Stop with uncertain params. Optimize at fixed values, "
                "and then give the result its distributions with replace(params=..., policy=model.policy.fixed())."
            )
        # With no rule, each right is an absorber that never ends a path. They come after those of the `Absorb`s.
        # The slices below need at least one `Stop`.
        right_count = len(model._stops)
        absorbers = whole.absorbers[:-right_count]
        rights = whole.absorbers[-right_count:]
        dated_rights = [right for right in rights if right.schedule is not None]
        without_rights = dataclasses.replace(whole, absorbers=absorbers)
        dated = dataclasses.replace(whole, absorbers=(*absorbers, *dated_rights))

        starts = start[None]
        # The timeline is that of `whole`, so that it has the switches of what a right at any time pays.
        timeline = find_timeline(whole, _last_time(without_rights, dated.schedules, starts), starts)
        if timeline.pieces > MOST_PIECES:
            raise ModelError(
                f"The model has {timeline.pieces:,} dates and switches, and with a Stop the limit is {MOST_PIECES:,}. "
                "For so frequent a right, leave at and every out, which allows any time."
            )

        # `passed` counts each schedule's dates so far, so it rises on a date. The first row is false, since a date at
        # `t0` counts as past. The axes are `[time, schedule]`, and the schedules of the rights come last.
        is_a_date = np.diff(timeline.passed, axis=0, prepend=timeline.passed[:1]) > 0
        has_dates = np.array([right.schedule is not None for right in rights])
        # The column of a right to stop at any time stays false, since only `decision_dates` gives it dates.
        is_due = np.zeros((len(timeline.times), right_count), bool)
        is_due[:, has_dates] = is_a_date[:, len(without_rights.schedules) :]

        anytime_rights = [right for right in rights if right.schedule is None]
        undated = dataclasses.replace(whole, absorbers=(*absorbers, *anytime_rights))
        breakpoints = find_timeline(undated, timeline.times[-1], starts)
        events = breakpoints.times[breakpoints.is_sharp]  # which leaves out smooth pulses

        task = Task(without_rights, starts, np.inf, key)
        return cls(model, task, dated, timeline, events, is_due, payments=tuple(right.payment for right in rights))

    @property
    def is_anytime(self) -> Bool[np.ndarray, " right"]:
        """Whether each right may be used at any time, and not only on dates."""
        return np.array([stop.schedule is None for stop in self.model._stops.values()])

    @property
    def span(self) -> float:
        """The length of time that is solved for."""
        return float(np.ptp(self.timeline.times))

    @property
    def is_steady(self) -> bool:
        """Whether the future looks the same whenever a right may be used, so that one rule serves for all times.

        That is so if nothing depends on the time, and the rights all have one period or may all be used at any time.
        The grid then keeps one table for all dates, or solves a stationary problem if no right has dates.
        """
        if self.task.problem.is_timed or any(payment.draw.reads("t") for payment in self.payments):
            return False
        periods = set()
        for stop in self.model._stops.values():
            if stop.schedule is None:
                periods.add(0.0)
            elif stop.schedule.every is not None:
                periods.add(float(stop.schedule.every))
            else:  # its dates are listed, and so come to an end
                return False
        return len(periods) == 1

    @property
    def is_stationary(self) -> bool:
        """Whether the value does not depend on the time at all. With periodic dates it changes between them."""
        return self.is_steady and bool(self.is_anytime.all())

    def decision_dates(
        self, further: Float[np.ndarray, " time"] | Sequence[float] = ()
    ) -> tuple[Float[np.ndarray, " date"], Bool[np.ndarray, "date right"]]:
        """Returns the dates on which any right is considered, and whether each right is considered on each of them.

        A right with dates is considered on those. A right to stop at any time is considered on the `further` dates, at
        the horizon, and just before anything happens at an instant, since the best rule may stop only then.
        """
        timeline = self.timeline
        problem = self.task.problem
        is_anytime = self.is_anytime
        just_before_events = self.events - JUST_BEFORE * self.span
        horizon = [] if problem.horizon is None else [problem.horizon]
        candidates = np.concatenate([further, just_before_events, horizon], dtype=float)
        # This is empty if every right has dates of its own.
        is_within = (candidates >= timeline.times[0]) & (candidates <= timeline.times[-1])
        anytime_dates = candidates[is_within & is_anytime.any()]

        # The new dates join the timeline, and each right is marked on its own rows. Times with no right are dropped.
        merged, anytime_rows = timeline.split(anytime_dates)
        is_due = np.zeros((len(merged.times), len(is_anytime)), bool)
        is_due[np.searchsorted(merged.times, timeline.times)] = self.is_due
        is_due[anytime_rows] |= is_anytime
        is_any_due = is_due.any(1)
        return merged.times[is_any_due], is_due[is_any_due]

    def rule_fields(
        self, dates: Float[np.ndarray, " date"], is_due: Bool[np.ndarray, "date right"], *, is_watched: bool
    ) -> dict[str, Any]:
        """Returns the fields that every `StoppingRule` has, other than its view, for a rule with these dates.

        `is_watched` says whether the rule also considers a right to stop at any time between the dates.
        """
        stops = self.model._stops
        schedules = []
        for stop, is_its_date in zip(stops.values(), is_due.T, strict=True):
            schedule = stop.schedule
            if schedule is None and is_its_date.any():
                schedule = Schedule.of("Stop", "at", dates[is_its_date], every=None)
            schedules.append(schedule)
        return {
            "rights": Rights.of(self.model),
            "dates": dates,
            "is_due": is_due,
            "schedules": tuple(schedules),
            "optimality": None,  # it is filled in once the rule has been valued
            "is_watched": tuple((self.is_anytime & is_watched).tolist()),
            "acts_at_start": tuple((self.is_anytime & (not is_watched)).tolist()),
            "names": tuple(stop.name or argument for argument, stop in stops.items()),
            "shown": None,
        }

    def rewards(self, t: float, states: Float[np.ndarray, "state d"]) -> Float[np.ndarray, "state right"]:
        """Returns what each right pays at time `t`. Where that is not finite it is `-inf`, and so is never taken."""
        (rewards,) = at_states(_rewards_at_one_state, (self.payments, np.asarray(t, float)), states)
        return np.where(np.isfinite(rewards), rewards, -np.inf)

    def leg(self, start: float, end: float | None, steps: int, stream: int) -> Simulation:
        """Returns the simulation of paths that never stop, from the time `start` to `end`, in so many steps.

        With no `end` they run to the last time, where any horizon pays. Each `stream` has noise of its own.
        """
        if end is None and self.task.problem.horizon is None:
            end = self.timeline.times[-1]
        return restarted(self.task, start, path_sizes(paths=None, steps=steps), stream, end)


class SolvedRule(NamedTuple):
    """A rule, with the values that it came from, which the dual bound needs.

    Attributes:
        rule: The stopping rule.
        times: Some times from `t0` on, at which the values are known.
        is_due: Whether each right may be used at each of those times.
        continuation: Takes the index of a time and some states, and returns the value of not stopping.
        covered: The low and the high corner of the box of starts for which the rule was solved.
        loss_from_dates: What a path from `x0` that does not stop at once loses, if a right to stop at any time is
            considered only on dates.
        grid_value: For a rule from a grid, returns the grid's own best value from `x0`, and the error of that.
    """

    rule: StoppingRule
    times: Float[np.ndarray, " time"]
    is_due: Bool[np.ndarray, "time right"]
    continuation: Callable[[int, np.ndarray], np.ndarray]
    covered: Float[np.ndarray, "2 d"]
    loss_from_dates: float = 0.0
    grid_value: Callable[[], tuple[float, float]] | None = None


def at_states(
    function: Callable[..., Sequence[Array]], fixed: object, states: Float[np.ndarray, "state d"]
) -> list[np.ndarray]:
    """Returns the arrays that `function(fixed, state)` gives, with a first axis for the states.

    The function is compiled once for any number of states, and for any numbers in the pytree `fixed`.
    """
    return evaluated_in_chunks(partial(_at_a_chunk, function), jax.device_put(fixed), states, size=_CHUNK)


@eqx.filter_jit
def _at_a_chunk(
    function: Callable[..., Sequence[Array]], fixed: object, states: Float[Array, "state d"]
) -> Sequence[Array]:
    """Returns `function(fixed, state)` for each of the states."""
    return jax.vmap(function, in_axes=(None, 0))(fixed, states)


def _rewards_at_one_state(
    payments_and_time: tuple[tuple[Payment, ...], Array], state: Float[Array, " d"]
) -> tuple[Float[jax.Array, " right"]]:
    """Returns what each right pays, in the form that `at_states` takes."""
    payments, t = payments_and_time
    return (jnp.stack([payment.draw(Point(t, state), None) for payment in payments]),)


def _last_time(problem: FullProblem, schedules: list[Schedule], starts: Float[np.ndarray, "1 d"]) -> ArrayLike:
    """Returns the horizon, or else a time by which the discount is negligible and every listed date has passed."""
    if problem.horizon is not None:
        return problem.horizon
    discount_rate = rates_at(problem, starts).discount
    if discount_rate <= 0:
        raise ModelError("A Stop needs a horizon, or a discount_rate that is positive at x0: give one.")
    last_dates = [float(schedule.times.max(initial=-np.inf)) for schedule in schedules if schedule.times is not None]
    return max([float(problem.t0) + LIFETIMES / discount_rate, *last_dates])
