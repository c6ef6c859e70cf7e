"""Using all the cores. Each thread runs a program on one core, and compiled code releases the GIL while it runs."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import jax

from sdeprob._runtime.entry import default_promotion

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_THREADS = 32  # however many cores there are
_QUEUED_PER_THREAD = 4  # items that are submitted ahead, which bounds the results that wait in memory
_POLLING_SECONDS = 0.05  # between two checks on a task that other threads are doing


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # this process may be confined to some of the machine's cores
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


THREADS = min(_usable_cores(), _MOST_THREADS)

# In a worker of `in_threads`, its attribute `abandoned` is the event that is set once the caller has left.
_this_thread = threading.local()


def in_threads(
    run: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = THREADS, *, are_brief: bool = False
) -> Iterator[_Result]:
    """Yields `run(item)` for each item in order. They are computed in float64, and few are held at a time.

    After an error or Ctrl-C it returns at once, and work that is under way ends at its next `stop_if_abandoned`.
    Items that `are_brief` never hold up Ctrl-C for long, so a single one runs in this thread.
    """
    # JAX's settings belong to a thread, so the workers must be given the caller's.
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    transfer_guard = jax.config.jax_transfer_guard_host_to_device  # type: ignore[attr-defined]
    abandoned = threading.Event()

    def run_with_settings(item: _Item) -> _Result:
        with (
            jax.enable_x64(True),
            jax.default_device(device),
            jax.transfer_guard_host_to_device(transfer_guard),
            default_promotion(),
        ):
            return run(item)

    def run_in_worker(item: _Item) -> _Result:
        _this_thread.abandoned = abandoned
        return run_with_settings(item)

    if are_brief and len(items) == 1:  # waking a thread takes longer than a small item does
        yield run_with_settings(items[0])
        return

    pool = ThreadPoolExecutor(threads)
    pending: list[Future[_Result]] = []
    try:
        for item in items:
            pending.append(pool.submit(run_in_worker, item))
            if len(pending) > threads * _QUEUED_PER_THREAD:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def work_together(work: Callable[[], None], threads: int, poll: Callable[[], None], *, is_brief: bool) -> None:
    """Calls `work` in so many threads, which take parts of one task until none is left, and waits for them all.

    While it waits it calls `poll` now and then, and an error in that, or Ctrl-C, ends the wait at once. If the task
    `is_brief`, the calling thread is one of those that work.
    """
    if hasattr(_this_thread, "abandoned"):  # the caller is a worker of `in_threads`, which uses all the cores already
        threads = 1
    # A thread that works cannot poll, so the caller takes part only in a task that is too brief to need polling.
    other_threads = threads - 1 if is_brief else threads
    pending = {_shared_pool(os.getpid()).submit(work) for _ in range(other_threads)}
    if is_brief:
        work()
        # A call that has not begun would find no work left, so it is cancelled. The others cannot be.
        pending = {future for future in pending if not future.cancel()}
    while pending:
        done, pending = wait(pending, _POLLING_SECONDS)
        for future in done:
            future.result()  # this raises any error that the thread met
        stop_if_abandoned()
        poll()


@functools.lru_cache(1)
def _shared_pool(process_id: int) -> ThreadPoolExecutor:
    """Returns a pool that is kept between calls, since starting threads would take as long as a small task does.

    The cache is keyed on the process, since a forked one has none of its parent's threads.
    """
    return ThreadPoolExecutor(THREADS, thread_name_prefix="sdeprob")


def stop_if_abandoned() -> None:
    """Raises `CancelledError` in a worker of `in_threads` whose caller no longer waits for the results.

    Python cannot interrupt a thread, so long loops call this now and then. In any other thread it does nothing.
    """
    abandoned = getattr(_this_thread, "abandoned", None)
    if abandoned is not None and abandoned.is_set():
        raise CancelledError
