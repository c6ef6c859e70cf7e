"""A perpetuity on geometric Brownian motion. Its value is inverse gamma (Dufresne, 1990)."""

import sdeprob as sp

model = sp.Model(
    x0=1.0,
    drift=lambda x, growth: growth * x,
    diffusion=lambda x, sigma: sigma * x,
    reward=lambda x: x,
    discount_rate=0.1,
    params={"growth": 0.02, "sigma": 0.2},
)
