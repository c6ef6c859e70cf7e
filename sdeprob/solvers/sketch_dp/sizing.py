"""What Sketch-DP and Sketch-TD do with their argument `features`, which is a family and also a size."""

from typing import Any

from sdeprob.accuracy.sizes import Size
from sdeprob.pde.ranges import Range
from sdeprob.solvers.sketch_dp import features
from sdeprob.solvers.sketch_dp.features import Features
from sdeprob.solvers.sketch_dp.space import SketchSpace


def feature_size(family: Features, *, expects_atoms: bool) -> Size:
    """Returns how the number of features is grown. Smooth features converge fast, but only on smooth laws."""
    order, factor = (3.0, 0.45) if family._IS_SMOOTH and not expects_atoms else (1.3, 1.0)
    return Size("features", family._FIRST, order, 2, factor, most=family._MOST)


def space_on(span: Range, family: Features, count: int) -> SketchSpace:
    """Returns so many features of the family, placed on this range of returns."""
    return SketchSpace(family._resized(count), lambda count: span.grading.nodes(span.low, span.high, count))


def with_described_features(description: dict[str, Any], given: Any) -> dict[str, Any]:
    """Returns a solver's description for a file, with its features as JSON."""
    arguments = description["arguments"] | {"features": features.describe(features.checked(given))}
    return description | {"arguments": arguments}


def with_restored_features(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"features": features.restore(arguments["features"])}
