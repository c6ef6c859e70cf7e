"""The Cramér distance of each family of features against its count and its slope, on small chains.

The chains are in the style of Wenliang and others (2024). The baselines are categorical dynamic
programming with as many atoms, and a point mass at the mean.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from numpyro.distributions import Normal

import sdeprob as sp

FORWARD = np.eye(5, k=1)
CHAINS = {
    "random walk": sp.MarkovChain((FORWARD + FORWARD.T) / 2, [0, 0, 0, 0, 1], 0.9),
    "directed chain, Gaussian reward": sp.MarkovChain(FORWARD, [0, 0, 0, 0, Normal(1.0, 1.0)], 0.9),
}
SLOPED = ["Sigmoid", "Tanh", "Erf", "Gaussian", "Parabolic", "Quartic"]
COUNTS, SLOPES = [8, 16, 32, 64], [0.25, 0.5, 1, 2, 4, 8, 16, 32]
STATES, Z = np.arange(5), np.linspace(-5, 7, 4001)


def squared_cramer(cdfs, truth):
    """At the worst state."""
    return np.trapezoid((cdfs - truth) ** 2, Z).max()


def draw(chain, by_count, by_slope):
    reference = chain.evaluate_returns(STATES, solver=sp.MonteCarlo(paths=200_000), progress=False)
    truth = reference.cdf(Z)

    def score(solver):
        return squared_cramer(chain.evaluate_returns(STATES, solver=solver, progress=False).cdf(Z), truth)

    for name in [*SLOPED, "Indicators", "Sinusoids", "Polynomials"]:
        family, counts = getattr(sp.sketch, name), [2, 4, 8] if name == "Polynomials" else COUNTS
        by_count.loglog(counts, [score(sp.SketchDP(features=family(n))) for n in counts], ".-", label=name)
        if name in SLOPED:
            by_slope.loglog(SLOPES, [score(sp.SketchDP(features=family(32, slope=s))) for s in SLOPES], ".-")
    categorical = [score(sp.CategoricalDP(atoms=count)) for count in COUNTS]
    by_count.loglog(COUNTS, categorical, "k--", label="categorical DP")
    by_slope.axhline(categorical[COUNTS.index(32)], color="k", linestyle="--")
    point_mass = squared_cramer(reference.mean()[:, None] <= Z, truth)
    for axes in (by_count, by_slope):
        axes.set_xscale("log", base=2)
        axes.axhline(point_mass, color="k", linestyle=":", label="point mass")


warnings.simplefilter("ignore", sp.AccuracyWarning)  # the sizes are small on purpose
figure, rows = plt.subplots(len(CHAINS), 2, figsize=(10, 7), sharey="row", layout="constrained")
for (title, chain), (by_count, by_slope) in zip(CHAINS.items(), rows, strict=True):
    draw(chain, by_count, by_slope)
    by_count.set(title=title, xlabel="features", ylabel="squared Cramér distance")
    by_slope.set(title="32 features", xlabel="slope")
figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside right center")
figure.savefig("sketch_features.png")
print("Wrote sketch_features.png")
