"""Refusing the gradients that a path's own derivative would get wrong."""

import dataclasses
import itertools
from typing import Any

import jax

from sdeprob._runtime.arrays import Array, is_traced
from sdeprob._tracing.jaxprs import first_order_only, may_jump, without_gradient
from sdeprob.errors import SolverError
from sdeprob.problem.priors import is_open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.dependence import dependence_of
from sdeprob.problem.tracing import Traced


def bias_of_gradients(problem: FullProblem) -> str | None:
    """What in the model a path's own derivative does not feel."""
    causes = {
        "an Absorb": problem.absorbers,
        "Jumps": problem.jumps,
        "a Periodic, at whose seam a coefficient may jump (if none does, leave it out)": problem.layout.periods,
        "a custom event": problem.custom_events,
        "a discrete parameter": any(getattr(prior, "is_discrete", False) for prior in problem.priors.values()),
        "a coefficient that may jump with the state (a comparison, jnp.where, jnp.sign, a choice among actions)": any(
            coefficient.jumps_on_paths for coefficient in problem.coefficients
        ),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def with_first_order_only(problem: FullProblem, values: Any) -> Any:
    """A path's own second derivative does not feel a kink."""
    causes = {
        "a Reflect": problem.reflectors,
        "a running extreme": problem.tracks,
        "nonnegative (if paths never reach 0, leave it out)": problem.nonnegative,
        "a kink, such as jnp.maximum, abs or clip": any(one.has_kink_on_paths for one in problem.coefficients),
    }
    cause = next((cause for cause, applies in causes.items() if applies), None)
    return first_order_only(values, f"the model has {cause}") if cause else values


def guarded(problem: FullProblem, starts: Array) -> tuple[FullProblem, Array]:
    """The same values. Those whose gradient would miss a term raise an error when they are differentiated."""
    if cause := bias_of_gradients(problem):
        advice = "Smooth the model, use jnp.maximum for a kink, or call model.sensitivities."
        return _refusing((problem, starts), f"the model has {cause}. {advice}")
    advice = "Differentiate in the start and the other parameters, or take finite differences with a fixed seed."
    moves_a_switch = f"it moves the time of a switch. {advice}"
    fixed = set[str]()

    def guard(node: Any) -> Any:
        if not isinstance(node, Traced) or not any(node is one for one in timed):
            return node
        switching = dependence_of(node).switching
        fixed.update(node.constants[index].name for index in switching if is_open(node.constants[index]))
        constants = [
            _refusing(one, moves_a_switch) if at in switching else one for at, one in enumerate(node.constants)
        ]
        return dataclasses.replace(node, constants=constants)

    timed = [one for one in problem.continuous if one.reads("t")]
    problem = jax.tree.map(guard, problem, is_leaf=lambda node: isinstance(node, Traced))
    priors = {name: _refusing(one, moves_a_switch) if name in fixed else one for name, one in problem.priors.items()}
    problem = dataclasses.replace(problem, priors={name: _pathwise(name, one) for name, one in priors.items()})
    if problem.schedules:
        reason = f"t0, the horizon and the dates decide which dates come. {advice}"
        t0, horizon = _refusing((problem.t0, problem.horizon), reason)
        dated = tuple(dataclasses.replace(one, schedule=_refusing(one.schedule, reason)) for one in problem.dated)
        problem = dataclasses.replace(problem, t0=t0, horizon=horizon, dated=dated)
    return problem, starts


def _pathwise(name: str, prior: Any) -> Any:
    """A draw may jump with one of a prior's numbers, as with a mixture's weights, and move smoothly with the rest."""
    if getattr(prior, "has_rsample", True) or not is_traced(prior):
        return prior
    leaves, structure = jax.tree.flatten(prior)

    def checked(place: int, leaf: Any) -> Any:
        def draw(value: Array) -> Array:
            return jax.tree.unflatten(structure, [*leaves[:place], value, *leaves[place + 1 :]]).sample(
                jax.random.key(0)
            )

        reason = f"draws of params[{name!r}] jump with it. Differentiate each component's model, and mix the results."
        return _refusing(leaf, reason) if is_traced(leaf) and may_jump(draw, leaf) else leaf

    return jax.tree.unflatten(structure, list(itertools.starmap(checked, enumerate(leaves))))


def _refusing(values: Any, reason: str) -> Any:
    refusal = SolverError(f"This gradient would miss a term: {reason}")
    return without_gradient(values, refusal) if is_traced(values) else values
