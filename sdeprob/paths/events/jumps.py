"""Jumps at Poisson times. The rate at a step's start places one, and the trapezoid rule then corrects the hazard."""

import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide
from sdeprob.paths import threefry
from sdeprob.paths.events.protocol import Event, Step
from sdeprob.paths.state import Origin, PathState, choose
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point


class PoissonJumps(Event):
    """Its memory is the hazard: how much more of the integrated rate must pass before the next jump."""

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Array:
        return -jnp.log(origin.first_jump)

    def time_to_next(self, problem: FullProblem, point: Point, memory: Array) -> Array:
        return divide(jnp.maximum(memory, 0), problem.jump_rates(problem.confined(point)).sum(), jnp.inf)

    def on_step(self, problem: FullProblem, step: Step, memory: Array, origin: Origin) -> tuple[Step, Array]:
        rates = _mean_rates(problem, step)
        return step.paying(jnp.where((rates >= 0).all(), 0, jnp.nan)), memory - step.length * rates.sum()

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Array, origin: Origin
    ) -> tuple[PathState, Array]:
        before, rates = problem.confined(state.point(problem)), _mean_rates(problem, step)
        *words, uniforms = (threefry.hashed(origin.words, state.interruptions, np.uint32(use)) for use in range(3))
        pick, gap = map(threefry.uniform, uniforms)
        outcomes = [jump.outcome(before, *map(jnp.stack, words)) for jump in problem.jumps]
        size, reward = outcomes[0]
        for which in range(1, len(outcomes)):
            size, reward = choose(rates[:which].sum() < pick * rates.sum(), outcomes[which], (size, reward))
        return state.paid(reward)._replace(x=state.x + size), memory - jnp.log(gap)


def _mean_rates(problem: FullProblem, step: Step) -> Array:
    return sum(problem.jump_rates(problem.confined(point)) for point in (step.start, step.end)) / 2
