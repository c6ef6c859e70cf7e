"""Taking a long run a stage at a time, since nothing can interrupt a compiled loop."""

from functools import partial
from typing import Any

import jax
import numpy as np

from sdeprob.arrays import Array
from sdeprob.devices import jit_on_one_core
from sdeprob.simulation.engine import Observer, SaveAt, Simulation, initialise, simulate
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState
from sdeprob.threads import stop_if_abandoned

_LONG, _STAGE = 1.0, 0.2  # nominal seconds; a shorter run is not worth compiling again for


def pairs_in_a_stage(simulation: Simulation, step_seconds: float) -> int | None:
    """Or `None`, if one stage will do."""
    is_long = 2 * simulation.save_pairs[-1] * step_seconds > _LONG
    return max(int(_STAGE / step_seconds), 1) if is_long else None


def in_stages(
    simulation: Simulation,
    starts: Array,
    paths: Array,
    scheme: Scheme,
    observe: Observer,
    has_coarse: bool,
    *,
    pairs: int,
) -> Any:
    """What `simulate_chunk` gives."""
    first, levels = _started(simulation, starts, paths), []
    for is_coarse in range(1 + (has_coarse and bool(jax.device_get(simulation.runs_coarse)))):
        state, done, saves = first, 0, list[Any]()
        for save in jax.device_get(simulation.save_pairs).tolist():
            for stop in (*range(done + pairs, save, pairs), save):
                stop_if_abandoned()
                place = jax.device_put(np.array([stop, is_coarse], np.int32))
                state, saved = jax.block_until_ready(_advanced(simulation, state, place, scheme, observe))
            done, saves = save, [*saves, jax.device_get(saved)]
        levels.append(jax.tree.map(lambda *parts: np.concatenate(parts), *saves))
    levels += [jax.tree.map(np.zeros_like, levels[0])] * (has_coarse and len(levels) == 1)
    return jax.tree.map(lambda *parts: np.stack(parts, 1), *levels)


@jax.jit
def _started(simulation: Simulation, starts: Array, paths: Array) -> PathState:
    return initialise(simulation.problem, simulation.noise.origins(simulation.problem, starts, paths), simulation.grid)


@partial(jit_on_one_core, static_argnames=("scheme", "observe"))
def _advanced(
    simulation: Simulation, state: PathState, place: Array, scheme: Scheme, observe: Observer
) -> tuple[PathState, Any]:
    """`place` holds the pair to stop at, and whether the paths are coarse."""
    grid = simulation.grid._replace(is_coarse=place[1])
    return simulate(simulation.problem, state, grid, simulation.noise, scheme, SaveAt(place[:1], observe))
