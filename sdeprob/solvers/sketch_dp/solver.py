"""Sketch-DP's public face."""

import dataclasses
from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, renewed
from sdeprob._runtime.compiling import jit
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import Size, size
from sdeprob.accuracy.solution import Task
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.marching import SLICES
from sdeprob.pde.ranges import accrual
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.solvers.bellman.forms import BellmanSolver
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis, Shapes
from sdeprob.solvers.bellman.generator.solution import Level, values_at
from sdeprob.solvers.bellman.generator.standardised import law_through
from sdeprob.solvers.bellman.nodes import Nodes
from sdeprob.solvers.bellman.transitions.operator import Transitioning, TransitionPlan
from sdeprob.solvers.sketch_dp.chain import ChainSketchEstimator
from sdeprob.solvers.sketch_dp.diagnostics import Sketch, restated
from sdeprob.solvers.sketch_dp.generator import Sketches, sketches_of
from sdeprob.solvers.sketch_dp.mesh import MeshSketchEstimator
from sdeprob.solvers.sketch_dp.scattered import sketch_through_transitions
from sdeprob.solvers.sketch_dp.space import Sketching

# for diagnostics in generator form; the step is in lifetimes
_SHOWN_STATES = 64
_SHOWN_STEP = 0.1


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchDP(Sketching, BellmanSolver):
    """Dynamic programming on `U(x) = E φ(G(x))`, the means of some features (Wenliang and others, 2024).

    Each sweep is `U(x) ← E[B U(X')]`, where regression gives the `B` with `φ(r + γz) ≈ B φ(z)`. In generator form the
    step is infinitesimal, and the return is standardised. Choose it for a `MarkovChain`; or for many starts in three or
    more dimensions, if the law has no sharp edge.

    Args:
        form: `"generator"` or `"transitions"`. By default the first, wherever it can hold the law and neither
            `nodes` nor `steps` is given.
        basis: The number of functions of the state. With transitions, it replaces a mesh by scattered states.
        nodes: The number of scattered states; on a mesh, that along each axis.
        steps: In time; with no horizon, the sweeps in generator form, and on a mesh the steps in the mean discounted
            life of a path; with transitions on scattered states, the steps within one.
        features: A family from `sp.sketch`, or a number of sigmoids.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.SketchDP()).mean():.1f}")
        0.5
    """

    nodes: int | None = size(48, order=2.2, least=8, factor=0.4)
    steps: int | None = size(2 * SLICES, order=2, factor=0.4)

    _transition_plan = TransitionPlan(seconds=0.0, paths=16)
    _representation_sweeps = 6

    def _estimator(self, task: Task) -> Estimator | None:
        if not task.is_chain:
            return super()._estimator(task)
        if self.form == "generator" or self.basis:
            raise SolverError("A MarkovChain has no generator, and needs no basis: leave out form and basis.")
        return ChainSketchEstimator(self, task)

    @staticmethod
    def _on_a_mesh(given: "SketchDP", task: Task) -> Estimator:
        return MeshSketchEstimator(given, task)

    def _transition_size(self) -> Size:
        return Size("features", self._family._FIRST, 1.5, 2, 0.45)

    def _on_transitions(self, setting: Transitioning, typical: QuantileFunction) -> tuple[Any, Any, Any]:
        paths = self._transition_plan.paths * max(self._family.count, 16)
        return sketch_through_transitions(self._family, paths, self.steps or 1, setting, typical)

    def _unsupported_by_generator(self) -> str | None:
        if self._family._IS_SMOOTH and set(self._family._arguments()) <= {"count"}:
            return None
        return "features must be smooth, and given by their count alone, since they act on a standardised return"

    def _generator_sizes(self) -> tuple[Size, Size]:
        return Size("features", 48, 2, 4, 0.45), Size("steps", 128, 2, 1, 0.7)

    def _representation(self) -> Sketches:
        return renewed(sketches_of(self._family, self._representation_sweeps))

    def _move_seconds(self, nodes: int, functions: int, motions: int) -> float:
        features = self._family.count
        return 3e-10 * functions * (features * (functions + features) + nodes * functions / 20) + 1e-4

    def _generator_diagnostics(
        self, problem: FullProblem, functions: ShapeBasis, nodes: Nodes, level: Level, shapes: Shapes
    ) -> Sketch:
        states = nodes.states[:_SHOWN_STATES]
        laws = law_through(np.nan_to_num(level.quantiles(values_at(functions, states)), posinf=0, neginf=0))
        reward, rate = (np.asarray(one)[:, None] for one in _rates(problem, states))
        return restated(self._family, states, laws, *accrual(reward, rate, np.asarray(_SHOWN_STEP / float(nodes.rate))))


@jit
def _rates(problem: FullProblem, states: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda x: (problem.reward(Point(problem.t0, x)), problem.rate(Point(problem.t0, x))))(states)
