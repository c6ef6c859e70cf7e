"""A sampled posterior, with its diagnostics and with what each of its draws predicts."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from sdeprob._runtime.arrays import Array, as_key
from sdeprob._runtime.threads import in_threads
from sdeprob.inference.likelihood import HIDDEN, Likelihood, OneStepPredictions
from sdeprob.inference.modes import find_peak, missed_mode_warning
from sdeprob.inference.peak import Peak, Target
from sdeprob.inference.sampling import Chains, ChainSizes, sample
from sdeprob.inference.series import SeriesLikelihood
from sdeprob.problem.problem import coefficients_in
from sdeprob.problem.tracing import Traced

_WORST_R_HAT = 1.05
_LEAST_EFFECTIVE_SHARE = 0.04  # of the draws; a smaller effective sample size warns
_ENOUGH_EFFECTIVE_DRAWS = 100  # an effective sample size that never warns, however many draws there are
_MOST_UNDEFINED_SHARE = 0.01  # of Metropolis' proposals, which have far heavier tails than the posterior
_MOST_NUMBERS = 2**26  # in an array that has a value for each draw and observation
_ROUNDING = 1e-14  # relative: draws that differ by no more are of a constant


class ObservedData(NamedTuple):
    """The data of a fit, arranged as ArviZ and the plots show them.

    Attributes:
        name: The name of the data's variable in ArviZ.
        dimension: The name of the axis along the rows.
        rows: The likelihood's index of each row that is shown, in the order shown.
        coords: The coordinates along that axis.
        columns: The names of the columns that are shown.
        column_indices: The index of each of those among the columns that the likelihood predicts.
        values: The data in those rows and columns.
        series_names: The names of the series, if they are a panel.
        endings: For a fit to exits, the name of each outcome. It is empty for a fit to series.
        last_times: For a fit to series, the time of each one's last row.
        unpredicted: The number of observations that are not among `rows`, because they only start a series.
    """

    name: str
    dimension: str
    rows: Int[np.ndarray, " row"]
    coords: dict[str, np.ndarray]
    columns: tuple[str, ...]
    column_indices: Int[np.ndarray, " column"]
    values: Float[np.ndarray, "row column"]
    series_names: tuple[Hashable, ...]
    endings: tuple[str, ...] = ()
    last_times: tuple[float, ...] = ()
    unpredicted: int = 0


@dataclasses.dataclass
class Posterior:
    """The draws of a fit, with the density that they came from, the data, and the warnings of the checks.

    A likelihood holds jaxprs, which cannot be pickled. So a pickle leaves them out, and `retraced` makes them again.
    """

    peak: Peak
    chains: Chains
    data: ObservedData
    warnings: list[str]
    retraced: Callable[[], Likelihood]

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"peak": _with_programs(self.peak, itertools.repeat(None), priors={})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with jax.enable_x64(True):
            likelihood = state["retraced"]()
        programs = (traced.program for traced in coefficients_in(likelihood))
        vars(self).update(state, peak=_with_programs(state["peak"], programs, likelihood.priors))

    @classmethod
    def sampled(
        cls,
        target: Target,
        retraced: Callable[[], Likelihood],
        data: ObservedData,
        key_data: Array,
        sizes: ChainSizes,
        progress: bool | None,
    ) -> "Posterior":
        """Finds the target's modes, runs chains from there, and checks that they mixed."""
        peak_key, sampling_key = jax.random.split(as_key(key_data))
        peak = find_peak(target, peak_key)
        chains = sample(peak, sampling_key, sizes, progress)
        # Sampled hidden states are no variables of the result. They remain in the positions, for the predictions.
        chains.params.pop(HIDDEN, None)
        missed = peak.warning
        if target.likelihood.samples_states:
            missed = missed_mode_warning(peak, chains.positions.reshape(-1, len(peak.position)), peak_key)
        return cls(peak, chains, data, _mixing_warnings(chains) + ([missed] if missed else []), retraced)

    @property
    def stride(self) -> int:
        """The thinning of the draws that get predictions, which bounds the memory that those take."""
        draw_count = self.chains.statistics["lp"].size
        return draw_count * self.data.values.size // _MOST_NUMBERS + 1

    @cached_property
    def predictions(self) -> OneStepPredictions:
        """The predictions of every `stride`th draw, with `[chain, draw]` first. The states are each series' last."""
        positions = self.chains.positions[:, :: self.stride]
        flat = self.predictions_at(positions.reshape(-1, positions.shape[-1]))
        return jax.tree.map(lambda array: array.reshape(positions.shape[:2] + array.shape[1:]), flat)

    def predictions_at(
        self, positions: Float[np.ndarray, "draw unknown"], *, last_states_only: bool = True
    ) -> OneStepPredictions:
        """Returns the predictions at each position, with the positions on a first axis.

        With `last_states_only`, the states are kept only for each series' last row, which is all that `Fit.current`
        needs. Each position's random draws are seeded by its index, so repeated calls agree.
        """
        likelihood = self.peak.target.likelihood
        kept_states: Array | slice = slice(None)
        if last_states_only and isinstance(likelihood, SeriesLikelihood):
            kept_states = np.roll(likelihood.series.is_first, -1)

        with jax.enable_x64(True):
            target = jax.device_put(self.peak.target)

            def predict(index: int) -> OneStepPredictions:
                result = jax.device_get(_predicted(target, positions[index], self.peak.steps, np.asarray(index)))
                return result._replace(scores=result.scores.astype(np.float32), states=result.states[kept_states])

            first = predict(0)  # this compiles the function, before threads share it
            others = in_threads(predict, range(1, len(positions)))
            return jax.tree.map(lambda *arrays: np.array(arrays), first, *others)

    def some_positions(self, count: int) -> Float[np.ndarray, "draw unknown"]:
        """Returns up to so many of the positions, evenly spaced over all the chains."""
        flat = self.chains.positions.reshape(-1, self.chains.positions.shape[-1])
        return flat[np.unique(np.linspace(0, len(flat) - 1, count).astype(int))]


def _with_programs(peak: Peak, programs: Iterator[Any], priors: dict[str, Any]) -> Peak:
    """Returns the peak with these priors, and these programs in its likelihood's traced functions, in order."""

    def replaced(node: object) -> object:
        return dataclasses.replace(node, program=next(programs)) if isinstance(node, Traced) else node

    likelihood = jax.tree.map(replaced, peak.target.likelihood, is_leaf=lambda node: isinstance(node, Traced))
    return peak._replace(target=Target(likelihood, dataclasses.replace(peak.target.unknowns, priors=priors)))


@eqx.filter_jit
def _predicted(target: Target, position: Float[Array, " unknown"], steps: int, seed: Array) -> OneStepPredictions:
    return target.likelihood.predicted(target.unknowns.params(position), steps, jax.random.key(seed))


def _varying_entries(variables: dict[str, np.ndarray]) -> dict[str, Float[np.ndarray, "chain draw entry"]]:
    """Returns the variables without the entries that are constant, as the diagonal of a correlation matrix is.

    If nothing varies, the sampler never moved, and all are kept so that this shows.
    """
    flat = {name: draws.reshape(*draws.shape[:2], -1).astype(float) for name, draws in variables.items()}
    varying = {}
    for name, draws in flat.items():
        is_constant = np.ptp(draws, axis=(0, 1)) <= _ROUNDING * np.abs(draws).max((0, 1))
        if not is_constant.all():
            varying[name] = draws[..., ~is_constant]
    return varying or flat


def _mixing_warnings(chains: Chains) -> list[str]:
    """Returns warnings of divergences, and of the variable with the worst R-hat or the fewest effective draws."""
    warnings = []
    total = chains.statistics["lp"].size
    divergences = chains.statistics["diverging"].sum()
    # Any divergence of NUTS may mean bias. For Metropolis the flag marks only a rejected proposal whose likelihood was
    # NaN, of which a few are expected.
    if divergences and chains.sampler == "NUTS":
        warnings.append(f"NUTS diverged in {divergences} draws, so the posterior may be biased: tighten the priors.")
    elif divergences > _MOST_UNDEFINED_SHARE * total:
        warnings.append(
            f"The likelihood was NaN at {divergences / total:.0%} of the proposals, so the posterior may be cut off: "
            "check that the priors allow only valid values."
        )

    r_hats = {}
    effective = {}
    with np.errstate(all="ignore"):  # a chain that never moved gives NaN, which counts as the worst value
        for name, draws in _varying_entries(chains.params).items():
            r_hats[name] = np.nan_to_num(split_gelman_rubin(draws), nan=np.inf).max()
            # NumPyro's estimate can be negative where successive draws are anticorrelated, which is not slow mixing.
            effective[name] = abs(np.nan_to_num(effective_sample_size(draws))).min()
    worst = max(r_hats, key=lambda name: r_hats[name])
    slowest = min(effective, key=lambda name: effective[name])
    if r_hats[worst] > _WORST_R_HAT:
        warnings.append(f"The chains disagree on {worst} (R-hat {r_hats[worst]:.2f}): raise warmup and draws.")
    elif effective[slowest] < min(_LEAST_EFFECTIVE_SHARE * total, _ENOUGH_EFFECTIVE_DRAWS):
        warnings.append(f"The chains mix slowly: {slowest} has {effective[slowest]:.0f} effective draws. Raise draws.")
    return warnings
