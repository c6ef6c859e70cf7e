"""The linear-quadratic regulator and Merton's portfolio, beside their closed forms.

python -m examples.classic_control
"""

import math

import numpy as np

from models.merton import model as merton
from models.regulator import model as regulator

best = regulator.optimize_policy()
gain = (math.sqrt(8.01) - 0.1) / 2  # from Riccati's equation
value = -gain / 2 * (1 + 0.7**2 / 0.5)
print(f"regulator: gain {-best.policy(1.0):.4f} ({gain:.4f}), value {best.evaluate_returns().mean():.4f} ({value:.4f})")
best.policy.plot().savefig("regulator.png", dpi=110)

best = merton.optimize_policy()
exact = np.array([0.04 / 0.09 / 0.5, (0.2 - 0.5 * (0.03 + 0.04**2 / 0.09)) / 0.5])
print(f"Merton: share held and rate consumed {np.asarray(best.policy(1.0)).round(4)} ({exact.round(4)})")
print(f"  value {best.evaluate_returns(tol=0.005).mean():.4f} ({2 / math.sqrt(exact[1]):.4f})")
