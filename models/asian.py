"""The average of a stock price over a year.

A call on it costs `exp(-rate) * returns.expect(lambda average: np.maximum(average - strike, 0))`.
"""

import sdeprob as sp

model = sp.Model(
    x0=2.0,
    drift=lambda x, rate: rate * x,
    diffusion=lambda x, sigma: sigma * x,
    reward=lambda x: x,
    horizon=1.0,
    params={"rate": 0.05, "sigma": 0.5},
)
