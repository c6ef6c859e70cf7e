"""The replay buffer: a ring of steps from parallel streams of episodes, with each observation stored once.

A *stream* is one copy of the environment, and a *row* holds one step of every stream. Rows are numbered from the start
of training, and row `i` is stored at `i % capacity`. Checkpoints hold the fields of `Experience` and `Replay` by name.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray, Shaped

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.agents.setting import ObservationBatch, TaskSetting

NO_ACTION = -1  # marks the row that holds an episode's last observation, from which no step is taken
BYTES_BESIDE_AN_OBSERVATION = 21  # for each step, as in `Replay.empty`: five numbers of four bytes, and one flag
_MOST_ENDINGS = 2**16  # terminations whose positions are remembered


class Experience(NamedTuple):
    """Consecutive steps of each stream.

    A step's next observation is that of the next row. So an episode's last observation has a row of its own, whose
    action is `NO_ACTION`. The last three fields are `None` unless the task needs them.

    Attributes:
        taken: The value of a continuous action.
        wanted: The value that a given policy would take there.
        so_far: For a CVaR, the episode's discounted return, its discount and its number of steps, before this one.
    """

    observation: Shaped[Array, "row stream *frame"]
    action: Int[Array, "row stream"]
    preferred: Int[Array, "row stream"]  # the policy's action, which differs from `action` where the agent explored
    reward: Float[Array, "row stream"]
    discount: Float[Array, "row stream"]
    dt: Float[Array, "row stream"]
    terminated: Bool[Array, "row stream"]
    taken: Float[Array, "row stream action"] | None = None
    wanted: Float[Array, "row stream action"] | None = None
    so_far: Float[Array, "row stream 3"] | None = None


class History(NamedTuple):
    """How each episode of a batch began, with its discounted return and its discount since then."""

    first_observation: ObservationBatch
    accrued: Float[Array, " batch"]
    discount: Float[Array, " batch"]


class Batch(NamedTuple):
    """A batch of n-step transitions. Each begins with any action, and goes on for as long as the policy was followed.

    Attributes:
        observation: The observation before the first step.
        action: The action that was taken there.
        preferred: The policy's action there.
        reward: The sum of the steps' rewards, each discounted to the start of the first.
        discount: The product of the steps' discounts, or 0 if the episode terminated.
        dt: The length of the first step.
        next_observation: The observation after the last step.
        next_preferred: The policy's action there.
        weight: The transition's weight in a loss. It is 0 where the row that was drawn begins no step.
        taken: As in `Experience`.
        wanted: As in `Experience`.
        history: What came before the first step, for a CVaR.
    """

    observation: ObservationBatch
    action: Int[Array, " batch"]
    preferred: Int[Array, " batch"]
    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    dt: Float[Array, " batch"]
    next_observation: ObservationBatch
    next_preferred: Int[Array, " batch"]
    weight: Float[Array, " batch"]
    taken: Float[Array, "batch action"] | None = None
    wanted: Float[Array, "batch action"] | None = None
    history: History | None = None


class Replay(NamedTuple):
    """The replay buffer. Its methods are pure, so that a compiled loop can carry it.

    Attributes:
        rows: The ring of the latest rows.
        count: The number of rows that have ever been written.
        endings: A second ring, with the row and the stream of each of the latest terminating steps.
        ending_count: The number of terminating steps that have ever been written.
    """

    rows: Experience
    count: Int[jax.Array, ""]  # type: ignore[assignment]  # it hides `tuple.count`, but files hold it by this name
    endings: Int[jax.Array, "ending 2"]
    ending_count: Int[jax.Array, ""]

    @classmethod
    def empty(cls, setting: TaskSetting, capacity: int, streams: int) -> "Replay":
        """Returns a buffer with room for `capacity` rows, none of which is written yet."""
        shape = (capacity, streams)
        rows = Experience(
            observation=jnp.zeros((*shape, *setting.frame_shape), setting.dtype),
            action=jnp.zeros(shape, np.int32),
            preferred=jnp.zeros(shape, np.int32),
            reward=jnp.zeros(shape, np.float32),
            discount=jnp.zeros(shape, np.float32),
            dt=jnp.zeros(shape, np.float32),
            terminated=jnp.zeros(shape, bool),
        )
        if setting.is_continuous:
            values = (*shape, setting.action_size)
            rows = rows._replace(taken=jnp.zeros(values), wanted=None if setting.is_control else jnp.zeros(values))
        if not setting.objective.is_mean:
            rows = rows._replace(so_far=jnp.zeros((*shape, 3)))
        endings = jnp.zeros((_MOST_ENDINGS, 2), np.int32)
        return cls(rows, count=jnp.int32(0), endings=endings, ending_count=jnp.int32(0))

    @property
    def capacity(self) -> int:
        """The number of rows that the ring has room for."""
        return self.rows.action.shape[0]

    @property
    def streams(self) -> int:
        """The number of steps in a row."""
        return self.rows.action.shape[1]

    def with_rows(self, new: Experience) -> "Replay":
        """Returns the buffer with the new rows written over its oldest, and with their terminations recorded.

        There must be at most `capacity` new rows, so that no position is written twice.
        """
        if self.rows.so_far is not None:
            new = new._replace(so_far=self._episodes_so_far(new))
        length, streams = new.action.shape
        positions = (self.count + jnp.arange(length)) % self.capacity
        rows = jax.tree.map(lambda ring, column: ring.at[positions].set(column.astype(ring.dtype)), self.rows, new)

        # Each terminating step takes the next slot of `endings`. Other steps get a slot out of bounds, and are dropped.
        terminated = new.terminated.ravel()
        next_slots = (self.ending_count + jnp.cumsum(terminated) - 1) % _MOST_ENDINGS
        slots = jnp.where(terminated, next_slots, _MOST_ENDINGS)
        new_row, stream = jnp.divmod(jnp.arange(length * streams), streams)
        endings = self.endings.at[slots].set(jnp.stack([self.count + new_row, stream], -1), mode="drop")
        return Replay(rows, self.count + length, endings, self.ending_count + terminated.sum())

    def _episodes_so_far(self, new: Experience) -> Float[jax.Array, "row stream 3"]:
        """Returns `so_far` for rows that follow the newest one."""
        at_start = jnp.array([0.0, 1.0, 0.0])

        def after(so_far: jax.Array, row: Experience) -> jax.Array:
            accrued, discount, steps = so_far.T
            continued = jnp.stack([accrued + discount * row.reward, discount * row.discount, steps + 1], -1)
            return jnp.where(row.action[:, None] < 0, at_start, continued)

        newest = jax.tree.map(lambda ring: ring[(self.count - 1) % self.capacity], self.rows)
        first = jnp.where(self.count > 0, after(newest.so_far, newest), at_start)
        _, so_far = jax.lax.scan(lambda so_far, row: (after(so_far, row), so_far), first, new)
        return so_far

    def sample(self, setting: TaskSetting, key: PRNGKeyArray, size: int, first_row: ArrayLike = 0) -> Batch:
        """Returns `size` transitions, whose first steps are drawn uniformly from the buffer, from `first_row` on."""
        lowest = jnp.array([[jnp.maximum(self._first_whole_row(setting), first_row)], [0]], np.int32)
        # The newest row has no next observation yet.
        beyond_highest = jnp.array([[self.count - 1], [self.streams]])
        row, stream = jax.random.randint(key, (2, size), lowest, beyond_highest)
        return self.transitions_from(setting, row, stream)

    def sample_endings(
        self, setting: TaskSetting, key: PRNGKeyArray, size: int, stored_endings: Int[Array, ""]
    ) -> Batch:
        """Returns `size` transitions, drawn uniformly from the terminating steps alone.

        `stored_endings` is the number of such steps that are still in the buffer. Each transition's weight is their
        share of all its steps, which undoes the oversampling. It is 0 if the step's stack has lost a frame.
        """
        age = jax.random.randint(key, (size,), 0, jnp.clip(stored_endings, 1, _MOST_ENDINGS))  # 0 is the newest
        row, stream = self.endings[(self.ending_count - 1 - age) % _MOST_ENDINGS].T
        batch = self.transitions_from(setting, row, stream)
        stored_steps = jnp.minimum(self.count, self.capacity) * self.streams
        is_whole = row >= self._first_whole_row(setting)
        return batch._replace(weight=batch.weight * is_whole * stored_endings / stored_steps)

    def _first_whole_row(self, setting: TaskSetting) -> Int[jax.Array, ""]:
        """Returns the oldest row whose stack has lost none of its earlier frames to the ring."""
        return jnp.maximum(self.count - self.capacity + setting.frames - 1, 0)

    def transitions_from(self, setting: TaskSetting, row: Int[Array, " batch"], stream: Int[Array, " batch"]) -> Batch:
        """Returns the n-step transitions that begin at these rows of these streams.

        Each takes up to `setting.lookahead` steps. It stops early at the end of its episode, at the newest row, or
        before a later step at which the agent explored.

        The first step may take any action, since that action's law is what is learned. Later steps must follow the
        policy, or the target would be the return of another one. The policy's action is the one that was stored with
        the step, and is not recomputed as the networks change.
        """
        rows_ahead = row + jnp.arange(setting.lookahead)[:, None]  # [step, batch]

        def ahead(column: Array) -> Array:
            return column[rows_ahead % self.capacity, stream]

        action = ahead(self.rows.action)
        preferred = ahead(self.rows.preferred)
        # A row with `NO_ACTION` begins no step, and a step needs the next row for its next observation.
        is_complete_step = (action >= 0) & (rows_ahead + 1 < self.count)
        is_first_or_on_policy = (action == preferred) | (rows_ahead == row)
        discounts = jnp.where(ahead(self.rows.terminated), 0, ahead(self.rows.discount))
        steps, reward, discount = _n_step_return(
            is_complete_step & is_first_or_on_policy, ahead(self.rows.reward), discounts
        )

        next_row = row + steps
        weight = jnp.where(steps > 0, 1.0, 0.0)
        here = (row % self.capacity, stream)
        history = None
        if self.rows.so_far is not None:
            accrued, discount_so_far, steps_so_far = self.rows.so_far[here].T
            first_row = row - steps_so_far.astype(np.int32)
            history = History(self._observations_at(setting, first_row, stream), accrued, discount_so_far)
            weight *= first_row >= self._first_whole_row(setting)
        return Batch(
            observation=self._observations_at(setting, row, stream),
            action=action[0],
            preferred=preferred[0],
            reward=reward,
            discount=discount,
            dt=ahead(self.rows.dt)[0],
            next_observation=self._observations_at(setting, next_row, stream),
            next_preferred=self.rows.preferred[next_row % self.capacity, stream],
            weight=weight,
            taken=None if self.rows.taken is None else self.rows.taken[here],
            wanted=None if self.rows.wanted is None else self.rows.wanted[here],
            history=history,
        )

    def _observations_at(
        self, setting: TaskSetting, row: Int[Array, " batch"], stream: Int[Array, " batch"]
    ) -> ObservationBatch:
        """Returns the observations at these rows. A stack of frames is rebuilt from the rows before, oldest first.

        Stacks have the axes `(batch, frame, *frame_shape)`. The earlier rows must not have been overwritten, which is
        why samples leave out the oldest. A row with `NO_ACTION` ends an episode, so the stack does not reach past it.
        """
        if setting.frames == 1:
            return self.rows.observation[row % self.capacity, stream]
        frame_rows = [row]
        for _ in range(setting.frames - 1):
            earliest = frame_rows[0]
            previous = earliest - 1
            is_same_episode = (previous >= 0) & (self.rows.action[previous % self.capacity, stream] >= 0)
            # An episode's first frame is repeated in place of the frames before it.
            frame_rows.insert(0, jnp.where(is_same_episode, previous, earliest))
        return self.rows.observation[jnp.stack(frame_rows, -1) % self.capacity, stream[:, None]]


def _n_step_return(
    is_usable: Bool[Array, "step batch"], rewards: Float[Array, "step batch"], discounts: Float[Array, "step batch"]
) -> tuple[Int[jax.Array, " batch"], Float[jax.Array, " batch"], Float[jax.Array, " batch"]]:
    """Returns the number `n` of steps before the first that is not usable, their reward, and their discount.

    The reward is `r₁ + γ₁ r₂ + ... + γ₁ ⋯ γₙ₋₁ rₙ`, and the discount is `γ₁ ⋯ γₙ`.
    """

    def add_step(so_far: tuple[jax.Array, ...], step: tuple[Array, ...]) -> tuple[tuple[jax.Array, ...], None]:
        steps, reward, discount, goes_on = so_far
        step_is_usable, step_reward, step_discount = step
        goes_on = goes_on & step_is_usable
        reward = reward + jnp.where(goes_on, discount, 0) * step_reward
        discount = discount * jnp.where(goes_on, step_discount, 1)
        return (steps + goes_on, reward, discount, goes_on), None

    size = rewards.shape[1]
    no_steps: tuple[jax.Array, ...] = (jnp.zeros(size, np.int32), jnp.zeros(size), jnp.ones(size), jnp.ones(size, bool))
    (steps, reward, discount, _), _ = jax.lax.scan(add_step, no_steps, (is_usable, rewards, discounts))
    return steps, reward, discount
