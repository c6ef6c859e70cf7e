"""A floating-strike lookback put: sell at the year's highest price. The mean return is its price."""

import sdeprob as sp

model = sp.Model(
    x0={"s": 100.0},
    drift=lambda s: 0.05 * s,
    diffusion=lambda s, sigma: sigma * s,
    discount_rate=0.05,
    track={"high": sp.Max("s")},
    horizon=1.0,
    terminal_reward=lambda s, high: high - s,
    params={"sigma": 0.25},
)
