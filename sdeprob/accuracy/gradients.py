"""Refusing the gradients that the pathwise method would get wrong.

The mean of the paths' own derivatives is the derivative of the mean only if each path's return is continuous in what is
varied. A second derivative also needs the first one to be continuous.

Here a function *jumps* if it is discontinuous, which need not involve `sp.Jumps`. A *switch* is a time at which a
coefficient is discontinuous, as `jnp.where(t < c, a, b)` is at `c`.
"""

import dataclasses
from typing import Any

import jax

from sdeprob._runtime.arrays import ArrayType, Tree, is_traced
from sdeprob._tracing.jaxprs import first_order_only, may_jump, without_gradient
from sdeprob.errors import SolverError
from sdeprob.problem.priors import is_open, with_ancestors
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.dependence import dependence_of
from sdeprob.problem.tracing import Traced

_ADVICE = "Differentiate in the start and the other parameters, or take finite differences with a fixed seed."
_MOVES_A_SWITCH = f"it moves the time of a switch. {_ADVICE}"


def bias_of_gradients(problem: FullProblem) -> str | None:
    """Returns the words for a part of the model that makes a path's return jump, or `None` if it has no such part."""
    has_jumping_coefficient = any(coefficient.jumps_on_paths for coefficient in problem.coefficients)
    causes = {
        "an Absorb": problem.absorbers,
        "Jumps": problem.jumps,
        "a Periodic, at whose seam a coefficient may jump (if none does, leave it out)": problem.layout.periods,
        "a custom event": problem.custom_events,
        "a discrete parameter, or one that may jump with another": problem.has_discrete_prior,
        "a coefficient that may jump with the state (a comparison, jnp.where, jnp.sign, a choice among actions)": (
            has_jumping_coefficient
        ),
    }
    return _first_that_applies(causes)


def with_first_order_only(problem: FullProblem, values: Tree) -> Tree:
    """Returns the same values. If the model has a kink, they raise an error when they are differentiated twice."""
    has_kink = any(coefficient.has_kink_on_paths for coefficient in problem.coefficients)
    causes = {
        "a Reflect": problem.reflectors,
        "a running extreme": problem.tracks,
        "nonnegative (if paths never reach 0, leave it out)": problem.nonnegative,
        "a kink, such as jnp.maximum, abs or clip": has_kink,
    }
    cause = _first_that_applies(causes)
    return values if cause is None else first_order_only(values, f"the model has {cause}")


def guarded(problem: FullProblem, starts: ArrayType) -> tuple[FullProblem, ArrayType]:
    """Returns the same values. Those whose gradient would miss a term raise an error when they are differentiated.

    If the model makes a path's return jump, every gradient is refused. Otherwise only the numbers that move a
    discontinuity are refused: those of switches, dates and some priors. The error is raised only on differentiation, so
    `jit` and `vmap` work on any model.
    """
    cause = bias_of_gradients(problem)
    if cause is not None:
        advice = "Smooth the model, use jnp.maximum for a kink, or call model.sensitivities."
        return _refusing((problem, starts), f"the model has {cause}. {advice}")
    problem = with_switches_guarded(problem)
    priors = {name: _guarded_prior(name, prior) for name, prior in problem.priors.items()}
    problem = dataclasses.replace(problem, priors=priors)
    if problem.schedules:
        problem = _with_dates_guarded(problem)
    return problem, starts


def _first_that_applies(causes: dict[str, object]) -> str | None:
    """Returns the first key whose value is true, or `None` if there is none."""
    return next((cause for cause, applies in causes.items() if applies), None)


def with_switches_guarded(problem: FullProblem) -> FullProblem:
    """Refuses the gradient in each constant that moves a switch, and in the prior of each such parameter.

    In `jnp.where(t < c, a, b)`, autodiff gives 0 for `c`, although the return depends on it. So `c` is refused, and `a`
    and `b` are not. If `c` is an uncertain parameter, its values come from its prior, so the prior's numbers move the
    switch too.

    The model must have passed `bias_of_gradients`, since only the switches that all paths share are found here.
    """
    # A payment on a date or at the horizon is read at single times, so a switch in it moves no part of an integral.
    reading_time = {id(coefficient) for coefficient in problem.continuous if coefficient.reads("t")}
    switching_parameters: set[str] = set()

    def guard(node: Any) -> Any:
        """Returns a coefficient with its switching constants guarded, and notes those that are uncertain parameters."""
        if id(node) not in reading_time:
            return node
        constants = list(node.constants)
        for place in sorted(dependence_of(node).switching):
            if is_open(constants[place]):
                switching_parameters.add(constants[place].name)
            constants[place] = _refusing(constants[place], _MOVES_A_SWITCH)
        return dataclasses.replace(node, constants=constants)

    problem = jax.tree.map(guard, problem, is_leaf=lambda node: isinstance(node, Traced))
    switching_parameters = with_ancestors(problem.priors, switching_parameters)
    priors = {
        name: _refusing(prior, _MOVES_A_SWITCH) if name in switching_parameters else prior
        for name, prior in problem.priors.items()
    }
    return dataclasses.replace(problem, priors=priors)


def _with_dates_guarded(problem: FullProblem) -> FullProblem:
    """Refuses the gradient in `t0`, the horizon and the dates, since the return jumps as a date passes an end."""
    reason = f"t0, the horizon and the dates decide which dates come. {_ADVICE}"
    t0, horizon = _refusing((problem.t0, problem.horizon), reason)
    dated = tuple(dataclasses.replace(event, schedule=_refusing(event.schedule, reason)) for event in problem.dated)
    return dataclasses.replace(problem, t0=t0, horizon=horizon, dated=dated)


def _guarded_prior(name: str, prior: Any) -> Any:
    """Refuses the gradient in each of a prior's numbers with which its draws jump.

    A mixture's draws jump with its weights, for example, but move smoothly with the numbers of its components.
    """
    draws_are_smooth = getattr(prior, "has_rsample", True)  # `Draws` and a `Conditional` have no such attribute
    if draws_are_smooth or not is_traced(prior):
        return prior
    leaves, structure = jax.tree.flatten(prior)
    reason = f"draws of params[{name!r}] jump with it. Differentiate each component's model, and mix the results."

    def draws_jump_with(place: int) -> bool:
        """Returns whether a draw with a fixed key may jump as the prior's leaf at this place varies."""

        def draw(value: jax.Array) -> jax.Array:
            varied = jax.tree.unflatten(structure, [*leaves[:place], value, *leaves[place + 1 :]])
            return varied.sample(jax.random.key(0))

        return may_jump(draw, leaves[place])

    guarded_leaves = [
        _refusing(leaf, reason) if is_traced(leaf) and draws_jump_with(place) else leaf
        for place, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, guarded_leaves)


def _refusing(values: Tree, reason: str) -> Tree:
    """Returns the same values, which raise an error with this reason when they are differentiated."""
    if not is_traced(values):
        return values
    return without_gradient(values, SolverError(f"This gradient would miss a term: {reason}"))
