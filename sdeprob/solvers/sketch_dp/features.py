"""The families of features, and how each is placed on a range of returns."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from sdeprob._runtime.arrays import divide, positive_number, whole_number

# So many increasing returns from the lowest to the highest, closest where laws need the most detail.
Spacer = Callable[[int], np.ndarray]


@dataclasses.dataclass(frozen=True, repr=False)
class Features(abc.ABC):
    """Calling placed features on returns adds a last axis: a constant 1, and then each feature."""

    count: int | None = None

    _FIRST: ClassVar[int] = 64
    _MOST: ClassVar[int] = 512
    _IS_SMOOTH: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.count is not None:
            object.__setattr__(self, "count", whole_number("count", self.count))
            if self.count > self._MOST:
                raise ValueError(f"count is {self.count}, and {type(self).__name__} takes at most {self._MOST}.")

    def __call__(self, z: Any) -> np.ndarray:
        if any(getattr(self, field.name) is None for field in dataclasses.fields(self)):
            raise ValueError(f"{self!r} is not placed yet: give every argument, or use returns.diagnostics.features.")
        return _with_constant(self._values(np.asarray(z, float)[..., None]))

    @abc.abstractmethod
    def _values(self, z: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _placed(self, spacer: Spacer) -> Self:
        """With every argument that was left out chosen."""

    def _knots(self, spacer: Spacer) -> np.ndarray:
        """The ends of the range, and between them about one knot for each feature."""
        return spacer(max(self.count or 0, 64) + 1)

    def _resized(self, count: int) -> Self:
        return dataclasses.replace(self, count=min(count, self._MOST))

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            if not isinstance(value, tuple):
                return f"{value:g}"
            return "(" + (f"{value[0]:g}, ..., {value[-1]:g}" if len(value) > 4 else ", ".join(map(shown, value))) + ")"

        return f"{type(self).__name__}({', '.join(f'{name}={shown(v)}' for name, v in self._arguments().items())})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Anchored(Features):
    anchors: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.anchors is not None:
            anchors = np.asarray(self.anchors, float)
            if (
                anchors.ndim != 1
                or len(anchors) < 2
                or not (np.isfinite(anchors).all() and (np.diff(anchors) > 0).all())
            ):
                raise ValueError(f"anchors must be two or more finite, increasing returns; got {self.anchors!r}.")
            if self.count not in (None, len(anchors)):
                raise ValueError(f"count is {self.count}, but there are {len(anchors)} anchors: give one of the two.")
            object.__setattr__(self, "anchors", tuple(anchors.tolist()))
            object.__setattr__(self, "count", len(anchors))
        super().__post_init__()

    def _knots(self, spacer: Spacer) -> np.ndarray:
        ends = spacer(2)
        inside = np.clip(self.anchors, *ends)
        return np.union1d(inside, ends) if len(np.unique(inside)) > 8 else np.union1d(inside, spacer(17))

    def _resized(self, count: int) -> Self:
        if self.anchors is None:
            return super()._resized(count)
        count = int(np.clip(count, 2, self._MOST))
        return dataclasses.replace(self, count=count, anchors=_resampled(self.anchors, count))


@dataclasses.dataclass(frozen=True, repr=False)
class _Translated(_Anchored):
    """`φᵢ(z) = κ(slopeᵢ (z - anchorᵢ))`."""

    slope: Any = dataclasses.field(default=None, kw_only=True)

    _STEEPNESS: ClassVar[float]  # slope times spacing
    _IS_EVEN: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.slope):
            if self.anchors is None or len(self.slope) != len(self.anchors):
                raise ValueError("slope must be one number, or one for each of the anchors.")
            object.__setattr__(self, "slope", tuple(positive_number("slope", each) for each in self.slope))
        elif self.slope is not None:
            object.__setattr__(self, "slope", positive_number("slope", self.slope))

    @staticmethod
    @abc.abstractmethod
    def _shape(y: np.ndarray) -> np.ndarray: ...

    def _steepness(self, count: int) -> float:
        """Bumps with edges leave ripples, which fade only if each spans more anchors as the count grows."""
        return self._STEEPNESS

    def _values(self, z: np.ndarray) -> np.ndarray:
        return self._shape(np.asarray(self.slope) * (z - self.anchors))

    def _placed(self, spacer: Spacer) -> Self:
        count = self.count or self._FIRST
        anchors = self.anchors
        steepness = self._steepness(count)
        if anchors is None:
            beyond = min(count // 6, round(2 / steepness)) if self._IS_SMOOTH else min(count // 4, int(1 / steepness))
            inner = max(count - 2 * beyond, 2)
            is_even = self._IS_EVEN or self.slope is not None
            inside = np.linspace(spacer(2)[0], spacer(2)[1], inner) if is_even else spacer(inner)
            anchors = np.pad(inside, beyond, "reflect", reflect_type="odd")
        slope = steepness / np.gradient(anchors) if self.slope is None else self.slope
        return dataclasses.replace(self, count=None, anchors=anchors, slope=slope)

    def _resized(self, count: int) -> Self:
        if self.count is None or self.slope is None or count == self.count:
            return self if count == self.count else super()._resized(count)
        other = dataclasses.replace(self, slope=None)._resized(count)
        if not np.ndim(self.slope):
            return dataclasses.replace(other, slope=self.slope)
        return dataclasses.replace(other, slope=_resampled(self.slope, len(other.anchors)) * count / self.count)


class Sigmoid(_Translated):
    """`1 / (1 + exp(-y))`, for `y = slope * (z - anchor)`. It is the default.

    Args:
        count: The number of features. By default it is chosen to meet the tolerance.
        anchors: Their centres. By default they cover the returns, closest where the laws need it.
        slope: One number, which makes automatic anchors even, or one for each anchor. By default it
            follows the spacing of the anchors. A slope far from that one gives large errors.
    """

    _STEEPNESS = 1.0
    _shape = staticmethod(special.expit)


class Tanh(_Translated):
    """`tanh(y)`, with the arguments of `Sigmoid`."""

    _STEEPNESS = 0.5
    _shape = staticmethod(lambda y: np.tanh(y))


class Erf(_Translated):
    """`erf(y)`, with the arguments of `Sigmoid`."""

    _STEEPNESS = 0.6
    _shape = staticmethod(special.erf)


class Gaussian(_Translated):
    """`exp(-y² / 2)`, with the arguments of `Sigmoid`."""

    _STEEPNESS = 0.7

    @staticmethod
    def _shape(y: np.ndarray) -> np.ndarray:
        return np.exp(-np.minimum(y**2, 400) / 2)


class Parabolic(_Translated):
    """`1 - y²` where that is positive, with the arguments of `Sigmoid`. Its automatic anchors are even."""

    _IS_SMOOTH = False
    _IS_EVEN = True

    def _steepness(self, count: int) -> float:
        return 1 / (math.ceil(count / 4) + 0.37)  # edges that miss the anchors spread the ripples

    @staticmethod
    def _shape(y: np.ndarray) -> np.ndarray:
        return np.maximum(1 - y**2, 0)


class Quartic(_Translated):
    """`(1 - y²)²` for `|y| < 1`, with the arguments of `Sigmoid`."""

    _IS_SMOOTH = False

    def _steepness(self, count: int) -> float:
        return 1 / math.ceil(count**0.5)

    @staticmethod
    def _shape(y: np.ndarray) -> np.ndarray:
        return np.maximum(1 - y**2, 0) ** 2


class Indicators(_Anchored):
    """Whether the return is at least each of `anchors`. The error falls only as one over `count`."""

    _IS_SMOOTH = False

    def _values(self, z: np.ndarray) -> np.ndarray:
        return 1.0 * (z >= self.anchors)

    def _placed(self, spacer: Spacer) -> Self:
        count = max(self.count or self._FIRST, 2)
        return self if self.anchors else dataclasses.replace(self, count=None, anchors=spacer(count + 2)[1:-1])

    def _averages(self, edges: np.ndarray) -> np.ndarray:
        """Over the cells between edges. At points, a shift smaller than their spacing would go unseen."""
        low = edges[..., :-1, None]
        high = edges[..., 1:, None]
        return _with_constant(np.clip(divide(high - self.anchors, high - low, self._values(low)), 0, 1))


@dataclasses.dataclass(frozen=True, repr=False)
class Sinusoids(Features):
    """A sine and a cosine at each multiple of the frequency `2π / period`. It must exceed the returns' range."""

    period: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.period is not None:
            object.__setattr__(self, "period", positive_number("period", self.period))

    def _values(self, z: np.ndarray) -> np.ndarray:
        index = np.arange(self.count or 0)
        return np.sin(2 * np.pi * z / self.period * (index // 2 + 1) + np.pi / 2 * (index % 2))

    def _placed(self, spacer: Spacer) -> Self:
        return dataclasses.replace(self, period=self.period or 1.3 * float(np.ptp(spacer(2))))

    def _knots(self, spacer: Spacer) -> np.ndarray:
        return np.linspace(spacer(2)[0], spacer(2)[1], max(self.count or 0, 32) + 1)


class Polynomials(Features):
    """`z, z², ...` up to the power `count`. Their means are the moments, and no regression error touches them."""

    _FIRST = 6
    _MOST = 12
    _IS_SMOOTH = False

    def _values(self, z: np.ndarray) -> np.ndarray:
        return z ** np.arange(1, (self.count or 0) + 1)

    def _placed(self, spacer: Spacer) -> Self:
        return self


FAMILIES: dict[str, type[Features]] = {
    family.__name__: family
    for family in (Sigmoid, Tanh, Erf, Gaussian, Parabolic, Quartic, Indicators, Sinusoids, Polynomials)
}


def describe(features: Features) -> dict[str, Any]:
    """As JSON, for files."""
    return {"family": type(features).__name__, **features._arguments()}


def restore(description: dict[str, Any]) -> Features:
    arguments = dict(description)
    return FAMILIES[arguments.pop("family")](**arguments)


def checked(features: Any) -> Features:
    """The argument `features`, where a number is a count of sigmoids."""
    if isinstance(features, Features):
        return features
    if isinstance(features, int | np.integer | None):
        return Sigmoid(None if features is None else int(features))
    raise ValueError(f"features must be a count, or a family such as sp.sketch.Gaussian(30); got {features!r}.")


def _with_constant(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)


def _resampled(values: tuple[float, ...], count: int) -> np.ndarray:
    return np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(values)), values)
