"""A problem's coefficients at many points, as NumPy arrays."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, in_chunks
from sdeprob._runtime.compiling import jit
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem

_CHUNK = 1024  # one size, so that finer meshes compile nothing


class CoefficientTable(NamedTuple):
    """Each array has one row for each point."""

    drift: Array
    loading: Array  # σ, of shape (d, m)
    reward: Array
    rate: Array
    excess: Array  # for each absorber; -1 if it is watched on dates only
    on_dates: Array  # the excess of each absorber, whenever it is watched
    watched: Array  # the value that each running extreme follows
    flat: Array  # the point, with its running extremes up to date
    outward: Array  # for each absorber: whether a path on it would cross at once
    levels: Array  # the position of each of `problem.levels`
    push_reward: Array  # for each reflector
    terminal: Array  # one draw of what the horizon pays
    jumping: Array  # the rate of each kind of jump

    @property
    def covariance(self) -> np.ndarray:
        return self.loading @ self.loading.swapaxes(-1, -2)

    @property
    def variance(self) -> np.ndarray:
        return (self.loading**2).sum(-1)

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.drift + self.variance).all(-1) & np.isfinite(self.reward + self.rate)

    @property
    def is_livable(self) -> np.ndarray:
        """Whether a path could be here at any time."""
        return self.is_finite & np.isfinite(self.terminal)


def tabulate(problem: FullProblem, t: Array, points: np.ndarray) -> CoefficientTable:
    """The coefficients at the rows of `points`, at one time or at one time each.

    Points that lack the running extremes are taken as starts.
    """
    return CoefficientTable(
        *evaluated_in_chunks(_table, problem, np.broadcast_to(np.asarray(t, float), len(points)), points)
    )


def evaluated_in_chunks(
    function: Callable[..., Array], fixed: object, *rows: np.ndarray, size: int = _CHUNK
) -> list[np.ndarray]:
    """The arrays of a compiled `function(fixed, *rows)`, for any number of rows."""
    columns = in_chunks(partial(function, fixed), *rows, size=size)
    return [column if column.dtype == bool else column.astype(float) for column in columns]


@jit
def _table(problem: FullProblem, times: Array, points: Array) -> CoefficientTable:
    def at(t: Array, x: Array) -> CoefficientTable:
        point = problem.point(t, x)
        inside = problem.tracking(problem.confined(point))
        drift = problem.drift(inside)
        final = inside._replace(t=problem.horizon)
        loading = jnp.zeros((len(drift), 1)) if problem.noise is None else problem.noise.matrix(inside)
        normals = [absorber.normal(point) for absorber in problem.absorbers]
        excess = jnp.array([absorber.excess(point) for absorber in problem.absorbers])
        return CoefficientTable(
            jnp.pad(drift, (0, len(problem.tracks))),
            jnp.pad(loading, ((0, len(problem.tracks)), (0, 0))),
            problem.reward(inside),
            problem.rate(inside),
            jnp.where(np.array([one.schedule is None for one in problem.absorbers], bool), excess, -1),
            excess,
            jnp.array([track.of(inside) for track in problem.tracks]),
            point._replace(tracked=inside.tracked).flat,
            jnp.array([(normal @ loading != 0).any() | (normal @ drift > 0) for normal in normals], bool),
            jnp.array([level.position(point) for level in problem.levels]),
            jnp.array([reflector.reward(reflector.level.onto(inside)) for reflector in problem.reflectors]),
            0.0 if problem.terminal is None else problem.terminal.draw(final, jnp.zeros(2, np.uint32)),
            problem.jump_rates(inside),
        )

    return jax.vmap(at)(times, points)


def not_finite(problem: FullProblem, point: np.ndarray, what: str) -> SolverError:
    where = ", ".join(f"{name}={value:.3g}" for name, value in zip(problem.names, point, strict=False))
    return SolverError(
        f"{what} is not finite at {where}, which the grid needs. If it takes the root or logarithm of a "
        "component that cannot go below 0, declare that with nonnegative=."
    )
