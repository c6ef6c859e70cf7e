"""The nodes of a solve on scattered states: draws from the discounted occupation measure of the starts.

That measure is `β ∫ exp(-β t) P(Xₜ ∈ ·) dt`, so a draw is the state of a path at an exponential time. Under it `β - L`
is coercive, which makes Galerkin's method stable.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array, KeyData, divide, is_staging, is_traced, namespace
from sdeprob._runtime.host_or_compiled import held_constant
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation, simulate_batch
from sdeprob.simulation.noise import NoiseSource
from sdeprob.simulation.runs import SavedResults, simulate_all
from sdeprob.simulation.scheme import Platen
from sdeprob.simulation.state import PathState
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.simulation.time_scales import rates_over

_PILOT_PATHS = 1024
_PROBED_STATES = 64  # at which the discount rate and the stiffness are read
_LIFETIMES = 5.0  # for which paths are followed; the measure has under 1% of its mass later than that
_SAVES = 16  # the times after the start at which a path is observed
_SAVE_GRADING = 1.5  # the power by which those crowd towards the start, which a stiff drift soon leaves
_STEP_GROWTH = 6.0  # the last step in time is this many times as long as the first
_PAIRS_PER_TIME_SCALE = 1.5  # of the drift
_FEWEST_PAIRS = 32  # of steps
_MOST_PAIRS = 2048  # however stiff the drift is
_JITTER = 0.25  # of the spread of the states; a solution must hold around a start, to have a gradient there
_MOST_JITTER_SCORE = 3  # standard deviations, so that the jitter stays below the whole spread


class ScatteredNodes(NamedTuple):
    """The `states` at which a solve works.

    Attributes:
        rate: The discount rate of the measure from which they are drawn.
        stiffness: The fastest rate of the drift among them.
        lifetime: The mean life of a path, discounted at that rate.
    """

    states: Float[Array, "node d"]
    rate: Float[Array, ""]
    stiffness: Float[Array, ""]
    lifetime: Float[Array, ""]


class Visits(NamedTuple):
    """Some paths at a few times.

    Attributes:
        elapsed: Those times, since the start.
        accrued: The discounted rewards so far.
        is_usable: Whether the path is alive, and its state and its rewards are finite.
    """

    elapsed: Float[Array, " save"]
    states: Float[Array, "save path d"]
    discounts: Float[Array, "save path"]
    accrued: Float[Array, "save path"]
    is_usable: Bool[Array, "save path"]


def sample_nodes(
    problem: FullProblem, starts: Float[Array, "start d"], count: int, key: KeyData, rate: Array | None = None
) -> ScatteredNodes:
    """Returns `count` nodes. Their measure has this discount `rate`, or by default the model's mean rate.

    Some pilot paths show the spread of the states, the discount and the stiffness, which the other paths use.
    """
    # The exact solution does not depend on where the nodes are, so no gradient passes through them.
    problem, starts, rate = held_constant((problem, starts, rate))
    rng = np.random.default_rng(0)
    turns = rng.permutation(len(starts))
    pilot_starts = starts[np.resize(turns, _PILOT_PATHS)]
    pilot = _drawn_nodes(problem, pilot_starts, pilot_starts, rate, key + np.uint32(1), rng)

    starts = starts[np.resize(turns, count)]
    jitter = _JITTER * rng.standard_normal(starts.shape).clip(-_MOST_JITTER_SCORE, _MOST_JITTER_SCORE)
    jittered = starts + jitter * _jitter_scale(pilot.states, starts)
    return _drawn_nodes(problem, jittered, pilot.states, rate, key + np.uint32(2), rng, fallback=starts)


def visits(problem: FullProblem, starts: Float[Array, "path d"], rate: Array, stiffness: Array, key: KeyData) -> Visits:
    """Follows an independent path from each start, until the horizon or until this rate has left nothing of it."""
    grid = _time_grid(problem, rate, stiffness)
    saved_pairs = namespace(grid).ceil(grid.pairs * np.linspace(0, 1, _SAVES + 1) ** _SAVE_GRADING).astype(np.int32)
    return _visits_after(saved_pairs, problem, grid, starts, key)


def visits_at_random_times(
    problem: FullProblem,
    starts: Float[np.ndarray, "path d"],
    nodes: ScatteredNodes,
    levels: Float[np.ndarray, " save"],
    key: KeyData,
) -> tuple[Visits, Float[np.ndarray, " save"]]:
    """Returns the paths at these rising `levels` of an exponential time, and the duration that each visit stands for.

    If the levels are uniform, the sum of a function over the visits, times those durations, is on average its integral
    over time. The fixed times of `visits` give a biased sum, since they can pass over a quick decay or an oscillation.
    """
    grid = _time_grid(problem, nodes.rate, nodes.stiffness)
    times = np.asarray(grid.elapsed(2 * np.arange(int(grid.pairs) + 1)))
    trapezoid_weights = np.convolve(np.diff(times), [0.5, 0.5])
    densities = np.exp(-nodes.rate * times)
    densities /= trapezoid_weights @ densities
    saved_pairs = np.searchsorted(np.cumsum(trapezoid_weights * densities)[:-1], levels).astype(np.int32)
    # Repeating the last save takes no further step, and lets these paths share the compiled code of `visits`.
    padded = np.pad(saved_pairs, (0, _SAVES + 1 - len(levels)), "edge")
    seen = Visits(*(array[: len(levels)] for array in _visits_after(padded, problem, grid, starts, key)))
    return seen, 1 / (len(levels) * densities[saved_pairs])


def _time_grid(problem: FullProblem, rate: Array, stiffness: Array) -> TimeGrid:
    """Returns steps that resolve this `stiffness`, up to the horizon or until this rate has left nothing of a path."""
    xp = namespace(problem.horizon, problem.t0, rate, stiffness)
    span = _LIFETIMES / rate if problem.horizon is None else xp.minimum(_LIFETIMES / rate, problem.horizon - problem.t0)
    pairs = xp.clip(_PAIRS_PER_TIME_SCALE * span * stiffness, _FEWEST_PAIRS, _MOST_PAIRS).astype(np.int32)
    return TimeGrid.graded(span, 2 * pairs, _STEP_GROWTH)


def _visits_after(
    saved_pairs: Int[Array, " save"], problem: FullProblem, grid: TimeGrid, starts: Float[Array, "path d"], key: KeyData
) -> Visits:
    """Returns an independent path from each start, after so many pairs of steps."""
    simulation = Simulation(problem, grid, NoiseSource(key), saved_pairs)
    if is_staging() or is_traced(simulation, starts):
        observed = simulate_batch(simulation, starts.T, np.arange(len(starts), dtype=np.uint32), Platen(), _observe)
    else:
        by_start = simulate_all(simulation, starts, range(1), Platen(), _observe, _always, shares_noise=False)
        observed = [array[..., 0] for array in by_start]
    states, discounts, accrued, is_usable = observed
    return Visits(grid.elapsed(2 * saved_pairs), states.swapaxes(1, 2), discounts, accrued, is_usable)


def _drawn_nodes(
    problem: FullProblem,
    starts: Float[Array, "path d"],
    visited: Float[Array, "other d"],
    rate: Array | None,
    key: KeyData,
    rng: np.random.Generator,
    fallback: Float[Array, "path d"] | None = None,
) -> ScatteredNodes:
    """Returns one node from a path from each start. The `visited` states set the time grid.

    A node should be a path's state at an exponential time. All paths share one time grid, so one of a path's usable
    saves is drawn. The save that stands for the times from `a` to `b` has the weight `exp(-rate a) - exp(-rate b)`, and
    the last one has `b = ∞`. A path with no usable save gives its `fallback`, which by default is its start.
    """
    discount_rates, drift_rates, _ = rates_over(problem, visited[:: _PILOT_PATHS // _PROBED_STATES])
    rate = _positive_rate(problem, discount_rates.mean() if rate is None else rate)
    stiffness = drift_rates.max()
    times, states, _, _, is_usable = visits(problem, starts, rate, stiffness, key)

    xp = namespace(states, times)
    lower_edges = xp.concatenate([times[:1], (times[1:] + times[:-1]) / 2])
    masses = -xp.diff(xp.exp(-rate * lower_edges), append=0)
    cumulative = xp.cumsum(masses[:, None] * is_usable, 0)
    # This inverts each path's own CDF over the saves. `cumulative` has the axes `[save, path]`.
    chosen_saves = (cumulative < rng.random(len(starts)) * cumulative[-1]).sum(0)
    chosen = states[chosen_saves, np.arange(len(starts))]
    chosen = xp.where(cumulative[-1, :, None] > 0, chosen, starts if fallback is None else fallback)
    return ScatteredNodes(chosen, rate, stiffness, lifetime=cumulative[-1].mean() / rate)


def _positive_rate(problem: FullProblem, discount_rate: Array) -> Array:
    """Returns the rate of the nodes' measure.

    With no horizon and no positive discount, the rate 1 is an arbitrary stand-in. With a horizon the rate is at least
    one over the time to it, so that most of the measure lies before the horizon.
    """
    xp = namespace(problem.horizon, problem.t0, discount_rate)
    if problem.horizon is None:
        return xp.where(discount_rate > 0, discount_rate, 1.0)
    return xp.maximum(discount_rate, divide(1.0, problem.horizon - problem.t0, 1.0))


def _jitter_scale(visited: Float[Array, "other d"], starts: Float[Array, "path d"]) -> Float[Array, "path d"]:
    """Returns the unit of each start's jitter: the spread of the visited states, component by component.

    A component with no spread takes the start's own size, or 1 if that is 0. `sample_nodes` keeps a jitter within 0.75
    of this unit, so with a unit of at most the start's size it cannot change a sign.
    """
    xp = namespace(visited, starts)
    spread = visited.std(0)
    sizes = xp.abs(starts)
    scale = xp.where(spread > 0, spread, sizes + (starts == 0))
    # A component that keeps one sign may be undefined beyond 0, so its jitter must not take it there.
    keeps_its_sign = (visited >= 0).all(0) | (visited <= 0).all(0)
    return xp.where(keeps_its_sign & (spread > 0), xp.minimum(scale, sizes), scale)


def _observe(problem: FullProblem, state: PathState) -> tuple[Array, Array, Array, Array]:
    point = problem.confined(state.point(problem))
    is_usable = state.is_alive & jnp.isfinite(point.x.sum() + state.accrued + state.reward)
    return point.x, jnp.asarray(point.discount), state.accrued, is_usable


def _always(saved: SavedResults) -> Any:
    return saved.always
