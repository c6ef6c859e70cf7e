"""A firm pays out all surplus above a barrier, until it is ruined."""

import sdeprob as sp

model = sp.Model(
    x0=1.0,
    drift=0.5,
    diffusion=1.0,
    discount_rate=0.1,
    boundaries=[sp.Absorb(below=0.0, name="ruin"), sp.Reflect(above=lambda barrier: barrier, reward=1.0)],
    params={"barrier": 2.5},
)
