"""Evaluating a jaxpr so that no transformation ever gives LAPACK a batch of matrices on a CPU.

XLA shares such a batch among the threads of its pool, and waits for them in a thread of that same pool. With as many
batches at once as there are cores, every thread waits, and the process hangs. Its FFT does the same.

So an equation that holds such an operation is wrapped in a primitive of its own. Under `vmap` that primitive takes one
entry of the batch at a time, and its derivatives are wrapped in turn. `jax.custom_batching.sequential_vmap` does the
first of these, but has no reverse mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from sdeprob._runtime.devices import is_accelerated
from sdeprob._tracing.evaluation import bind, evaluate
from sdeprob._tracing.jaxprs import AnyJaxpr, array_type, equations

_ON_VECTORS = ("fft", "tridiagonal_solve")
_FACTORISATIONS = ("lu", "cholesky", "eigh", "eig", "svd", "qr", "geqrf", "geqp3", "hessenberg", "tridiagonal", "schur")
_WITH_FACTORS = ("triangular_solve", "householder_product", "ormqr")
# For each operation that waits for the pool, how many axes its first argument has when it is not a batch.
_AXES_OF_ONE = dict.fromkeys(_ON_VECTORS, 1) | dict.fromkeys(_FACTORISATIONS + _WITH_FACTORS, 2)

_serial = Primitive("serial")
_serial.multiple_results = True


def waits_for_threads(function: AnyJaxpr) -> bool:
    """Returns whether the jaxpr holds an operation of which a batch could hang the process."""
    return any(equation.primitive.name in _AXES_OF_ONE for equation in equations(function))


def bind_serially(equation: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Is like `bind`, but wraps an equation that is or holds such an operation. An accelerator needs no wrapping."""
    holds_one = any(map(waits_for_threads, jaxprs_in_params(equation.params)))
    if is_accelerated() or not (holds_one or equation.primitive.name in _AXES_OF_ONE):
        return bind(equation, inputs)
    return _call_serially(lambda *inputs: bind(equation, inputs), inputs)


def _call_serially(function: Callable[..., Sequence[jax.Array]], inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Calls a function, which closes over no tracer, through the primitive."""
    return _serial.bind(*inputs, jaxpr=jax.make_jaxpr(function)(*inputs))


def _run(*inputs: jax.Array, jaxpr: ClosedJaxpr) -> list[jax.Array]:
    return evaluate(jaxpr, inputs)


def _batched(inputs: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr) -> tuple[Any, list[int]]:
    """Is the rule for `vmap`. It returns the results, and the axis of the batch in each."""
    first_axes = [0] * len(jaxpr.outvars)
    # One matrix for the whole batch, as in `solve(constant, x)`, makes one call of LAPACK with many columns.
    at_once = jax.make_jaxpr(jax.vmap(partial(_run, jaxpr=jaxpr), tuple(axes)))(*inputs)
    if not any(map(_takes_a_batch, equations(at_once))):
        return _serial.bind(*inputs, jaxpr=at_once), first_axes

    def one_entry(entries: dict[int, jax.Array]) -> list[jax.Array]:
        return _serial.bind(*(entries.get(place, value) for place, value in enumerate(inputs)), jaxpr=jaxpr)

    batches = {place: jnp.moveaxis(inputs[place], axis, 0) for place, axis in enumerate(axes) if axis is not None}
    return jax.lax.map(one_entry, batches), first_axes


def _takes_a_batch(equation: JaxprEqn) -> bool:
    axes_of_one = _AXES_OF_ONE.get(equation.primitive.name)
    return axes_of_one is not None and array_type(equation.invars[0]).ndim > axes_of_one


def _with_tangents(inputs: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr) -> tuple[Any, Any]:
    """Is the rule for `jvp`. The tangents come from a call of their own, since reverse mode transposes only that."""
    varied = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    real = [place for place, result in enumerate(jaxpr.out_avals) if jnp.issubdtype(result.dtype, jnp.inexact)]

    def derivative(*values: jax.Array) -> list[jax.Array]:
        point = values[: len(inputs)]
        of_varied = partial(_results_at, jaxpr, point, varied, real)
        _, slopes = jax.jvp(of_varied, [point[place] for place in varied], list(values[len(inputs) :]))
        return slopes

    outputs = _serial.bind(*inputs, jaxpr=jaxpr)
    slopes = dict(zip(real, _call_serially(derivative, [*inputs, *(tangents[place] for place in varied)]), strict=True))
    zeros = [ad.Zero(result.to_tangent_aval()) for result in jaxpr.out_avals]
    return outputs, [slopes.get(place, zero) for place, zero in enumerate(zeros)]


def _transposed(cotangents: Sequence[Any], *inputs: Any, jaxpr: ClosedJaxpr) -> list[jax.Array | None]:
    """Is the rule for transposing a call that is linear in those of its inputs which have no value."""
    linear = [place for place, value in enumerate(inputs) if ad.is_undefined_primal(value)]
    # The Jacobian of a linear function is the same everywhere, so it is taken at 0.
    point = [
        jnp.zeros(value.aval.shape, value.aval.dtype) if place in linear else value
        for place, value in enumerate(inputs)
    ]

    def pulled_back(*values: jax.Array) -> Sequence[jax.Array]:
        of_linear = partial(_results_at, jaxpr, values[: len(inputs)], linear, range(len(cotangents)))
        _, pull_back = jax.vjp(of_linear, *(values[place] for place in linear))
        return pull_back(list(values[len(inputs) :]))

    results = _call_serially(pulled_back, [*point, *map(ad.instantiate_zeros, cotangents)])
    by_place = dict(zip(linear, results, strict=True))
    return [by_place.get(place) for place in range(len(inputs))]


def _results_at(
    jaxpr: ClosedJaxpr, point: Sequence[jax.Array], places: Sequence[int], wanted: Sequence[int], *values: jax.Array
) -> list[jax.Array]:
    """Returns the `wanted` results of the jaxpr at the point, with these values in those `places` of it."""
    changed = dict(zip(places, values, strict=True))
    outputs = evaluate(jaxpr, [changed.get(place, value) for place, value in enumerate(point)])
    return [outputs[place] for place in wanted]


_serial.def_impl(_run)
_serial.def_abstract_eval(lambda *inputs, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_serial, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[_serial] = _batched
ad.primitive_jvps[_serial] = _with_tangents
ad.primitive_transposes[_serial] = _transposed
