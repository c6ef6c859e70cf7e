"""Sketch-DP in generator form, which is the limit of a step that shrinks to 0. It simulates no transitions.

For the raw return that limit has spurious modes. So the sketch is `U(x) = E φ(Z)`, of the standardised return
`Z = (G - V) / s`, whose mean `V` and standard deviation `s` have been solved for already. Write `L` for the state's
generator, `σ` for its diffusion, `v = σᵀ∇V / s`, `w = σᵀ∇s / s` and `κ = (|v|² + |w|²) / 2`. Then `U` solves

    ∂U/∂t + L U + (A v + B w)·σᵀ∇U + (|v|² A₂ / 2 + v·w B₂ + |w|² C₂ / 2 - κ B) U = 0.

Five regressed matrices take the place of the Bellman matrix: `φ' ≈ Aφ`, `zφ' ≈ Bφ`, `φ'' ≈ A₂φ`, `zφ'' ≈ B₂φ` and
`z²φ'' ≈ C₂φ`. They are the same for every model.

`bellman/generator/estimator.py` runs it. That expands `U` on a basis of functions of the state, and repeats the *move*
that `Sketches.mover` gives: one implicit step of this equation.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, renewed
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.sizes import Size
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.ranges import accrual
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.generator.estimator import GeneratorRun
from sdeprob.solvers.bellman.generator.operator import GeneratorOperator, Weights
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
        blank_record: A move records nothing for the diagnostics.
    """

    matrices: Float[Array, "5 feature feature"]
    gaussian: Float[Array, " feature"]
    readout: Readout
    sweeps: int = eqx.field(static=True)
    length: float = eqx.field(static=True, default=0.3)

    blank_record: None = None

    def initial(self, mean: Float[Array, " node"], deviation: Float[Array, " node"]) -> Float[Array, "node value"]:
        """Returns what is held at each node before any move, which stands for a Gaussian."""
        return jnp.zeros((len(mean), len(self.gaussian) - 1))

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
        # `projection` has the axes `(function, node)`, and `operator.rate` is `κ`.
        values, projection, generated, slopes, v, w = operator
        # These multiply `U` itself, in the terms of `A`, `B`, `A₂`, `B₂` and `C₂`.
        coefficients = jnp.stack(
            [0 * operator.rate, -operator.rate, (v * v).sum(1) / 2, (v * w).sum(1), (w * w).sum(1) / 2]
        )
        along_v = (slopes * v[..., None]).sum(1)  # `v·σᵀ∇` of each function at each node
        along_w = (slopes * w[..., None]).sum(1)
        at_nodes = (coefficients[..., None] * values).at[0].add(along_v).at[1].add(along_w)
        state_terms = projection @ at_nodes  # the five `T`
        # `generated` holds `L + w·σᵀ∇`, whose second part belongs to the equation of the quantiles and not to this one.
        generator = projection @ (generated - along_w)

        # The Gaussian's embedding is not held, so the terms that act on it are a constant source.
        source = (coefficients @ projection.T).T @ (self.gaussian @ self.matrices)[:, 1:]
        # Nor is the constant feature held, whose mean is always 1.
        matrices = self.matrices[:, 1:, 1:]
        node_weights = projection.T @ projection.sum(1)
        mean_matrix = jnp.tensordot(coefficients @ node_weights, matrices, 1)
        implicit_step = length * jnp.linalg.inv(jnp.eye(len(mean_matrix)) - length * mean_matrix)

        def move(weights: Weights, drift: Weights | None) -> tuple[Weights, None]:
            velocity = generator @ weights + (state_terms @ weights @ matrices).sum(0) + source
            if drift is not None:
                velocity = velocity + drift
            return velocity @ implicit_step, None

        return move


@lru_cache(32)
def _sketches_of(family: Features, sweeps: int) -> Sketches:
    """Returns the five matrices and the readout of a family, by weighted least squares on a fine grid of `z`.

    The features are made orthonormal under the regression's weights, so that each fit is a plain projection. The
    weights fall exponentially, and so more slowly than a Gaussian's density, which keeps heavier tails in the fit.
    """
    edges = _spaced_about_zero(_GRID_REACH, _CELLS + 1)
    z = (edges[1:] + edges[:-1]) / 2
    weights = np.diff(edges) / np.cosh(_WEIGHT_DECAY * z)
    weights /= weights.sum()
    features, first, second = _orthonormal_features(family, z, weights)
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
    return Sketches(matrices, gaussian, readout, sweeps)


def _orthonormal_features(
    family: Features, z: Float[np.ndarray, " point"], weights: Float[np.ndarray, " point"]
) -> Float[np.ndarray, "3 point feature"]:
    """Returns features that are orthonormal under these weights, and their first and second derivatives, at `z`.

    The first is the constant. The others span the family, and also `z` and `z²`, which keeps two moments exact.
    """
    placed = family._placed(partial(_spaced_about_zero, _ANCHOR_REACH))

    def raw_features(z: np.ndarray) -> np.ndarray:
        # Column 0 of a placed family is the constant, which is added again below.
        return np.c_[z, z**2, placed(z)[:, 1:]]

    # Centring makes them orthogonal to the constant. Neighbouring features are nearly dependent, so the whitening
    # drops the combinations that are almost 0, and the result may have fewer features than the family.
    centred = raw_features(z) - weights @ raw_features(z)
    _, singular_values, right = np.linalg.svd(np.sqrt(weights)[:, None] * centred, full_matrices=False)
    is_kept = singular_values > _LEAST_SINGULAR_VALUE * singular_values[0]
    whitening = (right.T / singular_values)[:, is_kept]
    features = np.c_[np.ones(len(z)), centred @ whitening]

    # A family gives only its values, so the derivatives are central differences, in which the centring cancels.
    above, here, below = (raw_features(z + shift) @ whitening for shift in (_DIFFERENCE, 0, -_DIFFERENCE))
    of_the_constant = np.zeros(len(z))
    first = np.c_[of_the_constant, (above - below) / (2 * _DIFFERENCE)]
    second = np.c_[of_the_constant, (above - 2 * here + below) / _DIFFERENCE**2]
    return np.array([features, first, second])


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

    def representation(self, count: int) -> Sketches:
        """Returns the matrices and the readout of so many features. They are cached, and serve any precision."""
        return renewed(_sketches_of(self.family._resized(count), self.sweeps))

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int) -> float:
        """Returns the nominal time of one move, on a basis of so many functions. The coefficients are empirical."""
        return 3e-10 * functions * (count * (functions + count) + nodes * functions / 20) + 1e-4

    def diagnostics(self, count: int, run: GeneratorRun) -> Sketch:
        """Returns the sketches at some nodes and the matrices of a short step, restated in the return's own units."""
        states = np.asarray(run.nodes.states[:_SHOWN_STATES])
        quantiles = run.finest.quantiles(values_at(run.functions, states))
        laws = law_through(zeroed_if_diverged(quantiles))
        reward_rates, discount_rates = map(np.asarray, _rates_at(run.problem, states))
        step = np.asarray(_SHOWN_STEP / float(run.nodes.rate))
        gains, factors = accrual(reward_rates, discount_rates, step)
        return restated(self.family._resized(count), states, laws, gains[:, None], factors[:, None])

    def exported_particles(self, count: int, law: QuantileFunction) -> None:
        """Returns `None`, since a sketch has no particles for ArviZ to show."""
        return None


@jit
def _rates_at(
    problem: FullProblem, states: Float[Array, "state d"]
) -> tuple[Float[Array, " state"], Float[Array, " state"]]:
    """Returns the reward rate and the discount rate at each state, at `t0`."""

    def at(x: Array) -> tuple[Array, Array]:
        point = Point(problem.t0, x)
        return problem.reward(point), problem.rate(point)

    return jax.vmap(at)(states)
