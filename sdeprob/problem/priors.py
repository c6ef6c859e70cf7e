"""Parameters that differ from path to path."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_key, is_traced
from sdeprob._runtime.compiling import jit
from sdeprob.errors import ModelError
from sdeprob.problem.values import is_distribution


class Draws(eqx.Module):
    """A parameter's posterior draws, on the first axis. All such parameters of a model are drawn together."""

    values: Array

    def __repr__(self) -> str:
        return f"Draws({len(self.values)})"


class Open(eqx.Module):
    """A number in a traced coefficient that is supplied later. Until then a typical value stands in."""

    typical: Array
    name: str = eqx.field(static=True)


def uncertain(params: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: value for name, value in params.items() if isinstance(value, Draws) or is_distribution(value)}
    if len({len(value.values) for value in found.values() if isinstance(value, Draws)}) > 1:
        raise ModelError("params holds draws from posteriors of different sizes: give them all to one with_draws.")
    return found


def opened(name: str, prior: Any) -> Open:
    if isinstance(prior, Draws):
        return Open(prior.values[0] if is_traced(prior) else np.median(prior.values, axis=0), name)
    with jax.ensure_compile_time_eval():
        typical = _typical(prior)
    if not is_traced(typical) and not np.isfinite(typical).all():
        raise ModelError(f"params[{name!r}] gives draws that are not finite: check its distribution's arguments.")
    return Open(typical, name)


def drawn(priors: Mapping[str, Any], key_data: Array) -> dict[str, Array]:
    """One value of each parameter."""
    shared, *keys = jax.random.split(as_key(key_data), len(priors) + 1)
    return {
        name: jnp.asarray(prior.values)[jax.random.randint(shared, (), 0, len(prior.values))]
        if isinstance(prior, Draws)
        else prior.sample(key)
        for (name, prior), key in zip(sorted(priors.items()), keys, strict=True)
    }


def supplied(tree: Any, values: Mapping[str, Array]) -> Any:
    """With these open numbers in place."""
    return jax.tree.map(lambda node: values.get(node.name, node) if is_open(node) else node, tree, is_leaf=is_open)


def is_open(node: Any) -> bool:
    return isinstance(node, Open)


@jit
def _typical(prior: Any) -> Array:
    return jnp.sort(prior.sample(jax.random.key(0), (15,)), axis=0)[7]
