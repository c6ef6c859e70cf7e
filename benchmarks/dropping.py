"""Monte Carlo on two barriers, with and without sparing the steps of paths that have ended.

python -m benchmarks.dropping
"""

from functools import partial
from unittest import mock

import sdeprob as sp
from benchmarks.timing import first_and_best, machine
from sdeprob.simulation import dropping
from tests.families import case

if __name__ == "__main__":
    print(machine())
    for paths, steps in [(2**18, 256), (2**20, 512)]:
        solver = sp.MonteCarlo(paths=paths, steps=steps, until=6, growth=1)
        run = partial(case("two-barrier")[0].evaluate_returns, solver=solver, progress=False)
        spared = first_and_best(run)[1]
        with mock.patch.object(dropping, "plan_stops", lambda simulation, *_: [int(simulation.save_pairs[-1])]):
            whole = first_and_best(run)[1]
        print(f"{solver}: {spared:.2f} s, and {whole:.2f} s with every step taken: {whole / spared:.1f} times as fast")
