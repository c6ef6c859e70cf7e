"""JAX's elementwise primitives, as functions of scalars. The keyword arguments of each are the parameters it knows."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import lax

from sdeprob.simulation.native import elementary
from sdeprob.simulation.native.program import Unsupported
from sdeprob.simulation.native.scalars import BOOL, Scalar, clip, intrinsic, maximum, minimum, where


class Elementwise(NamedTuple):
    """The rule of an elementwise primitive."""

    function: Callable[..., Scalar]
    cost: int = 1  # the rough number of instructions


def _select(which: Scalar, *cases: Scalar) -> Scalar:
    """Returns the case that `which` numbers. A number out of range gives the nearest case."""
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which >= number, case, chosen)
    return chosen


def _convert(x: Scalar, *, new_dtype: np.dtype) -> Scalar:
    return x.astype(new_dtype)


def _bitcast(x: Scalar, *, new_dtype: np.dtype) -> Scalar:
    return x.view(new_dtype)


def _sign(x: Scalar) -> Scalar:
    """A zero keeps its sign and a NaN stays one, as in XLA, so both are returned as they are."""
    return where(x > 0, 1, where(x < 0, -1, x))


def _round(x: Scalar, *, rounding_method: lax.RoundingMethod) -> Scalar:
    return intrinsic("rint" if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else "round", x)


def _integer_power(x: Scalar, *, y: int) -> Scalar:
    """Returns `x` to a power that is known while compiling, by repeated squaring."""
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y <= 1:
        return x if y else x.like(1)
    even = _integer_power(x * x, y=y // 2)
    return even * x if y % 2 else even


def _power(x: Scalar, y: Scalar) -> Scalar:
    if not x.is_float:
        raise Unsupported("a power of an integer")
    # These powers need at most one product, which is correctly rounded and far quicker than the general form.
    if y.known in (0, 1, 2):
        return _integer_power(x, y=int(y.known))
    return elementary.power(x, y.astype(x.dtype))


def _polynomial(x: Scalar, *coefficients: Scalar, unroll: int | None = None) -> Scalar:
    """The constant term comes first. `unroll` is named only so that `reading` accepts that parameter."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _next_after(x: Scalar, towards: Scalar) -> Scalar:
    """Returns the float next to `x` in the direction of `towards`. Its bits, read as an integer, differ by 1."""
    whole = f"int{x.bits}"
    grows = (towards > x) ^ (x < 0)
    moved = (x.view(whole) + where(grows, x.view(whole).like(1), -1)).view(x.dtype)
    least = intrinsic("copysign", x.like(np.finfo(x.dtype).smallest_subnormal), towards)
    result = where(x.compare("eq", towards), towards, where(x.compare("eq", 0), least, moved))
    return where(x.is_nan() | towards.is_nan(), np.nan, result)


def _compare(relation: str, x: Scalar, y: Scalar) -> Scalar:
    return x.compare(relation, y)


def _compare_in_total_order(relation: str, x: Scalar, y: Scalar) -> Scalar:
    """In the total order of IEEE 754, -0 is below 0, and a NaN is beyond the infinity of its sign."""

    def rank(number: Scalar) -> Scalar:
        bits = number.view(f"int{number.bits}")
        # A float is a sign and a magnitude. Flipping the magnitude of a negative one puts the integers in order.
        return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    return rank(x).compare(relation, rank(y)) if x.is_float else x.compare(relation, y)


def _shift(instruction: str, x: Scalar, places: Scalar) -> Scalar:
    return x.shifted(instruction, places)


_CHEAP: dict[str, Callable[..., Scalar]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rem": operator.mod,
    "neg": operator.neg,
    "abs": operator.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: clip(x, low, high),
    "select_n": _select,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "sign": _sign,
    "round": _round,
    "floor": functools.partial(intrinsic, "floor"),
    "ceil": functools.partial(intrinsic, "ceil"),
    "population_count": functools.partial(intrinsic, "ctpop"),
    "is_finite": lambda x: abs(x) < np.inf,
    "square": lambda x: x * x,
    "integer_pow": _integer_power,
    "sqrt": elementary.sqrt,
    "rsqrt": lambda x: 1 / elementary.sqrt(x),
    "nextafter": _next_after,
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
    **{relation: functools.partial(_compare, relation) for relation in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{relation}_to": functools.partial(_compare_in_total_order, relation) for relation in ("eq", "lt", "le")},
}
_IN_VECTOR_FORM = ("exp", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "tan", "erf", "erfc", "erf_inv")
_FROM_C_LIBRARY = ("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt", "exp2", "lgamma")

# These are rough numbers of instructions, which decide what is unrolled and what is memoised.
_ELEMENTARY_COST = 40
_POLYNOMIAL_COST = 10
_POWER_COST = 150

ELEMENTWISE = {
    **{name: Elementwise(function) for name, function in _CHEAP.items()},
    **{name: Elementwise(getattr(elementary, name), _ELEMENTARY_COST) for name in _IN_VECTOR_FORM},
    **{
        name: Elementwise(functools.partial(elementary.from_c_library, name), _ELEMENTARY_COST)
        for name in _FROM_C_LIBRARY
    },
    "polynomial": Elementwise(_polynomial, _POLYNOMIAL_COST),
    "pow": Elementwise(_power, _POWER_COST),
}
