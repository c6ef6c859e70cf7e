"""A problem's coefficients at many points, as NumPy arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array, ArrayLike, in_chunks
from sdeprob._runtime.compiling import jit
from sdeprob.errors import SolverError
from sdeprob.problem.problem import FullProblem

_CHUNK = 1024  # points in each compiled call: it is always the same, so that finer meshes compile nothing


class CoefficientTable(NamedTuple):
    """The coefficients at some points, with one row for each point. The axis `d` includes the running extremes.

    Attributes:
        drift: The drift in Itô's calculus.
        loading: The matrix `σ`, with a column for each Brownian motion.
        reward: The reward rate.
        rate: The discount rate.
        excess: How far the point is beyond each absorber. It is -1 for one that is watched on dates only.
        on_dates: How far the point is beyond each absorber, whenever that is watched.
        watched: The value that each running extreme follows.
        flat: The point itself, with its running extremes up to date.
        outward: Whether a path that is exactly on each absorber would cross it at once.
        levels: The position of each of `problem.levels`.
        push_reward: What each reflector pays for a push of unit length.
        terminal: One draw of what the horizon pays.
        jumping: The rate of each kind of jump.
    """

    drift: Float[np.ndarray, "point d"]
    loading: Float[np.ndarray, "point d motion"]
    reward: Float[np.ndarray, " point"]
    rate: Float[np.ndarray, " point"]
    excess: Float[np.ndarray, "point absorber"]
    on_dates: Float[np.ndarray, "point absorber"]
    watched: Float[np.ndarray, "point extreme"]
    flat: Float[np.ndarray, "point d"]
    outward: Bool[np.ndarray, "point absorber"]
    levels: Float[np.ndarray, "point level"]
    push_reward: Float[np.ndarray, "point reflector"]
    terminal: Float[np.ndarray, " point"]
    jumping: Float[np.ndarray, "point jump"]

    @property
    def covariance(self) -> Float[np.ndarray, "point d d"]:
        """The matrix `σ σᵀ`."""
        return self.loading @ self.loading.swapaxes(-1, -2)

    @property
    def variance(self) -> Float[np.ndarray, "point d"]:
        """The diagonal of the covariance."""
        return (self.loading**2).sum(-1)

    @property
    def is_finite(self) -> Bool[np.ndarray, " point"]:
        """Whether the drift, the variance, the reward rate and the discount rate are all finite."""
        return np.isfinite(self.drift + self.variance).all(-1) & np.isfinite(self.reward + self.rate)

    @property
    def is_livable(self) -> Bool[np.ndarray, " point"]:
        """Whether the terminal reward is finite too, so that a path could be at the point at any time."""
        return self.is_finite & np.isfinite(self.terminal)


def tabulate(problem: FullProblem, t: ArrayLike, points: Float[Array, "point d"]) -> CoefficientTable:
    """Returns the coefficients at these points, at one time `t` or at one time for each point.

    Points that lack the running extremes get those of a path that starts there.
    """
    times = np.broadcast_to(np.asarray(t, float), len(points))
    return CoefficientTable(*evaluated_in_chunks(_table, problem, times, points))


def evaluated_in_chunks(
    function: Callable[..., Sequence[Array]], fixed: object, *rows: Array, size: int = _CHUNK
) -> list[np.ndarray]:
    """Returns the arrays of a compiled `function(fixed, *rows)`, as float64 or as booleans.

    The function is given `size` rows at a time, so that it is compiled once for any number of them.
    """
    columns = in_chunks(partial(function, fixed), *map(np.asarray, rows), size=size)
    return [column if column.dtype == bool else column.astype(float) for column in columns]


def not_finite(problem: FullProblem, point: Float[np.ndarray, " d"], what: str) -> SolverError:
    """Returns the error to raise if `what` is not finite at a point that the grid needs."""
    where = ", ".join(f"{name}={value:.3g}" for name, value in zip(problem.names, point, strict=False))
    return SolverError(
        f"{what} is not finite at {where}, which the grid needs. If it takes the root or logarithm of a "
        "component that cannot go below 0, declare that with nonnegative=."
    )


@jit
def _table(
    problem: FullProblem, times: Float[jax.Array, " point"], points: Float[jax.Array, "point d"]
) -> tuple[ArrayLike, ...]:
    """Returns the fields of `CoefficientTable`, in their order."""
    return jax.vmap(partial(_table_row, problem))(times, points)


def _table_row(problem: FullProblem, t: Float[jax.Array, ""], x: Float[jax.Array, " d"]) -> tuple[ArrayLike, ...]:
    """Returns the fields of `CoefficientTable` at one point, in their order."""
    point = problem.point(t, x)
    # Coefficients may be undefined beyond a level, so they are read at the nearest point within all the levels.
    # The boundaries are read at `point` itself, since they must tell how far beyond them it is.
    inside = problem.tracking(problem.confined(point))
    drift = problem.drift(inside)
    loading = jnp.zeros((len(drift), 1)) if problem.noise is None else problem.noise.matrix(inside)

    excess = jnp.array([absorber.excess(point) for absorber in problem.absorbers])
    is_always_watched = np.array([absorber.schedule is None for absorber in problem.absorbers], bool)
    normals = [absorber.normal(point) for absorber in problem.absorbers]
    # Noise across a boundary takes a path over it at once, whatever the drift. With none, the drift must point
    # outwards.
    would_cross = [(normal @ loading != 0).any() | (normal @ drift > 0) for normal in normals]

    terminal: ArrayLike = 0.0
    if problem.terminal is not None:
        at_horizon = inside._replace(t=problem.horizon)  # type: ignore[arg-type]  # a terminal reward has a horizon
        # The key is fixed, so this is the payment itself only if that is not random. `payouts.payout` gives its law.
        terminal = problem.terminal.draw(at_horizon, jnp.zeros(2, np.uint32))
    extremes = len(problem.tracks)  # these have neither drift nor noise
    columns: dict[str, ArrayLike] = {
        "drift": jnp.pad(drift, (0, extremes)),
        "loading": jnp.pad(loading, ((0, extremes), (0, 0))),
        "reward": problem.reward(inside),
        "rate": problem.rate(inside),
        "excess": jnp.where(is_always_watched, excess, -1),
        "on_dates": excess,
        "watched": jnp.array([track.of(inside) for track in problem.tracks]),
        "flat": point._replace(tracked=inside.tracked).flat,
        "outward": jnp.array(would_cross, bool),
        "levels": jnp.array([level.position(point) for level in problem.levels]),
        "push_reward": jnp.array([reflector.reward(reflector.level.onto(inside)) for reflector in problem.reflectors]),
        "terminal": terminal,
        "jumping": problem.jump_rates(inside),
    }
    return tuple(columns[name] for name in CoefficientTable._fields)
