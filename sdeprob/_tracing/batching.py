"""`jax.vmap` with the paths kept on the last axis throughout, along which XLA vectorises.

`jax.vmap` moves them to the first axis in every loop, and whenever a state meets an array of another shape. XLA then
transposes in every step, and loops innermost over the few components of the state. On a CPU,
`python -m benchmarks.back_ends routes` measures what that costs.

A value that differs between paths has one axis more than its variable in the jaxpr.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array

from sdeprob._runtime.devices import full_precision
from sdeprob._tracing.jaxprs import PATH_AXIS, equations, scan_layout, traced_for_one_path

_ELEMENTWISE = {"add", "sub", "mul", "div", "max", "min", "pow", "select_n", "and", "or"}
_ELEMENTWISE |= {"eq", "ne", "lt", "le", "gt", "ge"}
# These rely on values that stay common to all paths, as in Equinox's error_if, or on state.
_NEED_VMAP = ("unvmap", "nonbatchable", "pure_callback", "new_ref")
_MOST_CHOSEN = 8  # components that are joined by choosing among them

Flags = list[bool]  # whether each of some values differs between paths


def over_paths(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the function applied to each path. All arguments and results have the paths on their last axis."""
    leaves = jax.tree.leaves(arguments)
    one_path = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), arguments)
    with full_precision():
        closed, shapes = traced_for_one_path(function, *one_path)
        if any(equation.primitive.name.startswith(_NEED_VMAP) for equation in equations(closed.jaxpr)):
            return jax.vmap(function, -1, -1, axis_name=PATH_AXIS)(*arguments)
    batch = _Batch(leaves[0].shape[-1])
    outputs = batch.widened(batch.evaluate(closed, leaves), closed.out_avals)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class _Batch:
    """Evaluates jaxprs for so many paths."""

    def __init__(self, count: int):
        self._count = count

    def evaluate(self, function: ClosedJaxpr | Jaxpr, inputs: Sequence[Array]) -> list[Array]:
        jaxpr = function if isinstance(function, Jaxpr) else function.jaxpr
        constants = getattr(function, "consts", ())
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

        def read(atom: Any) -> Array:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def widened(self, values: Sequence[Array], avals: Sequence[Any], flags: Flags | None = None) -> list[Array]:
        """Returns the values with an axis for the paths: all of them, or those whose flags are set."""
        flags = [True] * len(values) if flags is None else flags
        entries = zip(values, avals, flags, strict=True)
        return [self._broadcast(value, aval, aval.shape) if flag else value for value, aval, flag in entries]

    def _broadcast(self, value: Array, aval: Any, shape: tuple[int, ...]) -> Array:
        last = [len(shape)] * (jnp.ndim(value) > aval.ndim)
        return lax.broadcast_in_dim(value, (*shape, self._count), (*range(aval.ndim), *last))

    def _apply(self, equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        primitive = equation.primitive
        params = equation.params
        avals: list[Any] = [atom.aval for atom in equation.invars]
        flags = [jnp.ndim(value) > aval.ndim for value, aval in zip(inputs, avals, strict=True)]

        def bind(*inputs: Array) -> list[Array]:
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
            return outputs if primitive.multiple_results else [outputs]

        if primitive.name == "pmax":
            return [jnp.any(condition) for condition in inputs]
        if primitive.name == "while":
            return self._while(equation, inputs, flags)
        if primitive.name == "scan":
            return self._scan(equation, inputs, flags)
        if primitive.name == "remat2":
            evaluate = partial(self.evaluate, params["jaxpr"])
            return jax.checkpoint(evaluate, prevent_cse=params["prevent_cse"], policy=params["policy"])(inputs)
        if not any(flags):
            return bind(*inputs)
        if primitive.name == "jit":
            return self.evaluate(params["jaxpr"], inputs)
        if primitive.name == "cond" and not flags[0]:
            return self._cond(equation, inputs, flags)
        if primitive.name in ("sin", "cos"):
            # XLA takes these for cheap, and would repeat them in every user, which could then not be vectorised.
            return [bind(*inputs)[0] / (1 + 0 * inputs[0])]
        shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
        if primitive.name == "broadcast_in_dim":
            dimensions = (*params["broadcast_dimensions"], len(shape))
            return [lax.broadcast_in_dim(inputs[0], (*shape, self._count), dimensions)]
        if primitive.name in _ELEMENTWISE:
            return bind(*(self._broadcast(value, aval, shape) for value, aval in zip(inputs, avals, strict=True)))
        if primitive.name in ("concatenate", "stack"):
            is_short = shape == (len(inputs),) and len(inputs) <= _MOST_CHOSEN and all(one.size == 1 for one in avals)
            return [self._rows(inputs)] if is_short else bind(*self.widened(inputs, avals))
        return jax.vmap(bind, [-1 if flag else None for flag in flags], -1, axis_name=PATH_AXIS)(*inputs)

    def _while(self, equation: JaxprEqn, inputs: list[Array], flags: Flags) -> list[Array]:
        """Turns go on while any path needs one, and leave the others as they are."""
        params = equation.params
        body = params["body_jaxpr"]
        first_of_body = params["cond_nconsts"]
        first_carried = first_of_body + params["body_nconsts"]
        carried = _output_flags(equation, flags)

        def goes_on(carry: list[Array]) -> Array:
            return jnp.asarray(self.evaluate(params["cond_jaxpr"], [*inputs[:first_of_body], *carry])[0])

        def turn(carry: list[Array]) -> list[Array]:
            moved = self.evaluate(body, [*inputs[first_of_body:first_carried], *carry])
            moved = self.widened(moved, body.out_avals, carried)
            is_going = goes_on(carry)
            if not is_going.ndim:
                return moved
            return [jnp.where(is_going, new, old) for new, old in zip(moved, carry, strict=True)]

        first = self.widened(inputs[first_carried:], body.out_avals, carried)
        return lax.while_loop(lambda carry: goes_on(carry).any(), turn, first)

    def _scan(self, equation: JaxprEqn, inputs: list[Array], flags: Flags) -> list[Array]:
        params = equation.params
        body = params["jaxpr"]
        first_carried, carried_count = scan_layout(params)
        first_scanned = first_carried + carried_count
        output_flags = _output_flags(equation, flags)

        def turn(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs = self.evaluate(body, [*inputs[:first_carried], *carry, *rows])
            outputs = self.widened(outputs, body.out_avals, output_flags)
            return outputs[:carried_count], outputs[carried_count:]

        first = self.widened(
            inputs[first_carried:first_scanned], body.out_avals[:carried_count], output_flags[:carried_count]
        )
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(turn, first, inputs[first_scanned:], **options)
        return [*last, *stacked]

    def _cond(self, equation: JaxprEqn, inputs: list[Array], flags: Flags) -> list[Array]:
        """For an index that all paths share."""
        output_flags = _output_flags(equation, flags)

        def case(branch: ClosedJaxpr) -> list[Array]:
            return self.widened(self.evaluate(branch, inputs[1:]), branch.out_avals, output_flags)

        return lax.switch(inputs[0], [partial(case, branch) for branch in equation.params["branches"]])

    def _rows(self, values: list[Array]) -> Array:
        """XLA vectorises a choice among rows, but not their concatenation."""
        index = jnp.arange(len(values))[:, None]
        rows = jnp.broadcast_to(jnp.ravel(values[0]), (len(values), self._count))
        for place, value in enumerate(values[1:], 1):
            rows = jnp.where(index == place, jnp.ravel(value), rows)
        return rows


def _result_flags(function: ClosedJaxpr | Jaxpr, flags: Flags) -> Flags:
    """Returns which results of the function differ between paths, given which of its inputs do."""
    jaxpr = function if isinstance(function, Jaxpr) else function.jaxpr
    differing = {variable for variable, flag in zip(jaxpr.invars, flags, strict=True) if flag}

    def flags_of(atoms: Sequence[Any]) -> Flags:
        return [not isinstance(atom, Literal) and atom in differing for atom in atoms]

    for equation in jaxpr.eqns:
        found = _output_flags(equation, flags_of(equation.invars))
        differing.update(variable for variable, flag in zip(equation.outvars, found, strict=True) if flag)
    return flags_of(jaxpr.outvars)


def _output_flags(equation: JaxprEqn, flags: Flags) -> Flags:
    name = equation.primitive.name
    params = equation.params
    if name == "pmax" or not any(flags):
        return [False] * len(equation.outvars)
    if name in ("jit", "remat2"):
        return _result_flags(params["jaxpr"], flags)
    if name == "cond" and not flags[0]:
        return list(map(any, zip(*(_result_flags(branch, flags[1:]) for branch in params["branches"]), strict=True)))
    if name == "scan":
        return _settled(params["jaxpr"], flags, *scan_layout(params))
    if name == "while":
        first_of_body = params["cond_nconsts"]
        carried = _settled(params["body_jaxpr"], flags[first_of_body:], params["body_nconsts"], len(equation.outvars))
        if not _result_flags(params["cond_jaxpr"], [*flags[:first_of_body], *carried])[0]:
            return carried
    return [True] * len(equation.outvars)


def _settled(body: ClosedJaxpr, flags: Flags, first_carried: int, carried_count: int) -> Flags:
    """Returns the flags of a loop body's results, once each carried value has its flag from every earlier turn."""
    carried = slice(first_carried, first_carried + carried_count)
    flags = list(flags)
    while True:
        results = _result_flags(body, flags)
        wider = [before or after for before, after in zip(flags[carried], results, strict=False)]
        if wider == flags[carried]:
            return wider + results[carried_count:]
        flags[carried] = wider
