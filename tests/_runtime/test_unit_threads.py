"""Running work in threads."""

import threading
from concurrent.futures import CancelledError

import jax
import pytest

from sdeprob._runtime.threads import in_threads, stop_if_abandoned, work_together

PATIENCE = 30  # seconds after which a wait gives up, so that a failing test does not hang


def test_results_come_in_order_and_in_float64():
    results = in_threads(lambda item: (item, jax.config.jax_enable_x64), range(30), threads=2)
    assert list(results) == [(item, True) for item in range(30)]


def test_an_error_abandons_the_work_that_is_under_way():
    has_begun = threading.Event()
    caller_has_left = threading.Event()
    was_cancelled = threading.Event()

    def run(item):
        if item == "fails":
            has_begun.wait(PATIENCE)
            raise ZeroDivisionError
        has_begun.set()
        caller_has_left.wait(PATIENCE)
        try:
            stop_if_abandoned()
        except CancelledError:
            was_cancelled.set()

    with pytest.raises(ZeroDivisionError):
        list(in_threads(run, ["fails", "waits"], threads=2))
    caller_has_left.set()
    assert was_cancelled.wait(PATIENCE)


@pytest.mark.parametrize("is_brief", [False, True])
def test_the_caller_works_only_on_a_brief_task(is_brief):
    workers = []
    work_together(lambda: workers.append(threading.current_thread()), 1, lambda: None, is_brief=is_brief)
    assert [worker is threading.current_thread() for worker in workers] == [is_brief]
