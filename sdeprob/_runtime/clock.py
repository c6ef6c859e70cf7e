"""The clock that enforces a time budget.

Solvers choose their sizes from estimated ("nominal") seconds, so that results do not depend on a machine's load. The
real clock only stops a run whose estimate turns out to be far too low.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from contextvars import ContextVar

import jax

from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.hosts import agree_to_go_on, stop_all
from sdeprob._runtime.threads import THREADS
from sdeprob.errors import BudgetError

_seconds_compiling = 0.0  # the running total for this process
# This holds the stopwatch and the allowed seconds of each enclosing `time_limit`.
_limits: ContextVar[tuple[tuple["Stopwatch", float], ...]] = ContextVar("limits", default=())


class Stopwatch:
    """Counts the time spent on the cores, so that other programs do not advance it. Compiling is left out.

    The cores are idle while an accelerator works, so with one it counts all the time that passes.
    """

    def __init__(self) -> None:
        _start_timing_compilations()
        self._began = _readings()

    def seconds(self) -> float:
        """Returns the seconds that it has counted since it was made."""
        elapsed = [now - then for now, then in zip(_readings(), self._began, strict=True)]
        this_thread, all_threads, wall_clock, compiling = elapsed
        if is_accelerated():
            return wall_clock - compiling
        # This estimates the wall-clock time on an idle machine. That is at least this thread's own CPU time, and at
        # least the whole process's when it is shared evenly among the cores, so the larger of the two is taken.
        return max(this_thread, all_threads / THREADS) - compiling


@contextlib.contextmanager
def not_counted() -> Iterator[None]:
    """Counts the time within it as compiling, which stopwatches leave out.

    JAX reports its own compilations. This is for those that it does not see, which are the native backend's.
    """
    global _seconds_compiling
    before = _seconds_compiling
    began = time.perf_counter()
    try:
        yield
    finally:
        # JAX may have reported some of this time meanwhile, which must not count twice.
        _seconds_compiling = before + time.perf_counter() - began


@contextlib.contextmanager
def time_limit(stopwatch: Stopwatch, seconds: float) -> Iterator[None]:
    """Within it, `check_the_clock` raises once the stopwatch is past so many seconds."""
    # All hosts must be stopped within the same block, so they meet at both of its ends.
    agree_to_go_on()
    token = _limits.set((*_limits.get(), (stopwatch, seconds)))
    try:
        yield
        agree_to_go_on()
    finally:
        _limits.reset(token)


def check_the_clock() -> None:
    """Raises a `BudgetError` if any enclosing `time_limit` has passed. Long loops call this now and then.

    Of several hosts only the first reads its clock, and it stops the others too.
    """
    for stopwatch, seconds in _limits.get():
        if stopwatch.seconds() > seconds and jax.process_index() == 0:
            stop_all()
            raise BudgetError(
                f"The coarsest run was still going after {seconds:.3g} s: raise budget, or change solver."
            )


def _readings() -> tuple[float, float, float, float]:
    """Returns this thread's CPU time, the process's CPU time, the wall-clock time and the time spent compiling."""
    return time.thread_time(), time.process_time(), time.perf_counter(), _seconds_compiling


@functools.cache
def _start_timing_compilations() -> None:
    """Has JAX report how long each compilation takes. The cache makes this happen only once."""

    def record(event: str, duration_secs: float, **kwargs: str | int) -> None:
        global _seconds_compiling
        if event.startswith("/jax/core/compile/"):
            _seconds_compiling += duration_secs

    jax.monitoring.register_event_duration_secs_listener(record)
