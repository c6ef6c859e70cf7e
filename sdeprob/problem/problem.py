"""The uniform problem that solvers see: a flat state, Itô form, policy and parameters applied."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, as_float
from sdeprob.problem.dates import Schedule
from sdeprob.problem.priors import supplied
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point, Traced

_UNROLLED = 8  # up to this many columns, XLA fuses sums of products better than a matrix product


class Noise(eqx.Module):
    """The noise term `σ dW`, for `count` independent Brownian motions.

    An `amplitude` of shape `(d,)` means `σ = diag(amplitude) @ mixing`; one of shape `(d, m)` means
    `σ = amplitude @ mixing`. No `mixing` means the identity.
    """

    amplitude: Traced
    correlated: Array | Traced | None  # the mixing; traced if it depends on uncertain parameters

    @property
    def mixing(self) -> Array | None:
        return self.correlated(Point(0.0, None)) if isinstance(self.correlated, Traced) else self.correlated

    @property
    def count(self) -> int:
        return self.amplitude.shape[-1] if self.correlated is None else self.correlated.shape[1]

    @property
    def is_diagonal(self) -> bool:
        return len(self.amplitude.shape) == 1

    @property
    def is_componentwise(self) -> bool:
        """Whether each component has one Brownian motion, scaled by a function of itself alone."""
        return self.is_diagonal and (self.amplitude.shape == (1,) or self.amplitude.is_elementwise)

    def mix(self, increment: Array) -> Array:
        return increment if self.mixing is None else _product(self.mixing, increment)

    def apply(self, amplitude: Array, increment: Array) -> Array:
        """`σ @ increment`, given the amplitude at some point."""
        mixed = self.mix(increment)
        return amplitude * mixed if self.is_diagonal else _product(amplitude, mixed)

    def loading(self, amplitude: Array, direction: Array) -> Array:
        """`σᵀ @ direction`: how each Brownian motion moves the state along a direction."""
        mixed = amplitude * direction if self.is_diagonal else _product(amplitude.T, direction)
        return mixed if self.mixing is None else _product(self.mixing.T, mixed)

    def matrix(self, point: Point) -> Array:
        """`σ` in full, with shape `(d, count)`."""
        amplitude = self.amplitude(point)
        return jax.vmap(lambda unit: self.apply(amplitude, unit), out_axes=1)(jnp.eye(self.count))

    def ito_correction(self, point: Point) -> Array:
        """`½ Σⱼ (∂σⱼ/∂x) σⱼ`: the Itô drift less the Stratonovich drift."""
        amplitude = self.amplitude(point)

        def slope(direction: Array) -> Array:
            change = jax.jvp(lambda x: self.amplitude(point._replace(x=x)), (point.x,), (direction,))[1]
            # A square root has an infinite slope where it vanishes, and there the noise does not move.
            return jnp.where(jnp.isfinite(change), change, 0)

        if self.is_componentwise:
            return slope(amplitude) / 2
        columns = jax.vmap(lambda unit: self.apply(slope(self.apply(amplitude, unit)), unit))
        return columns(jnp.eye(self.count)).sum(0) / 2


class Level(eqx.Module):
    """A bound on one component. `sign` is 1 for an upper bound and -1 for a lower one."""

    position: Traced
    component: int = eqx.field(static=True)
    sign: int = eqx.field(static=True)

    def __call__(self, point: Point) -> Array:
        """How far the point is beyond the bound."""
        return self.sign * (point.x[self.component] - self.position(point))

    def normal(self, dimension: int) -> np.ndarray:
        return self.sign * np.eye(1, dimension, self.component)[0]

    def onto(self, point: Point, where: Array = True) -> Point:
        """The point moved exactly onto the bound."""
        chosen = (np.arange(point.x.size) == self.component) & where
        return point._replace(x=jnp.where(chosen, self.position(point), point.x))


class Payment(eqx.Module):
    """What an ending, a jump or a date pays; the size of a jump; or the state after a date."""

    draw: Traced  # of a point and two words of a key
    weighed: Traced | None = None  # if random: as `finishing.weighed_draw` gives it

    @property
    def is_random(self) -> bool:
        return self.draw.reads("words")

    @property
    def has_quantiles(self) -> bool:
        return self.weighed is not None and self.weighed.shape == (1,)


class Absorber(eqx.Module):
    excess: Level | Traced  # the path ends when this turns positive
    payment: Payment
    schedule: Schedule | None  # with none, it is watched all the time
    name: str = eqx.field(static=True)

    def normal(self, point: Point) -> Array:
        if isinstance(self.excess, Level):
            return self.excess.normal(point.x.size)
        return _gradient(self.excess, point)


class Reflector(eqx.Module):
    level: Level
    reward: Traced


class Jump(eqx.Module):
    rate: Traced
    size: Payment  # of one component, or with none of the whole state
    reward: Payment  # which also takes the size
    component: int | None = eqx.field(static=True)

    def displacement(self, size: Array, dimension: int) -> Array:
        return size if self.component is None else size * np.eye(1, dimension, self.component)[0]

    def outcome(self, point: Point, size_words: Array, reward_words: Array) -> tuple[Array, Array]:
        """One draw of the displacement and of the reward, from two words for each."""
        size = self.size.draw(point, size_words)
        return self.displacement(size, point.x.size), self.reward.draw(point, reward_words, size)


class Dated(eqx.Module):
    """What an `At` does. Both parts also take the date's index."""

    schedule: Schedule
    reward: Payment
    update: Payment | None  # gives the flat state, and then the running extremes


class Track(eqx.Module):
    """A running extreme. `sign` is 1 for a maximum and -1 for a minimum."""

    of: Traced
    component: int | None = eqx.field(static=True)  # if `of` is one
    sign: int = eqx.field(static=True)

    def normal(self, point: Point) -> Array:
        """The direction in which it grows more extreme."""
        if self.component is not None:
            return self.sign * np.eye(1, point.x.size, self.component)[0]
        return self.sign * _gradient(self.of, point)


class Inset(NamedTuple):
    """The times within which coefficients are read in one step, so that a switch at its end is seen from inside."""

    margin: Array
    velocity: Array | None  # of the components that are clocks
    low: Array = -np.inf
    high: Array = np.inf

    def of_step(self, t: Array, length: Array) -> "Inset":
        """In the shortest steps the margin is a share of the length, so that a pole shows as an error of the step."""
        margin = jnp.minimum(self.margin, length / 4)
        return self._replace(low=t + margin, high=t + length - margin)


class Problem(eqx.Module):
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
    tracks: tuple[Track, ...]
    priors: dict[str, Any]  # of the parameters that coefficients hold open
    hold: Array | None  # the time after which a held action gives way to the policy
    layout: Layout = eqx.field(static=True)
    nonnegative: tuple[int, ...] = eqx.field(static=True)
    is_stratonovich: bool = eqx.field(static=True)
    inset: Inset | None = None

    @property
    def dimension(self) -> int:
        """Of the state, with its running extremes."""
        return self.layout.size + len(self.tracks)

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names + self.layout.tracked

    @property
    def barriers(self) -> list[Absorber]:
        """The absorbers that are watched all the time."""
        return [absorber for absorber in self.absorbers if absorber.schedule is None]

    @property
    def schedules(self) -> list[Schedule]:
        """Those of `dated`, and then those of the absorbers that have one."""
        watched = [absorber.schedule for absorber in self.absorbers if absorber.schedule is not None]
        return [dated.schedule for dated in self.dated] + watched

    @property
    def levels(self) -> list[Level]:
        absorbing = [absorber.excess for absorber in self.barriers if isinstance(absorber.excess, Level)]
        return absorbing + [reflector.level for reflector in self.reflectors]

    @property
    def payments(self) -> list[Payment]:
        """Of the endings and the dates, with the dates' updates."""
        on_dates = [part for dated in self.dated for part in (dated.reward, dated.update)]
        return [one for one in (*(end.payment for end in self.absorbers), self.terminal, *on_dates) if one is not None]

    @property
    def is_random(self) -> bool:
        return bool(self.noise is not None or self.jumps or self.priors or any(one.is_random for one in self.payments))

    @property
    def is_unhurried(self) -> bool:
        """Whether only absorption limits the return."""
        return self.horizon is None and self.discount_rate is None

    @property
    def is_timed(self) -> bool:
        """Whether the state alone may not tell what lies ahead."""
        return self.horizon is not None or self.reads("t") or bool(self.schedules)

    @property
    def changes_in_time(self) -> bool:
        """Whether anything depends on the time, other than what the horizon pays."""
        return bool(self.schedules) or self.between_dates().reads("t")

    @property
    def has_constant_discount(self) -> bool:
        return self.discount_rate is None or self.discount_rate.is_constant

    def given(self, values: Mapping[str, Array]) -> "Problem":
        """With these open numbers supplied."""
        return supplied(self, values) if values else self

    def free_motion(self) -> "Problem":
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
        point = start = Point(t, flat)
        for reflector in self.reflectors:
            point = reflector.level.onto(point, reflector.level(point) > 0)
        return start._replace(tracked=self.watched(point))

    def in_step(self, t: Array, length: Array) -> "Problem":
        """With coefficients that are read from inside this step."""
        return self if self.inset is None else dataclasses.replace(self, inset=self.inset.of_step(t, length))

    def restarted(self, t: Array) -> "Problem":
        return eqx.tree_at(lambda problem: problem.t0, self, as_float(t))

    def tracking(self, point: Point) -> Point:
        """The point with its own state counted in its running extremes."""
        if not self.tracks:
            return point
        signs, values = np.array([track.sign for track in self.tracks]), self.watched(point)
        return point._replace(tracked=signs * jnp.maximum(signs * point.tracked, signs * values))

    def watched(self, point: Point) -> Array:
        """The value that each running extreme follows."""
        return jnp.array([track.of(self.floored(point._replace(tracked=None))) for track in self.tracks])

    def between_dates(self) -> "Problem":
        """Without what acts on dates or at the horizon alone."""
        return dataclasses.replace(self, terminal=None, dated=(), absorbers=tuple(self.barriers))

    def coefficients(self) -> Iterator[Traced]:
        return coefficients_in(self)

    def reads(self, *names: str) -> bool:
        """Whether any coefficient reads one of these fields of `Point`."""
        return any(coefficient.reads(*names) for coefficient in self.coefficients())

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
        """The point moved in time to within the `inset`, with its clocks."""
        if self.inset is None:
            return point
        _, velocity, low, high = self.inset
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


def _gradient(function: Traced, point: Point) -> Array:
    gradient = jax.grad(lambda x: function(point._replace(x=x)))(point.x)
    return jnp.where(jnp.isfinite(gradient), gradient, 0)  # a norm has no gradient at its centre


def _product(matrix: Array, vector: Array) -> Array:
    if matrix.shape[1] > _UNROLLED:
        return matrix @ vector
    return sum(matrix[:, column] * vector[column] for column in range(matrix.shape[1]))
