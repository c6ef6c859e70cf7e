"""Models with priors, and gappy series drawn from their exact transitions. Tests and benchmarks share them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import LogNormal, Normal, TransformedDistribution, Uniform
from numpyro.distributions.transforms import AffineTransform

import sdeprob as sp
from sdeprob.inference.fitting import likelihood_of
from sdeprob.inference.observations import observations
from sdeprob.inference.series import noise_by_component
from sdeprob.problem.build import build_problem


def log_likelihoods(model, times, states, steps, *, latent=(), noise=None, route=None):
    """Of each row but the first, for a model with no priors. `route` is the filter that must be used."""
    with jax.enable_x64(True):
        seen = observations(model._layout, states, times, None, 0.0, latent)
        found = likelihood_of(model, build_problem(model), seen, noise_by_component(model, noise, latent))[0]
        assert route is None or route in found.method
        return np.asarray(jax.jit(lambda found: found.terms({}, steps))(found.adapted({})))[1:]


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


def noisy():
    model = mean_reverting(is_square_root=False)
    return model.replace(x0=1.0, params={"blur": LogNormal(-1.6, 0.3)})


def panel(rng, count, kappa, level, sigma, level_spread):
    """A long table of series of different lengths; and the level of each."""
    levels, rows = level * np.exp(level_spread * rng.normal(size=count)), []
    for at, own in enumerate(levels):
        times, states = series(rng, 20 + 3 * at, kappa, own, sigma, is_square_root=False)
        rows.append(pd.DataFrame({"id": f"unit {at}", "t": times, "x": states}))
    return pd.concat(rows, ignore_index=True).sample(frac=1, random_state=0), levels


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
    """Daily, by Euler's steps of a fiftieth of a day; and the variances."""
    step, log_price, v, rows = 1 / 252 / 50, np.log(100), rng.lognormal(-3.2, 0.3), []
    for day in rng.normal(size=(count, 50, 2)) * step**0.5:
        rows.append((np.exp(log_price), v))
        for own, other in day.tolist():
            log_price += (mu - v / 2) * step + v**0.5 * (rho * own + (1 - rho**2) ** 0.5 * other)
            v = abs(v + kappa * (level - v) * step + xi * v**0.5 * own)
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
    jumps = rng.poisson(rate / 252, count)
    return 100 * np.exp(
        rng.normal((mu - sigma**2 / 2) / 252 + jumps * mean, (sigma**2 / 252 + jumps * spread**2) ** 0.5).cumsum()
    )


def decisions(*, collapses):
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
    """By small steps, each with the chance that a Brownian bridge crosses. Those past the deadline are censored."""
    coherence, step = rng.choice([0.1, 0.4, 1.0], count), 1e-3
    x, times, endings = np.zeros(count), np.full(count, deadline), np.full(count, "horizon")
    for t in np.arange(0, deadline - delay - step / 2, step):
        before, x = x, x + gain * coherence * step + step**0.5 * rng.normal(size=count)
        early, late = height * np.exp(-collapse * np.array([t, t + step]))
        for name, sign in (("right", 1), ("wrong", -1)):
            crosses = (endings == "horizon") & (
                2 * (early - sign * before) * (late - sign * x) < step * rng.exponential(size=count)
            )
            times[crosses], endings[crosses] = t + step * rng.random(crosses.sum()) + delay, name
    return {"rt": times, "choice": endings, "coherence": coherence}


def drawn_from_the_priors(model, seed):
    priors = {name: one for name, one in model.params.items() if hasattr(one, "sample")}
    keys = jax.random.split(jax.random.key(seed), len(priors))
    return {name: float(prior.sample(key)) for (name, prior), key in zip(priors.items(), keys, strict=True)}
