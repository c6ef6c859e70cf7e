"""What training is asked to do, and the model's problem as a function of the action."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.control.actor import Objective
from sdeprob.control.problem import reads_action
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem, with_its_start
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import Choices, Override, choices
from sdeprob.problem.priors import Open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function

ACTION = "<action>"  # the name of the open action, which no parameter of a model can have


@dataclasses.dataclass(frozen=True)
class ControlTask:
    """A model, an objective and the starts from which it counts.

    Attributes:
        model: It has the policy that the user gave, if any.
        over: The corners of a box, in which half of the paths start. With `None` all begin at the model's own start.
        timed: The problem whose dates and switches the time steps follow.
    """

    model: Declaration
    objective: Objective
    start: Float[np.ndarray, " d"]
    over: Float[np.ndarray, "2 d"] | None
    timed: FullProblem

    @property
    def first_point(self) -> Point:
        return self.timed.point(self.timed.t0, self.start)

    @property
    def has_listed_actions(self) -> bool:
        return not (self.model.actions is None or isinstance(self.model.actions, Interval))

    @cached_property
    def action_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(lambda: self.choices(self.model._policy, self.first_point).actions[0]).shape

    @cached_property
    def open_problem(self) -> FullProblem:
        """The problem whose action is supplied later, under the name `ACTION`.

        An interval's ends do not clip that action, so that a gradient at an end is that from within.
        """
        model = self.model._with_policy(np.zeros(self.action_shape))
        object.__setattr__(model, "actions", None)
        return build_problem(model, Override(Open(np.zeros(self.action_shape), ACTION)))

    def reads_action(self, part: object) -> bool:
        """Returns whether a part of `open_problem` depends on the action."""
        return reads_action(part, ACTION)

    def choices(self, policy: Function, point: Point) -> Choices:
        """Returns the actions that a policy takes at a point, and their shares."""
        model = self.model._with_params(self._parameters)._with_policy(policy)
        return choices(model, point)

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return self.model._resolved_params

    def from_its_starts(self, problem: FullProblem) -> FullProblem:
        """Returns the problem with any uncertain start drawn by each path, unless the starts fill a box instead."""
        return with_its_start(self.model, problem) if self.over is None else problem

    def starts(self, paths: int, rng: np.random.Generator) -> Float[Array, "d path"]:
        """Returns a start for each of so many paths."""
        starts = np.tile(self.start, (paths, 1))
        if self.over is not None:
            starts[::2] = rng.uniform(self.over[0], self.over[1], starts[::2].shape)
        return np.ascontiguousarray(starts.T)
