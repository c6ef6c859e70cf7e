"""The nodes of a solve on scattered states: draws from the discounted occupation measure of the starts.

That measure is `β ∫ exp(-β t) P(Xₜ ∈ ·) dt`, so a draw is the state of a path at an exponential time. Under it `β - L`
is coercive, which makes Galerkin's method stable.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt32

from sdeprob._runtime.arrays import Array, KeyData, divide, is_traced
from sdeprob._runtime.compiling import jit_linear_algebra
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import local_rates

_CHUNK = 1024  # paths at a time, so that other numbers of nodes compile nothing
_PROBED_STATES = 64  # at which the discount rate and the stiffness are read
_LIFETIMES = 5.0  # for which paths are followed; the measure has under 1% of its mass later than that
_SAVES = 24  # the times after the start at which a path may be taken
_STEP_GROWTH = 6.0  # the last step in time is this many times as long as the first
_MOST_PAIRS = 2048  # of steps, however stiff the drift is
_JITTER = 0.25  # of the spread of the states; a solution must hold around a start, to have a gradient there
_MOST_JITTER_SCORE = 3  # standard deviations, so that the jitter stays below the whole spread


class ScatteredNodes(NamedTuple):
    """The `states` at which a solve works, and the discount `rate` of the measure from which they are drawn."""

    states: Float[Array, "node d"]
    rate: Float[Array, ""]


class _PathInputs(NamedTuple):
    """What each path of a chunk is given.

    Attributes:
        starts: The start of the task from near which it begins.
        jitter: Its offset from that start, as a share of the spread of the states.
        levels: A uniform number, which chooses the time at which it is taken.
        numbers: The number that keys its noise.
    """

    starts: Float[Array, "*chunk path d"]
    jitter: Float[Array, "*chunk path d"]
    levels: Float[Array, "*chunk path"]
    numbers: UInt32[Array, "*chunk path"]


def sample_nodes(
    problem: FullProblem, starts: Float[Array, "start d"], count: int, key: KeyData, rate: Array | None = None
) -> ScatteredNodes:
    """Returns `count` nodes. Their measure has this discount `rate`, or by default the model's mean rate.

    A pilot chunk of paths shows the spread of the states, the discount and the stiffness, which the other chunks use.
    """
    dimension = starts.shape[1]
    # The axes are `[chunk, path]`, and the first chunk is the pilot. The starts take turns, in a shuffled order.
    shape = (1 + math.ceil(count / _CHUNK), _CHUNK)
    rng = np.random.default_rng(0)
    rows = np.resize(rng.permutation(len(starts)), shape)
    jitter = _JITTER * rng.standard_normal((*shape, dimension)).clip(-_MOST_JITTER_SCORE, _MOST_JITTER_SCORE)
    levels = rng.random(shape)
    numbers = np.arange(rows.size, dtype=np.uint32).reshape(shape)

    # The pilot has no jitter, since the spread that scales it is not known yet.
    pilot_inputs = _PathInputs(starts[rows[0]], 0 * jitter[0], levels[0], numbers[0])
    pilot = _sample_chunk(problem, pilot_inputs.starts, rate, key, pilot_inputs)

    sample_chunk = partial(_sample_chunk, problem, pilot.states, rate, key)
    inputs = _PathInputs(starts[rows[1:]], jitter[1:], levels[1:], numbers[1:])
    if is_traced(pilot):
        states, rates = jax.lax.map(sample_chunk, inputs)
    else:
        chunks = [sample_chunk(_PathInputs(*chunk)) for chunk in zip(*inputs, strict=True)]
        states = np.stack([chunk.states for chunk in chunks])
        rates = np.stack([chunk.rate for chunk in chunks])
    # All chunks read the rate at the same pilot states, so their rates are equal.
    return ScatteredNodes(states.reshape(-1, dimension)[:count], rates[0])


@jit_linear_algebra
def _sample_chunk(
    problem: FullProblem, visited: Float[Array, "path d"], rate: Array | None, key: KeyData, inputs: _PathInputs
) -> ScatteredNodes:
    """Returns one node from each path of a chunk. The `visited` states set the jitter's scale and the time grid.

    A node should be a path's state at an exponential time. All paths share one time grid, so each is saved at the start
    and at `_SAVES` later times, and one of its usable saves is drawn. The save that stands for the times from `a` to
    `b` has the weight `exp(-rate a) - exp(-rate b)`, and the last one has `b = ∞`. A path with no usable save gives its
    start, with no jitter.
    """
    # The exact solution does not depend on where the nodes are, so no gradient passes through them.
    problem, visited, rate, starts = jax.lax.stop_gradient((problem, visited, rate, inputs.starts))
    discounts, stiffness, _ = jax.vmap(partial(local_rates, problem))(visited[:: _CHUNK // _PROBED_STATES])
    rate, span = _rate_and_span(problem, jnp.nan_to_num(discounts).mean() if rate is None else rate)

    # There is a pair of steps for each time scale of the drift, and at least one between any two saves.
    wanted_pairs = jnp.nan_to_num(span * jnp.nan_to_num(stiffness).max())
    pairs = jnp.clip(wanted_pairs, _SAVES, _MOST_PAIRS).astype(np.int32)
    grid = TimeGrid.graded(span, 2 * pairs, _STEP_GROWTH)
    saved_pairs = np.arange(_SAVES + 1) * pairs // _SAVES

    jittered = starts + inputs.jitter * _jitter_scale(visited, starts)
    simulation = Simulation(problem, grid, NoiseSource(key + np.uint32(1)), saved_pairs)
    states, is_usable = simulate_batch(simulation, jittered.T, inputs.numbers, Platen(), _observe)

    # Each save stands for the times that are nearest to it. A path that has ended is taken at an earlier save.
    times = grid.elapsed(2 * saved_pairs)
    lower_edges = jnp.concatenate([times[:1], (times[1:] + times[:-1]) / 2])
    masses = -jnp.diff(jnp.exp(-rate * lower_edges), append=0)
    cumulative = jnp.cumsum(masses[:, None] * is_usable, 0)
    # This inverts each path's own CDF over the saves. `cumulative` has the axes `[save, path]`.
    chosen_saves = (cumulative < inputs.levels * cumulative[-1]).sum(0)
    # `states` has the axes `[save, d, path]`, and the result has `[path, d]`.
    chosen = states[chosen_saves, :, np.arange(_CHUNK)]
    has_a_usable_save = cumulative[-1, :, None] > 0
    return ScatteredNodes(jnp.where(has_a_usable_save, chosen, starts), rate)


def _rate_and_span(problem: FullProblem, discount_rate: Array) -> tuple[jax.Array, jax.Array]:
    """Returns the rate of the nodes' measure, which is positive, and the time for which paths are followed.

    With no horizon and no positive discount, the rate 1 is an arbitrary stand-in. With a horizon the rate is at least
    one over the time to it, so that most of the measure lies before the horizon.
    """
    if problem.horizon is None:
        rate = jnp.where(discount_rate > 0, discount_rate, 1.0)
        return rate, _LIFETIMES / rate
    duration = problem.horizon - problem.t0
    rate = jnp.maximum(discount_rate, divide(1.0, duration, 1.0))
    return rate, jnp.minimum(_LIFETIMES / rate, duration)


def _jitter_scale(visited: Float[Array, "path d"], starts: Float[Array, "path d"]) -> Float[jax.Array, "path d"]:
    """Returns the unit of each start's jitter: the spread of the visited states, component by component.

    A component with no spread takes the start's own size, or 1 if that is 0. `sample_nodes` keeps a jitter within 0.75
    of this unit, so with a unit of at most the start's size it cannot change a sign.
    """
    spread = visited.std(0)
    sizes = jnp.abs(starts)
    scale = jnp.where(spread > 0, spread, sizes + (starts == 0))
    # A component that keeps one sign may be undefined beyond 0, so its jitter must not take it there.
    keeps_its_sign = (visited >= 0).all(0) | (visited <= 0).all(0)
    return jnp.where(keeps_its_sign & (spread > 0), jnp.minimum(scale, sizes), scale)


def _observe(problem: FullProblem, state: PathState) -> tuple[Float[Array, " d"], Bool[Array, ""]]:
    """Returns a path's state, and whether it can be a node: the path is alive, and its state and rewards are finite."""
    x = problem.confined(state.point(problem)).x
    return x, state.is_alive & jnp.isfinite(x.sum() + state.accrued + state.reward)
