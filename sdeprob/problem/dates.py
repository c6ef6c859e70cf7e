"""The dates that a user declares, and what happens on them."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.labels import in_one_order, is_series, labels_of, order_of
from sdeprob.errors import ModelError
from sdeprob.problem import values

MOST_DATES = 100_000  # in one schedule
_MOST_REPEATS = 256  # the number of times that one schedule may list the same date
_FLOAT32_ROUNDING = 5e-7  # relative; this is about four times float32's machine epsilon
_FLOAT64_ROUNDING = 1e-12  # relative; this leaves room for the errors of a long sum of steps
_LEAST_FLOAT32_GAP = 16  # the median gap between float32 dates must be this many times their rounding error


def rounding_of(dtype: DTypeLike) -> float:
    """Returns the relative difference between two times of this type that rounding explains."""
    dtype = np.dtype(dtype)
    is_low_precision = dtype.kind == "f" and dtype.itemsize < 8
    return _FLOAT32_ROUNDING if is_low_precision else _FLOAT64_ROUNDING


class Schedule(eqx.Module):
    """Listed dates, or the periodic dates `origin + every, origin + 2 every, ...`.

    A date's position is its place in the order of time, counted from 0. The other kind's fields are `None`.

    Attributes:
        times: The listed dates, sorted.
        order: The place of each of `times` in the list as it was typed.
        every: The period.
        origin: The time from which a period counts. It is set to the model's `t0` when the problem is built.
        argument: The name under which the user gave the dates, for messages.
        rounding: The relative difference up to which two dates count as the same.
        repeats: The largest number of its dates that fall together.
    """

    times: Float[Array, " date"] | None
    order: Int[Array, " date"] | None
    every: Float[Array, ""] | None
    origin: Float[Array, ""] | None
    argument: str = eqx.field(static=True)
    rounding: float = eqx.field(static=True)
    repeats: int = eqx.field(static=True)

    @classmethod
    def of(cls, owner: str, name: str, times: Any, every: Any) -> "Schedule":
        """Checks the listed `times` or the period `every` that the user gave, and returns their schedule.

        For messages, `owner` is the class that was given them, and `name` is what that class calls `times`.
        """
        if (times is None) == (every is None):
            raise ModelError(f"{owner} takes exactly one of {name}, a list of dates, and every, a period.")
        if times is None:
            return cls._periodic(f"{owner}'s every", every)
        return cls._listed(f"{owner}'s {name}", times)

    @classmethod
    def _periodic(cls, argument: str, every: Any) -> "Schedule":
        period, rounding = _checked_times(argument, every)
        if period.size != 1 or period[0] <= 0:
            raise ModelError(f"{argument} must be one positive number, the time between dates; got {every!r}.")
        return cls(
            times=None,
            order=None,
            every=period.reshape(()),
            origin=None,
            argument=argument,
            rounding=rounding,
            repeats=1,
        )

    @classmethod
    def _listed(cls, argument: str, times: Any) -> "Schedule":
        """Returns the schedule of listed dates. Equal dates keep the order in which they were typed."""
        dates, rounding = _checked_times(argument, times)
        if len(dates) > MOST_DATES:
            raise ModelError(f"{argument} has {len(dates):,} dates, and the limit is {MOST_DATES:,}: merge some.")
        order = np.argsort(dates, kind="stable").astype(np.int32)
        dates = dates[order]

        tolerance = rounding * abs(dates).max(initial=0)  # dates this close together count as the same
        gaps = np.diff(np.unique(dates))
        # If the usual gap is so near the rounding, distinct dates could be taken for one.
        if rounding == _FLOAT32_ROUNDING and len(gaps) > 0 and np.median(gaps) < _LEAST_FLOAT32_GAP * tolerance:
            raise ModelError(f"{argument} has dates too close together for float32: compute them with NumPy.")
        repeats = _longest_run(dates, tolerance)
        if repeats > _MOST_REPEATS:
            raise ModelError(f"{argument} has one date {repeats} times, and the limit is {_MOST_REPEATS}: merge them.")
        return cls(
            times=dates, order=order, every=None, origin=None, argument=argument, rounding=rounding, repeats=repeats
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the listed dates, or `()` for a period."""
        return () if self.times is None else self.times.shape

    def between(self, start: float, end: float) -> tuple[int, Float[np.ndarray, " date"]]:
        """Returns consecutive dates that include all those from `start` to `end`, as (first's position, dates).

        There may be more on either side: a list is returned whole, and a period with a margin against rounding.
        A period that gives more than `MOST_DATES` dates is refused. Its date at position `p` is
        `origin + (p + 1) every`, so `origin` must have been set.
        """
        if self.times is not None:
            return 0, np.asarray(self.times, float)
        assert self.origin is not None and self.every is not None
        origin = float(self.origin)
        every = float(self.every)
        periods = (end - start) / every
        if periods > MOST_DATES + 0.5:  # the half keeps rounding from refusing exactly `MOST_DATES`
            raise ModelError(
                f"{self.argument} is {every:g}, which gives {periods:.3g} dates up to t = {end:g}, and the limit is "
                f"{MOST_DATES:,}. Raise every, or declare so frequent a payment as a reward per unit time."
            )
        # The first date returned is the last one at or before `start`, if there is one. Counting it, the fraction of a
        # period that `int` drops, and one date to spare, there are up to three more dates than whole periods.
        first = max(int((start - origin) / every) - 1, 0)
        positions = first + np.arange(int(periods) + 3)
        return first, origin + every * (positions + 1)

    def index(self, position: Any) -> Any:
        """Returns the `index` that a user's function sees for the date at this position: its place as it was typed."""
        return position if self.order is None else self.order[position]


def _checked_times(argument: str, given: Any) -> tuple[np.ndarray, float]:
    """Returns one time or a list of times as a float64 vector, and the relative rounding of the type they came in."""
    if is_traced(given):
        raise ModelError(f"{argument} cannot come from jit, vmap or grad: give plain numbers.")
    times = np.ravel(values.numbers(f"{argument}, in the model's unit of time,", given))
    as_given = np.asarray(given)
    if as_given.dtype == bool or as_given.ndim > 1:
        raise ModelError(f"{argument} must be a flat list of times; got {as_given!r}.")
    return times, rounding_of(as_given.dtype)


def _longest_run(dates: np.ndarray, tolerance: float) -> int:
    """Returns the length of the longest run of sorted dates that are each within `tolerance` of the next, or 1.

    This is a schedule's `repeats`, which sets the fixed length of the loop over the dates that fall on one time.
    """
    is_boundary = np.r_[True, np.diff(dates) > tolerance, True]  # before the first, between two, and after the last
    run_lengths = np.diff(np.flatnonzero(is_boundary))
    return int(run_lengths.max(initial=1))


class At(eqx.Module):
    """On each date, pays `reward` and then sets the state to `update`. Give `times` or `every`.

    Both see the state before the date, and may name `index`, the date's place in `times` as typed. A date at or
    before the start has passed, and one after the horizon never comes. A date listed twice happens twice.

    A path that the update leaves beyond a `Reflect` is pushed back at once, and one beyond an `Absorb` ends. Dates that
    differ by rounding alone are one date: within 10⁻¹² of their size, or 5 × 10⁻⁷ if they were given in float32. Each
    date takes at least two steps, and adds nothing to the time of compiling.

    Args:
        times: The dates, in any order.
        every: The period `h` of the dates `t0 + h, t0 + 2h, ...`.
        reward: A number, a NumPyro distribution, a function giving either, or a list with one amount for each date.
        update: The new state, or a function giving it. Its parts may be distributions. A dict may also set a
            name in `track`, and the keys that it lacks stay as they are.

    Example:
        >>> bond = sp.Model(x0=0.0, events=[sp.At(every=0.5, reward=2.5)], horizon=2.0, terminal_reward=100.0)
        >>> print(f"{bond.evaluate_returns().mean():.1f}")
        110.0
    """

    schedule: Schedule
    reward: Any
    update: Any

    def __init__(self, times: Any = None, *, every: Any = None, reward: Any = 0.0, update: Any = None):
        # Amounts are paired with dates by position, so a Series of amounts is first put in the dates' order. Its labels
        # are matched here with those of `times`, if that is a Series too, and otherwise below with the dates.
        times, reward = in_one_order(times, reward)
        self.schedule = Schedule.of("At", "times", times, every)
        if times is not None and not is_series(times):
            reward = _in_order_of_dates(reward, times)
        # A dict is a reward with named parts. One with other keys is probably meant as `{date: amount}`.
        if isinstance(reward, Mapping) and not all(isinstance(key, str) for key in reward):
            raise ModelError("At's reward is a dict: give the dates as times, and a list with an amount for each.")
        self.reward = values.reward("At's reward", 0.0 if reward is None else reward, may_be_random=True)
        self.update = values.random_state("At's update", update)
        _check_amounts(self.reward, self.schedule)


def _in_order_of_dates(reward: Any, times: Any) -> Any:
    """Returns a Series whose labels are these dates in the dates' order, and any other reward as it is.

    `times` are as they were typed, which is the order in which `index` counts them.
    """
    if not is_series(reward) or not labels_of(reward):
        return reward
    order = order_of(reward.index, np.ravel(times).tolist())
    return reward if order is None else reward.take(order)


def _check_amounts(reward: Any, schedule: Schedule) -> None:
    """Refuses an array in a stored reward unless it is one number, or has one for each listed date."""
    parts = reward.values() if isinstance(reward, Mapping) else [reward]
    for part in parts:
        if eqx.is_array(part) and part.shape not in ((), schedule.shape):
            dates = "every gives no list of" if schedule.times is None else f"times has {len(schedule.times)}"
            raise ModelError(
                f"At's reward has shape {part.shape}, but {dates} dates: give one amount for each of times, "
                "one for all, or a function of index."
            )
