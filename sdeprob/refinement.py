"""The one loop that grows sizes until an error meets its tolerance, and the progress bar for long work.

Work is counted in nominal seconds on two CPU cores. They are computed from sizes, so that results repeat.
"""

import sys
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from tqdm import tqdm

DEFAULT_TOL, DEFAULT_BUDGET = 0.01, 30.0
_OVERHEAD = 0.05  # the work of any level, which also bounds their number
_LONG = 1.5  # work that gets a progress bar by default

OnProgress = Callable[[float], Any]  # called with each further share of the work that is done


class HasError(Protocol):
    @property
    def error(self) -> Any: ...


Sizes = TypeVar("Sizes")
Result = TypeVar("Result", bound=HasError)
Value = TypeVar("Value")


class Measured(NamedTuple, Generic[Value]):
    value: Value
    error: float


class Refined(NamedTuple, Generic[Sizes, Result]):
    sizes: Sizes
    result: Result
    seconds: float  # of all levels
    converged: bool


def refine(
    sizes: Sizes,
    run: Callable[[Sizes, OnProgress], Result],
    finer: Callable[[Sizes, Result, float], Sizes | None],
    tol: float,
    *,
    seconds: Callable[[Sizes], float] = lambda sizes: 0.0,
    budget: float = DEFAULT_BUDGET,
    most_levels: float = np.inf,
    progress: bool | None = False,
) -> Refined[Sizes, Result]:
    """Runs at `sizes`, and then at those that `finer` gives for the budget that is left, until it gives none."""
    spent, levels = 0.0, 0
    while True:
        work = seconds(sizes)
        with progress_bar(repr(sizes), work, progress) as bar:
            result = run(sizes, bar.update)
        spent, levels = spent + work + _OVERHEAD, levels + 1
        converged = bool(np.all(result.error <= tol))
        if converged or levels == most_levels or (following := finer(sizes, result, budget - spent)) is None:
            return Refined(sizes, result, spent, converged)
        sizes = following


def progress_bar(label: str, seconds: float, progress: bool | None) -> tqdm:
    """A bar that runs from 0 to 1. With `progress=None` it appears only if the work is long, and is watched."""
    return tqdm(
        total=1 + 1e-6,  # shares may add up to just over 1
        desc=label,
        disable=seconds < _LONG or not _is_watched() if progress is None else not progress,
        leave=False,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook, and not a log that would keep every redraw."""
    return type(sys.stderr).__module__.startswith("ipykernel") or bool(sys.stderr and sys.stderr.isatty())


def scaled(report: OnProgress, weight: float) -> OnProgress:
    """For a part that is this share of the work."""
    return lambda share: report(weight * share)


def no_progress(share: float) -> None:
    """An `OnProgress` for work that shows none."""
