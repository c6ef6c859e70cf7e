"""Chains that start around the posterior's peak: by NumPyro's NUTS, or by Metropolis where gradients cost too much."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro.infer import MCMC, NUTS

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress, no_progress, progress_bar
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.metropolis import metropolis
from sdeprob.inference.peak import Peak, Target, compiled_potential
from sdeprob.inference.unknowns import Unknowns

_MOST_DENSE = 12  # unknowns for which NUTS adapts a full mass matrix
_MOST_TREE_DEPTH = 8  # so a draw takes at most 255 gradients
_ACCEPTANCE = 0.85  # the rate of acceptance at which NUTS aims first
_CAUTIOUS_ACCEPTANCE = 0.98  # that of a second run, if the first diverged
_SCALE_WITHOUT_LAPLACE = 0.1  # the first guess of every posterior standard deviation, if hidden states are sampled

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
    if peak.target.avoids_gradients and peak.factor is not None:
        sampler = "Metropolis"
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
    """Runs the sampler that needs no gradients. Its first proposal needs the peak's Laplace approximation."""
    assert peak.factor is not None

    def potential(position: np.ndarray) -> float:
        return float(compiled_potential(peak.target, position, peak.steps)[0])

    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    moves = peak.target.likelihood.moves
    return metropolis(potential, peak.position, peak.factor, rng, *sizes, moves, report)


def _nuts(
    peak: Peak, key: jax.Array, sizes: ChainSizes, acceptance: float, report: OnProgress
) -> tuple[Positions, Statistics]:
    """Runs each chain in a thread."""

    def arguments(chain_key: jax.Array) -> tuple:
        return peak.target, peak.position, peak.factor, acceptance, chain_key, peak.steps, sizes.warmup, sizes.draws

    def run(chain_key: jax.Array) -> tuple[np.ndarray, Statistics]:
        return jax.device_get(_nuts_chain(*arguments(chain_key)))

    _nuts_chain.jitted.lower(*arguments(key)).compile()  # otherwise every thread would compile it
    results = []
    for result in in_threads(run, list(jax.random.split(key, sizes.chains))):
        results.append(result)
        report(1 / sizes.chains)
    return jax.tree.map(lambda *arrays: np.stack(arrays), *results)


@jit
def _constrained(unknowns: Unknowns, positions: Float[Array, "chain draw unknown"]) -> dict[str, jax.Array]:
    """Returns the posterior's variables at each position."""
    values, _ = jax.vmap(jax.vmap(unknowns.constrained))(positions)
    return values


@partial(jit, static_argnames=("steps", "warmup", "draws"))
def _nuts_chain(
    target: Target,
    peak: Float[jax.Array, " unknown"],
    factor: Float[jax.Array, "unknown unknown"] | None,
    acceptance: Float[jax.Array, ""],
    key: jax.Array,
    steps: int,
    warmup: int,
    draws: int,
) -> tuple[Float[jax.Array, "draw unknown"], dict[str, jax.Array]]:
    """Runs one chain, in the whitened coordinates in which Laplace's approximation is standard normal.

    There the identity is already a good mass matrix, so a short warm-up is enough. With no such approximation, `factor`
    is `None`, and the coordinates are only rescaled.
    """

    def position(white: jax.Array) -> jax.Array:
        if factor is None:
            return peak + _SCALE_WITHOUT_LAPLACE * white
        return peak + factor @ white

    @jax.jit
    def potential(white: jax.Array) -> jax.Array:
        return target.potential(position(white), steps)[0]

    kernel = NUTS(
        potential_fn=potential,
        dense_mass=len(peak) <= _MOST_DENSE,
        max_tree_depth=_MOST_TREE_DEPTH,
        target_accept_prob=acceptance,
    )
    start_key, chain_key = jax.random.split(key)
    # Chains start apart, so that R-hat can tell whether they mixed. One whose start is impossible starts at the peak.
    start = jax.random.normal(start_key, peak.shape)
    start = jnp.where(jnp.isfinite(potential(start)), start, 0)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(chain_key, init_params=start, extra_fields=("energy", "potential_energy"))
    fields = mcmc.get_extra_fields()
    statistics = {"diverging": fields["diverging"], "energy": fields["energy"], "lp": -fields["potential_energy"]}
    return jax.vmap(position)(mcmc.get_samples()), statistics
