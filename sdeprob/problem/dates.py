"""The dates that a user declares, and what happens on them."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.labels import in_one_order, is_series, labels_of, order_of
from sdeprob.errors import ModelError
from sdeprob.problem import values

MOST_DATES = 100_000
_MOST_REPEATS = 256


def rounding_of(dtype: Any) -> float:
    """The relative difference between two times that rounding explains, as in a long sum of steps."""
    return 5e-7 if np.dtype(dtype).kind == "f" and np.dtype(dtype).itemsize < 8 else 1e-12


class Schedule(eqx.Module):
    """Listed dates, or a period.

    Attributes:
        times: Sorted.
        order: The place of each of `times` in the list as it was typed.
        origin: The time from which a period counts.
        repeats: The most of the dates that may fall together.
    """

    times: Array | None
    order: Array | None
    every: Array | None
    origin: Array | None
    argument: str = eqx.field(static=True)
    rounding: float = eqx.field(static=True)
    repeats: int = eqx.field(static=True)

    @classmethod
    def of(cls, owner: str, name: str, times: Any, every: Any) -> "Schedule":
        """From the arguments `name` and `every` of the class `owner`."""
        if (times is None) == (every is None):
            raise ModelError(f"{owner} takes exactly one of {name}, a list of dates, and every, a period.")
        argument, given = (f"{owner}'s every", every) if times is None else (f"{owner}'s {name}", times)
        if is_traced(given):
            raise ModelError(f"{argument} cannot come from jit, vmap or grad: give plain numbers.")
        dates = np.ravel(values.numbers(argument + ", in the model's unit of time,", given))
        rounding = rounding_of(np.asarray(given).dtype)
        if np.asarray(given).dtype == bool or np.ndim(given) > 1:
            raise ModelError(f"{argument} must be a flat list of times; got {np.asarray(given)!r}.")
        if times is None:
            if dates.size != 1 or dates[0] <= 0:
                raise ModelError(f"{argument} must be one positive number, the time between dates; got {every!r}.")
            return cls(None, None, dates.reshape(()), None, argument, rounding, 1)
        if len(dates) > MOST_DATES:
            raise ModelError(f"{argument} has {len(dates):,} dates, and the limit is {MOST_DATES:,}: merge some.")
        order = np.argsort(dates, kind="stable").astype(np.int32)
        dates, near = dates[order], rounding * abs(dates).max(initial=0)
        if len(gaps := np.diff(np.unique(dates))) and np.median(gaps) < 16 * near and rounding > rounding_of(float):
            raise ModelError(f"{argument} has dates too close together for float32: compute them with NumPy.")
        repeats = int(np.diff(np.flatnonzero(np.r_[True, np.diff(dates) > near, True])).max(initial=1))
        if repeats > _MOST_REPEATS:
            raise ModelError(f"{argument} has one date {repeats} times, and the limit is {_MOST_REPEATS}: merge them.")
        return cls(dates, order, None, None, argument, rounding, max(repeats, 1))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the listed dates; `()` for a period."""
        return () if self.times is None else self.times.shape

    def between(self, start: float, end: float) -> tuple[int, np.ndarray]:
        """Consecutive dates that include all from `start` to `end`, and the position of the first."""
        if self.times is not None:
            return 0, np.asarray(self.times, float)
        origin, every = float(self.origin), float(self.every)  # type: ignore[arg-type]
        if (count := (end - start) / every) > MOST_DATES + 0.5:
            raise ModelError(
                f"{self.argument} is {every:g}, which gives {count:.3g} dates up to t = {end:g}, and the limit is "
                f"{MOST_DATES:,}. Raise every, or declare so frequent a payment as a reward per unit time."
            )
        first = max(int((start - origin) / every) - 1, 0)
        return first, origin + every * (first + 1 + np.arange(int(count) + 3))

    def index(self, position: Array) -> Array:
        """The `index` that a user's function sees, for the date at this position in time's order."""
        return position if self.order is None else self.order[position]


class At(eqx.Module):
    """On each date, pays `reward` and then sets the state to `update`. Give `times` or `every`.

    Both see the state before the date, and may name `index`, the date's place in `times` as typed. A date at or
    before the start has passed, and one after the horizon never comes. A date listed twice happens twice.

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
        times, reward = in_one_order(times, reward)
        self.schedule = Schedule.of("At", "times", times, every)
        if is_series(reward) and labels_of(reward) and not is_series(times) and times is not None:
            reward = reward.take(order_of(reward.index, np.ravel(times).tolist()) or range(len(reward)))
        if isinstance(reward, Mapping) and not all(isinstance(key, str) for key in reward):
            raise ModelError("At's reward is a dict: give the dates as times, and a list with an amount for each.")
        self.reward = values.reward("At's reward", 0.0 if reward is None else reward, may_be_random=True)
        self.update = values.random_state("At's update", update)
        parts = self.reward.values() if isinstance(self.reward, Mapping) else [self.reward]
        for shape in {one.shape for one in parts if eqx.is_array(one)} - {(), self.schedule.shape}:
            dates = "every gives no list of" if times is None else f"times has {np.size(times)}"
            raise ModelError(
                f"At's reward has shape {shape}, but {dates} dates: give one amount for each of times, "
                "one for all, or a function of index."
            )
