"""The linear-quadratic regulator: hold an unstable system near 0, at a cost for each push."""

import sdeprob as sp

model = sp.Model(
    x0=1.0,
    drift=lambda x, action: 0.2 * x + action,
    diffusion=0.7,
    reward=lambda x, action: -(x**2 + 0.5 * action**2).sum(),
    discount_rate=0.5,
    actions=sp.Interval(-50.0, 50.0),
    policy=lambda x: -x,  # a first guess, which optimize_policy replaces
)
