"""An insurer collects premiums, meets claims, and pays out all surplus above a barrier until it is ruined."""

from numpyro.distributions import Exponential, TransformedDistribution
from numpyro.distributions.transforms import AffineTransform

import sdeprob as sp

model = sp.Model(
    x0=5.0,
    drift=lambda premium: premium,
    jumps=[
        sp.Jumps(
            rate=lambda frequency: frequency,
            size=lambda claim: TransformedDistribution(Exponential(1.0), AffineTransform(0.0, -claim)),
        )
    ],
    discount_rate=0.05,
    boundaries=[sp.Absorb(below=0.0, name="ruin"), sp.Reflect(above=lambda barrier: barrier, reward=1.0)],
    params={"premium": 1.5, "frequency": 1.0, "claim": 1.0, "barrier": 6.0},
)
