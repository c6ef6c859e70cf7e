"""The sweep `U(x) ← B(x) (Σ P(x, x') U(x') + ended(x))`, in JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit


class JumpSeries(NamedTuple):
    """The jumps that pay, over a part of half a step: `U ← exp(J) U`, by its series."""

    links: Array  # [node, term * node]
    matrices: Array  # [term, feature, feature]
    leaving: Array
    parts: Array

    def __call__(self, embeddings: Array) -> Array:
        def part(_: Array, first: Array) -> Array:
            total = first
            for order in range(4, 0, -1):
                paid = jnp.einsum("tij,nj->tni", self.matrices, total).reshape(-1, total.shape[-1])
                total = first + (self.links @ paid - self.leaving[:, None] * total) / order
            return total

        return jax.lax.fori_loop(0, self.parts, part, jnp.asarray(embeddings))


class Backup(NamedTuple):
    matrices: Array  # [state, feature, feature]
    transition: Array
    ended: Array  # the chance of ending, times the embedding of what is then paid
    jumps: JumpSeries | None = None

    def __call__(self, embeddings: Array) -> Array:
        jump = self.jumps or (lambda embeddings: embeddings)
        return applied(self.matrices, jump(self.transition @ jump(embeddings) + self.ended))

    def repeated(self, sweeps: int) -> Callable[[np.ndarray], np.ndarray]:
        backup = jax.device_put(self)
        return lambda embeddings: np.asarray(swept(backup, embeddings, sweeps))


def applied(matrices: Array, embeddings: Array) -> Array:
    return (matrices * embeddings[:, None, :]).sum(-1)


def relative_change(embeddings: np.ndarray, before: np.ndarray) -> float:
    return float((abs(embeddings - before) / np.maximum(abs(embeddings).max(0), 1)).max())


@jit
def swept(backup: Backup, embeddings: Array, sweeps: Array) -> Array:
    return jax.lax.fori_loop(0, sweeps, lambda _, values: backup(values), jnp.asarray(embeddings))
