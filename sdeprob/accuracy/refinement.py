"""The two loops that spend a budget: one grows sizes until an error meets its tolerance, and one tries methods in turn.

Work is counted in nominal seconds on two CPU cores. They are computed from sizes, so that results repeat.
The clock steps in only where the work would otherwise take twice its budget.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from sdeprob._runtime.clock import Stopwatch, check_the_clock, time_limit
from sdeprob._runtime.hosts import as_on_the_first_host
from sdeprob._runtime.progress import OnProgress, is_shown, progress_bar
from sdeprob.errors import BudgetError, SolverError, UndefinedCoefficientError

DEFAULT_BUDGET = 30.0  # nominal seconds
JITTER = 0.25  # a delay of so many seconds by the clock says nothing of a run's speed
_OVERHEAD = 0.05  # nominal seconds that are added for any run, which also bounds their number
_OVERRUN = 1.6  # budgets by the clock, after which a run is given up; ending it takes up to the rest of two budgets
_LONGEST_FIRST = 60.0  # seconds for which the coarsest run may go on, however small the budget
_RESERVE = 0.3  # of a budget, that is kept for the methods that have yet to be tried


# This holds the stopwatch of the enclosing `one_budget`, and the seconds by it at which the work must be over.
_whole_call: ContextVar[tuple[Stopwatch, float] | None] = ContextVar("whole_call", default=None)


@contextlib.contextmanager
def one_budget(budget: float) -> Iterator[None]:
    """Makes all the methods and checks within it share one limit by the clock. An enclosing block's limit stands."""
    token = _whole_call.set(_whole_call.get() or (Stopwatch(), _OVERRUN * budget + JITTER))
    try:
        yield
    finally:
        _whole_call.reset(token)


def _seconds_left_in_the_call() -> float:
    """Returns the seconds by the clock that the enclosing `one_budget` still allows."""
    whole_call = _whole_call.get()
    if whole_call is None:
        return math.inf
    stopwatch, limit = whole_call
    return limit - as_on_the_first_host(stopwatch.seconds())


class HasError(Protocol):
    """The result of a run, whose `error` is one number or an array with one for each start."""

    @property
    def error(self) -> Any: ...


class Attempt(Protocol):
    """What one method has achieved, and the nominal time that it took."""

    @property
    def converged(self) -> bool: ...

    @property
    def seconds(self) -> float: ...


SizesType = TypeVar("SizesType")
Result = TypeVar("Result", bound=HasError)
AttemptType = TypeVar("AttemptType", bound=Attempt)
Value = TypeVar("Value")


class Measured(NamedTuple, Generic[Value]):
    """A value with its estimated error, which is the simplest result that a run can give."""

    value: Value
    error: float


class Refined(NamedTuple, Generic[SizesType, Result]):
    """The last run that finished.

    Attributes:
        sizes: The sizes of that run.
        result: What it gave.
        seconds: How much of the budget all the runs have used. It is their nominal time, or more if they were slow.
        converged: Whether its error met the tolerance.
    """

    sizes: SizesType
    result: Result
    seconds: float
    converged: bool


def first_run_limit(budget: float) -> float:
    """Returns the seconds that the coarsest run may take. With no result at all to fall back on, it gets more time."""
    return max(_OVERRUN * budget, _LONGEST_FIRST)


def refine(
    sizes: SizesType,
    run: Callable[[SizesType, OnProgress], Result],
    finer: Callable[[SizesType, Result, float], SizesType | None],
    tol: float,
    *,
    seconds: Callable[[SizesType], float] = lambda sizes: 0.0,
    budget: float = DEFAULT_BUDGET,
    most_levels: float = math.inf,
    progress: bool | None = False,
    first_limit: float | None = None,
    label: Callable[[SizesType], str] = repr,
) -> Refined[SizesType, Result]:
    """Runs at ever finer sizes until the error meets `tol` or no finer ones fit, and returns the last run.

    Two measures of time limit it. Nominal time decides which sizes are tried, so that results repeat. The clock counts
    only if `first_limit` is given: it then shrinks the budget that `finer` sees after a slow run, and stops a run that
    overruns. The run before that one is returned, or if there is none, `BudgetError` is raised.

    Args:
        sizes: The sizes of the first run.
        run: Returns the result at some sizes. It reports its progress, which is also when the clock may stop it.
        finer: Takes the last sizes, their result and the budget that is left. It returns the next sizes, or `None`.
        seconds: Returns the nominal time of a run.
        budget: The nominal time for all the runs together.
        most_levels: The largest number of runs.
        progress: Whether to show a bar for each run. With `None`, only a long run gets one.
        first_limit: The seconds by the clock that the first run may take. With one, the clock limits the others too.
        label: Names a run in its progress bar.
    """
    stopwatch = Stopwatch()
    # The limits by the clock count from here, and so cover all the runs together.
    own_limit = math.inf if first_limit is None else _OVERRUN * budget + JITTER
    clock_limit = own_limit if first_limit is None else min(own_limit, _seconds_left_in_the_call())
    spent = 0.0
    runs = 0
    last: Refined[SizesType, Result] | None = None
    while True:
        work = seconds(sizes)
        began = as_on_the_first_host(stopwatch.seconds())
        limit = first_limit if last is None and first_limit is not None else clock_limit
        bar = progress_bar(label(sizes), work, progress) if is_shown(work, progress) else None
        try:
            with contextlib.nullcontext() if bar is None else bar, time_limit(stopwatch, limit):
                result = run(sizes, partial(_report_progress, bar))
        except BudgetError:  # the clock has stopped this run, so the one before it stands
            if last is None:
                raise
            # The whole budget counts as used, so that the caller does not plan with what nominally remains.
            return last._replace(seconds=max(spent, budget))

        spent += work + _OVERHEAD
        runs += 1
        clocked = as_on_the_first_host(stopwatch.seconds())
        converged = bool(np.all(result.error <= tol))
        # Slow runs are charged the same share of the budget as they have used of the clock's limit.
        spent_by_the_clock = budget * clocked / own_limit
        last = Refined(sizes, result, max(spent, spent_by_the_clock), converged)
        if converged or runs == most_levels:
            return last

        # If this run was slower than its nominal time, the next one will be too.
        slowness = max((clocked - began - JITTER) / (work + _OVERHEAD), 1)
        budget_left = min(budget - spent, (clock_limit - clocked) / slowness)
        following = finer(sizes, result, budget_left)
        if following is None:
            return last
        sizes = following


def try_in_turn(
    methods: Sequence[Callable[[float], AttemptType | None]],
    budget: float,
    is_final: Callable[[AttemptType], bool] = lambda attempt: False,
) -> tuple[list[AttemptType], dict[int, SolverError]]:
    """Calls each method with its share of the budget, until one converges. A method declines by giving `None`.

    Each method but the last is given most of the budget that is left. What is left never falls below `_RESERVE` of the
    whole, so that a later method can still run after an earlier one has overrun. A method that declines or raises
    `SolverError` reports no time, and is charged none. So the nominal total may exceed the budget, but all the
    methods share one limit by the clock.

    An attempt that `is_final` ends the turns although it has not converged.

    Returns the attempts that were made, and the error of each method that failed, under its index.
    """
    attempts: list[AttemptType] = []
    failures = {}
    left = budget
    with one_budget(budget):
        for index, method in enumerate(methods):
            is_last = index == len(methods) - 1
            # Once there is a result to fall back on, even a method's coarsest run must end within the call's time.
            seconds_left = _seconds_left_in_the_call() if attempts else math.inf
            if seconds_left < _RESERVE * budget:
                break
            try:
                with time_limit(Stopwatch(), seconds_left):
                    attempt = method(left if is_last else (1 - _RESERVE) * left)
            except UndefinedCoefficientError:  # which no other method could mend
                raise
            except SolverError as error:
                failures[index] = error
                continue
            if attempt is None:
                continue
            attempts.append(attempt)
            if attempt.converged or is_final(attempt):
                break
            left = max(left - attempt.seconds, _RESERVE * budget)
    return attempts, failures


def _report_progress(bar: tqdm | None, share: float) -> None:
    """Advances the bar, if there is one, and raises a `BudgetError` if the run has overrun its time."""
    if bar is not None:
        bar.update(share)
    check_the_clock()
