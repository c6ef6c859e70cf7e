"""What dates and switches cost Monte Carlo, in compiling and in throughput.

python -m benchmarks.dates

Each case runs in a fresh process, so that none finds another's compiled code.
"""

from benchmarks.timing import in_new_process, machine

PATHS, STEPS, REPEATS = 2**15, 5040, 3
FIXING = "reward=lambda x: x / 252, update=lambda x: 0.999 * x"
CASES = {
    "no date": "reward=lambda x: x",
    "one date": f"reward=lambda x: x, events=[sp.At([5.0], {FIXING})]",
    "2,520 listed dates": f"reward=lambda x: x, events=[sp.At(np.arange(1, 2521) / 252, {FIXING})]",
    "2,520 dates by every": f"reward=lambda x: x, events=[sp.At(every=1 / 252, {FIXING})]",
    "one switch": "reward=lambda x, t: x * (t > 5)",
    "2,519 switches": "reward=lambda x, t: x * (126 * t % 1 < 0.5)",
}
SCRIPT = """
import numpy as np, sdeprob as sp
from benchmarks.timing import first_and_best
model = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=0.5, horizon=10.0, {})
solver = sp.MonteCarlo(paths={}, steps={})
print(*first_and_best(lambda: model.evaluate_returns(solver=solver, tol=1, progress=False)))
"""

if __name__ == "__main__":
    print(f"{machine()}; ten years, {PATHS} paths of {STEPS} steps; the best of {REPEATS} processes")
    for name, arguments in CASES.items():
        runs = [
            list(map(float, in_new_process(SCRIPT.format(arguments, PATHS, STEPS)).output.split()))
            for _ in range(REPEATS)
        ]
        compiling, seconds = min(first - best for first, best in runs), min(best for _, best in runs)
        print(f"{name:22} compiling {compiling:.1f} s, {PATHS * STEPS / seconds / 1e6:.0f} M path-steps/s", flush=True)
