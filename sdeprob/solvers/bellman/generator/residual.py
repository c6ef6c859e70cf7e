"""The error of the moments at each start, from the residuals of their equations.

If a fitted mean misses its equation by `ρ(x)`, then by Dynkin's formula its error at a start is `E ∫ D ρ(Xₜ) dt`, with
the discount factor `D`. The variance's error is the same integral of its own residual, with `D²`. The residuals are
small, so a few paths from each start measure that well. They see a feature that the nodes or the basis have missed,
which no comparison of two bases can.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, root
from sdeprob.accuracy.solution import Task
from sdeprob.laws.quantiles import QuantileFunction, relative
from sdeprob.solvers.bellman.basis import BasisMotion, ScatteredBasis
from sdeprob.solvers.bellman.error_map import ErrorMap
from sdeprob.solvers.bellman.generator.galerkin import over_nodes
from sdeprob.solvers.bellman.generator.jumps import most_draws
from sdeprob.solvers.bellman.generator.solution import GeneratorLevel
from sdeprob.solvers.bellman.generator.tables import ModelTables, TabulatedModel
from sdeprob.solvers.bellman.nodes import ScatteredNodes, Visits, visits

MOST_PROBES = 2048  # starts from which paths are followed; any other takes the errors of the nearest of them

_POWERS = np.array([1, 2])  # of the discount factor, for the mean and for the variance
_FEWEST_PROBES = 128  # however costly the jumps make a residual
_DRAWS_AT_NO_COST = 4  # of jumps, beyond which the probes are fewer in proportion
_FEWEST_PATHS = 2  # from a probe, which is the least that shows their noise
_MOST_PATHS = 128
_ENOUGH_PATHS = 32  # with fewer, a probe's paths may miss what those of its neighbours meet
_ROUNDS = 3  # each later one follows more paths from the probes that look worst
_PATH_GROWTH = 4
_KEPT_SHARE = 1 / 8  # of the probes, in each later round
_NEGLIGIBLE = 0.2  # of the tolerance: a probe that looks better than this gets no more paths
_SPREAD_PER_DEVIATION = 0.8  # a Gaussian's mean absolute deviation, over its standard deviation
_NOISE_MARGIN = 1.5  # on the variance that is taken off, since the worst of many probes is mostly so by chance
_MARGIN = 1.2  # since an error in the moments brings one in the shape


class FittedMoments(NamedTuple):
    """One level's mean and variance, with all that is needed to follow their residuals along paths."""

    model: TabulatedModel
    basis: ScatteredBasis
    level: GeneratorLevel
    nodes: ScatteredNodes

    def errors(
        self, task: Task, starts: Float[np.ndarray, "start d"], law: QuantileFunction
    ) -> Float[np.ndarray, " start"]:
        """Returns the error that the residuals show at each start, over the scale of its law."""
        most = probe_count(task)
        probes = np.sort(np.random.default_rng(0).permutation(len(starts))[:most])
        first_paths = int(np.clip(_FEWEST_PATHS * most // len(probes), _FEWEST_PATHS, _MOST_PATHS))
        scales = np.asarray(law.scale())
        units = distances_per_moment(law)

        errors = np.zeros(len(starts))
        rows = probes
        for round_number in range(_ROUNDS):
            paths = first_paths * _PATH_GROWTH**round_number
            key = np.asarray(task.key) + np.uint32(3 + round_number)
            by_path = self._misses(starts[rows], np.asarray(task.start_times)[rows], paths, key) * units[rows, None]
            errors[rows], looks = likely_and_possible_errors(by_path, scales[rows])
            worst = np.argsort(-looks)[: math.ceil(_KEPT_SHARE * len(rows))]
            rows = rows[worst[looks[worst] > _NEGLIGIBLE * task.tol]]
            if not len(rows) or paths >= _MOST_PATHS:
                break
        if first_paths >= _ENOUGH_PATHS:
            return errors
        points = np.c_[task.start_times, starts]
        return np.asarray(ErrorMap.of(points[probes], errors[probes]).at(points))

    def _misses(
        self, starts: Float[np.ndarray, "start d"], times: Float[np.ndarray, " start"], paths: int, key: np.ndarray
    ) -> Float[np.ndarray, "start path 2"]:
        """Returns each path's estimate of the errors of the mean and of the variance at its start."""
        misses = np.zeros((len(starts), paths, 2))
        for t in np.unique(times):
            origins = np.repeat(starts[times == t], paths, 0)
            misses[times == t] = self._along_paths(float(t), origins, key).reshape(-1, paths, 2)
        return misses

    def _along_paths(
        self, t: float, origins: Float[np.ndarray, "path d"], key: np.ndarray
    ) -> Float[np.ndarray, "path 2"]:
        """Returns the discounted residuals, integrated by the trapezoid rule along a path from each origin."""
        problem = self.model.problem
        seen = visits(problem.restarted(t), origins, self.nodes.rate, self.nodes.stiffness, key)
        durations = np.convolve(np.diff(seen.elapsed), [0.5, 0.5])
        residuals, _ = self.at_visits(t, origins, seen)
        total = np.tensordot(durations, residuals, 1)
        if problem.horizon is not None and np.isclose(t + seen.elapsed[-1], problem.horizon):
            states = np.where(seen.is_usable[-1, :, None], seen.states[-1], origins)
            fitted = self.basis.combined(states, self.level.moments[-1, :1].T)[:, 0]
            missed = self.model.without_jumps(problem.horizon, states).terminal - fitted
            total[:, 0] += np.where(seen.is_usable[-1], seen.discounts[-1], 0) * missed
        return total

    def at_visits(
        self, t: float, origins: Float[np.ndarray, "path d"], seen: Visits
    ) -> tuple[Float[np.ndarray, "save path 2"], Float[np.ndarray, "save path"]]:
        """Returns the two residuals and the fitted mean along paths that begin at `t`, all discounted."""
        states = np.where(seen.is_usable[..., None], seen.states, origins)
        if self.model.problem.is_timed:
            by_save = [self._residuals(*visit) for visit in zip(t + seen.elapsed, states, strict=True)]
            residuals, means = map(np.array, zip(*by_save, strict=True))
        else:
            residuals, means = self._residuals(t, np.concatenate(states))
        discounts = np.where(seen.is_usable, seen.discounts, 0)
        return discounts[..., None] ** _POWERS * residuals.reshape(*discounts.shape, 2), discounts * means.reshape(
            discounts.shape
        )

    def _residuals(
        self, t: float, states: Float[np.ndarray, "state d"]
    ) -> tuple[Float[np.ndarray, "state 2"], Float[np.ndarray, " state"]]:
        """Returns by how much the two moments miss their equations, and the mean. In time, both are at mid-step."""
        times = self.level.times
        moments = self.level.moments
        weights = moments[0].T
        slopes = 0 * weights
        if len(times) > 1:
            step = int(np.clip(np.searchsorted(times, t, "right") - 1, 0, len(times) - 2))
            t = float(times[step] + times[step + 1]) / 2
            weights = (moments[step] + moments[step + 1]).T / 2
            slopes = (moments[step + 1] - moments[step]).T / (times[step + 1] - times[step])

        def of_batch(tables: ModelTables) -> tuple[np.ndarray, Array]:
            motion = BasisMotion(self.basis, self.model.state(tables))
            process = motion.combined(weights)
            residuals = motion.values @ slopes + process.drift - tables.discount_rate[:, None] * process.value * _POWERS
            residuals += np.c_[tables.income, (process.loadings[..., 0] ** 2).sum(1)]
            for jumps in tables.landings:
                changes = self.basis.combined(jumps.states, weights) - process.value[:, None]
                changes[..., 1] += (jumps.rewards + changes[..., 0]) ** 2
                residuals += (jumps.rates[..., None] * changes).sum(1)
            return residuals, process.value[:, 0]

        with np.errstate(all="ignore"):
            return over_nodes(of_batch, self.model.at(t, states), self.basis.count)


def likely_and_possible_errors(
    by_path: Float[np.ndarray, "start path 2"], scales: Float[np.ndarray, " start"]
) -> tuple[Float[np.ndarray, " start"], Float[np.ndarray, " start"]]:
    """Returns the error that these paths show at each start, with their noise taken off and with it added.

    Args:
        by_path: The distance by which each path says that the mean and the variance misplace the law.
    """
    seen = (by_path.mean(1) ** 2).sum(1)
    noise = by_path.var(1, ddof=1).sum(1) / by_path.shape[1]
    likely = np.where(np.isfinite(seen), relative(root(seen - _NOISE_MARGIN * noise), scales), np.inf)
    return _MARGIN * likely, _MARGIN * relative(root(seen + noise), scales)


def distances_per_moment(law: QuantileFunction) -> Float[np.ndarray, "start 2"]:
    """Returns the distance W₁ by which each law moves for each unit of a small change in its mean or its variance."""
    per_variance = divide(_SPREAD_PER_DEVIATION / 2, root(np.asarray(law.central_moment(2))))
    return np.c_[np.ones(len(per_variance)), per_variance]


def probe_count(task: Task) -> int:
    """Returns the most starts from which paths are followed."""
    cost = max(most_draws(task.problem) / _DRAWS_AT_NO_COST, 1)
    return max(int(MOST_PROBES / cost), _FEWEST_PROBES)
