"""One path: how it takes a step, and passes a breakpoint. Nothing here knows any kind of event."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.problem.parts import OneSidedLimit
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import Channels, Increments
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.quadrature import Discounting, discounting
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import ALIVE, Origin, PathState, choose
from sdeprob.simulation.time_grid import Due


def channels(problem: FullProblem, scheme: Scheme, events: Sequence[Event]) -> Channels:
    if problem.noise is None:
        return Channels(0, 0, 0)
    count = problem.noise.count
    uses_areas = scheme.uses_areas(problem) or any(one.uses_areas(problem) for one in events)
    return Channels(count, count * uses_areas, sum(event.bridge_maxima(problem) for event in events))


class Stepper(NamedTuple):
    """For one path, whose parameters are in `problem`."""

    problem: FullProblem
    events: Sequence[Event]
    origin: Origin
    loops: Loops = Loops()

    @classmethod
    def of(
        cls,
        problem: FullProblem,
        events: Sequence[Event],
        origin: Origin,
        side_offset: OneSidedLimit | None,
        loops: Loops,
    ) -> "Stepper":
        return cls(dataclasses.replace(problem.given(origin.params), side_offset=side_offset), events, origin, loops)

    def in_step(self, elapsed: Array, length: Array) -> "Stepper":
        return self._replace(problem=self.problem.in_step(self.problem.t0 + elapsed, length))

    def started(self) -> PathState:
        point = self.problem.point(self.problem.t0, self.origin.start)
        zero = jnp.zeros(())
        state = PathState(zero, point.x, zero, zero + 1, point.tracked, zero, zero, jnp.int32(ALIVE), (), jnp.uint32(0))
        memory = tuple(event.initial_memory(self.problem, state, self.origin) for event in self.events)
        return self._after_discontinuity(state._replace(memory=memory), None)

    def advanced(self, scheme: Scheme, state: PathState, elapsed: Array, length: Array, drawn: Increments) -> PathState:
        """After one step, within which nothing interrupts it."""
        problem = self.problem
        start = state._replace(elapsed=elapsed).point(self.problem)
        rate = problem.rate(problem.floored(start))
        log_weight = state.log_weight
        if self.origin.tilt is not None and problem.noise is not None:
            shift = self.origin.tilt.brownian * jnp.sqrt(length)
            log_weight -= (shift * (drawn.brownian + shift / 2)).sum()
            drawn = drawn._replace(brownian=drawn.brownian + shift)
        ahead = start._replace(
            t=start.t + length,
            accrued=state.accrued + length * state.discount * state.reward,
            discount=state.discount * (1 - rate * length),
        )
        end = ahead._replace(x=scheme.step(problem, start, ahead, length, drawn))
        step = Step(start, end, length, drawn, jnp.int32(ALIVE))
        memory = []
        first_peak = 0
        for event, own in zip(self.events, state.memory, strict=True):
            increments = drawn.from_channel(first_peak)
            changed, own = event.on_step(problem, step._replace(increments=increments), own, self.origin)
            if changed.end.accrued is not step.end.accrued or changed.end.discount is not step.end.discount:
                raise ModelError(f"{type(event).__name__} sets a step's return or discount: use step.paying(amount).")
            step = _checked(event, step, changed)
            memory.append(own)
            first_peak += event.bridge_maxima(problem)

        inside = problem.confined(step.end)
        reward = problem.reward(inside)
        end = step.end._replace(accrued=state.accrued, discount=state.discount)
        if problem.discount_rate is None:
            weights = Discounting(1.0, 0.5, 0.5)
        else:
            mean_rate = rate if problem.has_constant_discount else (rate + problem.rate(inside)) / 2
            weights = discounting(length * mean_rate, self.loops)
            end = end._replace(discount=state.discount * weights.factor)
        gains = [] if problem.reward.is_zero else [length * (weights.early * state.reward + weights.late * reward)]
        if step.paid is not None:
            gains.append((weights.early + weights.late) * step.paid)
        for gain in gains:
            end = end._replace(accrued=end.accrued + state.discount * gain)
        moved = state.moved_to(end)._replace(reward=reward, memory=tuple(memory))
        moved = moved._replace(log_weight=log_weight if step.log_ratio is None else log_weight + step.log_ratio)
        if not any(event.can_end for event in self.events):
            return moved
        # A path that ends here stays at the step's start, and keeps what the events noted of the step for `finalise`.
        marked = state._replace(elapsed=jnp.asarray(elapsed), ending=step.ending, memory=moved.memory)
        marked = marked._replace(log_weight=moved.log_weight)
        kept = choose(state.is_alive & (step.ending < 0), moved._replace(memory=state.memory), state)
        changes = choose(state.is_alive, marked, state)
        return kept._replace(
            elapsed=changes.elapsed, ending=changes.ending, memory=changes.memory, log_weight=changes.log_weight
        )

    def waits(self, state: PathState, elapsed: Array) -> tuple[Array, ...]:
        """For each event that interrupts: the time until it next occurs."""
        point = state._replace(elapsed=elapsed).point(self.problem)
        pairs = zip(self.events, state.memory, strict=True)
        return tuple(event.time_to_next(self.problem, point, memory) for event, memory in pairs if event.interrupts)

    def interrupted(self, state: PathState, step: Step, waits: tuple[Array, ...]) -> PathState:
        """After the event whose wait was the shortest, at the end of the step that it cut short."""
        sources = [at for at, event in enumerate(self.events) if event.interrupts]
        wait = reduce(jnp.minimum, waits)
        for which, own_wait in zip(sources, waits, strict=True):
            outcome = self.events[which].occur(self.problem, state, step, state.memory[which], self.origin)
            occurred = self._with(which, state, *outcome)
            state = occurred if len(sources) == 1 else choose(own_wait == wait, occurred, state)
        return self._after_discontinuity(state._replace(interruptions=state.interruptions + 1), None)

    def past_breakpoint(self, state: PathState, elapsed: Array, due: Due) -> PathState:
        after = state._replace(elapsed=elapsed)
        on_the_date = dataclasses.replace(self.problem, side_offset=None)
        for event in self.events:
            after = _checked(event, after, event.at_breakpoint(on_the_date, after, due, self.origin))
        return choose(state.is_alive, self._after_discontinuity(after, due), state)

    def finalised(self, state: PathState) -> PathState:
        state = state._replace(origin=self.origin)
        for event, memory in zip(self.events, state.memory, strict=True):
            state = event.finalise(self.problem, state, memory)
        return state

    def _with(self, which: int, before: PathState, state: PathState, memory: Any) -> PathState:
        state = _checked(self.events[which], before, state)
        return state._replace(memory=(*state.memory[:which], memory, *state.memory[which + 1 :]))

    def _after_discontinuity(self, state: PathState, due: Due | None) -> PathState:
        for which, event in enumerate(self.events):
            state = self._with(which, state, *event.after_discontinuity(self.problem, state, due, state.memory[which]))
        return state._replace(reward=self.problem.reward(self.problem.confined(state.point(self.problem))))


def _checked(event: Event, before: Any, after: Any) -> Any:
    if after.ending is not before.ending and not event.can_end:
        raise ModelError(f"{type(event).__name__} ends paths, so its class needs can_end = True.")
    return after
