"""The numbers that `wrt` names, and the model with one of them bumped, which is to say moved by a small amount."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.analysis.sensitivities.steep_steps import with_steps_as_jumps
from sdeprob.errors import ModelError
from sdeprob.problem.build import build_problem, check_starts, with_its_start
from sdeprob.problem.dates import Schedule
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.start import is_plain
from sdeprob.problem.values import suggestion

# These name the two arrays that are no parameters. No key of `params` looks like them.
START = "<start>"
TIME = "<t0>"

_MOST_INPUTS = 4096
_TRIAL_BUMP = 1e-3  # of a parameter, or absolute if it is 0: the bump that shows whether anything reads it

# The first bump of finite differences is one of these.
_BUMP_OF_TIME = 1 / 16  # of the problem's time scale, for `t0`
_BUMP_OF_DIFFUSION = 0.3  # of how far noise carries the state in that time, for a component of the start
_BUMP_OF_VALUE = 0.1  # of the number itself, for any other
_BUMP_OF_ZERO = 0.02  # for one of those that is 0


class Input(NamedTuple):
    """One number, with respect to which derivatives are wanted."""

    label: str  # of its row in the user's table, such as `"vol"` or `"x0[1]"`
    array_name: str  # a key of `params`, or `START`, or `TIME`
    position: int  # within that array, when it is flattened


class Scenario(NamedTuple):
    """A problem and a flat start, which together fix the law of the return."""

    problem: FullProblem
    start: Float[Array, " d"]


@dataclasses.dataclass
class BumpableModel:
    """Gives the scenarios in which one of a model's numbers is bumped, and keeps them, since each costs a trace.

    Attributes:
        model: As the user gave it.
        base: Its scenario with nothing bumped.
        steep: The arguments that have a steep step, which every scenario treats as a jump.
    """

    model: Declaration
    base: Scenario
    steep: frozenset[str] = frozenset()
    _bumped: dict[tuple[Input, float], Scenario | None] = dataclasses.field(default_factory=dict)

    def array(self, name: str) -> Array:
        """Returns the unbumped array that has this `Input.array_name`."""
        if name == START:
            return self.base.start
        return self.model.t0 if name == TIME else self.model._resolved_params[name]

    def value(self, wrt: Input) -> float:
        """Returns the unbumped value of an input."""
        return float(np.ravel(self.array(wrt.array_name))[wrt.position])

    def with_arrays(self, arrays: Mapping[str, Array]) -> Scenario:
        """Returns the scenario in which the arrays with these names are replaced. They may be traced."""
        # The start is no part of the problem, so nothing is traced again. `GridValuation` relies on getting the same
        # problem object, to serve all such scenarios by one solve.
        if arrays.keys() == {START}:
            return self.base._replace(start=arrays[START])
        params = {name: array for name, array in arrays.items() if name not in (START, TIME)}
        problem, start = self.scenario_of(self.with_params(params)) if params else self.base
        # The model's own `t0` stays, since periodic dates count from it, and no date may move with the start time.
        if TIME in arrays:
            problem = dataclasses.replace(problem, t0=arrays[TIME])
        return Scenario(problem, arrays.get(START, start))

    def with_params(self, params: Mapping[str, Array]) -> Declaration:
        """Returns the model with these parameters replaced. Nothing is checked."""
        return self.model._with_params(params)

    def scenario_of(self, model: Declaration) -> Scenario:
        """Returns the scenario of a model that differs from this one in its parameters or its stopping rule."""
        problem = with_steps_as_jumps(with_its_start(model, build_problem(model)), self.steep)
        # An `x0` that is a function or a distribution may itself depend on the parameters.
        start = self.base.start if is_plain(model.x0) else model._layout.flatten("x0", model._start)
        return Scenario(problem, start)

    def moved(self, wrt: Input, bump: float) -> dict[str, np.ndarray]:
        """Returns the array that holds an input, under its name, with `bump` added to that input."""
        array = np.array(self.array(wrt.array_name), float)
        array.flat[wrt.position] += bump
        return {wrt.array_name: array}

    def bumped(self, wrt: Input, bump: float) -> Scenario | None:
        """Returns the scenario with `bump` added to one input, or `None` if no difference may be taken to there.

        That is so if the model becomes invalid, or if the start crosses a boundary or a date.
        """
        if bump == 0:
            return self.base
        if (wrt, bump) not in self._bumped:
            self._bumped[wrt, bump] = self._if_comparable(self.moved(wrt, bump))
        return self._bumped[wrt, bump]

    def is_unread(self, wrt: Input) -> bool:
        """Returns whether the input is a scalar parameter that nothing reads, so that its derivatives are all 0.

        The traced problem holds every number that the model reads, so it is unchanged by a bump of such a parameter.
        """
        if wrt.array_name in (START, TIME) or np.ndim(self.array(wrt.array_name)) > 0:
            return False
        bumped = self.bumped(wrt, _TRIAL_BUMP * abs(self.value(wrt)) or _TRIAL_BUMP)
        return bumped is not None and have_equal_leaves(bumped, self.base)

    def first_bump(self, wrt: Input, time_scale: float) -> float:
        """Returns the bump to try first, for a problem whose return is decided over about this span of time."""
        if wrt.array_name == TIME:
            return _BUMP_OF_TIME * time_scale
        if wrt.array_name == START:
            volatility = float(_volatility(self.base.problem, self.base.start, wrt.position))
            diffusion_distance = volatility * time_scale**0.5
            if 0 < diffusion_distance < np.inf:
                return _BUMP_OF_DIFFUSION * diffusion_distance
        return _BUMP_OF_VALUE * abs(self.value(wrt)) or _BUMP_OF_ZERO

    def _if_comparable(self, arrays: Mapping[str, Array]) -> Scenario | None:
        """Returns `with_arrays(arrays)` if that is valid, and is on the base's side of everything in `_sides`."""
        try:
            scenario = self.with_arrays(arrays)
            check_starts(scenario.problem, scenario.start)
        except ModelError:
            return None
        problem = scenario.problem
        if problem.horizon is not None and problem.t0 > problem.horizon:
            return None
        return scenario if np.array_equal(_sides(*scenario), _sides(*self.base)) else None


def named_inputs(model: Declaration, wrt: object) -> list[Input]:
    """Checks the user's `wrt`, and returns each number that it names once, in the order in which they are named."""
    names = [wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else list(wrt)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f'wrt must be a name or a list of names, such as ["x0", "vol"]; got {wrt!r}.')
    with_repeats = [entry for name in names for entry in _inputs_named(model, str(name))]
    inputs = list(dict.fromkeys(with_repeats))
    if len(inputs) > _MOST_INPUTS:
        raise ValueError(f"wrt names {len(inputs):,} numbers, and the limit is {_MOST_INPUTS:,}: name single entries.")
    return inputs


def have_equal_leaves(first: object, second: object) -> bool:
    """Returns whether two pytrees of one structure hold the same numbers."""
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


def _inputs_named(model: Declaration, name: str) -> list[Input]:
    """Returns all the entries of an array for a name such as `"x0"`, and one of them for a name such as `"x0[1]"`."""
    state_keys = model._layout.keys
    is_a_key = name in model.params or name in state_keys  # a key may itself have brackets
    whole_name = name if is_a_key else name.partition("[")[0]
    if whole_name in model.params:
        entries = _entries_of_a_parameter(model, whole_name)
    elif whole_name in state_keys or whole_name == "x0":
        entries = _entries_of_the_start(model, name, whole_name)
    elif name == "t0":
        entries = [Input(name, TIME, 0)]
    else:
        hint = suggestion(name, ["x0", *state_keys, *model.params, "t0"])
        raise ValueError(
            f"wrt names {name!r}, which is no start or parameter. {hint} To add one, declare it in params."
        )
    if name == whole_name:
        return entries

    chosen = [entry for entry in entries if entry.label.replace(" ", "") == name.replace(" ", "")]
    if not chosen:
        raise ValueError(
            f"wrt names {name!r}, but the entries of {whole_name!r} run from {entries[0].label} to {entries[-1].label}."
        )
    return chosen


def _entries_of_a_parameter(model: Declaration, name: str) -> list[Input]:
    """Returns an input for each entry of a parameter. Those of an array have labels such as `"rates[0, 1]"`."""
    value = model._resolved_params[name]
    if not eqx.is_inexact_array(value) or not value.size:
        raise ValueError(
            f"wrt names {name!r}, which is no float or array of floats. For a distribution or a function, "
            "declare the number within it in params, and name that."
        )
    labels = [f"{name}{list(index)}" if index else name for index in np.ndindex(value.shape)]
    return [Input(label, name, position) for position, label in enumerate(labels)]


def _entries_of_the_start(model: Declaration, name: str, whole_name: str) -> list[Input]:
    """Returns an input for each component of `whole_name`, which is `"x0"` or a key of the state.

    `name` is what the user wrote, which may add an index to that.
    """
    if not is_plain(model.x0):
        raise ValueError(f"wrt names {name!r}, and x0 is a function or a distribution: name a parameter in it.")
    layout = model._layout
    # A state with no keys calls its components `x[i]`, and here they are `x0[i]`.
    labels = layout.names if layout.keys else ["x0" + label[1:] for label in layout.names]
    # If the state has a key that is itself named `"x0"`, that name means the key.
    is_whole_state = whole_name == "x0" and name not in layout.keys
    positions = range(layout.size) if is_whole_state else layout.components("wrt", whole_name)
    return [Input(labels[position], START, position) for position in positions]


@jit
def _volatility(problem: FullProblem, start: Float[jax.Array, " d"], component: jax.Array) -> jax.Array:
    """Returns `|σᵀ e|` at the start, for the unit vector `e` of one component."""
    direction = jax.nn.one_hot(component, len(start))
    return jnp.linalg.norm(problem.loading(problem.point(problem.t0, start), direction))


def _first_dates(schedule: Schedule) -> Array:
    """Returns the listed dates, or the first date of a period. A start time must not be moved past any of them."""
    if schedule.times is not None:
        return schedule.times
    assert schedule.origin is not None and schedule.every is not None
    return schedule.origin + schedule.every


@jit
def _sides(problem: FullProblem, start: Float[jax.Array, " d"]) -> Bool[jax.Array, " test"]:
    """Returns on which side the start is of each place where the statistic has a kink, or stops being defined.

    Those are the boundaries, the dates, and where a jump's rate turns negative or the motion turns NaN.

    A finite difference across such a place would be no derivative, so `BumpableModel` refuses a bump that changes any
    entry.
    """
    point = problem.point(problem.t0, start)
    confined = problem.confined(point)
    beyond_barriers = [barrier.excess(point) for barrier in problem.barriers]
    beyond_reflectors = [reflector.level(point) for reflector in problem.reflectors]
    is_beyond = jnp.array(beyond_barriers + beyond_reflectors) > 0
    have_passed = [_first_dates(schedule) <= problem.t0 for schedule in problem.schedules]
    motion = problem.drift(confined).sum() + problem.loading(confined, jnp.ones_like(start)).sum()
    return jnp.hstack([is_beyond, *have_passed, problem.jump_rates(confined) < 0, jnp.isnan(motion)])
