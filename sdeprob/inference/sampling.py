"""Chains from around the posterior's peak: by NumPyro's NUTS, or by Metropolis where gradients cost too much."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._runtime.progress import OnProgress, no_progress, progress_bar
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.metropolis import metropolis
from sdeprob.inference.peak import Peak, Target, evaluated
from sdeprob.inference.unknowns import Unknowns

_MOST_DENSE = 12  # unknowns
# that NUTS aims at: first, and again if it diverged
_ACCEPTANCE = 0.85
_CAUTIOUS = 0.98


class ChainSizes(NamedTuple):
    chains: int
    warmup: int
    draws: int


class Chains(NamedTuple):
    """Arrays have axes `[chain, draw]` first."""

    params: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]
    positions: np.ndarray
    sampler: str


def sample(peak: Peak, key: Array, sizes: ChainSizes, progress: bool | None) -> Chains:
    target = peak.target
    count = len(peak.position)
    is_costly = target.is_costly
    sampler, seconds = (
        ("Metropolis", 60.0) if is_costly else ("NUTS", 1e-4 * sizes.chains * sizes.draws * count * peak.steps)
    )
    with progress_bar(sampler, seconds, progress) as bar:
        if is_costly:
            assert peak.factor is not None

            def potential(position: np.ndarray) -> float:
                return float(evaluated(target, position, peak.steps)[0])

            rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
            positions, statistics = metropolis(
                potential, peak.position, peak.factor, rng, *sizes, target.likelihood.moves, bar.update
            )
        else:
            positions, statistics = _nuts(peak, key, sizes, _ACCEPTANCE, bar.update)
            if statistics["diverging"].any():
                positions, statistics = _nuts(peak, key, sizes, _CAUTIOUS, no_progress)
    return Chains(jax.device_get(_constrained(target.unknowns, positions)), statistics, positions, sampler)


def _nuts(peak: Peak, key: Array, sizes: ChainSizes, acceptance: float, report: OnProgress) -> tuple[np.ndarray, Any]:
    shared = (peak.target, peak.position, peak.factor, acceptance)
    static = (peak.steps, *sizes[1:])
    results = []
    _chain.lower(*shared, key, *static).compile()  # not in each thread
    for result in in_threads(
        lambda key: jax.device_get(_chain(*shared, key, *static)), list(jax.random.split(key, sizes.chains))
    ):
        results.append(result)
        report(1 / sizes.chains)
    return jax.tree.map(lambda *arrays: np.stack(arrays), *results)


@jit
def _constrained(unknowns: Unknowns, positions: Array) -> dict[str, Array]:
    return jax.vmap(jax.vmap(unknowns.constrained))(positions)[0]


@partial(jit, static_argnames=("steps", "warmup", "draws"))
def _chain(
    target: Target,
    peak: Array,
    factor: Array | None,
    acceptance: Array,
    key: Array,
    steps: int,
    warmup: int,
    draws: int,
) -> Any:
    """It moves in the coordinates in which Laplace's approximation is standard."""

    def position(white: Array) -> Array:
        return peak + (0.1 * white if factor is None else factor @ white)

    potential = jax.jit(lambda white: target.potential(position(white), steps)[0])
    kernel = NUTS(
        potential_fn=potential, dense_mass=len(peak) <= _MOST_DENSE, max_tree_depth=8, target_accept_prob=acceptance
    )
    first, rest = jax.random.split(key)
    start = jax.random.normal(first, peak.shape)
    start = jnp.where(jnp.isfinite(potential(start)), start, 0)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(rest, init_params=start, extra_fields=("energy", "potential_energy"))
    fields = mcmc.get_extra_fields()
    statistics = {"diverging": fields["diverging"], "energy": fields["energy"], "lp": -fields["potential_energy"]}
    return jax.vmap(position)(mcmc.get_samples()), statistics
