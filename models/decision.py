"""Evidence drifts until it meets one of two bounds. Waiting costs, and only one choice is right."""

import sdeprob as sp

model = sp.Model(
    x0=0.0,
    drift=lambda evidence: evidence,
    diffusion=1.0,
    reward=-0.1,
    discount_rate=0.3,
    boundaries=[
        sp.Absorb(above=1.0, reward=2.0, name="right"),
        sp.Absorb(below=-1.0, reward=-1.0, name="wrong"),
    ],
    params={"evidence": 0.5},
)
