"""Particles in generator form: at each state they follow `dz = (source - κ z) ds + √D dW`, by the flow's own step."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri

from sdeprob._runtime.arrays import Array, divide, renewed
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob.solvers.bellman.generator.operator import SHOWN, GeneratorOperator, Weights
from sdeprob.solvers.bellman.generator.standardised import LEVELS, Readout

_LEAST_GAP = 0.01  # of a Gaussian's


class Cells(NamedTuple):
    """A particle is the mean of a cell of the law. The cells' edges have evenly spaced normal scores.

    Their masses then resolve the tails, and the error falls as the square of their number.
    """

    edges: Float[Array, " gap"]  # the scores between them
    masses: Float[Array, " particle"]
    scores: Float[Array, " particle"]  # the particles of a Gaussian
    entropy: Float[Array, " gap"]  # is `Σ entropy log(gap)`, for which those particles are exactly at rest

    def interpolation(self, scores: np.ndarray, points: int) -> Float[Array, "particle score"]:
        """By polynomials through so many particles, and beyond the outer ones by lines."""
        count = len(self.scores)
        inside = np.clip(scores, *self.scores[[0, -1]])
        first = np.clip(np.searchsorted(self.scores, inside) - points // 2, 0, count - points)
        near = first + np.arange(points)[:, None]
        matrix = np.zeros((count, len(scores)))
        for row, weight in zip(near, lagrange_weights(list(self.scores[near]), inside), strict=True):
            matrix[row, np.arange(len(scores))] = weight
        for end, inner in ((0, 1), (-1, -2)):
            beyond = np.maximum((scores - self.scores[end]) / (self.scores[end] - self.scores[inner]), 0)
            matrix[[end, inner]] += [beyond, -beyond]
        return matrix


@cache
def cells_of(count: int) -> Cells:
    reach = 1.2 + 0.4 * np.log2(count)  # the outer cells then hold about `1 / count²` each
    edges = np.linspace(-reach, reach, count - 1)
    masses = np.diff(ndtr(edges), prepend=0, append=1)
    density = np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
    scores = -np.diff(density, prepend=0, append=0) / masses
    return Cells(edges, masses, scores, density * np.diff(scores))


class Dynamics(NamedTuple):
    source: Float[Array, "node particle"]
    rate: Float[Array, "node 1"]
    temperature: Float[Array, "node gap"]

    def entropy_weight(self, cells: Cells) -> Array:
        return cells.entropy * (self.temperature / 2 + 1e-6 * self.rate) + 1e-15

    def energy(self, z: Array, cells: Cells) -> Array:
        """The free energy, whose Wasserstein gradient flow this is."""
        potential = (self.rate * z / 2 - self.source) * z @ cells.masses
        return potential - (self.entropy_weight(cells) * jnp.log(jnp.diff(z).clip(1e-15))).sum(-1)


# Moves ordered particles, a row for each node, for a time.
GeneratorStep = Callable[[Array, Dynamics, Cells, Array], Array]


class Particles(eqx.Module):
    """The `Representation` of the flows. Its values are scaled, so that their norm is a Wasserstein distance."""

    first: Float[Array, " particle"] | None  # as returns
    step: GeneratorStep = eqx.field(static=True)
    count: int = eqx.field(static=True)
    sweeps: int = eqx.field(static=True)
    length: float = eqx.field(static=True, default=0.2)

    @property
    def cells(self) -> Cells:
        return renewed(cells_of(self.count))

    @property
    def units(self) -> np.ndarray:
        return np.sqrt(self.cells.masses)

    @property
    def readout(self) -> Readout:
        return Readout(ndtri(LEVELS), self.cells.interpolation(ndtri(LEVELS), 4) / self.units[:, None])

    @property
    def blank_record(self) -> Array:
        return jnp.zeros((SHOWN, 2))

    def initial(self, mean: Array, deviation: Array) -> Array:
        if self.first is None:
            return jnp.zeros((len(mean), self.count))
        z = divide(self.first - mean[:, None], jnp.maximum(deviation, deviation.mean() / 4)[:, None])
        return (z - self.cells.scores) * self.units

    def mover(
        self, operator: GeneratorOperator, length: Array
    ) -> Callable[[Weights, Weights | None], tuple[Weights, Any]]:
        cells = self.cells
        between = self.cells.interpolation(self.cells.edges, 2)
        rate = operator.rate[:, None]

        def move(weights: Weights, drift: Weights | None) -> tuple[Weights, Any]:
            weights = weights / self.units
            fitted = cells.scores + operator.values @ weights
            loadings = operator.v[..., None] + operator.w[..., None] * (fitted @ between)[:, None]
            temperature = ((loadings + operator.slopes @ (weights @ between)) ** 2).sum(1)
            z = ordered(fitted, cells)
            source = operator.generated @ weights
            source += 0 if drift is None else operator.values @ (drift / self.units)
            dynamics = Dynamics(source, rate, temperature)
            moved = self.step(z, dynamics, cells, length)
            shown = Dynamics(*(part[:SHOWN] for part in dynamics))
            energies = jnp.stack([shown.energy(one[:SHOWN], cells) for one in (z, moved)], -1)
            return operator.test @ (moved - fitted) * self.units, energies

        return move


def ordered(z: Array, cells: Cells) -> Array:
    """A fit may let particles cross where the law has an edge. They are parted, outwards from the middle."""
    count = len(cells.scores)
    lacking = jnp.maximum(_LEAST_GAP * np.diff(cells.scores) - jnp.diff(z), 0)
    sums = np.triu(np.ones((count - 1, count)), 1)
    return z + lacking @ (sums - (sums @ cells.masses)[:, None])
