"""The particle scheme as the thesis prints it, beside ours and the truth, as the noise varies.

On this model the return is Gaussian, with a standard deviation of 2σ/3. The printed scheme gives each quantile the
mean's equation and a temperature of its own, so its spread does not depend on σ.
"""

import matplotlib.pyplot as plt
import numpy as np

import sdeprob as sp

RATE, TEMPERATURE = 0.5, 0.04
model = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=1.0, reward=lambda x: x, discount_rate=RATE)


def printed_scheme(sigma, particles=500, step=0.02, steps=1500):
    """Langevin steps on `L q + r - βq`, with central differences, at a fixed temperature."""
    rng, x = np.random.default_rng(0), np.linspace(-3, 3, 25)[:, None]
    q, spacing = np.zeros((len(x), particles)), 0.25
    for _ in range(steps):
        wide = np.pad(q, ((1, 1), (0, 0)), "reflect", reflect_type="odd")
        generated = -x * (wide[2:] - wide[:-2]) / (2 * spacing) + sigma**2 / 2 * np.diff(wide, 2, axis=0) / spacing**2
        q = np.sort(q + step * (generated + x - RATE * q) + np.sqrt(TEMPERATURE * step) * rng.normal(size=q.shape))
    return q[abs(x[:, 0] - 1).argmin()]


sigmas = np.array([0.0, 0.1, 0.5, 1.0])
spreads = {"truth": 2 * sigmas / 3, "as printed": [printed_scheme(sigma).std() for sigma in sigmas]}
for solver in (sp.JKO(), sp.SVGD(), sp.Langevin()):
    runs = [model.replace(diffusion=sigma).evaluate_returns(solver=solver, tol=0.02) for sigma in sigmas]
    spreads[type(solver).__name__] = [returns.std() for returns in runs]

print(f"{'σ':12}", *(f"{sigma:7.1f}" for sigma in sigmas))
figure, axes = plt.subplots(figsize=(5.5, 3.4), layout="constrained")
for (name, values), style in zip(spreads.items(), ["k-", "s--", "o", "x", "+"], strict=True):
    print(f"{name:12}", *(f"{value:7.3f}" for value in values))
    axes.plot(sigmas, values, style, label=name, fillstyle="none", markersize=9)
axes.set(xlabel="σ", ylabel="standard deviation of the return")
axes.legend()
figure.savefig("printed_scheme.png", dpi=110)
