"""The families of features `φ(z)`, and how each is placed on a range of returns.

A user may leave out any argument of a family. The solver chooses the count, and then *places* the family: it fills in
the anchors, slopes or period to suit the range of returns. Only placed features can be called.

The members that begin with an underscore are hidden from users, and are meant for the solvers.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special

from sdeprob._runtime.arrays import divide, positive_number, whole_number

# `spacer(n)` returns `n` increasing returns from the lowest to the highest, closest where laws need the most detail.
Spacer = Callable[[int], np.ndarray]

# Intervals between knots that resolve any smooth family. With more, each needs fewer cells for imputation.
MANY_KNOTS = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Features(abc.ABC):
    """A family of features. Calling placed features on returns adds a last axis: a constant 1, and then each feature.

    Attributes:
        count: The number of features, without the constant.
    """

    count: int | None = None

    _FIRST_COUNT: ClassVar[int] = 64  # which a solver tries first
    _MOST_COUNT: ClassVar[int] = 512
    _IS_SMOOTH: ClassVar[bool] = True  # whether its error falls quickly with the count, where the law is smooth

    def __post_init__(self) -> None:
        if self.count is not None:
            object.__setattr__(self, "count", whole_number("count", self.count))
            if self.count > self._MOST_COUNT:
                raise ValueError(f"count is {self.count}, and {type(self).__name__} takes at most {self._MOST_COUNT}.")

    def __call__(self, z: ArrayLike) -> Float[np.ndarray, "... 1+count"]:
        """Returns `φ(z)` for each return in `z`."""
        if any(getattr(self, field.name) is None for field in dataclasses.fields(self)):
            raise ValueError(f"{self!r} is not placed yet: give every argument, or use returns.diagnostics.features.")
        return _with_constant(self._values(np.asarray(z, float)[..., None]))

    @abc.abstractmethod
    def _values(self, z: Float[np.ndarray, "... 1"]) -> Float[np.ndarray, "... count"]:
        """Returns the features other than the constant."""

    @abc.abstractmethod
    def _placed(self, spacer: Spacer) -> Self:
        """Returns the family with the arguments that were left out chosen for the spacer's range."""

    def _knots(self, spacer: Spacer) -> Float[np.ndarray, " knot"]:
        """Returns the ends of the range and some returns within it, between which the features vary little.

        The grids for regression and for imputation subdivide these. A family of local features overrides this, to put a
        knot at each feature. This default serves `Polynomials`, which have no places of their own.
        """
        return spacer(MANY_KNOTS + 1)

    def _resized(self, count: int) -> Self:
        """Returns the family with this count, or with the largest that it takes."""
        return dataclasses.replace(self, count=min(count, self._MOST_COUNT))

    def _arguments(self) -> dict[str, Any]:
        """Returns the arguments that are filled in, by name."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={_abridged(value)}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Anchored(Features):
    """A family in which each feature belongs to one return, its anchor.

    Attributes:
        anchors: It may be given as any increasing sequence, and is kept as a tuple, so that a family can be hashed.
    """

    anchors: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.anchors is not None:
            anchors = np.asarray(self.anchors, float)
            is_finite_row = anchors.ndim == 1 and np.isfinite(anchors).all()
            if not (is_finite_row and len(anchors) >= 2 and (np.diff(anchors) > 0).all()):
                raise ValueError(f"anchors must be two or more finite, increasing returns; got {self.anchors!r}.")
            if self.count not in (None, len(anchors)):
                raise ValueError(f"count is {self.count}, but there are {len(anchors)} anchors: give one of the two.")
            object.__setattr__(self, "anchors", tuple(anchors.tolist()))
            object.__setattr__(self, "count", len(anchors))
        super().__post_init__()

    def _knots(self, spacer: Spacer) -> Float[np.ndarray, " knot"]:
        """Returns the ends of the range and the anchors within it. If those are few, it adds some of the spacer's."""
        low, high = spacer(2)
        within_range = np.unique(np.clip(self.anchors, low, high))
        return np.union1d(within_range, [low, high] if len(within_range) > 8 else spacer(17))

    def _resized(self, count: int) -> Self:
        """Returns the family with this count. Anchors that were given keep their ends and their relative spacing."""
        if self.anchors is None:
            return super()._resized(count)
        count = int(np.clip(count, 2, self._MOST_COUNT))
        return dataclasses.replace(self, count=count, anchors=_resampled(self.anchors, count))


@dataclasses.dataclass(frozen=True, repr=False)
class _Translated(_Anchored):
    """A family of copies of one kernel `κ`, each moved to its anchor: `φᵢ(z) = κ(slopeᵢ (z - anchorᵢ))`.

    Attributes:
        slope: One positive number, or a tuple with one for each anchor.
    """

    slope: Any = dataclasses.field(default=None, kw_only=True)

    _STEEPNESS: ClassVar[float]  # an automatic slope, times the spacing of the anchors
    _HAS_EVEN_ANCHORS: ClassVar[bool] = False  # whether automatic anchors ignore the spacer's grading

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.slope):
            if self.anchors is None or len(self.slope) != len(self.anchors):
                raise ValueError("slope must be one number, or one for each of the anchors.")
            object.__setattr__(self, "slope", tuple(positive_number("slope", slope) for slope in self.slope))
        elif self.slope is not None:
            object.__setattr__(self, "slope", positive_number("slope", self.slope))

    @staticmethod
    @abc.abstractmethod
    def _kernel(y: np.ndarray) -> np.ndarray:
        """Returns `κ(y)`."""

    def _steepness(self, count: int) -> float:
        """Returns an automatic slope times the spacing of the anchors. For a smooth kernel it is a constant."""
        return self._STEEPNESS

    def _values(self, z: Float[np.ndarray, "... 1"]) -> Float[np.ndarray, "... count"]:
        """Returns `κ(slope (z - anchor))` for each anchor."""
        return self._kernel(np.asarray(self.slope) * (z - self.anchors))

    def _placed(self, spacer: Spacer) -> Self:
        """Returns the family with anchors that cover the range, and slopes that follow their spacing, unless given."""
        count = self.count or self._FIRST_COUNT
        anchors = self._automatic_anchors(spacer, count) if self.anchors is None else self.anchors
        slope = self._steepness(count) / np.gradient(anchors) if self.slope is None else self.slope
        return dataclasses.replace(self, count=None, anchors=anchors, slope=slope)  # the anchors set the count

    def _automatic_anchors(self, spacer: Spacer, count: int) -> Float[np.ndarray, " count"]:
        """Returns anchors that cover the range, with a few beyond each end whose kernels still reach into it.

        Without those, a return near an end would have features on one side only, and would be fitted worse. They are
        part of `count`, so their share is capped, to leave most of the anchors within the range.
        """
        # A bump reaches over `1 / steepness` anchors, and a smooth kernel over about twice as many.
        steepness = self._steepness(count)
        beyond = min(count // 6, round(2 / steepness)) if self._IS_SMOOTH else min(count // 4, int(1 / steepness))
        inner_count = max(count - 2 * beyond, 2)
        if self._HAS_EVEN_ANCHORS or self.slope is not None:  # one slope suits only one spacing
            low, high = spacer(2)
            inner = np.linspace(low, high, inner_count)
        else:
            inner = spacer(inner_count)
        # The odd reflection mirrors the spacing about each end: `[0, 1, 3]` becomes `[-1, 0, 1, 3, 5]`.
        return np.pad(inner, beyond, "reflect", reflect_type="odd")

    def _resized(self, count: int) -> Self:
        """Returns the family with this count. A single slope stays, and those of each anchor follow the spacing."""
        if count == self.count:
            return self
        # Slopes for each anchor imply a count, so in either case there are none to resample.
        if self.count is None or self.slope is None:
            return super()._resized(count)
        # The slopes are taken off first, since `__post_init__` would refuse them beside another number of anchors.
        resized = dataclasses.replace(self, slope=None)._resized(count)
        if not np.ndim(self.slope):
            return dataclasses.replace(resized, slope=self.slope)
        # Twice the anchors are half as far apart, so their slopes double.
        return dataclasses.replace(resized, slope=_resampled(self.slope, len(resized.anchors)) * count / self.count)


class Sigmoid(_Translated):
    """`1 / (1 + exp(-y))`, for `y = slope * (z - anchor)`. It is the default.

    Args:
        count: The number of features. By default it is chosen to meet the tolerance.
        anchors: Their centres. By default they cover the returns, closest where the laws need it.
        slope: One number, which makes automatic anchors even, or one for each anchor. By default it
            follows the spacing of the anchors. A slope far from that one gives large errors.
    """

    _STEEPNESS = 1.0
    _kernel = staticmethod(special.expit)


class Tanh(_Translated):
    """`tanh(y)`, with the arguments of `Sigmoid`."""

    _STEEPNESS = 0.5

    @staticmethod
    def _kernel(y: np.ndarray) -> np.ndarray:
        return np.tanh(y)


class Erf(_Translated):
    """`erf(y)`, with the arguments of `Sigmoid`."""

    _STEEPNESS = 0.6
    _kernel = staticmethod(special.erf)


class Gaussian(_Translated):
    """`exp(-y² / 2)`, with the arguments of `Sigmoid`."""

    _STEEPNESS = 0.7

    @staticmethod
    def _kernel(y: np.ndarray) -> np.ndarray:
        return np.exp(-np.minimum(y**2, 400) / 2)  # the cap keeps far values from underflowing


class Parabolic(_Translated):
    """`1 - y²` where that is positive, with the arguments of `Sigmoid`. Its automatic anchors are even."""

    _IS_SMOOTH = False
    _HAS_EVEN_ANCHORS = True

    def _steepness(self, count: int) -> float:
        """Returns the steepness at which a bump reaches over a quarter of the anchors on each side.

        A bump's edges leave ripples in a fit, which fade only if it spans more anchors as the count grows. The fraction
        puts the edges between anchors, which spreads those ripples.
        """
        return 1 / (math.ceil(count / 4) + 0.37)

    @staticmethod
    def _kernel(y: np.ndarray) -> np.ndarray:
        return np.maximum(1 - y**2, 0)


class Quartic(_Translated):
    """`(1 - y²)²` for `|y| < 1`, with the arguments of `Sigmoid`."""

    _IS_SMOOTH = False

    def _steepness(self, count: int) -> float:
        """Returns the steepness at which a bump reaches over `√count` anchors, so that its edges' ripples fade."""
        return 1 / math.ceil(count**0.5)

    @staticmethod
    def _kernel(y: np.ndarray) -> np.ndarray:
        return np.maximum(1 - y**2, 0) ** 2


class Indicators(_Anchored):
    """Whether the return is at least each of `anchors`. The error falls only as one over `count`."""

    _IS_SMOOTH = False

    def _values(self, z: Float[np.ndarray, "... 1"]) -> Float[np.ndarray, "... count"]:
        """Returns 1 for each anchor that the return has reached, and 0 for the others."""
        return 1.0 * (z >= self.anchors)

    def _placed(self, spacer: Spacer) -> Self:
        """Returns the family with anchors strictly inside the range, unless they were given."""
        if self.anchors:
            return self
        count = max(self.count or self._FIRST_COUNT, 2)
        return dataclasses.replace(self, count=None, anchors=spacer(count + 2)[1:-1])

    def _averages(self, edges: Float[np.ndarray, "... cell+1"]) -> Float[np.ndarray, "... cell 1+count"]:
        """Returns the mean of `φ` over each cell between these edges.

        Regression uses these, since at single points a shift that is smaller than their spacing would go unseen.
        """
        low = edges[..., :-1, None]
        high = edges[..., 1:, None]
        share_above_anchor = divide(high - self.anchors, high - low, otherwise=self._values(low))
        return _with_constant(np.clip(share_above_anchor, 0, 1))


@dataclasses.dataclass(frozen=True, repr=False)
class Sinusoids(Features):
    """A sine and a cosine at each multiple of the frequency `2π / period`.

    The period must exceed the range of the returns. By default it is chosen to.
    """

    period: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.period is not None:
            object.__setattr__(self, "period", positive_number("period", self.period))

    def _values(self, z: Float[np.ndarray, "... 1"]) -> Float[np.ndarray, "... count"]:
        """Returns the sine and the cosine of the first harmonic, then those of the second, and so on."""
        index = np.arange(self.count or 0)
        harmonic = index // 2 + 1
        phase = np.pi / 2 * (index % 2)
        return np.sin(2 * np.pi * z / self.period * harmonic + phase)

    def _placed(self, spacer: Spacer) -> Self:
        """Returns the family with a period somewhat longer than the range, so that the range's two ends differ."""
        return dataclasses.replace(self, period=self.period or 1.3 * float(np.ptp(spacer(2))))

    def _knots(self, spacer: Spacer) -> Float[np.ndarray, " knot"]:
        """Returns evenly spaced knots, since these features have the same detail everywhere."""
        low, high = spacer(2)
        return np.linspace(low, high, max(self.count or 0, 32) + 1)


class Polynomials(Features):
    """`z, z², ...` up to the power `count`. Their means are the moments, and no regression error touches them."""

    _FIRST_COUNT = 6
    _MOST_COUNT = 12
    _IS_SMOOTH = False  # the functions are smooth, but the error of a law falls only slowly with more moments

    def _values(self, z: Float[np.ndarray, "... 1"]) -> Float[np.ndarray, "... count"]:
        """Returns the powers of `z` from 1 to `count`."""
        return z ** np.arange(1, (self.count or 0) + 1)

    def _placed(self, spacer: Spacer) -> Self:
        """Returns the family as it is, since it has nothing to place."""
        return self


_FAMILIES: dict[str, type[Features]] = {
    family.__name__: family
    for family in (Sigmoid, Tanh, Erf, Gaussian, Parabolic, Quartic, Indicators, Sinusoids, Polynomials)
}


def checked(features: object) -> Features:
    """Returns the family that the user's argument `features` stands for. A number is a count of sigmoids."""
    if isinstance(features, Features):
        return features
    if features is None:
        return Sigmoid()
    if isinstance(features, int | np.integer):
        return Sigmoid(int(features))
    raise ValueError(f"features must be a count, or a family such as sp.sketch.Gaussian(30); got {features!r}.")


def describe(features: Features) -> dict[str, Any]:
    """Returns a family's name and its arguments, as the JSON that a file holds."""
    return {"family": type(features).__name__, **features._arguments()}


def restore(description: dict[str, Any]) -> Features:
    """Returns the family that `describe` described."""
    arguments = dict(description)
    family = _FAMILIES[arguments.pop("family")]
    return family(**arguments)


def with_described_features(description: dict[str, Any], features: object) -> dict[str, Any]:
    """Returns a solver's description for a file, with its argument `features` as JSON."""
    arguments = description["arguments"] | {"features": describe(checked(features))}
    return description | {"arguments": arguments}


def with_restored_features(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns a solver's arguments from a file, with `features` made into a family again."""
    return arguments | {"features": restore(arguments["features"])}


def _with_constant(values: Float[np.ndarray, "... count"]) -> Float[np.ndarray, "... 1+count"]:
    """Returns the features with a constant 1 before them."""
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)


def _resampled(values: tuple[float, ...], count: int) -> Float[np.ndarray, " count"]:
    """Returns so many values from the first of these to the last, by linear interpolation in their index."""
    return np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(values)), values)


def _abridged(value: float | tuple[float, ...]) -> str:
    """Returns an argument as `repr` shows it. Of a long tuple it shows only the ends."""
    if not isinstance(value, tuple):
        return f"{value:g}"
    if len(value) > 4:
        return f"({value[0]:g}, ..., {value[-1]:g})"
    return f"({', '.join(map(_abridged, value))})"
