"""The sweep over a finite set of states, in JAX, and how the methods judge that their sweeps have settled.

A sweep is `U(x) ← B(x) (Σ P(x, x') U(x') + ended(x))`. Here `P` is the transition matrix of one step, `B(x)` is the
Bellman matrix of that step's gain and discount, and `ended(x)` is what the paths that end in the step contribute.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.solution import ErrorSource

SETTLED = 2e-5  # the distance from the fixed point, by `relative_change`, at which the sweeps of an SDE stop

_SWEEPS = ErrorSource("sweeps")
_ERROR_PER_DISTANCE = 10  # the error of a law, over the distance of its embedding from the fixed point
_SERIES_TERMS = 4  # of the exponential of the jumps

Embeddings = Float[Array, "state feature"]


class JumpSeries(NamedTuple):
    """The jumps that pay, over half a step. They act on the embeddings as `exp(J)`, where

        (J U)(x) = Σₖ Σₓ' linksₖ(x, x') Bₖ U(x') - leaving(x) U(x).

    Each term `k` moves the state and, independently, pays an amount. The half step is divided into parts so short that
    a few terms of Taylor's series give the exponential of each.

    Attributes:
        links: The rates of jumping from node to node, for one term after another, times the length of a part.
        matrices: The mean Bellman matrix `Bₖ` of what each term pays.
        leaving: The total rate of these jumps from each node, times the length of a part.
        parts: The number of parts.
    """

    links: Float[Array, "node term*node"]
    matrices: Float[Array, "term feature feature"]
    leaving: Float[Array, " node"]
    parts: int | Int[jax.Array, ""]

    def __call__(self, embeddings: Embeddings) -> Embeddings:
        """Returns the embeddings half a step earlier, if nothing happened but these jumps."""

        def across_one_part(_: jax.Array, later: jax.Array) -> jax.Array:
            total = later
            for order in range(_SERIES_TERMS, 0, -1):  # by Horner's rule
                total = later + self._generated(total) / order
            return total

        return jax.lax.fori_loop(0, self.parts, across_one_part, jnp.asarray(embeddings))

    def _generated(self, embeddings: Embeddings) -> Embeddings:
        """Returns `J U`."""
        # The axes `[term, node, feature]` become `[term * node, feature]`, to match the columns of `links`.
        after_payment = jnp.einsum("tij,nj->tni", self.matrices, embeddings).reshape(-1, embeddings.shape[-1])
        return self.links @ after_payment - self.leaving[:, None] * embeddings


class SketchBackup(NamedTuple):
    """The Bellman operator on the embeddings of a finite set of states. Calling it is one sweep.

    Attributes:
        matrices: Each state's Bellman matrix.
        transition: The chance of each move in one step. What a row lacks of 1 is the chance of ending.
        ended: For each state, the chance of ending times the embedding of what is then paid.
        jumps: The jumps that pay, which act for half a step on each side of the move.
    """

    matrices: Float[Array, "state feature feature"]
    transition: Float[Array, "state state"]
    ended: Embeddings
    jumps: JumpSeries | None = None

    def __call__(self, embeddings: Embeddings) -> Embeddings:
        """Returns the embeddings one step earlier."""
        if self.jumps is None:
            moved = self.transition @ embeddings + self.ended
        else:
            moved = self.jumps(self.transition @ self.jumps(embeddings) + self.ended)
        return applied(self.matrices, moved)

    def repeated(self, sweeps: int) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function that does so many sweeps in one compiled call. The arrays go to the device only once."""
        on_the_device = jax.device_put(self)
        return lambda embeddings: np.asarray(swept(on_the_device, embeddings, sweeps))


@jit
def swept(backup: SketchBackup, embeddings: Embeddings, sweeps: Int[jax.Array, ""]) -> Embeddings:
    """Returns the embeddings after so many sweeps."""
    return jax.lax.fori_loop(0, sweeps, lambda _, later: backup(later), jnp.asarray(embeddings))


def applied(matrices: Float[Array, "state feature feature"], embeddings: Embeddings) -> Embeddings:
    """Returns `B(x) U(x)` for each state `x`."""
    return (matrices * embeddings[:, None, :]).sum(-1)


def relative_change(embeddings: np.ndarray, before: np.ndarray) -> float:
    """Returns the largest change of any feature at any state, by which sweeps judge whether they have settled.

    A feature whose values exceed 1, such as a power of the return, has its change divided by its largest value.
    """
    feature_sizes = np.maximum(abs(embeddings).max(0), 1)
    return float((abs(embeddings - before) / feature_sizes).max())


def errors_of_stopping(distance: float) -> dict[ErrorSource, float]:
    """Returns the error of sweeps that stopped so far from their fixed point. It is infinite if they diverged.

    Features range over about 1, so a distance of 1 or more, or NaN, counts as divergence.
    """
    return {_SWEEPS: _ERROR_PER_DISTANCE * distance if distance < 1 else np.inf}


def zeroed_if_diverged(values: Array) -> np.ndarray:
    """Returns the values with 0 for any that are not finite, so that a solve which diverged still gives some law.

    Imputation would otherwise raise an error. The divergence is reported through the solve's errors.
    """
    return np.nan_to_num(values, posinf=0, neginf=0)
