"""Monte Carlo for how, and when, paths end."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import OnProgress
from sdeprob.accuracy.error_rules import geometric_tail
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Exits, Solution, Task
from sdeprob.laws.empirical import from_draws
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.laws.quantiles import QuantileFunction, concatenated, point_masses, relative, wasserstein
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.orders import has_exact_steps
from sdeprob.simulation.runs import simulate_levels
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import PathState
from sdeprob.solvers.monte_carlo.errors import HORIZON_CUT, SAMPLING, TIME_STEP
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.sampling import Endings, Run, failed
from sdeprob.solvers.monte_carlo.saved import is_nearer, is_still_watched

_COMMON = 0.05  # the law of a rarer ending's time is not refined all the way to the tolerance


class _End(NamedTuple):
    absorber: Array
    elapsed: Array  # NaN if the path is
    may_end: Array  # whether it is nearer than at its start to an absorber that is still watched


def sample_exits(column: int, task: Task, sizes: Sizes, scheme: Scheme, report: OnProgress) -> Run:
    """Returns a run whose solution has `exits`.

    Its errors are, for each start, the worst of any ending. With a bound, they are those of the chance in `column`.
    """
    problem = task.problem
    paths = sizes.paths
    plan = plan_simulation(task, sizes)
    simulation = plan.simulation._replace(save_pairs=np.array([plan.pairs]))
    total = paths * len(task.starts)
    is_exact = has_exact_steps(problem)
    saved = simulate_levels(
        simulation,
        task.starts,
        range(paths),
        scheme,
        _observe,
        report=lambda done: report(done / total),
        levels=1 if is_exact else 2,
    )
    absorber, elapsed, may_end = (array[-1, [0, -1]] for array in saved)
    if not np.isfinite(elapsed[0]).all():
        return failed(simulation, task, sizes, scheme, np.isfinite(elapsed[0]))
    absorber = np.array([*(problem.endings.index(one.name) for one in problem.absorbers), -1])[absorber]
    kinds = [*range(len(problem.endings)), -1]
    until = sizes.until if problem.horizon is None else None
    rows = [
        _one_ending(absorber[:, start] == kind, np.nan_to_num(elapsed[:, start]), until if kind >= 0 else None)
        for start in range(len(task.starts))
        for kind in kinds
    ]
    laws, counts, by_source = zip(*rows, strict=True)
    shape = (len(task.starts), len(kinds))
    in_chance, in_time = np.moveaxis(np.reshape(by_source, (*shape, 2, 3)), (2, 3), (0, 1))
    if until is not None:
        # Where no path has ended yet, those that draw nearer still may.
        in_chance[2] += ((absorber[0] < 0).all(-1) * may_end[0].mean(-1))[:, None]
        in_chance[2, :, -1] = in_chance[2, :, :-1].sum(-1)
        in_time[..., -1] = 0
    in_chance[0] *= problem.is_random
    counted = np.reshape(counts, shape)
    chances = counted / paths
    law = concatenated(laws).map(lambda array: array.reshape(*shape, -1))
    bars = 3 * in_chance[0] + in_chance[1:].sum(0)
    exits = Exits(chances, np.minimum(bars, 1), counted, law, in_time.sum(0))
    worst = np.maximum(in_chance, np.minimum(in_time, 10) * np.sqrt(np.minimum(chances / _COMMON, 1))).max(-1)
    unit = None
    if task.bound:
        unit = task.bound.allowed(chances, bars)[:, column] / task.tol
        worst = relative(in_chance[..., column] * np.array([[3], [1], [1]]), unit)
    errors = dict(zip((SAMPLING, TIME_STEP, HORIZON_CUT), worst, strict=True)) | plan.errors(len(task.starts))
    return Run(sizes, Solution(law, errors, error_unit=unit, exits=exits), Endings.of(absorber[0] < 0, elapsed[0]))


def _observe(problem: FullProblem, state: PathState) -> _End:
    may_end = (is_nearer(problem, state) & is_still_watched(problem, state)).any()
    return _End(state.ending, jnp.where(jnp.isfinite(state.x).all(), state.elapsed, jnp.nan), may_end)


def _one_ending(is_met: np.ndarray, elapsed: np.ndarray, until: float | None) -> tuple[QuantileFunction, int, Any]:
    """From `[level, path]`: the law of its time, its count, and by source the errors of its chance and of that law."""
    count = int(is_met[0].sum())
    paths = is_met.shape[-1]
    errors = np.zeros((2, 3))
    chance = count / paths
    errors[0, :2] = np.sqrt(chance * (1 - chance) / paths) + 1 / paths, abs(is_met[1].mean() - chance)
    if not count:
        return point_masses(np.zeros(1)), 0, errors
    times = elapsed[0, is_met[0]]
    coarse = elapsed[1, is_met[1]]
    law = from_draws(times[None])
    plain = distance = law.sampling_distance(count)[0]
    dealt = [elapsed[0, at::SCRAMBLES][is_met[0, at::SCRAMBLES]] for at in range(SCRAMBLES)]
    if min(map(len, dealt)) >= 32:
        apart = np.mean([wasserstein(from_draws(part[None]), law) for part in dealt])
        distance = max(1.25 * apart / (SCRAMBLES - 1) ** 0.5, 0.15 * plain)
    # A coarse path draws its own crossing within a step, so chance alone sets the two laws somewhat apart.
    stepping = max(wasserstein(law, from_draws(coarse[None]))[0] - distance / 2, 0) if len(coarse) else np.inf
    cut = 0.0
    if until is not None:
        earlier, later = np.histogram(times, [until / 2, 0.75 * until, np.inf])[0]
        to_come = float(geometric_tail(later, earlier + 1))
        errors[0, 2] = later * to_come / paths
        cut = errors[0, 2] / chance * (until * (1 + 0.25 * (1 + to_come)) - law.median()[0])
    errors[1] = relative(np.array([distance, stepping, cut]), law.scale()) + np.array([count < min(16, paths), 0, 0])
    return law, count, errors
