"""Running extremes in continuous time, from the maximum of the Brownian bridge within each step."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.special import erfc

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob.problem.parts import Level, Track
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import bridge_maximum
from sdeprob.simulation.state import Origin, PathState, choose
from sdeprob.simulation.time_grid import Due


class RunningExtremes(Event):
    """One extreme draws the bridge's maximum exactly.

    Several must move together as their directions do, so each takes its maximum from the Lévy area in its direction.
    That leaves each one's law exact, and the coarse path shows the error of their joint law.
    """

    def bridge_maxima(self, problem: FullProblem) -> int:
        return 0 if self.uses_areas(problem) else 1

    def uses_areas(self, problem: FullProblem) -> bool:
        return len(problem.tracks) > 1

    def on_step(self, problem: FullProblem, step: Step, memory: Any, origin: Origin) -> tuple[Step, Any]:
        end = step.end
        if problem.noise is not None:
            extremes = [
                track.sign * jnp.maximum(track.sign * so_far, _peak(problem, track, step))
                for track, so_far in zip(problem.tracks, end.tracked, strict=True)
            ]
            end = end._replace(tracked=jnp.stack(extremes))
        return step._replace(end=problem.tracking(end)), memory

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Any
    ) -> tuple[PathState, Any]:
        return state.moved_to(problem.tracking(state.point(problem))), memory


def _peak(problem: FullProblem, track: Track, step: Step) -> Array:
    """The greatest value of `sign * of` within the step."""
    start = problem.floored(step.start)
    end = problem.floored(step.end)
    first, last = (track.sign * track.of(point) for point in (start, end))
    early, late = (problem.loading(point, track.normal(point)) for point in (start, end))
    variance = step.length * ((early**2).sum() + (late**2).sum()) / 2
    direction = divide(early + late, root(((early + late) ** 2).sum()))
    if len(problem.tracks) == 1:
        exponential = step.increments.peak(0, direction)
    else:
        exponential = -jnp.log(erfc((direction * step.increments.area).sum() / 2**0.5) / 2)
    if track.component is None:
        rise = bridge_maximum(first, last, variance * exponential) - jnp.maximum(first, last)
        higher, load = choose(first > last, (start, early), (end, late))
        return _at_the_bridge_maximum(problem, track, higher, load, rise)

    def is_ahead(level: Any) -> bool:
        return isinstance(level, Level) and (level.component, level.sign) == (track.component, track.sign)

    for level in filter(is_ahead, (barrier.excess for barrier in problem.barriers)):
        # Only a path that survives the step keeps this peak, so it is drawn given that it stayed within the level.
        exponent = divide(2 * jnp.maximum(level(start) * level(end), 0), variance, jnp.inf)
        exponential = -jnp.log1p(-jnp.expm1(-exponential) * jnp.expm1(-exponent))
    peak = bridge_maximum(first, last, variance * exponential)
    for level in filter(is_ahead, (reflector.level for reflector in problem.reflectors)):
        peak = jnp.minimum(peak, jnp.maximum(first - level(start), last - level(end)))
    return jnp.minimum(peak, 0) if track.sign < 0 and track.component in problem.nonnegative else peak


def _at_the_bridge_maximum(problem: FullProblem, track: Track, point: Point, load: Array, rise: Array) -> Array:
    """The function itself at the state where its tangent has risen so far, so that it never leaves its range."""
    direction = problem.noise.apply(problem.noise.amplitude(problem.confined(point)), load)  # type: ignore[union-attr]
    value = track.sign * track.of(
        problem.confined(point._replace(x=point.x + divide(rise, (load**2).sum()) * direction))
    )
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)
