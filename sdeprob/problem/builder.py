"""Binding and tracing each coefficient of a declaration, and making the parts of a problem from them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, as_float, is_traced, namespace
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

_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)
_INDEX = jax.ShapeDtypeStruct((), np.int32)

# Makes one coefficient from its values under several actions.
Blend = Callable[[str, Choices, list[Array]], Array]


class NoiseMatrix(NamedTuple):
    """A diffusion given as the `(d, m)` matrix of the flat state, whatever the state's form."""

    matrix: Array


class _Component(OfTimeAndState):
    layout: Layout = eqx.field(static=True)
    index: int = eqx.field(static=True)

    def __call__(self, t: Array, state: Any) -> Array:
        return self.layout.flatten("x", state)[self.index]


def is_zero(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0 and value == 0


def _averaged(argument: str, taken: Choices, results: list[Array]) -> Array:
    pairs = zip(taken.shares, results, strict=True)
    # An action that is not taken may give NaN. A comparison would cost a random policy its gradient.
    return sum(
        share * result if taken.is_random else jnp.where(share > 0, share * result, 0) for share, result in pairs
    )


def _beyond(component: int, sign: int, point: Point, argument: str, position: Any) -> Array:
    return sign * (point.x[component] - finishing.one_number(argument, position))


def _smooth_root(value: Array) -> Array:
    return jnp.sqrt(jnp.maximum(value, 1e-36))


def _at_an_instant(argument: str, taken: Choices, results: list[Array]) -> Array:
    if taken.is_random:
        raise ModelError(f"{argument} names action, but a random policy has none at any one instant: leave it out.")
    return _averaged(argument, taken, results)


class Builder(NamedTuple):
    model: Declaration
    override: Override | None
    check: bool
    weights: dict[str, Array] | None = None  # of the parts of rewards that are dicts
    seen: dict[str, tuple[str, ...] | None] | None = None  # to note the keys of each reward in

    def traced(
        self,
        argument: str,
        value: Any,
        finish: Callable[..., Array] = finishing.one_number,
        *extra: Any,
        scope: Callable[[Declaration, Point], Any] | None = None,
        blend: Blend = _averaged,
        finish_sees_point: bool = False,
        is_reward: bool = False,
    ) -> Traced:
        """Trace a coefficient. `finish` checks what it gives, and makes that an array.

        With no `scope` it sees the state, the action, and any mark among `extra`.
        """

        def function(inputs: tuple[Declaration, Any, Override | None, Any], point: Point, *extra: Array) -> Array:
            (model, value, override, weights) = inputs
            taken = list[Choices]()
            names = dict((scope or state_scope)(model, point))
            for mark in extra[1:]:
                name = "index" if mark.dtype == _INDEX.dtype else "size"
                names |= given({name: model._layout.unflatten(mark) if mark.ndim else mark})

            def action(which: int) -> Array:
                taken[:] = taken or [choices(model, point, override)]
                return taken[0].actions[which]

            def under(which: int) -> Array:
                sees_action = scope is None and not (model.actions is None and model.policy is None)
                own = names | {"action": partial(action, which)} if sees_action else names
                result = evaluate(argument, value, own)
                if is_reward and self.seen is not None:
                    self.seen[argument] = tuple(result) if isinstance(result, Mapping) else None
                result = summed(argument, result, own, weights) if is_reward else result
                try:
                    return jnp.asarray(finish(*[point] * finish_sees_point, argument, result, *extra))
                except ModelError:
                    raise
                except (TypeError, ValueError) as error:
                    raise ModelError(f"{argument} must give real numbers in a regular shape: {error}") from error

            first = under(0)
            if not taken or len(taken[0].actions) == 1:
                return first
            return blend(argument, taken[0], [first, *map(under, range(1, len(taken[0].actions)))])

        if is_reward and is_zero(value):  # a program that says so spares the work of paying it
            return trace(argument, lambda _, point, *extra: jnp.zeros(()), (), self.model._layout, *extra)
        inputs = (self.model, value, self.override, self.weights if is_reward else None)
        if self.check and isinstance(value, Function | Mapping):
            return self.pure(argument, function, inputs, *extra)
        return trace(argument, function, inputs, self.model._layout, *extra)

    def pure(self, argument: str, function: Callable[..., Array], inputs: Any, *extra: Any) -> Traced:
        first, second = (trace(argument, function, inputs, self.model._layout, *extra) for _ in range(2))
        if not _same(first, second):
            raise ModelError(
                f"{argument} is not pure: two traces of it differ, so one random draw would be frozen "
                "into every path. Put randomness in diffusion, or in a distribution paid at an ending or on a date."
            )
        return first

    def noise(self) -> Noise | None:
        model = self.model
        layout = self.model._layout
        if model.diffusion is None or is_zero(model.diffusion):
            if model.diffusion is None and model.correlation is not None:
                raise ModelError("correlation is between Brownian motions, and there are none: give diffusion=.")
            return None
        noisy: list[int] = []

        def amplitude(argument: str, value: Any) -> Array:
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
                noisy[:] = range(value.matrix.shape[1])
                return value.matrix
            flat = layout.flatten(argument, value)
            keys = value if isinstance(value, Mapping) else layout.keys or ("x",)
            noisy[:] = sorted(index for key in keys for index in layout.components(argument, key))
            return flat

        def blend(argument: str, taken: Choices, amplitudes: list[Array]) -> Array:
            """Covariances are averaged, so each action gets Brownian motions of its own."""
            if model.calculus == "stratonovich" and taken.is_random:
                raise ModelError("diffusion names action under a random policy, which needs calculus='ito'.")
            if not taken.is_random:
                return _averaged(argument, taken, amplitudes)
            if amplitudes[0].ndim == 1 and model.correlation is None:
                return _smooth_root(_averaged(argument, taken, [amplitude**2 for amplitude in amplitudes]))
            copies[:] = [len(amplitudes), amplitudes[0].shape]
            matrices = [jnp.diag(amplitude) if amplitude.ndim == 1 else amplitude for amplitude in amplitudes]
            return jnp.hstack(
                [_smooth_root(share) * matrix for share, matrix in zip(taken.shares, matrices, strict=True)]
            )

        copies: list[Any] = []
        traced = self.traced("diffusion", model.diffusion, amplitude, blend=blend)
        count, shape = copies or (1, traced.shape)

        def mixing(model: Declaration, *_: Point) -> Array | None:
            correlation = evaluate("correlation", model.correlation, parameter_scope(model))
            matrix = mixing_matrix(correlation, layout if len(shape) == 1 else None, noisy, shape[-1])
            return matrix if matrix is None or count == 1 else namespace(matrix).kron(np.eye(count), matrix)

        typical = mixing(model)
        if isinstance(model.correlation, Function) and any(map(priors.is_open, model.params.values())):
            typical = trace("correlation", lambda *arguments: jnp.asarray(mixing(*arguments)), model, layout)
        return Noise(traced, typical) if noisy else None

    def payment(self, argument: str, value: Any, *mark: Any, is_reward: bool = True) -> Payment:
        traced = partial(self.traced, argument, value, blend=_at_an_instant, is_reward=is_reward)
        draw = traced(finishing.draw, _WORDS, *mark)
        if not draw.reads("key"):
            return Payment(draw)
        return Payment(draw, traced(finishing.weighed_draw, _WORDS, *mark), finishing.components(value))

    def of_parameters(self, argument: str, function: Callable[[Scope], Array]) -> Traced:
        return trace(argument, lambda model, _: function(parameter_scope(model)), self.model, self.model._layout)

    def start(self, finish: Callable[..., Array], *, finish_sees_point: bool = False) -> Traced:
        """`finish` is also given two words of a key."""

        def function(model: Declaration, point: Point, key_data: Array) -> Array:
            return jnp.asarray(
                finish(*[point] * finish_sees_point, "x0", evaluated(model.x0, parameter_scope(model)), key_data)
            )

        return trace("x0", function, self.model, self.model._layout, _WORDS)

    def level(self, argument: str, boundary: Absorb | Reflect) -> Level:
        side, sign = ("below", -1) if boundary.above is None else ("above", 1)
        position = self.traced(f"{argument}.{side}", getattr(boundary, side), scope=time_scope)
        return Level(position, self.model._layout.component(f"{argument}: on=", boundary.on), sign)

    def absorber(self, argument: str, boundary: Any) -> Absorber:
        excess = (
            self.level(argument, boundary)
            if boundary.where is None
            else self.traced(f"{argument}.where", boundary.where, finishing.signed_number, scope=state_scope)
        )
        if isinstance(excess, Level) and excess.position.reads("tracked"):  # it moves with the path, as a region does
            side = "below" if excess.sign < 0 else "above"
            beyond = partial(_beyond, excess.component, excess.sign)
            excess = self.traced(argument, getattr(boundary, side), beyond, scope=time_scope, finish_sees_point=True)
        payment = self.payment(f"{argument}.reward", boundary.reward)
        schedule = boundary.schedule
        return Absorber(excess, payment, schedule and self.anchored(schedule), boundary.name or argument)

    def stops(self) -> Iterator[Absorber]:
        """With no rule yet, each is an absorber that keeps its dates and never ends a path."""
        rule = rule_of(self.model)
        for which, (argument, stop) in enumerate(self.model._stops.items()):
            payment = self.payment(f"{argument}.reward", stop.reward)
            if payment.is_random:
                raise ModelError(
                    f"{argument}.reward gives a distribution, and a Stop pays a known amount: give its mean."
                )
            for excess, schedule in rule._parts(which) if rule else [(None, stop.schedule)]:
                traced = self._replace(check=False).traced(
                    argument, Function(excess) if excess else -1.0, scope=policy_scope
                )
                yield Absorber(traced, payment, schedule and self.anchored(schedule), stop.name or argument)

    def anchored(self, schedule: Schedule) -> Schedule:
        return schedule if schedule.every is None else dataclasses.replace(schedule, origin=self.model.t0)

    def dated(self, argument: str, at: At) -> Dated:
        layout = self.model._layout
        name = f"{argument}.update"
        update = None
        if eqx.is_array(at.reward) and at.reward.ndim:
            reward = Payment(self.traced(argument, at.reward, finishing.listed_amount, _WORDS, _INDEX, is_reward=True))
        else:
            reward = self.payment(f"{argument}.reward", at.reward, _INDEX)
        if at.update is not None:
            traced = partial(self.traced, name, at.update, blend=_at_an_instant)
            draw = traced(partial(finishing.updated_state, layout), _WORDS, _INDEX, finish_sees_point=True)
            is_weighed = draw.reads("key") and draw.shape == (1,)
            update = Payment(draw, traced(finishing.weighed_draw, _WORDS, _INDEX) if is_weighed else None)
        return Dated(self.anchored(at.schedule), reward, update)

    def track(self, which: int, name: str) -> Track:
        argument = f"track[{name!r}]"
        extreme = self.model.track[name]
        function = extreme.function
        component = None
        layout = self.model._layout
        if function is None:
            component = layout.component(f"{argument}: of=", extreme.component)
            function = Function(_Component(layout, component))
        return Track(self.traced(argument, function, scope=partial(track_scope, which)), component, extreme.sign)

    def reflector(self, argument: str, boundary: Any) -> Reflector:
        if (level := self.level(argument, boundary)).position.reads("tracked"):
            raise ModelError(f"{argument} is a Reflect, whose level may name t and parameters, but nothing in track.")
        return Reflector(level, self.traced(f"{argument}.reward", boundary.reward, is_reward=True))

    def jump(self, argument: str, jump: Jumps) -> Jump:
        layout = self.model._layout
        name = f"{argument}.size"
        component = None
        if jump.on is None and (layout.keys or layout.shapes[0]):
            draw = self.traced(name, jump.size, partial(finishing.state_draw, layout), _WORDS, blend=_at_an_instant)
            is_weighed = draw.reads("key") and layout.size == 1
            size = Payment(draw, self.traced(name, jump.size, finishing.weighed_draw, _WORDS) if is_weighed else None)
        else:
            size = self.payment(name, jump.size, is_reward=False)
            component = layout.component(f"{argument}: on=", jump.on)
        like = jax.ShapeDtypeStruct(size.draw.shape, jnp.result_type(float))
        reward = self.payment(f"{argument}.reward", jump.reward, like)
        return Jump(self.traced(f"{argument}.rate", jump.rate), size, reward, component)


def _same(first: Traced, second: Traced) -> bool:
    # Opaque objects may differ, since a function may make its callback anew each time.
    return first.program.fingerprint.digest == second.program.fingerprint.digest and all(
        one is other or is_traced(one, other) or np.array_equal(one, other, equal_nan=True)
        for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    )
