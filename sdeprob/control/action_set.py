"""Actions by code: the index of a listed one, or for an interval the share of the way from `low` to `high`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.problem import priors
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.feedback import Policy
from sdeprob.problem.policy import interval_ends
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function


class ActionSet(eqx.Module):
    """A model's actions, with the parameters that an interval's ends may name."""

    actions: Any
    params: dict[str, Any]
    _layout: Layout = eqx.field(static=True)

    @classmethod
    def of(cls, model: Declaration) -> "ActionSet":
        if model.actions is None:
            raise ModelError("There is nothing to choose: give actions=[...] or actions=sp.Interval(low, high).")
        known = model.params.keys() - priors.uncertain(model.params).keys()
        params = {name: model.params[name] for name in known if isinstance(model.actions, Interval)}
        return cls(model.actions, params, model._layout)

    @property
    def is_listed(self) -> bool:
        return not isinstance(self.actions, Interval)

    @property
    def width(self) -> int:
        """Of a code."""
        if self.is_listed:
            return 1
        size = self._layout.size + len(self._layout.tracked)
        return jax.eval_shape(lambda x: interval_ends(self, Point(0.0, x))[0], np.zeros(size)).size

    def lattice(self) -> np.ndarray:
        """Codes that are spread over all actions."""
        if self.is_listed:
            return np.arange(len(self.actions), dtype=float)[:, None]
        if (width := self.width) > 2:
            spread = qmc.Sobol(width, scramble=False).random_base2(5)
            return np.r_[spread, np.ones((1, width))]
        count = 13 if width == 1 else 5
        return np.indices((count,) * width).reshape(width, -1).T / (count - 1)

    def action(self, code: Array, point: Point) -> Array:
        if self.is_listed:
            return jnp.asarray(self.actions)[code[0].astype(int)]
        low, high = interval_ends(self, point)
        return low + (high - low) * code.reshape(low.shape)


def problem_under(model: Declaration, policy: Policy) -> FullProblem:
    dynamics = eqx.tree_at(lambda model: model.policy, model, Function(policy), is_leaf=lambda node: node is None)
    return build_problem(dynamics)
