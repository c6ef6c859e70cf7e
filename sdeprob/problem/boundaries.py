"""The boundaries that a user declares. They only check and store their arguments, which `builder.py` then traces."""

from typing import Any

import equinox as eqx

from sdeprob._runtime.arrays import is_traced
from sdeprob.errors import ModelError
from sdeprob.problem import values
from sdeprob.problem.dates import Schedule
from sdeprob.problem.values import Function, coefficient, number


class Absorb(eqx.Module):
    """A boundary that ends the path, and pays `reward`. Give `below`, `above` or both, or else `where`.

    A diffusion that starts on the boundary ends at once. If a path meets several boundaries at the same time, the one
    that comes first in `boundaries` ends it.

    On its dates, it ends a path that is strictly beyond it. A level may name a running extreme, which that of a
    `Reflect` may not.

    Args:
        below: The path ends when component `on` first goes below this level. The level is a number, or a function of
            `t` and parameters.
        above: The path ends when component `on` first goes above this level, which has the same forms.
        where: A function of the state. The path ends when it turns positive.
        on: The name or the index of the component, if the state has several.
        reward: What the ending pays. It is a number, a NumPyro distribution, or a function that gives either.
        name: The name of this ending in results, such as those of `exit_times`.
        at: The only dates on which the boundary applies, in any order. By default it applies all the time.
        every: A period `h`, to give instead of `at`. The dates are then `t0 + h, t0 + 2h, ...`.

    Example:
        >>> ruin = model.replace(boundaries=[sp.Absorb(below=0.0, reward=-1.0, name="ruin")])
        >>> float(ruin.evaluate_returns(x0=0.0).mean())
        -1.0
    """

    below: Any
    above: Any
    where: Any
    reward: Any
    schedule: Schedule | None
    on: str | int | None = eqx.field(static=True)
    name: str | None = eqx.field(static=True)

    def __init__(
        self,
        *,
        below: Any = None,
        above: Any = None,
        where: Any = None,
        on: str | int | None = None,
        reward: Any = 0.0,
        name: str | None = None,
        at: Any = None,
        every: Any = None,
    ):
        has_a_level = below is not None or above is not None
        if has_a_level == (where is not None):
            raise ModelError("Absorb takes below, above or both, or else where. Use another Absorb for another ending.")
        self.below = coefficient("Absorb's below", below)
        self.above = coefficient("Absorb's above", above)
        self.where = coefficient("Absorb's where", where)
        self.reward = values.reward("Absorb's reward", reward, may_be_random=True)
        self.on = on
        self.name = _ending_name("Absorb", name)
        self.schedule = _optional_schedule("Absorb", at, every)
        if where is not None and not isinstance(self.where, Function):
            raise ModelError("Absorb's where must be a function. For a level, use below= or above=.")
        if where is not None and on is not None:
            raise ModelError("Absorb's on goes with below or above. Remove it: where sees the whole state.")


class Stop(eqx.Module):
    """The right to end the path and take `reward`. `optimize_policy` finds the rule that uses it best.

    An `Absorb` that is met at the same time comes first, and so does an `At` on the same date.

    Args:
        reward: What stopping pays. It is a number or a function.
        at: The only dates on which the right may be used, in any order. By default it may be used at any time, the
            start and the horizon included.
        every: A period `h`, to give instead of `at`. The dates are then `t0 + h, t0 + 2h, ...`.
        name: The name of this ending in results, such as those of `exit_times`.

    Example:
        >>> sale = sp.Model(x0=0.0, diffusion=1.0, discount_rate=0.5, boundaries=[sp.Stop(lambda x: x)])
        >>> sale.optimize_policy().policy([0.9, 1.1]).tolist()
        [False, True]
    """

    reward: Any
    schedule: Schedule | None
    name: str | None = eqx.field(static=True)

    def __init__(self, reward: Any, *, at: Any = None, every: Any = None, name: str | None = None):
        self.reward = values.reward("Stop's reward", 0.0 if reward is None else reward)
        self.name = _ending_name("Stop", name)
        self.schedule = _optional_schedule("Stop", at, every)


class Reflect(eqx.Module):
    """A boundary that pushes the path back at a level, and pays for that. Give exactly one of `below` and `above`.

    A path that starts beyond the level is moved onto it, and paid for the move, at once.

    Args:
        below: Component `on` is kept from going below this level. The level is a number, or a function of `t` and
            parameters.
        above: Component `on` is kept from going above this level, which has the same forms.
        on: The name or the index of the component, if the state has several.
        reward: What is paid for each unit of distance that the path is pushed. It is a number or a function.

    Example:
        >>> dividends = sp.Model(x0=3.0, horizon=1.0, boundaries=[sp.Reflect(above=1.0, reward=1.0)])
        >>> float(dividends.evaluate_returns().mean())
        2.0
    """

    below: Any
    above: Any
    reward: Any
    on: str | int | None = eqx.field(static=True)

    def __init__(self, *, below: Any = None, above: Any = None, on: str | int | None = None, reward: Any = 0.0):
        if (below is None) == (above is None):
            raise ModelError("Reflect takes exactly one of below, above. Use one Reflect for each side.")
        self.below = coefficient("Reflect's below", below)
        self.above = coefficient("Reflect's above", above)
        self.reward = values.reward("Reflect's reward", reward)
        self.on = on


class Periodic(eqx.Module):
    """A boundary that wraps a component, such as an angle, into `[low, high)`.

    Every function sees the component wrapped, and simulated paths show it wrapped.

    That component cannot also have a level, a running extreme or `nonnegative`. `fit` and gradients refuse it.

    Args:
        low: The lower end of the range, which is a fixed number.
        high: The upper end, which stands for the same point as `low`.
        on: The name or the index of the component, if the state has several. A name may stand for an array of them.

    Example:
        >>> wheel = sp.Model(x0=0.0, drift=1.0, boundaries=[sp.Periodic(0.0, 1.0)], horizon=3.0)
        >>> wheel.simulate([2.25], paths=1).states.round(6).tolist()
        [[0.25]]
    """

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)
    on: str | int | None = eqx.field(static=True)

    def __init__(self, low: float, high: float, on: str | int | None = None):
        checked_low = number("Periodic's low", low)
        checked_high = number("Periodic's high", high)
        if is_traced(checked_low, checked_high) or checked_low >= checked_high:
            raise ModelError(f"Periodic needs two fixed numbers, with low below high; got {low!r} and {high!r}.")
        self.low = float(checked_low)
        self.high = float(checked_high)
        self.on = on


Boundary = Absorb | Reflect | Stop | Periodic


def _ending_name(kind: str, name: object) -> str | None:
    """Checks and returns the name of an ending. Results use "horizon" and "never" for paths that meet no boundary."""
    if name is None:
        return None
    if not isinstance(name, str) or name in ("horizon", "never"):
        raise ModelError(f"{kind}'s name must be a string other than 'horizon' and 'never'; got {name!r}.")
    return name


def _optional_schedule(kind: str, at: object, every: object) -> Schedule | None:
    """Returns the dates on which a boundary applies, or `None` if it applies all the time."""
    if at is None and every is None:
        return None
    return Schedule.of(kind, "at", at, every)
