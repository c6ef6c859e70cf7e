"""Running each benchmark in a new process, on the cores that it is meant for. This needs Linux."""

import multiprocessing
import os
import pkgutil
import platform
import queue
import re
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

# These have the machine to themselves. Each of the others has one core, so that several run at once.
ON_ALL_CORES = ("speed.beside_loops", "tasks.times", "generator.many_starts")


def measured(tables):
    """Yields the name and the rows of each table as it is finished. The rows are `None` if its benchmark failed."""
    cores = os.sched_getaffinity(0)
    free_cores = queue.SimpleQueue()
    for core in cores:
        free_cores.put(core)

    def on_a_free_core(table):
        core = free_cores.get()
        rows = _rows_or_none(table, {core})
        free_cores.put(core)
        return table, rows

    with ThreadPoolExecutor(len(cores)) as pool:
        started = [pool.submit(on_a_free_core, table) for table in tables if table not in ON_ALL_CORES]
        for finished in as_completed(started):
            yield finished.result()
    for table in tables:
        if table in ON_ALL_CORES:
            yield table, _rows_or_none(table, cores)


def machine():
    """Returns a sentence that names the processor, any accelerator and the versions."""
    return _in_a_new_process(_machine)


def _machine():
    import jax

    about = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    hardware = f"{len(os.sched_getaffinity(0))} cores of an {about.get('model name', platform.machine())}"
    # A virtual machine may give one name to processors of several generations.
    if "cpu family" in about:
        hardware += f" (family {about['cpu family']}, model {about['model']})"
    if jax.default_backend() != "cpu":
        hardware += f" and an {jax.devices()[0].device_kind}"
    return f"The figures are from {hardware}, with Python {platform.python_version()} and JAX {jax.__version__}."


def _rows_or_none(table, cores):
    """Reports a failure and goes on, since the other benchmarks take hours."""
    try:
        return _in_a_new_process(_rows, table, cores)
    except Exception:
        traceback.print_exc()
        return None


def _in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _rows(table, cores):
    # NumPy and XLA count the cores when they are imported.
    os.sched_setaffinity(0, cores)
    import sdeprob as sp

    # A benchmark reports what did not converge in its table.
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    began = time.perf_counter()
    rows = []
    for row in pkgutil.resolve_name(f"benchmarks.{table}")():
        rows.append(row)
        print(f"{table}, after {time.perf_counter() - began:.0f} s:", *row.values(), sep="  ", file=sys.stderr)
    return rows
