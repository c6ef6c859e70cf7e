"""Two ways to take a batch of paths through a grid's pairs of steps: all together, or each on its own clock."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.batching import over_paths
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.increments import Increments, merged
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import Origin, PathState, choose
from sdeprob.simulation.step import Stepper, channels
from sdeprob.simulation.time_grid import TimeGrid

MOST_INTERRUPTIONS = 512  # of one pair of steps
_MOST_KEPT = 64  # states of a chunk, for a gradient
_ROUNDING = 256  # units in the last place, that a countdown over many steps may lose
_AFTER_INTERRUPTION = np.uint32(2**31)  # the first counter of the noise that follows one


class Carry(NamedTuple):
    state: PathState
    normals: Array  # complex, for both halves of a pair; drawn an iteration early, or XLA would redraw them at each use
    remainder: Array | None


class _Clock(NamedTuple):
    """Where each path is."""

    pair: Array
    elapsed: Array
    interruptions: Array  # of this pair


class Walk(NamedTuple):
    """All that stays fixed while a batch is stepped."""

    problem: FullProblem
    grid: TimeGrid
    noise: NoiseSource
    scheme: Scheme
    events: Sequence[Event]
    origin: Origin
    room: int = 0  # as in `SaveAt`

    def stepper(self, origin: Origin) -> Stepper:
        return Stepper.of(self.problem, self.events, origin, self.grid.inset)

    def normals(self, counter: Array) -> Array:
        return self.noise.normals(channels(self.problem, self.scheme, self.events).total, self.origin.number, counter)

    def between(self, first: Array, last: Array, carry: Carry) -> Carry:
        """From one pair to a later one. The loop has a fixed length only if nothing interrupts it."""
        if any(event.interrupts for event in self.events):
            return self._on_own_clocks(first, last, carry)
        return (partial(_fixed_loop, self.room) if self.room else jax.lax.fori_loop)(first, last, self._together, carry)

    @property
    def _coarse(self) -> Array:
        return 0 if self.grid.is_coarse is None else self.grid.is_coarse

    def _increments(self, normals: Array, early: Array, late: Array) -> Increments:
        """Over both halves of a pair, or over one of them if the other's length is given as 0."""
        layout = channels(self.problem, self.scheme, self.events)
        first, second = (layout.increments(part.astype(float)) for part in (normals.real, normals.imag))
        return merged(first, second, early, late)

    def _conditioned(self, pair: Array, carry: Carry) -> Carry:
        if self.noise.bridge is None or carry.remainder is None:
            return carry
        sums = self.origin.block_sums
        return Carry(carry.state, *self.noise.bridge.conditioned(sums, pair, carry.remainder, carry.normals))

    def _past_any_breakpoint(self, done: Array, piece: Array, state: PathState) -> PathState:
        grid = self.grid
        if grid.breakpoints is None or grid.breakpoints.passed is None:
            return state

        def past(state: PathState) -> PathState:
            next_step, elapsed, due = grid.step_after(done), jnp.asarray(grid.edges)[piece + 1], grid.due(piece)

            def one(state: PathState, origin: Origin) -> PathState:
                return self.stepper(origin).in_step(*next_step).past_breakpoint(state, elapsed, due)

            return over_paths(one, state, self.origin)

        return jax.lax.cond(2 * done >= jnp.asarray(grid.indices)[piece + 1], past, lambda state: state, state)

    def _together(self, pair: Array, carry: Carry) -> Carry:
        (state, normals, remainder), piece = self._conditioned(pair, carry), self.grid.piece(2 * pair)
        times = self.grid.elapsed(2 * pair + np.arange(3), piece)

        def take(half: Array, state: PathState) -> PathState:
            early, late = (1 - half) * (times[1] - times[0]), (half + self._coarse) * (times[2] - times[1])
            span = times[half], early + late

            def one(state: PathState, normals: Array, origin: Origin) -> PathState:
                drawn = self._increments(normals, early, late)
                return self.stepper(origin).in_step(*span).advanced(self.scheme, state, *span, drawn)

            return over_paths(one, state, normals, self.origin)

        if self.room and self.grid.is_coarse is not None:
            state = jax.lax.cond(self._coarse == 0, partial(take, 1), lambda state: state, take(0, state))
        else:
            state = jax.lax.fori_loop(0, 2 - self._coarse, take, state)
        return Carry(self._past_any_breakpoint(pair + 1, piece, state), self.normals(pair + 1), remainder)

    def _on_own_clocks(self, first: Array, last: Array, carry: Carry) -> Carry:
        """Paths wait for each other only at breakpoints, so a jump costs one turn of one path's own."""
        grid, blank = self.grid, jnp.zeros(self.origin.number.shape, np.int32)

        def through_piece(loop: tuple[Array, Carry]) -> tuple[Array, Carry]:
            pair, carry = loop
            piece = grid.piece(2 * pair)
            stop = jnp.clip((jnp.asarray(grid.indices)[piece + 1] + 1) // 2, pair + 1, last).astype(np.int32)
            clock = _Clock(pair + blank, grid.elapsed(2 * pair, piece) + blank, blank)
            carry, _ = jax.lax.while_loop(
                lambda loop: (loop[0].state.is_alive & (loop[1].pair < stop)).any(),
                lambda loop: self._turn(piece, stop, *loop),
                (carry, clock),
            )
            return stop, carry._replace(state=self._past_any_breakpoint(stop, piece, carry.state))

        return jax.lax.while_loop(lambda loop: loop[0] < last, through_piece, (jnp.int32(first), carry))[1]

    def _turn(self, piece: Array, stop: Array, carry: Carry, clock: _Clock) -> tuple[Carry, _Clock]:
        """Each path goes to its next interruption or its pair's end: in two steps, or one if coarse or exact."""
        problem, is_going = self.problem, carry.state.is_alive & (clock.pair < stop)
        is_exact = has_exact_steps(problem)
        coarse = 1 if is_exact else self._coarse
        carry = choose(is_going & (clock.interruptions == 0), self._conditioned(clock.pair, carry), carry)
        end = self.grid.elapsed(2 * clock.pair + 2, piece)

        def step(half: Array, state: PathState, now: Array, end: Array, normals: Array, origin: Origin) -> Any:
            # The second step asks again, so that a rate that varies shows as a gap between fine and coarse.
            left, is_last = jnp.maximum(end - now, 0), half + coarse == 1
            waits = self.stepper(origin).in_step(now, left).waits(state, now)
            wait = reduce(jnp.minimum, waits)
            length = jnp.where(wait < left, wait, left) * jnp.where(is_last, 1, 0.5)
            drawn = self._increments(normals, 1.0 - half, 1.0 * is_last)
            moved = self.stepper(origin).in_step(now, length).advanced(self.scheme, state, now, length, drawn)
            return moved, now + length, now, state._replace(elapsed=now).point(problem), waits

        def take(half: Array, loop: Any) -> Any:
            return over_paths(partial(step, half), *loop[:2], end, carry.normals, self.origin)

        def interrupt(loop: Any, end: Array, normals: Array, origin: Origin) -> Any:
            state, now, began, start, waits = loop
            there = state._replace(elapsed=now)
            # An event that is due at the pair's end, which may be the horizon, happens whatever the rounding.
            slack = _ROUNDING * jnp.finfo(now.dtype).eps * end
            is_cut = state.is_alive & (began + reduce(jnp.minimum, waits) <= end + slack)
            drawn = self._increments(normals, 1.0 * coarse, 1.0)
            last_step = Step(start, there.point(problem), now - began, drawn, state.ending)
            after = self.stepper(origin).in_step(began, end - began).interrupted(there, last_step, waits)
            return choose(is_cut, after, state), is_cut

        waits = (clock.elapsed,) * sum(event.interrupts for event in self.events)
        unmoved = (carry.state, clock.elapsed, clock.elapsed, carry.state.point(problem), waits)
        stepped = take(0, unmoved) if is_exact else jax.lax.fori_loop(0, 2 - coarse, take, unmoved)
        state, is_cut = over_paths(interrupt, stepped, end, carry.normals, self.origin)
        state = state._replace(accrued=jnp.where(clock.interruptions < MOST_INTERRUPTIONS, state.accrued, jnp.nan))
        is_cut &= jnp.isfinite(state.accrued)
        moved = _Clock(clock.pair + ~is_cut, jnp.where(is_cut, stepped[1], end), (clock.interruptions + 1) * is_cut)
        state, clock = choose(is_going, (state, moved), (carry.state, clock))
        counter = jnp.where(clock.interruptions > 0, _AFTER_INTERRUPTION + state.interruptions, jnp.uint32(clock.pair))
        return Carry(state, self.normals(counter), carry.remainder), clock


def _fixed_loop(room: int, first: Array, last: Array, body: Any, carry: Any) -> Any:
    """A loop whose gradient keeps the state of each turn, or of a long one about twice the root of their number."""

    @jax.checkpoint
    def turn(carry: Any, pair: Array) -> tuple[Any, None]:
        return choose((first <= pair) & (pair < last), body(jnp.minimum(pair, last - 1), carry), carry), None

    if room <= _MOST_KEPT:
        return jax.lax.scan(turn, carry, np.arange(room))[0]
    stride = math.isqrt(room)
    pairs = np.arange(-(-room // stride) * stride).reshape(-1, stride)
    return jax.lax.scan(jax.checkpoint(lambda carry, pairs: jax.lax.scan(turn, carry, pairs)), carry, pairs)[0]
