"""How one path starts, takes a step, is interrupted and passes a breakpoint. Nothing here knows any kind of event.

A *breakpoint* is a time on which the grid lands: a date, or a *switch*, at which a coefficient is discontinuous in
time. An *interruption* is a time of the path's own, such as that of a Poisson jump, which cuts a step short.
Coefficients are read at `floored` or `confined` points, since a step can overshoot to where they are undefined.
"""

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
from sdeprob.simulation.state import ALIVE, STOPPED, Origin, PathState, Scalar, choose
from sdeprob.simulation.time_grid import Due

_TRAPEZOID_RULE = Discounting(factor=1.0, early=0.5, late=0.5)  # for a problem with no discount


def channels(problem: FullProblem, scheme: Scheme, events: Sequence[Event]) -> Channels:
    """Returns how many random numbers of each kind the scheme and the events need in one step."""
    if problem.noise is None:
        return Channels(motions=0, areas=0, peaks=0)
    motions = problem.noise.count
    uses_areas = scheme.uses_areas(problem) or any(event.uses_areas(problem) for event in events)
    peaks = sum(event.bridge_maxima(problem) for event in events)
    return Channels(motions, motions if uses_areas else 0, peaks)


class Stepper(NamedTuple):
    """The changes to one path's state. `problem` already has that path's draws of the uncertain parameters."""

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
        """Returns the stepper of the path with this origin, on a time grid that has this `side_offset`."""
        with_parameters = problem.given(origin.params)
        return cls(dataclasses.replace(with_parameters, side_offset=side_offset), events, origin, loops)

    def in_step(self, elapsed: Scalar, length: Scalar) -> "Stepper":
        """Returns a stepper that reads coefficients from inside this step, and so never across a switch at its ends."""
        return self._replace(problem=self.problem.in_step(self.problem.t0 + elapsed, length))

    def started(self) -> PathState:
        """Returns the path at `t0`, once the events have dealt with a start that is beyond a boundary."""
        point = self.problem.point(self.problem.t0, self.origin.start)
        zero = jnp.zeros(())
        state = PathState(
            elapsed=zero,
            x=point.x,
            accrued=zero,
            discount=zero + 1,
            tracked=point.tracked,
            reward=zero,
            log_weight=zero,
            ending=jnp.int32(ALIVE),
            memory=(),
            interruptions=jnp.uint32(0),
        )
        memory = tuple(event.initial_memory(self.problem, state, self.origin) for event in self.events)
        return self._after_discontinuity(state._replace(memory=memory), None)

    def advanced(
        self, scheme: Scheme, state: PathState, elapsed: Scalar, length: Scalar, drawn: Increments
    ) -> PathState:
        """Returns the path after one step from the time `elapsed`, within which nothing interrupts it.

        The scheme moves the state, the events act on that move, and then the step's rewards are added to the return.
        It is left to the caller to bring the `elapsed` of a living path up to date.
        """
        problem = self.problem
        start = state._replace(elapsed=elapsed).point(problem)
        discount_rate = problem.rate(problem.floored(start))
        drawn, log_weight = self._tilted(drawn, state.log_weight, length)
        # A policy may read the return and the discount at the step's end, so Euler's method predicts them.
        ahead = start._replace(
            t=start.t + length,
            accrued=state.accrued + length * state.discount * state.reward,
            discount=state.discount * (1 - discount_rate * length),
        )
        end = ahead._replace(x=scheme.step(problem, start, ahead, length, drawn))
        step, memory = self._with_events(Step(start, end, length, drawn, jnp.int32(ALIVE)), state.memory)

        moved = self._with_rewards(state, step, length, discount_rate)
        if step.log_ratio is not None:
            log_weight = log_weight + step.log_ratio
        moved = moved._replace(memory=memory, log_weight=log_weight)
        # If no path can end, the choices of `_unless_ended` need not be compiled.
        if not any(event.can_end for event in self.events):
            return moved
        if step.paid is not None and any(event.original.can_end for event in problem.custom_events):
            # A custom event may pay in the step that it stops. The path stays at the step's start, and is paid there.
            is_stopped_now = state.is_alive & (step.ending == STOPPED)
            state = state.paid(jnp.where(is_stopped_now, step.paid, 0))
        return _unless_ended(state, moved, elapsed, step.ending)

    def waits(self, state: PathState, elapsed: Scalar) -> tuple[Scalar, ...]:
        """Returns, for each event that interrupts steps, the time from `elapsed` until it next occurs."""
        point = state._replace(elapsed=elapsed).point(self.problem)
        return tuple(
            event.time_to_next(self.problem, point, memory)
            for event, memory in zip(self.events, state.memory, strict=True)
            if event.interrupts
        )

    def interrupted(self, state: PathState, step: Step, waits: tuple[Scalar, ...]) -> PathState:
        """Returns the path after the event whose wait was the shortest, at the end of the step that it cut short.

        `waits` is as the method `waits` gave it at the start of that step. Which wait is the shortest is traced, so
        every event is applied and its result is kept only if it was due. Events that tie all occur, in their order.
        """
        interrupting = [index for index, event in enumerate(self.events) if event.interrupts]
        shortest_wait = reduce(jnp.minimum, waits)
        for index, wait in zip(interrupting, waits, strict=True):
            after, memory = self.events[index].occur(self.problem, state, step, state.memory[index], self.origin)
            after = self._with_memory(index, state, after, memory)
            state = after if len(interrupting) == 1 else choose(wait == shortest_wait, after, state)
        return self._after_discontinuity(state._replace(interruptions=state.interruptions + 1), None)

    def past_breakpoint(self, state: PathState, elapsed: Scalar, due: Due) -> PathState:
        """Returns the path after all that happens at a breakpoint, or as it was if it has already ended.

        The stepper must be that of the step after the breakpoint. The events act with the coefficients of the date
        itself, but the boundaries and the reward are then read from inside the step that follows.
        """
        after = state._replace(elapsed=elapsed)
        on_the_date = dataclasses.replace(self.problem, side_offset=None)  # whose coefficients are read at that time
        for event in self.events:
            before = after
            after = event.at_breakpoint(on_the_date, before, due, self.origin)
            _check_can_end(event, before, after)
        return choose(state.is_alive, self._after_discontinuity(after, due), state)

    def finalised(self, state: PathState) -> PathState:
        """Returns the path as it is saved. One that has ended is moved to its ending, and is paid for it."""
        state = state._replace(origin=self.origin)
        for event, memory in zip(self.events, state.memory, strict=True):
            state = event.finalise(self.problem, state, memory)
        return state

    def _tilted(self, drawn: Increments, log_weight: Scalar, length: Scalar) -> tuple[Increments, Scalar]:
        """Returns the increments with the drift of the path's tilt, and the log weight that makes up for it.

        By Girsanov's theorem, a shift `s` of the normals `Z` has the likelihood ratio `exp(-s · (Z + s / 2))`.
        """
        if self.origin.tilt is None or self.problem.noise is None:
            return drawn, log_weight
        shift = self.origin.tilt.brownian * jnp.sqrt(length)
        log_weight -= (shift * (drawn.brownian + shift / 2)).sum()
        return drawn._replace(brownian=drawn.brownian + shift), log_weight

    def _with_events(self, step: Step, memories: tuple[Any, ...]) -> tuple[Step, tuple[Any, ...]]:
        """Lets each event in turn act on the step, and returns the step as they leave it, and their new memories."""
        drawn = step.increments
        new_memories = []
        first_peak = 0
        for event, memory in zip(self.events, memories, strict=True):
            before = step._replace(increments=drawn.from_channel(first_peak))
            step, new_memory = event.on_step(self.problem, before, memory, self.origin)
            # Those two are only predictions, which `_with_rewards` replaces, so a change to them would be lost.
            if step.end.accrued is not before.end.accrued or step.end.discount is not before.end.discount:
                raise ModelError(f"{type(event).__name__} sets a step's return or discount: use step.paying(amount).")
            _check_can_end(event, before, step)
            new_memories.append(new_memory)
            first_peak += event.bridge_maxima(self.problem)
        return step, tuple(new_memories)

    def _with_rewards(self, state: PathState, step: Step, length: Scalar, rate_at_start: Scalar) -> PathState:
        """Returns the path at the step's end, with the step's rewards in its return and its discount brought forward.

        The discount rate is integrated by the trapezoid rule, and the reward by that of `Discounting`. What the events
        have paid is taken to be spread evenly over the step. So the return gains

            D (h (early r₀ + late r₁) + (early + late) paid),

        where `D` and `r₀` are the discount and the reward that `state` has at the step's start, `h` is the length, and
        `r₁` is the reward at the end. The new state keeps `r₁`, so each step evaluates the reward only once.
        """
        problem = self.problem
        inside = problem.confined(step.end)
        reward = problem.reward(inside)
        weights = _TRAPEZOID_RULE
        discount = state.discount
        if problem.discount_rate is not None:
            mean_rate = rate_at_start if problem.has_constant_discount else (rate_at_start + problem.rate(inside)) / 2
            weights = discounting(length * mean_rate, self.loops)
            discount = state.discount * weights.factor

        # A term that the problem lacks is left out, so that nothing is compiled for it.
        gains = []
        if not problem.reward.is_zero:
            gains.append(length * (weights.early * state.reward + weights.late * reward))
        if step.paid is not None:
            gains.append((weights.early + weights.late) * step.paid)
        accrued = state.accrued
        for gain in gains:
            accrued = accrued + state.discount * gain
        return state.moved_to(step.end)._replace(accrued=accrued, discount=discount, reward=reward)

    def _after_discontinuity(self, state: PathState, due: Due | None) -> PathState:
        """Lets each event in turn deal with a state that has just been set, and then computes the reward there.

        The next step reuses `reward` as the reward at its start, so it must be that of the new state.
        """
        for index, event in enumerate(self.events):
            after, memory = event.after_discontinuity(self.problem, state, due, state.memory[index])
            state = self._with_memory(index, state, after, memory)
        inside = self.problem.confined(state.point(self.problem))
        return state._replace(reward=self.problem.reward(inside))

    def _with_memory(self, index: int, before: PathState, after: PathState, memory: Any) -> PathState:
        """Checks what the event with this index has done to the path, and stores the event's new memory in the path."""
        _check_can_end(self.events[index], before, after)
        return after._replace(memory=(*after.memory[:index], memory, *after.memory[index + 1 :]))


def _unless_ended(before: PathState, moved: PathState, elapsed: Scalar, ending: Array) -> PathState:
    """Returns the moved path, unless it had ended before the step or has this `ending` within it.

    A path that ends within the step stays at the step's start, which is at `elapsed`. But it takes the new weight, and
    the events' new memories, from which `Event.finalise` works out the ending.
    """
    with_records = before._replace(
        elapsed=jnp.asarray(elapsed), ending=ending, memory=moved.memory, log_weight=moved.log_weight
    )
    survives = before.is_alive & (ending < 0)
    position = choose(survives, moved._replace(memory=before.memory), before)
    records = choose(before.is_alive, with_records, before)
    return position._replace(
        elapsed=records.elapsed, ending=records.ending, memory=records.memory, log_weight=records.log_weight
    )


def _check_can_end(event: Event, before: PathState | Step, after: PathState | Step) -> None:
    """Refuses an event that sets an ending without having declared that it may, since the engine would ignore it.

    It runs while tracing, when values are unknown, so it compares the two endings by their identity.
    """
    if after.ending is not before.ending and not event.can_end:
        raise ModelError(f"{type(event).__name__} ends paths, so its class needs can_end = True.")
