"""Taking a long run through XLA a stage at a time, since nothing can interrupt a loop that it has compiled."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from sdeprob._runtime.threads import stop_if_abandoned
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Observer, Simulation, advance_path, start_path
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState
from sdeprob.simulation.xla_backend import apply_to_chunk

_LONG = 1.0  # nominal seconds for one chunk; a shorter run is not worth compiling again for
_STAGE = 0.2  # nominal seconds


def pairs_in_a_stage(pairs: int, chunk_seconds: float) -> int | None:
    """For a chunk that takes so long over so many pairs of steps. It returns `None` if one stage will do."""
    return max(int(pairs * _STAGE / chunk_seconds), 1) if chunk_seconds > _LONG else None


def in_stages(
    simulation: Simulation, starts: Array, numbers: Array, scheme: Scheme, observe: Observer, pairs: int
) -> Any:
    """Returns what `simulate_batch` does, in compiled calls of at most so many pairs of steps."""
    loops = Loops.for_xla()
    problem, *rest = simulation
    state = apply_to_chunk(_started, loops, problem, rest, starts, numbers)
    done = 0
    saves = []
    for save in jax.device_get(simulation.save_pairs).tolist():
        for stop in (*range(done + pairs, save, pairs), save):
            stop_if_abandoned()
            shared = (rest, jax.device_put(np.array([done, stop], np.int32)))
            stage = apply_to_chunk(_Stage(scheme, observe), loops, problem, shared, state, numbers)
            state, seen = jax.block_until_ready(stage)
            done = stop
        saves.append(jax.device_get(seen))
    return jax.tree.map(lambda *parts: np.stack(parts), *saves)


def _started(problem: FullProblem, shared: Any, start: Array, number: Array, loops: Loops) -> PathState:
    simulation = Simulation(problem, *shared)
    return start_path(simulation, simulation.noise.origin(problem, start, number, loops))


class _Stage(NamedTuple):
    scheme: Scheme
    observe: Observer

    def __call__(self, problem: FullProblem, shared: Any, state: PathState, number: Array, loops: Loops) -> Any:
        rest, (first, last) = shared
        return advance_path(Simulation(problem, *rest), state, first, last, self.scheme, self.observe, loops)
