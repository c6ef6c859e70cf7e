"""Two ways to take one path through a grid's pairs of steps.

With nothing to interrupt a step, all paths are at the same pair, so whatever depends on the time alone is computed once
for all of them. With an event such as a jump, each path keeps a clock of its own.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int32, UInt32

from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import Increments, merged
from sdeprob.simulation.loops import Loops, for_any_path
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import Origin, PathState, Scalar, choose
from sdeprob.simulation.step import Stepper, channels
from sdeprob.simulation.time_grid import TimeGrid

MOST_INTERRUPTIONS = 512  # of one pair of steps
_ROUNDING = 256  # units in the last place, that a countdown over many steps may lose
_AFTER_INTERRUPTION = np.uint32(2**31)  # the first counter of the noise that follows one

Count = Int32[Array, ""]
Normals = tuple[Float[Array, " channel"], Float[Array, " channel"]]  # for the two steps of a pair
DrawnEarly = Complex[Array, " channel"] | None  # the same, as real and imaginary parts


class _Clock(NamedTuple):
    """Where a path that can be interrupted is."""

    pair: Count
    elapsed: Scalar
    end: Scalar  # of the pair
    interruptions: Count  # of the pair, so far


class _LastStep(NamedTuple):
    """The step that has brought a path to where it is, on its way to an interruption or to its pair's end."""

    began: Scalar
    start: PathState
    waits: tuple[Scalar, ...]  # from its start, until each event that interrupts
    ended: Scalar
    state: PathState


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

    def between(self, first: ArrayLike, last: ArrayLike, state: PathState) -> PathState:
        """Takes the path from the start of one pair to that of a later one."""
        if any(event.interrupts for event in self.events):
            return self._on_its_own_clock(first, last, state)
        can_end = any(event.can_end for event in self.events)

        def is_needed(carry: tuple[PathState, DrawnEarly]) -> ArrayLike:
            return for_any_path(carry[0].is_alive) if can_end else True

        return self.loops.over_pairs(first, last, self._whole_pair, (state, self._drawn_early(first)), is_needed)[0]

    @property
    def _is_coarse(self) -> ArrayLike:
        return 0 if self.grid.is_coarse is None else self.grid.is_coarse

    def _normals(self, counter: ArrayLike) -> Normals:
        return self.noise.normals(channels(self.problem, self.scheme, self.events).total, self.origin.number, counter)

    def _drawn_early(self, counter: ArrayLike) -> DrawnEarly:
        """Draws the normals a turn early and as one array for XLA, which would otherwise draw them at each use."""
        return None if self.loops.is_native else jax.lax.complex(*self._normals(counter))

    def _conditioned(self, pair: Count, normals: Normals, state: PathState) -> tuple[Normals, PathState]:
        """Makes the pair's normals part of the sum that the Sobol bridge has chosen, if there is one."""
        if self.noise.bridge is None or state.remainder is None:
            return normals, state
        normals, remainder = self.noise.bridge.conditioned(self.origin.block_sums, pair, state.remainder, normals)
        return normals, state._replace(remainder=remainder)

    def _increments(self, normals: Normals, early: ArrayLike, late: ArrayLike) -> Increments:
        """Returns those over both halves of a pair, or over one of them if the other's length is given as 0."""
        layout = channels(self.problem, self.scheme, self.events)
        return merged(layout.increments(normals[0]), layout.increments(normals[1]), early, late)

    def _past_any_breakpoint(self, pairs_done: Count, piece: Count, state: PathState) -> PathState:
        grid = self.grid
        if grid.breakpoints is None or grid.breakpoints.passed is None:
            return state

        def past(state: PathState) -> PathState:
            stepper = self.stepper.in_step(*grid.step_after(pairs_done))
            return stepper.past_breakpoint(state, jnp.asarray(grid.edges)[piece + 1], grid.due(piece))

        return self.loops.only_if(2 * pairs_done >= jnp.asarray(grid.indices)[piece + 1], past, state)

    def _whole_pair(self, pair: Count, carry: tuple[PathState, DrawnEarly]) -> tuple[PathState, DrawnEarly]:
        state, early_draw = carry
        free = self._normals(pair) if early_draw is None else (early_draw.real, early_draw.imag)
        normals, state = self._conditioned(pair, free, state)
        piece = self.grid.piece(2 * pair)
        start, middle, end = self.grid.times_of_pair(pair, piece)

        def step(half: Count, state: PathState) -> PathState:
            early = (1 - half) * (middle - start)
            late = (half + self._is_coarse) * (end - middle)
            span = jnp.where(half == 0, start, middle), early + late
            drawn = self._increments(normals, early, late)
            return self.stepper.in_step(*span).advanced(self.scheme, state, *span, drawn)

        state = self.loops.over_halves(self._is_coarse, step, state)
        return self._past_any_breakpoint(pair + 1, piece, state), self._drawn_early(pair + 1)

    def _on_its_own_clock(self, first: ArrayLike, last: ArrayLike, state: PathState) -> PathState:
        """Paths wait for each other only at breakpoints, so a jump costs one turn of one path's own."""
        grid = self.grid

        def through_piece(loop: tuple[Count, PathState]) -> tuple[Count, PathState]:
            pair, state = loop
            piece = grid.piece(2 * pair)
            stop = jnp.clip((jnp.asarray(grid.indices)[piece + 1] + 1) // 2, pair + 1, last).astype(np.int32)
            start, _, end = grid.times_of_pair(pair, piece)
            state, *_ = self.loops.until_done(
                lambda loop: for_any_path(loop[0].is_alive & (loop[1].pair < stop)),
                lambda loop: self._turn(piece, stop, *loop),
                (state, _Clock(pair, start, end, jnp.int32(0)), self._drawn_early(pair)),
            )
            return stop, self._past_any_breakpoint(stop, piece, state)

        return jax.lax.while_loop(lambda loop: loop[0] < last, through_piece, (jnp.asarray(first, np.int32), state))[1]

    def _turn(
        self, piece: Count, stop: Count, state: PathState, clock: _Clock, early_draw: DrawnEarly
    ) -> tuple[PathState, _Clock, DrawnEarly]:
        """Takes the path to its next interruption or to its pair's end: in two steps, or in one if coarse or exact."""
        is_going = state.is_alive & (clock.pair < stop)
        is_coarse = 1 if has_exact_steps(self.problem) else self._is_coarse
        free = self._normals(_counter(state, clock)) if early_draw is None else (early_draw.real, early_draw.imag)
        normals, begun = choose(clock.interruptions == 0, self._conditioned(clock.pair, free, state), (free, state))

        waits = (clock.elapsed,) * sum(event.interrupts for event in self.events)
        unmoved = _LastStep(clock.elapsed, begun, waits, clock.elapsed, begun)
        last = self.loops.over_halves(is_coarse, partial(self._step_towards, clock.end, normals, is_coarse), unmoved)
        # An event that is due at the pair's end, which may be the horizon, happens whatever the rounding.
        slack = _ROUNDING * jnp.finfo(clock.end.dtype).eps * clock.end
        is_cut = is_going & last.state.is_alive & (last.began + reduce(jnp.minimum, last.waits) <= clock.end + slack)

        def interrupted(state: PathState) -> PathState:
            there = state._replace(elapsed=last.ended)
            start = last.start._replace(elapsed=last.began).point(self.problem)
            drawn = self._increments(normals, 1.0 * is_coarse, 1.0)
            step = Step(start, there.point(self.problem), last.ended - last.began, drawn, state.ending)
            return self.stepper.in_step(last.began, clock.end - last.began).interrupted(there, step, last.waits)

        after = self.loops.only_where(is_cut, interrupted, last.state)
        after = after._replace(accrued=jnp.where(clock.interruptions < MOST_INTERRUPTIONS, after.accrued, jnp.nan))
        is_cut &= jnp.isfinite(after.accrued)
        pair = clock.pair + ~is_cut
        end = self.loops.only_where(
            ~is_cut & (pair < stop), lambda _: self.grid.elapsed(2 * pair + 2, piece), clock.end
        )
        moved = _Clock(pair, jnp.where(is_cut, last.ended, clock.end), end, (clock.interruptions + 1) * is_cut)
        state, clock = choose(is_going, (after, moved), (state, clock))
        return state, clock, self._drawn_early(_counter(state, clock))

    def _step_towards(
        self, end: Scalar, normals: Normals, is_coarse: ArrayLike, half: Count, last: _LastStep
    ) -> _LastStep:
        """Each step asks for the waits again, so that a rate that varies shows as a gap between fine and coarse."""
        state = last.state
        now = last.ended
        is_last = half + is_coarse == 1
        left = jnp.maximum(end - now, 0)
        waits = self.stepper.in_step(now, left).waits(state, now)
        wait = reduce(jnp.minimum, waits)
        length = jnp.where(wait < left, wait, left) * jnp.where(is_last, 1, 0.5)
        drawn = self._increments(normals, 1.0 - half, 1.0 * is_last)
        moved = self.stepper.in_step(now, length).advanced(self.scheme, state, now, length, drawn)
        return _LastStep(now, state, waits, now + length, moved)


def _counter(state: PathState, clock: _Clock) -> UInt32[Array, ""]:
    """Returns what keys the normals of a path's next turn: its pair, or within one, its interruptions so far."""
    return jnp.where(clock.interruptions == 0, jnp.uint32(clock.pair), _AFTER_INTERRUPTION + state.interruptions)
