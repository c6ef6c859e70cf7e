"""Pushes at reflecting levels."""

from typing import Any

import jax.numpy as jnp

from sdeprob._runtime.arrays import divide, root
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.absorption import is_beyond
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import bridge_maximum
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.time_grid import Due


class Reflection(Event):
    def bridge_maxima(self, problem: FullProblem) -> int:
        return len(problem.reflectors)

    def on_step(self, problem: FullProblem, step: Step, memory: Any, origin: Origin) -> tuple[Step, Any]:
        """The push is the maximum of the Brownian bridge beyond the level (Lépingle, 1995)."""
        start = problem.within_step(step.start)
        end = step.end
        for channel, reflector in enumerate(problem.reflectors):
            level = reflector.level
            normal = level.normal(len(end.x))
            beyond = level(problem.within_step(end))
            if problem.noise is not None:
                load = problem.loading(start, normal)
                variance = (load**2).sum()
                excursion = variance * step.length * step.increments.peak(channel, divide(load, root(variance)))
                beyond = bridge_maximum(jnp.minimum(level(start), 0), beyond, excursion)
            push = jnp.maximum(beyond, 0)
            end = end._replace(x=end.x - push * normal)
            price = reflector.reward(problem.floored(level.onto(problem.within_step(end))))
            step = step.paying(jnp.where(push > 0, push * price, 0))
        return step._replace(end=end), memory

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Any
    ) -> tuple[PathState, Any]:
        """A path beyond a level is moved onto it and paid for the move, unless it is beyond a barrier too."""
        point = problem.within_step(state.point(problem))
        paid = jnp.zeros(())
        stays = jnp.array([is_beyond(problem, barrier, point) for barrier in problem.barriers], bool).any()
        x = state.x
        for reflector in problem.reflectors:
            push = reflector.level(point)
            is_pushed = (push > 0) & ~stays
            point = reflector.level.onto(point, is_pushed)
            x = reflector.level.onto(point._replace(x=x), is_pushed).x
            paid += jnp.where(is_pushed, push * reflector.reward(point), 0)
        return state.paid(paid)._replace(x=x), memory
