"""The process as a NumPyro site, and the coordinates of hierarchical priors. All is computed in float64."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, Predictive, init_to_median
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy

import sdeprob as sp
from benchmarks.timing import first_and_best, rounded
from sdeprob.inference.centring import PartialCentring
from sdeprob.inference.sites import latent, recurrence

numpyro.enable_x64()

TIMES = np.arange(1.0, 31.0)
DATA_SETS = 200
TRANSITIONS = 1_000_000  # from which a bias is measured, to about 0.15%
ENOUGH_BIAS = 0.01  # Euler's steps need only reach this, if ours do better


class Process(NamedTuple):
    """A hidden process that reverts to a level, and whose state gives the rate of Poisson counts."""

    priors: dict
    x0: float
    is_square_root: bool

    @property
    def medians(self):
        return {name: float(prior.icdf(0.5)) for name, prior in self.priors.items()}

    def noise(self, x, sigma):
        return sigma * jnp.sqrt(abs(x)) if self.is_square_root else sigma

    def rate(self, x):
        return abs(x) if self.is_square_root else jnp.exp(x)

    def model(self, params):
        return sp.Model(
            x0=self.x0,
            drift=lambda x, kappa, level: kappa * (level - x),
            diffusion=lambda x, sigma: self.noise(x, sigma),
            nonnegative=self.is_square_root,
            params=params,
        )

    def exact_step(self, rng, x, kappa, level, sigma):
        """Draws the state one unit of time later, from its exact law."""
        decay = np.exp(-kappa)
        if not self.is_square_root:
            return rng.normal(level + (x - level) * decay, sigma * np.sqrt((1 - decay**2) / (2 * kappa)))
        scale = sigma**2 * (1 - decay) / (4 * kappa)
        return scale * rng.noncentral_chisquare(4 * kappa * level / sigma**2, x * decay / scale)

    def counts(self, rng, truth):
        states = [self.x0]
        for _ in TIMES:
            states.append(self.exact_step(rng, states[-1], **truth))
        return rng.poisson(self.rate(np.array(states[1:])))

    def by_site(self, params, times):
        return self.model(params).sample("path", times)

    def by_euler(self, steps, params, times):
        def coefficients(x, _):
            return params["kappa"] * (params["level"] - x), self.noise(x, params["sigma"])

        grid = np.linspace(0, times[-1], steps * len(times) + 1)
        law = dist.EulerMaruyama(grid, coefficients, dist.Normal(self.x0, 1e-3))
        return numpyro.sample("path", law)[steps::steps]

    def program(self, path_of: Callable, counts):
        params = {name: numpyro.sample(name, prior) for name, prior in self.priors.items()}
        numpyro.sample("counts", dist.Poisson(self.rate(path_of(params, TIMES))), obs=counts)


KAPPA = dist.LogNormal(np.log(0.5), 0.4)
PROCESSES = {
    "OU": Process(
        {"kappa": KAPPA, "level": dist.Normal(3.0, 0.3), "sigma": dist.LogNormal(np.log(0.4), 0.3)}, 2.5, False
    ),
    "CIR": Process(
        {"kappa": KAPPA, "level": dist.LogNormal(3.0, 0.3), "sigma": dist.LogNormal(np.log(1.5), 0.3)}, 12.0, True
    ),
}


def sampler(program, names, warmup, draws):
    """Returns a compiled function of a key and the program's arguments, which gives draws and their statistics."""

    @jax.jit
    def run(key, *arguments):
        kernel = NUTS(program, init_strategy=init_to_median)
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(key, *arguments, extra_fields=("num_steps",))
        return {name: mcmc.get_samples()[name] for name in names}, mcmc.get_extra_fields()

    return run


def coverage():
    """Measures how often 90% intervals cover parameters that were drawn from their priors."""
    process = PROCESSES["CIR"]
    run = sampler(partial(process.program, process.by_site), process.priors, warmup=200, draws=400)
    rng = np.random.default_rng(0)
    covered = []
    for seed in range(DATA_SETS):
        truth = {name: float(prior.icdf(rng.random())) for name, prior in process.priors.items()}
        draws, _ = run(jax.random.key(seed), process.counts(rng, truth))
        covered.append([0.05 < (draws[name] < value).mean() < 0.95 for name, value in truth.items()])
    covered = 100 * np.array(covered)
    error = covered.mean(1).std() / DATA_SETS**0.5
    yield {"process": "CIR", "data sets": DATA_SETS, "covered, %": f"{covered.mean():.0f} ± {error:.0f}"}


def bias(process, path_of):
    """Returns the larger error of the first transition's mean and deviation, as a share of that deviation."""
    params = process.medians
    exact = process.exact_step(np.random.default_rng(0), np.full(TRANSITIONS, process.x0), **params)

    def first_state(key):
        return handlers.seed(path_of, key)(params, TIMES)[0]

    states = np.asarray(jax.lax.map(first_state, jax.random.split(jax.random.key(0), TRANSITIONS), batch_size=10_000))
    return max(abs(states.mean() - exact.mean()), abs(states.std() - exact.std())) / exact.std()


def beside_euler():
    """Compares effective draws a second with those of NumPyro's `EulerMaruyama`."""
    for name, process in PROCESSES.items():
        counts = process.counts(np.random.default_rng(0), process.medians)

        def shortened(steps, params, times, process=process):
            return process.by_euler(steps, params, times[:1])

        own_bias = bias(process, process.by_site)
        biases = {steps: bias(process, partial(shortened, steps)) for steps in (1, 4, 8, 16, 32, 64)}
        matching = min(steps for steps in biases if biases[steps] <= max(own_bias, ENOUGH_BIAS))
        methods = {"`sample`": (process.by_site, own_bias)}
        for steps in (1, matching):
            methods[f"`EulerMaruyama`, steps: {steps}"] = (partial(process.by_euler, steps), biases[steps])
        for method, (path_of, its_bias) in methods.items():
            run = sampler(partial(process.program, path_of), process.priors, warmup=500, draws=2000)
            run = run.lower(jax.random.key(0), counts).compile()
            compiled = time.perf_counter()
            draws, _ = jax.device_get(run(jax.random.key(0), counts))
            seconds = time.perf_counter() - compiled
            effective = min(effective_sample_size(values[None]) for values in draws.values())
            yield {
                "process": name,
                "method": method,
                "bias": f"{its_bias:.1%}",
                "effective draws": rounded(effective),
                "seconds": rounded(seconds),
            }


def gradient():
    """Times a path's gradient with the Jacobians of its steps, and without."""
    process = PROCESSES["CIR"]
    program = partial(process.program, process.by_site)
    position = jax.tree.map(lambda array: array[0], Predictive(program, num_samples=1)(jax.random.key(0), None))
    position = {"path_increments": position["path_increments"], **dict.fromkeys(process.priors, 0.0)}
    seconds = []
    for most in (recurrence.MOST_WITH_JACOBIANS, 0):
        latent.latent_path.clear_cache()
        with mock.patch.object(recurrence, "MOST_WITH_JACOBIANS", most):
            compiled = jax.jit(jax.grad(partial(potential_energy, program, (np.ones(len(TIMES)),), {})))
            seconds.append(first_and_best(partial(compiled, position), repeats=2000)[1])
    with_jacobians, in_a_loop = (rounded(1e6 * each) for each in seconds)
    yield {"with the Jacobians, µs": with_jacobians, "through the loop, µs": in_a_loop}


def centring():
    """Samples the means of 12 groups, each of which is measured once with a known error."""
    groups = 12
    errors_by_case = {"weak": np.full(groups, 3.0), "strong": np.full(groups, 0.03)}
    errors_by_case["mixed"] = np.where(np.arange(groups) < 2, 0.03, 3.0)

    def program(errors, measured):
        centre = numpyro.sample("centre", dist.Normal(0.0, 2.0))
        spread = numpyro.sample("spread", dist.HalfNormal(2.0))
        with numpyro.plate("groups", groups):
            numpyro.sample(
                "measured", dist.Normal(numpyro.sample("mean", dist.Normal(centre, spread)), errors), measured
            )

    def centred_by(reparameteriser_of, errors, measured):
        handlers.reparam(program, {"mean": reparameteriser_of(jnp.stack([measured, errors**-2]))})(errors, measured)

    methods = {
        "Partially centred": PartialCentring,
        "`LocScaleReparam(0)`": lambda _: LocScaleReparam(0),
        "`LocScaleReparam(1)`": lambda _: LocScaleReparam(1),
    }
    for method, reparameteriser_of in methods.items():
        run = sampler(partial(centred_by, reparameteriser_of), ["spread"], warmup=500, draws=8000)
        row = {"coordinates": method}
        for case, errors in errors_by_case.items():
            draws, statistics = run(
                jax.random.key(0), errors, np.random.default_rng(0).normal(0.0, np.hypot(1.0, errors))
            )
            rate = 1000 * effective_sample_size(np.log(draws["spread"])[None]) / statistics["num_steps"].sum()
            row[f"{case} data"] = f"{rounded(rate)} ({statistics['diverging'].sum()})"
        yield row
