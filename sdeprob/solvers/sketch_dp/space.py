"""Features that are placed on a range of returns, with the three linear maps that Sketch-DP needs of them.

- The Bellman matrix of a gain and a discount factor is the `B` with `φ(gain + factor z) ≈ B φ(z)`.
- The readout is the vector `w` with `z ≈ w·φ(z)`, so that the mean return is `w·U`.
- Imputation finds a law whose sketch is nearest to `U`.

The first two come from one regression on a fine grid of returns. It matches the slopes of functions rather than their
values, and so is least squares in the norm `∫ f'² dz`. The map `f ↦ f(r + γ·)` shrinks that by `γ`, so the fitted
matrices contract however short the step is. Matched by value they do not, and spurious modes grow as the step shrinks.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float
from scipy import sparse

from sdeprob._runtime.arrays import Array
from sdeprob.accuracy.sizes import Size
from sdeprob.laws.empirical import from_masses
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.mesh import Grading
from sdeprob.pde.ranges import Range
from sdeprob.solvers.sketch_dp.features import MANY_KNOTS, Features, Indicators, Polynomials, Spacer

STEEPEST_GRADING = 10  # the greatest slope of the anchors' spacing, as in `Grading.sharing`

_POINTS_PER_KNOT = 6  # of the regression's grid
_LEAST_SINGULAR_VALUE = 1e-6  # as a share of the largest; the regression drops the directions below it
_LEAST_NORM = 1e-3  # of the median one; a feature that is flatter than this on the range is not scaled up further
_NUMBERS_AT_ONCE = 2**21  # of features on the grid, over all the matrices that are fitted together

_SMOOTHING = 2e-3  # the weight of roughness: among laws with nearly the same sketch, imputation takes the smoothest
_MASS_WEIGHT = 1e3  # that of the equation which makes the masses sum to 1
_QUADRATURE_NODES = 7  # of the Gauss-Legendre rule for a feature's mean over a cell

_TRIAL_STARTS = 16  # at most, whose laws decide where the anchors go
_EVEN_SHARE = 0.6  # the anchors that keep their old grading, for each one that `focused` moves to the laws


class _Imputation(NamedTuple):
    """The least-squares problem `system @ masses ≈ goal`, whose unknowns are the masses of some fixed cells.

    Attributes:
        edges: The returns between which the cells lie.
        system: Its first row sums the masses. The next rows give their whitened sketch, and the rest their roughness.
        scale: What all rows but the first were divided by, so that they do not depend on the return's units.
    """

    edges: Float[np.ndarray, " cell+1"]
    system: Float[np.ndarray, "equation cell"]
    scale: float


class SketchSpace:
    """A family of features, placed on the spacer's range of returns, and the regression on them.

    Attributes:
        features: The placed features.
    """

    def __init__(self, family: Features, spacer: Spacer):
        self.features = family._placed(spacer)
        self._knots = self.features._knots(spacer)
        self._grid = _subdivided(self._knots, _POINTS_PER_KNOT)
        self._samples = self._sampled(self._grid)  # `[sample, feature]`

        # The features but the constant are fitted to a function's slope. The constant then matches its mean value.
        to_slopes = self._slope_operator()
        self._whitening, orthonormal_slopes = self._orthonormalised(to_slopes @ self._samples[:, 1:])
        varying = self._whitening @ (orthonormal_slopes.T @ to_slopes)
        constant = 1 / len(self._samples) - self._samples[:, 1:].mean(0)[None] @ varying
        self._fit = np.r_[constant, varying]  # takes a function's samples to its coefficients on the features

    @classmethod
    def on(cls, span: Range, family: Features, count: int) -> "SketchSpace":
        """Returns the space of so many features of the family, which follow the grading of this range."""
        return cls(family._resized(count), partial(span.grading.nodes, span.low, span.high))

    @property
    def size(self) -> int:
        """The length of an embedding, which counts the constant feature."""
        return self._samples.shape[1]

    def at(self, z: Float[Array, "..."]) -> Float[np.ndarray, "... feature"]:
        """Returns `φ(z)`, which is the embedding of the certain return `z`.

        A return beyond the range counts as its nearer end, since the regression has not seen it. Polynomials are exact
        everywhere, and so are not clipped.
        """
        if not isinstance(self.features, Polynomials):
            z = np.clip(z, self._grid[0], self._grid[-1])
        return self.features(z)

    def embedded(self, laws: QuantileFunction) -> Float[np.ndarray, "law feature"]:
        """Returns `E φ(G)` for each law, with each cell's mass taken to lie at its middle."""
        return np.einsum("lc,lcf->lf", laws.mass, self.at(laws.middle))

    @cached_property
    def readout(self) -> Float[np.ndarray, " feature"]:
        """The coefficients of `z` itself on the features, so that the mean return is `embedding @ readout`."""
        z = self._grid
        if isinstance(self.features, Indicators):  # whose samples are of cells
            z = (z[1:] + z[:-1]) / 2
        # The lowest return goes straight to the constant feature, which keeps digits when the range is far from 0.
        return self._fit @ (z - z[0]) + z[0] * np.eye(self.size)[0]

    def matrices(
        self, gains: Float[np.ndarray, " step"], factors: Float[np.ndarray, " step"]
    ) -> tuple[Float[np.ndarray, "step feature feature"], float]:
        """Returns for each step the `B` with `φ(gain + factor z) ≈ B φ(z)`, and the largest residual of them all."""
        # Many states share one gain and one factor, and each distinct pair is fitted once.
        distinct, row_of_step = np.unique(np.c_[gains, factors], axis=0, return_inverse=True)
        fits = [self._regressed(self._after_step(block[:, 0], block[:, 1])) for block in self._in_blocks(distinct)]
        matrices, residuals = zip(*fits, strict=True)
        return np.concatenate(matrices)[row_of_step], max(residuals)

    def expected_matrix(
        self, gains: Float[np.ndarray, " outcome"], chances: Float[np.ndarray, " outcome"], factor: float
    ) -> tuple[Float[np.ndarray, "feature feature"], float]:
        """Returns the mean of `B` over a random gain, and its largest residual.

        Regression is linear, so one fit to the mean of the features after the step is enough.
        """
        mean_after_step = np.zeros_like(self._samples)
        for block in self._in_blocks(np.c_[gains, chances]):
            block_gains, block_chances = block.T
            mean_after_step += np.tensordot(block_chances, self._after_step(block_gains, np.array([factor])), 1)
        [matrix], residual = self._regressed(mean_after_step[None])
        return matrix, residual

    def imputed(self, embeddings: Float[np.ndarray, "law feature"]) -> QuantileFunction:
        """Returns, for each embedding, the law on fixed cells whose sketch is nearest, by non-negative least squares.

        Sketches are compared on features that are orthonormal in `∫ f'² dz`. That is the Cramér distance between the
        laws, as far as the features can see it.
        """
        edges, system, scale = self._imputation
        sketch_rows = slice(1, 1 + self._whitening.shape[1])
        goal = np.zeros(len(system))
        goal[0] = _MASS_WEIGHT
        masses = np.empty((len(embeddings), len(edges) - 1))
        for row, embedding in enumerate(embeddings):
            goal[sketch_rows] = embedding[1:] @ self._whitening / scale
            masses[row], _ = scipy.optimize.nnls(system, goal, maxiter=50 * len(edges))
        masses[~masses.any(-1)] = 1  # sweeps that diverged may fit no mass at all; their error reports that
        return from_masses(masses, edges)

    @cached_property
    def _imputation(self) -> _Imputation:
        """The least-squares problem that `imputed` solves. It has two or three cells for each knot."""
        edges = _subdivided(self._knots, 2 if len(self._knots) > MANY_KNOTS else 3)
        widths = np.diff(edges)
        nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
        # These are the features' means over each cell, with the axes `(cell, feature)`. The rule's weights sum to 2.
        cell_embeddings = weights / 2 @ self.features(edges[:-1, None] + widths[:, None] * (1 + nodes) / 2)
        sketch_rows = (cell_embeddings[:, 1:] @ self._whitening).T

        # Roughness is the step in the density between two cells. The power of their width gives it a sketch's units.
        density_steps = np.diff(np.diag(1 / widths), axis=0)
        roughness_rows = density_steps * np.sqrt(widths[1:] * widths[:-1])[:, None] ** 1.5
        # The sketch of polynomials holds exact moments, so roughness is allowed to move it far less.
        smoothing = _SMOOTHING * (0.01 if isinstance(self.features, Polynomials) else 1)

        # Both kinds of row have the units of the root of a return. `nnls` takes no constraint on the sum of the masses,
        # so that is an equation with a large weight.
        scale = np.median(widths) ** 0.5
        mass_row = np.full((1, len(widths)), _MASS_WEIGHT)
        return _Imputation(edges, np.r_[mass_row, np.r_[sketch_rows, smoothing * roughness_rows] / scale], scale)

    def _slope_operator(self) -> np.ndarray | sparse.sparray:
        """Returns the matrix `D` for which `|D f|²` is `∫ f'² dz`, given the samples `f` of a function.

        Indicators have no slope. For them it gives each cell's value less the mean of all, weighted by `1 / width`.
        """
        count = len(self._samples)
        weights = np.diff(self._grid) ** -0.5
        if isinstance(self.features, Indicators):
            return weights[:, None] * (np.eye(count) - weights**2 / (weights**2).sum())
        return sparse.diags_array([-weights, weights], offsets=[0, 1], shape=(count - 1, count))

    def _orthonormalised(
        self, slopes: Float[np.ndarray, "cell varying"]
    ) -> tuple[Float[np.ndarray, "varying rank"], Float[np.ndarray, "cell rank"]]:
        """Returns a matrix `W` for which the columns of `slopes @ W` are orthonormal, and that product.

        It scales each feature to norm 1, and drops the combinations of features that are then almost 0. Powers of `z`
        differ vastly in size and are all needed, so they are cut only at rounding.

        `slopes` has a column for each feature but the constant, whose slope is 0. Neighbouring features are nearly
        dependent, so a fit on all their combinations would have huge coefficients that cancel.
        """
        is_exact = isinstance(self.features, Polynomials)
        norms = np.linalg.norm(slopes, axis=0)
        # A feature that is anchored far outside the range is almost flat on it, and scaling would magnify its rounding.
        least_norm = 0 if is_exact else _LEAST_NORM * np.median(norms)
        norms = np.maximum(norms, least_norm) + 1e-100  # which is never 0
        left, singular_values, right = np.linalg.svd(slopes / norms, full_matrices=False)
        is_kept = singular_values > singular_values[0] * (1e-14 if is_exact else _LEAST_SINGULAR_VALUE)
        whitening = (right[is_kept] / singular_values[is_kept, None] / norms).T
        return whitening, left[:, is_kept]

    def _sampled(self, grid: Float[np.ndarray, "... point"]) -> Float[np.ndarray, "... sample feature"]:
        """Returns the features at the points of a grid of returns, or for indicators their means between the points."""
        return self.features._averages(grid) if isinstance(self.features, Indicators) else self.at(grid)

    def _after_step(
        self, gains: Float[np.ndarray, " step"], factors: Float[np.ndarray, " #step"]
    ) -> Float[np.ndarray, "step sample feature"]:
        """Returns the samples of `φ(gain + factor z)` over the regression's grid of `z`, for each step."""
        return self._sampled(gains[:, None] + factors[:, None] * self._grid)

    def _regressed(
        self, after_step: Float[np.ndarray, "step sample feature"]
    ) -> tuple[Float[np.ndarray, "step feature feature"], float]:
        """Returns the matrix that best takes the features to these samples, for each step, and the largest residual."""
        # Only the change is fitted. So a short step's matrix is near the identity, whatever directions are dropped.
        change = after_step - self._samples
        coefficients = self._fit @ change
        # Most features are at most 1 in size. Powers of `z` are not, so their residuals count as a share of it.
        feature_sizes = np.maximum(abs(self._samples).max(0), 1)
        residuals = abs(self._samples @ coefficients - change) / feature_sizes
        return np.eye(self.size) + coefficients.swapaxes(1, 2), float(residuals.max())

    def _in_blocks(self, steps: Float[np.ndarray, "step 2"]) -> list[np.ndarray]:
        """Splits rows that each need a sample of all the features into blocks, so that memory stays bounded."""
        blocks = len(steps) * self._samples.size // _NUMBERS_AT_ONCE + 1
        return np.array_split(steps, min(blocks, len(steps)))


def feature_size(family: Features, *, expects_atoms: bool) -> Size:
    """Returns how the number of features is halved and grown. Smooth ones converge fast, but only on smooth laws.

    The orders and the factors are empirical. `expects_atoms` is for a Markov chain, whose laws are often not smooth.
    """
    if family._IS_SMOOTH and not expects_atoms:
        return Size("features", family._FIRST_COUNT, order=3.0, least=2, factor=0.45, most=family._MOST_COUNT)
    return Size("features", family._FIRST_COUNT, order=1.3, least=2, factor=1.0, most=family._MOST_COUNT)


def imputation_seconds(size: int, laws: int) -> float:
    """Returns the nominal time of imputing so many laws, from embeddings of this size."""
    return 6e-9 * size**3 * laws


def trial_starts(starts: Float[Array, "start d"]) -> Float[np.ndarray, "few d"]:
    """Returns a few evenly spaced starts, whose laws from a trial solve are enough for `focused`."""
    return np.asarray(starts)[:: len(starts) // _TRIAL_STARTS + 1]


def focused(span: Range, laws: QuantileFunction) -> Range:
    """Returns the range, graded so that more than half of its anchors go to where these laws have their mass.

    Those anchors get a density in proportion to the square root of the laws' summed densities, each over its own scale.
    """
    knots = span.grading.nodes(span.low, span.high, 129)
    masses = np.diff(laws.cdf(laws.for_each_law(knots)))
    scales = np.maximum(laws.scale(), 1e-9 * np.ptp(knots))  # an atom at 0 has a scale of 0
    by_mass = np.sqrt((masses / scales[:, None]).sum(0) * np.diff(knots))
    shares = by_mass / (by_mass.sum() or 1) + _EVEN_SHARE / len(by_mass)
    return span._replace(grading=Grading.sharing(knots, shares, STEEPEST_GRADING))


def _subdivided(knots: Float[np.ndarray, " knot"], parts: int) -> Float[np.ndarray, " point"]:
    """Returns the knots, with each interval between two of them divided into so many equal parts.

    For example, `[0, 2, 6]` in 2 parts is `[0, 1, 2, 4, 6]`.
    """
    fractional_indices = np.arange(parts * (len(knots) - 1) + 1) / parts
    return np.interp(fractional_indices, np.arange(len(knots)), knots)
