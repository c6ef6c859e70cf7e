"""How the true error compares with the estimated one."""

from unittest import mock

import numpy as np

import sdeprob as sp
from benchmarks.timing import rounded
from sdeprob.solvers.bellman import check
from tests import smooth_models
from tests.families import CASES, case, true_error

TOL = 0.02
BUDGET = 3.0
ON_THE_GENERATOR = (sp.JKO, sp.SketchDP, sp.SVGD, sp.Langevin)
FOR_THE_NETWORK = ["ou", "quadratic", "perpetuity", "asian", "heston", "two-barrier", "munos", "linear-3d", "claims"]


def exact_laws():
    yield _row("The default call", _runs(CASES, seeds=3))
    for kind in (sp.MonteCarlo, sp.HJB, *ON_THE_GENERATOR, sp.NeuralQuantiles):
        families = FOR_THE_NETWORK if kind is sp.NeuralQuantiles else CASES
        yield _row(f"`{kind.__name__}`", _runs(families, solver=kind(), tol=TOL, budget=BUDGET))


def _runs(families, seeds=1, **options):
    """Yields the true error, the estimate, and whether the run converged."""
    for family in families:
        model, quantiles = case(family)
        for seed in range(seeds):
            try:
                returns = model.evaluate_returns(seed=seed, progress=False, **options)
            except sp.SolverError:  # the solver does not take this model
                break
            yield true_error(returns, quantiles), returns.error, returns.converged


def unseen_starts(models=6, judged=8):
    """Each solver takes 64 starts of each model, and is judged by finer Monte Carlo at those that it did not check.

    The same few starts serve all the solvers, since their true laws take most of the time.
    """
    rng = np.random.default_rng(0)
    runs = {kind: [] for kind in ON_THE_GENERATOR}
    for seed in range(models):
        dimension, horizon = [(1, None), (3, None), (5, 1.5)][seed % 3]
        model, _ = smooth_models.random_model(rng, dimension, horizon)
        starts = rng.uniform(-1, 1, (64, dimension))
        truth = model.evaluate_returns(starts[:judged], solver=sp.MonteCarlo(), tol=TOL / 4, seed=seed + 1000)
        for kind, found in runs.items():
            with mock.patch.object(check, "reference_for", wraps=check.reference_for) as looks:
                returns = model.evaluate_returns(starts, solver=kind(), tol=TOL, seed=seed, progress=False)
            unseen = np.setdiff1d(np.arange(judged), [row for look in looks.call_args_list for row in look.args[3]])
            returns = returns[unseen]
            found += zip(sp.distance(returns, truth[unseen]), returns.error, returns.converged, strict=True)
    for kind, found in runs.items():
        yield _row(f"`{kind.__name__}`", found)


def _row(label, runs):
    true, estimated, converged = np.array(list(runs)).T
    ratios = true / np.maximum(estimated, 1e-9)
    return {
        "solver": label,
        "laws": len(true),
        "converged": int(converged.sum()),
        "within twice the estimate": int((ratios <= 2).sum()),
        "median of true over estimated": f"{np.median(ratios):.2f}",
        "worst converged": rounded(true.max(where=converged > 0, initial=0)),
    }
