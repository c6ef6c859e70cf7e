"""The warm time to a true error of 0.005, beside hand-written loops. It prints the table of docs/performance.md.

python -m benchmarks.speed [MODEL ...]        (Numba is included if it is installed)

It runs on JAX's default device.
"""

import importlib.util
import sys
import time
import warnings
from functools import cache, partial

import numpy as np
from numpyro.distributions import Exponential, TransformedDistribution
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import sdeprob as sp
from benchmarks import peers
from benchmarks.timing import first_and_best, machine
from tests import families
from tests.families import LEVELS

GOAL, MANY = 0.005, 2**19
TOLERANCES = (0.02, 0.014, 0.01, 0.007, 0.005, 0.0035)
STEPS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
PATHS = sorted(factor * 2**power for factor in (2, 3) for power in range(11, 18))


def ou_with_jumps():
    """The return is a normal plus a gamma variable."""
    kicks, rng = [sp.Jumps(2.0, size=Exponential(2.0))], np.random.default_rng(0)
    model = sp.Model(x0=0.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x, discount_rate=0.8, jumps=kicks)
    levels = stats.qmc.Sobol(2, seed=rng).random_base2(20).T
    draws = stats.norm.ppf(levels[0]) * 0.5 / 1.8 / 1.6**0.5 + stats.gamma.ppf(levels[1], 2.5, scale=0.5 / 1.8)
    return model, np.quantile(draws, LEVELS)


def ruin(paths=2**23):
    """The discount at ruin within twenty years. The reference is an exact simulation from claim to claim."""
    claims = sp.Jumps(1.0, size=TransformedDistribution(Exponential(1.0), AffineTransform(0.0, -1.0)))
    wall = sp.Absorb(below=0.0, reward=1.0)
    model = sp.Model(x0=2.0, drift=1.5, jumps=[claims], boundaries=[wall], discount_rate=0.1, horizon=20.0)
    rng, surplus, t, paid = np.random.default_rng(0), np.full(paths, 2.0), np.zeros(paths), []
    while len(t):
        wait, claim = rng.exponential(size=(2, len(t)))
        surplus, t = surplus + 1.5 * wait - claim, t + wait
        paid.append(np.exp(-0.1 * t[(surplus < 0) & (t <= 20)]))
        surplus, t = (array[(surplus >= 0) & (t <= 20)] for array in (surplus, t))
    paid = np.concatenate(paid)
    return model, np.quantile(np.pad(paid, (paths - len(paid), 0)), LEVELS)


MODELS = {name: partial(families.case, name) for name in peers.LOOPS} | {"ou-jumps": ou_with_jumps, "ruin": ruin}


@cache
def case(name):
    return MODELS[name]()


def error(name, quantiles):
    truth = case(name)[1]
    return np.abs(quantiles - truth).mean() / np.abs(truth - np.median(truth)).mean()


def ours(name, tol, seeds):
    """The median time and the mean true error of the default call, and its last result."""
    seconds, errors = [], []
    for seed in seeds:
        began = time.perf_counter()
        returns = case(name)[0].evaluate_returns(tol=tol, seed=seed, progress=False)
        seconds.append(time.perf_counter() - began)
        errors.append(error(name, returns.quantile(LEVELS)))
    return np.median(seconds), np.mean(errors), returns


def least_sizes(name, run):
    """The least paths times steps that reach the goal, in the mean of several samples."""
    found, many = None, MANY // (4 if name.endswith("50d") else 1)

    def missed(draws):
        return error(name, np.quantile(draws, LEVELS))

    for steps in STEPS:
        if not found and missed(run(2**14, steps, 0)) > 5 * GOAL:
            continue
        draws = run(many, steps, 0)
        for paths in (paths for paths in PATHS if paths <= many):
            if np.mean([missed(np.roll(draws, at * many // 6)[:paths]) for at in range(6)]) <= GOAL:
                if found and paths * steps >= np.prod(found):
                    return found
                found = (paths, steps)
                break
    return found


def compare(name):
    """A row of the table. The tolerance is chosen in hindsight, as the peers' sizes are."""
    seeds, repeats = (range(3), 1) if name.endswith("50d") else (range(12), 9)
    case(name)
    first = ours(name, TOLERANCES[0], [0])[0]
    tol = next((tol for tol in TOLERANCES if ours(name, tol, seeds)[1] <= GOAL), TOLERANCES[-1])
    runs = {form: peers.with_diffrax(name, form) for form in ("vector", "tuned") if name in peers.LOOPS}
    if importlib.util.find_spec("numba"):
        from benchmarks.numba_peers import with_numba

        runs["numba"] = with_numba(name)
    # The peers take the same steps, so one search serves them all.
    sizes = runs and least_sizes(name, next(iter(runs.values())))
    theirs = {}
    for label, run in runs.items():
        run(*sizes, 0)
        theirs[label] = np.median([first_and_best(partial(run, *sizes, seed), 0)[0] for seed in range(repeats)])
    seconds, missed, returns = ours(name, tol, seeds)
    best = [
        min((theirs[label] for label in labels if label in theirs), default=0)
        for labels in (("vector", "tuned"), ("numba",))
    ]
    ratios = " | ".join(f"{time / seconds:.2g}" if time else "" for time in best)
    print(
        f"| {name} | {type(returns.solver).__name__}, {tol:g} | {missed:.4f} | {seconds:.2g} | {first:.1f} "
        f"| {'{:,} × {:,}'.format(*sizes) if sizes else ''} | {ratios} |",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    print("| model | solver, tol | true error | warm, s | first call, s | the peers' paths × steps | Diffrax | Numba |")
    print("| --- " * 8 + "|")
    for name in sys.argv[1:] or MODELS:
        compare(name)
