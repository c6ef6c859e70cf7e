"""The reader of logged transitions."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.agents.logs import read_log
from sdeprob.agents.replay import NO_ACTION


def trajectory(count=12, **columns):
    """Returns the log of one trajectory, whose step `i` goes from `i + ½` to `i + 1½` and pays `i`."""
    steps = np.arange(count, dtype=float)
    return {"observation": steps + 0.5, "reward": steps, "next_observation": steps + 1.5} | columns


def transitions_in(experience):
    """Returns each step's observation, reward and next observation, as the replay buffer would read them."""
    observations = experience.observation.ravel()
    rows = np.flatnonzero(experience.action != NO_ACTION)
    return [(observations[row], experience.reward[row, 0], observations[row + 1]) for row in rows]


def test_a_trajectory_stores_each_observation_once():
    _, experience = read_log(trajectory(), None, 0.9)
    assert experience.observation.ravel().tolist() == (np.arange(13) + 0.5).tolist()
    assert experience.action.ravel().tolist() == [0] * 12 + [NO_ACTION]


@given(st.permutations(range(12)))
def test_every_transition_survives_in_any_order(order):
    log = {name: column[order] for name, column in trajectory().items()}
    _, experience = read_log(log, None, 0.9)
    assert transitions_in(experience) == [(step + 0.5, step, step + 1.5) for step in order]


def test_a_termination_ends_a_trajectory_even_if_the_next_begins_there():
    _, experience = read_log(trajectory(terminated=np.arange(12) == 4), None, 0.9)
    assert np.flatnonzero(experience.terminated).tolist() == [4]
    assert np.flatnonzero(experience.action == NO_ACTION).tolist() == [5, 13]


def test_a_gap_skips_its_transition_unless_it_follows_a_termination():
    log = trajectory(terminated=np.arange(12) == 7)
    log["next_observation"][[3, 7]] = np.nan
    _, experience = read_log(log, None, 0.9)
    assert [reward for _, reward, _ in transitions_in(experience)] == [0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11]
    assert np.isfinite(experience.observation).all()


def test_a_data_frame_may_hold_vectors_with_none_for_a_missing_one():
    log = pd.DataFrame({"reward": np.arange(12.0)})
    log["observation"] = [np.array([step, -step]) for step in range(12)]
    log["next_observation"] = [*log.observation[1:], None]
    setting, experience = read_log(log, None, 0.9)
    assert setting.shape == (2,)
    assert experience.observation[:, 0].tolist() == [[step, -step] for step in range(12)]


def test_the_discount_follows_dt_unless_it_is_logged():
    dt = np.linspace(0, 2, 12)
    _, experience = read_log(trajectory(dt=dt), None, 0.5)
    assert experience.discount[:-1, 0] == pytest.approx(np.exp(-np.log(2) * dt))
    _, experience = read_log(trajectory(dt=dt, discount=np.full(12, 0.3)), None, 0.5)
    assert experience.discount[:-1, 0] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (np.arange(13) - 3, ((), "int32", 13, -3)),
        (np.arange(13) * 100, ((1,), "float32", 0, 0)),
        (np.arange(13) / 2, ((1,), "float32", 0, 0)),
    ],
)
def test_only_whole_numbers_in_a_small_range_are_indices_of_states(states, expected):
    setting, _ = read_log(trajectory(observation=states[:-1], next_observation=states[1:]), None, 0.9)
    assert (setting.shape, setting.dtype, setting.categories, setting.first_category) == expected


def test_the_policy_is_asked_at_every_row_and_must_take_logged_actions():
    log = trajectory(action=[0, 2] * 6)
    setting, experience = read_log(log, lambda x: 2 if x > 10 else 0, 0.9)
    assert setting.actions == 3
    assert experience.preferred.ravel().tolist() == [0] * 10 + [2] * 3
    with pytest.raises(ValueError, match="action 1, which log never tries"):
        read_log(log, lambda x: 1, 0.9)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": np.full(12, np.inf)}, "reward holds an infinite number"),
        ({"discount": np.full(12, 1.5)}, "discount must be from 0 to 1; got 1.5"),
        ({"terminated": np.full(12, 2)}, "terminated must be true or false; got 2"),
        ({"next_observation": np.ones((12, 2))}, r"its next_observation \(12, 2\)"),
        ({"Gammas": np.ones(12)}, "name it 'discount'"),
    ],
)
def test_a_bad_column_is_named(columns, message):
    with pytest.raises(ValueError, match=message):
        read_log(trajectory(**columns), None, 0.9)


@pytest.mark.parametrize("form", ["frames", "prefixed", "two levels", "xarray"])
def test_observations_with_labels_are_matched_by_them(form):
    path = pd.DataFrame({"a": np.arange(13.0), "b": -np.arange(13.0)})
    before, after = path[:-1], path[1:].reset_index(drop=True)[["b", "a"]]
    log = {"observation": before, "next_observation": after[::-1], "reward": before["a"]}
    if form == "prefixed":
        log["next_observation"] = after.add_prefix("next_")
    elif form == "two levels":
        log = pd.concat(log, axis=1)
    elif form == "xarray":
        log = {name: xr.DataArray(column.rename_axis("step")).T for name, column in log.items()}
    setting, experience = read_log(log, None, 0.9)
    assert experience.observation[:, 0].tolist() == path.to_numpy().tolist()
    assert setting.checked_observations(pd.Series({"b": 2.0, "a": 1.0})).tolist() == [1, 2]


def test_a_log_in_which_no_time_passes_is_refused():
    with pytest.raises(ValueError, match="dt is 0 in every row"):
        read_log(trajectory(dt=np.zeros(12)), None, 0.9)
