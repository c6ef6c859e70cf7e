"""A sampled posterior, with what each of its draws predicts."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.complete import HIDDEN
from sdeprob.inference.likelihood import Predicted
from sdeprob.inference.peak import Peak, Target, find_peak
from sdeprob.inference.sampling import Chains, ChainSizes, sample

# the last is a share of the draws
_WORST_R_HAT = 1.05
_LEAST_EFFECTIVE = 0.04
_MOST_UNDEFINED = 0.01  # of proposals, which have far heavier tails than the posterior
_MOST_NUMBERS = 2**26  # in a group that has a value for each draw and observation


class Table(NamedTuple):
    """The data, as ArviZ is to show it."""

    name: str
    dimension: str
    rows: np.ndarray  # of the likelihood, in the order shown
    coords: dict[str, np.ndarray]  # along the dimension
    columns: tuple[str, ...]
    places: np.ndarray  # of those columns, among the likelihood's
    values: np.ndarray  # [row, column]
    series: tuple[Any, ...]  # the names of a panel's
    endings: tuple[str, ...] = ()  # for exits: the name of each outcome
    last_times: Any = None  # of each series


@dataclasses.dataclass
class Posterior:
    peak: Peak
    chains: Chains
    table: Table
    warnings: list[str]

    @classmethod
    def of(cls, target: Target, table: Table, key_data: Array, sizes: ChainSizes, progress: bool | None) -> "Posterior":
        first, second = jax.random.split(as_key(key_data))
        chains = sample(peak := find_peak(target, first), second, sizes, progress)
        chains.params.pop(HIDDEN, None)
        return cls(peak, chains, table, _mixing_warnings(chains))

    @property
    def stride(self) -> int:
        """Between the draws that are kept beside their predictions."""
        return self.chains.statistics["lp"].size * self.table.values.size // _MOST_NUMBERS + 1

    @cached_property
    def predicted(self) -> Predicted:
        """With the axes `[chain, draw]` first. Of the states it keeps each series' last."""
        positions = self.chains.positions[:, :: self.stride]
        found = self.at(positions.reshape(-1, positions.shape[-1]))
        return jax.tree.map(lambda array: array.reshape(positions.shape[:2] + array.shape[1:]), found)

    def at(self, positions: np.ndarray, *, lasts_only: bool = True) -> Predicted:
        series = getattr(self.peak.target.likelihood, "series", None)
        lasts = np.roll(series.is_first, -1) if series and lasts_only else np.s_[:]

        def one(at: int) -> Predicted:
            found = jax.device_get(_predicted(target, positions[at], self.peak.steps, np.asarray(at)))
            return found._replace(scores=found.scores.astype(np.float32), states=found.states[lasts])

        with jax.enable_x64(True):
            target = jax.device_put(self.peak.target)
            return jax.tree.map(lambda *arrays: np.array(arrays), one(0), *in_threads(one, range(1, len(positions))))

    def some_positions(self, count: int) -> np.ndarray:
        flat = self.chains.positions.reshape(-1, self.chains.positions.shape[-1])
        return flat[np.unique(np.linspace(0, len(flat) - 1, count).astype(int))]


@eqx.filter_jit
def _predicted(target: Target, position: Array, steps: int, number: Array) -> Predicted:
    return target.likelihood.predicted(target.params(position), steps, jax.random.key(number))


def _mixing_warnings(chains: Chains) -> list[str]:
    warnings = []
    total = chains.statistics["lp"].size
    count = chains.statistics["diverging"].sum()
    if count and chains.sampler == "NUTS":
        warnings.append(f"NUTS diverged in {count} draws, so the posterior may be biased: tighten the priors.")
    elif count > _MOST_UNDEFINED * total:
        warnings.append(
            f"The likelihood was NaN at {count / total:.0%} of the proposals, so the posterior may be cut off: "
            "check that the priors allow only valid values."
        )
    with np.errstate(all="ignore"):
        r_hats = {name: np.nan_to_num(split_gelman_rubin(one), nan=np.inf).max() for name, one in chains.params.items()}
        sizes = {name: abs(np.nan_to_num(effective_sample_size(one))).min() for name, one in chains.params.items()}
    worst = max(r_hats, key=r_hats.__getitem__)
    fewest = min(sizes, key=sizes.__getitem__)
    if r_hats[worst] > _WORST_R_HAT:
        warnings.append(f"The chains disagree on {worst} (R-hat {r_hats[worst]:.2f}): raise warmup and draws.")
    elif sizes[fewest] < min(_LEAST_EFFECTIVE * total, 100):
        warnings.append(f"The chains mix slowly: {fewest} has {sizes[fewest]:.0f} effective draws. Raise draws.")
    return warnings
