"""How long large fits take, how often their intervals cover, and our Metropolis sampler beside NumPyro's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm, poisson
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import AIES, MCMC, SA
from scipy.optimize import minimize

import sdeprob as sp
from benchmarks.timing import rounded, timed
from sdeprob._runtime.progress import no_progress
from sdeprob.inference.metropolis import Mode, metropolis
from tests import series

SHORT = {"chains": 2, "warmup": 100, "draws": 200, "progress": False}
COLUMNS = {"time": "rt", "ending": "choice", "delay": "delay"}
DAY = 1 / 252  # of a year
OU = series.mean_reverting(is_square_root=False)
CIR = series.mean_reverting(is_square_root=True)

# The samplers are compared at the default sizes of a fit, with the moves that a fit to series makes for each draw.
CHAINS = 4
WARMUP = 300
DRAWS = 500
MOVES = 2
EVALUATIONS = CHAINS * (WARMUP * MOVES // 2 + DRAWS * MOVES)  # of the potential, which every sampler may spend
WALKERS = 10  # of the ensemble sampler, which asks for twice as many as there are parameters
REPEATS = 32  # independent runs of each sampler


def fit_plain(model, rng, truth, count=100, **options):
    times, states = series.series(rng, count, **truth, is_square_root=model is CIR)
    return model.fit(states, times, **options)


def fit_noisy(model, rng, truth, count=150, **options):
    times, states = series.series(rng, count, truth["kappa"], truth["level"], truth["sigma"], is_square_root=False)
    return model.fit(rng.normal(states, truth["blur"]), times, noise="blur", **options)


def fit_heston(model, rng, truth, count=200, **options):
    prices, _ = series.heston_prices(rng, count, **truth)
    return model.fit({"s": prices}, DAY, latent=["v"], **options)


def fit_merton(model, rng, truth, count=250, **options):
    return model.fit(series.merton_prices(rng, count, **truth), DAY, **options)


def fit_panel(model, rng, truth, count=6, **options):
    table, _ = series.panel(rng, count, **truth, level_spread=abs(rng.normal(0, 0.3)))
    return model.fit(table, "t", by="id", vary=["level"], **options)


def fit_decisions(model, rng, truth, count=200, **options):
    return model.fit_exits(series.choices(rng, count, **truth, deadline=8.0), **COLUMNS, **options)


class Case(NamedTuple):
    model: sp.Model
    fit: Callable[..., sp.Fit]  # simulates data from given parameters, and fits the model to them
    count: int  # of data sets where coverage is measured, and of rows where time is


CASES = {
    "OU": Case(OU, fit_plain, 100),
    "CIR": Case(CIR, fit_plain, 50),
    "Noisy OU": Case(series.noisy(), fit_noisy, 50),
    "Heston with a hidden variance": Case(series.heston(), fit_heston, 30),
    "Merton's jumps": Case(series.merton(), fit_merton, 50),
    "A panel of OU": Case(OU, fit_panel, 50),
    "Decisions": Case(series.decisions(collapses=False), fit_decisions, 50),
}
TIMED = {
    "Decisions": Case(series.decisions(collapses=False), fit_decisions, 1000),
    "Decisions with collapsing bounds": Case(series.decisions(collapses=True), fit_decisions, 1000),
    "Heston with a hidden variance": Case(series.heston(), fit_heston, 2500),
}


def coverage():
    """Measures how often the central 90% interval holds a parameter that was drawn from its prior."""
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        shares = []
        for seed in range(case.count):
            truth = series.drawn_from_the_priors(case.model, seed)
            draws = case.fit(case.model, rng, truth, seed=seed, **SHORT)._posterior.chains.params
            ranks = np.array([np.mean(draws[parameter] < value) for parameter, value in truth.items()])
            shares.append(100 * np.mean((ranks > 0.05) & (ranks < 0.95)))
        standard_error = np.std(shares) / case.count**0.5
        yield {"model": name, "data sets": case.count, "covered, %": f"{np.mean(shares):.0f} ± {standard_error:.0f}"}


def times():
    for name, case in TIMED.items():
        truth = series.drawn_from_the_priors(case.model, 0)
        seconds, fit = timed(case.fit, case.model, np.random.default_rng(0), truth, case.count, progress=False)
        draws = fit._posterior.chains.params.values()
        yield {
            "model": name,
            "rows": f"{case.count:,}",
            "seconds": rounded(seconds),
            "worst R-hat": f"{max(map(split_gelman_rubin, draws)):.3f}",
            "fewest effective draws": rounded(min(map(effective_sample_size, draws))),
        }


def merton_potential():
    """Returns minus the log posterior density of Merton's five parameters, given a year of daily prices.

    It is the posterior of Merton's model, by the Poisson series, which is cheap. Its coordinates are those in which
    Laplace's approximation is standard normal, so every sampler starts with what a fit knows before it samples.
    """
    prices = series.merton_prices(np.random.default_rng(0), 251, mu=0.05, sigma=0.2, rate=10.0, mean=-0.04, spread=0.05)
    log_returns = np.diff(np.log(prices))
    prior_means = np.array([0.05, -1.7, 2.0, -0.03, -3.0])
    prior_deviations = np.array([0.1, 0.2, 0.4, 0.02, 0.3])
    jumps = np.arange(4)[:, None]

    def potential(position):
        mu, log_sigma, log_rate, jump_mean, log_spread = position
        variance = jnp.exp(2 * log_sigma) * DAY
        means = mu * DAY - variance / 2 + jumps * jump_mean
        deviations = jnp.sqrt(variance + jumps * jnp.exp(2 * log_spread))
        terms = norm.logpdf(log_returns, means, deviations) + poisson.logpmf(jumps, jnp.exp(log_rate) * DAY)
        return -logsumexp(terms, 0).sum() - norm.logpdf(position, prior_means, prior_deviations).sum()

    mode = minimize(jax.jit(jax.value_and_grad(potential)), prior_means, jac=True).x
    factor = np.linalg.cholesky(np.linalg.inv(jax.jit(jax.hessian(potential))(mode)))
    return jax.jit(lambda white: potential(mode + factor @ white)), len(mode)


def our_draws(potential, size, seed):
    def on_the_host(position):
        return float(potential(position))

    rng = np.random.default_rng(seed)
    return metropolis(
        on_the_host, [Mode(np.zeros(size), np.eye(size), 1.0)], rng, CHAINS, WARMUP, DRAWS, MOVES, no_progress
    )[0]


@partial(jax.jit, static_argnums=(0, 1, 2))
def sample_adaptive_draws(points, potential, size, seed):
    """Runs chains of `SA`, which fits its proposal to so many points. Its first points count towards its warm-up."""

    def chain(key):
        kernel = SA(potential_fn=potential, adapt_state_size=points)
        warmup = EVALUATIONS // CHAINS - DRAWS * MOVES - points
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=DRAWS * MOVES, thinning=MOVES, progress_bar=False)
        mcmc.run(key, init_params=jnp.zeros(size))
        return mcmc.get_samples()

    return jax.lax.map(chain, jax.random.split(jax.random.key(seed), CHAINS))


@partial(jax.jit, static_argnums=(0, 1))
def ensemble_draws(potential, size, seed):
    """Runs `AIES`. Only its proposals are counted, though it also evaluates each walker's position again."""
    start_key, key = jax.random.split(jax.random.key(seed))
    kept = CHAINS * DRAWS * MOVES // WALKERS
    mcmc = MCMC(
        AIES(potential_fn=potential),
        num_warmup=EVALUATIONS // WALKERS - kept,
        num_samples=kept,
        num_chains=WALKERS,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(key, init_params=jax.random.normal(start_key, (WALKERS, size)))
    return mcmc.get_samples(group_by_chain=True)


def samplers():
    """Measures each sampler's effective draws for each evaluation of the potential, with the warm-up counted.

    The effective draws of a run are the posterior's variance over the variance of the run's mean among independent
    runs, averaged over the parameters. This assumes nothing about autocorrelations or about dependence between chains.
    """
    methods = {"Ours": our_draws, "`AIES`": ensemble_draws}
    for points in (10, 40, 80):  # the first is NumPyro's default here
        methods[f"`SA` with {points} points"] = partial(sample_adaptive_draws, points)
    with jax.enable_x64(True):
        potential, size = merton_potential()
        for name, sampler in methods.items():
            runs = np.array([sampler(potential, size, seed) for seed in range(REPEATS)])  # [run, chain, draw, size]
            squared_errors = (runs.mean((1, 2)) - runs.mean((0, 1, 2))) ** 2 / runs.var((0, 1, 2))
            by_run = squared_errors.mean(1) * REPEATS / (REPEATS - 1)
            efficiency = 1 / by_run.mean() / EVALUATIONS
            standard_error = efficiency * by_run.std() / by_run.mean() / REPEATS**0.5
            r_hat = max(split_gelman_rubin(run).max() for run in runs)
            yield {
                "sampler": name,
                "effective draws for each evaluation": f"{efficiency:.3f} ± {standard_error:.3f}",
                "worst R-hat": f"{r_hat:.3f}",
            }
