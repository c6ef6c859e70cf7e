"""A mean-reverting cash flow. Its return is Gaussian."""

import sdeprob as sp

model = sp.Model(
    x0=1.0,
    drift=lambda x, theta, level: theta * (level - x),
    diffusion=lambda sigma: sigma,
    reward=lambda x: x,
    discount_rate=0.5,
    params={"theta": 1.0, "level": 0.0, "sigma": 1.0},
)
