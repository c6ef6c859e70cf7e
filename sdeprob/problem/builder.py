"""Binding and tracing each coefficient of a declaration, and making the parts of a problem from them.

A coefficient is made in three steps. Its declared value is evaluated with the names that are in scope at a point. A
function called `finish` checks the result, and makes it one array. If the policy takes several actions and the
coefficient names the action, a function called `blend` then joins its values under each of them.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, ArrayLike, as_float, is_traced, namespace
from sdeprob.errors import ModelError
from sdeprob.problem import finishing, priors
from sdeprob.problem.binding import OfTimeAndState, Scope, evaluate
from sdeprob.problem.boundaries import Absorb, Reflect
from sdeprob.problem.correlation import mixing_matrix
from sdeprob.problem.dates import At, Schedule
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.events import Jumps
from sdeprob.problem.parts import Absorber, Dated, Jump, Level, Noise, Payment, Reflector, Track
from sdeprob.problem.policy import Choices, Override, choices
from sdeprob.problem.rewards import summed
from sdeprob.problem.scope import given, parameter_scope, policy_scope, state_scope, time_scope, track_scope
from sdeprob.problem.start import evaluated
from sdeprob.problem.state import Layout
from sdeprob.problem.stopping import rule_of
from sdeprob.problem.tracing import Point, Traced, trace
from sdeprob.problem.values import Function

_KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)
_DATE_INDEX = jax.ShapeDtypeStruct((), np.int32)
_LEAST_SQUARE = 1e-36  # a floor under a square root, which keeps its gradient finite; float32 can still hold it

# It is called as `finish(argument, value, *extra)`, or with the point first.
Finish: TypeAlias = Callable[..., ArrayLike]
# It is called as `blend(argument, choices, values)`, with a value for each of the actions.
Blend: TypeAlias = Callable[[str, Choices, list[jax.Array]], ArrayLike]
# For each argument that is a reward, the keys of its parts, or `None` if it is not a dict.
RewardKeys: TypeAlias = dict[str, tuple[str, ...] | None]


class NoiseMatrix(NamedTuple):
    """A diffusion given as the `(d, m)` matrix of the flat state, whatever the state's form."""

    matrix: Array


def is_zero(value: object) -> bool:
    """Returns whether a declared value is the plain number 0.

    Only such a value lets a part be left out of the problem. A traced number or a function is never taken for 0.
    """
    return isinstance(value, np.ndarray) and value.ndim == 0 and bool(value == 0)


def _averaged(argument: str, taken: Choices, values: list[jax.Array]) -> ArrayLike:
    """Returns the mean of a coefficient's values, weighted by the share of the time that each action takes."""
    pairs = zip(taken.shares, values, strict=True)
    if taken.is_random:  # a comparison would cost a random policy its gradient
        return sum(share * value for share, value in pairs)
    # An action that is not taken may give NaN.
    return sum(jnp.where(share > 0, share * value, 0) for share, value in pairs)


def _at_an_instant(argument: str, taken: Choices, values: list[jax.Array]) -> ArrayLike:
    """Returns a payment's or a jump's value under the action of that instant, which a random policy does not have."""
    if taken.is_random:
        raise ModelError(f"{argument} names action, but a random policy has none at any one instant: leave it out.")
    return _averaged(argument, taken, values)


class _Inputs(NamedTuple):
    """What a coefficient is computed from, besides the point. Its leaves become the constants of the `Traced`."""

    model: Declaration
    value: Any  # the coefficient as it was declared
    override: Override | None
    weights: Mapping[str, Array] | None


@dataclasses.dataclass(frozen=True)
class _Coefficient:
    """The function that is traced for one coefficient. `Builder.traced` describes its fields."""

    argument: str
    finish: Finish
    scope: Callable[[Declaration, Point], Scope] | None
    blend: Blend
    finish_sees_point: bool
    is_reward: bool
    reward_keys: RewardKeys | None

    def __call__(self, inputs: _Inputs, point: Point, *extra: jax.Array) -> ArrayLike:
        """Returns the coefficient's value at the point, blended over the actions if it names the action.

        Only a call shows whether it does, so it is first evaluated under the first action. If that leaves `taken`
        unset, it never asked. Coefficients with a scope of their own, such as a boundary's level, see no action.
        """
        model = inputs.model
        names = self._names_in_scope(model, point, extra)
        sees_action = self.scope is None and not (model.actions is None and model._policy is None)
        if not sees_action:
            return self._value(inputs, names, point, extra)
        taken: Choices | None = None

        def action(which: int) -> ArrayLike:
            nonlocal taken
            if taken is None:  # the policy runs only if the coefficient asks for the action
                taken = choices(model, point, inputs.override)
            return taken.actions[which]

        def value_under(which: int) -> jax.Array:
            return self._value(inputs, {**names, "action": partial(action, which)}, point, extra)

        first = value_under(0)
        if taken is None or len(taken.actions) == 1:
            return first
        others = [value_under(which) for which in range(1, len(taken.actions))]
        return self.blend(self.argument, taken, [first, *others])

    def _names_in_scope(self, model: Declaration, point: Point, extra: tuple[jax.Array, ...]) -> Scope:
        """Returns the names that the user's function may ask for, other than the action.

        `extra` holds nothing, key data, or key data and a mark. The mark is a date's index or a jump's size, which only
        its dtype tells apart. A size with an axis is that of the whole state, and is shown in the state's form.
        """
        scope = state_scope if self.scope is None else self.scope
        names = scope(model, point)
        if len(extra) < 2:
            return names
        _, mark = extra
        name = "index" if mark.dtype == _DATE_INDEX.dtype else "size"
        value = model._layout.unflatten(mark) if mark.ndim else mark
        return {**names, **given({name: value})}

    def _value(self, inputs: _Inputs, names: Scope, point: Point, extra: tuple[jax.Array, ...]) -> jax.Array:
        """Evaluates the declared value with these names, sums the parts of a reward, and finishes the result."""
        argument = self.argument
        result = evaluate(argument, inputs.value, names)
        if self.is_reward:
            if self.reward_keys is not None:
                self.reward_keys[argument] = tuple(result) if isinstance(result, Mapping) else None
            result = summed(argument, result, names, inputs.weights)
        finish = partial(self.finish, point) if self.finish_sees_point else self.finish
        try:
            return jnp.asarray(finish(argument, result, *extra))
        except ModelError:
            raise
        except (TypeError, ValueError) as error:
            raise ModelError(f"{argument} must give real numbers in a regular shape: {error}") from error


class _DiffusionFinisher:
    """Finishes and blends a model's diffusion, and notes what that shows about its Brownian motions.

    Attributes:
        noisy: The entries of a diagonal amplitude, or the columns of a matrix, that have a Brownian motion.
        copies: The number of sets of Brownian motions. Under a random policy, each action may have its own.
        shape_of_a_copy: The shape of one action's amplitude, if there are several copies.
    """

    def __init__(self, model: Declaration):
        self._model = model
        self.noisy: list[int] = []
        self.copies = 1
        self.shape_of_a_copy: tuple[int, ...] | None = None

    def finish(self, argument: str, value: Any) -> Array:
        """Returns the amplitude: the diagonal of `σ` for a value in the state's form, or else the whole matrix.

        It also sets `noisy`. A dict gives no Brownian motion to the keys that it lacks, whereas an entry of 0 still has
        one.
        """
        layout = self._model._layout
        value = layout.arranged(argument, value)
        is_vector_state = not layout.keys and len(layout.shapes[0]) == 1
        if is_vector_state and not isinstance(value, Mapping | NoiseMatrix) and as_float(value).ndim == 2:
            value = NoiseMatrix(as_float(value))
        if isinstance(value, NoiseMatrix):
            if value.matrix.shape[0] != layout.size:
                raise ModelError(
                    f"diffusion has shape {value.matrix.shape}: a matrix needs one row for each of the "
                    f"{layout.size} components, and one column for each Brownian motion."
                )
            self.noisy = list(range(value.matrix.shape[1]))
            return value.matrix
        diagonal = layout.flatten(argument, value)
        all_keys = layout.keys or ("x",)
        noisy_keys = tuple(value) if isinstance(value, Mapping) else all_keys
        self.noisy = sorted(index for key in noisy_keys for index in layout.components(argument, key))
        return diagonal

    def blend(self, argument: str, taken: Choices, amplitudes: list[jax.Array]) -> ArrayLike:
        """Returns an amplitude `σ` with the mean covariance of the actions: `σ σᵀ = Σₐ shareₐ σₐ σₐᵀ`.

        Independent components take the root of their mean variance. Otherwise the matrices `√shareₐ σₐ` are set side by
        side, so each action gets Brownian motions of its own.
        """
        if not taken.is_random:  # one share is 1, so the mean is that action's own amplitude
            return _averaged(argument, taken, amplitudes)
        # The Itô correction of the blended amplitude would not be the mean of the actions' own corrections.
        if self._model.calculus == "stratonovich":
            raise ModelError("diffusion names action under a random policy, which needs calculus='ito'.")
        # With a correlation, the roots would give the right variances, but the wrong covariances.
        if amplitudes[0].ndim == 1 and self._model.correlation is None:
            return _floored_root(_averaged(argument, taken, [amplitude**2 for amplitude in amplitudes]))
        self.copies = len(amplitudes)
        self.shape_of_a_copy = amplitudes[0].shape
        matrices = [jnp.diag(amplitude) if amplitude.ndim == 1 else amplitude for amplitude in amplitudes]
        return jnp.hstack([_floored_root(share) * matrix for share, matrix in zip(taken.shares, matrices, strict=True)])

    def mixing(self, model: Declaration, amplitude: Traced) -> Array | None:
        """Returns the matrix that correlates the Brownian motions, for this model's parameters, or `None` for none.

        The amplitude must have been traced with `finish` and `blend` already, since those set the attributes. The model
        is an argument so that it can be one whose parameters are traced.
        """
        shape = amplitude.shape if self.shape_of_a_copy is None else self.shape_of_a_copy
        correlation = evaluate("correlation", model.correlation, parameter_scope(model))
        layout = self._model._layout if len(shape) == 1 else None  # the columns of a matrix are not components
        matrix = mixing_matrix(correlation, layout, self.noisy, shape[-1])
        if matrix is None or self.copies == 1:
            return matrix
        # Each action's set of motions has this correlation, and the sets are independent.
        return namespace(matrix).kron(np.eye(self.copies), matrix)


class _Component(OfTimeAndState):
    """The function that gives one flat component of the state."""

    layout: Layout = eqx.field(static=True)
    index: int = eqx.field(static=True)

    def __call__(self, t: ArrayLike, state: Any) -> Array:
        return self.layout.flatten("x", state)[self.index]


class Builder(NamedTuple):
    """Traces the coefficients of one model.

    Throughout, `argument` is the name by which a message calls the part of the model that is being traced.

    Attributes:
        override: An action that overrides the policy.
        check: Whether to refuse functions that are not pure.
        weights: The weight of each part of the rewards that are dicts.
        reward_keys: If this is given, the keys of each reward are noted in it as that is traced.
    """

    model: Declaration
    override: Override | None
    check: bool
    weights: Mapping[str, Array] | None = None
    reward_keys: RewardKeys | None = None

    def traced(
        self,
        argument: str,
        value: Any,
        finish: Finish = finishing.one_number,
        *extra: jax.ShapeDtypeStruct,
        scope: Callable[[Declaration, Point], Scope] | None = None,
        blend: Blend = _averaged,
        finish_sees_point: bool = False,
        is_reward: bool = False,
    ) -> Traced:
        """Traces a coefficient.

        Args:
            value: The coefficient as it was declared: a constant, a distribution or a function.
            finish: Checks what the value gives, and makes that an array.
            extra: The types of what the coefficient takes after the point: key data, and then a mark.
            scope: Gives the names that a function may ask for. By default they are the state's, and the action.
            blend: Joins the values under several actions.
            finish_sees_point: Whether `finish` takes the point as its first argument.
            is_reward: Whether the value may be a dict of parts, which are summed.
        """
        layout = self.model._layout
        if is_reward and is_zero(value):  # a program that is a written 0 spares solvers the work of paying it
            return trace(argument, lambda *_: jnp.zeros(()), (), layout, *extra)
        coefficient = _Coefficient(argument, finish, scope, blend, finish_sees_point, is_reward, self.reward_keys)
        inputs = _Inputs(self.model, value, self.override, self.weights if is_reward else None)
        if self.check and isinstance(value, Function | Mapping):
            return self.traced_if_pure(argument, coefficient, inputs, *extra)
        return trace(argument, coefficient, inputs, layout, *extra)

    def traced_if_pure(
        self, argument: str, function: Callable[..., ArrayLike], inputs: Any, *extra: jax.ShapeDtypeStruct
    ) -> Traced:
        """Traces `function(inputs, point, *extra)` twice, and refuses it if the two traces differ."""
        first = trace(argument, function, inputs, self.model._layout, *extra)
        second = trace(argument, function, inputs, self.model._layout, *extra)
        if not _compute_the_same(first, second):
            raise ModelError(
                f"{argument} is not pure: two traces of it differ, so one random draw would be frozen "
                "into every path. Put randomness in diffusion, or in a distribution paid at an ending or on a date."
            )
        return first

    def of_parameters(self, argument: str, function: Callable[[Scope], ArrayLike]) -> Traced:
        """Traces a function that is given the scope of the model's parameters, and does not read the point."""
        return trace(argument, lambda model, _: function(parameter_scope(model)), self.model, self.model._layout)

    def start(self, finish: Finish, *, finish_sees_point: bool = False) -> Traced:
        """Traces `finish("x0", x0, key_data)`, where `x0` holds numbers and distributions in the state's form."""

        def function(model: Declaration, point: Point, key_data: jax.Array) -> jax.Array:
            x0 = evaluated(model.x0, parameter_scope(model))
            bound_finish = partial(finish, point) if finish_sees_point else finish
            return jnp.asarray(bound_finish("x0", x0, key_data))

        return trace("x0", function, self.model, self.model._layout, _KEY_DATA)

    def noise(self) -> Noise | None:
        """Returns the noise term `σ dW`, or `None` if the model has no Brownian motion."""
        model = self.model
        if model.diffusion is None and model.correlation is not None:
            raise ModelError("correlation is between Brownian motions, and there are none: give diffusion=.")
        if model.diffusion is None or is_zero(model.diffusion):
            return None
        diffusion = _DiffusionFinisher(model)
        # Tracing also fills in `diffusion.noisy`, which is empty for a value such as `{}`.
        amplitude = self.traced("diffusion", model.diffusion, diffusion.finish, blend=diffusion.blend)

        def mixing_on_a_path(model: Declaration, _: Point) -> jax.Array:
            return jnp.asarray(diffusion.mixing(model, amplitude))

        # This checks the correlation, with a typical value for each uncertain parameter.
        mixing: Array | Traced | None = diffusion.mixing(model, amplitude)
        # A correlation that is a function may read an uncertain parameter, and so differ between paths. It is then
        # traced, and each path computes its own matrix.
        if isinstance(model.correlation, Function) and any(map(priors.is_open, model.params.values())):
            mixing = trace("correlation", mixing_on_a_path, model, model._layout)
        return Noise(amplitude, mixing) if diffusion.noisy else None

    def payment(self, argument: str, value: Any, *mark: jax.ShapeDtypeStruct, is_reward: bool = True) -> Payment:
        """Traces one number that is paid, or drawn, at an instant. `mark` is the type of the mark, if it takes one.

        A random one is traced twice: as a draw for paths, and as a `weighed_draw` for solvers that need its whole law.
        """
        trace_with = partial(self.traced, argument, value, blend=_at_an_instant, is_reward=is_reward)
        draw = trace_with(finishing.draw, _KEY_DATA, *mark)
        if not draw.reads("key"):
            return Payment(draw)
        return Payment(draw, trace_with(finishing.weighed_draw, _KEY_DATA, *mark))

    def absorbers(self) -> tuple[Absorber, ...]:
        """Returns an absorber for each side of each `Absorb`, and then those that stand for the `Stop`s."""
        declared = [
            self._absorber(f"boundaries[{place}]", boundary, side)
            for place, boundary in enumerate(self.model.boundaries)
            if isinstance(boundary, Absorb)
            for side in _sides_of(boundary)
        ]
        return (*declared, *self._stops())

    def reflectors(self) -> tuple[Reflector, ...]:
        return tuple(
            self._reflector(f"boundaries[{place}]", boundary)
            for place, boundary in enumerate(self.model.boundaries)
            if isinstance(boundary, Reflect)
        )

    def jumps(self) -> tuple[Jump, ...]:
        """Returns the jumps whose rate is not the number 0."""
        return tuple(
            self._jump(f"jumps[{place}]", jump) for place, jump in enumerate(self.model.jumps) if not is_zero(jump.rate)
        )

    def dated_events(self) -> tuple[Dated, ...]:
        """Returns what each `At` does, unless its list of dates is empty."""
        return tuple(
            self._dated(f"events[{place}]", event)
            for place, event in enumerate(self.model.events)
            if isinstance(event, At) and event.schedule.shape != (0,)
        )

    def tracks(self) -> tuple[Track, ...]:
        """Returns the running extremes, in the order in which they were declared."""
        return tuple(self._track(place, name) for place, name in enumerate(self.model._layout.tracked))

    def _level(self, argument: str, boundary: Absorb | Reflect, side: str) -> Level:
        """Traces a boundary's level on this side, which is "below" or "above"."""
        position = self.traced(f"{argument}.{side}", getattr(boundary, side), scope=time_scope)
        component = self.model._layout.component(f"{argument}: on=", boundary.on)
        return Level(position, component, -1 if side == "below" else 1)

    def _absorber(self, argument: str, boundary: Absorb, side: str) -> Absorber:
        excess = self._excess(argument, boundary, side)
        payment = self.payment(f"{argument}.reward", boundary.reward)
        schedule = None if boundary.schedule is None else self._counted_from_t0(boundary.schedule)
        return Absorber(excess, payment, schedule, boundary.name or argument)

    def _excess(self, argument: str, boundary: Absorb, side: str) -> Level | Traced:
        """Traces the function that turns positive where the boundary ends a path."""
        if side == "where":
            return self.traced(f"{argument}.where", boundary.where, finishing.signed_number, scope=state_scope)
        level = self._level(argument, boundary, side)
        if not level.position.reads("tracked"):
            return level

        # A level that reads a running extreme moves with the path, so it is treated as a region.
        def distance_beyond(point: Point, argument: str, position: Any) -> Array:
            return level.sign * (point.x[level.component] - finishing.one_number(argument, position))

        declared_position = getattr(boundary, side)
        return self.traced(argument, declared_position, distance_beyond, scope=time_scope, finish_sees_point=True)

    def _stops(self) -> Iterator[Absorber]:
        """Yields the absorbers by which the model's rule uses each `Stop`.

        With no rule yet, each `Stop` is an absorber that keeps its dates and never ends a path, since its excess is
        -1. With a rule, a `Stop` may give two absorbers, one for all times and one for its dates: see
        `StoppingRule._parts`. The rule is the model's policy, so its excess is given a policy's names.
        """
        rule = rule_of(self.model)
        unchecked = self._replace(check=False)  # the library made the rule, so it is known to be pure
        for which, (argument, stop) in enumerate(self.model._stops.items()):
            payment = self.payment(f"{argument}.reward", stop.reward)
            if payment.is_random:
                raise ModelError(
                    f"{argument}.reward gives a distribution, and a Stop pays a known amount: give its mean."
                )
            parts: list[tuple[Function | float, Schedule | None]]
            if rule is None:
                parts = [(-1.0, stop.schedule)]
            else:
                parts = [(Function(excess), schedule) for excess, schedule in rule._parts(which)]
            for excess, schedule in parts:
                traced_excess = unchecked.traced(argument, excess, scope=policy_scope)
                dates = None if schedule is None else self._counted_from_t0(schedule)
                acts_at_start = rule is not None and rule.acts_at_start[which]
                yield Absorber(traced_excess, payment, dates, stop.name or argument, acts_at_start)

    def _counted_from_t0(self, schedule: Schedule) -> Schedule:
        """Returns the schedule with its period, if it has one, counted from the model's `t0`."""
        return schedule if schedule.every is None else dataclasses.replace(schedule, origin=self.model.t0)

    def _reflector(self, argument: str, boundary: Reflect) -> Reflector:
        (side,) = _sides_of(boundary)
        level = self._level(argument, boundary, side)
        if level.position.reads("tracked"):
            raise ModelError(f"{argument} is a Reflect, whose level may name t and parameters, but nothing in track.")
        return Reflector(level, self.traced(f"{argument}.reward", boundary.reward, is_reward=True))

    def _jump(self, argument: str, jump: Jumps) -> Jump:
        """Traces a jump's size, its reward, which may name that size, and its rate."""
        layout = self.model._layout
        is_scalar_state = not layout.keys and not layout.shapes[0]
        if jump.on is None and not is_scalar_state:
            size = self._size_of_whole_state(f"{argument}.size", jump.size)
            component = None
        else:
            size = self.payment(f"{argument}.size", jump.size, is_reward=False)
            component = layout.component(f"{argument}: on=", jump.on)
        size_type = jax.ShapeDtypeStruct(size.draw.shape, jnp.result_type(float))
        reward = self.payment(f"{argument}.reward", jump.reward, size_type)
        return Jump(self.traced(f"{argument}.rate", jump.rate), size, reward, component)

    def _size_of_whole_state(self, argument: str, size: Any) -> Payment:
        """Traces a jump's size that has the state's form. Only a single random number also gets a weighed draw.

        That is because a weighed draw stands for a law on the line. A size with several components has plain draws
        alone.
        """
        layout = self.model._layout
        draw = self.traced(argument, size, partial(finishing.state_draw, layout), _KEY_DATA, blend=_at_an_instant)
        if draw.reads("key") and layout.size == 1:
            return Payment(draw, self.traced(argument, size, finishing.weighed_draw, _KEY_DATA))
        return Payment(draw)

    def _dated(self, argument: str, event: At) -> Dated:
        """Traces the reward and the update of an `At`. Both take the date's index."""
        lists_an_amount_for_each_date = eqx.is_array(event.reward) and event.reward.ndim > 0
        if lists_an_amount_for_each_date:
            amount = self.traced(
                argument, event.reward, finishing.listed_amount, _KEY_DATA, _DATE_INDEX, is_reward=True
            )
            reward = Payment(amount)
        else:
            reward = self.payment(f"{argument}.reward", event.reward, _DATE_INDEX)
        update = None if event.update is None else self._update(f"{argument}.update", event.update)
        return Dated(self._counted_from_t0(event.schedule), reward, update)

    def _update(self, argument: str, update: Any) -> Payment:
        """Traces the state after a date. Only a single random number also gets a weighed draw."""
        trace_with = partial(self.traced, argument, update, blend=_at_an_instant)
        new_state = partial(finishing.updated_state, self.model._layout)
        draw = trace_with(new_state, _KEY_DATA, _DATE_INDEX, finish_sees_point=True)
        if draw.reads("key") and draw.shape == (1,):
            return Payment(draw, trace_with(finishing.weighed_draw, _KEY_DATA, _DATE_INDEX))
        return Payment(draw)

    def _track(self, place: int, name: str) -> Track:
        """Traces the quantity whose running extreme has this name, and this place in the model's `track`."""
        argument = f"track[{name!r}]"
        extreme = self.model.track[name]
        layout = self.model._layout
        if extreme.function is None:
            component = layout.component(f"{argument}: of=", extreme.component)
            function = Function(_Component(layout, component))
        else:
            component = None
            function = extreme.function
        return Track(self.traced(argument, function, scope=partial(track_scope, place)), component, extreme.sign)


def _sides_of(boundary: Absorb | Reflect) -> list[str]:
    """Returns the names of the fields that say where the boundary is."""
    return [side for side in ("below", "above", "where") if getattr(boundary, side, None) is not None]


def _floored_root(value: ArrayLike) -> jax.Array:
    return jnp.sqrt(jnp.maximum(value, _LEAST_SQUARE))


def _compute_the_same(first: Traced, second: Traced) -> bool:
    """Returns whether two traces have the same operations and, as far as they are known, the same constants.

    The constants must be compared too, since a number that an impure function draws becomes a constant, and leaves the
    operations as they were.
    """
    # Opaque objects may differ, since a function may make its callback anew each time.
    if first.program.fingerprint.digest != second.program.fingerprint.digest:
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(
        left is right or is_traced(left, right) or np.array_equal(left, right, equal_nan=True) for left, right in pairs
    )
