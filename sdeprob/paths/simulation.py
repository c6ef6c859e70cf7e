"""Paths read at chosen times."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from sdeprob.arrays import Array
from sdeprob.errors import warn
from sdeprob.laws import export
from sdeprob.laws.empirical import paired_distance
from sdeprob.laws.plots import literal
from sdeprob.paths.barriers import Luck
from sdeprob.paths.chunks import chunk_size, step_seconds, walk_chunks
from sdeprob.paths.clocks import TabledClock
from sdeprob.paths.failure import explain_failure
from sdeprob.paths.kernel import Walk
from sdeprob.paths.scheme import Platen
from sdeprob.paths.walker import Reading, terminal_payment
from sdeprob.problem.problem import Problem
from sdeprob.problem.state import Layout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_NUMBERS = 2**28
_TOLERANCE = 0.005
_PILOT_PATHS, _PILOT_TIMES, _PILOT_STARTS = 2048, 8, 3
_BUDGET = 30.0  # nominal seconds for finding the step
_MOST_PANELS, _MOST_LINES = 6, 30


@dataclass(frozen=True, repr=False, eq=False)
class Paths:
    """Simulated paths. An absorbed path stays where it ended.

    Attributes:
        times: As given.
        accrued: The discounted return so far, of shape `batch + (paths, times)`.
    """

    times: np.ndarray
    accrued: np.ndarray
    _flat: np.ndarray
    _starts: np.ndarray
    _layout: Layout

    @property
    def states(self) -> Any:
        """The states in the form of `x0`, with leading axes `batch + (paths, times)`."""
        return self._layout.unflatten(self._flat)

    def plot(self) -> "Figure":
        """Up to 30 paths of the first five components, and of the return so far."""
        import matplotlib.pyplot as plt

        panels = [*zip(self._layout.names, np.moveaxis(self._flat, -1, 0), strict=True)][: _MOST_PANELS - 1]
        panels.append(("accrued return", self.accrued))
        order = np.argsort(self.times)
        figure, rows = plt.subplots(len(panels), sharex=True, figsize=(7, 1.8 * len(panels)), layout="constrained")
        for axes, (name, values) in zip(rows, panels, strict=True):
            lines = values.reshape(-1, len(order))
            shown = lines[:: max(len(lines) // _MOST_LINES, 1)][:_MOST_LINES]
            axes.plot(self.times[order], shown[:, order].T, linewidth=0.7, alpha=0.7)
            axes.set_ylabel(literal(name))
        rows[-1].set_xlabel("time")
        return figure

    def to_arviz(self) -> Any:
        """The paths as draws of `states` and `accrued`, over the dimension `time`."""
        dims, coords = export.start_axes(self._starts, self._layout.names)
        return export.posterior(
            {
                "states": ([*dims, "time", "component"], np.moveaxis(self._flat, -3, 0)),
                "accrued": ([*dims, "time"], np.moveaxis(self.accrued, -2, 0)),
            },
            {**coords, "time": self.times, "component": list(self._layout.names)},
            {},
        )

    def __repr__(self) -> str:
        *batch, paths, times = self.accrued.shape
        return f"Paths({paths} paths at {times} times" + (f", from starts of shape {tuple(batch)})" if batch else ")")


def simulate(problem: Problem, starts: np.ndarray, times: Any, paths: int, key: Array) -> Paths:
    times = _checked_times(problem, times)
    flat_starts = starts.reshape(-1, problem.dimension)
    numbers = len(flat_starts) * paths * len(times) * (problem.dimension + 1)
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"simulate would return {numbers:.3g} numbers, and its limit is {MOST_NUMBERS:.3g}: lower paths or times."
        )
    elapsed, order = np.unique(times - problem.t0, return_inverse=True)
    step = _accurate_step(problem, flat_starts, elapsed, key)
    walk = _walk(problem, elapsed, step, key)
    values = _run(walk, flat_starts, paths, twins=1)[:, 0]
    if not np.isfinite(values).all():
        raise explain_failure(walk, flat_starts, paths, Platen(), np.isfinite(values).all((0, 1)))
    values = np.moveaxis(values[order], -1, 0).reshape(*starts.shape[:-1], paths, len(times), -1)
    return Paths(times, values[..., -1], values[..., :-1], starts, problem.layout)


def _checked_times(problem: Problem, times: Any) -> np.ndarray:
    given = np.atleast_1d(np.asarray(times))
    if given.dtype.kind not in "iuf" or given.ndim != 1 or not given.size or not np.isfinite(given).all():
        raise ValueError("times must be a list of finite numbers, in the model's unit of time.")
    first, last = problem.t0, np.inf if problem.horizon is None else problem.horizon
    exact = given.astype(float)
    for end in (first, last):  # jnp.linspace gives its ends in float32
        exact[np.isclose(exact, end, rtol=2e-7 if given.dtype == np.float32 else 1e-14, atol=0)] = end
    if exact.min() < first or exact.max() > last:
        raise ValueError(
            f"times must lie from t0 = {first:g} to the horizon, {last:g}; got {exact.min():g} to {exact.max():g}."
        )
    return exact


def _walk(problem: Problem, elapsed: np.ndarray, step: float, key: Array) -> Walk:
    marks = np.cumsum(np.ceil(np.diff(elapsed, prepend=0) / (2 * step))).astype(int)
    return Walk(problem, TabledClock(np.r_[0.0, 2 * marks], np.r_[0.0, elapsed]), marks, key)


def _observe(problem: Problem, reading: Reading, start: Array, luck: Luck) -> Array:
    point = problem.floored(reading.point)
    accrued = point.accrued
    if problem.horizon is not None:
        at_horizon = point.t >= problem.t0 + (problem.horizon - problem.t0)
        accrued += jnp.where(at_horizon, terminal_payment(problem, reading, luck), 0)
    return jnp.append(point.x, accrued)


def _run(walk: Walk, starts: np.ndarray, paths: int, twins: int) -> np.ndarray:
    """Axes `(time, twin, component, path)`, with the return as the last component."""
    shape = (len(walk.marks), twins, walk.problem.dimension + 1)
    size = min(chunk_size(walk.problem), _PILOT_PATHS, max(2**21 // (shape[0] * shape[2]), 1))
    values = np.empty((*shape, len(starts) * paths))
    walk, lanes = walk._replace(is_twinned=np.bool_(twins > 1)), np.arange(values.shape[-1])
    for own, seen, _ in walk_chunks(walk, starts, range(paths), lanes, Platen(), _observe, size):
        values[..., own[0] : own[-1] + 1] = seen[:, :twins]  # a slice copies faster than indices do
    return values


def _accurate_step(problem: Problem, starts: np.ndarray, elapsed: np.ndarray, key: Array) -> float:
    """Halve the step until doubling it hardly changes the law of any component, at several times."""
    if elapsed[-1] == 0:
        return 1.0
    checked = elapsed[np.linspace(len(elapsed) - 1, 0, _PILOT_TIMES).astype(int)[::-1]]
    starts = starts[np.unique(np.linspace(0, len(starts) - 1, _PILOT_STARTS).astype(int))]
    paths, steps = (_PILOT_PATHS, 46) if problem.is_random else (1, 736)
    while True:
        walk = _walk(problem, checked, elapsed[-1] / steps, key)
        values = _run(walk, starts, paths, twins=2)
        fine, coarse = np.moveaxis(values, 1, 0).reshape(2, len(checked), -1, len(starts), paths)
        error = np.inf
        if np.isfinite(values).all():
            spread = np.abs(fine - np.median(fine, axis=-1, keepdims=True)).mean(-1).max(0)
            size = np.abs(fine).mean(-1).max(0)
            scale = np.where(spread > 1e-10 * size, spread, size) + np.finfo(float).tiny
            error = (paired_distance(fine, coarse).max(0) / scale).max()
        if error <= _TOLERANCE:
            return elapsed[-1] / steps
        cost = steps * max(paths * len(starts) * step_seconds(problem, Platen()), 5e-6)
        if 4 * cost > _BUDGET or (steps > 10_000 and not np.isfinite(fine).all()):
            if np.isfinite(fine).all():
                warn(
                    f"simulate stopped at {steps} steps, with an estimated error of {error:.2g} of the spread. "
                    "Simulate a shorter span of times."
                )
            return elapsed[-1] / steps
        steps *= 2
