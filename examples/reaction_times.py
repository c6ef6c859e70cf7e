"""The chance of each choice, and the law of its reaction time, when the bounds collapse.

python -m examples.reaction_times
"""

import matplotlib.pyplot as plt
import numpy as np

from models.collapsing_bounds import model

choices = model.exit_times()
print(choices)

times = np.linspace(0, 3, 300)
figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
for name, sign in (("right", 1), ("wrong", -1)):
    axes.fill_between(times, sign * choices.probability(name) * choices[name].pdf(times), alpha=0.6, label=name)
axes.set(xlabel="reaction time", ylabel="density")
axes.legend()
figure.savefig("reaction_times.png", dpi=110)
