"""Uncertain parameters, of which each path draws its own values.

Such a parameter is a NumPyro distribution, the `Draws` of a posterior, or a `Conditional` that depends on others, which
are its parents. Coefficients are traced with an `Open` placeholder for it. Each path then replaces the placeholders by
its own values: `supplied(tree, drawn(priors, key))`.
"""

import contextlib
import graphlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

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

Dims: TypeAlias = tuple[str, ...]  # the plate of each axis of a parameter, with "" for an axis that has none


class Draws(eqx.Module):
    """A parameter's posterior draws, on the first axis. All such parameters of a model are drawn together."""

    values: Array
    dims: Dims = eqx.field(static=True, default=())

    def __repr__(self) -> str:
        return f"Draws({len(self.values)})"


class Open(eqx.Module):
    """A placeholder in a traced coefficient, for numbers that are supplied later under `name`.

    Until then, the `typical` value stands in for them.
    """

    typical: Array
    name: str = eqx.field(static=True)


class Conditional(eqx.Module):
    """A parameter whose distribution, or whose value, is computed from other uncertain parameters.

    Attributes:
        numbers: A `Traced` that gives the leaves of that distribution or value, end to end. Its `Open` constants are
            the parents.
        typical: The distribution or the value at a typical draw of the parents.
        numbers_may_jump: Whether those leaves may be discontinuous in the parents.
    """

    numbers: Any
    typical: Any
    numbers_may_jump: bool = eqx.field(static=True)

    @property
    def is_deterministic(self) -> bool:
        return not is_distribution(self.typical)

    @property
    def may_jump(self) -> bool:
        """Whether a draw with a fixed key may be discontinuous in the parents, as a mixture's is in its weights."""
        return self.numbers_may_jump or not (self.is_deterministic or self.typical.has_rsample)

    def law(self) -> Any:
        """Returns the distribution or the value, for the parents that have been supplied."""
        leaves, structure = jax.tree.flatten(self.typical)
        parts = jnp.split(self.numbers.of_no_point(), np.cumsum([np.size(leaf) for leaf in leaves[:-1]], dtype=int))
        pairs = zip(parts, leaves, strict=True)
        new_leaves = [part.reshape(np.shape(leaf)).astype(jnp.result_type(leaf)) for part, leaf in pairs]
        return jax.tree.unflatten(structure, new_leaves)

    def sample(self, key: jax.Array) -> jax.Array:
        return self.law() if self.is_deterministic else self.law().sample(key)


def is_open(node: object) -> bool:
    return isinstance(node, Open)


def is_uncertain(value: object) -> bool:
    return isinstance(value, Draws | Conditional) or is_distribution(value)


def uncertain(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those parameters of which each path draws its own value."""
    priors = {name: value for name, value in params.items() if is_uncertain(value)}
    posterior_sizes = {len(prior.values) for prior in priors.values() if isinstance(prior, Draws)}
    if len(posterior_sizes) > 1:
        raise ModelError("params holds draws from posteriors of different sizes: give them all to one with_draws.")
    return priors


def shape_of(parameter: Any) -> tuple[int, ...]:
    """Returns the shape of one value of a parameter, whether it is known, has a prior or has draws."""
    parameter = typical_law(parameter)
    if isinstance(parameter, Draws):
        return parameter.values.shape[1:]
    if is_distribution(parameter):
        return parameter.shape()
    return getattr(parameter, "shape", ())


def typical_law(prior: Any) -> Any:
    """Returns a prior as it is, or for a `Conditional` its distribution or its value at a typical draw."""
    return prior.typical if isinstance(prior, Conditional) else prior


def is_a_mixture(prior: Any) -> bool:
    """Returns whether a prior is a mixture, or is built on one, as the distribution of a site within a plate is."""
    return hasattr(prior, "mixing_distribution") or (hasattr(prior, "base_dist") and is_a_mixture(prior.base_dist))


def parents_of(tree: object) -> set[str]:
    """Returns the names of the parameters that a prior or a coefficient still holds `Open`."""
    return {node.name for node in jax.tree.leaves(tree, is_leaf=is_open) if is_open(node)}


def in_order(priors: Mapping[str, Any]) -> list[str]:
    """Returns the names of the priors, each after its parents."""
    graph = {name: sorted(parents_of(prior) & priors.keys()) for name, prior in priors.items()}
    return list(graphlib.TopologicalSorter(graph).static_order())


def with_ancestors(priors: Mapping[str, Any], names: Iterable[str]) -> set[str]:
    """Returns these names, and those of all the parameters that they depend on."""
    found = set(names)
    for name in reversed(in_order(priors)):
        if name in found:
            found |= parents_of(priors[name])
    return found


def opened(name: str, prior: Any) -> Open:
    """Returns the placeholder for an uncertain parameter, with the median of some draws as its typical value.

    Of posterior draws that are being traced, the first is taken instead.
    """
    prior = typical_law(prior)
    if not is_uncertain(prior):
        return Open(prior, name)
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
    key_of = dict(zip(sorted(priors), keys, strict=True))

    def draw(name: str, prior: Any) -> Array:
        if isinstance(prior, Draws):
            return jnp.asarray(prior.values)[jax.random.randint(row_key, (), 0, len(prior.values))]
        return prior.sample(key_of[name])

    return in_turn(priors, draw)


def in_turn(priors: Mapping[str, Any], value_of: Callable[[str, Any], Array]) -> dict[str, Array]:
    """Returns `value_of(name, prior)` for each prior, which has been supplied with the values of its parents."""
    values: dict[str, Array] = {}
    for name in in_order(priors):
        prior = priors[name]
        values[name] = value_of(name, supplied(prior, values) if isinstance(prior, Conditional) else prior)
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
    for prior in map(typical_law, priors.values()):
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
