"""What a call, an import and a jump cost, and a billion short paths.

python -m benchmarks.overheads [tiny | imports | jumps | billion] ...
"""

import sys
import warnings
from functools import partial

import sdeprob as sp
from benchmarks.models import ou_with_jumps
from benchmarks.timing import SETUP, first_and_best, in_new_process, machine
from models.quadratic_cost import model


def tiny():
    run = partial(model.evaluate_returns, solver=sp.MonteCarlo(paths=512, steps=8, until=1.0), tol=100.0)
    print(f"512 paths of 8 steps: {1e3 * first_and_best(run, 200)[1]:.1f} ms")


def imports():
    scripts = ("import jax", "import sdeprob", SETUP + "pass")
    rounds = [[in_new_process(script).seconds for script in scripts] for _ in range(5)]
    for script, seconds in zip(scripts, zip(*rounds, strict=True), strict=True):
        print(f"{min(seconds):.2f} s: {script}")


def jumps(paths=2**16):
    jumping, seconds = ou_with_jumps(), {}
    for label, one in (("plain", jumping.replace(jumps=[])), ("with jumps", jumping)):
        solvers = (sp.MonteCarlo(paths=paths, steps=steps, until=8.0, precision="float64") for steps in (256, 512))
        seconds[label] = [first_and_best(partial(one.evaluate_returns, solver=each), 5)[1] for each in solvers]
        print(f"{label}: {paths * 256 / seconds[label][0] / 1e6:.0f} million path-steps a second")
    (plain, more_plain), (own, more) = seconds.values()
    print(
        f"at 256 steps, {own / plain:.1f} times the time; each further step {(more - own) / (more_plain - plain):.1f}"
    )


def billion():
    run = in_new_process(SETUP + "model.evaluate_returns(solver=sp.MonteCarlo(paths=10**9, steps=8, until=1), tol=100)")
    print(f"a billion paths of 8 steps: {run.seconds:.0f} s from a cold start, {run.megabytes:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for part in sys.argv[1:] or ("tiny", "imports", "jumps", "billion"):
        globals()[part]()
