"""The time to a true error of 0.005, beside hand-written loops. It prints the tables of docs/performance.md.

python -m benchmarks.speed [MODEL ...]        (Numba is included if it is installed)

It runs on JAX's default device.
"""

import importlib.util
import sys
import time
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
from scipy import stats

import sdeprob as sp
from benchmarks import peers
from benchmarks.models import DECLARATIONS, declared
from benchmarks.timing import in_new_process, machine
from tests import families
from tests.families import LEVELS

GOAL = 0.005
MANY = 2**19  # paths, from which the peers' errors are measured
TOLERANCES = (0.02, 0.014, 0.01, 0.007, 0.005, 0.0035)
STEPS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
PATHS = sorted(factor * 2**power for factor in (2, 3) for power in range(11, 18))
HAS_NUMBA = importlib.util.find_spec("numba") is not None

# Each script imports what it needs, and then prints the seconds that the rest takes.
FIRST_CALLS = {
    "sdeprob": (
        "import numpyro.distributions, sdeprob as sp; from benchmarks.models import declared; sp.Model",
        "declared({name!r}).evaluate_returns(solver={solver}, tol={tol})",
    ),
    "Diffrax": ("from benchmarks.peers import with_diffrax", "with_diffrax({name!r}, 'plain')(*{sizes}, 0)"),
    "Diffrax alone": ("from benchmarks.peers import with_diffrax", "with_diffrax({name!r}, 'plain')(64, 16, 0)"),
    "Numba": ("from benchmarks.numba_peers import with_numba", "with_numba({name!r})(*{sizes}, 0)"),
}


def law_of_ou_with_jumps():
    """The return is a normal plus a gamma variable."""
    levels = stats.qmc.Sobol(2, seed=np.random.default_rng(0)).random_base2(20).T
    draws = stats.norm.ppf(levels[0]) * 0.5 / 1.8 / 1.6**0.5 + stats.gamma.ppf(levels[1], 2.5, scale=0.5 / 1.8)
    return np.quantile(draws, LEVELS)


def law_of_ruin(paths=2**23):
    """The discount at ruin within twenty years, by an exact simulation from claim to claim."""
    rng = np.random.default_rng(0)
    surplus = np.full(paths, 2.0)
    t = np.zeros(paths)
    paid = []
    while len(t):
        wait, claim = rng.exponential(size=(2, len(t)))
        surplus = surplus + 1.5 * wait - claim
        t = t + wait
        paid.append(np.exp(-0.1 * t[(surplus < 0) & (t <= 20)]))
        surplus, t = (array[(surplus >= 0) & (t <= 20)] for array in (surplus, t))
    paid = np.concatenate(paid)
    return np.quantile(np.pad(paid, (paths - len(paid), 0)), LEVELS)


@cache
def case(name):
    """Returns the model, and the quantiles of its true law."""
    laws = {"ou-jumps": law_of_ou_with_jumps, "ruin": law_of_ruin}
    return declared(name), laws[name]() if name in laws else families.case(name)[1]


def true_error(truth, quantiles):
    return np.abs(quantiles - truth).mean() / np.abs(truth - np.median(truth)).mean()


def timed(run, *arguments, **options):
    began = time.perf_counter()
    result = run(*arguments, **options)
    return time.perf_counter() - began, result


def least_sizes(truth, run, goal=GOAL, many=MANY, candidates=STEPS):
    """Returns the paths and steps, of the least product, that reach the goal in the mean of several samples."""
    found = None

    def missed(draws):
        return true_error(truth, np.quantile(draws, LEVELS))

    for steps in candidates:
        if not found and missed(run(2**14, steps, 0)) > 5 * goal:
            continue
        draws = run(many, steps, 0)
        for paths in (paths for paths in PATHS if paths <= many):
            if np.mean([missed(np.roll(draws, at * many // 6)[:paths]) for at in range(6)]) <= goal:
                if found and paths * steps >= np.prod(found):
                    return found
                found = (paths, steps)
                break
    return found


def peers_of(name):
    runs = {form: peers.with_diffrax(name, form) for form in ("vector", "tuned") if name in peers.LOOPS}
    if HAS_NUMBA:
        from benchmarks.numba_peers import with_numba

        runs["numba"] = with_numba(name)
    return runs


def first_call(label, repeats=3, **fields):
    """Returns the median seconds in new processes."""
    imports, call = FIRST_CALLS[label]
    lines = [imports, "import time", "began = time.perf_counter()", call, "print(time.perf_counter() - began)"]
    script = "\n".join(lines).format(**fields)
    return np.median([float(in_new_process(script).output) for _ in range(repeats)])


def compare(name, solver):
    """Returns a row of each table. The tolerance is chosen in hindsight, as the peers' sizes are."""
    model, truth = case(name)
    is_large = name.endswith("50d")
    seeds = range(6 if is_large else 12)

    def ours(tol):
        """Returns the times, the mean true error, and the solver."""
        times, results = zip(
            *(timed(model.evaluate_returns, solver=solver, tol=tol, seed=seed, progress=False) for seed in seeds),
            strict=True,
        )
        return times, np.mean([true_error(truth, one.quantile(LEVELS)) for one in results]), results[0].solver

    tol = next((tol for tol in TOLERANCES if ours(tol)[1] <= GOAL), TOLERANCES[-1])
    runs = peers_of(name)
    # The peers take the same steps, so one search serves them all.
    sizes = runs and least_sizes(truth, next(iter(runs.values())), many=MANY // (4 if is_large else 1))
    for run in runs.values():
        run(4096 if is_large else sizes[0], sizes[1], 0)
    # The contenders take turns, so that a machine whose speed drifts slows them alike.
    seconds = defaultdict(list)
    for turn in range(1 if is_large else 9):
        times, missed, used = ours(tol)
        seconds["sdeprob"] += times
        for label, run in runs.items():
            seconds[label].append(timed(run, *sizes, turn)[0])
    warm = np.median(seconds["sdeprob"])
    best = [
        min((np.median(seconds[label]) for label in labels if label in runs), default=0)
        for labels in (("vector", "tuned"), ("numba",))
    ]
    ratios = " | ".join(f"{peer / warm:.3g}" if peer else "" for peer in best)
    shown = "{:,} × {:,}".format(*sizes) if sizes else ""
    warm_row = f"| {name} | {type(used).__name__}, {tol:g} | {missed:.4f} | {warm:.2g} | {shown} | {ratios} |"

    has_diffrax = name in peers.LOOPS
    applies = {
        "sdeprob": True,
        "Diffrax": has_diffrax and not is_large,
        "Diffrax alone": has_diffrax,
        "Numba": HAS_NUMBA,
    }
    fields = {"name": name, "solver": solver and f"sp.{solver!r}", "tol": tol, "sizes": sizes}
    firsts = [f"{first_call(label, 1 if is_large else 3, **fields):.2f}" if applies[label] else "" for label in applies]
    return warm_row, f"| {name} | {type(used).__name__} | {' | '.join(firsts)} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    print("| model | solver, tol | true error | warm, s | the peers' paths × steps | best Diffrax | Numba |")
    print("| --- " * 7 + "|")
    first_rows = []
    for name in sys.argv[1:] or DECLARATIONS:
        for solver in (None, sp.MonteCarlo()) if name == "two-barrier" else (None,):
            warm_row, first_row = compare(name, solver)
            print(warm_row, flush=True)
            first_rows.append(first_row)
    print("\n| model | solver | first call, s | plain Diffrax | its compiling alone | Numba |")
    print("| --- " * 6 + "|", *first_rows, sep="\n")
