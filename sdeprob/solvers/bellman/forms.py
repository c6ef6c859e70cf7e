"""What the flows and Sketch-DP share: two forms, and the choice between them."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal

from sdeprob._runtime.arrays import Array, whole_number
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import BuiltIn, Estimator
from sdeprob.accuracy.sizes import Size
from sdeprob.accuracy.solution import Task
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.problem.problem import FullProblem
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator
from sdeprob.solvers.bellman.generator.operator import Representation
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis, Shapes
from sdeprob.solvers.bellman.generator.solution import Level
from sdeprob.solvers.bellman.nodes import Nodes
from sdeprob.solvers.bellman.transitions.estimator import ScatteredTransitionEstimator
from sdeprob.solvers.bellman.transitions.operator import Transitioning, TransitionPlan


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class BellmanSolver(BuiltIn):
    form: Literal["generator", "transitions"] | None = None
    basis: int | None = None
    nodes: int | None = None
    steps: int | None = None

    takes = MARKOV
    _transition_plan: ClassVar[TransitionPlan]
    _representation_sweeps: ClassVar[int]  # in a step in time

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(whole_number, "basis")
        if self.form not in (None, "generator", "transitions"):
            raise ValueError(f"form must be 'generator' or 'transitions', or be left out; got {self.form!r}.")

    def _estimator(self, task: Task) -> Estimator | None:
        if task.is_chain:
            return None
        if self.form == "generator" or not (self.form or self.nodes or self.steps):
            estimator = GeneratorEstimator(dataclasses.replace(self, form="generator"), task)
            if self.form or not estimator.unsupported():
                return estimator
        given = dataclasses.replace(self, form="transitions")
        problem = task.problem
        fits_a_mesh = self.basis is None and problem.dimension <= (1 if problem.jumps else 2)
        return self._on_a_mesh(given, task) if fits_a_mesh else ScatteredTransitionEstimator(given, task)

    @staticmethod
    @abc.abstractmethod
    def _on_a_mesh(given: Any, task: Task) -> Estimator: ...

    @abc.abstractmethod
    def _transition_size(self) -> Size:
        """That of the particles or the features, on scattered states."""

    @abc.abstractmethod
    def _on_transitions(self, setting: Transitioning, typical: QuantileFunction) -> tuple[Any, Any, Any]:
        """A function from states to their laws; errors that no coarser level would show; and diagnostics."""

    @abc.abstractmethod
    def _generator_sizes(self) -> tuple[Size, Size]:
        """That of the particles or the features, and that of the steps towards a stationary law."""

    @abc.abstractmethod
    def _representation(self) -> Representation: ...

    @abc.abstractmethod
    def _move_seconds(self, nodes: int, functions: int, motions: int) -> float: ...

    @abc.abstractmethod
    def _generator_diagnostics(
        self, problem: FullProblem, functions: ShapeBasis, nodes: Nodes, level: Level, shapes: Shapes
    ) -> Any: ...

    def _unsupported_by_generator(self) -> str | None:
        return None

    def _exported_particles(self, law: QuantileFunction) -> Array | None:
        return None
