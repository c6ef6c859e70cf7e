"""Timing and memory, measured the same way in every benchmark."""

import subprocess
import sys
import time
from typing import NamedTuple

import jax

SETUP = "import sdeprob as sp; from models.quadratic_cost import model; "


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def first_and_best(run, repeats=3):
    """The time of a first call, which compiles, and the least of several later ones."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:] or seconds)


def in_new_process(script):
    """The wall time and the peak memory of a script, in a fresh interpreter on Linux."""
    # getrusage would report the parent's peak, which a child inherits.
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    start = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", script + report], check=True, stdout=subprocess.PIPE).stdout
    *printed, peak = output.decode().splitlines()
    return Run(time.perf_counter() - start, int(peak) / 2**10, "\n".join(printed))


def machine():
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
