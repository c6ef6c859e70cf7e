"""The time of large fits, and how often 90% intervals cover parameters that were drawn from their priors.

python -m benchmarks.fitting [times] [CASE ...]
"""

import sys
import time
import warnings

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

import sdeprob as sp
from benchmarks.timing import machine
from tests import series

SHORT = {"chains": 2, "warmup": 100, "draws": 200, "progress": False}
COLUMNS = {"time": "rt", "ending": "choice", "delay": "delay"}
OU, CIR = (series.mean_reverting(is_square_root=one) for one in (False, True))


def plain(model, rng, truth, count=100, **options):
    times, states = series.series(rng, count, **truth, is_square_root=model is CIR)
    return model.fit(states, times, **options)


def noisy(model, rng, truth, count=150, **options):
    times, states = series.series(rng, count, truth["kappa"], truth["level"], truth["sigma"], is_square_root=False)
    return model.fit(rng.normal(states, truth["blur"]), times, noise="blur", **options)


def heston(model, rng, truth, count=200, **options):
    return model.fit({"s": series.heston_prices(rng, count, **truth)[0]}, 1 / 252, latent=["v"], **options)


def merton(model, rng, truth, count=250, **options):
    return model.fit(series.merton_prices(rng, count, **truth), 1 / 252, **options)


def panel(model, rng, truth, count=6, **options):
    table, _ = series.panel(rng, count, **truth, level_spread=abs(rng.normal(0, 0.3)))
    return model.fit(table, "t", by="id", vary=["level"], **options)


def decisions(model, rng, truth, count=200, **options):
    return model.fit_exits(series.choices(rng, count, **truth, deadline=8.0), **COLUMNS, **options)


CASES = {
    "OU": (OU, plain, 400),
    "CIR": (CIR, plain, 50),
    "noisy": (series.noisy(), noisy, 50),
    "Heston": (series.heston(), heston, 50),
    "Merton": (series.merton(), merton, 50),
    "panel": (OU, panel, 50),
    "decisions": (series.decisions(collapses=False), decisions, 50),
}
TIMED = {
    "OU": (OU, plain, 1000),
    "decisions": (series.decisions(collapses=False), decisions, 1000),
    "collapsing bounds": (series.decisions(collapses=True), decisions, 1000),
    "Heston": (series.heston(), heston, 2500),
}


def coverage(name):
    (model, fitted, count), rng, covered = CASES[name], np.random.default_rng(0), []
    for seed in range(count):
        truth = series.drawn_from_the_priors(model, seed)
        posterior = fitted(model, rng, truth, seed=seed, **SHORT)._posterior.chains.params
        covered.append([0.05 < np.mean(posterior[one] < value) < 0.95 for one, value in truth.items()])
    each = ", ".join(f"{one} {share:.0%}" for one, share in zip(truth, np.mean(covered, 0), strict=True))
    noise = np.mean(covered, 1).std() / count**0.5
    print(f"{name}, {count} sets: {np.mean(covered):.1%} ± {noise:.1%} ({each})", flush=True)


def times():
    for name, (model, fitted, count) in TIMED.items():
        truth, start = series.drawn_from_the_priors(model, 0), time.perf_counter()
        draws = fitted(model, np.random.default_rng(0), truth, count, progress=False)._posterior.chains.params.values()
        print(
            f"{name}, {count} rows: {time.perf_counter() - start:.0f} s with compiling, R-hat up to "
            f"{max(map(split_gelman_rubin, draws)):.3f}, {min(map(effective_sample_size, draws)):.0f} effective draws",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", sp.AccuracyWarning)
    print(machine())
    for name in sys.argv[1:] or ["times", *CASES]:
        times() if name == "times" else coverage(name)
