"""Filling the cores. Each thread runs a program on one core, and compiled code releases the GIL while it runs."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any

import jax

THREADS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 32)
IMPORTED_BY = os.getpid()
_IN_FLIGHT = 4  # for each thread
_POLLING = 0.05  # seconds between two looks at a task that other threads are doing

_own = threading.local()


def in_threads(
    run: Callable[[Any], Any], items: Sequence[Any], threads: int = THREADS, *, are_brief: bool = False
) -> Iterator[Any]:
    """The results in order, computed in float64, with few of them held at a time.

    After an error or Ctrl-C it returns at once, and what is under way ends at its next `stop_if_abandoned`.
    Items that `are_brief` never hold up Ctrl-C for long, so a single one runs in this thread.
    """
    abandoned = threading.Event()
    pending = []
    device, guard = (getattr(jax.config, f"jax_{name}") for name in ("default_device", "transfer_guard_host_to_device"))

    def widely(item: Any) -> Any:
        # These settings belong to a thread.
        with jax.enable_x64(True), jax.default_device(device), jax.transfer_guard_host_to_device(guard):
            return run(item)

    def in_the_pool(item: Any) -> Any:
        _own.abandoned = abandoned
        return widely(item)

    if are_brief and len(items) == 1:  # waking a thread takes longer than a small item does
        yield widely(items[0])
        return
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(in_the_pool, item))
            if len(pending) > threads * _IN_FLIGHT:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def work_together(work: Callable[[], None], threads: int, poll: Callable[[], None], *, is_brief: bool) -> None:
    """Calls a function in so many threads, which share one task, and waits for them all.

    While it waits it calls `poll` now and then, and an error in that, or Ctrl-C, ends the wait at once. If the task
    `is_brief`, the calling thread is one of those that work.
    """
    is_in_a_pool = getattr(_own, "abandoned", None) is not None
    threads = 1 if is_in_a_pool else threads  # the pool has filled the cores already
    pending = {_workers(os.getpid()).submit(work) for _ in range(threads - is_brief)}
    if is_brief:
        work()
        pending = {future for future in pending if not future.cancel()}  # one that has not begun would find no work
    while pending:
        done, pending = wait(pending, _POLLING)
        for future in done:
            future.result()
        stop_if_abandoned()
        poll()


@functools.lru_cache(1)
def _workers(process: int) -> ThreadPoolExecutor:
    """Starting threads would take as long as a small task does. A forked process has none of its parent's."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="sdeprob")


def stop_if_abandoned() -> None:
    if (abandoned := getattr(_own, "abandoned", None)) is not None and abandoned.is_set():
        raise CancelledError
