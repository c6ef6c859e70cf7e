"""The forms that a path's loops can take. All give the same path, and each back end has one that suits it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob._runtime.devices import is_accelerated
from sdeprob._tracing.jaxprs import PATH_AXIS
from sdeprob.simulation.state import choose

Carry = TypeVar("Carry")
Count: TypeAlias = Array | np.integer | int  # a whole number, which may be traced

_MOST_KEPT = 64  # states of a path that a gradient keeps, past which it computes some of them again
_TURNS_ON_AN_ACCELERATOR = 8  # that make the wait for the host small, while few are wasted at the loop's end


class Loops(NamedTuple):
    """The form of a path's loops. By default a loop tests its condition at every turn, which suits a CPU.

    Attributes:
        fixed_pairs: If not 0, the loop over pairs of steps has this length, as reverse-mode gradients need.
        turns_per_test: An accelerator waits for the host at each test of a condition that it computes. So it takes
            this many turns between two tests, and discards those that come after the condition has failed.
        is_native: Whether the loops are for the native kernel. That skips work which no path in a vector needs, where
            XLA steps so many paths together that some nearly always need it.
    """

    fixed_pairs: int = 0
    turns_per_test: int = 1
    is_native: bool = False

    @classmethod
    def for_xla(cls, fixed_pairs: int = 0) -> "Loops":
        """Returns the loops that suit XLA on the chosen devices."""
        return cls(fixed_pairs, _TURNS_ON_AN_ACCELERATOR if is_accelerated() else 1)

    def until_done(self, goes_on: Callable[[Carry], ArrayLike], turn: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Takes turns while the condition holds. `turn` must be harmless when it does not."""
        if self.turns_per_test == 1:
            return jax.lax.while_loop(goes_on, turn, carry)

        def turn_if_needed(_: int, carry: Carry) -> Carry:
            return choose(goes_on(carry), turn(carry), carry)

        def several_turns(carry: Carry) -> Carry:
            return jax.lax.fori_loop(0, self.turns_per_test, turn_if_needed, carry)

        return jax.lax.while_loop(goes_on, several_turns, carry)

    def over_pairs(
        self,
        first: Count,
        last: Count,
        turn: Callable[[Array, Carry], Carry],
        carry: Carry,
        is_needed: Callable[[Carry], Array | bool],
    ) -> Carry:
        """Takes a turn for each pair from `first` to before `last`. It may leave off once no turn `is_needed`."""
        if self.fixed_pairs:
            return _checkpointed(self.fixed_pairs, first, last, turn, carry)

        def goes_on(loop: tuple[jax.Array, Carry]) -> ArrayLike:
            pair, carry = loop
            return (pair < last) & is_needed(carry)

        def counted_turn(loop: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            pair, carry = loop
            return pair + 1, turn(pair, carry)

        _, carry = self.until_done(goes_on, counted_turn, (jnp.asarray(first, np.int32), carry))
        return carry

    def over_halves(self, is_coarse: Count, turn: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        """Takes the two steps of a pair, or the one step of a coarse path. `turn` gets the step's number, 0 or 1.

        `is_coarse` is 0 or 1. It is a Python `int` if it is known while tracing, and is traced if the fine and the
        coarse paths share their compiled code.
        """
        if isinstance(is_coarse, int) and is_coarse:
            return turn(np.int32(0), carry)  # type: ignore[arg-type]
        # A traced `is_coarse` makes the loop's length traced. Reverse mode cannot differentiate such a loop, and an
        # accelerator would wait for the host at each test. Both take two turns, and discard a coarse path's second.
        needs_fixed_length = self.fixed_pairs > 0 or self.turns_per_test > 1
        if isinstance(is_coarse, int) or not needs_fixed_length:
            return jax.lax.fori_loop(np.int32(0), np.int32(2) - is_coarse, turn, carry)

        def turn_if_due(half: jax.Array, carry: Carry) -> Carry:
            return choose(half + is_coarse < 2, turn(half, carry), carry)

        return jax.lax.fori_loop(0, 2, turn_if_due, carry)

    def only_if(self, condition: ArrayLike, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Makes the change if a condition of all the paths holds. To branch, an accelerator would wait for the host."""
        if self.turns_per_test > 1:
            return choose(condition, change(carry), carry)
        return jax.lax.cond(condition, change, lambda carry: carry, carry)

    def only_where(self, condition: ArrayLike, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Makes the change if a condition of the path's own holds.

        XLA computes the change for every path and then chooses, so `change` must be harmless where the condition fails.
        The kernel skips it if no path in the vector needs it.
        """
        if self.is_native:
            return jax.lax.cond(condition, change, lambda carry: carry, carry)
        return choose(condition, change(carry), carry)


def for_any_path(condition: Bool[Array, ""]) -> Bool[jax.Array, ""]:
    """Whether the condition holds for any of the paths that are stepped together.

    Which those are depends on the back end, so the answer may serve only to skip work that would change nothing.
    """
    return jax.lax.pmax(condition, PATH_AXIS)


def _checkpointed(length: int, first: Count, last: Count, turn: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Takes the turns from `first` to before `last`, within a loop of a fixed length whose other turns change nothing.

    The gradient of a short loop keeps the state of each turn. A long one is cut into about `√length` groups of turns,
    and its gradient keeps about `2 √length` states.

    The loop counts from 0, so `last` must be at most `length`. Reverse mode cannot differentiate a `while_loop`, which
    is why the length is fixed.
    """

    @jax.checkpoint
    def turn_if_due(carry: Carry, pair: Array) -> tuple[Carry, None]:
        is_due = (first <= pair) & (pair < last)
        # A turn past `last` is computed for the last pair instead. Beyond the grid it could give a NaN, which would
        # reach the gradient even though the turn is discarded.
        return choose(is_due, turn(jnp.minimum(pair, last - 1), carry), carry), None

    @jax.checkpoint
    def group_of_turns(carry: Carry, pairs: Array) -> tuple[Carry, None]:
        return jax.lax.scan(turn_if_due, carry, pairs)

    if length <= _MOST_KEPT:
        carry, _ = jax.lax.scan(turn_if_due, carry, np.arange(length, dtype=np.int32))
        return carry
    group_size = math.isqrt(length)
    groups = -(-length // group_size)
    # The axes are `(group, turn in group)`. The turns that fill up the last group are never due.
    pairs = np.arange(groups * group_size, dtype=np.int32).reshape(groups, group_size)
    carry, _ = jax.lax.scan(group_of_turns, carry, pairs)
    return carry
