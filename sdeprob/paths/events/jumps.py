"""Jumps at Poisson times. The rate at a step's start places one, and the trapezoid rule then corrects the hazard."""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, divide
from sdeprob.paths import threefry
from sdeprob.paths.events.protocol import Event, Step
from sdeprob.paths.state import Origin, PathState, choose
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point

Hazards = tuple[Array, ...]


class PoissonJumps(Event):
    """Its memory is each kind's hazard: how much more of its integrated rate must pass before its next jump."""

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Hazards:
        return origin.first_jumps or (jnp.ones(()),) * len(problem.jumps)

    def time_to_next(self, problem: FullProblem, point: Point, memory: Hazards) -> Array:
        return reduce(jnp.minimum, _waits(problem, point, memory))

    def on_step(self, problem: FullProblem, step: Step, memory: Hazards, origin: Origin) -> tuple[Step, Hazards]:
        rates = _mean_rates(problem, step)
        is_valid = reduce(jnp.minimum, rates) >= 0
        left = tuple(hazard - step.length * rate for hazard, rate in zip(memory, rates, strict=True))
        return step.paying(jnp.where(is_valid, 0, jnp.nan)), left

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Hazards, origin: Origin
    ) -> tuple[PathState, Hazards]:
        before = problem.confined(state.point(problem))
        *words, (_, bits) = (threefry.hashed(origin.words, state.interruptions, np.uint32(use)) for use in range(3))
        earlier = [hazard + step.length * rate for hazard, rate in zip(memory, _mean_rates(problem, step), strict=True)]
        waits = _waits(problem, step.start, earlier)
        outcomes = [jump.outcome(before, *map(jnp.stack, words)) for jump in problem.jumps]
        first = (waits[0], 0, *outcomes[0])
        for kind in range(1, len(outcomes)):
            first = choose(waits[kind] < first[0], (waits[kind], kind, *outcomes[kind]), first)
        _, due, size, reward = first
        gap = -jnp.log(threefry.uniform(bits))
        renewed = tuple(hazard + jnp.where(due == kind, gap, 0) for kind, hazard in enumerate(memory))
        return state.paid(reward)._replace(x=state.x + size), renewed


def _waits(problem: FullProblem, point: Point, hazards: Sequence[Array]) -> list[Array]:
    rates = (jump.rate(problem.confined(point)) for jump in problem.jumps)
    return [divide(jnp.maximum(hazard, 0), rate, jnp.inf) for hazard, rate in zip(hazards, rates, strict=True)]


def _mean_rates(problem: FullProblem, step: Step) -> list[Array]:
    start, end = problem.confined(step.start), problem.confined(step.end)
    return [(jump.rate(start) + jump.rate(end)) / 2 for jump in problem.jumps]
