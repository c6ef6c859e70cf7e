"""Telling whether a model is still the one for which its stopping rule was found.

A model can change by `replace`, by editing it as a pytree, or through a global that one of its functions reads. So the
traced problem is compared, which shows all of those.
"""

import hashlib
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, is_traced, namespace
from sdeprob.errors import ModelError
from sdeprob.problem.build import current_problem, with_its_start
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.stopping import Contract, ModelType, optimality_of, with_rule
from sdeprob.problem.tracing import Traced

KEEPING_A_RULE = "To follow one rule in a model that differs, give policy=model.policy.fixed()."

_ROUNDING = 2e-7  # relative: numbers that have only passed through float32 are still the same
_OUTDATED = (
    "policy is the best stopping rule for another model: an argument differs, or a global that a function reads has "
    f"changed. Call optimize_policy() again. {KEEPING_A_RULE}"
)


def contract_of(model: Declaration) -> Contract | None:
    """Returns what the model computes without its rule, or `None` if that depends on traced numbers."""
    bare = with_rule(model, None)
    if is_traced(bare):
        return None
    # The numbers must be computed at once, even within an enclosing `jit`.
    with jax.core.eval_context(), jax.enable_x64(True):
        bare = jax.tree.map(_in_float64, bare)  # `jax.device_put` may have changed the arrays' types
        problem = with_its_start(bare, current_problem(bare))
        start = bare._layout.flatten("x0", bare._start)
        if is_traced(problem, start):  # a function has closed over a tracer
            return None
        coefficients, outline = jax.tree.flatten(problem, is_leaf=lambda node: isinstance(node, Traced))
        programs = [node.program.fingerprint.digest for node in coefficients if isinstance(node, Traced)]
        digest = hashlib.sha256(repr((outline, programs)).encode()).digest()
        return Contract(np.frombuffer(digest, np.uint32), _numbers((problem, start)), _numbers(bare))


def has_contract(model: Declaration, contract: Contract) -> bool:
    """Returns whether the model, without its rule, is known to compute what the contract records."""
    own = contract_of(model)
    if own is None or is_traced(contract):
        return False
    return np.array_equal(own.digest, contract.digest) and bool(_are_close(own.numbers, contract.numbers))


def with_its_rule_checked(model: ModelType) -> ModelType:
    """Returns the model, or refuses it if its rule is the best one for some other model.

    A model that is an argument of `jit` has a traced contract too. Its numbers are then compared when the call runs.
    """
    optimality = optimality_of(model)
    if optimality is None:
        return model
    contract = optimality.contract
    if is_traced(contract):
        is_same = _are_close(_numbers(with_rule(model, None)), contract.declared)
        checked_t0 = eqx.error_if(model.t0, ~is_same, _OUTDATED)
        return eqx.tree_at(lambda model: model.t0, model, checked_t0)
    if not has_contract(model, contract):
        raise ModelError(_OUTDATED)
    return model


def _in_float64(leaf: Any) -> object:
    return np.asarray(leaf, float) if eqx.is_inexact_array(leaf) and np.isrealobj(leaf) else leaf


def _numbers(tree: object) -> Float[Array, " number"]:
    """Returns the entries of all of a pytree's numeric arrays, as one vector."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array_like(leaf) and not _is_a_key(leaf)]
    xp = namespace(arrays)
    return xp.concatenate([xp.ravel(xp.asarray(array)).real.astype(float) for array in arrays])


def _is_a_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _are_close(first: Float[Array, " number"], second: Float[Array, " other"]) -> Array:
    """Returns whether two vectors have the same length, and differ by rounding at most."""
    xp = namespace(first, second)
    if first.shape != second.shape:
        return xp.asarray(False)
    return xp.isclose(first, second, rtol=_ROUNDING, atol=0, equal_nan=True).all()
