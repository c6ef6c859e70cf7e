"""`Sketch`: the embeddings and the Bellman matrices of a solve, as its user sees them."""

from functools import partial
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.sketch_dp.features import Features, describe, restore
from sdeprob.solvers.sketch_dp.space import SketchSpace

_TAIL = 1e-4  # the share of a law, on each side, that the features of `restated` need not reach


class Sketch(eqx.Module):
    """`returns.diagnostics` of `SketchDP` and `SketchTD`.

    Attributes:
        features: The features, with their anchors and slopes. Call them on returns.
        states: One flat state in each row.
        embeddings: `[state, feature]`: the mean of the features of the return. The first is 1.
        matrices: `[state, feature, feature]`: the mean Bellman matrix of one step from each state.
        readout: The mean return is `embeddings @ readout`.
        regression_error: The largest residual of any Bellman matrix, where features range over about 1.
    """

    features: Features = eqx.field(static=True)
    states: np.ndarray
    embeddings: np.ndarray
    matrices: np.ndarray
    readout: np.ndarray
    regression_error: float

    @property
    def values(self) -> np.ndarray:
        """The mean return from each state, read out linearly."""
        return self.embeddings @ self.readout

    def _stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns what a file keeps of it: entries for the JSON header, and arrays by name."""
        header = {"features": describe(self.features), "regression_error": self.regression_error}
        arrays = {
            "states": self.states,
            "embeddings": self.embeddings,
            "matrices": self.matrices,
            "readout": self.readout,
        }
        return header, arrays

    @classmethod
    def _restored(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Sketch":
        """Makes it again from what `_stored` returned."""
        return cls(restore(header["features"]), regression_error=header["regression_error"], **arrays)

    def __repr__(self) -> str:
        family = type(self.features).__name__
        states, size = self.embeddings.shape
        return f"Sketch({size - 1} {family} features at {states} states, regression error {self.regression_error:.2g})"


def restated(
    family: Features,
    states: Float[np.ndarray, "state d"],
    laws: QuantileFunction,
    gains: Float[np.ndarray, "state step"],
    factors: Float[np.ndarray, "state step"],
) -> Sketch:
    """Returns the diagnostics of a method whose own sketches are of a centred or a standardised return.

    It places the family evenly over the laws at these states, and embeds those laws afresh, in the return's own units.
    A state's matrix is the mean of those of some sample steps from it, which have these gains and discount factors.
    """
    ends = laws.quantile(laws.for_each_law([_TAIL, 1 - _TAIL]))
    low = ends.min()
    high = ends.max()
    # Features need a range of some width, even for a single certain return.
    if high == low:
        high = low + 1
    space = SketchSpace(family, partial(np.linspace, low, high))
    of_each_step, residual = space.matrices(gains.ravel(), factors.ravel())
    matrices = of_each_step.reshape(*gains.shape, space.size, space.size).mean(1)
    return Sketch(space.features, states, space.embedded(laws), matrices, space.readout, residual)
