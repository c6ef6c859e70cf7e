"""The Bellman operator in generator form, on the standardised return `Z = (G - V) / s`, and what it acts on.

With `v = σᵀ∇V / s` and `w = σᵀ∇s / s`, the reward and the discount drop out, and the quantiles `z(x, u)` of `Z` solve

    ∂z/∂t + L z + w·σᵀ∇z - κ z - ½ ∂/∂u (D / (∂z/∂u)) = 0,    κ = (|v|² + |w|²) / 2,    D = |v + z w + σᵀ∇z|².

A jump takes `Z` to `a + b Z'`, where `Z'` is the standardised return where it lands, `a = (R + V' - V) / s` and
`b = s' / s`. It adds `λ E[b (z' - z)]` to `L z`, and `λ E[a² + (b - 1)²] / 2` to `κ`. What is left of it spreads the
law and keeps its mean, and so adds to `D`.

`docs/methods.md` derives this. A solver holds the law of `Z` at a state as some *values*, such as particles. Each value
is a function of the state, and so has `Weights` on a basis.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from jaxtyping import Float, PyTree

from sdeprob._runtime.arrays import Array
from sdeprob.solvers.bellman.generator.standardised import Readout

# A jump's shift and scale are held within these, since the fitted moments may be far off where it lands.
MOST_SHIFT = 16.0
SCALES = (0.2, 4.0)

SHOWN_STARTS = 4  # the first nodes of the shape's equation are this many of the starts, where diagnostics are kept

Weights: TypeAlias = Float[Array, "function value"]
# `move(weights, drift)` lets the law at each node follow the equation for a time, with any further `drift` added to
# the rate of change of its values. It returns the change, projected onto the basis, and a record for the diagnostics.
Move: TypeAlias = Callable[[Weights, Weights | None], tuple[Weights, PyTree]]


class StandardisedJumps(NamedTuple):
    """The jumps from each node, which take `Z` to `shift + scale * Z'`. `values` has the basis where they land."""

    rates: Float[Array, "node draw"]
    shifts: Float[Array, "node draw"]
    scales: Float[Array, "node draw"]
    values: Float[Array, "node draw function"]


class GeneratorOperator(NamedTuple):
    """The terms of the equation at the nodes and at one time, for a basis `ψ` that is orthonormal over the nodes.

    Attributes:
        values: `ψ`.
        test: The test functions, which are `ψ` times the nodes' weights. `test @ f` projects `f` onto the basis.
        generated: `L ψ` without the jumps, and with the terms of any reflection.
        slopes: `σᵀ∇ψ`.
        v: `σᵀ∇V / s`.
        w: `σᵀ∇s / s`.
    """

    values: Float[Array, "node function"]
    test: Float[Array, "function node"]
    generated: Float[Array, "node function"]
    slopes: Float[Array, "node motion function"]
    v: Float[Array, "node motion"]
    w: Float[Array, "node motion"]
    jumps: StandardisedJumps | None = None

    @property
    def rate(self) -> Float[Array, " node"]:
        """`κ`, the rate at which `z` is drawn to 0."""
        rate = (self.v**2 + self.w**2).sum(-1) / 2
        if self.jumps is None:
            return rate
        return rate + (self.jumps.rates * (self.jumps.shifts**2 + (self.jumps.scales - 1) ** 2)).sum(-1) / 2

    def along(self, loadings: Float[Array, "node motion"]) -> Float[Array, "node function"]:
        """Returns `loadings·σᵀ∇ψ`."""
        return (loadings[:, None] @ self.slopes)[:, 0]

    def transported(self) -> Float[Array, "node function"]:
        """Returns `L ψ + w·σᵀ∇ψ + λ E[b (ψ' - ψ)]`, which is all that links the quantiles at different states."""
        total = self.generated + self.along(self.w)
        if self.jumps is None:
            return total
        rates = self.jumps.rates * self.jumps.scales
        return total + (rates[:, None] @ self.jumps.values)[:, 0] - rates.sum(1, keepdims=True) * self.values

    def slowed(self, factor: Float[Array, "node 1"]) -> "GeneratorOperator":
        """Returns the operator with `κ` multiplied by this factor."""
        jumps = self.jumps and self.jumps._replace(rates=factor * self.jumps.rates)
        return self._replace(v=factor**0.5 * self.v, w=factor**0.5 * self.w, jumps=jumps)


class ShapeRepresentation(Protocol):
    """A pytree that holds the law of `Z` at a state as some values, which are all 0 for a standard Gaussian."""

    @property
    def readout(self) -> Readout:
        """The map from the values to quantiles."""

    @property
    def length(self) -> float:
        """The time that one move towards a stationary law covers, in lifetimes."""

    @property
    def sweeps(self) -> int:
        """The number of moves that solve one implicit step in time well enough."""

    def initial(self, mean: Float[Array, " node"], deviation: Float[Array, " node"]) -> Float[Array, "node value"]:
        """Returns the values from which a stationary law is sought, given the moments of the return at each node."""

    def mover(self, operator: GeneratorOperator, length: Array) -> Move:
        """Returns the move under this operator over the time `length`. Work that all moves share is done here, once."""
