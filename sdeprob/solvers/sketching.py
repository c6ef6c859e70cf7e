"""What the solvers that work on sketches share."""

import dataclasses
from typing import Any, Self

import numpy as np

from sdeprob.grid.mesh import Grading
from sdeprob.grid.ranges import Range
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.sketch import features
from sdeprob.sketch.space import SketchSpace
from sdeprob.solvers.estimator import BuiltIn
from sdeprob.solvers.sizes import Size

_STEEPEST = 10


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Sketching(BuiltIn):
    """`features` is a size too, though it is a family: refinement changes their count."""

    features: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(lambda _, given: features.checked(given), "features")

    @property
    def _family(self) -> Any:
        return features.checked(self.features)

    def _feature_size(self, *, expects_atoms: bool) -> Size:
        """Smooth features converge fast, but only on smooth laws."""
        order, factor = (3.0, 0.45) if self._family._IS_SMOOTH and not expects_atoms else (1.3, 1.0)
        return Size("features", self._family._FIRST, order, 2, factor)

    def _space(self, span: Range) -> SketchSpace:
        return SketchSpace(self._family, lambda count: span.grading.nodes(span.low, span.high, count))

    def _describe(self) -> dict[str, Any]:
        description = super()._describe()
        description["arguments"]["features"] = features.describe(self._family)
        return description

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**{**arguments, "features": features.restore(arguments["features"])})


def focused(span: Range, laws: QuantileFunction) -> Range:
    """The range, with more than half of its anchors moved to where these laws have their mass."""
    knots = span.grading.nodes(span.low, span.high, 129)
    masses = np.diff(laws.cdf(laws.for_each_law(knots)))
    shares = np.sqrt((masses / np.maximum(laws.scale(), 1e-9 * np.ptp(knots))[:, None]).sum(0) * np.diff(knots))
    return span._replace(grading=Grading.sharing(knots, shares / (shares.sum() or 1) + 0.6 / len(shares), _STEEPEST))
