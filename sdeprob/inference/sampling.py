"""Chains that start around the posterior's peak: by NumPyro's NUTS, or by Metropolis.

Metropolis serves where gradients cost too much, and where there are several modes, between which NUTS cannot move.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress, no_progress, progress_bar
from sdeprob._runtime.threads import in_threads, stop_if_abandoned
from sdeprob.inference.metropolis import metropolis
from sdeprob.inference.peak import Peak, Target, compiled_potential
from sdeprob.inference.unknowns import Unknowns

_MOST_DENSE = 12  # unknowns for which NUTS adapts a full mass matrix
_MOST_TREE_DEPTH = 8  # so a draw takes at most 255 gradients
_ACCEPTANCE = 0.85  # the rate of acceptance at which NUTS aims first
_CAUTIOUS_ACCEPTANCE = 0.98  # that of a second run, if the first diverged
_SCALE_WITHOUT_LAPLACE = 0.1  # the first guess of every posterior standard deviation, if hidden states are sampled
_MOVES_BETWEEN_MODES = 4  # the fewest for each draw, since the modes' shares need many jumps
_WANTED_EFFECTIVE_SHARE = 0.2  # of the draws; by default it gives a share within about 0.025
_MORE_MOVES = 8  # times as many are made in a second run, which a curved mode needs

# Compiled code cannot be interrupted, so a chain runs in short calls, and may be abandoned between two.
_CALL_SECONDS = 0.1  # a call that took less is followed by one with twice the draws
_MOST_DRAWS_IN_A_CALL = 64

# These guesses of the time only decide whether a progress bar is shown.
_METROPOLIS_SECONDS = 60.0
_NUTS_SECONDS = 1e-4  # for each draw, unknown and step of the likelihood

Positions = Float[np.ndarray, "chain draw unknown"]
Statistics = dict[str, np.ndarray]  # of each draw, under ArviZ's names


class ChainSizes(NamedTuple):
    """The number of chains, and the numbers of draws with which each adapts and which each then keeps."""

    chains: int
    warmup: int
    draws: int


class Chains(NamedTuple):
    """A sampler's draws. Every array has the axes `[chain, draw]` first."""

    params: dict[str, np.ndarray]  # the posterior's variables
    statistics: Statistics
    positions: Positions
    sampler: str  # its name


def sample(peak: Peak, key: jax.Array, sizes: ChainSizes, progress: bool | None) -> Chains:
    """Samples the posterior, with a progress bar. If NUTS diverges, it runs once more with shorter steps."""
    # Metropolis' first proposal is Laplace's approximation, which hidden states do not have.
    if len(peak.modes) > 1 or (peak.target.avoids_gradients and peak.modes):
        sampler = "Metropolis" if len(peak.modes) == 1 else f"Metropolis between {len(peak.modes)} modes"
        with progress_bar(sampler, _METROPOLIS_SECONDS, progress) as bar:
            positions, statistics = _metropolis(peak, key, sizes, bar.update)
    else:
        sampler = "NUTS"
        seconds = _NUTS_SECONDS * sizes.chains * sizes.draws * len(peak.position) * peak.steps
        with progress_bar(sampler, seconds, progress) as bar:
            positions, statistics = _nuts(peak, key, sizes, _ACCEPTANCE, bar.update)
            if statistics["diverging"].any():
                positions, statistics = _nuts(peak, key, sizes, _CAUTIOUS_ACCEPTANCE, no_progress)
    params = jax.device_get(_constrained(peak.target.unknowns, positions))
    return Chains(params, statistics, positions, sampler)


def _metropolis(peak: Peak, key: jax.Array, sizes: ChainSizes, report: OnProgress) -> tuple[Positions, Statistics]:
    """Runs the sampler that needs no gradients. If it moves slowly between modes, it runs once more with more moves."""
    target = jax.device_put(peak.target)

    def potential(position: np.ndarray) -> float:
        return float(compiled_potential(target, position, peak.steps)[0])

    potential(peak.position)  # this compiles it, before threads share it
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    moves = max(target.likelihood.moves, _MOVES_BETWEEN_MODES if len(peak.modes) > 1 else 0)
    positions, statistics = metropolis(potential, peak.modes, rng, *sizes, moves, report)
    if len(peak.modes) > 1 and _has_mixed_slowly(positions):
        return metropolis(potential, peak.modes, rng, *sizes, _MORE_MOVES * moves, no_progress)
    return positions, statistics


def _has_mixed_slowly(positions: Positions) -> bool:
    with np.errstate(all="ignore"):  # a chain that never moved gives NaN
        effective = np.abs(np.nan_to_num(effective_sample_size(positions))).min()
    return bool(effective < _WANTED_EFFECTIVE_SHARE * positions[..., 0].size)


def _nuts(
    peak: Peak, key: jax.Array, sizes: ChainSizes, acceptance: float, report: OnProgress
) -> tuple[Positions, Statistics]:
    """Runs each chain in a thread. The draws do not depend on how a chain is divided into calls."""
    fixed = jax.device_put((peak.target, peak.position, peak.factor, np.asarray(acceptance)))
    total = sizes.warmup + sizes.draws

    def run(state: HMCState) -> tuple[np.ndarray, Statistics]:
        calls = []
        done = 0
        count = 1
        while done < total:
            stop_if_abandoned()
            count = min(count, total - done)
            began = time.perf_counter()
            state, draws = _nuts_draws(*fixed, state, np.asarray(count), peak.steps, sizes.warmup)
            calls.append(jax.tree.map(lambda array, count=count: array[:count], jax.device_get(draws)))
            done += count
            report(count / total / sizes.chains)
            is_short = time.perf_counter() - began < _CALL_SECONDS
            count = min(2 * count, _MOST_DRAWS_IN_A_CALL) if is_short else max(count // 2, 1)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[sizes.warmup :], *calls)

    states = [_first_state(peak.position, chain_key, sizes.warmup) for chain_key in jax.random.split(key, sizes.chains)]
    _nuts_draws(*fixed, states[0], np.asarray(0), peak.steps, sizes.warmup)  # otherwise every thread would compile it
    return jax.tree.map(lambda *arrays: np.stack(arrays), *in_threads(run, states))


@jit
def _constrained(unknowns: Unknowns, positions: Float[Array, "chain draw unknown"]) -> dict[str, jax.Array]:
    """Returns the posterior's variables at each position."""
    return jax.vmap(jax.vmap(unknowns.constrained))(positions)


def _kernel(potential: Callable[[jax.Array], jax.Array], size: int, acceptance: Array | float) -> NUTS:
    return NUTS(
        potential_fn=potential,
        dense_mass=size <= _MOST_DENSE,
        max_tree_depth=_MOST_TREE_DEPTH,
        target_accept_prob=acceptance,
    )


@partial(jit, static_argnames="warmup")
def _first_state(peak: Float[jax.Array, " unknown"], key: jax.Array, warmup: int) -> HMCState:
    """Returns a chain's state before its first draw. `_nuts_draws` fills in the potential and its gradient."""
    start_key, chain_key = jax.random.split(key)
    # Chains start apart, so that R-hat can tell whether they mixed.
    start = jax.random.normal(start_key, peak.shape)
    state = _kernel(jnp.sum, len(peak), _ACCEPTANCE).init(chain_key, warmup, start)
    return _strongly_typed(state)


def _strongly_typed(state: HMCState) -> HMCState:
    """Returns the state with no weak types, which would change between two calls and so compile a second program."""
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.asarray(array).dtype), state)


@partial(jit, static_argnames=("steps", "warmup"))
def _nuts_draws(
    target: Target,
    peak: Float[jax.Array, " unknown"],
    factor: Float[jax.Array, "unknown unknown"] | None,
    acceptance: Float[jax.Array, ""],
    state: HMCState,
    count: jax.Array,
    steps: int,
    warmup: int,
) -> tuple[HMCState, tuple[Float[jax.Array, "draw unknown"], dict[str, jax.Array]]]:
    """Advances one chain by `count` draws, and returns them at the start of arrays of `_MOST_DRAWS_IN_A_CALL`.

    It runs in the whitened coordinates in which Laplace's approximation is standard normal. There the identity is
    already a good mass matrix, so a short warm-up is enough. With no such approximation, `factor` is `None`, and the
    coordinates are only rescaled.
    """

    def position(white: jax.Array) -> jax.Array:
        if factor is None:
            return peak + _SCALE_WITHOUT_LAPLACE * white
        return peak + factor @ white

    @jax.jit
    def potential(white: jax.Array) -> jax.Array:
        return target.potential(position(white), steps)[0]

    def try_a_start(tried: tuple[jax.Array, HMCState]) -> tuple[jax.Array, HMCState]:
        attempt, state = tried
        start = jnp.where(attempt == 0, state.z, 0)  # a chain whose own start is impossible starts at the peak
        value, gradient = jax.value_and_grad(potential)(start)
        return attempt + 1, state._replace(z=start, potential_energy=value, z_grad=gradient)

    def lacks_a_start(tried: tuple[jax.Array, HMCState]) -> jax.Array:
        attempt, state = tried
        return (state.i == 0) & ((attempt == 0) | ((attempt == 1) & ~jnp.isfinite(state.potential_energy)))

    def record(state: HMCState) -> tuple[jax.Array, dict[str, jax.Array]]:
        return position(state.z), {"diverging": state.diverging, "energy": state.energy, "lp": -state.potential_energy}

    def draw(index: jax.Array, so_far: tuple[HMCState, Any]) -> tuple[HMCState, Any]:
        state = kernel.sample(so_far[0], (), {})
        return state, jax.tree.map(lambda array, entry: array.at[index].set(entry), so_far[1], record(state))

    kernel = _kernel(potential, len(peak), acceptance)
    kernel.init(state.rng_key, warmup, state.z)  # NumPyro sets up the kernel's adaptation here
    _, state = jax.lax.while_loop(lacks_a_start, try_a_start, (jnp.zeros((), int), state))
    blank = jax.tree.map(lambda entry: jnp.zeros((_MOST_DRAWS_IN_A_CALL, *entry.shape), entry.dtype), record(state))
    state, draws = jax.lax.fori_loop(0, count, draw, (state, blank))
    return _strongly_typed(state), draws
