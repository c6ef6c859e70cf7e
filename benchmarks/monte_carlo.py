"""Monte Carlo's throughput beside hand-written loops, its start-up time, and its memory.

python -m benchmarks.monte_carlo
"""

from functools import partial

import jax
import numpy as np

import sdeprob as sp
from benchmarks import peers
from benchmarks.timing import SETUP, first_and_best, in_new_process, machine
from models.quadratic_cost import model

PATHS, STEPS, UNTIL = 2**17, 256, 12.0
TREE_PATHS = 2**12  # it would take minutes at full size


def main():
    key, solver = jax.random.key(0), sp.MonteCarlo(paths=PATHS, steps=STEPS, until=UNTIL, growth=1)
    runs = {
        "diffeqsolve, UnsafeBrownianPath": (PATHS, partial(peers.diffrax_loop(PATHS, STEPS, UNTIL), key)),
        "diffeqsolve, VirtualBrownianTree": (
            TREE_PATHS,
            partial(peers.diffrax_loop(TREE_PATHS, STEPS, UNTIL, tree=True), key),
        ),
        "lax.scan": (PATHS, partial(peers.scan_loop(PATHS, STEPS, UNTIL), key)),
        "NumPy": (PATHS, partial(peers.numpy_loop, PATHS, STEPS, UNTIL)),
        "sdeprob, with its error estimate": (
            PATHS,
            lambda: model.evaluate_returns(solver=solver, tol=0.05).mean(),
        ),
    }
    print(f"{machine()}; {PATHS} paths, {STEPS} steps")
    print(f"{'':34} {'M path-steps/s':>14} {'ratio':>6} {'compile s':>10} {'mean':>8}")
    reference = None
    for name, (paths, run) in runs.items():
        first, best = first_and_best(run)
        rate = paths * STEPS / best / 1e6
        reference = reference or rate
        print(f"{name:34} {rate:14.1f} {rate / reference:6.2f} {max(first - best, 0):10.1f} {np.mean(run()):8.4f}")

    cold, _ = in_new_process(SETUP + "print(model.evaluate_returns())")
    _, warm = first_and_best(lambda: str(model.evaluate_returns()))
    print(f"README example: {cold:.1f} s from a cold start, {warm:.2f} s when called again")
    _, warm = first_and_best(lambda: str(model.evaluate_returns(solver=sp.MonteCarlo())))
    print(f"The same by Monte Carlo: {warm:.2f} s when called again")
    script = f"print(model.evaluate_returns(solver=sp.MonteCarlo(paths=10**7, steps={STEPS}), progress=False))"
    seconds, memory = in_new_process(SETUP + script)
    print(f"10 million paths: {seconds:.1f} s, {memory:.0f} MB at the peak")


if __name__ == "__main__":
    main()
