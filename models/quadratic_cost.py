"""The cost of a noisy system that is pulled towards 0. Its return has a long left tail."""

import sdeprob as sp

model = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: -(x**2), discount_rate=0.5)
