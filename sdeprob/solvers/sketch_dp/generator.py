"""A sketch in generator form. `U(x) = E φ(Z)` solves a linear equation, with five regressed Bellman matrices:

    ∂U/∂t + L U + (A v + B w)·σᵀ∇U + (|v|² A₂ / 2 + v·w B₂ + |w|² C₂ / 2 - κ B) U = 0,

where `φ' ≈ Aφ`, `zφ' ≈ Bφ`, `φ'' ≈ A₂φ`, `zφ'' ≈ B₂φ` and `z²φ'' ≈ C₂φ`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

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

# of the regression's grid, and the deviations that it spans to either side
_POINTS = 800
_REACH = 12.0
# the deviations that the features span, and those within which they are evenly spaced
_ANCHORED = 5.0
_CORE = 2.0
_DECAY = 1.3  # of the regression's weight, for each deviation
_DIFFERENCE = 1e-3
_SHOWN_STATES = 64  # in the diagnostics
_SHOWN_STEP = 0.1  # in lifetimes: the step whose Bellman matrices the diagnostics show


class Sketches(eqx.Module):
    """The `Representation` of Sketch-DP. The features are orthonormal, and the first, a constant, is left out."""

    matrices: Float[Array, "5 feature feature"]  # which act from the right
    gaussian: Float[Array, " feature"]
    readout: Readout
    sweeps: int = eqx.field(static=True)
    length: float = eqx.field(static=True, default=0.3)

    blank_record: None = None

    def initial(self, mean: Array, deviation: Array) -> Array:
        return jnp.zeros((len(mean), len(self.gaussian) - 1))

    def mover(
        self, operator: GeneratorOperator, length: Array
    ) -> Callable[[Weights, Weights | None], tuple[Weights, Any]]:
        """The system is a sum of Kronecker products. A move is implicit in the mean of its local terms."""
        values, test, generated, slopes, v, w = operator
        local = jnp.stack([0 * operator.rate, -operator.rate, (v * v).sum(1) / 2, (v * w).sum(1), (w * w).sum(1) / 2])
        tables = local[..., None] * values
        # `generated` already has `w·σᵀ∇`, which belongs to the quantiles' equation and not to this one.
        along_v, along_w = ((slopes * one[..., None]).sum(1) for one in (v, w))
        terms = test @ tables.at[0].add(along_v).at[1].add(along_w)
        plain = test @ (generated - along_w)
        own = self.matrices[:, 1:, 1:]
        forcing = (local @ test.T).T @ (self.gaussian @ self.matrices)[:, 1:]
        typical = jnp.tensordot(local @ (test.T @ test.sum(1)), own, 1)
        implicit = length * jnp.linalg.inv(jnp.eye(len(typical)) - length * typical)

        def move(weights: Weights, drift: Weights | None) -> tuple[Weights, Any]:
            return (
                plain @ weights + (terms @ weights @ own).sum(0) + forcing + (0 if drift is None else drift)
            ) @ implicit, None

        return move


@lru_cache(32)
def sketches_of(family: Features, sweeps: int) -> Sketches:
    """With `z` and `z²` beside the family, the first two moments are exact."""
    edges = _spaced(_POINTS + 1, _REACH)
    z = (edges[1:] + edges[:-1]) / 2
    placed = family._placed(lambda count: _spaced(count, _ANCHORED))
    prior = np.diff(edges) / np.cosh(_DECAY * z)
    prior /= prior.sum()

    def raw(z: np.ndarray) -> np.ndarray:
        return np.c_[z, z**2, placed(z)[:, 1:]]

    centred = raw(z) - prior @ raw(z)
    _, singular, right = np.linalg.svd(np.sqrt(prior)[:, None] * centred, full_matrices=False)
    whitening = (right.T / singular)[:, singular > 1e-7 * singular[0]]
    features = np.c_[np.ones(_POINTS), centred @ whitening]
    up, here, down = (np.pad(raw(z + shift) @ whitening, ((0, 0), (1, 0))) for shift in (_DIFFERENCE, 0, -_DIFFERENCE))
    first = (up - down) / (2 * _DIFFERENCE)
    second = (up - 2 * here + down) / _DIFFERENCE**2
    z = z[:, None]
    matrices = features.T * prior @ np.array([first, z * first, second, z * second, z**2 * second])
    normal = np.diff(edges) * np.exp(-(z[:, 0] ** 2) / 2)
    gaussian = normal @ features / normal.sum()
    # The CDF is the mean of an indicator, which regression writes in the features too.
    cdf = np.cumsum(np.pad(features.T * prior, ((0, 0), (1, 0))), 1)[:, ::4]
    return Sketches(matrices, gaussian, Readout(gaussian @ cdf, cdf[1:], edges[::4]), sweeps)


def _spaced(count: int, reach: float) -> np.ndarray:
    """Closest near 0."""
    return _CORE * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach / _CORE))


class SketchesInGeneratorForm(NamedTuple):
    """The `GeneratorMethod` of Sketch-DP."""

    family: Features
    stationary_steps: int = 128
    sweeps: int = 6

    @property
    def size(self) -> Size:
        return Size("features", 48, 2, 4, 0.45, most=self.family._MOST)

    def unsupported(self) -> str | None:
        if self.family._IS_SMOOTH and set(self.family._arguments()) <= {"count"}:
            return None
        return "features must be smooth, and given by their count alone, since they act on a standardised return"

    def representation(self, count: int) -> Sketches:
        return renewed(sketches_of(self.family._resized(count), self.sweeps))

    def move_seconds(self, count: int, nodes: int, functions: int, motions: int) -> float:
        return 3e-10 * functions * (count * (functions + count) + nodes * functions / 20) + 1e-4

    def diagnostics(self, count: int, run: GeneratorRun) -> Sketch:
        """Returns the sketches at some nodes, restated in the return's own units."""
        states = run.nodes.states[:_SHOWN_STATES]
        laws = law_through(np.nan_to_num(run.finest.quantiles(values_at(run.functions, states)), posinf=0, neginf=0))
        reward, rate = (np.asarray(values)[:, None] for values in _rates(run.problem, states))
        gain, factor = accrual(reward, rate, np.asarray(_SHOWN_STEP / float(run.nodes.rate)))
        return restated(self.family._resized(count), states, laws, gain, factor)

    def exported_particles(self, count: int, law: QuantileFunction) -> None:
        return None


@jit
def _rates(problem: FullProblem, states: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda x: (problem.reward(Point(problem.t0, x)), problem.rate(Point(problem.t0, x))))(states)
