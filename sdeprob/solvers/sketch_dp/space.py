"""Features on a range of returns: their Bellman matrices, their value readout, and imputing a law from them."""

from functools import cached_property

import numpy as np
import scipy
from scipy import sparse

from sdeprob.laws.empirical import from_masses
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.mesh import Grading
from sdeprob.pde.ranges import Range
from sdeprob.solvers.sketch_dp.features import Features, Indicators, Polynomials, Spacer

_POINTS = 6  # of regression, between two knots
_RIDGE = 1e-6  # relative to the largest singular value
_SMOOTHING = 2e-3  # among laws with nearly the same sketch, imputation takes the smoothest
_BLOCK = 2**21  # numbers at a time


class SketchSpace:
    """The regression matches the slopes of features rather than their values.

    `f ↦ f(r + γ·)` shrinks `∫ f'²` by γ, so the fitted matrices contract however short the step is.
    Matched by value they do not, and spurious modes grow as the step shrinks.
    """

    def __init__(self, features: Features, spacer: Spacer):
        self.features = features._placed(spacer)
        self._knots = self.features._knots(spacer)
        self._z = _subdivided(self._knots, _POINTS)
        self._samples = self._sampled(self._z)
        count = len(self._samples)
        weights = np.diff(self._z) ** -0.5
        if isinstance(self.features, Indicators):
            self._design = weights[:, None] * (np.eye(count) - weights**2 / (weights**2).sum())
        else:
            self._design = sparse.diags_array([-weights, weights], offsets=[0, 1], shape=(count - 1, count))
        design = self._design @ self._samples[:, 1:]
        norms = np.linalg.norm(design, axis=0)
        norms = np.maximum(norms, 0 if isinstance(self.features, Polynomials) else 1e-3 * np.median(norms)) + 1e-100
        left, singular, right = np.linalg.svd(design / norms, full_matrices=False)
        kept = singular > singular[0] * (1e-14 if isinstance(self.features, Polynomials) else _RIDGE)
        self._whitening = (right[kept] / singular[kept, None] / norms).T
        slopes = self._whitening @ (left[:, kept].T @ self._design)
        self._fit = np.r_[1 / count - self._samples[:, 1:].mean(0)[None] @ slopes, slopes]

    @property
    def size(self) -> int:
        return self._samples.shape[1]

    @cached_property
    def readout(self) -> np.ndarray:
        """The mean return is this times the embedding."""
        z = self._z if len(self._z) == len(self._samples) else (self._z[1:] + self._z[:-1]) / 2
        return self._fit @ (z - z[0]) + z[0] * np.eye(self.size)[0]

    def at(self, z: np.ndarray) -> np.ndarray:
        return self.features(self._clipped(z))

    def embedded(self, laws: QuantileFunction) -> np.ndarray:
        return np.einsum("lc,lcf->lf", laws.mass, self.at(laws.middle))

    def matrices(self, gain: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, float]:
        """For each pair, the `B` with `φ(gain + factor z) ≈ B φ(z)`; and the largest residual."""
        pairs, index = np.unique(np.c_[gain, factor], axis=0, return_inverse=True)
        fitted = [self._regressed(self._moved(*block.T)) for block in self._blocks(pairs)]
        return np.concatenate([matrices for matrices, _ in fitted])[index], max(error for _, error in fitted)

    def expected_matrix(self, gains: np.ndarray, chances: np.ndarray, factor: float) -> tuple[np.ndarray, float]:
        """The mean of `B` over a random gain, and its largest residual."""
        blocks = self._blocks(np.c_[gains, chances])
        moved = sum(np.tensordot(block[:, 1], self._moved(block[:, 0], np.array([factor])), 1) for block in blocks)
        matrices, error = self._regressed(np.asarray(moved)[None])
        return matrices[0], error

    def imputed(self, embeddings: np.ndarray) -> QuantileFunction:
        """For each row, the law on fixed cells whose sketch is nearest in the Cramér distance."""
        edges, system, scale = self._imputation
        goal = np.zeros(len(system))
        masses = np.empty((len(embeddings), len(edges) - 1))
        for row, embedding in enumerate(embeddings):
            goal[: 1 + self._whitening.shape[1]] = np.r_[1e3, embedding[1:] @ self._whitening / scale]
            masses[row] = scipy.optimize.nnls(system, goal, maxiter=50 * len(edges))[0]
        masses[~masses.any(-1)] = 1  # sweeps that diverged, whose error says so
        return from_masses(masses, edges)

    @cached_property
    def _imputation(self) -> tuple[np.ndarray, np.ndarray, float]:
        edges = _subdivided(self._knots, 2 if len(self._knots) > 64 else 3)
        widths = np.diff(edges)
        (points, weights) = np.polynomial.legendre.leggauss(7)
        averages = weights / 2 @ self.features(edges[:-1, None] + widths[:, None] * (1 + points) / 2)
        scale = np.median(widths) ** 0.5
        between = np.sqrt(widths[1:] * widths[:-1])
        roughness = np.diff(np.diag(1 / widths), axis=0) * between[:, None] ** 1.5
        smoothing = _SMOOTHING * (0.01 if isinstance(self.features, Polynomials) else 1)
        system = np.r_[(averages[:, 1:] @ self._whitening).T, smoothing * roughness] / scale
        return edges, np.r_[np.full((1, len(widths)), 1e3), system], scale

    def _clipped(self, z: np.ndarray) -> np.ndarray:
        return z if isinstance(self.features, Polynomials) else np.clip(z, self._z[0], self._z[-1])

    def _sampled(self, z: np.ndarray) -> np.ndarray:
        return self.features._averages(z) if isinstance(self.features, Indicators) else self.at(z)

    def _moved(self, gain: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return self._sampled(gain[:, None] + factor[:, None] * self._z)

    def _regressed(self, moved: np.ndarray) -> tuple[np.ndarray, float]:
        # Fitting the change leaves the ridge nothing to shrink when the step is short.
        change = moved - self._samples
        coefficients = self._fit @ change
        residual = abs(self._samples @ coefficients - change) / np.maximum(abs(self._samples).max(0), 1)
        return np.eye(self.size) + coefficients.swapaxes(1, 2), float(residual.max())

    def _blocks(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(rows, min(len(rows) * self._samples.size // _BLOCK + 1, len(rows)))


def _subdivided(knots: np.ndarray, parts: int) -> np.ndarray:
    return np.interp(np.arange(parts * (len(knots) - 1) + 1) / parts, np.arange(len(knots)), knots)


# MERGED:
# What the solvers that work on sketches share.


_STEEPEST = 10


def focused(span: Range, laws: QuantileFunction) -> Range:
    """The range, with more than half of its anchors moved to where these laws have their mass."""
    knots = span.grading.nodes(span.low, span.high, 129)
    masses = np.diff(laws.cdf(laws.for_each_law(knots)))
    shares = np.sqrt((masses / np.maximum(laws.scale(), 1e-9 * np.ptp(knots))[:, None]).sum(0) * np.diff(knots))
    return span._replace(grading=Grading.sharing(knots, shares / (shares.sum() or 1) + 0.6 / len(shares), _STEEPEST))
