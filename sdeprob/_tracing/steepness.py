"""Telling which equations of a jaxpr can rise so steeply that values which no path has reached decide their mean.

The mean of `xⁿ` for a standard normal `x` comes from `√n` deviations out, so a high power hides an outcome just as an
exponential does. A quotient can have a pole or a narrow spike wherever its denominator is small.
"""

import math
from collections.abc import Callable

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from sdeprob._tracing.jaxprs import Atom, array_type

STEEP_DEGREE = 5  # of a polynomial; the mean of a lower one comes from values that ordinary paths reach

_PRODUCTS = frozenset({"mul", "dot_general"})
_OF_ANY_DEGREE = frozenset({"sinh", "cosh", "tan"})
_BOUNDED_OR_SLOW = frozenset(
    {"tanh", "logistic", "erf", "erfc", "sin", "cos", "atan", "atan2", "sign", "log", "log1p", "sqrt", "cbrt"}
)


def degree_of(equation: JaxprEqn, degree_of_argument: Callable[[Atom], float]) -> float:
    """Returns the degree of the equation's result as a polynomial in what varies, or ∞ if it may outgrow them all.

    A function that is bounded or that grows slowly counts as a new variable, of degree 1.
    """
    name = equation.primitive.name
    degrees = [degree_of_argument(atom) for atom in equation.invars]
    if name in _PRODUCTS:
        return sum(degrees)
    if name in _OF_ANY_DEGREE:
        return math.inf
    if name in _BOUNDED_OR_SLOW or array_type(equation.outvars[0]).dtype == bool:
        return 1
    if name in ("reduce_prod", "cumprod"):
        shape = array_type(equation.invars[0]).shape
        axes = equation.params.get("axes") or [equation.params.get("axis", 0)]
        return degrees[0] * math.prod(shape[axis] for axis in axes) if shape else degrees[0]
    exponent = _exponent(equation)
    return max(degrees) if exponent is None else max(max(degrees) * abs(exponent), 1)


def denominator_of(equation: JaxprEqn) -> Atom | None:
    """Returns what the equation divides by, if anything."""
    if equation.primitive.name == "div":
        return equation.invars[1]
    exponent = _exponent(equation)
    may_be_negative = exponent is not None and (exponent < 0 or math.isinf(exponent))
    return equation.invars[0] if may_be_negative else None


def _exponent(equation: JaxprEqn) -> float | None:
    """Returns the exponent of a power, which is ∞ unless it is written in the jaxpr, or `None` for anything else."""
    name = equation.primitive.name
    if name == "pow":
        exponent = equation.invars[1]
        return float(exponent.val) if isinstance(exponent, Literal) and not np.ndim(exponent.val) else math.inf
    return {"integer_pow": equation.params.get("y"), "square": 2, "rsqrt": -0.5}.get(name)
