"""Whether multilevel coupling (Giles, 2008) would reach a true error sooner than one level does.

The quantiles of many coarse paths are corrected by those of fewer finer paths less those of their own coarse paths, as
they are or smoothed. Each method gets its quickest sizes in hindsight. Only the stepping is timed, and one level pays
for the coarse paths of its error estimate.
"""

import itertools

import jax
import numpy as np
from scipy.ndimage import uniform_filter1d

from benchmarks.models import TITLES
from benchmarks.timing import first_and_best, rounded
from sdeprob.accuracy.solution import Task
from sdeprob.problem.build import build_problem
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.monte_carlo.planning import path_sizes, plan_simulation
from sdeprob.solvers.monte_carlo.sampling import studied_count
from sdeprob.solvers.monte_carlo.saved import observe
from tests.families import LEVELS, case

SPANS = {"quadratic": (14, 4.7), "heston": (None, 1), "two-barrier": (10, 6)}  # until, growth
STEPS, PATHS, SEEDS, GOALS = 2 ** np.arange(3, 9), 2 ** np.arange(13, 20), 3, (0.005, 0.002)
WINDOWS = (1, 101, 401)  # of the 4,000 levels, over which a correction is averaged


def returns(name, steps, paths, seed, runs_coarse):
    model = case(name)[0]
    with jax.enable_x64(True):
        problem = build_problem(model)
        starts = np.asarray(problem.layout.flatten("x0", model.x0))[None]
        plan = plan_simulation(
            Task(problem, starts, 1.0, np.uint32([seed, steps])), path_sizes(paths, steps, *SPANS[name])
        )
    arguments = (plan.simulation, starts, range(paths), Platen(), observe, lambda seen: seen.value)
    return lambda: simulate_levels(*arguments, levels=1 + runs_coarse)[-1]


def gains():
    return map(compare, SPANS)


def compare(name):
    quantiles, seconds, truth = {}, {}, case(name)[1]
    task = Task(build_problem(case(name)[0]), np.zeros((1, 1)), 1.0, None)
    for steps in STEPS:
        draws = np.array([returns(name, steps, PATHS[-1], seed, True)()[:, 0] for seed in range(SEEDS)])
        for paths in PATHS:
            quantiles[steps, paths] = np.sort(draws[..., :paths])[..., (LEVELS * paths).astype(int)]
        for runs_coarse in (False, True):
            seconds[steps, runs_coarse] = first_and_best(returns(name, steps, 2**16, 0, runs_coarse))[1] / 2**16

    def outcome(window, steps, paths, *finer):
        estimate, time = quantiles[steps, paths][:, 0], paths * seconds[steps, False]
        if not finer:
            time += studied_count(task, paths) * (seconds[steps, True] - seconds[steps, False])
        for level, fewer in enumerate(finer, 1):
            estimate = estimate - uniform_filter1d(np.diff(quantiles[steps << level, fewer], axis=1)[:, 0], window)
            time += fewer * seconds[steps << level, True]
        error = np.abs(np.sort(estimate) - truth).mean() / np.abs(truth - np.median(truth)).mean()
        return time, error, np.array([steps, paths, *finer]).tolist()

    by_depth = [
        [
            outcome(window, steps, *counts)
            for window in WINDOWS
            for steps in STEPS[: len(STEPS) - depth]
            for counts in falling(depth + 1)
        ]
        for depth in range(4)
    ]
    row = {"model": TITLES[name]}
    for goal in GOALS:
        one, many = (
            min((run for run in runs if run[1] <= goal), default=(np.nan, 0, "not reached"))
            for runs in (by_depth[0], itertools.chain(*by_depth[1:]))
        )
        row[f"to a true error of {goal}"] = rounded(one[0] / many[0])
    return row


def falling(levels):
    return itertools.combinations_with_replacement(PATHS[::-1], levels)
