"""A model with a flat state, and its policy and parameters applied. `sp.Problem` shows users a part of it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_float
from sdeprob._runtime.caching import kept_with_first
from sdeprob._runtime.pytrees import pytree, static
from sdeprob.problem.dates import Schedule
from sdeprob.problem.parts import Absorber, Dated, Jump, Level, Noise, OneSidedLimit, Payment, Reflector, Track
from sdeprob.problem.priors import supplied
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import Function


@pytree
class FullProblem:
    """`dX = drift dt + σ dW`, with its rewards and endings. `None` stands for "there is none"."""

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
    priors: dict[str, Any]  # of the parameters that coefficients hold open
    hold: Array | None  # the time after which a held action gives way to the policy
    layout: Layout = static()
    nonnegative: tuple[int, ...] = static()
    is_stratonovich: bool = static()
    side_offset: OneSidedLimit | None = None
    start: Traced | None = None  # of two words of a key: where each path begins, in place of the start that it is given
    parts: tuple[str, ...] = static(default=())  # the keys of rewards that are dicts

    @property
    def dimension(self) -> int:
        """Of the state, with its running extremes."""
        return self.layout.size + len(self.tracks)

    @property
    def is_float64(self) -> bool:
        """As it was traced."""
        return self.reward.program.jaxpr.outvars[0].aval.dtype == np.float64

    @property
    def motions(self) -> int:
        """The number of independent Brownian motions."""
        return 0 if self.noise is None else self.noise.count

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names + self.layout.tracked

    @property
    def barriers(self) -> list[Absorber]:
        """The absorbers that are watched all the time."""
        return [absorber for absorber in self.absorbers if absorber.schedule is None]

    @property
    def endings(self) -> list[str]:
        """The absorbers' names. One `Stop` may be two absorbers."""
        return list(dict.fromkeys(absorber.name for absorber in self.absorbers))

    @property
    def schedules(self) -> list[Schedule]:
        """Those of `dated`, and then those of the absorbers that have one."""
        watched = [absorber.schedule for absorber in self.absorbers if absorber.schedule is not None]
        return [dated.schedule for dated in self.dated] + watched

    @property
    @kept_with_first
    def continuous(self) -> list[Traced]:
        """The coefficients that act at all times, and not just on dates or at the horizon."""
        motion = (self.declared_drift, self.noise, self.reward, self.discount_rate)
        return list(coefficients_in((*motion, self.barriers, self.reflectors, self.jumps, self.tracks)))

    @property
    def levels(self) -> list[Level]:
        absorbing = [absorber.excess for absorber in self.barriers if isinstance(absorber.excess, Level)]
        return absorbing + [reflector.level for reflector in self.reflectors]

    @property
    @kept_with_first
    def payments(self) -> list[Payment]:
        """Of the endings and the dates, with the dates' updates."""
        on_dates = [part for dated in self.dated for part in (dated.reward, dated.update)]
        return [one for one in (*(end.payment for end in self.absorbers), self.terminal, *on_dates) if one is not None]

    @property
    @kept_with_first
    def moves_at_random(self) -> bool:
        return bool(self.noise is not None or self.jumps or any(one.original.is_random for one in self.custom_events))

    @property
    @kept_with_first
    def is_random(self) -> bool:
        is_drawn = self.priors or self.start is not None or any(one.is_random for one in self.payments)
        return bool(self.moves_at_random or is_drawn)

    @property
    def may_pay_at_random(self) -> bool:
        """Whether the return may be random, even if all that a solver saw of it was one number."""
        paying = [self.reward, *(one.draw for one in (*self.payments, *(jump.reward for jump in self.jumps)))]
        return self.moves_at_random and bool(self.custom_events or any(one.follows_path for one in paying))

    @property
    def can_end_early(self) -> bool:
        return bool(self.absorbers) or any(event.original.can_end for event in self.custom_events)

    @property
    def is_open_ended(self) -> bool:
        """Whether it has neither a horizon nor a discount, so that only absorption limits the return."""
        return self.horizon is None and self.discount_rate is None

    @property
    def may_settle(self) -> bool:
        """Whether what is paid can fade by itself, as in a perpetual integral."""
        paid = [self.reward, *(one.draw for one in self.payments), *(jump.reward.draw for jump in self.jumps)]
        is_listed = any(one.schedule.times is not None for one in self.dated)
        varies = any(one.reads("t", "x") for one in (*paid, *(jump.rate for jump in self.jumps)))
        return bool(varies or is_listed or self.reflectors or any(one.reward.draw.reads("mark") for one in self.dated))

    @property
    def is_timed(self) -> bool:
        """Whether the state alone may not tell what lies ahead."""
        return self.horizon is not None or self.reads("t") or bool(self.schedules)

    @property
    @kept_with_first
    def changes_in_time(self) -> bool:
        """Whether anything depends on the time, other than what the horizon pays."""
        return bool(self.schedules) or any("t" in one.program.reads for one in self.continuous)

    @property
    def has_constant_discount(self) -> bool:
        return self.discount_rate is None or self.discount_rate.is_constant

    def given(self, values: Mapping[str, Array]) -> "FullProblem":
        """With these open numbers supplied."""
        return supplied(self, values) if values else self

    def free_motion(self) -> "FullProblem":
        """The diffusion alone, with nothing paid and nothing to end it."""
        return dataclasses.replace(
            self, horizon=None, discount_rate=None, terminal=None, absorbers=(), jumps=(), dated=(), priors={}
        )

    def point(self, t: Array, flat: Array) -> Point:
        """From a flat state. If that lacks the running extremes, they are those of a path that starts there."""
        size = self.layout.size
        if not self.tracks:
            return Point(t, flat)
        if len(flat) > size:
            return Point(t, flat[:size], tracked=flat[size:])
        return self.tracking(Point(t, flat, tracked=jnp.array([-track.sign * np.inf for track in self.tracks])))

    def in_step(self, t: Array, length: Array) -> "FullProblem":
        """With coefficients that are read from inside this step."""
        return (
            self
            if self.side_offset is None
            else dataclasses.replace(self, side_offset=self.side_offset.of_step(t, length))
        )

    def restarted(self, t: Array) -> "FullProblem":
        return dataclasses.replace(self, t0=as_float(t), start=None)

    def tracking(self, point: Point) -> Point:
        """The point with its own state counted in its running extremes."""
        if not self.tracks:
            return point
        inside = self.within_step(point)
        tracked = list(point.tracked)
        for level in (reflector.level for reflector in self.reflectors):  # the path is never beyond one
            inside = level.onto(inside, level(inside) > 0)
        for which, track in enumerate(self.tracks):
            value = track.of(self.floored(inside._replace(tracked=jnp.stack(tracked))))
            tracked[which] = track.sign * jnp.maximum(track.sign * tracked[which], track.sign * value)
        return point._replace(tracked=jnp.stack(tracked))

    @kept_with_first
    def between_dates(self) -> "FullProblem":
        """Without what acts on dates or at the horizon alone."""
        return dataclasses.replace(self, terminal=None, dated=(), absorbers=tuple(self.barriers))

    @property
    @kept_with_first
    def coefficients(self) -> list[Traced]:
        return list(coefficients_in(self))

    def reads(self, *names: str) -> bool:
        """Whether any coefficient reads one of these fields of `Point`."""
        return any(not one.program.reads.isdisjoint(names) for one in self.coefficients)

    def drift(self, point: Point, *, stratonovich: bool = False) -> Array:
        """The drift in Itô's calculus, or in Stratonovich's."""
        drift = self.declared_drift(point)
        if self.noise is None or not self.noise.amplitude.reads("x") or stratonovich == self.is_stratonovich:
            return drift
        return drift + (-1 if stratonovich else 1) * self.noise.ito_correction(point)

    def rate(self, point: Point) -> Array:
        """The discount rate."""
        return jnp.zeros(()) if self.discount_rate is None else self.discount_rate(point)

    def loading(self, point: Point, normal: Array) -> Array:
        """How each Brownian motion moves the state along `normal`."""
        if self.noise is None:
            return jnp.zeros(1)
        return self.noise.loading(self.noise.amplitude(self.confined(point)), normal)

    def jump_rates(self, point: Point) -> Array:
        return jnp.array([jump.rate(point) for jump in self.jumps])

    def within_step(self, point: Point) -> Point:
        """The point moved in time to within the `side_offset`, with its clocks."""
        if self.side_offset is None:
            return point
        _, velocity, low, high = self.side_offset
        t = jnp.minimum(jnp.maximum(point.t, low), high)
        return point._replace(t=t, x=point.x if velocity is None else point.x + velocity * (t - point.t))

    def floored(self, point: Point) -> Point:
        """The point within the step, with its nonnegative components raised to 0."""
        point = self.within_step(point)
        if not self.nonnegative:
            return point
        floored = np.isin(np.arange(len(point.x)), self.nonnegative)
        return point._replace(x=jnp.where(floored & (point.x <= 0), 0, point.x))

    def confined(self, point: Point) -> Point:
        """The nearest point within all levels, outside which coefficients may be undefined."""
        point = self.within_step(point)
        for level in self.levels:
            point = level.onto(point, level(point) > 0)
        return self.floored(point)


def coefficients_in(tree: Any) -> Iterator[Traced]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return (node for node in nodes if isinstance(node, Traced))
