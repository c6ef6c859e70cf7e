"""The choice of form for the flows and Sketch-DP. Each of those solvers hands over its own part in each form."""

from collections.abc import Callable
from typing import NamedTuple

from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import count_of, resized
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator, GeneratorMethod
from sdeprob.solvers.bellman.transitions.estimator import ScatteredTransitionsEstimator, TransitionMethod
from sdeprob.solvers.grid_estimator import GridEstimator, GridMethod, GridWork


class BellmanMethod(NamedTuple):
    """One solver's own parts, which hold a law and back it up.

    Attributes:
        in_generator_form: Its part in the generator form.
        on_a_mesh: Returns its part in the transitions form on a mesh, for one task.
        on_scattered_states: Its part in the transitions form on scattered states.
    """

    in_generator_form: GeneratorMethod
    on_a_mesh: Callable[[GridWork], GridMethod]
    on_scattered_states: TransitionMethod


def check_form(form: object) -> None:
    """Raises an error unless this is a valid value of a solver's argument `form`."""
    if form not in (None, "generator", "transitions"):
        raise ValueError(f"form must be 'generator' or 'transitions', or be left out; got {form!r}.")


def bellman_estimator(solver: Solver, form: str | None, task: Task, method: BellmanMethod) -> Estimator:
    """Returns the estimator of a solver that has the arguments `form`, `basis`, `nodes` and `steps`.

    With no form it is that of the generator form if that applies, unless `nodes` or `steps` is given. Transitions run
    on a mesh if the dimension allows one, unless `basis` is given.
    """
    # `nodes` and `steps` mean other things in each form. Given with no form, they are read as those of transitions.
    has_given_sizes = count_of(solver, "nodes") or count_of(solver, "steps")
    if form == "generator" or (form is None and not has_given_sizes):
        estimator = GeneratorEstimator(resized(solver, {"form": "generator"}), task, method.in_generator_form)
        # A form that the user asked for is returned even if it cannot take the task, so that its reason is reported.
        if form == "generator" or not estimator.unsupported():
            return estimator

    with_transitions = resized(solver, {"form": "transitions"})
    # These limits must agree with `GridEstimator._unsupported_problem`. A mesh has no use for a `basis`, so a user who
    # gives one has asked for scattered states.
    most_mesh_dimensions = 1 if task.problem.jumps else 2
    if not count_of(solver, "basis") and task.problem.dimension <= most_mesh_dimensions:
        return GridEstimator(with_transitions, task, method.on_a_mesh)
    return ScatteredTransitionsEstimator(with_transitions, task, method.on_scattered_states)
