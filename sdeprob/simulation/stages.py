"""Taking a long run through XLA a stage at a time, since nothing can interrupt a loop that it has compiled."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.threads import stop_if_abandoned
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Observer, Simulation, advance_path, start_path
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState
from sdeprob.simulation.xla_backend import apply_to_chunk

_LONG_CHUNK = 1.0  # nominal seconds; a shorter run is not worth compiling again for
_STAGE_SECONDS = 0.2  # nominal, for which Ctrl-C and the clock may have to wait


def pairs_in_a_stage(pairs: int, chunk_seconds: float) -> int | None:
    """Returns the length of a stage, for a chunk that takes so long over so many pairs, or `None` if one will do."""
    if chunk_seconds > _LONG_CHUNK:
        return max(int(pairs * _STAGE_SECONDS / chunk_seconds), 1)
    return None


def in_stages(
    simulation: Simulation,
    starts: Float[Array, "d path"],
    numbers: UInt32[Array, " path"],
    scheme: Scheme,
    observe: Observer,
    pairs: int,
) -> Any:
    """Returns what `simulate_batch` does, in compiled calls of at most so many pairs of steps.

    A stage also ends at each save time. Between stages the host can act on Ctrl-C and on the limit of time.
    """
    loops = Loops.for_xla()
    problem, *other_fields = simulation
    advance = _AdvanceOneStage(scheme, observe)
    state = apply_to_chunk(_started, loops, problem, other_fields, starts, numbers)
    pairs_done = 0
    saves = []
    for save_pair in jax.device_get(simulation.save_pairs).tolist():
        stops = [*range(pairs_done + pairs, save_pair, pairs), save_pair]
        for stop in stops:
            stop_if_abandoned()
            # The bounds are an array, so all the stages share one compiled program.
            bounds = jax.device_put(np.array([pairs_done, stop], np.int32))
            pending = apply_to_chunk(advance, loops, problem, (other_fields, bounds), state, numbers)
            # JAX dispatches without waiting, so the host would otherwise queue all the stages at once.
            state, observed = jax.block_until_ready(pending)
            pairs_done = stop
        saves.append(jax.device_get(observed))
    return jax.tree.map(lambda *parts: np.stack(parts), *saves)


def _started(problem: FullProblem, other_fields: Any, start: Array, number: Array, loops: Loops) -> PathState:
    """This `PathFunction` starts a path. All paths share the fields of the `Simulation` that follow its problem."""
    simulation = Simulation(problem, *other_fields)
    return start_path(simulation, simulation.noise.origin(problem, start, number))


class _AdvanceOneStage(NamedTuple):
    """This `PathFunction` takes a path through a stage. It is a tuple, so that equal ones share compiled code."""

    scheme: Scheme
    observe: Observer

    def __call__(
        self, problem: FullProblem, shared: Any, state: PathState, number: Array, loops: Loops
    ) -> tuple[PathState, Any]:
        other_fields, (first, last) = shared
        return advance_path(Simulation(problem, *other_fields), state, first, last, self.scheme, self.observe, loops)
