"""Finding the parts of a coefficient's jaxpr that depend on the time and on its constants alone.

Only such a part can switch, or have a narrow pulse, at a time that all paths share. `problem/time/` finds those times,
so that solvers can put the edges of their steps on them.

A switch is a time at which an equation changes its branch. It is a jump if the value is discontinuous there, as in
`t < 1`, and a kink if only the slope is, as in `abs(t - 1)`. Such a jump has nothing to do with a model's Poisson
jumps. A pulse is a smooth but narrow feature, which has no branch. It is found from the values, and one that is too
narrow for that lies where the argument of an exponential or of a sigmoid comes nearest to 0.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from sdeprob._runtime.arrays import ArrayLike
from sdeprob._tracing.evaluation import Reader, input_types, values_in, written_out
from sdeprob._tracing.jaxprs import (
    Atom,
    array_type,
    equations,
    needed_variables,
    variables_among,
    without_constants,
)
from sdeprob._tracing.loops import LOOPS, parts_of, run_watched
from sdeprob._tracing.primitives import AFFINE, KINKS, ORDERINGS, SATURATING, STAIRCASES, VANISHING
from sdeprob._tracing.serial import bind_serially

_UNSEARCHED = "unsearched time"  # the name that marks a value in which no switch is looked for
_PULSE_SHAPES = SATURATING | VANISHING | {"cosh"}  # a pulse made of these has no flanks that a scan could see
_HASH_MULTIPLIER = np.int32(16_777_619)  # it is odd, so no overflow can hide a change in one turn's branch


class Readings(NamedTuple):
    """What the parts of a coefficient that depend on time give, at one point."""

    branches: list[jax.Array]  # whole numbers, which change wherever an equation changes its branch
    signals: list[jax.Array]  # the values of `TimeDependence.signals`
    margins: list[jax.Array]  # the difference between the two sides of each inequality, and the `pulse_arguments`


class TimeDependence(NamedTuple):
    """How one coefficient depends on the time.

    Attributes:
        inlined: Its jaxpr, with calls and branches written out.
        branching: The equations that choose a branch by the time: comparisons, roundings and kinks. They are read
            at many times to locate the switches.
        signals: The values that depend on the time, in the form in which the rest of the coefficient receives them.
            They are read to locate the pulses, and to tell a jump from a kink.
        pulse_arguments: The values of which an exponential or a sigmoid is taken.
        loops: For each loop that follows the time, how its body and any condition do.
        shaping: The places of the constants that may move a switch or a pulse. While one of them is traced by a JAX
            transformation, those times cannot be found.
        switching: The places of the constants that may move a jump. `accuracy/gradients.py` refuses a gradient in
            them, since it would miss the term from the jump's motion.
    """

    inlined: ClosedJaxpr
    branching: list[JaxprEqn]
    signals: list[Var]
    pulse_arguments: list[Atom]
    loops: list[tuple[JaxprEqn, list["TimeDependence"]]]
    shaping: frozenset[int]
    switching: frozenset[int]

    @property
    def uses_float32(self) -> bool:
        """Whether any of its values is computed in float32, so that its signals may have that dtype's rounding."""
        results = (result for equation in equations(self.inlined) for result in equation.outvars)
        return any(getattr(result.aval, "dtype", None) == np.float32 for result in results)

    @property
    def tests_equality(self) -> bool:
        """Whether it asks if a real number that follows the time equals another."""
        in_loops = (part.tests_equality for _, parts in self.loops for part in parts)
        return any(equation.primitive.name in ("eq", "ne") for equation in self.branching) or any(in_loops)

    def read(self, inputs: Sequence[jax.Array]) -> Readings:
        """Evaluates the coefficient for these inputs, and returns what its parts that depend on time give."""
        return self._evaluate(inputs)[1]

    def _evaluate(self, inputs: Sequence[jax.Array]) -> tuple[list[jax.Array], Readings]:
        """Returns the jaxpr's results, and its readings."""
        read = values_in(self.inlined, inputs, bind_serially)
        inequalities = [equation for equation in self.branching if equation.primitive.name in ORDERINGS]
        readings = Readings(
            branches=[_branch_taken(equation, read) for equation in self.branching],
            signals=[jnp.asarray(read(signal)) for signal in self.signals],
            margins=[jnp.subtract(*map(read, equation.invars)) for equation in inequalities]
            + [jnp.real(read(argument)) for argument in self.pulse_arguments],
        )
        for loop, parts in self.loops:
            for of_a_part in _read_loop(loop, parts, [read(atom) for atom in loop.invars]):
                readings = Readings(*map(operator.add, readings, of_a_part))
        return [read(atom) for atom in self.inlined.outvars], readings


def _read_loop(loop: JaxprEqn, parts: list[TimeDependence], inputs: Sequence[jax.Array]) -> list[Readings]:
    """Returns the readings of a loop's body and of any condition, each combined over all the turns."""
    body, condition, _ = parts_of(loop)
    jaxprs = [body.jaxpr] if condition is None else [body.jaxpr, condition.jaxpr]

    def watch(
        jaxpr: ClosedJaxpr, arguments: Sequence[jax.Array], so_far: list[Readings]
    ) -> tuple[list[jax.Array], list[Readings]]:
        which = 0 if jaxpr is body.jaxpr else 1
        outputs, of_this_turn = parts[which]._evaluate(arguments)
        return outputs, [_combined(old, of_this_turn) if place == which else old for place, old in enumerate(so_far)]

    blanks = []
    for jaxpr, part in zip(jaxprs, parts, strict=True):
        shapes = jax.eval_shape(part.read, input_types(jaxpr))
        branches = [jnp.zeros(branch.shape, np.int32) for branch in shapes.branches]
        signals = [jnp.zeros(signal.shape) for signal in shapes.signals]
        blanks.append(Readings(branches, signals, [jnp.full(margin.shape, np.inf, float) for margin in shapes.margins]))
    return run_watched(loop, inputs, watch, blanks)[1]


def _combined(so_far: Readings, of_a_turn: Readings) -> Readings:
    """Adds a turn to a loop's readings: branches to a hash, and signals to a sum. Each margin keeps its least size."""

    def hashed(old: jax.Array, new: jax.Array) -> jax.Array:
        return old * _HASH_MULTIPLIER + jnp.asarray(new).astype(np.int32)

    def summed(old: jax.Array, new: jax.Array) -> jax.Array:
        return old + jnp.nan_to_num(jnp.real(new).astype(old.dtype), posinf=0, neginf=0)

    def nearer(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(new) < jnp.abs(old), new, old)

    return Readings(
        branches=list(map(hashed, so_far.branches, of_a_turn.branches)),
        signals=list(map(summed, so_far.signals, of_a_turn.signals)),
        margins=list(map(nearer, so_far.margins, of_a_turn.margins)),
    )


class _Sources(NamedTuple):
    """What a value is computed from."""

    time: bool = False
    path: bool = False  # anything that differs between paths
    unknown: bool = False  # anything for which no value can be supplied, as one can for the state
    constants: frozenset[int] = frozenset()  # by their places among the inputs


_UNKNOWN = _Sources(path=True, unknown=True)


def marked_as_unsearched(t: ArrayLike) -> jax.Array:
    """Returns the same value, which `time_dependence` will not take for the time.

    The library's own policies look the time up in tables, whose many rows must not count as switches of the model.
    """
    return checkpoint_name(t, _UNSEARCHED)


def time_dependence(jaxpr: Jaxpr, is_unknown: Sequence[bool], state_follows_time: bool) -> TimeDependence:
    """Returns the parts of a coefficient that must be read to find its switches and pulses, and what moves those.

    The jaxpr is that of a `Traced`. Its inputs are some constants, the time, the state, and then any others, and it has
    one result.

    For `x * jnp.where(t < a, b, jnp.exp(-(t - c) ** 2))`, `branching` holds the comparison, and the signals are the
    value of the `where` and the result. `switching` holds the place of `a`, and `shaping` those of `a` and `c`. Neither
    holds that of `b`, which sets only a height.

    Args:
        is_unknown: For each constant, whether it has no value to be read with, as when a JAX transformation traces it.
            Nothing that is computed from such a constant is searched.
        state_follows_time: Whether to take the state for a function of the time, as a component that is a clock is.
    """
    given = [
        _UNKNOWN if unknown else _Sources(constants=frozenset({place})) for place, unknown in enumerate(is_unknown)
    ]
    given.append(_Sources(time=True))
    given.append(_Sources(time=True) if state_follows_time else _Sources(path=True))
    given += [_UNKNOWN] * (len(jaxpr.invars) - len(given))
    inlined = written_out(jaxpr)
    analysis = _Analysis(inlined, given)
    analysis.add_result(inlined.outvars[0])
    return analysis.dependence()


class _Analysis:
    """Follows the sources of each value through a jaxpr, and collects the fields of a `TimeDependence`."""

    def __init__(self, inlined: ClosedJaxpr, input_sources: Sequence[_Sources]):
        self.branching: list[JaxprEqn] = []
        self.signals: dict[Var, None] = {}  # a set that keeps its order
        self.pulse_arguments: list[Atom] = []
        self.shaping: set[int] = set()
        self.switching: set[int] = set()
        self.loops: list[tuple[JaxprEqn, list[TimeDependence]]] = []
        self._inlined = inlined
        self._sources = dict(zip(inlined.invars, input_sources, strict=True))
        self._needed = needed_variables(without_constants(inlined))
        self._branches_differ_between_states = False
        for equation in inlined.eqns:
            if equation.primitive.name in LOOPS:
                self.add_loop(equation)
            else:
                self.add_equation(equation)

    def dependence(self) -> TimeDependence:
        # A random key may follow the time too, but it is not a number.
        signals = [
            signal
            for signal in self.signals
            if not jax.dtypes.issubdtype(array_type(signal).dtype, jax.dtypes.extended)
        ]
        shaping = frozenset(self.shaping)
        switching = frozenset(self.switching)
        return TimeDependence(
            self._inlined, self.branching, signals, self.pulse_arguments, self.loops, shaping, switching
        )

    def add_loop(self, loop: JaxprEqn) -> None:
        """Analyses a loop's body and condition like any other jaxpr, and notes the sources of the loop's results.

        A carried value has all the sources that it has in any turn, so the body is analysed until those settle.
        """
        sources = [self._sources_of(atom) for atom in loop.invars]
        if not any(source.time for source in sources) or self._needed.isdisjoint(loop.outvars):
            self.add_equation(loop)
            return
        body, condition, carried = parts_of(loop)
        parts = [body] if condition is None else [body, condition]
        inlined = [written_out(part.jaxpr) for part in parts]
        while True:
            analyses = [
                _Analysis(jaxpr, [sources[place] for place in part.places])
                for jaxpr, part in zip(inlined, parts, strict=True)
            ]
            of_results = analyses[0].result_sources
            of_condition = [] if condition is None else analyses[1].result_sources  # which sets the number of turns
            of_carry = [_union([sources[place], of_results[place - carried.start], *of_condition]) for place in carried]
            if of_carry == sources[carried.start : carried.stop]:
                break
            sources[carried.start : carried.stop] = of_carry

        self._sources.update(zip(loop.outvars, of_carry + of_results[len(carried) :], strict=True))
        self.loops.append((loop, [analysis.dependence() for analysis in analyses]))
        for analysis in analyses:
            self.shaping |= analysis.shaping
            self.switching |= analysis.switching
            self._branches_differ_between_states |= analysis._branches_differ_between_states

    @property
    def result_sources(self) -> list[_Sources]:
        return [self._sources_of(result) for result in self._inlined.outvars]

    def add_equation(self, equation: JaxprEqn) -> None:
        """Notes the sources of the equation's results, and what it does with the time.

        Equations must be added in their order. One that follows the time, and that the result needs, is noted thus:

        | equation | example | joins `branching` | its constants join |
        | --- | --- | --- | --- |
        | a jump | `t < a` | yes | `switching` and `shaping` |
        | a kink | `maximum(t, a)` | yes | `shaping` |
        | smooth, and not affine | `exp(a * t)` | no | `shaping` |
        | affine | `a * t` | no | neither |
        | it also reads the path | `t < a * x` | see `_add_equation_on_paths` | neither |

        An unknown constant counts as part of the path. `Probe.of`, in `problem/time/probe.py`, makes the traced ones
        unknown. `accuracy/gradients.py` leaves them known, since it needs their places and reads no values.
        """
        is_unsearched = equation.primitive.name == "name" and equation.params["name"] == _UNSEARCHED
        sources = _UNKNOWN if is_unsearched else self._sources_of(*equation.invars)
        self._sources.update(dict.fromkeys(equation.outvars, sources))
        if not sources.time or self._needed.isdisjoint(equation.outvars):
            return
        # Whole numbers change only where an earlier equation has jumped, so only a real argument brings a new branch.
        reads_real_time = any(self._sources_of(atom).time and _is_real(atom) for atom in equation.invars)
        jumps = reads_real_time and _jumps(equation)
        branches = jumps or (reads_real_time and equation.primitive.name in KINKS)
        if sources.path:
            # `switching` can do without these constants: if a coefficient jumps with the path, `bias_of_gradients`
            # refuses every gradient before that field is read.
            self._add_equation_on_paths(equation, sources, jumps, branches)
            return
        if branches:
            self.branching.append(equation)
        if equation.primitive.name in _PULSE_SHAPES:
            self.pulse_arguments += equation.invars
        if jumps:
            self.switching |= sources.constants
        # An affine equation makes no feature. Its constants stay among the sources, so a later equation may add them.
        # `AFFINE` includes conversions of dtype, and one to an integer jumps, as in `(t / a).astype(int)`.
        if jumps or not self._is_affine(equation):
            self.shaping |= sources.constants

    def _add_equation_on_paths(self, equation: JaxprEqn, sources: _Sources, jumps: bool, branches: bool) -> None:
        """Notes an equation in which the time meets something that differs between paths.

        Its arguments that depend on the time and on constants alone become signals, as `sin(t)` does in `x * sin(t)`.
        """
        for atom in equation.invars:
            argument_sources = self._sources_of(atom)
            if isinstance(atom, Var) and argument_sources.time and not argument_sources.path:
                self.signals[atom] = None
        if branches:
            self._branches_differ_between_states = True
        # Such a switch moves with the state. An edge near it still keeps a narrow window from being missed.
        if jumps and not sources.unknown:
            self.branching.append(equation)

    def add_result(self, result: Atom) -> None:
        """Makes the coefficient's result a signal too, if it follows the time.

        One that also depends on the state is read at a few states, which shows a pulse such as `exp(-(t - x) ** 2)`. It
        is left out if any branch depends on both the time and the path.
        """
        sources = self._sources_of(result)
        if isinstance(result, Var) and sources.time and not (sources.unknown or self._branches_differ_between_states):
            self.signals[result] = None

    def _is_affine(self, equation: JaxprEqn) -> bool:
        """Returns whether the equation is affine in each argument that follows the time, as `t / a` is."""
        if equation.primitive.name == "div":
            return not self._sources_of(equation.invars[1]).time
        return equation.primitive.name in AFFINE

    def _sources_of(self, *atoms: Atom) -> _Sources:
        """Returns the union of the atoms' sources. Literals and the jaxpr's own constants have none."""
        return _union([self._sources.get(variable, _Sources()) for variable in variables_among(atoms)])


def _union(parts: Sequence[_Sources]) -> _Sources:
    return _Sources(
        time=any(part.time for part in parts),
        path=any(part.path for part in parts),
        unknown=any(part.unknown for part in parts),
        constants=frozenset(place for part in parts for place in part.constants),
    )


def _is_real(atom: Atom) -> bool:
    return jax.dtypes.issubdtype(array_type(atom).dtype, jnp.inexact)


def _jumps(equation: JaxprEqn) -> bool:
    """Returns whether the equation's results jump as a real argument changes, because they are whole or rounded."""
    name = equation.primitive.name
    if name == "bitcast_convert_type":  # the bits of a number change at every time
        return False
    return name in STAIRCASES or not all(map(_is_real, equation.outvars))


def _branch_taken(equation: JaxprEqn, read: Reader) -> jax.Array:
    """Returns whole numbers that change wherever one of the `branching` equations changes its branch.

    They may be booleans. They serve only to compare two times: if they differ, a switch lies between those. Each
    primitive in `KINKS` needs a case here, since its own result is continuous and does not show the branch.
    """
    name = equation.primitive.name
    inputs = [read(atom) for atom in equation.invars]
    output = read(equation.outvars[0])
    if name == "rem":  # the number of whole periods
        return jnp.round((inputs[0] - output) / inputs[1])
    if name in ("reduce_max", "reduce_min"):  # which entries are the extreme ones
        return inputs[0] == jnp.expand_dims(output, equation.params["axes"])
    if name == "clamp":  # which bound holds, if either
        return jnp.sign(inputs[1] - output)
    if name == "abs":
        return inputs[0] > 0
    if name in ("max", "min"):
        return inputs[0] > inputs[1]
    # Any other equation jumps, as a comparison or a `floor` does, so its whole or rounded results are the branch.
    whole_results = [read(result) for result in equation.outvars if name in STAIRCASES or not _is_real(result)]
    return jnp.hstack([jnp.ravel(result) for result in whole_results])
