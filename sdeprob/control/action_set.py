"""A model's actions, and the codes by which the optimisers name them.

A code is a vector of floats. For a list of actions it has one entry, which is the action's index. For an `Interval` it
has one entry for each component of the action, which is the share of the way from `low` to `high`. So the same codes
are allowed in every state, even where the interval's ends depend on the state.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Real
from scipy.stats import qmc

from sdeprob._runtime.arrays import Array
from sdeprob.errors import ModelError
from sdeprob.problem import priors
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import interval_ends
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function

_LATTICE_SIDE = {1: 13, 2: 5}  # the codes along each axis of an interval's lattice, by the action's components
_SOBOL_CODES_LOG2 = 5  # an interval with more components gets 2^5 Sobol points, since a full lattice would be too large


class ActionSet(eqx.Module):
    """A model's actions, with the parameters that an interval's ends may name.

    Attributes:
        actions: An `Interval`, or the listed actions stacked on a first axis.
    """

    actions: Array | Interval
    params: dict[str, Any]
    _layout: Layout = eqx.field(static=True)

    @classmethod
    def of(cls, model: Declaration) -> "ActionSet":
        """Returns the model's actions. An interval's ends can name only the parameters that are not uncertain."""
        if model.actions is None:
            raise ModelError("There is nothing to choose: give actions=[...] or actions=sp.Interval(low, high).")
        params = {}
        if isinstance(model.actions, Interval):
            params = {name: value for name, value in model._resolved_params.items() if not priors.is_uncertain(value)}
        return cls(model.actions, params, model._layout)

    @property
    def is_listed(self) -> bool:
        return not isinstance(self.actions, Interval)

    @property
    def listed(self) -> Array:
        """The listed actions, stacked on a first axis. An interval has none."""
        assert not isinstance(self.actions, Interval)
        return self.actions

    @property
    def code_size(self) -> int:
        """The number of entries in a code.

        An interval's ends may be functions, so their size is found by tracing them at a dummy state.
        """
        if self.is_listed:
            return 1
        state = np.zeros(self._layout.size + len(self._layout.tracked))
        low, _ = jax.eval_shape(lambda x: interval_ends(self, Point(0.0, x)), state)
        return low.size

    @property
    def choice_size(self) -> int:
        """The length of a vector with an entry for each listed action, or else for each entry of an interval's code.

        A network has so many outputs, and the table of a `ControlledDynamics` so many entries at each node.
        """
        return len(self.listed) if self.is_listed else self.code_size

    def lattice(self) -> Float[np.ndarray, "action code"]:
        """Returns the codes of all listed actions, or codes that are spread over an interval and include both ends."""
        if self.is_listed:
            return np.arange(len(self.listed), dtype=float)[:, None]
        size = self.code_size
        if size not in _LATTICE_SIDE:
            sobol = qmc.Sobol(size, scramble=False).random_base2(_SOBOL_CODES_LOG2)  # its first point is the low end
            return np.r_[sobol, np.ones((1, size))]
        side = _LATTICE_SIDE[size]
        return np.indices((side,) * size).reshape(size, -1).T / (side - 1)

    def one_hot(self, codes: Float[np.ndarray, "*node 1"]) -> Float[np.ndarray, "*node action"]:
        """Returns, for each code of a listed action, a vector that is 1 for that action and 0 for the others."""
        return np.eye(len(self.listed))[codes[..., 0].astype(int)]

    def action(self, code: Real[Array, " code"], point: Point) -> Array:
        """Returns the action that the code stands for at this point."""
        if self.is_listed:
            return jnp.asarray(self.listed)[code[0].astype(int)]
        low, high = interval_ends(self, point)
        return low + (high - low) * code.reshape(low.shape)


def problem_under(model: Declaration, policy: Callable[..., Any]) -> FullProblem:
    """Returns the model's problem when it follows this policy, whose arrays may be traced."""
    return build_problem(model._with_policy(Function(policy)))
