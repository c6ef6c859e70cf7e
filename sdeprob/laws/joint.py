"""Statistics of the parts' joint draws, each with an error bar."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sdeprob.laws.estimate import Estimate, Parts
from sdeprob.laws.statistics import CVaR

if TYPE_CHECKING:
    import pandas as pd

_GROUPS = 32  # of paths, none of which mixes two scrambles
_FEWEST = 2 * _GROUPS  # draws in a tail that is to be split


def parts_of(estimate: Estimate) -> Parts:
    if estimate.parts is None:
        raise ValueError(
            "This result has no parts. They need rewards that are dicts, and evaluate_returns by sp.MonteCarlo, "
            "outside jit, vmap and grad, with no policy that reads accrued."
        )
    return estimate.parts


def covariance(estimate: Estimate) -> "pd.DataFrame":
    import pandas as pd

    names = _names("covariance", estimate)
    value, bar = _with_bar(parts_of(estimate), lambda draws: np.atleast_2d(np.cov(draws, ddof=draws.shape[-1] > 1)))
    table = pd.DataFrame(value, names, names)
    table.attrs["error"] = pd.DataFrame(bar, names, names).to_dict()
    return table


def contributions(estimate: Estimate, risk: CVaR) -> "pd.Series":
    """Euler's allocation: the mean of each part, over the paths that are in the total's tail."""
    import pandas as pd

    if not isinstance(risk, CVaR):
        raise ValueError(f"risk must be an sp.CVaR, such as sp.CVaR(0.005); got {risk!r}.")
    names = _names("contributions", estimate)
    parts = parts_of(estimate)
    count = np.asarray(parts.estimates[0].draws).shape[-1]
    if estimate.sample and count * risk.alpha < _FEWEST:
        raise ValueError(
            f"The parts have {count:,} draws, too few to split {risk}. Evaluate with target={risk} and "
            f"solver=sp.MonteCarlo(splitting=False). They never have more than about a million."
        )

    def shares(draws: np.ndarray) -> np.ndarray:
        total = draws.sum(0) * (1 if risk.tail == "lower" else -1)
        edge = np.quantile(total, risk.alpha, method="inverted_cdf")
        # paths that tie at the edge share what is left
        is_inside = total < edge
        is_tied = total == edge
        weights = is_inside + is_tied * (risk.alpha * len(total) - is_inside.sum()) / is_tied.sum()
        return draws @ weights / weights.sum()

    value, bar = _with_bar(parts, shares)
    # The total's law may have more draws than the parts. The least certain parts take most of the difference.
    correction = (risk._of(estimate.law) - value.sum()) * (bar + 1e-300) / (bar + 1e-300).sum()
    table = pd.Series(value + correction, names, name="contribution")
    table.attrs["error"] = dict(zip(names, (bar + abs(correction)).tolist(), strict=True))
    return table


def _names(method: str, estimate: Estimate) -> list[str]:
    if estimate.shape:
        raise ValueError(f"{method} needs one law, and this is a batch of shape {estimate.shape}: index it.")
    return list(parts_of(estimate).names)


def _with_bar(parts: Parts, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Three standard errors, from groups of paths, plus the change that coarse steps make."""
    draws = np.array([one.draws for one in parts.estimates])
    count = min(_GROUPS, draws.shape[-1])
    studied = parts.coarse.shape[-1]
    groups = np.array([statistic(one) for one in _grouped(draws, count)])
    bias = np.nan_to_num(abs(statistic(parts.coarse) - statistic(draws[:, :studied])), nan=np.inf)
    return statistic(draws), 3.3 * groups.std(0) / max(count - 1, 1) ** 0.5 + bias


def _grouped(draws: np.ndarray, count: int) -> list[np.ndarray]:
    """Runs of consecutive Sobol points are each even, as every so many of them are not."""
    scrambles = min(count, 8)
    return [run for at in range(scrambles) for run in np.array_split(draws[:, at::scrambles], count // scrambles, -1)]
