"""Models with priors, and gappy series drawn from their exact transitions. Tests and benchmarks share them."""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import LogNormal

import sdeprob as sp


def mean_reverting(*, is_square_root):
    return sp.Model(
        x0=1.0,
        drift=lambda x, kappa, level: kappa * (level - x),
        diffusion=(lambda x, sigma: sigma * jnp.sqrt(x)) if is_square_root else (lambda sigma: sigma),
        nonnegative=is_square_root,
        reward=lambda x: x,
        discount_rate=0.5,
        params={"kappa": LogNormal(0.0, 0.3), "level": LogNormal(0.0, 0.3), "sigma": LogNormal(-0.7, 0.25)},
    )


def series(rng, count, kappa, level, sigma, *, is_square_root):
    """Times and states. The mean gap is 0.7, so one Euler step would be far off."""
    times, states = np.cumsum(0.35 * rng.geometric(0.5, count)), [1.0]
    for fade in np.exp(-kappa * np.diff(times)):
        if is_square_root:
            scale = sigma**2 * (1 - fade) / (4 * kappa)
            states.append(scale * rng.noncentral_chisquare(4 * kappa * level / sigma**2, states[-1] * fade / scale))
        else:
            states.append(rng.normal(level + (states[-1] - level) * fade, sigma * np.sqrt((1 - fade**2) / (2 * kappa))))
    return times, np.array(states)
