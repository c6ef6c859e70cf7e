"""The one loop that grows sizes until an error meets its tolerance, and the progress bar for long work.

Work is counted in nominal seconds on two CPU cores. They are computed from sizes, so that results repeat.
The clock steps in only where the work would otherwise take twice its budget.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from sdeprob._runtime.clock import Stopwatch, check_the_clock, time_limit
from sdeprob._runtime.progress import OnProgress, _is_shown, progress_bar
from sdeprob.errors import BudgetError

DEFAULT_BUDGET = 30.0
_OVERHEAD = 0.05  # the work of any level, which also bounds their number
OVERRUN = 1.8  # budgets by the clock, after which a level is given up for the one before
_JITTER = 0.25  # seconds by the clock, which say nothing of a level's speed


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
    first_limit: float | None = None,
) -> Refined[Sizes, Result]:
    """Runs at `sizes`, and then at those that `finer` gives for the budget that is left, until it gives none.

    With a `first_limit`, which is in seconds by the clock and is for the first level, the clock limits the rest too.
    """
    spent = 0.0
    levels = 0
    stopwatch = Stopwatch()
    last = list[Refined[Sizes, Result]]()
    most = np.inf if first_limit is None else OVERRUN * budget + _JITTER
    while True:
        work = seconds(sizes)
        began = stopwatch.seconds()
        try:
            limit = most if last or first_limit is None else first_limit
            bar = progress_bar(repr(sizes), work, progress) if _is_shown(work, progress) else None
            with contextlib.nullcontext() if bar is None else bar, time_limit(stopwatch, limit):
                result = run(sizes, partial(_advanced, bar))
        except BudgetError:
            if not last:
                raise
            return last[0]._replace(seconds=max(spent, budget))
        spent = spent + work + _OVERHEAD
        levels = levels + 1
        clocked = stopwatch.seconds()
        converged = bool(np.all(result.error <= tol))
        last = [Refined(sizes, result, max(spent, budget * clocked / most), converged)]
        slowness = max((clocked - began - _JITTER) / (work + _OVERHEAD), 1)
        left = min(budget - spent, (most - clocked) / slowness)
        if converged or levels == most_levels or (following := finer(sizes, result, left)) is None:
            return last[0]
        sizes = following


def _advanced(bar: tqdm | None, share: float) -> None:
    if bar is not None:
        bar.update(share)
    check_the_clock()
