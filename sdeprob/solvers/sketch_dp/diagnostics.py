"""What a solver that works on sketches shows of its work."""

from functools import partial
from typing import Any

import equinox as eqx
import numpy as np

from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.sketch_dp.features import Features, describe, restore
from sdeprob.solvers.sketch_dp.space import SketchSpace


class Sketch(eqx.Module):
    """`returns.diagnostics` of `SketchDP` and `SketchTD`.

    Attributes:
        features: With their anchors and slopes. Call them on returns.
        states: One flat state in each row.
        embeddings: `[state, feature]`: the mean of the features of the return. The first is 1.
        matrices: `[state, feature, feature]`: the mean Bellman matrix of one step from each state.
        readout: The mean return is `embeddings @ readout`.
        regression_error: The largest residual of any Bellman matrix, where features range over about 1.
    """

    features: Any = eqx.field(static=True)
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
        described = {"features": describe(self.features), "regression_error": self.regression_error}
        return described, {name: getattr(self, name) for name in ("states", "embeddings", "matrices", "readout")}

    @classmethod
    def _restored(cls, described: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Sketch":
        return cls(restore(described["features"]), regression_error=described["regression_error"], **arrays)

    def __repr__(self) -> str:
        family = type(self.features).__name__
        (states, size) = self.embeddings.shape
        return f"Sketch({size - 1} {family} features at {states} states, regression error {self.regression_error:.2g})"


def restated(
    family: Features, states: np.ndarray, laws: QuantileFunction, gains: np.ndarray, factors: np.ndarray
) -> Sketch:
    """In the return's own units, for a solve that has centred it. Each state has a row of steps' gains and factors."""
    ends = laws.quantile(laws.for_each_law([1e-4, 1 - 1e-4]))
    space = SketchSpace(family, partial(np.linspace, ends.min(), ends.max() + (np.ptp(ends) == 0)))
    matrices, residual = space.matrices(gains.ravel(), factors.ravel())
    matrices = matrices.reshape(*gains.shape, space.size, space.size).mean(1)
    return Sketch(space.features, states, space.embedded(laws), matrices, space.readout, residual)
