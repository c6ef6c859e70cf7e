"""Fit Vasicek and CIR to the US Treasury bill rate, compare them by LOO, and value a ten-year annuity.

python -m examples.interest_rates        (needs statsmodels, from the `dev` extra)

The data are statsmodels' `macrodata`, compiled by Skipper Seabold from the Federal Reserve Bank of
St. Louis' FRED: the three-month rate, each quarter from 1959 to 2009. They are in the public domain.
"""

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
from numpyro.distributions import LogNormal
from statsmodels.datasets import macrodata

import sdeprob as sp

rates = macrodata.load_pandas().data["tbilrate"].to_numpy() / 100
vasicek = sp.Model(
    x0=rates[-1],
    drift=lambda x, kappa, level: kappa * (level - x),
    diffusion=lambda sigma: sigma,
    reward=1.0,
    discount_rate=lambda x: x,
    horizon=10.0,
    params={"kappa": LogNormal(-1.5, 0.7), "level": LogNormal(-3.0, 0.4), "sigma": LogNormal(-3.5, 1.0)},
)
cir = vasicek.replace(diffusion=lambda x, sigma: sigma * jnp.sqrt(x), nonnegative=True)

fits = {"Vasicek": vasicek.fit(rates, 0.25), "CIR": cir.fit(rates, 0.25)}
for name, fit in fits.items():
    print(name, fit)
print(az.compare({name: fit.to_arviz() for name, fit in fits.items()}).iloc[:, :5])

annuity = fits["CIR"].model.evaluate_returns()
print(annuity)
az.plot_trace(fits["CIR"].to_arviz())
plt.savefig("interest_rates_trace.png", dpi=110)
az.plot_forest(annuity.to_arviz(tail="upper"), var_names=["returns", "returns_mean", "returns_cvar"], combined=True)
plt.savefig("annuity.png", dpi=110, bbox_inches="tight")
