"""From a declaration to a `Problem`: bind, trace and check every coefficient."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array, as_float, is_traced
from sdeprob.errors import ModelError
from sdeprob.problem.binding import evaluate
from sdeprob.problem.boundaries import Absorb, Reflect
from sdeprob.problem.correlation import mixing_matrix
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import Absorber, Level, Noise, Payment, Problem, Reflector
from sdeprob.problem.scope import coefficient_scope, parameter_scope, policy_action, state_scope, time_scope
from sdeprob.problem.tracing import Point, Traced, trace
from sdeprob.problem.values import Function, is_distribution


class NoiseMatrix(NamedTuple):
    """A diffusion given as the `(d, m)` matrix of the flat state, whatever the state's form."""

    matrix: Array


def build_problem(model: Declaration, *, check: bool = False) -> Problem:
    """The problem, in JAX's current precision. `check` also refuses functions that are not pure."""
    builder = _Builder(model, check)
    layout = model._layout
    if check and model.policy is not None:
        builder.pure("policy", policy_action, model)
    listed = [(f"boundaries[{index}]", boundary) for index, boundary in enumerate(model.boundaries)]
    if isinstance(model.nonnegative, bool):
        nonnegative = set(range(layout.size if model.nonnegative else 0))
    else:
        nonnegative = {index for name in model.nonnegative for index in layout.components("nonnegative", name)}
    has_discount = model.discount_rate is not None and not _is_zero(model.discount_rate)
    terminal = model.terminal_reward
    problem = Problem(
        t0=model.t0,
        horizon=model.horizon,
        declared_drift=builder.traced("drift", model.drift, layout.flatten),
        noise=builder.noise(),
        reward=builder.traced("reward", model.reward),
        discount_rate=builder.traced("discount_rate", model.discount_rate) if has_discount else None,
        terminal=None if terminal is None else builder.payment("terminal_reward", terminal),
        absorbers=tuple(builder.absorber(*entry) for entry in listed if isinstance(entry[1], Absorb)),
        reflectors=tuple(builder.reflector(*entry) for entry in listed if isinstance(entry[1], Reflect)),
        layout=layout,
        nonnegative=tuple(sorted(nonnegative)),
        is_stratonovich=model.calculus == "stratonovich",
    )
    if check:
        _check_levels(model)
        check_starts(problem, layout.flatten("x0", model.x0))
    return problem


def check_starts(problem: Problem, starts: Array) -> None:
    """Refuse flat starts that break `nonnegative`."""
    for component in () if is_traced(starts) else problem.nonnegative:
        if np.any(starts[..., component] < 0):
            name = problem.layout.names[component]
            raise ModelError(f"x0 puts {name} below 0, but nonnegative names it: change one of the two.")


def _check_levels(model: Declaration) -> None:
    """Refuse fixed levels that leave a component no room, which is usually a swap of the sides."""
    sides = [
        (model._layout.component("on", boundary.on), side, getattr(boundary, side))
        for boundary in model.boundaries
        for side in ("below", "above")
        if isinstance(getattr(boundary, side), np.ndarray)
    ]
    for (component, side, low), (other, other_side, high) in itertools.permutations(sides, 2):
        if component == other and (side, other_side) == ("below", "above") and low >= high:
            raise ModelError(
                f"boundaries leave no room between below={low} and above={high}. "
                "`below` is the lower level and `above` the upper one."
            )


def _one_number(argument: str, value: Any) -> Array:
    if is_distribution(value):
        raise ModelError(f"{argument} cannot give a distribution: only what an ending pays may be random.")
    if isinstance(value, Mapping) or as_float(value).size != 1:
        found = "a dict" if isinstance(value, Mapping) else f"shape {as_float(value).shape}"
        raise ModelError(f"{argument} must be one number, and gives {found}: sum it, or pick a component.")
    return as_float(value).reshape(())


def _signed_number(argument: str, value: Any) -> Array:
    if getattr(value, "dtype", type(value)) == np.dtype(bool):
        raise ModelError(
            f"{argument} gives True or False, which does not say how near the boundary is. Give a number "
            "that turns positive: for x > 1 write x - 1, and for `a or b` write jnp.maximum(a, b)."
        )
    return _one_number(argument, value)


def _draw(argument: str, value: Any, words: Array) -> Array:
    if is_distribution(value):
        value = value.sample(jax.random.wrap_key_data(words, impl="threefry2x32"))
    return _one_number(argument, value)


def _weighed_draw(argument: str, value: Any, words: Array) -> Array:
    draw = value.sample(jax.random.wrap_key_data(words, impl="threefry2x32"))
    try:
        log_density = value.log_prob(draw)
    except NotImplementedError:
        log_density = np.nan
    return jnp.stack([_one_number(argument, draw), _one_number(argument, log_density)])


def _is_zero(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0 and value == 0


class _Builder(NamedTuple):
    model: Declaration
    check: bool

    def traced(
        self,
        argument: str,
        value: Any,
        finish: Callable[..., Array] = _one_number,
        scope: Callable[[Declaration, Point], Any] = coefficient_scope,
        *extra: Any,
    ) -> Traced:
        """Trace a coefficient. `finish` checks what it gives, and makes that an array."""

        def function(inputs: tuple[Declaration, Any], point: Point, *extra: Array) -> Array:
            model, value = inputs
            result = evaluate(argument, value, scope(model, point))
            try:
                return jnp.asarray(finish(argument, result, *extra))
            except ModelError:
                raise
            except (TypeError, ValueError) as error:
                raise ModelError(f"{argument} must give real numbers in a regular shape: {error}") from error

        if self.check and isinstance(value, Function):
            return self.pure(argument, function, (self.model, value), *extra)
        return trace(function, (self.model, value), self.model._layout.size, *extra)

    def pure(self, argument: str, function: Callable[..., Array], inputs: Any, *extra: Any) -> Traced:
        first, second = (trace(function, inputs, self.model._layout.size, *extra) for _ in range(2))
        if not _same(first, second):
            raise ModelError(
                f"{argument} is not pure: two traces of it differ, so one random draw would be frozen "
                "into every path. Put randomness in diffusion, or in a NumPyro distribution paid at an ending."
            )
        return first

    def noise(self) -> Noise | None:
        model, layout = self.model, self.model._layout
        if model.diffusion is None or _is_zero(model.diffusion):
            if model.diffusion is None and model.correlation is not None:
                raise ModelError("correlation is between Brownian motions, and there are none: give diffusion=.")
            return None
        noisy: list[int] = []

        def amplitude(argument: str, value: Any) -> Array:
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

        traced = self.traced("diffusion", model.diffusion, amplitude)
        correlation = evaluate("correlation", model.correlation, parameter_scope(model))
        mixing = mixing_matrix(correlation, layout if len(traced.shape) == 1 else None, noisy, traced.shape[-1])
        return Noise(traced, mixing) if noisy else None

    def payment(self, argument: str, value: Any) -> Payment:
        words = jax.ShapeDtypeStruct((2,), np.uint32)
        draw = self.traced(argument, value, _draw, coefficient_scope, words)
        if not draw.reads("extra"):
            return Payment(draw)
        return Payment(draw, self.traced(argument, value, _weighed_draw, coefficient_scope, words))

    def level(self, argument: str, boundary: Absorb | Reflect) -> Level:
        side, sign = ("below", -1) if boundary.above is None else ("above", 1)
        position = self.traced(f"{argument}.{side}", getattr(boundary, side), _one_number, time_scope)
        return Level(position, self.model._layout.component(f"{argument}: on=", boundary.on), sign)

    def absorber(self, argument: str, boundary: Any) -> Absorber:
        excess = (
            self.level(argument, boundary)
            if boundary.where is None
            else self.traced(f"{argument}.where", boundary.where, _signed_number, state_scope)
        )
        return Absorber(excess, self.payment(f"{argument}.reward", boundary.reward), boundary.name or argument)

    def reflector(self, argument: str, boundary: Any) -> Reflector:
        return Reflector(self.level(argument, boundary), self.traced(f"{argument}.reward", boundary.reward))


def _same(first: Traced, second: Traced) -> bool:
    return first.program == second.program and all(
        one is other or is_traced(one, other) or np.array_equal(one, other, equal_nan=True)
        for one, other in zip(first.constants, second.constants, strict=True)
    )
