"""Uncertain parameters, of which each path draws its own values.

Such a parameter is a NumPyro distribution, or the `Draws` of a posterior. Coefficients are traced with an `Open`
placeholder for it. Each path then replaces the placeholders by its own values: `supplied(tree, drawn(priors, key))`.
"""

import contextlib
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, ArrayLike, KeyData, Tree, as_key, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.fingerprints import array_bytes, fingerprint, fresh_jaxpr
from sdeprob.errors import ModelError
from sdeprob.problem.values import is_distribution

_DRAWS_FOR_A_MEDIAN = 15  # their median is a distribution's typical value; an odd number has a middle one


class Draws(eqx.Module):
    """A parameter's posterior draws, on the first axis. All such parameters of a model are drawn together."""

    values: Array

    def __repr__(self) -> str:
        return f"Draws({len(self.values)})"


class Open(eqx.Module):
    """A placeholder in a traced coefficient, for numbers that are supplied later under `name`.

    Until then, the `typical` value stands in for them.
    """

    typical: Array
    name: str = eqx.field(static=True)


def is_open(node: object) -> bool:
    return isinstance(node, Open)


def is_uncertain(value: object) -> bool:
    return isinstance(value, Draws) or is_distribution(value)


def uncertain(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those parameters that are distributions or posterior draws."""
    priors = {name: value for name, value in params.items() if is_uncertain(value)}
    posterior_sizes = {len(prior.values) for prior in priors.values() if isinstance(prior, Draws)}
    if len(posterior_sizes) > 1:
        raise ModelError("params holds draws from posteriors of different sizes: give them all to one with_draws.")
    return priors


def opened(name: str, prior: Any) -> Open:
    """Returns the placeholder for an uncertain parameter, with the median of some draws as its typical value.

    Of posterior draws that are being traced, the first is taken instead.
    """
    if isinstance(prior, Draws):
        typical = prior.values[0] if is_traced(prior) else np.median(prior.values, axis=0)
        return Open(typical, name)
    with jax.ensure_compile_time_eval():  # so that a concrete prior gives a concrete value, even within `jit`
        try:
            typical = _sample_median(prior, code_fingerprint({name: prior}))
        except NotImplementedError:
            raise ModelError(
                f"params[{name!r}] cannot be drawn from, as an improper prior cannot: give a wide proper one."
            ) from None
    if not is_traced(typical) and not np.isfinite(typical).all():
        raise ModelError(f"params[{name!r}] gives draws that are not finite: check its distribution's arguments.")
    return Open(typical, name)


def drawn(priors: Mapping[str, Any], key_data: KeyData) -> dict[str, Array]:
    """Returns one random value of each uncertain parameter.

    All posterior draws use one key, so that they come from the same row and keep their dependence.
    """
    row_key, *keys = jax.random.split(as_key(key_data), len(priors) + 1)
    values: dict[str, Array] = {}
    for name, key in zip(sorted(priors), keys, strict=True):
        prior = priors[name]
        if isinstance(prior, Draws):
            row = jax.random.randint(row_key, (), 0, len(prior.values))
            values[name] = jnp.asarray(prior.values)[row]
        else:
            values[name] = prior.sample(key)
    return values


def supplied(tree: Tree, values: Mapping[str, ArrayLike]) -> Tree:
    """Returns the tree with each `Open` replaced by the value of its name. Those that `values` lacks stay open."""

    def replaced(node: object) -> object:
        return values.get(node.name, node) if isinstance(node, Open) else node

    return jax.tree.map(replaced, tree, is_leaf=is_open)


def code_fingerprint(priors: Mapping[str, Any]) -> Hashable:
    """Returns a key for what those priors compute that hold a user's own class, whose methods may read a global."""

    def draw_and_density(prior: Any, key_data: jax.Array) -> list[jax.Array]:
        results = [prior.sample(as_key(key_data))]
        with contextlib.suppress(NotImplementedError):  # only `fit` needs a density
            results.append(prior.log_prob(results[0]))
        return results

    keys = []
    for prior in priors.values():
        if _holds_a_users_class(prior):
            closed = fresh_jaxpr(draw_and_density, prior, np.zeros(2, np.uint32))
            keys.append((fingerprint(closed.jaxpr), *map(array_bytes, closed.consts)))
    return tuple(keys)


def _holds_a_users_class(prior: Any) -> bool:
    """Returns whether a prior is or holds a distribution or a transform that neither NumPyro nor this library has."""
    packages = set()

    def note(node: object) -> bool:
        packages.add(type(node).__module__.partition(".")[0])
        return False

    jax.tree.leaves(prior, is_leaf=note)  # which visits every node
    return not packages <= {"builtins", "numpy", "jax", "jaxlib", "numpyro", "sdeprob"}


@partial(jit, static_argnums=1)
def _sample_median(distribution: Any, code: Hashable) -> jax.Array:
    """Returns the median of some draws. `code` serves only as part of the key of the compiled code."""
    draws = distribution.sample(jax.random.key(0), (_DRAWS_FOR_A_MEDIAN,))
    return jnp.sort(draws, axis=0)[_DRAWS_FOR_A_MEDIAN // 2]
