"""Policies that are tables over a mesh."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array
from sdeprob.control.action_set import ActionSet
from sdeprob.control.interpolation import count_not_above, interpolated, nearest, nearest_date
from sdeprob.problem.feedback import Policy
from sdeprob.problem.time.dependence import unsearched
from sdeprob.problem.tracing import Point

_LEAST_DISCOUNT = 1e-30  # a discount factor that has underflowed is raised to this, so that it can divide


class TableTimes(eqx.Module):
    """Says which row of a policy's table holds at each time.

    A table has one row for each time step of the grid. That includes the instants, which are the very short steps that
    end on a date or a switch, so the action on a date has a row of its own.

    Attributes:
        starts: The times at which the ordinary steps begin.
        rows: The rows of those steps.
        lengths: The time over which each of those rows blends into the next. It is infinite if an instant or the end
            follows, so that the row then holds unchanged.
        dates: The times at which the instants end.
        date_rows: The rows of the instants.
    """

    starts: Float[Array, " step"]
    rows: Int[Array, " step"]
    lengths: Float[Array, " step"]
    dates: Float[Array, " date"]
    date_rows: Int[Array, " date"]

    @classmethod
    def of(cls, times: Float[np.ndarray, " row+1"], is_instant: Bool[np.ndarray, " row"]) -> "TableTimes":
        """Returns the look-up for a table with one row for each step between these times."""
        rows = np.flatnonzero(~is_instant)
        date_rows = np.flatnonzero(is_instant)
        has_no_successor = np.r_[is_instant, True][rows + 1]
        lengths = np.where(has_no_successor, np.inf, np.diff(times)[rows])
        return cls(times[rows], rows, lengths, times[date_rows + 1], date_rows)

    def locate(self, point: Point) -> tuple[Int[Array, ""], Float[jax.Array, ""]]:
        """Returns the row that holds at the point's time, and the weight that the next row has in the blend."""
        t = unsearched(point.t)  # the table's many times must not be taken for switches of the model
        step = count_not_above(self.starts[1:], t)
        row = self.rows[step]
        share = jnp.clip((t - self.starts[step]) / self.lengths[step], 0, 1)
        if not len(self.dates):
            return row, share
        date, is_date = nearest_date(self.dates, t)
        return jnp.where(is_date, self.date_rows[date], row), jnp.where(is_date, 0, share)


class TablePolicy(Policy):
    """The best policy for the mean, interpolated linearly in the state and in time.

    Attributes:
        times: The look-up of rows by time, or `None` for a stationary policy.
        axes: The nodes along each axis of the state.
        table: Its axes are `[*node, row, entry]`, with no axis of rows if the policy is stationary. For an interval,
            the entries are the action's code. For listed actions they are each action's advantage, and the largest
            wins, so that the policy can switch between two nodes.
        margin: The distance that an interval's code keeps from 0 and 1.
    """

    action_set: ActionSet
    times: TableTimes | None
    axes: tuple[Array, ...]
    table: Float[Array, "... entry"]
    margin: Float[Array, ""]

    def _act(self, point: Point) -> Array:
        entries = self._entries(point)
        if self.action_set.is_listed:
            return self.action_set.action(entries.argmax()[None], point)
        return self.action_set.action(jnp.clip(entries, self.margin, 1 - self.margin), point)

    def _entries(self, point: Point) -> Float[jax.Array, " entry"]:
        """Returns the table, interpolated to the point's state and time."""
        if self.times is None:
            return interpolated(self.axes, self.table, point.x)
        row, share = self.times.locate(point)
        next_row = row + (share > 0)  # where the share is 0, there may be no next row
        now = interpolated(self.axes, self.table, point.x, row)
        later = interpolated(self.axes, self.table, point.x, next_row)
        return now + share * (later - now)


class ThresholdPolicy(Policy):
    """The best policy for a CVaR. It chooses among candidate policies by how much of a threshold is left to earn.

    That remaining threshold is `(threshold - sense * accrued) / discount`, as `sdeprob.control.cvar` explains.

    Attributes:
        times: The look-up of time steps, or `None` for a stationary policy.
        axes: The nodes along each axis of the state.
        candidates: Each candidate's action code at each node.
        remaining: The nodes along the axis of the remaining threshold, measured from the step's origin.
        origins: That origin, for each time.
        chosen: The index of the best candidate.
        threshold: The best threshold for the whole return from the start.
        sense: It is 1 if the return is a reward, and -1 if it is a cost.
    """

    action_set: ActionSet
    times: TableTimes | None
    axes: tuple[Array, ...]
    candidates: Float[Array, "*node candidate code"]
    remaining: Float[Array, " threshold"]
    origins: Float[Array, " time"]
    chosen: Int[Array, "step *node threshold"]
    threshold: Float[Array, ""]
    sense: Float[Array, ""]

    def _act(self, point: Point) -> Array:
        step = 0 if self.times is None else self.times.locate(point)[0]
        remaining = (self.threshold - self.sense * point.accrued) / jnp.maximum(point.discount, _LEAST_DISCOUNT)
        column = nearest(self.remaining, remaining - self.origins[step])
        node = tuple(map(nearest, self.axes, point.x))
        # An index cannot be interpolated, so the nearest node chooses the candidate. Only the codes of an interval are
        # then interpolated, within that one candidate.
        candidate = self.chosen[step, *node, column].astype(int)
        if self.action_set.is_listed:
            return self.action_set.action(self.candidates[*node, candidate], point)
        return self.action_set.action(interpolated(self.axes, self.candidates, point.x, candidate), point)
