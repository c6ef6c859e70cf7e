"""An insurer's discounted dividends, its chance of ruin, and its tail risk, for three dividend barriers.

python -m examples.insurer
"""

import sdeprob as sp
from models.insurer import model

print(f"{'barrier':>7} {'mean':>7} {'CVaR 20%':>9} {'99.5%':>7} {'ruin within 10 years':>21}")
for barrier in (3.0, 6.0, 9.0):
    insurer = model.replace(params={"barrier": barrier})
    dividends = insurer.evaluate_returns(target=sp.Quantile(0.995), tol=0.02)
    ruin = insurer.replace(horizon=10.0).exit_times(tol=0.02).probability("ruin")
    mean, cvar, best = dividends.mean(), dividends.cvar(0.2), dividends.quantile(0.995)
    print(f"{barrier:7.0f} {mean:7.2f} {cvar:9.2f} {best:7.2f} {ruin:21.3f}")

print("With no dividends:", model.replace(boundaries=model.boundaries[:1]).exit_times(tol=0.03), sep="\n")
model.evaluate_returns().plot(alpha=0.2).savefig("insurer.png", dpi=110)
