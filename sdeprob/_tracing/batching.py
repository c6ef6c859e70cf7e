"""`jax.vmap` with the paths kept on the last axis throughout, along which XLA vectorises.

`jax.vmap` moves them to the first axis in every loop, and whenever a state meets an array of another shape. XLA then
transposes in every step, and loops innermost over the few components of the state. On a CPU,
`benchmarks/README.md` shows what that costs.

A value that differs between paths is called batched. It has one axis more than its variable in the jaxpr.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from sdeprob._runtime.devices import full_precision
from sdeprob._tracing.evaluation import bind, evaluate
from sdeprob._tracing.jaxprs import (
    PATH_AXIS,
    AnyJaxpr,
    Atom,
    array_type,
    equations,
    scan_layout,
    traced_for_one_path,
    without_constants,
)
from sdeprob._tracing.primitives import COMPARISONS

# These take several arguments of one shape, so each argument is broadcast to the shape of the batched result.
_BROADCASTING = COMPARISONS | {"add", "sub", "mul", "div", "max", "min", "pow", "select_n", "and", "or"}
# Primitives whose names begin so rely on state, or on values that stay common to all paths, as Equinox's error_if does.
_NEED_VMAP = ("unvmap", "nonbatchable", "pure_callback", "new_ref")
_MOST_SELECTED = 8  # numbers that are joined into a vector by selecting among them, and not by concatenation

Flags: TypeAlias = list[bool]  # whether each of some values is batched


def over_paths(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the function applied to each path. All arguments and results have the paths on their last axis."""
    leaves = jax.tree.leaves(arguments)
    one_path = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), arguments)
    with full_precision():
        closed, result_shapes = traced_for_one_path(function, *one_path)
        if any(equation.primitive.name.startswith(_NEED_VMAP) for equation in equations(closed)):
            return jax.vmap(function, -1, -1, axis_name=PATH_AXIS)(*arguments)
    interpreter = _BatchInterpreter(path_count=leaves[0].shape[-1])
    outputs = interpreter.batched(interpreter.evaluate(closed, leaves), closed.out_avals)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), outputs)


class _BatchInterpreter:
    """Evaluates the jaxprs of one path for many paths at once."""

    def __init__(self, path_count: int):
        self._path_count = path_count

    def evaluate(self, function: AnyJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the function's results. Any of the inputs may be batched, and so may any of the results."""
        return evaluate(function, inputs, self._apply)

    def batched(
        self, values: Sequence[jax.Array], types: Sequence[ShapedArray], flags: Flags | None = None
    ) -> list[jax.Array]:
        """Returns the values with an axis for the paths: all of them, or those whose flags are set.

        `types` are those of the values for one path.
        """
        if flags is None:
            flags = [True] * len(values)
        return [
            self._broadcast(value, value_type, value_type.shape) if flag else value
            for value, value_type, flag in zip(values, types, flags, strict=True)
        ]

    def _broadcast(self, value: jax.Array, value_type: ShapedArray, shape: tuple[int, ...]) -> jax.Array:
        """Broadcasts a value, which may be batched already, to `shape` and then an axis for the paths."""
        kept_axes = list(range(value_type.ndim))
        if jnp.ndim(value) > value_type.ndim:
            kept_axes.append(len(shape))
        return lax.broadcast_in_dim(value, (*shape, self._path_count), tuple(kept_axes))

    def _apply(self, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the results of one equation.

        Calls, loops and branches are evaluated by this interpreter, so that the paths stay on the last axis inside
        them too. `_output_flags` predicts which results are batched, and must be kept in step with these cases.
        """
        name = equation.primitive.name
        params = equation.params
        flags = [jnp.ndim(value) > array_type(atom).ndim for value, atom in zip(inputs, equation.invars, strict=True)]
        # Simulation uses `pmax` only to ask whether a condition holds for any path: see `loops.for_any_path`.
        if name == "pmax":
            return [jnp.any(condition) for condition in inputs]
        if name == "while":
            return self._while(equation, inputs, flags)
        if name == "scan":
            return self._scan(equation, inputs, flags)
        if name == "remat2":
            body = partial(self.evaluate, params["jaxpr"])
            return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])(inputs)
        if not any(flags):
            return bind(equation, inputs)
        if name == "jit":
            return self.evaluate(params["jaxpr"], inputs)
        # If the index differs between paths, `jax.vmap` below runs every branch and selects among the results.
        if name == "cond" and not flags[0]:
            return self._cond(equation, inputs, flags)
        return self._apply_to_arrays(equation, inputs, flags)

    def _apply_to_arrays(self, equation: JaxprEqn, inputs: Sequence[jax.Array], flags: Flags) -> list[jax.Array]:
        """Returns the results of an equation with a batched input. One with no rule here is left to `jax.vmap`."""
        name = equation.primitive.name
        types = [array_type(atom) for atom in equation.invars]
        shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
        if name in ("sin", "cos"):
            # XLA takes these for cheap, and would repeat them in every equation that uses them, which could then not be
            # vectorised. It does not repeat a division. The divisor is 1 for any finite argument, and is written so
            # that XLA cannot remove it.
            return [bind(equation, inputs)[0] / (1 + 0 * inputs[0])]
        if name == "broadcast_in_dim":
            kept_axes = (*equation.params["broadcast_dimensions"], len(shape))
            return [lax.broadcast_in_dim(inputs[0], (*shape, self._path_count), kept_axes)]
        if name in _BROADCASTING:
            pairs = zip(inputs, types, strict=True)
            return bind(equation, [self._broadcast(value, value_type, shape) for value, value_type in pairs])
        if name in ("concatenate", "stack"):
            joins_numbers = shape == (len(inputs),) and all(value_type.size == 1 for value_type in types)
            if joins_numbers and len(inputs) <= _MOST_SELECTED:
                return [self._stacked_by_selection(inputs)]
            return bind(equation, self.batched(inputs, types))
        path_axes = [-1 if flag else None for flag in flags]
        return jax.vmap(lambda *inputs: bind(equation, inputs), path_axes, -1, axis_name=PATH_AXIS)(*inputs)

    def _while(self, equation: JaxprEqn, inputs: Sequence[jax.Array], flags: Flags) -> list[jax.Array]:
        """Runs a loop for as long as any path needs a turn. The paths that have finished keep their values."""
        params = equation.params
        body = params["body_jaxpr"]
        first_of_body = params["cond_nconsts"]
        first_carried = first_of_body + params["body_nconsts"]
        condition_constants = inputs[:first_of_body]
        body_constants = inputs[first_of_body:first_carried]
        carry_flags = _output_flags(equation, flags)

        def goes_on(carry: list[jax.Array]) -> jax.Array:
            return jnp.asarray(self.evaluate(params["cond_jaxpr"], [*condition_constants, *carry])[0])

        def turn(carry: list[jax.Array]) -> list[jax.Array]:
            moved = self.evaluate(body, [*body_constants, *carry])
            moved = self.batched(moved, body.out_avals, carry_flags)
            is_going = goes_on(carry)
            if not is_going.ndim:  # all paths share the condition
                return moved
            return [jnp.where(is_going, new, old) for new, old in zip(moved, carry, strict=True)]

        first_carry = self.batched(inputs[first_carried:], body.out_avals, carry_flags)
        return lax.while_loop(lambda carry: goes_on(carry).any(), turn, first_carry)

    def _scan(self, equation: JaxprEqn, inputs: Sequence[jax.Array], flags: Flags) -> list[jax.Array]:
        """Runs a scan, whose inputs are its constants, its first carry and the arrays that it runs along."""
        params = equation.params
        body = params["jaxpr"]
        first_carried, carried_count = scan_layout(params)
        first_scanned = first_carried + carried_count
        output_flags = _output_flags(equation, flags)

        def turn(carry: list[jax.Array], rows: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = self.evaluate(body, [*inputs[:first_carried], *carry, *rows])
            outputs = self.batched(outputs, body.out_avals, output_flags)
            return outputs[:carried_count], outputs[carried_count:]

        first_carry = self.batched(
            inputs[first_carried:first_scanned], body.out_avals[:carried_count], output_flags[:carried_count]
        )
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last_carry, stacked = lax.scan(turn, first_carry, list(inputs[first_scanned:]), **options)
        return [*last_carry, *stacked]

    def _cond(self, equation: JaxprEqn, inputs: Sequence[jax.Array], flags: Flags) -> list[jax.Array]:
        """Runs the one branch that is chosen by an index which all paths share.

        Every branch must give the same shapes, so a result is batched in all of them if it is so in any.
        """
        index, *operands = inputs
        output_flags = _output_flags(equation, flags)

        def run(branch: ClosedJaxpr) -> list[jax.Array]:
            return self.batched(self.evaluate(branch, operands), branch.out_avals, output_flags)

        return lax.switch(index, [partial(run, branch) for branch in equation.params["branches"]])

    def _stacked_by_selection(self, values: Sequence[jax.Array]) -> jax.Array:
        """Returns an array with a row for each value. XLA vectorises a choice among rows, but not a concatenation."""
        row_index = jnp.arange(len(values))[:, None]
        rows = jnp.broadcast_to(jnp.ravel(values[0]), (len(values), self._path_count))
        for place, value in enumerate(values[1:], 1):
            rows = jnp.where(row_index == place, jnp.ravel(value), rows)
        return rows


def _result_flags(function: AnyJaxpr, input_flags: Flags) -> Flags:
    """Returns which results of the function are batched, given which of its inputs are."""
    jaxpr = without_constants(function)
    batched = {variable for variable, flag in zip(jaxpr.invars, input_flags, strict=True) if flag}

    def flags_of(atoms: Sequence[Atom]) -> Flags:
        return [not isinstance(atom, Literal) and atom in batched for atom in atoms]

    for equation in jaxpr.eqns:
        output_flags = _output_flags(equation, flags_of(equation.invars))
        batched.update(variable for variable, flag in zip(equation.outvars, output_flags, strict=True) if flag)
    return flags_of(jaxpr.outvars)


def _output_flags(equation: JaxprEqn, input_flags: Flags) -> Flags:
    """Returns which results of the equation are batched, given which of its inputs are.

    It evaluates nothing, since a loop's carry and a branch's results must have their shapes before they are traced. It
    must flag every result that `_BatchInterpreter._apply` gives batched. A needless flag costs only a broadcast, so an
    equation with a batched input and no case of its own has all its results flagged.
    """
    name = equation.primitive.name
    params = equation.params
    output_count = len(equation.outvars)
    if name == "pmax" or not any(input_flags):
        return [False] * output_count
    if name in ("jit", "remat2"):
        return _result_flags(params["jaxpr"], input_flags)
    if name == "cond" and not input_flags[0]:
        by_branch = [_result_flags(branch, input_flags[1:]) for branch in params["branches"]]
        return [any(flags) for flags in zip(*by_branch, strict=True)]
    if name == "scan":
        return _loop_flags(params["jaxpr"], input_flags, *scan_layout(params))
    if name == "while":
        # The inputs are the condition's constants, the body's constants and the carry. The results are the carry.
        first_of_body = params["cond_nconsts"]
        carry_flags = _loop_flags(
            params["body_jaxpr"], input_flags[first_of_body:], params["body_nconsts"], output_count
        )
        (is_condition_batched,) = _result_flags(params["cond_jaxpr"], [*input_flags[:first_of_body], *carry_flags])
        if not is_condition_batched:  # otherwise paths take different numbers of turns, so every result differs
            return carry_flags
    return [True] * output_count


def _loop_flags(body: ClosedJaxpr, input_flags: Flags, first_carried: int, carried_count: int) -> Flags:
    """Returns which results of a loop's body are batched.

    A carried value is batched if it is so in any turn, so the flags are passed through the body until they settle.
    """
    carried = slice(first_carried, first_carried + carried_count)
    input_flags = list(input_flags)
    while True:
        result_flags = _result_flags(body, input_flags)
        pairs = zip(input_flags[carried], result_flags[:carried_count], strict=True)
        carry_flags = [before or after for before, after in pairs]
        if carry_flags == input_flags[carried]:
            return carry_flags + result_flags[carried_count:]
        input_flags[carried] = carry_flags
