"""The elementary functions in vector form, which C's mathematical library lacks.

Each docstring gives the greatest error in units of the last place (ulp), in either precision, and the tests hold the
function to it. As in XLA, a subnormal number counts as zero. The reductions of the argument are Cody and Waite's.

Each polynomial has as many terms as its precision needs for that error, which is why many lengths depend on `x.bits`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from sdeprob.simulation.native.scalars import (
    Operand,
    Scalar,
    Variable,
    clip,
    intrinsic,
    lane_by_lane,
    maximum,
    minimum,
    where,
)

# Each constant is the exact sum of its parts, to about three times the digits of a double.
_LOG_OF_TWO = (0.6931471805599453, 2.3190468138462996e-17, 5.707708438416212e-34)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_TWO_THIRDS = (0.6666666666666666, 3.700743415417188e-17)
_LARGEST_ANGLE = 1e5  # past which three parts of π no longer give the remainder in full


def from_c_library(name: str, *operands: Scalar) -> Scalar:
    """Calls the double-precision function of this name for each lane, at some 20 times the cost of a vector form."""

    def call(*scalars: Scalar) -> Scalar:
        arguments = [(scalar.type, scalar.name) for scalar in scalars]
        return scalars[0].result(scalars[0].code.call(name, "double", arguments))

    return lane_by_lane(call, *(operand.astype(np.float64) for operand in operands)).astype(operands[0].dtype)


def exp(x: Scalar) -> Scalar:
    """The error is at most 2 ulp. A result under 1.5 times the least normal number is 0."""
    half_scale, excess = _exponential_parts(x)
    return (2 * excess + 2) * half_scale


def expm1(x: Scalar) -> Scalar:
    """The error is at most 3 ulp."""
    half_scale, excess = _exponential_parts(x)
    value = 2 * (half_scale * excess + (half_scale - 0.5))
    # An infinite scale could give NaN above. `x * inf` is infinite for a large `x`, and NaN for a NaN.
    return where(half_scale < np.inf, value, x * np.inf)


def log(x: Scalar) -> Scalar:
    """The error is at most 2 ulp."""
    exponent, mantissa = _logarithm_parts(x)
    # With x = 2ⁿ (1 + f), log x = n log 2 + log(1 + f). Below, `fraction` is f, which is exact, and `ratio` is s.
    # With s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - 2 s²/3 - 2 s⁴/5 - ...).
    fraction = mantissa - 1
    ratio = fraction / (mantissa + 1)
    square = ratio * ratio
    series = square * _polynomial([2 / (2 * k + 3) for k in range(10 if x.bits == 64 else 4)], square)
    high, low, _ = _in_parts(_LOG_OF_TWO, x.dtype)
    # `log 2` is `high + low`. The small terms are added first, so that the large one is rounded only once.
    value = _fused(exponent, high, exponent * low + (fraction - ratio * (fraction - series)))
    return _at_the_ends_of_log(x, value)


def log1p(x: Scalar) -> Scalar:
    """The error is at most 3 ulp."""
    # `log(1 + x)` is `log(rounded) + lost / rounded` to first order. That term is left out where it could be NaN.
    rounded = 1 + x
    lost = x - (rounded - 1)
    return log(rounded) + where((rounded > 0) & (rounded < np.inf), lost / rounded, 0)


def tanh(x: Scalar) -> Scalar:
    """The error is at most 4 ulp."""
    # With `g = expm1(2 |x|) / 2` it is `g / (g + 1)`. Past 20 that rounds to 1, and an infinite `g` would give NaN.
    half_scale, excess = _exponential_parts(2 * minimum(abs(x), 20))
    half_growth = half_scale * excess + (half_scale - 0.5)
    return intrinsic("copysign", half_growth / (half_growth + 1), x)


def logistic(x: Scalar) -> Scalar:
    """The error is at most 3 ulp."""
    return 1 / (1 + exp(-x))


def sin(x: Scalar) -> Scalar:
    """The error is at most 2 ulp."""
    return _unless_large(x, _sine(x, 0), "sin")


def cos(x: Scalar) -> Scalar:
    """The error is at most 2 ulp."""
    return _unless_large(x, _sine(x, 1), "cos")


def tan(x: Scalar) -> Scalar:
    """The error is at most 4 ulp."""
    return _unless_large(x, _sine(x, 0) / _sine(x, 1), "tan")


def power(x: Scalar, y: Scalar) -> Scalar:
    """The error is at most 2 ulp, and none for a whole power of a whole number if the result is below 2⁴⁸.

    It computes `exp(y log |x|)`. A float32 is widened first, since `_precise_log` takes only doubles.
    """
    if x.bits == 32:
        return power(x.astype(np.float64), y.astype(np.float64)).astype(np.float32)
    size = abs(x)
    # The exponential magnifies any error in its argument, so that is computed to more digits than a double has.
    high, low = _precise_log(size)
    product = y * high
    # Past 1000 the result is 0 or infinite anyway, and the correction could be large or NaN.
    rest = where(abs(product) < 1000, _fused(y, high, -product) + y * low, 0)
    half_scale, excess = _exponential_parts(product, rest)
    value = (2 * excess + 2) * half_scale
    # Below 2⁴⁸ an error of 2 ulp is at most 1/16, so rounding makes a whole power exact.
    value = where(_is_whole(size) & _is_whole(y) & (y > 0) & (value < 2.0**48), intrinsic("rint", value), value)
    # The rest follows C's `pow`. An odd power keeps the sign of `x`, and a fractional power of a finite negative `x`
    # is NaN. Any number to the power 0, 1 to any power, and -1 to an infinite power are 1.
    value = where(_is_whole(y) & ~_is_whole(y * 0.5), intrinsic("copysign", value, x), value)
    value = where((x < 0) & (x > -np.inf) & ~_is_whole(y), np.nan, value)
    is_one = y.compare("eq", 0) | x.compare("eq", 1) | (size.compare("eq", 1) & abs(y).compare("eq", np.inf))
    return where(is_one, 1, value)


def erf(x: Scalar) -> Scalar:
    """The error is at most 8 ulp."""
    # Near 0, `1 - erfc(x)` would lose its digits, so Taylor's series serves there.
    terms = range(13 if x.bits == 64 else 7)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in terms]
    return where(abs(x) < 0.5, x * _polynomial(series, x * x), intrinsic("copysign", 1 - _upper_tail(abs(x)), x))


def erfc(x: Scalar) -> Scalar:
    """The error is at most 32 ulp."""
    tail = _upper_tail(abs(x))
    return where(x < 0, 2 - tail, tail)


def erf_inv(x: Scalar) -> Scalar:
    """The error is at most 32 ulp. The variables of the two polynomials are those of Giles (2010)."""
    # `erfinv(x) / x` is a polynomial in the depth up to 6.25, and beyond that one in its root, from 2.5 = √6.25. The
    # depth is infinite at ±1 and NaN beyond, and so is the result.
    depth = -log((1 - x) * (1 + x))
    is_double = x.bits == 64
    central = _interpolated(_inverse_erf_ratio, 0.0, 6.25, 26 if is_double else 10, depth)
    largest_root = 6.1 if is_double else 4.1  # of the depth, for the float next to 1
    tail = _interpolated(_inverse_erf_ratio_by_root, 2.5, largest_root, 36 if is_double else 9, sqrt(depth))
    return x * where(depth < 6.25, central, where(depth < np.inf, tail, depth))


def sqrt(x: Scalar) -> Scalar:
    """The result is correctly rounded."""
    return intrinsic("sqrt", x)


def _exponential_parts(x: Scalar, rest: Scalar | None = None) -> tuple[Scalar, Scalar]:
    """Returns `h` and `e` such that `exp(x + rest) = 2 h (1 + e)`, where `h` is a power of two, 0 or infinity.

    `2 h` is the power of two nearest to the result. It is halved since it can overflow when the result does not. `e` is
    kept apart from the 1, so that `expm1` loses no digits. `rest` is a correction of the size of rounding.
    """
    info = np.finfo(x.dtype)
    # At these two ends the exponent's field below is all zeros or all ones, which makes `h` 0 or infinity.
    x = clip(x, info.minexp * math.log(2), (info.maxexp + 1) * math.log(2))
    count, bits = _nearest_whole(x * (1 / math.log(2)))
    # This writes `2 ** (count - 1)` bit by bit. The bias of the exponent's field is `maxexp - 1`.
    half_scale = ((bits + (info.maxexp - 2)) << info.nmant).view(x.dtype)
    high, low, _ = _in_parts(_LOG_OF_TWO, x.dtype)
    # The remainder `r = x - count log 2` is within `log(2) / 2` of 0, and `e = r + r² (1/2! + r/3! + ...)`.
    remainder = _fused(count, -high, x) - count * low
    if rest is not None:
        remainder = remainder + rest
    series = _polynomial([1 / math.factorial(k) for k in range(2, 14 if x.bits == 64 else 8)], remainder)
    return half_scale, remainder + remainder * remainder * series


def _logarithm_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns `n` and `m` such that a positive, finite `x` is `2ⁿ m`, with `m` from `√½` to `√2`."""
    whole = np.dtype(f"int{x.bits}")
    digits = np.finfo(x.dtype).nmant
    bits = x.view(whole)
    # Subtracting the bits of `√½` makes the exponent's field step up at a mantissa of `√2`, and not at 2.
    exponent = (bits - np.array(math.sqrt(0.5), x.dtype).view(whole).item()) >> digits
    # Without AVX-512, only 32-bit integers convert to floats in vector form.
    return exponent.astype(np.int32).astype(x.dtype), (bits - (exponent << digits)).view(x.dtype)


def _at_the_ends_of_log(x: Scalar, value: Scalar) -> Scalar:
    """Returns the value for a positive, finite `x`, and otherwise what the logarithm is: infinite or NaN."""
    return where(x > 0, where(x < np.inf, value, x), where(x.compare("eq", 0), x.like(-np.inf), np.nan))


def _precise_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns two doubles whose sum is the logarithm to about 64 bits. Each `_low` is what its partner rounded off.

    `power` needs it. With `x = 2ⁿ m` and the ratio `s = (m - 1) / (m + 1)`, the logarithm is
    `n log 2 + 2 s + s³ (2/3 + 2 s²/5 + ...)`. Only the small terms after `2/3` are summed in plain doubles.
    """
    exponent, mantissa = _logarithm_parts(x)
    numerator = mantissa - 1
    denominator, denominator_low = _exact_sum(mantissa.like(1), mantissa)
    ratio = numerator / denominator
    # This is the division's exact remainder, over the denominator.
    ratio_low = (_fused(-ratio, denominator, numerator) - ratio * denominator_low) / denominator
    square, square_low = _exact_product(ratio, ratio)
    cube, cube_low = _exact_product(square, ratio)
    # To first order, `(s + δ)³ = s³ + 3 s² δ`. Here and below, products of two low parts are too small to count.
    cube_low = cube_low + square_low * ratio + 3 * square * ratio_low
    series = square * _polynomial([2 / (2 * k + 5) for k in range(11)], square)
    factor, factor_low = _exact_sum(x.like(_TWO_THIRDS[0]), series)
    term, term_low = _exact_product(cube, factor)
    term_low = term_low + cube_low * factor + cube * (factor_low + _TWO_THIRDS[1])
    base, base_low = _exact_product(exponent, x.like(_LOG_OF_TWO[0]))
    partial, partial_low = _exact_sum(base, 2 * ratio)
    total, total_low = _exact_sum(partial, term)
    low = total_low + partial_low + term_low + base_low + exponent * _LOG_OF_TWO[1] + 2 * ratio_low
    return _at_the_ends_of_log(x, total), low


def _exact_sum(first: Scalar, second: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the rounded sum, and its error (Knuth's algorithm)."""
    first = _rounded(first)
    second = _rounded(second)
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)


def _exact_product(first: Scalar, second: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the rounded product, and its error."""
    product = _rounded(first * second)
    return product, _fused(first, second, -product)


def _rounded(x: Scalar) -> Scalar:
    """Returns the same number, which LLVM may no longer fuse into a later sum.

    `Scalar` lets LLVM fuse a product and a sum into one rounding. The exact sum and product rely on each rounding.
    """
    return intrinsic("arithmetic.fence", x)


def _sine(x: Scalar, quarter_turns: int) -> Scalar:
    """Returns the sine of `x` plus so many right angles.

    It writes `x` as `count` right angles and a remainder `r` within `π / 4` of 0. The four quadrants then give `sin r`,
    `cos r`, `-sin r` and `-cos r`. It is accurate only up to `_LARGEST_ANGLE`.
    """
    count, bits = _nearest_whole(x * (2 / math.pi))
    remainder = x
    for part in _in_parts(_HALF_PI, x.dtype):
        remainder = _fused(count, -part, remainder)
    square = remainder * remainder
    terms = range(1, 9 if x.bits == 64 else 6)
    sine = remainder + remainder * square * _polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in terms], square)
    cosine = 1 + square * _polynomial([(-1) ** k / math.factorial(2 * k) for k in terms], square)
    # The two lowest bits are the quadrant, also for a negative count: bit 0 picks the cosine, and bit 1 the sign.
    quadrant = bits + quarter_turns
    value = where((quadrant & 1).astype(bool), cosine, sine)
    return where((quadrant & 2).astype(bool), -value, value)


def _unless_large(angle: Scalar, value: Scalar, function: str) -> Scalar:
    """Returns the value, or for a large angle that of the C library's function, which is called only if need be."""
    is_large = abs(angle) > _LARGEST_ANGLE
    result = Variable(value, angle.varies)
    with angle.code.only_if(is_large.in_any_lane().name):
        result.set(where(is_large, from_c_library(function, angle), value))
    return result.get()


def _upper_tail(x: Scalar) -> Scalar:
    """Returns `erfc(x)` for `x ≥ 0`, as `t exp(-x²)` times a polynomial in `t = 3 / (3 + x)`."""
    # At 30 the result has already underflowed to 0. There `t` is 1/11, which is the lower end of the fit.
    x = minimum(x, 30)
    t = 3 / (3 + x)
    square, square_low = _exact_product(x, x)
    half_scale, excess = _exponential_parts(-square, -square_low)
    factor = t * _interpolated(_scaled_erfc, 1 / 11, 1.0, 23 if x.bits == 64 else 10, t)
    return (2 * excess + 2) * factor * half_scale


def _scaled_erfc(t: np.ndarray) -> np.ndarray:
    """Returns `erfc(x) exp(x²) / t` at the `x` for which `t = 3 / (3 + x)`."""
    return special.erfcx(3 / t - 3) / t


def _inverse_erf_ratio(depth: np.ndarray) -> np.ndarray:
    """Returns `erfinv(x) / x` at the `x` for which `1 - x² = exp(-depth)`."""
    x = np.sqrt(-np.expm1(-depth))
    return np.where(x < 0.5, special.erfinv(x), special.erfcinv(np.exp(-depth) / (1 + x))) / x


def _inverse_erf_ratio_by_root(root: np.ndarray) -> np.ndarray:
    return _inverse_erf_ratio(root**2)


def _interpolated(
    function: Callable[[np.ndarray], np.ndarray], low: float, high: float, degree: int, x: Scalar
) -> Scalar:
    """Evaluates a polynomial that follows a smooth function from `low` to `high`."""
    centred = maximum((x - (low + high) / 2) * (2 / (high - low)), -1)
    return _polynomial(_fitted(function, low, high, degree), centred)


@functools.cache
def _fitted(function: Callable[[np.ndarray], np.ndarray], low: float, high: float, degree: int) -> list[float]:
    """Returns the coefficients of a least-squares fit at Chebyshev's nodes, in a variable from -1 to 1."""
    nodes = np.polynomial.chebyshev.chebpts1(16 * degree)  # many, so that SciPy's own rounding averages out
    values = function((low + high) / 2 + (high - low) / 2 * nodes)
    fit = Chebyshev.fit(nodes, values, degree, domain=(-1, 1))
    fit += Chebyshev.fit(nodes, values - fit(nodes), degree, domain=(-1, 1))  # which removes the first fit's rounding
    return list(map(float, fit.convert(kind=Polynomial).coef.real))


def _polynomial(coefficients: Sequence[float], x: Scalar) -> Scalar:
    """The constant term comes first. Even and odd terms make two chains, which the processor runs side by side."""
    square = x * x

    def chain(terms: Sequence[float]) -> Scalar:
        total = x.like(terms[-1])
        for term in terms[-2::-1]:
            total = total * square + term
        return total

    return chain(coefficients[::2]) + x * chain(coefficients[1::2])


def _nearest_whole(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns the nearest whole number to a moderate `x`: as a float, and in the lowest bits of an integer."""
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # a sum with this has no bits left for a fraction
    shifted = x + shift
    return shifted - shift, shifted.view(f"int{x.bits}")


def _is_whole(x: Scalar) -> Scalar:
    return intrinsic("rint", x).compare("eq", x)


def _fused(first: Scalar, second: Operand, addend: Scalar) -> Scalar:
    """Returns `first * second + addend` with one rounding, on any processor."""
    return intrinsic("fma", first, first.like(second), addend)


def _in_parts(parts: Sequence[float], dtype: np.dtype) -> Sequence[float]:
    """Returns three numbers of this type that have the same sum as the given doubles.

    Each is the rounding error of those before it. Subtracting multiples of them in turn reduces an argument without
    losing digits, in float32 too.
    """
    narrow_parts: list[float] = []
    for _ in range(3):
        rest = math.fsum([*parts, *(-part for part in narrow_parts)])
        narrow_parts.append(float(dtype.type(rest)))
    return narrow_parts
