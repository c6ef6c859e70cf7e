"""The arguments that the particle flows share. Each flow is a subclass that gives its `flow`."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from sdeprob._runtime.arrays import whole_number
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.solvers.bellman.forms import BellmanMethod, bellman_estimator, check_form
from sdeprob.solvers.flows.flow import Flow
from sdeprob.solvers.flows.generator import ParticlesInGeneratorForm
from sdeprob.solvers.flows.transitions import ParticlesOnAMesh, ParticlesOnTransitions


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ParticleSolver(BuiltIn):
    """The base of the flows, whose own docstrings describe these arguments.

    The orders and factors that `size` declares here are those on a mesh. On scattered states each form has its own.
    """

    form: Literal["generator", "transitions"] | None = None
    basis: int | None = None
    nodes: int | None = size(20, order=2.5, least=8, factor=0.35)
    steps: int | None = size(24, order=1.5, factor=0.5)
    particles: int | None = size(256, order=0.8, least=4, factor=1.0)
    initial: Any = None  # a number or a list of them, which becomes a tuple of floats

    takes = MARKOV
    flow: ClassVar[Flow]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(whole_number, "basis")
        check_form(self.form)
        self._check(_initial_returns, "initial")

    def estimator(self, task: Task) -> Estimator | None:
        """Returns the estimator of the form that suits the task, or `None` for a Markov chain."""
        if task.is_chain:
            return None
        on_transitions = ParticlesOnTransitions(self.flow, self.initial)
        method = BellmanMethod(
            in_generator_form=ParticlesInGeneratorForm(self.flow, self.initial),
            on_a_mesh=partial(ParticlesOnAMesh, on_transitions, sizes_of(self), self.steps),
            on_scattered_states=on_transitions,
        )
        return bellman_estimator(self, self.form, task, method)


def _initial_returns(name: str, value: object) -> tuple[float, ...]:
    """Checks and returns one finite return or a list of them, which the user gave as `name`."""
    array = np.asarray(value)
    is_list_of_numbers = array.dtype.kind in "iuf" and array.ndim <= 1 and array.size > 0
    if not (is_list_of_numbers and np.isfinite(array).all()):
        raise ValueError(f"{name} must be a finite return, or a list of them; got {value!r}.")
    return tuple(np.ravel(array).astype(float).tolist())
