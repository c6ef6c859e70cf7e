"""Collocation states: draws from the discounted occupation measure of the starts.

Under that measure `β - L` is coercive, which makes Galerkin's method stable.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, is_traced
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import local_rates

_CHUNK = 1024
_SAVES = 24
_GROWTH = 6.0
_LIFETIMES = 5.0  # for which paths are followed
_MOST_PAIRS = 2048
_JITTER = 0.25  # of the spread of the states; a solution must hold around a start, to have a gradient there


class Nodes(NamedTuple):
    states: Float[Array, "node d"]
    rate: Float[Array, ""]  # of the discount that defines their measure


def sample_nodes(problem: FullProblem, starts: Array, count: int, key: Array, rate: Array = None) -> Nodes:
    """A first chunk shows the spread, the discount and the stiffness. `rate` replaces the discount."""
    chunks = -(-count // _CHUNK)
    dimension = starts.shape[1]
    rng = np.random.default_rng(0)
    order = np.resize(rng.permutation(len(starts)), (1 + chunks, _CHUNK))
    jitter = _JITTER * rng.standard_normal((1 + chunks, _CHUNK, dimension)).clip(-3, 3)
    draws = (
        starts[order],
        jitter,
        rng.random(order.shape),
        np.arange(order.size, dtype=np.uint32).reshape(order.shape),
    )
    pilot = _advanced(problem, starts[order[0]], rate, key, draws[0][0], 0 * jitter[0], draws[2][0], draws[3][0])
    run = partial(_advanced, problem, pilot.states, rate, key)
    rest = [array[1:] for array in draws]
    if is_traced(pilot):
        states, rates = jax.lax.map(lambda chunk: run(*chunk), rest)
    else:  # other counts then compile nothing
        states, rates = map(np.stack, zip(*map(run, *rest), strict=True))
    return Nodes(states.reshape(-1, dimension)[:count], rates[0])


@jit_linear_algebra
def _advanced(
    problem: FullProblem,
    visited: Array,
    rate: Array,
    key: Array,
    starts: Array,
    jitter: Array,
    levels: Array,
    paths: Array,
) -> Nodes:
    """Each path is taken at the time that has its level. One that has ended by then is taken earlier."""
    problem, visited, rate, starts = jax.lax.stop_gradient((problem, visited, rate, starts))
    discounts, stiffness, _ = map(jnp.nan_to_num, jax.vmap(partial(local_rates, problem))(visited[:: _CHUNK // 64]))
    rate = discounts.mean() if rate is None else rate
    if problem.horizon is None:
        rate = jnp.where(rate > 0, rate, 1.0)
        span = _LIFETIMES / rate
    else:
        rate = jnp.maximum(rate, divide(1.0, problem.horizon - problem.t0, 1.0))
        span = jnp.minimum(_LIFETIMES / rate, problem.horizon - problem.t0)
    pairs = jnp.clip(jnp.nan_to_num(span * stiffness.max()), _SAVES, _MOST_PAIRS).astype(np.int32)
    grid = TimeGrid.graded(span, 2 * pairs, _GROWTH)
    saves = np.arange(_SAVES + 1) * pairs // _SAVES

    # A component that keeps one sign may be undefined beyond 0.
    spread = visited.std(0)
    is_signed = (visited >= 0).all(0) | (visited <= 0).all(0)
    reach = jnp.where(spread > 0, spread, abs(starts) + (starts == 0))
    reach = jnp.where(is_signed & (spread > 0), jnp.minimum(reach, abs(starts)), reach)
    moved = (starts + jitter * reach).T
    simulation = Simulation(problem, grid, NoiseSource(key + np.uint32(1)), saves)
    states, is_usable = simulate_batch(simulation, moved, paths, Platen(), _observe)
    times = grid.elapsed(2 * saves)
    masses = -jnp.diff(jnp.exp(-rate * jnp.concatenate([times[:1], (times[1:] + times[:-1]) / 2])), append=0)
    totals = jnp.cumsum(masses[:, None] * is_usable, 0)
    chosen = states[(totals < levels * totals[-1]).sum(0), :, np.arange(_CHUNK)]
    return Nodes(jnp.where(totals[-1, :, None] > 0, chosen, starts), rate)


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, Array]:
    x = problem.confined(state.point(problem)).x
    return x, state.is_alive & jnp.isfinite(x.sum() + state.accrued + state.reward)
