"""The Bellman operator in generator form, on the standardised return `Z = (G - V) / s`.

With `v = σᵀ∇V / s` and `w = σᵀ∇s / s`, the reward and the discount drop out, and the quantiles of `Z` solve

    ∂z/∂t + L z + w·σᵀ∇z - κ z - ½ ∂/∂u (D / (∂z/∂u)) = 0,    κ = (|v|² + |w|²) / 2,    D = |v + z w + σᵀ∇z|².
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob.solvers.bellman.generator.standardised import Readout

SHOWN = 4  # the first nodes are so many of the starts, at which diagnostics are kept
Weights = Float[Array, "function value"]


class GeneratorOperator(NamedTuple):
    """Tables at the nodes, for an orthonormal basis `ψ`."""

    values: Float[Array, "node function"]
    test: Float[Array, "function node"]  # which projects onto the basis
    generated: Float[Array, "node function"]  # `L ψ + w·σᵀ∇ψ`, with any reflection
    slopes: Float[Array, "node motion function"]  # `σᵀ∇ψ`
    v: Float[Array, "node motion"]
    w: Float[Array, "node motion"]

    @property
    def rate(self) -> Float[Array, " node"]:
        """`κ`."""
        return (self.v**2 + self.w**2).sum(-1) / 2


class Representation(Protocol):
    """A pytree that holds the law of `Z` at a state as some values, which are 0 for a Gaussian."""

    @property
    def readout(self) -> Readout: ...

    @property
    def length(self) -> float:
        """Of a move towards a stationary law, in lifetimes."""

    @property
    def sweeps(self) -> int:
        """How many moves bring it near enough to the end of a step in time."""

    @property
    def blank_record(self) -> Any: ...

    def initial(self, mean: Float[Array, " node"], deviation: Float[Array, " node"]) -> Float[Array, "node value"]: ...

    def mover(
        self, operator: GeneratorOperator, length: Array
    ) -> Callable[[Weights, Weights | None], tuple[Weights, Any]]:
        """From the weights and any further drift, to their projected move over this time, and anything to record."""
