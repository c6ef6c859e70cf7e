"""Statistics of the joint draws of a return's parts, each with an error bar.

Where rewards are dicts, a part is the return from one key. All parts are simulated on the same paths.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from sdeprob.errors import warn
from sdeprob.laws.estimate import Estimate, Parts
from sdeprob.laws.statistics import CVaR, StandardDeviation, measured_tails

if TYPE_CHECKING:
    import pandas as pd

SCRAMBLES = 8  # independent scrambles of the Sobol points, to which Monte Carlo deals its paths in turn
_GROUPS = 32  # of paths, whose scatter gives a standard error; none of them mixes two scrambles
_STANDARD_ERRORS = 3.3  # in a bar: three, widened as Student's t is for so few groups
_FEWEST_TAIL_DRAWS = 2 * _GROUPS  # in a tail that is to be split among the parts
_LEAST_WEIGHT = 1e-300  # it is added to error bars that serve as weights, since they may all be 0


def parts_of(estimate: Estimate) -> Parts:
    """Returns the estimate's parts, or raises an error that says how to get some."""
    if estimate.parts is None:
        raise ValueError(
            "This result has no parts. They need rewards that are dicts, and evaluate_returns by sp.MonteCarlo, "
            "outside jit, vmap and grad, with no policy that reads accrued."
        )
    return estimate.parts


def covariance(estimate: Estimate) -> "pd.DataFrame":
    """Returns the covariance matrix of one law's parts, with each entry's error bar in `attrs["error"]`."""
    import pandas as pd

    parts = _parts_of_one_law("covariance", estimate)
    names = list(parts.names)
    matrix, bars = _with_error_bars(parts, _sample_covariance)
    variances, variance_bars = np.array([_variance(part) for part in parts.estimates]).T
    has_tails = [measured_tails(part.sample) is not None for part in parts.estimates]
    is_missed = has_tails & (variances - np.diag(matrix) > np.diag(bars))
    if is_missed.any():
        # The outcomes that the joint draws lack may move any covariance as far as Cauchy and Schwarz's bound allows.
        deviations = np.sqrt(np.where(is_missed, variances + variance_bars, np.diag(matrix + bars)))
        bars = np.where(is_missed | is_missed[:, None], np.outer(deviations, deviations) + abs(matrix), bars)
        matrix[is_missed, is_missed] = variances[is_missed]
        bars[is_missed, is_missed] = variance_bars[is_missed]
        if len(names) > 1:
            warn(
                f"The joint draws are too few to meet a rare outcome of the part {names[is_missed.argmax()]!r}. Its "
                "variance allows for that, but its covariances are only bounded: see attrs['error']."
            )
    table = pd.DataFrame(matrix, names, names)
    table.attrs["error"] = pd.DataFrame(bars, names, names).to_dict()
    return table


def contributions(estimate: Estimate, risk: CVaR) -> "pd.Series":
    """Returns Euler's allocation of one law's CVaR: the mean of each part, over the paths in the total's tail."""
    import pandas as pd

    if not isinstance(risk, CVaR):
        raise ValueError(f"risk must be an sp.CVaR, such as sp.CVaR(0.005); got {risk!r}.")
    parts = _parts_of_one_law("contributions", estimate)
    names = list(parts.names)
    count = np.asarray(parts.estimates[0].draws).shape[-1]
    if estimate.sample is not None and count * risk.alpha < _FEWEST_TAIL_DRAWS:
        raise ValueError(
            f"The parts have {count:,} draws, too few to split {risk}. Evaluate with target={risk} and "
            f"solver=sp.MonteCarlo(splitting=False). They never have more than about a million."
        )
    means, bars = _with_error_bars(parts, partial(_means_in_tail, risk=risk))
    # All that a part's measured tails add to its mean may lie in the total's tail.
    missed = np.abs([part.law.mean() - np.asarray(part.draws).mean() for part in parts.estimates])
    bars = bars + missed * [measured_tails(part.sample) is not None for part in parts.estimates] / risk.alpha

    # The total's law may have more draws than the parts, and so a slightly different CVaR. The contributions are made
    # to sum to it, and the least certain parts take most of the difference.
    difference = risk._of(estimate.law) - means.sum()
    weights = bars + _LEAST_WEIGHT
    corrections = difference * weights / weights.sum()
    table = pd.Series(means + corrections, names, name="contribution")
    table.attrs["error"] = dict(zip(names, (bars + abs(corrections)).tolist(), strict=True))
    return table


def _parts_of_one_law(method: str, estimate: Estimate) -> Parts:
    """Returns the estimate's parts. For a batch it raises an error, which names the `method` that the user called."""
    if estimate.shape:
        raise ValueError(f"{method} needs one law, and this is a batch of shape {estimate.shape}: index it.")
    return parts_of(estimate)


def _variance(part: Estimate) -> tuple[float, float]:
    """Returns the variance of a part's own law, and its error bar."""
    deviation = float(StandardDeviation()._of(part.law))
    bar = float(StandardDeviation()._error_bar(part.law, part.bias, part.sample))
    return deviation**2, (deviation + bar) ** 2 - deviation**2


def _sample_covariance(draws: Float[np.ndarray, "part draw"]) -> Float[np.ndarray, "part part"]:
    """Returns the unbiased sample covariance, or zeros if there is only one draw."""
    ddof = 1 if draws.shape[-1] > 1 else 0
    return np.atleast_2d(np.cov(draws, ddof=ddof))


def _means_in_tail(draws: Float[np.ndarray, "part draw"], risk: CVaR) -> Float[np.ndarray, " part"]:
    """Returns the mean of each part over the worst share `risk.alpha` of the paths, as ranked by their totals.

    The tail holds exactly `alpha` of the weight, so these means add up to the CVaR of the totals.
    """
    totals = draws.sum(0) if risk.tail == "lower" else -draws.sum(0)
    threshold = np.quantile(totals, risk.alpha, method="inverted_cdf")
    is_beyond = totals < threshold
    is_tied = totals == threshold
    # The paths that tie at the threshold share equally what is left of the tail's weight.
    remaining_weight = risk.alpha * len(totals) - is_beyond.sum()
    weights = is_beyond + is_tied * remaining_weight / is_tied.sum()
    return draws @ weights / weights.sum()


def _with_error_bars(parts: Parts, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a statistic of the parts' draws, which it takes in the shape `(part, draw)`, and its error bars.

    A bar is three standard errors, from the scatter among groups of paths, plus the change that doubling the time step
    makes.

    A change that is NaN, as when coarse paths diverged, gives an infinite bar.
    """
    draws = np.array([part.draws for part in parts.estimates])
    group_count = min(_GROUPS, draws.shape[-1])
    by_group = np.array([statistic(group) for group in _grouped(draws, group_count)])
    sampling_error = _STANDARD_ERRORS * by_group.std(0) / max(group_count - 1, 1) ** 0.5

    coarse_draws = np.asarray(parts.coarse)
    fine_draws = draws[:, : coarse_draws.shape[-1]]  # these are on the same paths
    bias = np.nan_to_num(abs(statistic(coarse_draws) - statistic(fine_draws)), nan=np.inf)
    return statistic(draws), sampling_error + bias


def _grouped(draws: Float[np.ndarray, "part draw"], count: int) -> list[np.ndarray]:
    """Splits the paths into at most `count` groups, each of which is a run of consecutive points of one scramble.

    Path `i` belongs to the scramble `i % SCRAMBLES`. A run of consecutive Sobol points covers the space evenly, but
    every second or fourth point does not, so groups that were dealt in turn would scatter far too much.
    """
    scrambles = min(count, SCRAMBLES)
    groups = []
    for scramble in range(scrambles):
        groups += np.array_split(draws[:, scramble::scrambles], count // scrambles, axis=-1)
    return groups
