"""Filling the cores. Each thread runs a program on one core, and XLA releases the GIL while it runs."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import jax

THREADS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 32)
IMPORTED_BY = os.getpid()
_IN_FLIGHT = 4  # for each thread

_own = threading.local()


def in_threads(
    run: Callable[[Any], Any], items: Sequence[Any], threads: int = THREADS, *, are_brief: bool = False
) -> Iterator[Any]:
    """The results in order, computed in float64, with few of them held at a time.

    After an error or Ctrl-C it returns at once, and what is under way ends at its next `stop_if_abandoned`.
    Items that `are_brief` never hold up Ctrl-C for long, so a single one runs in this thread.
    """
    abandoned, pending = threading.Event(), []
    device, guard = (getattr(jax.config, f"jax_{name}") for name in ("default_device", "transfer_guard_host_to_device"))

    def widely(item: Any) -> Any:
        _own.abandoned = abandoned
        # These settings belong to a thread.
        with jax.enable_x64(True), jax.default_device(device), jax.transfer_guard_host_to_device(guard):
            return run(item)

    if are_brief and len(items) == 1:  # waking a thread takes longer than a small item does
        yield widely(items[0])
        return
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(widely, item))
            if len(pending) > threads * _IN_FLIGHT:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def stop_if_abandoned() -> None:
    if _own.abandoned.is_set():
        raise CancelledError
