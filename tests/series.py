"""Models with priors, and gappy series drawn from their exact transitions. Tests and benchmarks share them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import LogNormal, Normal, TransformedDistribution, Uniform
from numpyro.distributions.transforms import AffineTransform

import sdeprob as sp
from sdeprob.inference.fitting import series_likelihood
from sdeprob.inference.inputs import input_shapes
from sdeprob.inference.observations import observations
from sdeprob.inference.series import noise_by_component


def log_likelihoods(model, times, states, steps, *, latent=(), noise=None, route=None):
    """Returns the term of each row but the first, for a model with no priors. `route` must be in the method's name."""
    with jax.enable_x64(True):
        observed = observations(model._layout, states, times, None, 0.0, latent, None, input_shapes(model))
        noise_levels = noise_by_component(model, noise, latent)
        likelihood, _ = series_likelihood(model, observed, noise_levels)
        assert route is None or route in likelihood.method
        terms = jax.jit(lambda adapted: adapted.terms({}, steps))(likelihood.adapted({}))
        return np.asarray(terms)[1:]


def mean_reverting(*, is_square_root):
    """Returns the Cox-Ingersoll-Ross model if `is_square_root`, and otherwise the Ornstein-Uhlenbeck model."""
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
    """Returns the times and the states of `mean_reverting`. The mean gap is 0.7, so one Euler step would be far off."""
    times = np.cumsum(0.35 * rng.geometric(0.5, count))
    states = [1.0]
    for fade in np.exp(-kappa * np.diff(times)):
        if is_square_root:
            scale = sigma**2 * (1 - fade) / (4 * kappa)
            states.append(scale * rng.noncentral_chisquare(4 * kappa * level / sigma**2, states[-1] * fade / scale))
        else:
            states.append(rng.normal(level + (states[-1] - level) * fade, sigma * np.sqrt((1 - fade**2) / (2 * kappa))))
    return times, np.array(states)


def noisy():
    """Returns the Ornstein-Uhlenbeck model with a parameter `blur`, for the standard deviation of measurement."""
    model = mean_reverting(is_square_root=False)
    return model.replace(x0=1.0, params={"blur": LogNormal(-1.6, 0.3)})


def panel(rng, count, kappa, level, sigma, level_spread):
    """Returns a shuffled long table of Ornstein-Uhlenbeck series of different lengths, and the level of each."""
    levels = level * np.exp(level_spread * rng.normal(size=count))
    tables = []
    for unit, unit_level in enumerate(levels):
        times, states = series(rng, 20 + 3 * unit, kappa, unit_level, sigma, is_square_root=False)
        tables.append(pd.DataFrame({"id": f"unit {unit}", "t": times, "x": states}))
    return pd.concat(tables, ignore_index=True).sample(frac=1, random_state=0), levels


def heston():
    return sp.Model(
        x0={"s": 100.0, "v": LogNormal(-3.2, 0.3)},
        drift=lambda s, v, mu, kappa, level: {"s": mu * s, "v": kappa * (level - v)},
        diffusion=lambda s, v, xi: {"s": s * jnp.sqrt(v), "v": xi * jnp.sqrt(v)},
        correlation=lambda rho: rho,
        nonnegative="v",
        horizon=0.25,
        terminal_reward=lambda v: v,
        params={
            "mu": Normal(0.05, 0.1),
            "kappa": LogNormal(1.3, 0.3),
            "level": LogNormal(-3.1, 0.3),
            "xi": LogNormal(-1.1, 0.2),
            "rho": Uniform(-0.8, -0.2),
        },
    )


def heston_prices(rng, count, mu, kappa, level, xi, rho):
    """Returns daily prices and variances, by Euler's steps of a fiftieth of a day."""
    step = 1 / 252 / 50
    log_price = np.log(100)
    v = rng.lognormal(-3.2, 0.3)
    rows = []
    for day in rng.normal(size=(count, 50, 2)) * step**0.5:
        rows.append((np.exp(log_price), v))
        for variance_noise, independent_noise in day.tolist():
            price_noise = rho * variance_noise + (1 - rho**2) ** 0.5 * independent_noise
            log_price += (mu - v / 2) * step + v**0.5 * price_noise
            v = abs(v + kappa * (level - v) * step + xi * v**0.5 * variance_noise)
    return np.transpose(rows)


def merton():
    return sp.Model(
        x0=100.0,
        drift=lambda x, mu: mu * x,
        diffusion=lambda x, sigma: sigma * x,
        jumps=[
            sp.Jumps(
                lambda rate: rate,
                lambda x, mean, spread: TransformedDistribution(LogNormal(mean, spread), AffineTransform(-x, x)),
            )
        ],
        params={
            "mu": Normal(0.05, 0.1),
            "sigma": LogNormal(-1.7, 0.2),
            "rate": LogNormal(2.0, 0.4),
            "mean": Normal(-0.03, 0.02),
            "spread": LogNormal(-3.0, 0.3),
        },
    )


def merton_prices(rng, count, mu, sigma, rate, mean, spread):
    """Returns daily prices. Given the number of jumps in a day, its log return is normal."""
    jumps = rng.poisson(rate / 252, count)
    means = (mu - sigma**2 / 2) / 252 + jumps * mean
    variances = sigma**2 / 252 + jumps * spread**2
    return 100 * np.exp(rng.normal(means, variances**0.5).cumsum())


def decisions(*, collapses):
    """Returns a drift-diffusion model of a choice between two answers, with bounds that are fixed or that collapse."""

    def bound(t, height, collapse):
        return height * jnp.exp(-collapse * t)

    fixed = [
        sp.Absorb(above=lambda height: height, name="right"),
        sp.Absorb(below=lambda height: -height, name="wrong"),
    ]
    moving = [
        sp.Absorb(above=bound, name="right"),
        sp.Absorb(below=lambda t, height, collapse: -bound(t, height, collapse), name="wrong"),
    ]
    params = {"gain": Normal(1.5, 0.5), "height": LogNormal(0.0, 0.2), "delay": Uniform(0.1, 0.4), "coherence": 0.5}
    return sp.Model(
        x0=0.0,
        drift=lambda gain, coherence: gain * coherence,
        diffusion=1.0,
        boundaries=moving if collapses else fixed,
        params=params | ({"collapse": LogNormal(-0.7, 0.4)} if collapses else {}),
    )


def choices(rng, count, gain, height, delay, collapse=0.0, deadline=2.5):
    """Returns trials of `decisions`, with those past the deadline censored.

    It takes small steps, each with the chance that a Brownian bridge crosses a bound.
    """
    coherence = rng.choice([0.1, 0.4, 1.0], count)
    step = 1e-3
    x = np.zeros(count)
    times = np.full(count, deadline)
    endings = np.full(count, "horizon")
    for t in np.arange(0, deadline - delay - step / 2, step):
        before = x
        x = x + gain * coherence * step + step**0.5 * rng.normal(size=count)
        bound_before, bound_after = height * np.exp(-collapse * np.array([t, t + step]))
        for name, sign in (("right", 1), ("wrong", -1)):
            exponent = 2 * (bound_before - sign * before) * (bound_after - sign * x)
            crosses = (endings == "horizon") & (exponent < step * rng.exponential(size=count))
            times[crosses] = t + step * rng.random(crosses.sum()) + delay
            endings[crosses] = name
    return {"rt": times, "choice": endings, "coherence": coherence}


def drawn_from_the_priors(model, seed):
    """Returns one value of each parameter that has a prior."""
    priors = {name: value for name, value in model.params.items() if hasattr(value, "sample")}
    keys = jax.random.split(jax.random.key(seed), len(priors))
    return {name: float(prior.sample(key)) for (name, prior), key in zip(priors.items(), keys, strict=True)}
