"""Solving a stopping problem again with one of its numbers bumped, for sensitivities.

An exercise boundary that is off by `δ` costs `δ²` in the value, but `δ` in any derivative that is taken with the rule
held fixed. So derivatives come from the best value, or the best rule, of each bumped model.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.sizes import Sizes
from sdeprob.control.stopping.backward_induction import MeshPlan, best_values
from sdeprob.control.stopping.choice import solved_rule, split_key
from sdeprob.control.stopping.problem import StoppingProblem
from sdeprob.control.stopping.regression import regression_seconds
from sdeprob.control.stopping.tables import TableRule
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.stopping import Optimality, StoppingRule, rule_of, with_rule

_FIRST_NODES = {1: 400, 2: 64}  # along each axis, by dimension
_FIRST_STEPS = {1: 64, 2: 32}  # by dimension
_ENDLESS_STRETCH = 4  # the factor on those steps where there is no horizon
_STEPS_PER_DATE = 2  # at least, so that a quarter of the steps still differs from half of them
_RULE_SECONDS = {1: 0.7, 2: 1.5}  # the nominal time of a rule from a grid, by dimension


@dataclasses.dataclass
class BumpedStopping:
    """Solves the stopping problems of models that differ a little from one whose best rule has been found.

    Attributes:
        model: That model, with its rule.
        start: Its flat start.
        optimality: How its rule was found. Each further rule takes the same settings and the same random numbers.
    """

    model: Declaration
    start: Float[np.ndarray, " d"]
    optimality: Optimality
    _plans: dict[tuple[int, bytes], tuple[FullProblem, MeshPlan]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _base(self) -> StoppingProblem:
        bare = with_rule(self.model, None)
        return self._stopping(bare, build_problem(bare), self.start)

    @property
    def has_a_grid(self) -> bool:
        """Whether the rule came from a grid, which then gives the best values too."""
        return isinstance(rule_of(self.model), TableRule)

    @property
    def first_sizes(self) -> Sizes:
        """The nodes and the steps with which to try `best_values` first. A stationary problem has no steps."""
        problem = self._base.dated
        stretch = _ENDLESS_STRETCH if problem.horizon is None else 1
        steps = max(stretch * _FIRST_STEPS[problem.dimension], _STEPS_PER_DATE * self._base.timeline.pieces)
        return Sizes(nodes=_FIRST_NODES[problem.dimension], steps=None if self._base.is_stationary else steps)

    def best_values(
        self, problem: FullProblem, starts: Float[np.ndarray, "start d"], levels: list[Sizes], meshed: FullProblem
    ) -> Float[np.ndarray, "level start"]:
        """Returns the best mean return of a problem with no rule, on meshes that are planned for `meshed`."""
        bare = self._base.model
        key = (id(meshed), starts.tobytes())
        if key not in self._plans:
            # The problem is kept too, so that no other can come to have its `id`.
            self._plans[key] = (meshed, MeshPlan.of(self._stopping(bare, meshed, starts[0]), starts))
        _, plan = self._plans[key]
        stopping = self._stopping(bare, problem, starts[0])
        return np.array([best_values(stopping, plan, sizes.nodes, sizes.steps, starts) for sizes in levels])

    def value_seconds(self, sizes: Sizes) -> float:
        """Returns the nominal time of `best_values` at one level. The coefficients are empirical."""
        problem = self._base.dated
        nodes = sizes.nodes**problem.dimension
        is_dense = any(jump.size.is_random for jump in problem.jumps)
        entries = nodes if is_dense else 4 * sizes.nodes ** ((problem.dimension - 1) / 2)  # of the factors, per node
        building = 3e-3 + 2e-6 * nodes
        factorising = 5e-4 + 1e-7 * nodes * min(entries, 60)
        if not sizes.steps:  # policy iteration moves the exercise boundary by about a node at a time
            return building + sizes.nodes / 8 * factorising
        pieces = self._base.timeline.pieces
        stages = 2 * (sizes.steps + 2 * pieces)
        matrices = stages if problem.between_dates().reads("t") else 1
        solving = stages * (1e-4 + 3e-9 * nodes * entries)
        return matrices * (building + factorising) + pieces * factorising + solving

    def best_rule(self, model: Declaration, start: Float[np.ndarray, " d"], share: float) -> StoppingRule:
        """Returns the best rule for a bumped model, with this share of the effort that the model's own rule had."""
        bare = with_rule(model, None)
        stopping = self._stopping(bare, build_problem(bare), start)
        over = None if self.optimality.over is None else np.asarray(self.optimality.over)
        return solved_rule(stopping, self.has_a_grid, over, share * float(self.optimality.effort), no_progress).rule

    def rule_seconds(self, share: float) -> float:
        """Returns the nominal time of `best_rule`."""
        effort = share * float(self.optimality.effort)
        if not self.has_a_grid:
            return regression_seconds(self._base, effort)
        dimension = self._base.dated.dimension
        return _RULE_SECONDS[dimension] * effort ** (dimension + 1)

    def _stopping(self, bare: Declaration, problem: FullProblem, start: Float[np.ndarray, " d"]) -> StoppingProblem:
        fitting_key, _ = split_key(np.asarray(self.optimality.key))
        return StoppingProblem.of(bare, problem, start, fitting_key)
