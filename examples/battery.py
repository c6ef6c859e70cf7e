"""A battery that trades for the best mean, beside one that trades for the best worst tenth.

python -m examples.battery
"""

import matplotlib.pyplot as plt
import numpy as np

import sdeprob as sp
from models.battery import model

profits = np.linspace(-0.5, 2, 300)
figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
for name, objective in {"best mean": None, "best CVaR": sp.CVaR(0.1)}.items():
    best = model.optimize_policy(objective=objective)
    returns = best.evaluate_returns(solver=sp.MonteCarlo(), target=sp.CVaR(0.1), tol=0.1, seed=1, budget=60)
    bar = returns.error * abs(returns.sample(10_000) - returns.quantile(0.5)).mean()
    print(f"{name}: mean {returns.mean():.3f}, CVaR of the worst tenth {returns.cvar(0.1):.3f} ± {bar:.3f}")
    axes.plot(profits, returns.cdf(profits), label=name)
axes.set(xlabel="profit", ylabel="CDF")
axes.legend()
figure.savefig("battery.png", dpi=110)
