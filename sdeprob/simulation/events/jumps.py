"""Jumps at Poisson times. The rate at a step's start places one, and the trapezoid rule then corrects the hazard."""

from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob.problem.parts import Jump
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.samplers import drawn_by_inversion
from sdeprob.simulation.state import Origin, PathState, choose
from sdeprob.simulation.tilting import Tilt, tilted_outcome


class Hazards(NamedTuple):
    """For each kind."""

    left: tuple[Array, ...]  # how much more of its integrated rate must pass before its next jump
    tilts: tuple[tuple[Array, Array], ...] = ()  # under a tilt: a factor of the rate, and what is added to it

    def tilted(self, rates: list[Array]) -> list[Array]:
        return [rate * factor + added for rate, (factor, added) in zip(rates, self.tilts, strict=False)] or rates


class PoissonJumps(Event):
    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Hazards:
        return Hazards(origin.first_jumps or (jnp.ones(()),) * len(problem.jumps))

    def renewed(self, memory: Hazards, origin: Origin) -> Hazards:
        tilt: Tilt | None = origin.tilt
        return Hazards(origin.first_jumps, tuple((one.scaled[-1], one.added[-1]) for one in tilt.jumps) if tilt else ())

    def time_to_next(self, problem: FullProblem, point: Point, memory: Hazards) -> Array:
        return reduce(jnp.minimum, _waits(problem, point, memory))

    def on_step(self, problem: FullProblem, step: Step, memory: Hazards, origin: Origin) -> tuple[Step, Hazards]:
        rates = _mean_rates(problem, step)
        is_valid = reduce(jnp.minimum, rates) >= 0
        tilted = memory.tilted(rates)
        left = tuple(hazard - step.length * rate for hazard, rate in zip(memory.left, tilted, strict=True))
        if memory.tilts:
            step = step._replace(log_ratio=step.length * (sum(tilted) - sum(rates)))
        # A negative rate must not pass unseen, so it makes the path fail.
        return step.paying(jnp.where(is_valid, 0, jnp.nan)), memory._replace(left=left)

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Hazards, origin: Origin
    ) -> tuple[PathState, Hazards]:
        before = problem.confined(state.point(problem))
        rates = memory.tilted(_mean_rates(problem, step))
        *key_data, bits = (threefry.hashed(origin.key_data, state.interruptions, np.uint32(use)) for use in range(3))
        leading = list(bits)  # for the size, and for the gap
        for place, word in enumerate(() if origin.early_jumps is None else origin.early_jumps):
            leading[place % 2] = jnp.where(state.interruptions == place // 2, word, leading[place % 2])
        earlier = tuple(hazard + step.length * rate for hazard, rate in zip(memory.left, rates, strict=True))
        waits = _waits(problem, step.start, memory._replace(left=earlier))
        keys = list(map(jnp.stack, key_data))
        outcomes: list[tuple[Array, ...]] = [
            tilted_outcome(jump, origin.tilt.jumps[kind], before, *keys)
            if memory.tilts
            else _outcome(jump, before, leading[0], *keys)
            for kind, jump in enumerate(problem.jumps)
        ]
        first = (waits[0], 0, *outcomes[0])
        for kind in range(1, len(outcomes)):
            first = choose(waits[kind] < first[0], (waits[kind], kind, *outcomes[kind]), first)
        _, due, size, reward, *log_ratio = first
        gap = -jnp.log(threefry.uniform(leading[1]))
        left = tuple(hazard + jnp.where(due == kind, gap, 0) for kind, hazard in enumerate(memory.left))
        moved = state.paid(reward)._replace(x=state.x + size, log_weight=sum(log_ratio, state.log_weight))
        return moved, memory._replace(left=left)


def _outcome(jump: Jump, point: Point, bits: Array, size_key: Array, reward_key: Array) -> tuple[Array, Array]:
    """As `Jump.outcome`. The bits decide the size, or if that is certain the reward."""
    size = drawn_by_inversion(jump.size.draw, bits, point, size_key)
    pay = jump.reward.draw if jump.size.is_random else partial(drawn_by_inversion, jump.reward.draw, bits)
    return jump.displacement(size, point.x.size), pay(point, reward_key, size)


def _waits(problem: FullProblem, point: Point, hazards: Hazards) -> list[Array]:
    rates = hazards.tilted([jump.rate(problem.confined(point)) for jump in problem.jumps])
    # The reciprocal of a constant rate is computed once, where a division would be computed at every step.
    return [
        jnp.where(rate > 0, jnp.maximum(hazard, 0) * divide(1.0, rate), jnp.inf)
        for hazard, rate in zip(hazards.left, rates, strict=True)
    ]


def _mean_rates(problem: FullProblem, step: Step) -> list[Array]:
    start = problem.confined(step.start)
    end = problem.confined(step.end)
    return [(jump.rate(start) + jump.rate(end)) / 2 for jump in problem.jumps]
