"""Itô's formula, carried forwards through a function of the state at many nodes at once.

A function `f` of the state moves as `df = L f dt + σᵀ∇f·dW`. An `ItoProcess` holds its value and those two terms, and
each operation on it gives those of the result. That is forward-mode differentiation to second order, as in the forward
Laplacian (Li and others, 2023). It needs only the model's drift and diffusion at the nodes, so it compiles nothing.

The functions here take a plain array too, so that one formula serves for values and for processes.
"""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, namespace
from sdeprob._runtime.pytrees import pytree


@pytree
class ItoProcess:
    """Some functions `f` of the state. Arithmetic with constants, and indexing, act on the last axis.

    Attributes:
        drift: `L f`, without any jumps.
        loadings: `σᵀ∇f`.
    """

    value: Float[Array, "node n"]
    drift: Float[Array, "node n"]
    loadings: Float[Array, "node motion n"]

    @classmethod
    def of_gradients(cls, states: Float[Array, "node d"]) -> "ItoProcess":
        """Returns the state as a standard Brownian motion, under which a function's loadings are its gradient."""
        xp = namespace(states)
        identity = xp.eye(states.shape[1])
        return cls(states, 0 * states, xp.broadcast_to(identity, (len(states), *identity.shape)))

    @classmethod
    def moving_along(cls, states: Float[Array, "node d"], direction: Float[Array, " d"]) -> "ItoProcess":
        """Returns the state with this velocity and no noise, under which a function's drift is its slope."""
        return cls(states, 0 * states + direction, 0 * states[:, None])

    def covariances(self) -> Float[Array, "node n n"]:
        """Returns the covariance of each pair of functions, per unit time."""
        return self.loadings.swapaxes(1, 2) @ self.loadings

    def mapped(self, value: Array, slope: Array, curvature: Array) -> "ItoProcess":
        """Returns `g(f)`, from `g`, `g'` and `g''` at the values of `f`."""
        drift = slope * self.drift + curvature * (self.loadings**2).sum(1) / 2
        return ItoProcess(value, drift, slope[:, None] * self.loadings)

    def __getitem__(self, index: Any) -> "ItoProcess":
        return ItoProcess(self.value[index], self.drift[index], self.loadings[index])

    def __sub__(self, constant: ArrayLike) -> "ItoProcess":
        return ItoProcess(self.value - constant, self.drift, self.loadings)

    def __mul__(self, constant: ArrayLike) -> "ItoProcess":
        return ItoProcess(self.value * constant, self.drift * constant, self.loadings * constant)

    def __truediv__(self, constant: ArrayLike) -> "ItoProcess":
        return ItoProcess(self.value / constant, self.drift / constant, self.loadings / constant)


Values = TypeVar("Values", Array, ItoProcess)


def arcsinh(x: Values) -> Values:
    if not isinstance(x, ItoProcess):
        return namespace(x).arcsinh(x)
    slope = (1 + x.value**2) ** -0.5
    return cast(Values, x.mapped(arcsinh(x.value), slope, -x.value * slope**3))


def cosine_and_sine(x: Values) -> tuple[Values, Values]:
    if not isinstance(x, ItoProcess):
        return namespace(x).cos(x), namespace(x).sin(x)
    cosine, sine = cosine_and_sine(x.value)
    return cast(Values, x.mapped(cosine, -sine, -cosine)), cast(Values, x.mapped(sine, cosine, -sine))


def joined(parts: Sequence[Values]) -> Values:
    """Returns the functions of all the parts, in order."""
    if not isinstance(parts[0], ItoProcess):
        return namespace(*parts).concatenate(parts, -1)
    fields = zip(*((part.value, part.drift, part.loadings) for part in parts), strict=True)  # type: ignore[union-attr]
    return cast(Values, ItoProcess(*map(joined, fields)))


def variances_along(process: ItoProcess, directions: Float[Array, "n direction"]) -> Float[Array, "node direction"]:
    """Returns `|σᵀ∇(f·w)|²` for each direction `w`. It is one product of matrices, with no table for each motion."""
    first, second = np.triu_indices(len(directions))
    products = directions[first] * directions[second] * (2 - (first == second))[:, None]
    return process.covariances()[:, first, second] @ products
