"""`Flow`: all that tells one particle flow from another. `jko.py`, `svgd.py` and `langevin.py` each define one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
from sdeprob.solvers.flows.descent import Population
from sdeprob.solvers.flows.generator import GeneratorStep
from sdeprob.solvers.flows.history import Recorder


class Flow(NamedTuple):
    """`population` and `transitions` are for the transitions form, and the rest for the generator form.

    Attributes:
        step: Moves the particles at each node for a time.
        step_seconds: The nominal time of that step for each particle, when there are 32.
        stationary_steps: The number of steps towards a stationary law that is tried first.
        sweeps: The number of steps that bring the particles near enough to the end of one step in time.
        population: Returns the particles at all nodes, from the first ones and a recorder of their history.
        transitions: The simulated transitions that this population needs.
        lowers_energy: Whether `step` never raises the free energy, which the diagnostics then show.
        power: The work of `step` grows as the number of particles to this power.
    """

    step: GeneratorStep
    step_seconds: float
    stationary_steps: int
    sweeps: int
    population: Callable[[np.ndarray, Recorder], Population]
    transitions: TransitionPlan
    lowers_energy: bool = False
    power: float = 1.0
