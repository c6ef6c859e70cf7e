"""The forms that a path's loops can take. All give the same path, and each back end has one that suits it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from sdeprob._runtime.devices import is_accelerated
from sdeprob._tracing.jaxprs import PATH_AXIS
from sdeprob.simulation.state import choose

Carry = TypeVar("Carry")

_MOST_KEPT = 64  # states of a path that a gradient keeps, past which it computes some of them again
_TURNS_ON_AN_ACCELERATOR = 8  # that make the wait for the host small, while few are wasted at the loop's end


class Loops(NamedTuple):
    """By default a loop tests its condition at every turn, which suits a CPU.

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
        return cls(fixed_pairs, _TURNS_ON_AN_ACCELERATOR if is_accelerated() else 1)

    def until_done(self, goes_on: Callable[[Carry], ArrayLike], turn: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Takes turns while the condition holds. `turn` must be harmless when it does not."""
        if self.turns_per_test == 1:
            return jax.lax.while_loop(goes_on, turn, carry)

        def turn_if_needed(_: int, carry: Carry) -> Carry:
            return choose(goes_on(carry), turn(carry), carry)

        return jax.lax.while_loop(
            goes_on, lambda carry: jax.lax.fori_loop(0, self.turns_per_test, turn_if_needed, carry), carry
        )

    def over_pairs(
        self,
        first: ArrayLike,
        last: ArrayLike,
        turn: Callable[[Array, Carry], Carry],
        carry: Carry,
        is_needed: Callable[[Carry], ArrayLike],
    ) -> Carry:
        """Takes a turn for each pair from `first` to before `last`. It may leave off once no turn `is_needed`."""
        if self.fixed_pairs:
            return _checkpointed(self.fixed_pairs, first, last, turn, carry)
        return self.until_done(
            lambda loop: (loop[0] < last) & is_needed(loop[1]),
            lambda loop: (loop[0] + 1, turn(*loop)),
            (jnp.asarray(first, np.int32), carry),
        )[1]

    def over_halves(self, is_coarse: ArrayLike, turn: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        """Takes the two steps of a pair, or the one step of a coarse path."""
        if isinstance(is_coarse, int) and is_coarse:
            return turn(np.int32(0), carry)  # type: ignore[arg-type]
        if isinstance(is_coarse, int) or not (self.fixed_pairs or self.turns_per_test > 1):
            return jax.lax.fori_loop(np.int32(0), np.int32(2) - is_coarse, turn, carry)
        return jax.lax.fori_loop(
            0, 2, lambda half, carry: choose(half + is_coarse < 2, turn(half, carry), carry), carry
        )

    def only_if(self, condition: ArrayLike, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Makes the change if a condition of all the paths holds. To branch, an accelerator would wait for the host."""
        if self.turns_per_test > 1:
            return choose(condition, change(carry), carry)
        return jax.lax.cond(condition, change, lambda carry: carry, carry)

    def only_where(self, condition: ArrayLike, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Makes the change if a condition of the path's own holds."""
        if self.is_native:
            return jax.lax.cond(condition, change, lambda carry: carry, carry)
        return choose(condition, change(carry), carry)


def for_any_path(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether it holds for any of the paths that are stepped together.

    Which those are depends on the back end, so the answer may serve only to skip work that would change nothing.
    """
    return jax.lax.pmax(condition, PATH_AXIS)


def _checkpointed(
    length: int, first: ArrayLike, last: ArrayLike, turn: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """A loop whose gradient keeps the state of each turn, or of a long one about twice the root of their number."""

    @jax.checkpoint
    def turn_if_due(carry: Carry, pair: Array) -> tuple[Carry, None]:
        return choose((first <= pair) & (pair < last), turn(jnp.minimum(pair, last - 1), carry), carry), None

    if length <= _MOST_KEPT:
        return jax.lax.scan(turn_if_due, carry, np.arange(length, dtype=np.int32))[0]
    stride = math.isqrt(length)
    pairs = np.arange(-(-length // stride) * stride, dtype=np.int32).reshape(-1, stride)
    return jax.lax.scan(jax.checkpoint(lambda carry, pairs: jax.lax.scan(turn_if_due, carry, pairs)), carry, pairs)[0]
