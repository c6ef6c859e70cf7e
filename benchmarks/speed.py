"""Throughput at equal sizes, and the time to a true error of 0.005, beside hand-written loops.

python -m benchmarks.speed [CASE ...]        (needs the `bench` extra; torchsde is included if it is installed)

It runs on whatever JAX's default device is, a GPU included.
"""

import importlib.util
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import sdeprob as sp
from benchmarks import peers
from benchmarks.timing import first_and_best, machine
from sdeprob.paths import threefry
from sdeprob.paths.costs import chunk_size
from sdeprob.problem.build import build_problem
from sdeprob.threads import ONE_CORE, in_threads
from tests.families import LEVELS, case

GOAL, STEPS, MANY = 0.005, 256, 2**18


def ours(name, *, is_even=False):
    model, until = case(name)[0], peers.LOOPS[name].until if case(name)[0].horizon is None else None

    def run(paths, steps, seed):
        solver = sp.MonteCarlo(paths=paths, steps=steps, until=until, growth=1 if is_even else None)
        return model.evaluate_returns(solver=solver, seed=seed, progress=False).quantile(LEVELS)

    return run


def noise_alone(name):
    size, motions = chunk_size(build_problem(case(name)[0])), np.prod(peers.LOOPS[name].noise, dtype=int)

    @partial(jax.jit, compiler_options=ONE_CORE)
    def chunk(pairs):
        def draw(pair, last):
            key = (last[0, 0].real.astype(np.uint32), np.uint32(0))  # so that no turn can be skipped
            channels, paths = jnp.arange(motions, dtype=np.uint32)[:, None], jnp.arange(size, dtype=np.uint32)
            return threefry.normal_pairs(key, channels, paths, pair.astype(np.uint32))

        return jax.lax.fori_loop(0, pairs, draw, jnp.zeros((motions, size), np.complex64))

    return lambda paths, steps, _: list(in_threads(lambda _: np.asarray(chunk(steps // 2)), range(-(-paths // size))))


def error(name, draws):
    truth = case(name)[1]
    return np.abs(np.quantile(draws, LEVELS) - truth).mean() / np.abs(truth - np.median(truth)).mean()


def least_sizes(name, run, *, is_independent):
    """The least paths times steps that reach the goal in the mean of 3 samples. Finer steps may need fewer paths."""
    found = None
    for steps in (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096):
        if not found and error(name, run(2**14, steps, 0)) > 4 * GOAL:
            continue
        if (is_independent or not found) and error(name, draws := run(MANY, steps, 0)) > 0.85 * GOAL:
            continue
        for paths in (*(2**power for power in range(11, 16)), 3 * 2**14, 2**16, 3 * 2**15, 2**17, 3 * 2**16, MANY):
            if found and paths * steps >= np.prod(found):
                return found
            samples = (
                np.roll(draws, seed * MANY // 3)[:paths] if is_independent else run(paths, steps, seed)
                for seed in (1, 2, 3)
            )
            if np.mean([error(name, sample) for sample in samples]) <= GOAL:
                found = (paths, steps)
                break
    return found


def compare(name):
    runs = {
        "sdeprob": ours(name, is_even=True),
        **{f"diffeqsolve, {form}": peers.with_diffrax(name, form) for form in ("plain", "tuned", "vector")},
        "Numba": peers.with_numba(name),
        **({"torchsde": peers.with_torchsde(name)} if importlib.util.find_spec("torchsde") else {}),
        "our noise alone": noise_alone(name),
    }
    paths = (2**13 if name.endswith("50d") else 2**18) * (1 if jax.default_backend() == "cpu" else 16)
    print(f"\n{name}: {paths} paths of {STEPS} steps")
    rates = {}
    for label, run in runs.items():
        first, best = first_and_best(partial(run, paths, STEPS, 0), 1 if label.endswith(("torchsde", "plain")) else 3)
        rates[label] = paths * STEPS / best / 1e6
        print(
            f"  {label:24} {rates[label]:7.1f} M path-steps/s, ours {rates['sdeprob'] / rates[label]:5.2f} times it; "
            f"compiling {max(first - best, 0):.1f} s",
            flush=True,
        )

    # The peers take the same steps, so the sizes that the fastest needs serve them all.
    theirs = least_sizes(name, runs[max(list(runs)[1:5], key=rates.get)], is_independent=True)
    own = least_sizes(name, ours(name), is_independent=False)
    seconds = first_and_best(partial(ours(name), *own, 1))[1]
    print(f"  to a true error of {GOAL}: sdeprob {own}, {seconds:.3f} s; the peers need {theirs}")
    for label in list(runs)[1:-1]:
        scaled = np.prod(theirs) / rates[label] / 1e6
        print(f"  {label:24} {scaled:7.2f} s at that rate; {scaled / seconds:.1f} times ours")
    automatic = partial(case(name)[0].evaluate_returns, tol=GOAL, progress=False)
    returns, seconds = automatic(), first_and_best(automatic, 1)[1]
    print(f"  automatic: {seconds:.2f} s, true error {error(name, returns.quantile(LEVELS)):.4f}, {returns.solver}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for name in sys.argv[1:] or peers.LOOPS:
        compare(name)
