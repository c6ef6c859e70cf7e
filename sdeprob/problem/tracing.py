"""Coefficients traced once, and compared by what they compute.

A compile cache keyed on a function's identity goes stale when a global changes, and misses for
each equal lambda. A `Traced` is keyed on its operations, and holds its numbers as leaves.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._runtime.devices import full_precision
from sdeprob._runtime.pytrees import pytree, static
from sdeprob._tracing.fingerprints import Fingerprint, fingerprint, fresh_jaxpr, with_numbers_as_inputs
from sdeprob._tracing.jaxprs import (
    JUMPS,
    KINKS,
    equations,
    has_kink,
    is_continuous_lookup,
    needed_variables,
    operations_on,
)
from sdeprob.problem.priors import Open, is_open
from sdeprob.problem.state import Layout

_ELEMENTWISE = (
    JUMPS - {"argmax", "argmin", "to_integer"}
    | {"add", "sub", "mul", "div", "neg", "pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "expm1"}
    | {"log", "log1p", "sin", "cos", "tanh", "logistic", "max", "min", "abs", "clamp", "select_n"}
    | {"convert_element_type", "reshape", "broadcast_in_dim", "copy"}
)
_POLYNOMIAL = {"add", "sub", "mul", "neg", "square", "dot_general", "reduce_sum", "convert_element_type", "copy"}
_POLYNOMIAL |= {"integer_pow", "reshape", "broadcast_in_dim", "squeeze", "slice", "concatenate", "stack"}


class Point(NamedTuple):
    """All that a coefficient can depend on. Only a policy reads `accrued` and `discount`.

    The running extremes are in `tracked`, or on a grid at the end of `x`.
    """

    t: Array
    x: Array
    accrued: Array = 0.0
    discount: Array = 1.0
    tracked: Array = None

    @property
    def flat(self) -> Array:
        """The state, and then the running extremes."""
        return self.x if self.tracked is None else jnp.concatenate([self.x, self.tracked])


@dataclass(frozen=True)
class Program:
    """A jaxpr, with what solvers need to know about it. Equal fingerprints mean equal programs."""

    fingerprint: Fingerprint
    jaxpr: Any = field(compare=False, repr=False)
    # Fields of `Point`; "key", which are a key; and "mark", which is a jump's size or a date's index.
    reads: frozenset[str] = field(compare=False)
    operations: frozenset[str] = field(compare=False)  # primitives applied to anything but constants
    on_paths: frozenset[str] = field(compare=False)  # those applied to what differs between paths
    cost: int = field(compare=False)  # rough count of arithmetic operations
    argument: str = field(compare=False)  # of the model, for messages


@pytree
class Traced:
    """A function of a `Point` that gives one array.

    It may also take two words of a key, and then a mark: a jump's size, or a date's index.
    """

    constants: list[Array]  # `None` where unused, and `Open` where supplied later
    program: Program = static()

    def __call__(self, point: Point, *extra: Array) -> Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, (), *self.inputs(point, *extra))[0]

    def inputs(self, point: Point, *extra: Array) -> list[Array]:
        """The arguments of the program."""
        slots = self.program.jaxpr.invars
        (size,) = slots[len(self.constants) + 1].aval.shape
        if point.tracked is None and point.x is not None and (len(point.x) > size or self.reads("tracked")):
            point = point._replace(x=point.x[:size], tracked=point.x[size:])
        return [_cast(value, slot.aval) for value, slot in zip((*self.constants, *point, *extra), slots, strict=True)]

    def reads(self, *names: str) -> bool:
        return not self.program.reads.isdisjoint(names)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.jaxpr.outvars[0].aval.shape

    @property
    def is_constant(self) -> bool:
        return not self.program.reads

    @property
    def is_zero(self) -> bool:
        """Whether it is a 0 that is written in its program, and so can take no other value."""
        result = self.program.jaxpr.outvars[0]
        return isinstance(result, Literal) and not np.any(result.val)

    @property
    def follows_path(self) -> bool:
        return self.reads("x", "accrued", "discount")

    @property
    def may_jump(self) -> bool:
        return not self.program.operations.isdisjoint(JUMPS)

    @property
    def may_jump_on_paths(self) -> bool:
        """Whether it may jump other than at times that all paths share."""
        return not self.program.on_paths.isdisjoint(JUMPS)

    @property
    def jumps_on_paths(self) -> bool:
        """The same, but for tables that are known to be continuous: `jnp.interp` on knots that all differ."""
        jaxpr = self.program.jaxpr
        known = dict(zip(jaxpr.invars, self.constants, strict=False))

        def is_continuous(equation: Any) -> bool:
            if not is_continuous_lookup(equation) or equation not in jaxpr.eqns:
                return False
            knots = _value_of(equation.invars[1], jaxpr, known)
            return knots is not None and bool((np.diff(knots) > 0).all())

        own = _differing(jaxpr.invars[len(self.constants) :])
        return self.may_jump_on_paths and not JUMPS.isdisjoint(operations_on(jaxpr, own, is_continuous))

    @property
    def is_piecewise(self) -> bool:
        return self.may_jump or not self.program.operations.isdisjoint(KINKS)

    @property
    def has_kink_on_paths(self) -> bool:
        """Whether its slope may jump with what differs between paths."""
        own = _differing(self.program.jaxpr.invars[len(self.constants) :])
        own |= {slot for slot, value in zip(self.program.jaxpr.invars, self.constants, strict=False) if is_open(value)}
        return has_kink(self.program.jaxpr, own)

    @property
    def is_polynomial(self) -> bool:
        """In what differs between paths."""
        return self.program.on_paths <= _POLYNOMIAL

    @property
    def is_elementwise(self) -> bool:
        """Whether output `i` is sure to read no component of the state but `i`."""
        return self.program.operations <= _ELEMENTWISE


def trace(argument: str, function: Callable[..., Array], inputs: Any, layout: Layout, *extra: Any) -> Traced:
    """Trace `function(inputs, point, *extra)`. New values in `inputs` give an equal program."""
    leaves, structure = jax.tree.flatten(inputs)
    scalar = jax.ShapeDtypeStruct((), jnp.result_type(float))
    x, tracked = (jax.ShapeDtypeStruct((size,), scalar.dtype) for size in (layout.size, len(layout.tracked)))
    point = Point(scalar, x, scalar, scalar, tracked)
    with full_precision():
        closed = fresh_jaxpr(
            lambda leaves, *rest: function(jax.tree.unflatten(structure, leaves), *rest), leaves, point, *extra
        )
    # JAX reuses its cast of a NumPy array, in any precision, for as long as that cast lives. So a copy is kept instead.
    closed_over = [np.array(value) if isinstance(value, np.ndarray) else value for value in closed.consts]
    constants = [*closed_over, *jax.tree.leaves(inputs, is_leaf=is_open)]
    jaxpr = closed.jaxpr
    if closed.consts:  # arrays and tracers that the function closed over become inputs too

        def opened(consts: list[Array], *rest: Any) -> Any:
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *jax.tree.leaves(rest))

        jaxpr = jax.make_jaxpr(opened)(closed_over, leaves, point, *extra).jaxpr
    jaxpr, numbers = with_numbers_as_inputs(jaxpr)
    constants = [*numbers, *constants]
    variables = jaxpr.invars[len(constants) :]
    live = needed_variables(jaxpr)
    names = (*Point._fields, *("key", "mark")[: len(extra)])
    reads = {name for name, slot in zip(names, variables, strict=True) if slot in live}
    program = Program(
        fingerprint(jaxpr),
        jaxpr,
        frozenset(reads | {"x"} if "tracked" in reads else reads),
        frozenset(operations_on(jaxpr, set(variables))),
        frozenset(operations_on(jaxpr, _differing(variables))),
        sum(map(_cost, equations(jaxpr))),
        argument,
    )
    # Unused numbers are dropped, since each leaf adds to the cost of calling compiled code.
    kept = [value if slot in live else None for value, slot in zip(constants, jaxpr.invars, strict=False)]
    return Traced(kept, program)


def _differing(variables: list[Any]) -> set[Any]:
    """Neither the time nor a date's index."""
    return {slot for slot in variables[1:] if slot.aval.dtype != np.int32}


def _value_of(variable: Any, jaxpr: Any, known: dict[Any, Any]) -> np.ndarray | None:
    """Of a variable that is computed from plain numbers alone."""
    part = jaxpr.replace(outvars=[variable])
    needed = needed_variables(part)
    slots = [slot for slot in jaxpr.invars if slot in needed]
    if any(slot not in known or is_open(known[slot]) or is_traced(known[slot]) for slot in slots):
        return None
    used = [equation for equation in jaxpr.eqns if not needed.isdisjoint(equation.outvars)]
    with jax.core.eval_context(), jax.enable_x64(variable.aval.dtype.itemsize == 8):
        values = [_cast(known[slot], slot.aval) for slot in slots]
        return np.asarray(jax.core.eval_jaxpr(part.replace(invars=slots, eqns=used), (), *values)[0])


def _cast(value: Any, slot: Any) -> Array:
    if value is None:
        return jnp.zeros(slot.shape, slot.dtype)
    value = value.typical if isinstance(value, Open) else value
    is_ready = isinstance(value, jax.Array) and value.dtype == slot.dtype
    return value if is_ready else jnp.asarray(value, slot.dtype)


def _cost(equation: Any) -> int:
    size = sum(math.prod(getattr(slot.aval, "shape", ())) for slot in equation.outvars)
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    return size
