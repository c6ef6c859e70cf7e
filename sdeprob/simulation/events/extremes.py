"""Running extremes in continuous time, from the maximum of the Brownian bridge within each step.

A minimum is handled as the maximum of the negated function, so `track.sign * track.of` is always maximised.

A *loading* is `σᵀ ∇f` for the tracked function `f`: how much each Brownian motion moves it.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob.problem.parts import Level, Track
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import Increments, bridge_maximum
from sdeprob.simulation.state import Origin, PathState, Scalar, choose
from sdeprob.simulation.time_grid import Due


class RunningExtremes(Event):
    """All of a problem's running extremes. A single one draws the bridge's maximum exactly.

    Several must move together as their directions do, so each takes its maximum from the Lévy area in its direction.
    That leaves each one's law exact, and the coarse path shows the error of their joint law.
    """

    def bridge_maxima(self, problem: FullProblem) -> int:
        return 0 if self.uses_areas(problem) else 1

    def uses_areas(self, problem: FullProblem) -> bool:
        return len(problem.tracks) > 1

    def on_step(self, problem: FullProblem, step: Step, memory: None, origin: Origin) -> tuple[Step, None]:
        """Counts the peak within the step, and then the state at its end, in each running extreme."""
        end = step.end
        if problem.noise is not None:
            assert end.tracked is not None
            extremes = [
                track.sign * jnp.maximum(track.sign * so_far, _peak(problem, track, step))
                for track, so_far in zip(problem.tracks, end.tracked, strict=True)
            ]
            end = end._replace(tracked=jnp.stack(extremes))
        return step._replace(end=problem.tracking(end)), memory

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: None
    ) -> tuple[PathState, None]:
        """Counts the state at which the path has landed in each running extreme."""
        return state.moved_to(problem.tracking(state.point(problem))), memory


def _peak(problem: FullProblem, track: Track, step: Step) -> Scalar:
    """Returns the greatest value of `track.sign * track.of` within the step.

    That is taken to be a Brownian bridge between its values at the two ends, with the mean of its variances there.

    `track.component` is `None` unless the function is one component of the state. Only for a component can the peak be
    held to the levels and the floor that bound it.
    """
    start = problem.floored(step.start)
    end = problem.floored(step.end)
    start_value = track.sign * track.of(start)
    end_value = track.sign * track.of(end)
    start_loading = problem.loading(start, track.normal(start))
    end_loading = problem.loading(end, track.normal(end))
    variance = step.length * ((start_loading**2).sum() + (end_loading**2).sum()) / 2
    # This unit vector is the combination of the Brownian motions that moves the function within the step.
    direction = divide(start_loading + end_loading, root(((start_loading + end_loading) ** 2).sum()))
    exponential = _exponential_along(problem, step.increments, direction)

    if track.component is None:
        rise = bridge_maximum(start_value, end_value, variance * exponential) - jnp.maximum(start_value, end_value)
        higher_end, loading = choose(start_value > end_value, (start, start_loading), (end, end_loading))
        return _value_after_rise(problem, track, higher_end, loading, rise)

    for level in _levels_ahead(track, (barrier.excess for barrier in problem.barriers)):
        # Only a path that survives the step keeps this peak, so it is drawn given that it stayed within the level.
        # The bridge reaches the level when the exponential variable is `limit`, so that is truncated there:
        # the new `E'` solves `1 - exp(-E') = (1 - exp(-E)) (1 - exp(-limit))`.
        limit = divide(2 * jnp.maximum(level(start) * level(end), 0), variance, jnp.inf)
        exponential = -jnp.log1p(-jnp.expm1(-exponential) * jnp.expm1(-limit))
    peak = bridge_maximum(start_value, end_value, variance * exponential)
    for level in _levels_ahead(track, (reflector.level for reflector in problem.reflectors)):
        # A reflected path never passes the level, which may move within the step.
        # `level` gives the excess, so the value less the excess is the level's own position, times the sign.
        highest_position = jnp.maximum(start_value - level(start), end_value - level(end))
        peak = jnp.minimum(peak, highest_position)
    # The minimum of a nonnegative component is at least 0, so the peak of its negation is at most 0.
    if track.sign < 0 and track.component in problem.nonnegative:
        return jnp.minimum(peak, 0)
    return peak


def _exponential_along(problem: FullProblem, increments: Increments, direction: Float[Array, " motion"]) -> Scalar:
    """Returns the standard exponential variable that fixes the bridge's maximum in this direction.

    For one of several extremes it is `-log(1 - Φ(H))`, where `H` is the standardised Lévy area in the direction. That
    is exponential because `Φ(H)` is uniform, and it rises with the area, as the bridge's maximum tends to.
    """
    if len(problem.tracks) == 1:
        return increments.peak(0, direction)
    area = (direction * increments.area).sum()
    return -jnp.log(erfc(area / 2**0.5) / 2)


def _levels_ahead(track: Track, boundaries: Iterable[Level | Traced]) -> list[Level]:
    """Returns those of the boundaries that are levels of the tracked component, on the side of its extreme."""
    return [
        boundary
        for boundary in boundaries
        if isinstance(boundary, Level) and boundary.component == track.component and boundary.sign == track.sign
    ]


def _value_after_rise(
    problem: FullProblem, track: Track, point: Point, loading: Float[Array, " motion"], rise: Scalar
) -> jax.Array:
    """Returns the tracked function at the state where noise has raised its tangent at `point` by `rise`.

    The function itself is evaluated there, and not its tangent, so that the extreme never leaves the function's range.
    """
    assert problem.noise is not None
    direction = problem.noise.apply(problem.noise.amplitude(problem.confined(point)), loading)
    distance = divide(rise, (loading**2).sum())
    at_the_peak = problem.confined(point._replace(x=point.x + distance * direction))
    value = track.sign * track.of(at_the_peak)
    # Where the function is undefined, -∞ leaves the running extreme as it was.
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)
