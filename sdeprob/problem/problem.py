"""A model with a flat state, and its policy and parameters applied. `sp.Problem` shows users a part of it."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from sdeprob._runtime.arrays import Array, ArrayLike, as_float
from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.pytrees import pytree, static
from sdeprob._tracing.jaxprs import array_type
from sdeprob.problem.dates import Schedule
from sdeprob.problem.parts import Absorber, Dated, Jump, Level, Noise, OneSidedLimit, Payment, Reflector, Track
from sdeprob.problem.priors import Conditional, Dims, supplied
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import Function


@pytree
class FullProblem:
    """The SDE `dX = drift dt + σ dW`, with its rewards and endings. A field is `None` if the model has no such part.

    Attributes:
        t0: The start time.
        horizon: The end time.
        declared_drift: The drift in the user's calculus. The method `drift` converts it.
        noise: The term `σ dW`.
        reward: What is paid per unit time.
        discount_rate: The rate `β`. The method `rate` also serves where there is none.
        terminal: What reaching the horizon pays.
        absorbers: The boundaries that end a path: each `Absorb`, and then each `Stop`.
        reflectors: The boundaries that push a path back.
        jumps: The kinds of jump.
        dated: The events on dates, in the order in which they act.
        custom_events: The user's own events, each held in a `Function`.
        tracks: The running extremes.
        priors: The distribution, `Draws` or `Conditional` of each parameter that the coefficients hold `Open`.
        hold: The time from the start after which a held action gives way to the policy.
        layout: The form of the user's state.
        nonnegative: The indices of the components that cannot go below 0.
        is_stratonovich: Whether `declared_drift` is meant in Stratonovich's calculus, and not in Itô's.
        side_offset: The interval within the current step in which coefficients are read, if any may jump in time.
        start: For an uncertain `x0`, draws a path's start from a key's data. It replaces the given start.
        parts: The keys of the rewards, if those are dicts.
        plates: The names of the axes of those parameters that were drawn within plates.
        floor: The value at which a `nonnegative` component is read if it is not above that.
        untraced_code: It changes with the user's code in `custom_events` and `priors`, which is traced only when a
            solver compiles. Being part of the structure, it keeps the solver from reusing code that is out of date.
    """

    t0: Array
    horizon: Array | None
    declared_drift: Traced
    noise: Noise | None
    reward: Traced
    discount_rate: Traced | None
    terminal: Payment | None
    absorbers: tuple[Absorber, ...]
    reflectors: tuple[Reflector, ...]
    jumps: tuple[Jump, ...]
    dated: tuple[Dated, ...]
    custom_events: tuple[Function, ...]
    tracks: tuple[Track, ...]
    priors: dict[str, Any]
    hold: Array | None
    layout: Layout = static()
    nonnegative: tuple[int, ...] = static()
    is_stratonovich: bool = static()
    side_offset: OneSidedLimit | None = None
    start: Traced | None = None
    parts: tuple[str, ...] = static(default=())
    plates: tuple[tuple[str, Dims], ...] = static(default=())
    floor: float = static(default=0.0)
    untraced_code: Hashable = static(default=())

    # Its sizes, and its parts by kind.

    @property
    def dimension(self) -> int:
        """The number of components of the state, with its running extremes."""
        return self.layout.size + len(self.tracks)

    @property
    def motions(self) -> int:
        """The number of independent Brownian motions."""
        return 0 if self.noise is None else self.noise.count

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each component, and then of each running extreme."""
        return self.layout.names + self.layout.tracked

    @property
    def barriers(self) -> list[Absorber]:
        """The absorbers that are watched all the time."""
        return [absorber for absorber in self.absorbers if absorber.schedule is None]

    @property
    def endings(self) -> list[str]:
        """The distinct names of the absorbers. One `Stop` or `Absorb` may be two absorbers with one name."""
        return list(dict.fromkeys(absorber.name for absorber in self.absorbers))

    @property
    def schedules(self) -> list[Schedule]:
        """The schedules of `dated`, and then those of the absorbers that have one."""
        of_absorbers = [absorber.schedule for absorber in self.absorbers if absorber.schedule is not None]
        return [dated.schedule for dated in self.dated] + of_absorbers

    @property
    def levels(self) -> list[Level]:
        """The bounds on single components that hold all the time: the absorbing ones, and then the reflecting ones."""
        absorbing = [absorber.excess for absorber in self.barriers if isinstance(absorber.excess, Level)]
        return absorbing + [reflector.level for reflector in self.reflectors]

    @property
    @kept_with_first
    def payments(self) -> list[Payment]:
        """The payments of the absorbers and of the horizon, and then the reward and the update of each dated event."""
        payments = [absorber.payment for absorber in self.absorbers]
        if self.terminal is not None:
            payments.append(self.terminal)
        for dated in self.dated:
            payments.append(dated.reward)
            if dated.update is not None:
                payments.append(dated.update)
        return payments

    @property
    @kept_with_first
    def coefficients(self) -> list[Traced]:
        """All of its traced functions."""
        return list(coefficients_in(self))

    @property
    @kept_with_first
    def continuous(self) -> list[Traced]:
        """The coefficients that act at all times, and not just on dates or at the horizon."""
        rates = (self.declared_drift, self.noise, self.reward, self.discount_rate)
        events = (self.barriers, self.reflectors, self.jumps, self.tracks)
        return list(coefficients_in((rates, events)))

    @property
    def _amounts(self) -> list[Traced]:
        """The functions that give the running reward, the `payments`, and the rewards of jumps."""
        return [
            self.reward,
            *(payment.draw for payment in self.payments),
            *(jump.reward.draw for jump in self.jumps),
        ]

    # What kind of problem it is, which decides the solver and its sizes.

    def reads(self, *names: str) -> bool:
        """Returns whether any coefficient reads one of these fields of `Point`."""
        return any(coefficient.reads(*names) for coefficient in self.coefficients)

    @property
    def has_discrete_prior(self) -> bool:
        """Whether a prior may jump with its parents, or says that it is discrete, as a user's own sampler need not."""
        return any(
            prior.may_jump if isinstance(prior, Conditional) else getattr(prior, "is_discrete", False)
            for prior in self.priors.values()
        )

    @property
    def is_float64(self) -> bool:
        """Whether its coefficients were traced in float64."""
        return array_type(self.reward.program.jaxpr.outvars[0]).dtype == np.float64

    @property
    @kept_with_first
    def moves_at_random(self) -> bool:
        """Whether it has noise, jumps, or a custom event that is random."""
        if self.noise is not None or self.jumps:
            return True
        return any(event.original.is_random for event in self.custom_events)

    @property
    @kept_with_first
    def is_random(self) -> bool:
        """Whether two paths may differ, in their motion, their parameters, their start or their payments."""
        if self.moves_at_random or self.priors or self.start is not None:
            return True
        return any(payment.is_random for payment in self.payments)

    @property
    def may_pay_at_random(self) -> bool:
        """Whether a random path may make the return random, even if all that a solver saw of it was one number.

        If it is true, a sample with no spread may have missed a rare outcome, and so is not taken to be exact. Only the
        motion counts here, and not a random payment, parameter or start.
        """
        if not self.moves_at_random:
            return False
        return bool(self.custom_events) or any(amount.follows_path for amount in self._amounts)

    @property
    def can_end_early(self) -> bool:
        """Whether a path can end other than at the horizon."""
        return bool(self.absorbers) or any(event.original.can_end for event in self.custom_events)

    @property
    def is_open_ended(self) -> bool:
        """Whether it has neither a horizon nor a discount, so that only absorption limits the return."""
        return self.horizon is None and self.discount_rate is None

    @property
    def may_settle(self) -> bool:
        """Whether the payments may die out by themselves, so that the return converges as a perpetual integral does.

        If it is false, a problem with no horizon, discount or ending is refused at once. So it is true wherever the
        payments could stop: an amount or a rate varies, a list of dates runs out, or a path leaves a reflector for
        good.
        """
        jump_rates = [jump.rate for jump in self.jumps]
        has_varying_amounts = any(function.reads("t", "x") for function in self._amounts + jump_rates)
        has_a_last_date = any(dated.schedule.times is not None for dated in self.dated)
        pays_by_index = any(dated.reward.draw.reads("mark") for dated in self.dated)
        return has_varying_amounts or has_a_last_date or pays_by_index or bool(self.reflectors)

    @property
    def is_timed(self) -> bool:
        """Whether the law of the return may depend on the start time, as well as on the state.

        If not, one table or network over the states serves for all times.
        """
        return self.horizon is not None or self.reads("t") or bool(self.schedules)

    @property
    @kept_with_first
    def changes_in_time(self) -> bool:
        """Whether anything depends on the time, other than what the horizon pays.

        If not, the steps need no breakpoints, unless a component is a clock. Compare `is_timed`, which a horizon makes
        true.
        """
        return bool(self.schedules) or any(coefficient.reads("t") for coefficient in self.continuous)

    @property
    def has_constant_discount(self) -> bool:
        return self.discount_rate is None or self.discount_rate.is_constant

    # Changed copies.

    def given(self, values: Mapping[str, ArrayLike]) -> "FullProblem":
        """Returns the problem with these values in place of the `Open` numbers that have their names."""
        return supplied(self, values) if values else self

    def free_motion(self) -> "FullProblem":
        """Returns the diffusion alone, with no horizon, terminal reward, discount, absorbers, jumps, dates or priors.

        `fit` uses it to study the motion between two observations, where no path may end. All else stays: the running
        reward, the reflectors, the running extremes, `hold`, `start`, and the custom events, which `fit` has refused
        already. Paths draw no parameters, so any that is still `Open` takes its typical value.
        """
        return dataclasses.replace(
            self, horizon=None, discount_rate=None, terminal=None, absorbers=(), jumps=(), dated=(), priors={}
        )

    def in_step(self, t: ArrayLike, length: ArrayLike) -> "FullProblem":
        """Returns the problem with coefficients that are read from inside the step of this length from `t`.

        A coefficient that jumps at an end of the step then gives its value on the step's own side. See `OneSidedLimit`.
        """
        if self.side_offset is None:
            return self
        return dataclasses.replace(self, side_offset=self.side_offset.of_step(t, length))

    def restarted(self, t: ArrayLike) -> "FullProblem":
        """Returns the problem for paths that begin at time `t`, from the states that they are given.

        The horizon, the dates and the end of a held action stay at the times that they had.
        """
        return dataclasses.replace(self, t0=as_float(t), start=None)

    @kept_with_first
    def between_dates(self) -> "FullProblem":
        """Returns the problem without the parts that act only on dates or at the horizon.

        Solvers ask it, for example, whether the motion reads the time, which a payment on a date must not decide.
        """
        return dataclasses.replace(self, terminal=None, dated=(), absorbers=tuple(self.barriers))

    # The coefficients at a point.

    def drift(self, point: Point, *, stratonovich: bool = False) -> Float[Array, " d"]:
        """Returns the drift in Itô's calculus, or in Stratonovich's."""
        drift = self.declared_drift(point)
        if stratonovich == self.is_stratonovich:
            return drift
        if self.noise is None or not self.noise.amplitude.reads("x"):  # the two calculi then agree
            return drift
        sign = -1 if stratonovich else 1
        return drift + sign * self.noise.ito_correction(point)

    def rate(self, point: Point) -> Float[Array, ""]:
        """Returns the discount rate, which is 0 if none was declared."""
        return jnp.zeros(()) if self.discount_rate is None else self.discount_rate(point)

    def loading(self, point: Point, normal: Float[Array, " d"]) -> Float[Array, " motion"]:
        """Returns `σᵀ @ normal`, with `σ` read at the `confined` point. With no noise it is a single 0.

        Its squared length is the variance, per unit time, of the motion along `normal`.
        """
        if self.noise is None:
            return jnp.zeros(1)
        amplitude = self.noise.amplitude(self.confined(point))
        return self.noise.loading(amplitude, normal)

    def jump_rates(self, point: Point) -> Float[jax.Array, " jump"]:
        return jnp.array([jump.rate(point) for jump in self.jumps])

    # Making points, and moving them to where the coefficients may be read.

    def point(self, t: ArrayLike, flat: Array) -> Point:
        """Returns the point of a flat state, which may end with the running extremes.

        If it does not, they are those of a path that starts there.
        """
        size = self.layout.size
        if not self.tracks:
            return Point(t, flat)
        if len(flat) > size:
            return Point(t, flat[:size], tracked=flat[size:])
        of_no_path = jnp.array([-track.sign * np.inf for track in self.tracks])  # any value is more extreme
        return self.tracking(Point(t, flat, tracked=of_no_path))

    def tracking(self, point: Point) -> Point:
        """Returns the point with its running extremes updated, so that they include its own state."""
        if not self.tracks:
            return point
        assert point.tracked is not None
        inside = self.within_step(point)
        extremes = list(point.tracked)
        for reflector in self.reflectors:  # the true path is never beyond a reflecting level
            inside = _kept_within(reflector.level, inside)
        for index, track in enumerate(self.tracks):
            # A running extreme may read those before it, so it is given their new values.
            value = track.of(self.floored(inside._replace(tracked=jnp.stack(extremes))))
            extremes[index] = track.sign * jnp.maximum(track.sign * extremes[index], track.sign * value)
        return point._replace(tracked=jnp.stack(extremes))

    def within_step(self, point: Point) -> Point:
        """Returns the point with its time clipped to the interval `side_offset`. Any clocks in its state move too.

        A clock is a component that keeps time, such as an age. A coefficient may switch with it as it does with `t`.
        """
        limit = self.side_offset
        if limit is None:
            return point
        t = jnp.minimum(jnp.maximum(point.t, limit.low), limit.high)
        if limit.velocity is None:
            return point._replace(t=t)
        return point._replace(t=t, x=point.x + limit.velocity * (t - point.t))

    def floored(self, point: Point) -> Point:
        """Returns the point `within_step`, with its `nonnegative` components raised to at least `floor`.

        A step may overshoot 0, where a coefficient such as `sqrt(x)` is undefined. So coefficients are read at this
        point.
        """
        point = self.within_step(point)
        if not self.nonnegative:
            return point
        has_a_floor = np.isin(np.arange(len(point.x)), self.nonnegative)
        return point._replace(x=jnp.where(has_a_floor & (point.x <= self.floor), self.floor, point.x))

    def confined(self, point: Point) -> Point:
        """Returns the nearest `floored` point within all the `levels`, outside which coefficients may be undefined."""
        point = self.within_step(point)
        for level in self.levels:
            point = _kept_within(level, point)
        return self.floored(point)


def coefficients_in(tree: PyTree) -> Iterator[Traced]:
    """Returns an iterator over the traced functions in a pytree, such as a problem or some of its parts."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return (node for node in nodes if isinstance(node, Traced))


def _kept_within(level: Level, point: Point) -> Point:
    """Returns the point, moved onto the level if it is beyond it."""
    return level.onto(point, where=level(point) > 0)
