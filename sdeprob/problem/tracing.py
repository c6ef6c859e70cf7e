"""Coefficients traced once, and compared by what they compute.

A compile cache keyed on a function's identity goes stale when a global changes, and misses for
each equal lambda. A `Traced` is keyed on its operations, and holds its numbers as leaves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Var

from sdeprob._runtime.arrays import Array, ArrayLike, is_traced
from sdeprob._runtime.devices import full_precision
from sdeprob._runtime.pytrees import pytree, static
from sdeprob._tracing.evaluation import as_input, evaluate, jumps_outside_tables
from sdeprob._tracing.fingerprints import (
    Fingerprint,
    fingerprint,
    fresh_jaxpr,
    with_constants_as_inputs,
    with_numbers_as_inputs,
)
from sdeprob._tracing.jaxprs import (
    arithmetic_cost,
    array_type,
    gives_literal_zero,
    has_kink,
    needed_variables,
    operations_on,
)
from sdeprob._tracing.primitives import ELEMENTWISE, JUMPS, KINKS, POLYNOMIAL, ROOTS, SLOWLY_VARYING
from sdeprob._tracing.serial import bind_serially, waits_for_threads
from sdeprob.problem.priors import Open, is_open
from sdeprob.problem.state import Layout


class Point(NamedTuple):
    """All that a coefficient can depend on. Only a policy reads `accrued` and `discount`.

    Those two are the discounted return so far, and the discount factor so far. The running extremes are in `tracked`,
    or on a grid at the end of `x`.
    """

    t: ArrayLike
    x: Array
    accrued: ArrayLike = 0.0
    discount: ArrayLike = 1.0
    tracked: Array | None = None

    @classmethod
    def with_no_state(cls, t: ArrayLike) -> "Point":
        """Returns a point for a coefficient that does not read the state."""
        return cls(t, None)  # type: ignore[arg-type]

    @property
    def flat(self) -> Array:
        """The state, and then the running extremes."""
        return self.x if self.tracked is None else jnp.concatenate([self.x, self.tracked])


@dataclass(frozen=True)
class CoefficientProgram:
    """A coefficient's jaxpr, with what solvers need to know about it. Equal fingerprints mean equal programs.

    Attributes:
        jaxpr: It takes the coefficient's constants, the fields of a `Point`, and then any key data and mark.
        reads: The inputs that the result depends on, among the fields of `Point`, "key" and "mark".
        operations: The names of the primitives that are applied to anything but constants.
        on_paths: The names of those that are applied to what differs between paths.
        cost: A rough count of arithmetic operations.
        waits_for_threads: Whether it holds an operation, such as `jnp.linalg.solve`, of which a batch could hang.
        argument: The model's argument that it comes from, for messages.
    """

    fingerprint: Fingerprint
    jaxpr: Jaxpr = field(compare=False, repr=False)
    reads: frozenset[str] = field(compare=False)
    operations: frozenset[str] = field(compare=False)
    on_paths: frozenset[str] = field(compare=False)
    cost: int = field(compare=False)
    waits_for_threads: bool = field(compare=False)
    argument: str = field(compare=False)


@pytree
class Traced:
    """A function of a `Point` that gives one array.

    It may also take the data of a random key, and then a mark: a jump's size, or a date's index.
    """

    constants: list[Any]  # each is an array, `None` if it is unused, or `Open` if it is supplied later
    program: CoefficientProgram = static()

    def __call__(self, point: Point, *extra: ArrayLike | None) -> jax.Array:
        inputs = self.inputs(point, *extra)
        if self.program.waits_for_threads:
            return evaluate(self.program.jaxpr, inputs, bind_serially)[0]
        return jax.core.eval_jaxpr(self.program.jaxpr, (), *inputs)[0]

    def of_no_point(self) -> jax.Array:
        """Returns the value of a function of parameters alone."""
        return self(Point.with_no_state(0.0))

    def inputs(self, point: Point, *extra: ArrayLike | None) -> list[jax.Array]:
        """Returns the arguments of the program's jaxpr, in the dtypes that it expects.

        An `Open` constant that was not supplied takes its typical value, and `None` becomes zeros.
        """
        (size,) = self.type_of("x").shape
        # On a grid the running extremes come at the end of `x`, and the jaxpr takes them separately. A program
        # that reads them gets the end of `x` even if that is empty, so that zeros never stand in for them.
        if point.tracked is None and point.x is not None and (len(point.x) > size or self.reads("tracked")):
            point = point._replace(x=point.x[:size], tracked=point.x[size:])
        values = [value.typical if isinstance(value, Open) else value for value in (*self.constants, *point, *extra)]
        pairs = zip(values, self.program.jaxpr.invars, strict=True)
        return [as_input(value, array_type(variable)) for value, variable in pairs]

    def reads(self, *names: str) -> bool:
        """Returns whether the result depends on any of these: fields of `Point`, "key" or "mark"."""
        return not self.program.reads.isdisjoint(names)

    def type_of(self, name: str) -> ShapedArray:
        """Returns the shape and the dtype in which the program takes this field of a `Point`."""
        return array_type(self._variables[Point._fields.index(name)])

    @property
    def extra_types(self) -> list[ShapedArray]:
        """The shapes and dtypes of what it takes after the point: nothing, key data, or key data and a mark."""
        return [array_type(variable) for variable in self._variables[len(Point._fields) :]]

    @property
    def key_variable(self) -> Var:
        """The jaxpr's input for the key data, which it must take."""
        return self._variables[len(Point._fields)]

    @property
    def _variables(self) -> list[Var]:
        """The jaxpr's inputs that come after the constants."""
        return self.program.jaxpr.invars[len(self.constants) :]

    @property
    def _constants_by_variable(self) -> dict[Var, Any]:
        return dict(zip(self.program.jaxpr.invars, self.constants, strict=False))

    @property
    def _open_variables(self) -> set[Var]:
        return {variable for variable, value in self._constants_by_variable.items() if is_open(value)}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return array_type(self.program.jaxpr.outvars[0]).shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the result."""
        return array_type(self.program.jaxpr.outvars[0]).dtype

    @property
    def is_constant(self) -> bool:
        return not self.program.reads

    @property
    def is_zero(self) -> bool:
        """Whether it is a 0 that is written in its program, and so can take no other value."""
        return gives_literal_zero(self.program.jaxpr)

    @property
    def follows_path(self) -> bool:
        """Whether it reads the state, or the return or the discount so far."""
        return self.reads("x", "accrued", "discount")

    @property
    def may_jump(self) -> bool:
        """Whether its value may jump with anything that it reads, which includes the time.

        Here and below, a jump is a discontinuity. It is judged from the primitives alone, so a continuous `jnp.where`
        counts too.
        """
        return not self.program.operations.isdisjoint(JUMPS)

    @property
    def may_jump_on_paths(self) -> bool:
        """Whether it may jump other than at times that all paths share."""
        return not self.program.on_paths.isdisjoint(JUMPS)

    @property
    def jumps_on_paths(self) -> bool:
        """Whether it `may_jump_on_paths` other than inside a `jnp.interp` whose knots are known, and all differ.

        This closer test decides whether a gradient is refused. An uncertain or a traced constant has no known value.
        """
        if not self.may_jump_on_paths:
            return False
        known = {
            variable: value
            for variable, value in self._constants_by_variable.items()
            if not is_open(value) and not is_traced(value)
        }
        return jumps_outside_tables(self.program.jaxpr, _differing_between_paths(self._variables), known)

    @property
    def is_piecewise(self) -> bool:
        """Whether its value or its slope may jump with anything that it reads."""
        return self.may_jump or not self.program.operations.isdisjoint(KINKS)

    @property
    def has_kink_on_paths(self) -> bool:
        """Whether its slope may jump with what differs between paths, which includes the uncertain parameters.

        If so, a second derivative along paths would miss a term, and is refused.
        """
        return has_kink(self.program.jaxpr, _differing_between_paths(self._variables) | self._open_variables)

    @property
    def jumps_with_parameters(self) -> bool:
        """Whether its value may jump as an uncertain parameter varies."""
        return not JUMPS.isdisjoint(operations_on(self.program.jaxpr, self._open_variables))

    @property
    def has_root_on_paths(self) -> bool:
        """Whether it takes a root or a real power of what differs between paths."""
        return not self.program.on_paths.isdisjoint(ROOTS)

    @property
    def is_polynomial(self) -> bool:
        """Whether it is a polynomial in what differs between paths.

        It may depend on the time in any way. Solvers take such a coefficient to be smooth in the state.
        """
        return self.program.on_paths <= POLYNOMIAL

    @property
    def varies_slowly_on_paths(self) -> bool:
        """Whether it can make no switch and no pulse out of a component that grows steadily.

        If every coefficient is so, `time/clocks.py` need not look for components that keep time.
        """
        return self.program.on_paths <= SLOWLY_VARYING

    @property
    def is_elementwise(self) -> bool:
        """Whether output `i` is sure to read no component of the state but `i`."""
        return self.program.operations <= ELEMENTWISE


def trace(
    argument: str, function: Callable[..., ArrayLike], inputs: Any, layout: Layout, *extra: jax.ShapeDtypeStruct
) -> Traced:
    """Traces `function(inputs, point, *extra)`, for the model's argument of this name.

    The leaves of the pytree `inputs` become constants, so new values in them give an equal program. So do the arrays
    that the function closes over, and most numbers that are written in it.
    """
    leaves, structure = jax.tree.flatten(inputs)

    def of_leaves(leaves: list[jax.Array], point: Point, *extra: jax.Array) -> ArrayLike:
        return function(jax.tree.unflatten(structure, leaves), point, *extra)

    arguments = (leaves, _abstract_point(layout), *extra)
    with full_precision():
        closed = fresh_jaxpr(of_leaves, *arguments)
    # A cast keeps its dtype in any precision, whereas a plain array can be cast again.
    closed_over = [np.asarray(value) if isinstance(value, np.ndarray) else value for value in closed.consts]
    jaxpr = with_constants_as_inputs(closed, closed_over, *arguments)
    jaxpr, written_numbers = with_numbers_as_inputs(jaxpr)
    # This is the order of the jaxpr's inputs, since each step above put its own first. An `Open` was traced as its one
    # leaf, and is kept whole so that its name can be supplied later.
    constants = [*written_numbers, *closed_over, *jax.tree.leaves(inputs, is_leaf=is_open)]

    # Unused numbers are dropped, since each leaf adds to the cost of calling compiled code.
    needed = needed_variables(jaxpr)
    kept = [value if variable in needed else None for value, variable in zip(constants, jaxpr.invars, strict=False)]
    return Traced(kept, _program_of(argument, jaxpr, jaxpr.invars[len(constants) :], needed))


def _abstract_point(layout: Layout) -> Point:
    """Returns a point whose fields are shapes and dtypes, in JAX's current precision."""

    def floats(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.result_type(float))

    scalar = floats()
    return Point(t=scalar, x=floats(layout.size), accrued=scalar, discount=scalar, tracked=floats(len(layout.tracked)))


def _program_of(argument: str, jaxpr: Jaxpr, variables: Sequence[Var], needed: set[Var]) -> CoefficientProgram:
    """Analyses a jaxpr. `variables` are its inputs after the constants, and `needed` are all that its result uses."""
    names = (*Point._fields, "key", "mark")[: len(variables)]
    reads = {name for name, variable in zip(names, variables, strict=True) if variable in needed}
    if "tracked" in reads:  # a running extreme moves with the state
        reads.add("x")
    return CoefficientProgram(
        fingerprint=fingerprint(jaxpr),
        jaxpr=jaxpr,
        reads=frozenset(reads),
        operations=frozenset(operations_on(jaxpr, variables)),
        on_paths=frozenset(operations_on(jaxpr, _differing_between_paths(variables))),
        cost=arithmetic_cost(jaxpr),
        waits_for_threads=waits_for_threads(jaxpr),
        argument=argument,
    )


def _differing_between_paths(variables: Sequence[Var]) -> set[Var]:
    """Returns these inputs without the time, which is the first, and without a date's index, the only one in int32.

    All paths share those two. `variables` are a jaxpr's inputs after its constants. The index's dtype is set by
    `_DATE_INDEX` in `builder.py`.
    """
    return {variable for variable in variables[1:] if array_type(variable).dtype != np.int32}
