"""A particle flow that is backed up through simulated transitions, on any basis."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sdeprob.arrays import middle_levels
from sdeprob.laws.empirical import from_particles
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.bellman.iteration import fixed_point
from sdeprob.solvers.bellman.operators import Transitioning, TransitionOperator
from sdeprob.solvers.flows.history import FlowHistory, Recorder
from sdeprob.solvers.solution import ErrorSource

if TYPE_CHECKING:
    from sdeprob.solvers.flows.solver import ParticleSolver

_SETTLED = 1e-4
_ADAPTING = 5  # lifetimes, after which the basis stays fixed, so that it cannot cycle
_PATHS_AT_ONCE = 2**20
_FLOW = ErrorSource(
    "flow", advice="The particles had not settled: the return fades too slowly. Give a horizon or more discount."
)


def through_transitions(
    solver: "ParticleSolver", setting: Transitioning
) -> tuple[Callable[[np.ndarray, int], QuantileFunction], dict[ErrorSource, float], FlowHistory]:
    """The laws at any states and at one of the times; errors, which reading them adds to; and the history."""
    plan, count, basis = solver._transition_plan, solver.particles or 0, setting.basis

    def operator(states: np.ndarray, index: int) -> TransitionOperator:
        return TransitionOperator(basis, setting.simulated(states, index, count * plan.paths, solver.steps or 1))

    first = np.tile(np.quantile(solver.initial or 0.0, middle_levels(count)), (len(basis.points), 1))
    recorder = Recorder(basis.points, setting.weights, setting.starts, first)
    flow, last = solver._flow(first, recorder), len(setting.times) - 2
    backup, later, unsettled = operator(basis.points, last), [first], 0.0  # at the end of each transition
    if setting.is_stationary:
        lifetimes = plan.length * plan.per_sweep
        elapsed = itertools.count(0, lifetimes)

        def sweep(_: np.ndarray) -> np.ndarray:
            particles = flow.sweep(backup)
            if next(elapsed) < _ADAPTING:
                basis.adapt(particles)
            return particles

        later[0], unsettled = fixed_point(sweep, first, recorder.distance, _SETTLED, lifetimes, _ADAPTING)
    for index in () if setting.is_stationary else range(last, -1, -1):
        if index == last - 1 or (index < last and setting.problem.changes_in_time):
            backup = operator(basis.points, index)
        basis.adapt(particles := flow.step_back(backup))
        later[:0] = [particles] if index else []
    errors = {_FLOW: unsettled + flow.residual}

    def laws(states: np.ndarray, time: int) -> QuantileFunction:
        if not setting.is_stationary:
            basis.adapt(later[time])
        blocks = np.array_split(
            states, -(-len(states) // max(_PATHS_AT_ONCE // count // plan.paths // setting.extra_paths, 1))
        )
        particles = np.concatenate([flow.read(operator(block, time)(later[time])) for block in blocks])
        errors[_FLOW] = unsettled + flow.residual
        return from_particles(particles)

    return laws, errors, recorder.history()
