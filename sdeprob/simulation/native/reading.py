"""From a jaxpr to a `FlatProgram`. This is the only part of the compiler that knows how JAX lays out a computation.

Calls are inlined, a repeated operation is kept once, and one that does not change within a loop is moved out of it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from sdeprob._tracing.jaxprs import PATH_AXIS, equations, scan_layout
from sdeprob.simulation.native import indexing, random_keys, reductions
from sdeprob.simulation.native.arithmetic import ELEMENTWISE
from sdeprob.simulation.native.program import Block, Branch, FlatProgram, Loop, Operation, Unsupported, Value
from sdeprob.simulation.native.scalars import BOOL, INDEX
from sdeprob.simulation.native.tensors import InRegisters, Tensor, TensorSpec, clamped, tabulated

_RULES = indexing.RULES | reductions.RULES | random_keys.RULES
_TYPES = {
    np.dtype(name)
    for name in ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"]
}
# These primitives only call a jaxpr, which the given parameter holds. Their others concern devices and derivatives.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_IDENTITIES = ("copy", "stop_gradient", "device_put", "optimization_barrier", "name")
_WRITTEN_IN_JAX = ("random_gamma", "call_hi_primitive")  # which stand for ordinary JAX code
_SCAN_PARAMETERS = {"jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out"}
_WITHOUT_EFFECT = ("sharding", "out_sharding", "weak_type")  # parameters that leave the values as they are
_LARGEST_VARYING = 2**11  # elements of one path's array, past which a vector of paths no longer fits the cache
_LARGEST_PRODUCT = 2**15  # multiplications in one matrix product, past which XLA's blocked products are quicker
_LARGEST_SHARED = 2**31 - 1  # elements, which a 32-bit index must reach


def read(closed: ClosedJaxpr, shared_count: int) -> FlatProgram:
    """Returns the program of a jaxpr whose first so many inputs are the same for all paths.

    It raises `Unsupported` if a result depends on anything that has no rule. An operation that no result needs
    does not count, unless it has an effect. It also refuses a program whose arrays for one path are so wide that XLA
    would be quicker.
    """
    reader = _Reader()
    shared = [_value_like(aval, depth=0) for aval in closed.in_avals[:shared_count]]
    per_path = [_value_like(aval, depth=1) for aval in closed.in_avals[shared_count:]]
    inputs = shared + per_path
    with reader.block(repeats=False) as setup, reader.block(repeats=True) as path:
        path.results = reader.call(closed, inputs)
    program = FlatProgram(shared, per_path, setup, path, reader.constants)
    program.analyse()
    for value, reason in reader.refused:
        if value.is_needed:
            raise Unsupported(reason)
    # This check is for speed alone, so it need not be complete. It looks at the inputs and the elementwise results,
    # since a wide array that matters to the time is nearly always one of those.
    if any(value.varies and value.size > _LARGEST_VARYING for value in (*reader.arrays, *inputs)):
        raise Unsupported("a wide array for each path")
    return program


class _Reader:
    """Turns a jaxpr's equations into statements, and adds them to the blocks that are open."""

    def __init__(self) -> None:
        self.constants: list[Value] = []
        self.arrays: list[Value] = []  # the results of arithmetic
        self.refused: list[tuple[Value, str]] = []  # a refusal counts only if its value turns out to be needed
        self._blocks: list[Block] = []
        self._known: list[dict[Hashable, list[Value]]] = []  # for each open block, the operations that it has
        self._literals: dict[Hashable, Value] = {}

    @contextlib.contextmanager
    def block(self, *, repeats: bool) -> Iterator[Block]:
        """Opens a block within the innermost one, for the statements that are read meanwhile."""
        self._blocks.append(Block(repeats))
        self._known.append({})
        yield self._blocks[-1]
        self._blocks.pop()
        self._known.pop()

    def call(self, function: ClosedJaxpr | Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Reads a jaxpr in place, on these inputs, and returns its outputs."""
        jaxpr = function if isinstance(function, Jaxpr) else function.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True):
            values[variable] = self._constant(array, variable.aval)

        def value_of(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, [value_of(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [value_of(atom) for atom in jaxpr.outvars]

    @property
    def _depth(self) -> int:
        return len(self._blocks) - 1

    def _equation(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Reads one equation, and returns its outputs.

        A call is inlined, control flow opens blocks, and any other primitive becomes one `Operation`. If no rule takes
        it, its outputs are noted in `refused`, and `read` raises only if a result needs them.
        """
        name = equation.primitive.name
        params = equation.params
        if name in _CALLS:
            return self.call(params[_CALLS[name]], inputs)
        if name in _IDENTITIES:
            return inputs
        expansion = _expansion(equation) if name in _WRITTEN_IN_JAX else None
        if expansion is not None:
            return self.call(expansion, inputs)
        if name == "scan":
            return self._scan(inputs, params)
        controls: dict[str, Callable[..., list[Value]]]
        controls = {"while": self._while, "cond": self._cond, "pmax": self._any_path}
        if name in controls:
            return controls[name](inputs, **_known_parameters(name, controls[name], params))
        # An effect counts even if no output is needed, so this refusal cannot wait as the others do.
        if equation.effects:
            raise Unsupported(f"{name}, which has an effect")
        outputs = [_value_like(variable.aval, self._depth) for variable in equation.outvars]
        try:
            operation = _operation(equation, inputs, outputs)
        except Unsupported as error:
            self.refused += [(output, str(error)) for output in outputs]
            return outputs
        # Two operations with one key give the same outputs. Parameters need not be hashable, so their text is used.
        key = (name, repr(params) if params else "", *inputs)
        return self._add(operation, key)

    def _add(self, operation: Operation, key: Hashable = None) -> list[Value]:
        """Adds an operation, outside every loop in which its inputs stay the same, and returns its outputs.

        If an open block already has an operation with the same key, it returns the outputs of that one instead.
        Moving one is safe even out of a loop that never turns, since no rule has an effect or can trap.

        A loop or a branch joins its block only once it has been read, so an operation that leaves it comes before it.
        """
        if key is not None:
            for known in self._known:
                if key in known:
                    return known[key]
        # It goes as far out as its inputs allow, but then into any branches, so as to run only if they are taken.
        depth = max((value.depth for value in operation.inputs), default=0)
        while depth < self._depth and not self._blocks[depth + 1].repeats:
            depth += 1
        for output in operation.outputs:
            output.depth = depth
            output.sources = operation.inputs
        if operation.elementwise_cost:
            self.arrays += operation.outputs  # whose sizes `read` holds to `_LARGEST_VARYING`
        self._blocks[depth].statements.append(operation)
        self._known[depth][key] = operation.outputs
        return operation.outputs

    def _scalar(self, rule: Callable[..., Any], dtype: np.dtype, *inputs: Value) -> Value:
        """Adds an elementwise operation that gives one number, and returns that."""
        return self._add(Operation(rule, list(inputs), [Value((), dtype, self._depth)], elementwise_cost=1))[0]

    def _constant(self, array: Any, aval: Any) -> Value:
        """Returns the value of an array that is written in the function. Equal arrays share one value."""
        # A constant is written into the kernel, so its value must be known.
        if isinstance(array, jax.core.Tracer):
            raise Unsupported("a number that an enclosing transformation traces")
        value = _value_like(aval, 0)
        if value.dtype not in _TYPES:
            self.refused.append((value, f"a constant of type {aval.dtype}"))
            return value
        value.constant = as_stored(array, value.dtype)
        key = (value.dtype, value.shape, value.constant.tobytes())
        if key not in self._literals:
            self._literals[key] = value
            self.constants.append(value)
        return self._literals[key]

    def _any_path(self, inputs: list[Value], *, axes: Sequence[Any], axis_index_groups: None) -> list[Value]:
        """Reads `loops.for_any_path`, whose paths here are those in the same vector.

        So the answer may serve only to skip work that is of no use.
        """
        is_over_paths = tuple(axes) == (PATH_AXIS,) and not axis_index_groups
        is_one_condition = [(value.shape, value.dtype) for value in inputs] == [((), BOOL)]
        if not (is_over_paths and is_one_condition):
            raise Unsupported("a reduction over paths, other than that of one condition")
        answer = self._scalar(lambda condition: condition.in_any_lane(), BOOL, *inputs)
        answer.is_shared = True
        return [answer]

    def _cond(self, inputs: list[Value], *, branches: Sequence[ClosedJaxpr]) -> list[Value]:
        """Reads a `cond` as a `Branch`. Its first input is the number of the case."""
        index, *operands = inputs
        cases = []
        for branch in branches:
            with self.block(repeats=False) as case:
                case.results = self.call(branch, operands)
            cases.append(case)
        outputs = [
            Value(results[0].shape, results[0].dtype, self._depth, [index, *results])
            for results in zip(*(case.results for case in cases), strict=True)
        ]
        self._blocks[-1].statements.append(Branch(index, cases, outputs))
        return outputs

    def _while(
        self, inputs: list[Value], *, cond_nconsts: int, cond_jaxpr: Any, body_nconsts: int, body_jaxpr: Any
    ) -> list[Value]:
        """Reads a `while` as a `Loop`. Its inputs are the test's constants, the body's, and then the carried values."""
        first_carried = cond_nconsts + body_nconsts
        return self._loop(
            inputs[first_carried:],
            lambda carried: self.call(cond_jaxpr, [*inputs[:cond_nconsts], *carried])[0],
            lambda carried: self.call(body_jaxpr, [*inputs[cond_nconsts:first_carried], *carried]),
        )

    def _scan(self, inputs: list[Value], params: Mapping[str, Any]) -> list[Value]:
        """Reads a `scan` as a `Loop` that also carries the number of the row, as its first value.

        The inputs are the constants, the carried values and then the arrays that it goes through. The outputs are the
        last carried values, without that number, and then the stacked rows. An unknown parameter is refused, for the
        reason that `_known_parameters` gives.
        """
        for key in params:
            if key not in _SCAN_PARAMETERS:
                raise Unsupported(f"the parameter {key} of scan")
        jaxpr = params["jaxpr"]
        length = params["length"]
        reverse = params["reverse"]
        num_consts, num_carry = scan_layout(params)
        first_scanned = num_consts + num_carry
        index = jax.ShapeDtypeStruct((), INDEX)

        def goes_on(carried: list[Value]) -> Value:
            return self._scalar(lambda row: row >= 0 if reverse else row < length, BOOL, carried[0])

        def body(carried: list[Value]) -> list[Value]:
            row, *carry = carried
            rows = [
                self._add(Operation(_row, [array, row], [Value(array.shape[1:], array.dtype, self._depth)]))[0]
                for array in inputs[first_scanned:]
            ]
            following = self._scalar(lambda row: row + (-1 if reverse else 1), INDEX, row)
            return [following, *self.call(jaxpr, [*inputs[:num_consts], *carry, *rows])]

        first_row = self._constant(length - 1 if reverse else 0, index)
        return self._loop([first_row, *inputs[num_consts:first_scanned]], goes_on, body, length)[1:]

    def _loop(
        self,
        inputs: list[Value],
        goes_on: Callable[[list[Value]], Value],
        advance: Callable[[list[Value]], list[Value]],
        rows: int = 0,
    ) -> list[Value]:
        """Adds a `Loop` whose carried values begin as `inputs`, and returns its outputs.

        The results of `advance` past the carried ones are stacked into so many rows, which the first carried value
        numbers.
        """
        carried = [Value(value.shape, value.dtype, self._depth + 1) for value in inputs]
        with self.block(repeats=True) as test:
            test.results = [goes_on(carried)]
        with self.block(repeats=True) as body:
            body.results = advance(carried)
        # A carried value depends on the test too: if the number of turns varies between paths, then so does the value.
        for value, first, following in zip(carried, inputs, body.results, strict=False):
            value.sources = [first, following, *test.results]
        outputs = [Value(value.shape, value.dtype, self._depth, [value]) for value in carried]
        for result in body.results[len(carried) :]:
            outputs.append(Value((rows, *result.shape), result.dtype, self._depth, [result, carried[0]]))
        self._blocks[-1].statements.append(Loop(inputs, carried, test, body, outputs, carried[0] if rows else None))
        return outputs


def as_stored(array: Any, dtype: np.dtype) -> np.ndarray:
    """Returns an input or a constant as the kernel reads it from memory.

    A random key becomes one 64-bit integer, in the layout of `random_keys`.
    """
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        key_data = np.asarray(jax.random.key_data(array), np.uint64)
        array = key_data[..., 0] << np.uint64(32) | key_data[..., 1]
    return np.asarray(array, dtype, order="C")


def _expansion(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Returns the ordinary JAX code that a primitive stands for, if this version of JAX gives it.

    Reading that code saves writing a rule. If it holds the primitive itself, reading it would never end, so the result
    is `None`.
    """
    primitive = equation.primitive
    inputs = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]  # type: ignore[attr-defined]
    if primitive.name == "call_hi_primitive":
        closed = jax.jit(functools.partial(primitive.bind, **equation.params)).trace(*inputs).lojax.jaxpr
    else:
        closed = jax.make_jaxpr(functools.partial(primitive.impl, **equation.params))(*inputs)
    return None if any(inner.primitive is primitive for inner in equations(closed)) else closed


def _operation(equation: JaxprEqn, inputs: list[Value], outputs: list[Value]) -> Operation:
    """Returns the operation for an equation, or raises `Unsupported` if no rule takes it."""
    name = equation.primitive.name
    for value in (*inputs, *outputs):
        if value.dtype not in _TYPES or value.size > _LARGEST_SHARED:
            raise Unsupported(f"{name} on an array of type {value.dtype} and shape {value.shape}")
    if name == "bitcast_convert_type" and inputs[0].shape != outputs[0].shape:
        raise Unsupported("a bitcast between types of different widths")
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        if outputs[0].size * np.prod([inputs[0].shape[axis] for axis in summed]) > _LARGEST_PRODUCT:
            raise Unsupported("a large matrix product")
    if name in ELEMENTWISE:
        rule, cost = ELEMENTWISE[name]
    elif name in _RULES:
        rule = _RULES[name]
        # A cost of 0 marks a rule that acts on whole tensors, and so is never fused.
        cost = 0
    else:
        raise Unsupported(f"the primitive {name}")
    if equation.params:
        rule = functools.partial(rule, **_known_parameters(name, rule, equation.params))
    # From JAX 0.12, `random_bits` has a result for each stream. Its rule takes one stream, and gives one tensor.
    gives_a_list = equation.primitive.multiple_results and name != "random_bits"
    return Operation(rule, inputs, outputs, cost, gives_a_list)


def _known_parameters(name: str, rule: Callable[..., Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the parameters that the rule names. Any other must be one that is known to change no value.

    A parameter that a later JAX adds then sends the work to XLA. Ignoring it could give a wrong answer.
    """
    named = _keywords(getattr(rule, "__func__", rule))
    for key, value in params.items():
        # The elementary functions have one accuracy, which is about the highest that XLA has.
        is_default = key in ("accuracy", "out_dtype") and (value is None or getattr(value, "name", "") == "HIGHEST")
        if key not in named and key not in _WITHOUT_EFFECT and not is_default:
            raise Unsupported(f"the parameter {key} of {name}")
    return {key: value for key, value in params.items() if key in named}


@functools.cache
def _keywords(rule: Callable[..., Any]) -> frozenset[str]:
    """Returns the names of a rule's keyword-only parameters."""
    parameters = inspect.signature(rule).parameters.values()
    return frozenset(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)


def _value_like(aval: Any, depth: int) -> Value:
    """Returns a value of this shape and type. A type that the compiler lacks becomes `object`, which no rule takes."""
    dtype = getattr(aval, "dtype", None)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(np.uint64 if str(dtype) == "key<fry>" else object)
    return Value(tuple(getattr(aval, "shape", ())), dtype, depth)


def _row(result: TensorSpec, array: Tensor, row: InRegisters) -> Tensor:
    """This is the rule that takes one row of an array that a `scan` goes through."""
    index = clamped(row[()], max(array.shape[0] - 1, 0))
    return tabulated(result, lambda position: array[(index, *position)])
