"""Rewriting a sampler as a function of standard normal numbers, which importance sampling can then choose.

A sampler is the jaxpr of a random coefficient or of a prior. Nearly all of NumPyro's are built from a few of
`jax.random`'s. Each of those is replaced by a function of normals that has exactly the same law. Any other keeps its
own random numbers.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import user_context

from sdeprob._tracing.evaluation import bind, evaluate, written_out
from sdeprob._tracing.jaxprs import array_type, variables_among
from sdeprob._tracing.sources import calls_a_library

_COUNTED_DEVIATIONS = 9  # below the mean, from where the probabilities of a count are added up
_LEAST_PROBABILITY = 1e-30  # of a count above the mean, at which that sum ends


class NormalSampler(NamedTuple):
    """A sampler, with the draws in it that normals replace.

    Attributes:
        sizes: For the `id` of each such equation, in order, the number of normals that it takes.
    """

    jaxpr: ClosedJaxpr
    sizes: dict[int, int]

    @classmethod
    def of(cls, sampler: Jaxpr, key_data: Var) -> "NormalSampler":
        """Finds the draws whose keys come from the input `key_data`, and serve nothing else.

        A key of the user's own gives the same number at every call, and two draws with one key are dependent.
        """
        closed = written_out(sampler, keeps=lambda equation: _law_of(equation) is not None)
        uses = collections.Counter(atom for equation in closed.eqns for atom in variables_among(equation.invars))
        from_key_data = {closed.invars[sampler.invars.index(key_data)]}
        sizes = {}
        for equation in closed.eqns:
            if from_key_data.isdisjoint(variables_among(equation.invars)):
                continue
            from_key_data.update(equation.outvars)
            law = _law_of(equation)
            key = equation.invars[0]
            if law is not None and isinstance(key, Var) and key in from_key_data and uses[key] == 1:
                sizes[id(equation)] = array_type(equation.outvars[0]).size * _normals_in_a_draw(law, equation)
        return cls(closed, sizes)

    @property
    def size(self) -> int:
        """The number of normals that it takes."""
        return sum(self.sizes.values())

    def __call__(self, inputs: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
        """Returns the sampler's result for these inputs, with its draws made from this vector of normals."""
        firsts = dict(zip(self.sizes, np.cumsum([0, *self.sizes.values()]).tolist(), strict=False))

        def rule(equation: JaxprEqn, arguments: Sequence[jax.Array]) -> list[jax.Array]:
            if id(equation) not in self.sizes:
                with user_context(equation.source_info.traceback):
                    return bind(equation, arguments)
            result_type = array_type(equation.outvars[0])
            first = firsts[id(equation)]
            own = normals[first : first + self.sizes[id(equation)]].reshape(*result_type.shape, -1)
            return [_FROM_NORMALS[str(_law_of(equation))](equation, arguments, own).astype(result_type.dtype)]

        return evaluate(self.jaxpr, inputs, rule)[0]


def exponential_at(normal: jax.Array) -> jax.Array:
    """Returns the standard exponential at the normal's level, `-log Φ(-z)`, with full precision in both tails."""
    tail = lax.erfc(jnp.abs(normal) / math.sqrt(2)) / 2
    return jnp.where(normal > 0, -jnp.log(tail), -jnp.log1p(-tail))


def _level_at(normal: jax.Array) -> jax.Array:
    """Returns `Φ(z)`, which stays below 1."""
    return jnp.minimum(lax.erfc(-normal / math.sqrt(2)) / 2, 1 - jnp.finfo(normal.dtype).epsneg)


def _law_of(equation: JaxprEqn) -> str | None:
    """Returns the name of the sampler that the equation calls, if it is one of those in `_FROM_NORMALS`."""
    if equation.primitive.name == "random_gamma":
        return "random_gamma"
    name = equation.params.get("name")
    is_known = equation.primitive.name == "jit" and name in _FROM_NORMALS and calls_a_library(equation)
    return name if is_known and array_type(equation.outvars[0]).dtype.kind in "fi" else None


def _normals_in_a_draw(law: str, equation: JaxprEqn) -> int:
    if law == "_categorical":
        return array_type(equation.invars[1]).shape[-1]
    return 3 if law == "random_gamma" else 1


# Each of these takes the equation, its arguments, and normals with one axis more than its result.


def _normal(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    return normals[..., 0]


def _exponential(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    return exponential_at(normals[..., 0])


def _uniform(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    _, low, high = arguments
    return low + (high - low) * _level_at(normals[..., 0])


def _categorical(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    """Takes the first of some exponential clocks, whose rates are the probabilities.

    With one uniform number, a rare category between two others would be a narrow window. Here each category is the tail
    of a normal of its own.
    """
    return jnp.argmax(arguments[1] / exponential_at(-normals), axis=-1)


def _gamma(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    """Makes the first proposal of Marsaglia and Tsang's (2000) method. If that is rejected, JAX's own draw stands.

    The three normals give the proposal, the level that accepts it, and the factor `U^(1/a)` for a shape `a` below 1.
    """
    shape = arguments[1]
    proposal, acceptance, factor = jnp.unstack(normals, axis=-1)
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    root = 1 + proposal / jnp.sqrt(9 * d)
    log_cube = 3 * jnp.log(jnp.where(root > 0, root, 1))
    log_acceptance = proposal**2 / 2 + d * (1 - root**3 + log_cube)
    is_accepted = (root > 0) & (-exponential_at(acceptance) < log_acceptance)
    log_draw = jnp.log(d) + log_cube - jnp.where(shape < 1, exponential_at(-factor) / shape, 0)
    draw = log_draw if equation.params["log_space"] else jnp.exp(log_draw)
    return jnp.where(is_accepted, draw, bind(equation, arguments)[0])


def _poisson(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    mean = arguments[1]

    def log_probability(count: jax.Array) -> jax.Array:
        return jax.scipy.special.xlogy(count, mean) - mean - lax.lgamma(count + 1)

    return _count_at(normals[..., 0], log_probability, mean, mean, np.inf)


def _binomial(equation: JaxprEqn, arguments: Sequence[jax.Array], normals: jax.Array) -> jax.Array:
    chance = arguments[1]
    trials = jnp.asarray(arguments[2], normals.dtype)

    def log_probability(count: jax.Array) -> jax.Array:
        log_ways = lax.lgamma(trials + 1) - lax.lgamma(count + 1) - lax.lgamma(trials - count + 1)
        return log_ways + jax.scipy.special.xlogy(count, chance) + jax.scipy.special.xlog1py(trials - count, -chance)

    return _count_at(normals[..., 0], log_probability, trials * chance, trials * chance * (1 - chance), trials)


def _count_at(
    normal: jax.Array,
    log_probability: Callable[[jax.Array], jax.Array],
    mean: jax.Array,
    variance: jax.Array,
    most: jax.Array | float,
) -> jax.Array:
    """Returns the quantile of a count at the normal's level, by adding up its probabilities."""
    level = _level_at(normal)
    # The further counts allow for a law that is skewed to the left, as a binomial one with a high chance is.
    first = jnp.floor(mean - _COUNTED_DEVIATIONS * (jnp.sqrt(variance) + 2))
    first = jnp.broadcast_to(jnp.maximum(first, 0), level.shape).astype(level.dtype)

    def is_short(state: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        count, probability, total = state
        # Rounding may keep the total below the level for ever.
        is_worth_adding = (count < mean) | (probability > _LEAST_PROBABILITY)
        return (total < level) & (count < most) & is_worth_adding

    def add_one(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        count, _, total = state
        goes_on = is_short(state)
        count += goes_on
        probability = jnp.exp(log_probability(count)).astype(level.dtype)
        return count, probability, total + jnp.where(goes_on, probability, 0)

    at_first = jnp.exp(log_probability(first)).astype(level.dtype)
    return lax.while_loop(lambda state: is_short(state).any(), add_one, (first, at_first, at_first))[0]


# The keys are the names of private functions of `jax.random` and of NumPyro, and that of one primitive.
_FROM_NORMALS: dict[str, Callable[[JaxprEqn, Sequence[jax.Array], jax.Array], jax.Array]] = {
    "_normal": _normal,
    "_exponential": _exponential,
    "_uniform": _uniform,
    "_categorical": _categorical,
    "random_gamma": _gamma,
    "_poisson": _poisson,
    "_binomial": _binomial,
}
