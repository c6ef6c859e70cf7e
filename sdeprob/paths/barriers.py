"""What happens at boundaries within a step, taking the path there to be a Brownian bridge."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import ndtri

from sdeprob.arrays import Array, divide, root
from sdeprob.paths.shocks import Shock, bridge_maximum
from sdeprob.problem.problem import Absorber, Level, Problem
from sdeprob.problem.tracing import Point


class Luck(NamedTuple):
    """What a path draws once, for its ending."""

    threshold: Array  # it is absorbed when its chance of having survived falls below this
    timing: tuple[Array, Array]  # two uniforms that place the crossing within its step
    words: tuple[Array, Array]  # the key for a random payment, and for jumps
    patience: Array  # a uniform that sets the wait for its first jump
    level: Array  # a uniform that the path itself does not use
    params: dict[str, Array]  # its draws of the uncertain ones


def loading(problem: Problem, point: Point, normal: Array) -> Array:
    """How each Brownian motion moves the state along `normal`."""
    if problem.noise is None:
        return jnp.zeros(1)
    return problem.noise.loading(problem.noise.amplitude(problem.confined(point)), normal)


def reflect(problem: Problem, start: Point, end: Point, length: Array, shock: Shock) -> tuple[Array, Array]:
    """The end state after all pushes (Lépingle, 1995), and what they pay before discounting."""
    paid = jnp.zeros(())
    for index, reflector in enumerate(problem.reflectors):
        level = reflector.level
        normal, beyond = level.normal(problem.dimension), level(end)
        if problem.noise is not None:
            load = loading(problem, start, normal)
            variance = (load**2).sum()
            energy = variance * length * shock.peak(index, divide(load, root(variance)))
            beyond = bridge_maximum(jnp.minimum(level(start), 0), beyond, energy)
        push = jnp.maximum(beyond, 0)
        end = end._replace(x=end.x - push * normal)
        paid += jnp.where(push > 0, push * reflector.reward(problem.floored(level.onto(end))), 0)
    return end.x, paid


def pushed_inside(problem: Problem, point: Point) -> tuple[Array, Array]:
    """A point beyond a reflecting level moved onto it, and what that pays."""
    paid = jnp.zeros(())
    for reflector in problem.reflectors:
        push = reflector.level(point)
        point = reflector.level.onto(point, push > 0)
        paid += jnp.where(push > 0, push * reflector.reward(point), 0)
    return point.x, paid


def is_beyond(problem: Problem, absorber: Absorber, point: Point) -> Array:
    """Whether a path that starts here ends at once."""
    excess = absorber.excess(point)
    return (excess > 0) | ((excess == 0) & (_variance(problem, absorber, point) > 0))


def crossing_chance(problem: Problem, start: Point, end: Point, length: Array) -> Array:
    """The chance that the path met an absorbing boundary between two points.

    The nearest boundary decides, which is exact for repeated and nested ones. For opposite ones the
    error falls exponentially with the step.
    """
    exponents = [_exponent(problem, absorber, start, end, length) for absorber in problem.absorbers]
    return jnp.exp(-_least(exponents))


def crossing(problem: Problem, start: Point, end: Point, length: Array, luck: Luck) -> tuple[Array, Array, Array]:
    """Given a crossing: which absorber, after what share of the step, and at what state."""
    ranks, shares, states = [], [], []
    for absorber in problem.absorbers:
        before, after = jnp.maximum(-absorber.excess(start), 0), abs(absorber.excess(end))
        straight = divide(before, before + after)
        share = _passage_share(before, after, _variance(problem, absorber, start) * length, luck)
        exponent = _exponent(problem, absorber, start, end, length)
        rank = jnp.where(exponent > 0, 2 + exponent, straight)  # certain crossings come first, by time
        ranks.append(jnp.where(is_beyond(problem, absorber, start), -1, rank))
        shares.append(share)
        between = start._replace(t=start.t + share * length, x=start.x + share * (end.x - start.x))
        states.append(jnp.where(length > 0, _projected(problem, absorber, between), start.x))
    which = jnp.argmin(jnp.stack(ranks))
    return which, jnp.stack(shares)[which], jnp.stack(states)[which]


def _least(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else jnp.minimum(values[0], _least(values[1:]))


def _variance(problem: Problem, absorber: Absorber, point: Point) -> Array:
    return (loading(problem, point, absorber.normal(point)) ** 2).sum()


def _exponent(problem: Problem, absorber: Absorber, start: Point, end: Point, length: Array) -> Array:
    """Minus the log of the chance of a crossing."""
    before, after = absorber.excess(start), absorber.excess(end)
    # Each distance is measured in the noise at its own end, which follows curvature to first order.
    variance = root(_variance(problem, absorber, start) * _variance(problem, absorber, end)) * length
    return jnp.where(after > 0, 0, divide(2 * before * after, variance, jnp.inf))


def _passage_share(before: Array, after: Array, variance: Array, luck: Luck) -> Array:
    """When a bridge known to cross first does so, as a share `s` of the step.

    `s / (1 - s)` is inverse Gaussian, drawn as Michael, Schucany and Haas (1976) do, and written so
    that it holds with no noise and with an end on the boundary.
    """
    product = before * after
    jitter = variance * ndtri(luck.timing[0] / 2) ** 2 / 2
    larger = product + jitter + root(jitter * (jitter + 2 * product))
    early = luck.timing[1] * (larger + product) <= larger
    return jnp.where(early, divide(before**2, before**2 + larger), divide(larger, larger + after**2))


def _projected(problem: Problem, absorber: Absorber, point: Point) -> Array:
    """The likeliest state on the boundary: noise that carries the path there moves other components too."""
    for _ in range(1 if isinstance(absorber.excess, Level) else 3):
        normal = absorber.normal(point)
        direction = normal
        if problem.noise is not None:
            load = loading(problem, point, normal)
            carried = problem.noise.apply(problem.noise.amplitude(problem.confined(point)), load)
            direction = jnp.where((load**2).sum() > 0, carried, normal)
        move = divide(absorber.excess(point), (direction * normal).sum())
        point = point._replace(x=point.x - move * direction)
    return (absorber.excess.onto(point) if isinstance(absorber.excess, Level) else point).x
