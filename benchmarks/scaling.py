"""Time and memory at ten times the usual sizes, and cold starts. Each runs in a new process.

python -m benchmarks.scaling
"""

import tempfile

from benchmarks.timing import SETUP, in_new_process, machine

USUAL = {"paths": 10**5, "steps": 100, "starts": 1, "dimension": 1}
SCRIPT = """
import time, warnings, numpy as np, sdeprob as sp
from tests.families import quadratic
warnings.simplefilter("ignore")
model = quadratic(d={dimension})[0]
starts = np.multiply.outer(np.linspace(1, 2, {starts}), model.x0)
for _ in range(2):
    begun = time.perf_counter()
    model.evaluate_returns(starts, solver=sp.MonteCarlo(paths={paths}, steps={steps}), progress=False)
print(time.perf_counter() - begun)
"""
CACHE = """
import jax
jax.config.update("jax_compilation_cache_dir", {!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
"""

if __name__ == "__main__":
    print(machine())
    for change in [{}, *({name: 10 * size} for name, size in USUAL.items())]:
        run = in_new_process(SCRIPT.format(**USUAL | change))
        print(f"{change or USUAL!s:62} {float(run.output):7.2f} s once compiled, {run.megabytes:.0f} MB", flush=True)
    example = SETUP + "print(model.evaluate_returns())"
    print(f"the README's example from a cold start: {in_new_process(example).seconds:.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        kept = [in_new_process(CACHE.format(folder) + example).seconds for _ in range(2)]
    print(f"with compiled code kept from an earlier run: {kept[1]:.1f} s")
