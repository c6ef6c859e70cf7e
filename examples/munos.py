"""Munos' problem: the best policy, its fan chart and its quantile curves, as in figures 5.1 and 5.2 of Wiltzer (2021).

python -m examples.munos
"""

import matplotlib.pyplot as plt
import numpy as np

from models.munos import model

best, x = model.optimize_policy(), np.linspace(0, 1, 10_001)
print(f"The policy switches at {np.mean(best.policy(x) < 0):.4f}; exactly, at {model.params['switch']:.4f}.")

field = best.solve(over=(0, 1))
field.plot().savefig("munos_fan.png", dpi=110)

levels = np.linspace(0.01, 0.99, 99)
figure, panels = plt.subplots(2, 3, figsize=(9, 5), sharex=True, sharey=True, layout="constrained")
for axes, start in zip(panels.flat, (0.05, 0.15, 0.25, 0.75, 0.85, 0.95), strict=True):
    axes.plot(levels, field(start).quantile(levels))
    axes.set_title(f"x = {start}")
figure.supxlabel("level")
figure.supylabel("quantile of the return")
figure.savefig("munos_quantiles.png", dpi=110)
