"""Finding a standard random number in the jaxpr of a sampler, and putting another number in its place.

A sampler is the jaxpr of a random coefficient. Simulation replaces one of its numbers by a quasi-random one with the
same law, so that the draws are spread evenly over the paths. See `drawn_by_inversion`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from sdeprob._tracing.jaxprs import array_type, variables_among
from sdeprob._tracing.sources import is_library_code

# The law of the numbers that each of these private functions of `jax.random` draws.
_LAWS = {"_normal": "normal", "_exponential": "exponential", "_uniform": "uniform"}


class StandardDraw(NamedTuple):
    """The equation of a sampler that draws one normal, exponential or uniform number."""

    law: str  # "normal", "exponential" or "uniform"
    jaxpr: Jaxpr  # of the whole sampler
    place: int  # of the equation in the jaxpr

    @property
    def result_type(self) -> ShapedArray:
        """The shape and the dtype of the number."""
        return array_type(self.jaxpr.eqns[self.place].outvars[0])

    def bounds(self, inputs: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Returns the ends of a uniform number's range, for these inputs of the sampler.

        The law must be uniform. That draw's own arguments are `(key, minval, maxval)`, and the sampler may compute the
        last two, so the equations before it are evaluated.
        """
        _, *ends = self.jaxpr.eqns[self.place].invars
        before_the_draw = self.jaxpr.replace(eqns=self.jaxpr.eqns[: self.place], outvars=ends)
        low, high = jax.core.eval_jaxpr(before_the_draw, (), *inputs)
        return low, high

    def sample_with(self, number: jax.Array, inputs: Sequence[jax.Array]) -> jax.Array:
        """Returns what the sampler gives for these inputs, if the draw gives this number.

        The draw's equation is removed, and its result becomes one more input. A uniform number must lie within
        `bounds`.
        """
        jaxpr = self.jaxpr
        (result,) = jaxpr.eqns[self.place].outvars
        other_equations = jaxpr.eqns[: self.place] + jaxpr.eqns[self.place + 1 :]
        taking_the_number = jaxpr.replace(invars=[*jaxpr.invars, result], eqns=other_equations)
        number = number.astype(self.result_type.dtype).reshape(self.result_type.shape)
        return jax.core.eval_jaxpr(taking_the_number, (), *inputs, number)[0]


def first_standard_draw(jaxpr: Jaxpr, key_data: Var) -> StandardDraw | None:
    """Returns the first draw of one real number that can be replaced without changing the sampler's law, if any.

    Its key must come from the input `key_data`, since a key of the user's own gives the same number at every call. No
    other equation may use that key, since the two would then be dependent.
    """
    from_key_data = {key_data}
    for place, equation in enumerate(jaxpr.eqns):
        law = _law_drawn_by(equation)
        if law is not None:
            key = equation.invars[0]
            result_type = array_type(equation.outvars[0])
            is_one_real = result_type.size == 1 and result_type.dtype.kind == "f"
            if is_one_real and isinstance(key, Var) and key in from_key_data and _count_uses(jaxpr, key) == 1:
                return StandardDraw(law, jaxpr, place)
        if not from_key_data.isdisjoint(variables_among(equation.invars)):
            from_key_data.update(equation.outvars)
    return None


def _law_drawn_by(equation: JaxprEqn) -> str | None:
    """Returns the law of the numbers that the equation draws, if it calls one of JAX's three standard samplers."""
    if equation.primitive.name != "jit":
        return None
    if not is_library_code(equation.params["jaxpr"].jaxpr.debug_info.func_filename):
        return None
    return _LAWS.get(equation.params["name"])


def _count_uses(jaxpr: Jaxpr, variable: Var) -> int:
    return sum(atom is variable for equation in jaxpr.eqns for atom in equation.invars)
