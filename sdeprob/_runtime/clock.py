"""The clock that backs up a budget, where nominal seconds turn out to be far too few."""

import contextlib
import functools
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax

from sdeprob._runtime.devices import is_accelerated
from sdeprob._runtime.threads import THREADS
from sdeprob.errors import BudgetError

_compiling = [0.0]
_limits: ContextVar[tuple[tuple["Stopwatch", float], ...]] = ContextVar("limits", default=())


class Stopwatch:
    """It counts time on the cores, so other programs do not advance it. Compiling is left out.

    The cores are idle while an accelerator works, so with one it counts all the time that passes.
    """

    def __init__(self) -> None:
        _listen()
        self._began = _readings()

    def seconds(self) -> float:
        own, shared, passed, compiling = (now - then for now, then in zip(_readings(), self._began, strict=True))
        return (passed if is_accelerated() else max(own, shared / THREADS)) - compiling


@contextlib.contextmanager
def not_counted() -> Iterator[None]:
    """The time within it counts as compiling."""
    before = _compiling[0]
    began = time.perf_counter()
    try:
        yield
    finally:
        _compiling[0] = before + time.perf_counter() - began  # JAX has reported some of it, which must not count twice


@contextlib.contextmanager
def time_limit(stopwatch: Stopwatch, seconds: float) -> Iterator[None]:
    """Within it, `check_the_clock` raises once the stopwatch is past so many seconds."""
    token = _limits.set((*_limits.get(), (stopwatch, seconds)))
    try:
        yield
    finally:
        _limits.reset(token)


def check_the_clock() -> None:
    for stopwatch, seconds in _limits.get():
        if stopwatch.seconds() > seconds:
            raise BudgetError(
                f"The coarsest run was still going after {seconds:.3g} s: raise budget, or change solver."
            )


def _readings() -> tuple[float, float, float, float]:
    return time.thread_time(), time.process_time(), time.perf_counter(), _compiling[0]


@functools.cache
def _listen() -> None:
    def count(event: str, duration_secs: float, **kwargs: Any) -> None:
        _compiling[0] += duration_secs * event.startswith("/jax/core/compile/")

    jax.monitoring.register_event_duration_secs_listener(count)
