"""Timing and memory, measured and written the same way in every benchmark."""

import subprocess
import sys
import time
from typing import NamedTuple

import jax
import numpy as np

SETUP = "import sdeprob as sp; from models.quadratic_cost import model; "


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def timed(run, *arguments, **options):
    """Returns the seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(run(*arguments, **options))
    return time.perf_counter() - began, result


def first_and_best(run, repeats=3):
    """Returns the time of a first call, which compiles, and the least of several later ones."""
    first, _ = timed(run)
    return first, min(timed(run)[0] for _ in range(repeats))


def in_new_process(script):
    """Returns the wall time and the peak memory of a script, in a fresh interpreter on Linux."""
    # getrusage would report the parent's peak, which a child inherits.
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-W", "ignore", "-c", script + report]
    seconds, finished = timed(subprocess.run, command, check=True, stdout=subprocess.PIPE)
    *printed, peak = finished.stdout.decode().splitlines()
    return Run(seconds, int(peak) / 2**10, "\n".join(printed))


def rounded(number, digits=2):
    """Returns a number as text, with so many significant digits and no exponent."""
    return np.format_float_positional(number, precision=digits, fractional=False, unique=False, trim="-")


def over_seeds(values, digits=3):
    """Returns the mean of some values as text, with their range."""
    low, mean, high = (rounded(summary(values), digits) for summary in (np.min, np.mean, np.max))
    return mean if low == high else f"{mean} ({low} to {high})"
