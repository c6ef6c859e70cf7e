"""Reflection at levels, and the payments for the pushes that keep a path within them."""

import jax.numpy as jnp

from sdeprob._runtime.arrays import divide, root
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.absorption import is_beyond
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import bridge_maximum
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.time_grid import Due


class Reflection(Event):
    """All of a problem's reflecting levels. It needs no memory."""

    def bridge_maxima(self, problem: FullProblem) -> int:
        return len(problem.reflectors)

    def on_step(self, problem: FullProblem, step: Step, memory: None, origin: Origin) -> tuple[Step, None]:
        """Pushes the step's end back from each level, and pays the level's reward for each unit of the push.

        The push is the furthest that the Brownian bridge of the free step goes beyond the level (Lépingle, 1995).
        The *free* step is the one that ignores the level, and `level(point)` is the signed distance beyond it.
        """
        start = problem.within_step(step.start)
        end = step.end
        for channel, reflector in enumerate(problem.reflectors):
            level = reflector.level
            normal = level.normal(len(end.x))
            furthest_beyond = level(problem.within_step(end))
            if problem.noise is not None:
                loading = problem.loading(start, normal)
                variance_rate = (loading**2).sum()
                variance = variance_rate * step.length
                direction = divide(loading, root(variance_rate))
                scaled_exponential = variance * step.increments.peak(channel, direction)
                furthest_beyond = bridge_maximum(jnp.minimum(level(start), 0), furthest_beyond, scaled_exponential)
            push = jnp.maximum(furthest_beyond, 0)
            end = end._replace(x=end.x - push * normal)
            on_the_level = problem.floored(level.onto(problem.within_step(end)))
            price = reflector.reward(on_the_level)
            # A price that is not finite must not reach a path that was not pushed.
            step = step.paying(jnp.where(push > 0, push * price, 0))
        return step._replace(end=end), memory

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: None
    ) -> tuple[PathState, None]:
        """Moves a path that is beyond a level onto it and pays for the move, unless it is beyond a barrier too.

        Such a path is left where it is, so that `Absorption`, which acts later, finds it there and ends it.
        """
        point = problem.within_step(state.point(problem))
        paid = jnp.zeros(())
        is_absorbed = jnp.array([is_beyond(problem, barrier, point) for barrier in problem.barriers], bool).any()
        # `within_step` has shifted the point's clocks a little, so the path's own state is moved separately.
        x = state.x
        for reflector in problem.reflectors:
            push = reflector.level(point)
            is_pushed = (push > 0) & ~is_absorbed
            point = reflector.level.onto(point, is_pushed)
            x = reflector.level.onto(point._replace(x=x), is_pushed).x
            paid += jnp.where(is_pushed, push * reflector.reward(point), 0)
        return state.paid(paid)._replace(x=x), memory
