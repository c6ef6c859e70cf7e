"""The same Monte Carlo runs in the native kernel and in XLA, on JAX's default device, and in both precisions.

python -m benchmarks.back_ends [MODEL ...]
"""

import sys
import warnings
from functools import partial
from unittest import mock

import sdeprob as sp
from benchmarks.models import DECLARATIONS, declared
from benchmarks.timing import first_and_best, machine
from sdeprob.simulation import costs

PATHS = 2**19
STEPS = 128


def seconds(name, prefers_kernel, precision):
    """Returns those of a first call, and of the quickest later one."""
    model = declared(name)
    until = None if model.horizon else 10.0
    solver = sp.MonteCarlo(
        paths=PATHS // (16 if name.endswith("50d") else 1), steps=STEPS, until=until, precision=precision
    )
    forecast = costs.forecast
    with mock.patch.object(costs, "forecast", lambda *run: forecast(*run)._replace(prefers_kernel=prefers_kernel)):
        return first_and_best(partial(model.evaluate_returns, solver=solver, progress=False))


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    print("| model | kernel, s | XLA, s | kernel in float32, s | compiling: kernel, s | XLA, s |")
    print("| --- " * 6 + "|")
    for name in sys.argv[1:] or DECLARATIONS:
        kernel, xla, narrow = (
            seconds(name, *choice) for choice in [(True, "float64"), (False, "float64"), (True, "float32")]
        )
        compiling = " | ".join(f"{first - best:.1f}" for first, best in (kernel, xla))
        print(f"| {name} | {kernel[1]:.2g} | {xla[1]:.2g} | {narrow[1]:.2g} | {compiling} |", flush=True)
