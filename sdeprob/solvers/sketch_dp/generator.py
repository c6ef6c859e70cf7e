"""Sketch-DP in generator form, which is the limit of a step that shrinks to 0. It simulates no transitions.

For the raw return that limit has spurious modes. So the sketch is `U(x) = E φ(Z)`, of the standardised return
`Z = (G - V) / s`, whose mean `V` and standard deviation `s` have been solved for already. Write `L` for the state's
generator, `σ` for its diffusion, `v = σᵀ∇V / s`, `w = σᵀ∇s / s` and `κ = (|v|² + |w|²) / 2`. Then `U` solves

    ∂U/∂t + L U + (A v + B w)·σᵀ∇U + (|v|² A₂ / 2 + v·w B₂ + |w|² C₂ / 2 - κ B) U = 0.

Five regressed matrices take the place of the Bellman matrix: `φ' ≈ Aφ`, `zφ' ≈ Bφ`, `φ'' ≈ A₂φ`, `zφ'' ≈ B₂φ` and
`z²φ'' ≈ C₂φ`. They are the same for every model.

Jumps add `λ E[M(a, b) U' - U - (a A + (a² + b² - 1) B / 2) U]`, where `φ(a + b z) ≈ M(a, b) φ(z)` is the paper's own
Bellman matrix, for the shift `a` and the scale `b` of `bellman/generator/operator.py`. It is interpolated on a lattice.

`bellman/generator/estimator.py` runs it. That expands `U` on a basis of functions of the state, and repeats the *move*
that `Sketches.mover` gives: one implicit step of this equation.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced, namespace, renewed
from sdeprob._runtime.host_or_compiled import solver_of
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob.accuracy.sizes import Size
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.ranges import accrual
from sdeprob.solvers.bellman.generator.estimator import GeneratorRun
from sdeprob.solvers.bellman.generator.operator import MOST_SHIFT, SCALES, GeneratorOperator, StandardisedJumps, Weights
from sdeprob.solvers.bellman.generator.solution import values_at
from sdeprob.solvers.bellman.generator.standardised import Readout, law_through
from sdeprob.solvers.sketch_dp.diagnostics import Sketch, restated
from sdeprob.solvers.sketch_dp.features import Features
from sdeprob.solvers.sketch_dp.sweeps import zeroed_if_diverged

# These are values of `Z`, and so are in standard deviations.
_GRID_REACH = 12.0  # of the regression's grid, to either side of 0
_ANCHOR_REACH = 5.0  # of the features' anchors
_EVEN_REACH = 2.0  # within which both are about evenly spaced
_DIFFERENCE = 1e-3  # the step of the finite differences that give the features' derivatives

_SHIFT_KNOTS = _EVEN_REACH * np.sinh(np.linspace(-1, 1, 57) * np.arcsinh(MOST_SHIFT / _EVEN_REACH))
_SCALE_KNOTS = np.array([SCALES[0], 0.5, 0.75, 1, 1.25, 1.6, 2.1, 2.9, SCALES[1]])
_FORMING_SECONDS = 4e-6  # nominal, for each node's jump, to form the terms that some moves then share
_TERMS_WITH_JUMPS = 16  # the work of a move, over that with no jumps

_CELLS = 800  # of the regression's grid
_CELLS_PER_READING = 4  # the CDF is read at every so many of their edges
_WEIGHT_DECAY = 1.3  # far from 0 the regression's weight falls as `exp(-1.3 |z|)`
_LEAST_SINGULAR_VALUE = 1e-7  # as a share of the largest; combinations of features below it are dropped
_SHOWN_STATES = 64  # in the diagnostics
_SHOWN_STEP = 0.1  # in lifetimes of a path: the step whose Bellman matrices the diagnostics show


class Sketches(eqx.Module):
    """The `ShapeRepresentation` of Sketch-DP. At a state it holds `U` less a Gaussian's, without the constant feature.

    Attributes:
        matrices: `A`, `B`, `A₂`, `B₂` and `C₂`, transposed, since they act on rows of embeddings.
        gaussian: The embedding of the standard Gaussian. The features are orthonormal, and the first is the constant.
        readout: Reads the CDF of `Z` from what is held, linearly.
        sweeps: The number of moves within one step in time.
        length: The length of a move towards a stationary law, in lifetimes of a path.
        lattice: `M(a, b)` at `_SHIFT_KNOTS` and `_SCALE_KNOTS`, transposed, if the model has jumps.
    """

    matrices: Float[Array, "5 feature feature"]
    gaussian: Float[Array, " feature"]
    readout: Readout
    sweeps: int = eqx.field(static=True)
    length: float = eqx.field(static=True, default=0.3)

    lattice: Float[Array, "shift scale feature feature"] | None = None

    def initial(self, mean: Float[Array, " node"], deviation: Float[Array, " node"]) -> Float[Array, "node value"]:
        """Returns what is held at each node before any move, which stands for a Gaussian."""
        return namespace(mean).zeros((len(mean), len(self.gaussian) - 1))

    def mover(
        self, operator: GeneratorOperator, length: Array
    ) -> Callable[[Weights, Weights | None], tuple[Weights, None]]:
        """Returns the function that gives the change in the weights over this length of time, with any further drift.

        On the basis, the equation is a sum of terms `T W M`. `W` holds the weights, `M` is one of the five matrices,
        and `T` acts on the functions of the state. Solving with that whole sum would cost too much. So the move is
        implicit only in the terms with no derivative in the state, with their coefficients averaged over the nodes.

        Those terms are then `W M̄` for one matrix `M̄`, and a move of the length `h` is `ΔW = h F(W) (I - h M̄)⁻¹`, where
        `F(W)` is the whole sum. It is 0 just where `F(W)` is, so the averaging does not change the fixed point.
        """
        xp = namespace(operator)
        terms = self._local_terms(operator)
        if operator.jumps is not None:
            terms = jax.tree.map(
                lambda *both: xp.concatenate(both), terms, self._landing_terms(operator, operator.jumps)
            )
        projection = operator.test
        generator = projection @ operator.generated
        # The Gaussian's embedding is not held, so the terms that act on it are a constant source.
        source = (terms.coefficients @ projection.T).T @ (self.gaussian @ terms.matrices)[:, 1:]
        # Nor is the constant feature held, whose mean is always 1.
        matrices = terms.matrices[:, 1:, 1:]
        node_weights = projection.T @ projection.sum(1)
        mean_matrix = xp.tensordot(terms.coefficients @ node_weights, matrices, 1)
        identity = xp.eye(len(mean_matrix))
        implicit_step = length * solver_of(identity - length * mean_matrix)(identity)
        # These are laid out so that the sum over all the terms takes two products.
        state_terms = terms.state_terms.swapaxes(0, 1).reshape(-1, len(generator))
        stacked_matrices = matrices.reshape(-1, len(identity))

        def move(weights: Weights, drift: Weights | None) -> tuple[Weights, None]:
            through_terms = (state_terms @ weights).reshape(len(weights), -1) @ stacked_matrices
            velocity = generator @ weights + through_terms + source
            if drift is not None:
                velocity = velocity + drift
            return velocity @ implicit_step, None

        return move

    def _local_terms(self, operator: GeneratorOperator) -> "_Terms":
        """Returns the terms of `A`, `B`, `A₂`, `B₂` and `C₂`, and that of the identity, which takes jumps away."""
        xp = namespace(operator)
        v = operator.v
        w = operator.w
        zero = 0 * v[:, 0]
        of_shifts, of_scales, leaving = zero, -(v * v + w * w).sum(1) / 2, zero
        if (jumps := operator.jumps) is not None:
            of_shifts = -(jumps.rates * jumps.shifts).sum(1)
            of_scales = of_scales - (jumps.rates * (jumps.shifts**2 + jumps.scales**2 - 1)).sum(1) / 2
            leaving = -jumps.rates.sum(1)
        coefficients = xp.stack([of_shifts, of_scales, (v * v).sum(1) / 2, (v * w).sum(1), (w * w).sum(1) / 2, leaving])
        at_nodes = [coefficient[:, None] * operator.values for coefficient in coefficients]
        at_nodes[0] = at_nodes[0] + operator.along(v)
        at_nodes[1] = at_nodes[1] + operator.along(w)
        matrices = xp.concatenate([self.matrices, xp.eye(len(self.gaussian))[None]])
        return _Terms(coefficients, operator.test @ xp.stack(at_nodes), matrices)

    def _landing_terms(self, operator: GeneratorOperator, jumps: StandardisedJumps) -> "_Terms":
        """Returns a term for each matrix of the lattice. Unless it is traced, those that no jump reads are left out."""
        assert self.lattice is not None
        by_shift = _cubic_weights(_SHIFT_KNOTS, jumps.shifts) * jumps.rates[..., None]
        by_scale = _cubic_weights(_SCALE_KNOTS, jumps.scales)
        shifts, scales = np.indices(self.lattice.shape[:2]).reshape(2, -1)
        if not is_traced(jumps):
            shifts, scales = np.nonzero(np.tensordot(np.abs(by_shift), np.abs(by_scale), ((0, 1), (0, 1))))
        rates = by_shift[..., shifts] * by_scale[..., scales]  # the axes are `(node, draw, term)`
        at_nodes = rates.swapaxes(1, 2) @ jumps.values
        state_terms = (operator.test @ at_nodes.reshape(len(at_nodes), -1)).reshape(-1, *at_nodes.shape[1:])
        return _Terms(rates.sum(1).T, state_terms.swapaxes(0, 1), self.lattice[shifts, scales])


class _Terms(NamedTuple):
    """Terms `T W M` of the equation. On an embedding that is the same everywhere, `T` acts as its `coefficients`."""

    coefficients: Float[Array, "term node"]
    state_terms: Float[Array, "term function function"]
    matrices: Float[Array, "term feature feature"]


def _cubic_weights(knots: Float[np.ndarray, " knot"], places: Float[Array, " *batch"]) -> Float[Array, "*batch knot"]:
    """Returns each knot's weight in the cubic through the four knots around each place."""
    xp = namespace(places)
    first = xp.clip(xp.searchsorted(knots, places) - 2, 0, len(knots) - 4)
    weights = lagrange_weights([xp.asarray(knots)[first + offset] for offset in range(4)], places)
    offsets = np.arange(len(knots)) - first[..., None]
    return sum((weight[..., None] * (offsets == offset) for offset, weight in enumerate(weights)), xp.zeros(()))


@lru_cache(32)
def _sketches_of(family: Features, sweeps: int, has_jumps: bool) -> Sketches:
    """Returns the five matrices and the readout of a family, by weighted least squares on a fine grid of `z`.

    The features are made orthonormal under the regression's weights, so that each fit is a plain projection. The
    weights fall exponentially, and so more slowly than a Gaussian's density, which keeps heavier tails in the fit.
    """
    edges = _spaced_about_zero(_GRID_REACH, _CELLS + 1)
    z = (edges[1:] + edges[:-1]) / 2
    weights = np.diff(edges) / np.cosh(_WEIGHT_DECAY * z)
    weights /= weights.sum()
    features_at = _orthonormal_features(family, z, weights)
    # A family gives only its values, so the derivatives are central differences.
    above, features, below = (features_at(z + shift) for shift in (_DIFFERENCE, 0, -_DIFFERENCE))
    first = (above - below) / (2 * _DIFFERENCE)
    second = (above - 2 * features + below) / _DIFFERENCE**2
    projection = features.T * weights

    column = z[:, None]
    matrices = projection @ np.array([first, column * first, second, column * second, column**2 * second])
    gaussian_masses = np.diff(edges) * np.exp(-(z**2) / 2)
    gaussian = gaussian_masses @ features / gaussian_masses.sum()

    # The CDF at an edge is the mean of the indicator of the cells below it, which is projected on the features too.
    # The axes are `(feature, edge)`, and the padding is for the first edge, below which there is no cell.
    to_cdf = np.cumsum(np.pad(projection, ((0, 0), (1, 0))), 1)[:, ::_CELLS_PER_READING]
    # What is held is `U` less the Gaussian's, so the Gaussian's own CDF is the offset of this linear map.
    readout = Readout(gaussian @ to_cdf, to_cdf[1:], edges[::_CELLS_PER_READING])
    lattice = None
    if has_jumps:
        lattice = np.array([[projection @ features_at(a + b * z) for b in _SCALE_KNOTS] for a in _SHIFT_KNOTS])
    return Sketches(matrices, gaussian, readout, sweeps, lattice=lattice)


def _orthonormal_features(
    family: Features, z: Float[np.ndarray, " point"], weights: Float[np.ndarray, " point"]
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the function that gives features which are orthonormal under these weights on `z`.

    The first is the constant. The others span the family, and also `z` and `z²`, which keeps two moments exact.
    """
    placed = family._placed(partial(_spaced_about_zero, _ANCHOR_REACH))

    def raw_features(z: np.ndarray) -> np.ndarray:
        # Column 0 of a placed family is the constant, which is added again below.
        return np.c_[z, z**2, placed(z)[:, 1:]]

    # Centring makes them orthogonal to the constant. Neighbouring features are nearly dependent, so the whitening
    # drops the combinations that are almost 0, and the result may have fewer features than the family.
    means = weights @ raw_features(z)
    centred = raw_features(z) - means
    _, singular_values, right = np.linalg.svd(np.sqrt(weights)[:, None] * centred, full_matrices=False)
    is_kept = singular_values > _LEAST_SINGULAR_VALUE * singular_values[0]
    whitening = (right.T / singular_values)[:, is_kept]
    return lambda z: np.c_[np.ones(len(z)), (raw_features(z) - means) @ whitening]


def _spaced_about_zero(reach: float, count: int) -> Float[np.ndarray, " count"]:
    """Returns so many values from `-reach` to `reach`, which are about even near 0 and spread out further away."""
    return _EVEN_REACH * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach / _EVEN_REACH))


class SketchesInGeneratorForm(NamedTuple):
    """The `GeneratorMethod` of Sketch-DP. In its methods, `count` is the number of features.

    Attributes:
        stationary_steps: The number of moves towards a stationary law that is tried first.
        sweeps: The number of moves within one step in time.
    """

    family: Features
    stationary_steps: int = 128
    sweeps: int = 6

    @property
    def size(self) -> Size:
        """How the number of features is halved and grown."""
        return Size("features", first=48, order=2, least=4, factor=0.45, most=self.family._MOST_COUNT)

    def unsupported(self) -> str | None:
        """Returns a reason if the features have no second derivative, or were placed in the return's own units."""
        if self.family._IS_SMOOTH and set(self.family._arguments()) <= {"count"}:
            return None
        return "features must be smooth, and given by their count alone, since they act on a standardised return"

    def representation(self, count: int, has_jumps: bool) -> Sketches:
        """Returns the matrices and the readout of so many features. They are cached, and serve any precision."""
        return renewed(_sketches_of(self.family._resized(count), self.sweeps, has_jumps))

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int, draws: int) -> float:
        """Returns the nominal time of one move, on a basis of so many functions. The coefficients are empirical."""
        terms = _TERMS_WITH_JUMPS if draws else 1
        forming = bool(draws) * _FORMING_SECONDS * nodes * draws / self.sweeps
        return terms * 3e-10 * functions * (count * (functions + count) + nodes * functions / 20) + forming + 4e-4

    def diagnostics(self, count: int, run: GeneratorRun) -> Sketch:
        """Returns the sketches at some nodes and the matrices of a short step, restated in the return's own units."""
        states = np.asarray(run.nodes.states[:_SHOWN_STATES])
        quantiles = run.finest.quantiles(values_at(run.functions, states))
        laws = law_through(zeroed_if_diverged(quantiles))
        tables = run.model.without_jumps(run.model.problem.t0, states)
        step = np.asarray(_SHOWN_STEP / float(run.nodes.rate))
        gains, factors = accrual(tables.reward, tables.discount_rate, step)
        return restated(self.family._resized(count), states, laws, gains[:, None], factors[:, None])

    def exported_particles(self, count: int, law: QuantileFunction) -> None:
        """Returns `None`, since a sketch has no particles for ArviZ to show."""
        return None
