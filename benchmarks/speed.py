"""Default calls beside hand-written loops that are sized, in hindsight, to the same true error.

It runs on JAX's default device.
"""

from collections import defaultdict
from functools import cache

import numpy as np
from scipy import stats

import sdeprob as sp
from benchmarks import numba_peers, peers
from benchmarks.balancing import bare_loop
from benchmarks.models import TITLES, declared
from benchmarks.timing import in_new_process, rounded, timed
from models import balancing
from tests import families
from tests.families import LEVELS

LEAST_GOAL = 0.005  # a peer need not match a smaller true error than this
MANY = 2**19  # paths, from which the peers' errors are measured
STEPS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
PATHS = sorted(factor * 2**power for factor in (2, 3) for power in range(11, 18))

# Each script imports what it needs, and then the call is timed.
FIRST_CALLS = {
    "sdeprob": (
        "import numpyro.distributions, sdeprob as sp; from benchmarks.models import declared; sp.Model",
        "declared({name!r}).evaluate_returns()",
    ),
    "plain": ("from benchmarks.peers import with_diffrax", "with_diffrax({name!r}, 'plain')(*{sizes}, 0)"),
    "vector": ("from benchmarks.peers import with_diffrax", "with_diffrax({name!r}, 'vector')(*{sizes}, 0)"),
    "Numba": ("from benchmarks.numba_peers import with_numba", "with_numba({name!r})(*{sizes}, 0)"),
}


def beside_loops():
    yield from map(_compared, TITLES)
    yield _with_a_network()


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


def least_sizes(truth, run, goal, many, candidates=STEPS):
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


def _first_call(label, repeats, **fields):
    """Returns the median seconds in new processes."""
    imports, call = FIRST_CALLS[label]
    lines = [imports, "import time", "began = time.perf_counter()", call, "print(time.perf_counter() - began)"]
    script = "\n".join(lines).format(**fields)
    return np.median([float(in_new_process(script).output) for _ in range(repeats)])


def _default_calls(model, seeds):
    """Returns the time and the quantiles of each."""
    times, results = zip(*(timed(model.evaluate_returns, seed=seed, progress=False) for seed in seeds), strict=True)
    assert all(returns.converged for returns in results)
    return list(times), [returns.quantile(LEVELS) for returns in results]


def _compared(name):
    model, truth = case(name)
    is_large = name.endswith("50d")
    seeds = range(6 if is_large else 12)
    error = np.mean([true_error(truth, quantiles) for quantiles in _default_calls(model, seeds)[1]])

    runs = {form: peers.with_diffrax(name, form) for form in ("vector", "tuned") if name in peers.LOOPS}
    runs["Numba"] = numba_peers.with_numba(name)
    # The peers take the same steps, so one search serves them all.
    sizes = least_sizes(truth, next(iter(runs.values())), max(error, LEAST_GOAL), MANY // (4 if is_large else 1))
    for run in runs.values():
        run(4096 if is_large else sizes[0], sizes[1], 0)

    # The contenders take turns, so that a machine whose speed drifts slows them alike.
    seconds = defaultdict(list)
    for turn in range(1 if is_large else 9):
        seconds["sdeprob"] += _default_calls(model, seeds)[0]
        for label, run in runs.items():
            seconds[label].append(timed(run, *sizes, turn)[0])
    warm = {label: np.median(times) for label, times in seconds.items()}

    def first(label):
        return _first_call(label, 1 if is_large else 3, name=name, sizes=sizes)

    row = {"model": TITLES[name], "true error": rounded(error), "sdeprob": _both(first("sdeprob"), warm["sdeprob"])}
    if name in peers.LOOPS:
        # The plain script holds all its paths at once, which in 50 dimensions is far slower.
        quickest_first = min(map(first, ["vector"] if is_large else ["plain", "vector"]))
        row["JAX loop"] = _both(quickest_first, min(warm["vector"], warm["tuned"]))
    return row | {"Numba": _both(first("Numba"), warm["Numba"])}


def _with_a_network():
    model = balancing.model
    (first, *warm), found = _default_calls(model, range(4))
    reference = sp.MonteCarlo(paths=2**18, steps=2400, until=16, growth=5.33)
    truth = model.evaluate_returns(solver=reference, seed=99, progress=False).quantile(LEVELS)
    error = np.mean([true_error(truth, quantiles) for quantiles in found])
    sizes = least_sizes(truth, bare_loop, error, many=2**16, candidates=STEPS[-6:])
    imports = "from benchmarks.balancing import bare_loop; from benchmarks.timing import first_and_best"
    loop = in_new_process(f"{imports}; print(*first_and_best(lambda: bare_loop(*{sizes}, 0), 2))")
    return {
        "model": "Cart-pole under a network",
        "true error": rounded(error),
        "sdeprob": _both(first, np.median(warm)),
        "JAX loop": _both(*map(float, loop.output.split())),
    }


def _both(first, warm):
    return f"{rounded(first)} / {rounded(warm)}"
