"""How the time and the memory of Monte Carlo grow with its sizes, and with dates, switches and jumps."""

from benchmarks.timing import in_new_process, rounded

SCRIPT = """
import numpy as np, sdeprob as sp
from numpyro.distributions import Normal
from benchmarks.timing import first_and_best
arguments = dict(x0=1.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: (x**2).sum(), horizon=10.0)
model = sp.Model(**arguments | dict({changes}))
solver = sp.MonteCarlo(paths={paths}, steps={steps})
print(*first_and_best(lambda: model.evaluate_returns({starts}, solver=solver, tol=100, progress=False), 2))
"""
USUAL = {"changes": "", "paths": 10**5, "steps": 500, "starts": None}
FIXINGS = "events=[sp.At(every=1 / 252, reward=lambda x: x / 252, update=lambda x: 0.999 * x)]"
CASES = {
    "100,000 paths of 500 steps": {},
    "512 paths of 8 steps": {"paths": 512, "steps": 8},
    "Ten times the paths": {"paths": 10**6},
    "Ten times the starts": {"starts": "np.linspace(1, 2, 10)"},
    "Ten components": {"changes": "x0=np.ones(10)"},
    "16 jumps a path": {"changes": "jumps=[sp.Jumps(1.6, size=Normal(0.0, 0.3))]"},
    "5,040 steps": {"steps": 5040},
    "The same, with 2,520 dates": {"steps": 5040, "changes": FIXINGS},
    "The same, with 2,519 switches": {"steps": 5040, "changes": "reward=lambda x, t: x * (126 * t % 1 < 0.5)"},
}


def sizes():
    for name, changes in CASES.items():
        run = in_new_process(SCRIPT.format(**USUAL | changes))
        first, warm = map(float, run.output.split())
        yield {"run": name, "first, s": rounded(first), "warm, s": rounded(warm), "MB": f"{run.megabytes:.0f}"}
