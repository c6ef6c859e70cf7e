"""The arguments that the particle flows share."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np

from sdeprob.solvers.capabilities import MARKOV
from sdeprob.solvers.estimator import BuiltIn, Estimator
from sdeprob.solvers.flows.estimator import FlowEstimator, TransitionPlan
from sdeprob.solvers.flows.history import Recorder
from sdeprob.solvers.flows.particles import Flow
from sdeprob.solvers.sizes import size
from sdeprob.solvers.solution import Task


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ParticleSolver(BuiltIn):
    particles: int | None = size(256, order=0.8, least=4, factor=1.0)
    steps: int | None = size(24, order=1.5, factor=0.5)
    nodes: int | None = size(20, order=2.5, least=8, factor=0.35)
    initial: Any = None

    takes = MARKOV
    _transition_plan: ClassVar[TransitionPlan]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(_initial_returns, "initial")

    @abc.abstractmethod
    def _flow(self, particles: np.ndarray, recorder: Recorder) -> Flow: ...

    def _estimator(self, task: Task) -> Estimator | None:
        return None if task.is_chain else FlowEstimator(self, task)


def _initial_returns(name: str, value: Any) -> tuple[float, ...]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite return, or a list of them; got {value!r}.")
    return tuple(np.ravel(array).astype(float).tolist())
