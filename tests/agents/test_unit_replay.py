"""The replay buffer, against sums that are worked out by hand or in plain Python."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.agents.replay import BYTES_BESIDE_AN_OBSERVATION, NO_ACTION, Experience, Replay
from sdeprob.agents.setting import TaskSetting

CAPACITY = 8
SETTING = TaskSetting((), "float32", actions=2, lookahead=3)

empty = jax.jit(Replay.empty, static_argnums=(0, 1, 2))
with_rows = jax.jit(Replay.with_rows)
transitions_from = jax.jit(Replay.transitions_from, static_argnums=1)


def numbered_steps(first, count, **columns):
    """Returns one stream whose observations are the rows' numbers. By default a step pays 1 and discounts by ½."""
    ones = np.ones(count)
    zeros = np.zeros(count, int)
    rows = Experience(first + np.arange(count), zeros, zeros, ones, ones / 2, ones, zeros > 0)._replace(**columns)
    return Experience(*(None if column is None else np.asarray(column)[:, None] for column in rows))


def wrapped_buffer():
    """Returns a buffer that holds rows 4 to 11 of 12. Those that terminate are 1, which is lost, and 6 and 9."""
    replay = empty(SETTING, CAPACITY, 1)
    for first in (0, 4, 8):
        rows = first + np.arange(4)
        action = np.where(np.isin(rows, (2, 7, 10)), NO_ACTION, 0)
        replay = with_rows(replay, numbered_steps(first, 4, action=action, terminated=np.isin(rows, (1, 6, 9))))
    return replay


def test_the_ring_overwrites_its_oldest_rows_and_records_every_termination():
    replay = jax.device_get(wrapped_buffer())
    assert replay.rows.observation[:, 0].tolist() == [8, 9, 10, 11, 4, 5, 6, 7]
    assert (replay.count, replay.ending_count) == (12, 3)
    assert replay.endings[:4].tolist() == [[1, 0], [6, 0], [9, 0], [0, 0]]


def test_a_sample_covers_the_stored_rows_that_have_a_next_one():
    batch = jax.jit(Replay.sample, static_argnums=(1, 3))(wrapped_buffer(), SETTING, jax.random.key(0), 200)
    assert set(batch.observation.tolist()) == set(range(4, 11))


def test_sampled_endings_are_the_stored_ones_and_weigh_their_share():
    sample_endings = jax.jit(Replay.sample_endings, static_argnums=(1, 3))
    batch = sample_endings(wrapped_buffer(), SETTING, jax.random.key(0), 50, np.int32(2))
    assert set(batch.observation.tolist()) == {6, 9}
    assert set(batch.discount.tolist()) == {0}
    assert set(batch.weight.tolist()) == {2 / CAPACITY}


@given(st.integers(0, 1000))
def test_n_step_transitions_agree_with_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    action = rng.choice([NO_ACTION, 0, 1], CAPACITY, p=[0.15, 0.7, 0.15])  # the policy's action is always 0
    reward = rng.normal(size=CAPACITY)
    discount = rng.uniform(size=CAPACITY)
    rows = numbered_steps(0, CAPACITY, action=action, reward=reward, discount=discount)
    replay = with_rows(empty(SETTING, CAPACITY, 1), rows)
    batch = jax.device_get(transitions_from(replay, SETTING, np.arange(CAPACITY), np.zeros(CAPACITY, int)))

    for first in range(CAPACITY):
        row = first
        total = 0.0
        product = 1.0
        while row < min(first + SETTING.lookahead, CAPACITY - 1) and action[row] in ((0, 1) if row == first else (0,)):
            total += product * reward[row]
            product *= discount[row]
            row += 1
        assert (batch.next_observation[first], batch.weight[first]) == (row, row > first)
        assert [batch.reward[first], batch.discount[first]] == pytest.approx([total, product], abs=1e-5)


def test_stacks_of_frames_are_rebuilt_and_transitions_stop_at_exploration():
    setting = TaskSetting((3,), "uint8", 2, frames=3, lookahead=4)
    rows = numbered_steps(0, 8, action=[0, 0, NO_ACTION, 1, 0, 1, 0, NO_ACTION], terminated=np.arange(8) == 6)
    replay = with_rows(empty(setting, 8, 1), rows)
    batch = jax.device_get(transitions_from(replay, setting, np.array([0, 2, 3, 5]), np.zeros(4, int)))
    assert batch.weight.tolist() == [1, 0, 1, 1]
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([1.5, 0, 1.5, 1.5], [0.25, 1, 0.25, 0])
    assert (batch.observation[2].tolist(), batch.next_observation[2].tolist()) == ([3, 3, 3], [3, 4, 5])


def test_the_forecast_of_memory_counts_every_column():
    _, *other_columns = jax.tree.leaves(empty(SETTING, CAPACITY, 1).rows)
    assert sum(column.dtype.itemsize for column in other_columns) == BYTES_BESIDE_AN_OBSERVATION


def test_an_ending_whose_stack_has_lost_a_frame_has_no_weight():
    stacked = TaskSetting((4,), "float32", actions=2, frames=4)  # row 6 needs row 3, which is lost
    batch = jax.jit(Replay.sample_endings, static_argnums=(1, 3))(wrapped_buffer(), stacked, jax.random.key(0), 50, 2)
    assert dict(zip(batch.observation[:, -1].tolist(), batch.weight.tolist(), strict=True)) == {6: 0, 9: 2 / CAPACITY}
