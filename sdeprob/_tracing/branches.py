"""Finding the branches of a coefficient's jaxpr, and how near a point comes to each of their sides.

A *branch* is a comparison, a kink or a saturating function of something that differs between paths. Each of its *sides*
has a *margin*: a number that is positive just where the side is taken, and that grows as a path comes nearer to it.

- A conjunction has the least margin of its parts. So a narrow window is one side, although each of its two comparisons
  is common. A product of factors that may be 0, and a `where` within a `where`, are conjunctions too.
- Each alternative of a disjunction is a side of its own, as each entry of `x` is in `x.min() < 0`. They are reached by
  different routes, and a search that found one of them could miss the others.
- A staircase, a table or an unknown primitive has no threshold that can be read. Its sides are both directions of its
  argument.
- Nor has a high power or a quotient, which `steepness.py` finds. The margin of a power is its logarithm, and that of a
  quotient is the logarithm of its denominator's reciprocal.
- The hidden units of a network are many, and none means anything alone. So a layer has only its nearest side.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from sdeprob._tracing.evaluation import Reader, bind, input_types, values_in, written_out
from sdeprob._tracing.jaxprs import AnyJaxpr, Atom, array_type, equations, needed_variables, without_constants
from sdeprob._tracing.layers import HiddenLayers
from sdeprob._tracing.loops import LOOPS, parts_of, run_watched
from sdeprob._tracing.primitives import COMPARISONS, ORDERINGS, SATURATING, STAIRCASES, VANISHING
from sdeprob._tracing.serial import bind_serially
from sdeprob._tracing.sources import NUMPYRO_FOLDER, calls_a_library, is_own, source_of
from sdeprob._tracing.steepness import STEEP_DEGREE, degree_of, denominator_of

_KINKS = frozenset({"max", "min", "abs", "sign", "clamp"})
_UNREADABLE = (STAIRCASES - {"sign"}) | {"pure_callback"}
_LOGICAL = frozenset({"and", "or", "not", "reduce_and", "reduce_or"})
_RESHAPING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "slice"})
_OF_BRANCHES = COMPARISONS | _KINKS | SATURATING | VANISHING | _UNREADABLE | LOOPS
_SHAPING = _KINKS | VANISHING | {"pow", "integer_pow", "div", "tan"}
_TABLES = ("_interp", "searchsorted", "_searchsorted")  # functions of JAX, whose inner branches only search

_SATURATION = 2.0  # the size of the argument beyond which a saturating function counts as flat
_VANISHED = -4.0  # the argument below which an exponential does
_TIE = 1e-30  # the size of the margin where the two sides of a comparison are equal
_MOST_DEPTH = 8  # of equations, through which alternatives and conjunctions are followed
_MOST_SIDES = 512  # of one branch; more are merged, so that the margin is that of the nearest


class Kind(enum.Enum):
    """What a margin says."""

    THRESHOLD = enum.auto()  # the side is taken where it is positive
    EQUALITY = enum.auto()  # the same, for a side that a continuous value never takes
    DIRECTION = enum.auto()  # something may happen as it grows, at no known value
    GROWTH = enum.auto()  # the same, where it is the logarithm of a value that may grow without bound

    @property
    def has_threshold(self) -> bool:
        return self in (Kind.THRESHOLD, Kind.EQUALITY)


class Branch(NamedTuple):
    """Some sides of one equation, of which there are `size`."""

    equation: JaxprEqn
    kind: Kind
    size: int

    @property
    def is_logarithmic(self) -> bool:
        """Whether its margin is, but for a constant, the logarithm of the equation's value."""
        return self.kind is Kind.GROWTH or self.equation.primitive.name in VANISHING


class Branches:
    """The branches of one jaxpr.

    Args:
        varies: For each input, whether it differs between paths.

    Attributes:
        listed: The branches, in the order of their margins.
    """

    def __init__(self, function: AnyJaxpr, varies: Sequence[bool]):
        self.listed: list[Branch] = []
        if not any(varies):
            return
        self._jaxpr = written_out(function, keeps=_is_opaque_call)
        # Each variable that differs between paths is here, with its degree as a polynomial.
        self._degrees = {variable: 1.0 for variable, flag in zip(self._jaxpr.invars, varies, strict=True) if flag}
        self._producers: dict[Var, JaxprEqn] = {}
        self._equations: list[JaxprEqn] = []  # those that vary, and that the results need
        self._loops: dict[int, Branches] = {}  # of the body, by the `id` of the loop's equation
        self._layers = HiddenLayers()
        needed = needed_variables(without_constants(self._jaxpr))
        for equation in self._jaxpr.eqns:
            if any(map(self._varies, equation.invars)) and not needed.isdisjoint(equation.outvars):
                self._add(equation)
        if not any(map(self._may_branch, self._equations)):
            return

        def list_branches(*inputs: jax.Array) -> None:
            self.listed = [branch for branch, _ in self._sides(values_in(self._jaxpr, inputs))]

        with jax.enable_x64(True):
            jax.eval_shape(list_branches, *input_types(self._jaxpr))

    @property
    def count(self) -> int:
        """The number of all the sides."""
        return sum(branch.size for branch in self.listed)

    def margins(self, inputs: Sequence[jax.Array]) -> jax.Array:
        """Returns the margins of all the sides at these inputs. One that is NaN is given as -∞."""
        if not self.listed:
            return jnp.zeros(0)
        return self._margins_in(values_in(self._jaxpr, inputs, bind_serially))

    def _margins_in(self, read: Reader) -> jax.Array:
        margins = jnp.concatenate([margins for _, margins in self._sides(read)])
        return jnp.where(jnp.isnan(margins), -np.inf, margins)

    def _add(self, equation: JaxprEqn) -> None:
        self._degrees.update(dict.fromkeys(equation.outvars, degree_of(equation, self._degree)))
        self._producers.update(dict.fromkeys(equation.outvars, equation))
        self._equations.append(equation)
        self._layers.add(equation, self._may_branch(equation) or equation.primitive.name == "select_n")
        if equation.primitive.name in LOOPS:
            body, _, carried = parts_of(equation)
            varies = [place in carried or self._varies(equation.invars[place]) for place in body.places]
            self._loops[id(equation)] = Branches(body.jaxpr, varies)

    def _varies(self, atom: Atom) -> bool:
        return self._degree(atom) > 0

    def _degree(self, atom: Atom) -> float:
        return 0.0 if isinstance(atom, Literal) else self._degrees.get(atom, 0.0)

    def _is_steep(self, equation: JaxprEqn) -> bool:
        """Returns whether the equation raises the degree of a real value to that of a steep polynomial."""
        degree = self._degree(equation.outvars[0])
        is_raised = degree > max(map(self._degree, equation.invars))
        return is_raised and degree >= STEEP_DEGREE and _is_real(equation.outvars[0])

    def _varying_denominator(self, equation: JaxprEqn) -> Atom | None:
        denominator = denominator_of(equation)
        return denominator if denominator is not None and self._varies(denominator) and _is_real(denominator) else None

    def _may_branch(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name in _OF_BRANCHES or _is_unreadable(equation):
            return True
        return self._is_steep(equation) or self._varying_denominator(equation) is not None

    def _sides(self, read: Reader) -> Iterator[tuple[Branch, jax.Array]]:
        """Yields each branch with the vector of its margins."""
        reader = _MarginReader(read, self._producers)
        seen_conditions: set[Atom] = set()
        for equation in self._equations:
            if _is_a_librarys_own(equation) or _is_linear_algebra(equation):
                continue
            if equation.primitive.name in LOOPS:
                yield from self._sides_in_a_loop(equation, read)
                continue
            for kind, alternatives in self._sides_of(equation, reader, seen_conditions):
                margins = alternatives.max()[None] if equation in self._layers else _within_the_limit(alternatives)
                yield Branch(equation, kind, len(margins)), margins

    def _sides_in_a_loop(self, loop: JaxprEqn, read: Reader) -> Iterator[tuple[Branch, jax.Array]]:
        """Yields the branches of the loop's body, each with its greatest margins over the turns."""
        inner = self._loops[id(loop)]
        if not inner.listed:
            return
        body, _, _ = parts_of(loop)

        def watch(jaxpr: ClosedJaxpr, inputs: Sequence[jax.Array], most: jax.Array) -> tuple[list[Any], jax.Array]:
            evaluated = inner._jaxpr if jaxpr is body.jaxpr else jaxpr
            read = values_in(evaluated, inputs, bind_serially)
            if jaxpr is body.jaxpr:
                most = jnp.maximum(most, inner._margins_in(read))
            return [read(result) for result in evaluated.outvars], most

        _, most = run_watched(loop, [read(atom) for atom in loop.invars], watch, jnp.full(inner.count, -np.inf, float))
        ends = np.cumsum([branch.size for branch in inner.listed])
        yield from zip(inner.listed, jnp.split(most, ends[:-1]), strict=True)

    def _sides_of(
        self, equation: JaxprEqn, reader: "_MarginReader", seen_conditions: set[Atom]
    ) -> Iterator[tuple[Kind, jax.Array]]:
        """Yields the sides of one equation. Each array has the alternatives on its first axis."""
        name = equation.primitive.name
        arguments = equation.invars
        if name not in _LOGICAL and name not in _RESHAPING:
            # A condition is a branch where it is used, since only there is the whole conjunction known.
            for atom in arguments:
                if self._varies(atom) and _is_boolean(atom) and atom not in seen_conditions:
                    seen_conditions.add(atom)
                    yield from self._sides_of_a_condition(atom, reader)
        if name in ("max", "min") and not _is_boolean(arguments[0]):
            yield Kind.THRESHOLD, reader.excess(arguments[0], arguments[1])
            yield Kind.THRESHOLD, reader.excess(arguments[1], arguments[0])
        elif name == "clamp":
            low, value, high = arguments
            for larger, smaller in ((value, low), (low, value), (value, high), (high, value)):
                yield Kind.THRESHOLD, reader.excess(larger, smaller)
        elif name in ("abs", "sign") or name in SATURATING:
            flat_from = _SATURATION if name in SATURATING else 0.0
            for sign in (1, -1):
                yield Kind.THRESHOLD, reader.greatest(arguments[0], sign) + flat_from
        elif name in VANISHING:
            yield Kind.THRESHOLD, reader.greatest(arguments[0], 1) - _VANISHED
        elif _is_unreadable(equation):
            for atom in arguments:
                if self._varies(atom) and _is_real(atom):
                    yield Kind.DIRECTION, reader.greatest(atom, 1)
                    yield Kind.DIRECTION, reader.greatest(atom, -1)
        if self._is_steep(equation):
            yield Kind.GROWTH, reader.log_size(equation.outvars[0])
        if (denominator := self._varying_denominator(equation)) is not None:
            yield Kind.DIRECTION, -reader.log_size(denominator)
        for margins in reader.conjunctions(equation):
            yield Kind.THRESHOLD, margins[None]

    def _sides_of_a_condition(self, condition: Atom, reader: "_MarginReader") -> Iterator[tuple[Kind, jax.Array]]:
        producer = self._producers.get(condition)  # type: ignore[arg-type]
        name = None if producer is None else producer.primitive.name
        if producer is not None and _wraps_a_negative_index(producer):
            return
        for sign in (1, -1):
            yield Kind.EQUALITY if name in ("eq", "ne") else Kind.THRESHOLD, reader.greatest(condition, sign)


class _MarginReader:
    """Computes margins from the values of a jaxpr's variables, by following the equations that made them.

    A boolean is read as a real number that is positive where it is true. Then `or` is a maximum, and `and` a minimum.
    `producers` has the equation of each variable that differs between paths.
    """

    def __init__(self, read: Reader, producers: dict[Var, JaxprEqn]):
        self._read = read
        self._producers = producers

    def _producer(self, atom: Atom, depth: int) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) or depth > _MOST_DEPTH else self._producers.get(atom)

    def greatest(self, atom: Atom, sign: int, depth: int = 0) -> jax.Array:
        """Returns alternatives on a new first axis, whose greatest is the atom's value times the sign."""
        equation = self._producer(atom, depth)
        if equation is not None:
            split = self._of_a_condition if _is_boolean(atom) else self._of_a_number
            if (alternatives := split(equation, sign, depth + 1)) is not None:
                return jnp.broadcast_to(alternatives, (len(alternatives), *array_type(atom).shape))
        value = jnp.asarray(self._read(atom))
        if _is_boolean(atom):
            # A condition that all paths share, as one on the time, cannot be brought nearer by any noise.
            size = 1.0 if isinstance(atom, Var) and atom in self._producers else np.inf
            value = jnp.where(value, size, -size)
        return sign * jnp.real(value).astype(float)[None]

    def log_size(self, atom: Atom) -> jax.Array:
        """Returns the logarithm of the atom's absolute value, as one alternative."""
        return jnp.log(jnp.abs(self._read(atom))).astype(float)[None]

    def excess(self, larger: Atom, smaller: Atom, depth: int = 0) -> jax.Array:
        """Returns alternatives whose greatest is the first value less the second."""
        return _paired(jnp.add, self.greatest(larger, 1, depth), self.greatest(smaller, -1, depth))

    def _of_a_condition(self, equation: JaxprEqn, sign: int, depth: int) -> jax.Array | None:
        name = equation.primitive.name
        arguments = equation.invars
        if name in ORDERINGS:
            is_first_larger = (name in ("gt", "ge")) == (sign > 0)
            larger, smaller = arguments if is_first_larger else arguments[::-1]
            margins = self.excess(larger, smaller, depth)
            ties_hold = (name in ("ge", "le")) == (sign > 0)
            return jnp.where(margins == 0, _TIE if ties_hold else -_TIE, margins)
        if name in ("eq", "ne") and not _is_boolean(arguments[0]):
            distance = jnp.abs(jnp.subtract(*(jnp.asarray(self._read(atom)) for atom in arguments))).astype(float)
            return (sign if name == "eq" else -sign) * jnp.where(distance == 0, 1, -distance)[None]
        if name == "not":
            return self.greatest(arguments[0], -sign, depth)
        if name in ("and", "or"):
            first, second = (self.greatest(atom, sign, depth) for atom in arguments)
            return _joined(first, second) if (name == "or") == (sign > 0) else _paired(jnp.minimum, first, second)
        if name in ("reduce_and", "reduce_or"):
            parts = self.greatest(arguments[0], sign, depth)
            axes = equation.params["axes"]
            if (name == "reduce_or") == (sign > 0):
                return _axes_as_alternatives(parts, axes)
            return parts.max(0).min(axes)[None]
        if name == "convert_element_type" and _is_boolean(arguments[0]):
            return self.greatest(arguments[0], sign, depth)
        return self._reshaped(equation, self.greatest(arguments[0], sign, depth)) if name in _RESHAPING else None

    def _of_a_number(self, equation: JaxprEqn, sign: int, depth: int) -> jax.Array | None:
        """Returns the alternatives of a maximum, or of what is made from one, or `None` for any other number."""
        name = equation.primitive.name
        arguments = equation.invars
        if name == ("max" if sign > 0 else "min"):
            return _joined(*(self.greatest(atom, sign, depth) for atom in arguments))
        if name == ("reduce_max" if sign > 0 else "reduce_min"):
            return _axes_as_alternatives(self.greatest(arguments[0], sign, depth), equation.params["axes"])
        if name == "abs" and sign > 0:
            return _joined(self.greatest(arguments[0], 1, depth), self.greatest(arguments[0], -1, depth))
        if not self._holds_a_maximum(equation, depth):
            return None
        if name == "neg":
            return self.greatest(arguments[0], -sign, depth)
        if name in ("add", "sub"):
            second = self.greatest(arguments[1], sign if name == "add" else -sign, depth)
            return _paired(jnp.add, self.greatest(arguments[0], sign, depth), second)
        return self._reshaped(equation, self.greatest(arguments[0], sign, depth)) if name in _RESHAPING else None

    def _holds_a_maximum(self, equation: JaxprEqn, depth: int) -> bool:
        """Returns whether a chain of sums and reshapes leads from the equation to a maximum or a minimum."""
        name = equation.primitive.name
        if name in ("max", "min", "reduce_max", "reduce_min", "abs"):
            return True
        if name not in ("neg", "add", "sub") and name not in _RESHAPING:
            return False
        producers = (self._producer(atom, depth) for atom in equation.invars)
        return any(producer is not None and self._holds_a_maximum(producer, depth + 1) for producer in producers)

    def _reshaped(self, equation: JaxprEqn, alternatives: jax.Array) -> jax.Array:
        return jax.vmap(lambda alternative: bind(equation, [alternative])[0])(alternatives)

    def conjunctions(self, equation: JaxprEqn) -> Iterator[jax.Array]:
        """Yields the margins of the conjunctions that a product or a nested `where` implies."""
        name = equation.primitive.name
        arguments = equation.invars
        if name == "mul":
            first, second = (self._of_being_nonzero(atom, 0) for atom in arguments)
            if first is not None and second is not None:
                yield jnp.minimum(first, second)
        elif name == "select_n" and _is_boolean(arguments[0]) and self._producer(arguments[0], 0) is not None:
            for sign, case in zip((-1, 1), arguments[1:], strict=True):
                inner = self._of_being_nonzero(case, 0)
                if inner is not None:
                    yield jnp.minimum(self.greatest(arguments[0], sign).max(0), inner)

    def _of_being_nonzero(self, atom: Atom, depth: int) -> jax.Array | None:
        """Returns the margin of the condition under which a factor is not 0, if it is 0 or a constant otherwise."""
        equation = self._producer(atom, depth)
        if equation is None:
            return None
        name = equation.primitive.name
        arguments = equation.invars
        of_arguments = functools.partial(self._of_being_nonzero, depth=depth + 1)
        if name == "convert_element_type" and _is_boolean(arguments[0]):
            return self.greatest(arguments[0], 1).max(0)
        if name in ("max", "min") and any(map(_is_zero, arguments)):
            value = arguments[1] if _is_zero(arguments[0]) else arguments[0]
            return self.greatest(value, 1 if name == "max" else -1).max(0)
        if name == "select_n" and _is_boolean(arguments[0]) and self._producer(arguments[0], 0) is not None:
            # The case that is taken when the condition fails is the usual one, unless the other is plainly 0.
            is_inverted = _is_zero(arguments[2])
            margin = self.greatest(arguments[0], -1 if is_inverted else 1).max(0)
            inner = of_arguments(arguments[1 if is_inverted else 2])
            return margin if inner is None else jnp.minimum(margin, inner)
        if name == "mul":
            factors = [margin for margin in map(of_arguments, arguments) if margin is not None]
            return functools.reduce(jnp.minimum, factors) if factors else None
        return of_arguments(arguments[0]) if name in ("neg", "div", "convert_element_type", "integer_pow") else None


def _paired(operation: Callable[[jax.Array, jax.Array], jax.Array], first: jax.Array, second: jax.Array) -> jax.Array:
    """Applies an increasing operation to each pair of alternatives, or if those are too many, to the greatest ones."""
    if len(first) * len(second) > _MOST_SIDES:
        first = first.max(0, keepdims=True)
        second = second.max(0, keepdims=True)
    pairs = jax.vmap(lambda left: jax.vmap(functools.partial(operation, left))(second))(first)
    return pairs.reshape(-1, *pairs.shape[2:])


def _joined(first: jax.Array, second: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(first.shape[1:], second.shape[1:])
    return jnp.concatenate([jax.vmap(lambda part: jnp.broadcast_to(part, shape))(parts) for parts in (first, second)])


def _axes_as_alternatives(alternatives: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Merges the axes over which a maximum is taken into the first one. `axes` do not count that first one."""
    moved = jnp.moveaxis(alternatives, [axis + 1 for axis in axes], range(1, len(axes) + 1))
    return moved.reshape(-1, *moved.shape[len(axes) + 1 :])


def _within_the_limit(alternatives: jax.Array) -> jax.Array:
    """Returns a vector with a margin for each alternative and entry, or else for each entry, or else the greatest."""
    if alternatives.size <= _MOST_SIDES:
        return alternatives.ravel()
    by_entry = alternatives.max(0).ravel()
    return by_entry if by_entry.size <= _MOST_SIDES else by_entry.max(keepdims=True)


def _is_opaque_call(equation: JaxprEqn) -> bool:
    """Returns whether the equation calls a library's function whose inner branches say nothing of its value."""
    if not calls_a_library(equation):
        return False
    bodies = list(jaxprs_in_params(equation.params))
    has_a_loop = any(inner.primitive.name in LOOPS for body in bodies for inner in equations(body))
    return has_a_loop or equation.params.get("name") in _TABLES or _is_linear_algebra(equation)


def _is_linear_algebra(equation: JaxprEqn) -> bool:
    """Returns whether the equation calls a function of JAX's `linalg` but a norm. Its branches only choose pivots."""
    if not calls_a_library(equation) or "norm" in equation.params.get("name", ""):
        return False
    return all(str(body.debug_info.func_filename).endswith("linalg.py") for body in jaxprs_in_params(equation.params))


def _is_unreadable(equation: JaxprEqn) -> bool:
    """Returns whether the equation may jump, or may hide any feature, at values that cannot be read from it."""
    name = equation.primitive.name
    if name == "convert_element_type":
        return _is_real(equation.invars[0]) and not _is_real(equation.outvars[0])
    return name in _UNREADABLE or any(jaxprs_in_params(equation.params))


def _is_a_librarys_own(equation: JaxprEqn) -> bool:
    """Returns whether the equation is this library's, or shapes a draw of NumPyro's, whose far values are tried."""
    shapes_a_draw = equation.primitive.name in _SHAPING and source_of(equation).startswith(NUMPYRO_FOLDER)
    return shapes_a_draw or is_own(equation)


def _wraps_a_negative_index(equation: JaxprEqn) -> bool:
    """Returns whether this is the test `index < 0`, which JAX puts before every lookup."""
    return equation.primitive.name == "lt" and not _is_real(equation.invars[0]) and _is_zero(equation.invars[1])


def _is_zero(atom: Atom) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def _is_boolean(atom: Atom) -> bool:
    return array_type(atom).dtype == bool


def _is_real(atom: Atom) -> bool:
    return jax.dtypes.issubdtype(array_type(atom).dtype, jnp.floating)
