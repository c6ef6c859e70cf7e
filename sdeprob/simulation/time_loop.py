"""Two ways to take one path through a grid's pairs of steps.

With nothing to interrupt a step, all paths are at the same pair, so whatever depends on the time alone is computed once
for all of them. With an event such as a jump, each path keeps a clock of its own.

A *turn* is one pass through a loop's body. A *piece* is the part of the grid between two breakpoints.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Int32, UInt32

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import Increments, Normals, merged
from sdeprob.simulation.loops import Count, Loops, for_any_path
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import Origin, PathState, Scalar, choose
from sdeprob.simulation.step import Stepper, channels
from sdeprob.simulation.time_grid import TimeGrid

MOST_INTERRUPTIONS = 512  # of one pair of steps, past which the path's return is made NaN
_ROUNDING = 256  # units in the last place, that a countdown over many steps may lose
_AFTER_INTERRUPTION = np.uint32(2**31)  # the first counter of the noise that follows an interruption

Index: TypeAlias = Int32[Array, ""]
DrawnEarly: TypeAlias = Complex[jax.Array, " channel"] | None  # the `Normals` of a pair, as real and imaginary parts


class _Clock(NamedTuple):
    """Where in the grid a path that can be interrupted is.

    Attributes:
        pair: The pair of steps that it is in.
        elapsed: The time that it has reached.
        end: The time at which that pair ends.
        interruptions: How often it has been interrupted within that pair.
    """

    pair: Index
    elapsed: Scalar
    end: Scalar
    interruptions: Index


class _LastStep(NamedTuple):
    """The step that has brought a path to where it is, on its way to an interruption or to its pair's end.

    Attributes:
        began: The time elapsed at the step's start.
        start: The path then.
        waits: The time from then until each event that interrupts.
        ended: The time elapsed at the step's end.
        state: The path then.
    """

    began: Scalar
    start: PathState
    waits: tuple[Scalar, ...]
    ended: Scalar
    state: PathState


class _Turn(NamedTuple):
    """What the loop of a path on its own clock carries from one turn to the next."""

    state: PathState
    clock: _Clock
    early_draw: DrawnEarly


class TimeLoop(NamedTuple):
    """All that stays fixed while one path is stepped."""

    problem: FullProblem
    grid: TimeGrid
    noise: NoiseSource
    scheme: Scheme
    events: Sequence[Event]
    origin: Origin
    loops: Loops

    @property
    def stepper(self) -> Stepper:
        return Stepper.of(self.problem, self.events, self.origin, self.grid.side_offset, self.loops)

    def between(self, first: Count, last: Count, state: PathState) -> PathState:
        """Takes the path from the start of one pair to that of a later one."""
        if any(event.interrupts for event in self.events):
            return self._on_its_own_clock(first, last, state)
        can_end = any(event.can_end for event in self.events)

        def is_needed(carry: tuple[PathState, DrawnEarly]) -> Array | bool:
            state, _ = carry
            return for_any_path(state.is_alive) if can_end else True

        state, _ = self.loops.over_pairs(first, last, self._whole_pair, (state, self._drawn_early(first)), is_needed)
        return state

    @property
    def _is_coarse(self) -> Count:
        return 0 if self.grid.is_coarse is None else self.grid.is_coarse

    def _normals(self, counter: Count) -> Normals:
        """Returns the path's normals for the two steps that have this counter."""
        return self.noise.normals(channels(self.problem, self.scheme, self.events).total, self.origin.number, counter)

    def _drawn_early(self, counter: Count) -> DrawnEarly:
        """Draws the normals a turn early and as one array for XLA, which would otherwise draw them at each use.

        The loop carries the result. The kernel computes each value once anyway, so it gets `None`.
        """
        return None if self.loops.is_native else jax.lax.complex(*self._normals(counter))

    def _conditioned(self, pair: Index, normals: Normals, state: PathState) -> tuple[Normals, PathState]:
        """Makes the pair's normals part of the sum that the Sobol bridge has chosen, if there is one."""
        if self.noise.bridge is None or self.origin.block_sums is None or state.remainder is None:
            return normals, state
        normals, remainder = self.noise.bridge.conditioned(self.origin.block_sums, pair, state.remainder, normals)
        return normals, state._replace(remainder=remainder)

    def _increments(self, normals: Normals, first_length: ArrayLike, second_length: ArrayLike) -> Increments:
        """Returns the increments over both halves of a pair, or over one of them if the other's length is given as 0.

        Only the ratio of the two lengths matters.
        """
        layout = channels(self.problem, self.scheme, self.events)
        return merged(layout.increments(normals[0]), layout.increments(normals[1]), first_length, second_length)

    def _past_any_breakpoint(self, pairs_done: Index, piece: Array | int, state: PathState) -> PathState:
        """Takes the path past the breakpoint at the end of this piece, if so many pairs of steps have reached it.

        `pairs_done` must be the same for all the paths that are stepped together, as `Loops.only_if` needs. A grid with
        no `passed` has no date and no switch, so nothing happens at its edges.
        """
        grid = self.grid
        if grid.breakpoints is None or grid.breakpoints.passed is None:
            return state

        def past_breakpoint(state: PathState) -> PathState:
            stepper = self.stepper.in_step(*grid.step_after(pairs_done))
            return stepper.past_breakpoint(state, jnp.asarray(grid.edges)[piece + 1], grid.due(piece))

        is_at_breakpoint = 2 * pairs_done >= jnp.asarray(grid.indices)[piece + 1]
        return self.loops.only_if(is_at_breakpoint, past_breakpoint, state)

    def _whole_pair(self, pair: Index, carry: tuple[PathState, DrawnEarly]) -> tuple[PathState, DrawnEarly]:
        """Takes a path that nothing interrupts through one pair: in two steps, or in one if it is coarse."""
        state, early_draw = carry
        free_normals = self._normals(pair) if early_draw is None else (early_draw.real, early_draw.imag)
        normals, state = self._conditioned(pair, free_normals, state)
        piece = self.grid.piece(2 * pair)
        start, middle, end = self.grid.times_of_pair(pair, piece)

        def step(half: Index, state: PathState) -> PathState:
            # A fine step covers only the half of the pair that has its number, 0 or 1. The one coarse step covers both.
            first_length = (1 - half) * (middle - start)
            second_length = (half + self._is_coarse) * (end - middle)
            elapsed = jnp.where(half == 0, start, middle)
            length = first_length + second_length
            drawn = self._increments(normals, first_length, second_length)
            return self.stepper.in_step(elapsed, length).advanced(self.scheme, state, elapsed, length, drawn)

        state = self.loops.over_halves(self._is_coarse, step, state)
        return self._past_any_breakpoint(pair + 1, piece, state), self._drawn_early(pair + 1)

    def _on_its_own_clock(self, first: Count, last: Count, state: PathState) -> PathState:
        """Takes a path that events can interrupt from one pair to a later one, a piece of the grid at a time.

        Paths wait for each other only at breakpoints, so a jump costs one more turn for that path alone. They then
        pass the breakpoint together, so its work is done once for each piece, and not in every turn.
        """
        grid = self.grid

        def has_pairs_left(loop: tuple[Index, PathState]) -> Array:
            pair, _ = loop
            return pair < last

        def through_piece(loop: tuple[Index, PathState]) -> tuple[Index, PathState]:
            pair, state = loop
            piece = grid.piece(2 * pair)
            pairs_to_breakpoint = (jnp.asarray(grid.indices)[piece + 1] + 1) // 2
            # Each turn advances by at least one pair, so the loop ends even if `last` is beyond the grid's end.
            stop = jnp.clip(pairs_to_breakpoint, pair + 1, last).astype(np.int32)
            start, _, end = grid.times_of_pair(pair, piece)
            turn = _Turn(state, _Clock(pair, start, end, jnp.int32(0)), self._drawn_early(pair))

            def goes_on(turn: _Turn) -> Array:
                return for_any_path(turn.state.is_alive & (turn.clock.pair < stop))

            turn = self.loops.until_done(goes_on, partial(self._next_turn, piece, stop), turn)
            return stop, self._past_any_breakpoint(stop, piece, turn.state)

        at_first: tuple[Index, PathState] = (jnp.asarray(first, np.int32), state)
        _, state = jax.lax.while_loop(has_pairs_left, through_piece, at_first)
        return state

    def _next_turn(self, piece: Array | int, stop: Index, turn: _Turn) -> _Turn:
        """Takes the path to its next interruption or to its pair's end: in two steps, or in one if coarse or exact.

        A path that has ended, or has reached the pair `stop`, stays as it is while the others catch up.

        The steps of a turn end at the interruption, and their normals are scaled to that length. The rest of the pair
        is a further turn, with new normals from `_counter`.
        """
        state, clock, early_draw = turn
        is_going = state.is_alive & (clock.pair < stop)
        # One exact step has the same law as two, so one is enough.
        is_coarse = 1 if has_exact_steps(self.problem) else self._is_coarse
        if early_draw is None:
            free_normals = self._normals(_counter(state, clock))
        else:
            free_normals = (early_draw.real, early_draw.imag)
        # The Sobol bridge fixes the sum of one draw for each pair, so only the first turn within a pair takes part.
        is_first_turn = clock.interruptions == 0
        conditioned = self._conditioned(clock.pair, free_normals, state)
        normals, begun = choose(is_first_turn, conditioned, (free_normals, state))

        # These only give the loop's carry its form. The first step replaces them.
        placeholder_waits = tuple(clock.elapsed for event in self.events if event.interrupts)
        unmoved = _LastStep(clock.elapsed, begun, placeholder_waits, clock.elapsed, begun)
        last = self.loops.over_halves(is_coarse, partial(self._step_towards, clock.end, normals, is_coarse), unmoved)

        # An event that is due at the pair's end, which may be the horizon, happens whatever the rounding.
        slack = _ROUNDING * jnp.finfo(clock.end.dtype).eps * clock.end
        has_survived = is_going & last.state.is_alive
        next_event = last.began + reduce(jnp.minimum, last.waits)
        is_interrupted = has_survived & (next_event <= clock.end + slack)
        interrupt = partial(self._interrupted, last, normals, is_coarse, clock.end)
        after = self.loops.only_where(is_interrupted, interrupt, last.state)

        # A path with too many interruptions fails, and one that has failed goes on to the next pair, so the loop ends.
        after = after._replace(accrued=jnp.where(clock.interruptions < MOST_INTERRUPTIONS, after.accrued, jnp.nan))
        stays_in_pair = is_interrupted & jnp.isfinite(after.accrued)
        moved_clock = self._clock_after(clock, last.ended, stays_in_pair, piece, stop)
        state, clock = choose(is_going, (after, moved_clock), (state, clock))
        return _Turn(state, clock, self._drawn_early(_counter(state, clock)))

    def _step_towards(self, end: Scalar, normals: Normals, is_coarse: Count, half: Index, last: _LastStep) -> _LastStep:
        """Steps towards the next interruption, or `end` if that is sooner: half way, or in a last step all the way.

        Each step asks for the waits again, so that a rate that varies shows as a gap between fine and coarse.
        """
        state = last.state
        now = last.ended
        is_last = half + is_coarse == 1
        time_left = jnp.maximum(end - now, 0)
        waits = self.stepper.in_step(now, time_left).waits(state, now)
        wait = reduce(jnp.minimum, waits)
        length = jnp.where(wait < time_left, wait, time_left) * jnp.where(is_last, 1, 0.5)
        # The first step takes the first normals, and the last step the second. The one coarse step is both.
        drawn = self._increments(normals, 1.0 - half, 1.0 * is_last)
        moved = self.stepper.in_step(now, length).advanced(self.scheme, state, now, length, drawn)
        return _LastStep(now, state, waits, now + length, moved)

    def _interrupted(
        self, last: _LastStep, normals: Normals, is_coarse: Count, pair_end: Scalar, state: PathState
    ) -> PathState:
        """Returns the path after the event that has cut its last step short. `state` is the path at that step's end."""
        at_event = state._replace(elapsed=last.ended)
        start = last.start._replace(elapsed=last.began).point(self.problem)
        drawn = self._increments(normals, 1.0 * is_coarse, 1.0)  # the same that the last step took
        step = Step(start, at_event.point(self.problem), last.ended - last.began, drawn, state.ending)
        return self.stepper.in_step(last.began, pair_end - last.began).interrupted(at_event, step, last.waits)

    def _clock_after(self, clock: _Clock, now: Scalar, stays_in_pair: Array, piece: Array | int, stop: Index) -> _Clock:
        """Returns the clock at an interruption at the time `now` if the path stays in its pair, or else at the next.

        A path that reaches the pair `stop` keeps its old `end`. That pair may lie beyond `piece`, and is not stepped.
        """
        pair = clock.pair + ~stays_in_pair
        begins_a_pair = ~stays_in_pair & (pair < stop)
        end = self.loops.only_where(begins_a_pair, lambda _: self.grid.elapsed(2 * pair + 2, piece), clock.end)
        elapsed = jnp.where(stays_in_pair, now, clock.end)
        interruptions = (clock.interruptions + 1) * stays_in_pair  # which a new pair counts from 0
        return _Clock(pair, elapsed, end, interruptions)


def _counter(state: PathState, clock: _Clock) -> UInt32[jax.Array, ""]:
    """Returns the counter of the normals for a path's next turn: its pair, or within one, its interruptions so far.

    Counters of the second kind begin at 2³¹, so they never meet those of pairs. They use the count over the whole path,
    so no two turns have the same one.
    """
    return jnp.where(clock.interruptions == 0, jnp.uint32(clock.pair), _AFTER_INTERRUPTION + state.interruptions)
