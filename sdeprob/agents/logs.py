"""Reading a user's log of transitions: checking its columns, and laying it out as rows for the replay buffer."""

import itertools
from typing import Any, TypeAlias

import jax
import numpy as np

from sdeprob._runtime.labels import Labels, aligned, as_pandas, entries_in_one_order, is_pandas, labels_of, order_of
from sdeprob.agents.dynamics_model import to_second_order
from sdeprob.agents.replay import NO_ACTION, Experience
from sdeprob.agents.setting import GivenPolicy, TaskSetting, stored_type
from sdeprob.problem.values import suggestion

_Columns: TypeAlias = dict[str, np.ndarray]  # by name, each with the transitions on its first axis

_REQUIRED_COLUMNS = ("observation", "reward", "next_observation")
_OPTIONAL_COLUMNS = ("action", "terminated", "dt", "discount")
# What a user may have called each optional column, in lower case and in the singular. Such a column is refused, since
# ignoring it would silently give a wrong answer.
_LIKELY_NAMES = {
    "terminated": ("done", "terminal", "termination", "terminated", "is_terminal"),
    "action": ("action",),
    "discount": ("discount", "gamma"),
    "dt": ("dt", "duration"),
}
_LEAST_TRANSITIONS = 10  # that are complete
_MOST_ACTIONS = 1024
_FARTHEST_DEVIATIONS = 4  # of the logged actions' scatter, within which a continuous action counts as tried
_MOST_UNTRIED = 0.05  # the share of the observations at which the policy's action may be further
_ROUNDING = 1e-5  # of float32, as a share of the largest action
_MOST_CATEGORIES = 256  # whole numbers that span more values are read as quantities, and not as indices of states


def read_log(log: Any, policy: GivenPolicy | None, discount: float) -> tuple[TaskSetting, Experience]:
    """Returns the setting that a log implies, and its transitions as one stream of experience.

    Args:
        log: A dict or a DataFrame, with the columns that `Agent.evaluate` describes.
        policy: The policy to evaluate. It may be `None` if the log has only one action.
        discount: The discount per unit of time, which is used if the log has no column of discounts.
    """
    columns, labels = _read_columns(log)
    columns = _complete_transitions(columns)
    shape = columns["observation"].shape
    next_shape = columns["next_observation"].shape
    if shape != next_shape:
        raise ValueError(f"log's observation has shape {shape}, and its next_observation {next_shape}.")
    columns = _with_defaults(columns, discount)
    _check_ranges(columns)

    setting = _setting_of(columns)._replace(labels=labels)
    if _has_continuous_actions(columns):
        return _with_continuous_actions(setting, columns, policy)
    if policy is None and setting.actions > 1:
        raise ValueError("log has several actions, so give policy=: a function from an observation to an action.")
    return setting, _as_experience(columns, setting, policy)


def _read_columns(log: Any) -> tuple[_Columns, Labels]:
    """Returns the log's known columns as arrays of one length, and the labels of an observation's components.

    All but the observations, and actions with several components, have one axis.
    """
    if not hasattr(log, "keys"):
        raise ValueError(f"log must be a dict or a DataFrame, with the columns {', '.join(_REQUIRED_COLUMNS)}.")
    # A DataFrame with two levels of columns has the components of an observation on the second.
    names = [str(name[0] if isinstance(name, tuple) else name) for name in log]
    _check_names(names)
    known = {
        name: _with_rows_first(log[name], log["reward"])
        for name in (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)
        if name in names
    }
    labels = _component_labels(known["observation"])
    next_labels = _component_labels(known["next_observation"])
    # Columns such as `next_x` stand for the component `x`.
    bare_labels = tuple(label.removeprefix("next_").removesuffix("_next") for label in next_labels)
    order = order_of(bare_labels, labels)
    if order is not None:
        known["next_observation"] = known["next_observation"].take(order, axis=1)
    elif labels and next_labels:
        known["next_observation"] = aligned("log's next_observation", known["next_observation"], labels, 1)
    columns = {name: _as_numbers(name, column) for name, column in entries_in_one_order(known).items()}

    for name, column in columns.items():
        is_observation = name.endswith("observation")
        has_single_numbers = column.size == len(column)
        if len(column) != len(columns["reward"]) or not (is_observation or has_single_numbers or name == "action"):
            raise ValueError(f"log's {name} has shape {column.shape}, and needs one entry for each reward.")
        if has_single_numbers and not is_observation:
            columns[name] = column.ravel()
    return columns, labels


def _with_rows_first(column: Any, rewards: Any) -> Any:
    """Returns a column with the transitions on its first axis, and as a DataFrame if its entries have labels."""
    if hasattr(column, "dims") and set(getattr(rewards, "dims", ())) <= set(column.dims):
        column = column.transpose(*getattr(rewards, "dims", ()), ...)
    if isinstance(column, list) and column and is_pandas(column[0]):
        import pandas as pd

        return pd.DataFrame(column).reset_index(drop=True)
    return as_pandas(column)


def _component_labels(column: Any) -> Labels:
    return labels_of(column, 1) if is_pandas(column) and column.ndim == 2 else ()


def _check_names(names: list[str]) -> None:
    """Refuses a log that lacks a required column, or that seems to have an optional one under another name."""
    for name in _REQUIRED_COLUMNS:
        if name not in names:
            raise ValueError(f"log lacks the column {name!r}. {suggestion(name, names)}")
    for name, meant in itertools.product(names, _LIKELY_NAMES):
        singular = name.lower().removesuffix("s")
        if singular in _LIKELY_NAMES[meant] and meant not in names:
            raise ValueError(f"log has the column {name!r}, which would be ignored: name it {meant!r}.")


def _as_numbers(name: str, column: Any) -> np.ndarray:
    """Returns one column as a numeric array, with NaN for what is missing. `name` is for error messages."""
    kind = getattr(getattr(column, "dtype", None), "kind", "O")  # a list counts as an array of objects
    # Objects and pandas' nullable types mark a gap with `None` or `pd.NA`, which NumPy does not read as a number.
    try:
        if is_pandas(column) and column.ndim == 2:
            array = np.transpose([_with_gaps_as_nan(component) for _, component in column.items()])
        else:
            array = np.asarray(_with_gaps_as_nan(column) if kind == "O" or is_pandas(column) else column)
    except (TypeError, ValueError) as error:
        raise ValueError(f"log's {name} must hold numbers, with one shape in every row.") from error
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(f"log's {name} must hold plain numbers, one entry for each row; it holds {array.dtype}.")
    return array


def _with_gaps_as_nan(column: Any) -> list[Any]:
    """Returns a column's entries, with NaN for each that pandas counts as missing.

    If some entries are arrays, each single number is repeated to their shape, so that one NaN can stand for an array.
    """
    import pandas as pd

    entries = [np.nan if np.ndim(entry) == 0 and pd.isna(entry) else entry for entry in column]
    shape = max(map(np.shape, entries), key=len, default=())
    if not shape:
        return entries
    return [entry if np.ndim(entry) else np.full(shape, entry) for entry in entries]


def _complete_transitions(columns: _Columns) -> _Columns:
    """Returns the columns without the transitions that have a NaN. One that terminates needs no next observation."""
    observations = columns["observation"]
    next_observations = columns["next_observation"]
    # If the shapes differ, `read_log` refuses the log afterwards.
    if "terminated" in columns and observations.shape == next_observations.shape:
        terminates = np.expand_dims(columns["terminated"] == 1, _entry_axes(observations))
        # What follows a termination is never used, so the observation before it can fill the gap.
        filled = np.where(terminates & np.isnan(next_observations), observations, next_observations)
        columns = columns | {"next_observation": filled}

    is_complete = np.ones(len(observations), bool)
    for name, column in columns.items():
        if np.isinf(column).any():
            raise ValueError(f"log's {name} holds an infinite number: mend that row, or make it NaN to skip it.")
        is_complete &= ~np.isnan(column).any(_entry_axes(column))
    count = is_complete.sum()
    if count < _LEAST_TRANSITIONS:
        raise ValueError(f"log has {count} complete transitions, and at least {_LEAST_TRANSITIONS} are needed.")
    return {name: column[is_complete] for name, column in columns.items()}


def _entry_axes(column: np.ndarray) -> tuple[int, ...]:
    """Returns the axes of one transition's entry, which are all but the first."""
    return tuple(range(1, column.ndim))


def _with_defaults(columns: _Columns, discount: float) -> _Columns:
    """Returns the columns with every optional one. By default a step takes action 0, lasts 1 and does not terminate."""
    count = len(columns["reward"])
    dt = columns.get("dt", np.ones(count))
    defaults = {
        "action": np.zeros(count),
        "terminated": np.zeros(count),
        "dt": dt,
        "discount": discount ** np.maximum(dt, 0),  # a negative `dt` is refused later, and must not overflow here
    }
    return defaults | columns


def _check_ranges(columns: _Columns) -> None:
    """Raises `ValueError` at the first entry of an optional column that is outside its range."""

    def require(name: str, is_valid: np.ndarray, rule: str) -> None:
        if not is_valid.all():
            raise ValueError(f"log's {name} must be {rule}; got {columns[name][~is_valid][0]:g}.")

    if not _has_continuous_actions(columns):
        require(
            "action",
            np.isin(columns["action"], np.arange(_MOST_ACTIONS)),
            f"an index, from 0 to {_MOST_ACTIONS - 1} (or left out, to evaluate the policy that made the log)",
        )
    require("terminated", np.isin(columns["terminated"], (0, 1)), "true or false")
    require("dt", columns["dt"] >= 0, "at least 0")
    if not columns["dt"].any():
        raise ValueError("log's dt is 0 in every row, so no time passes: give each step's length, or leave dt out.")
    require("discount", (columns["discount"] >= 0) & (columns["discount"] <= 1), "from 0 to 1")


def _setting_of(columns: _Columns) -> TaskSetting:
    """Returns the setting of a log. Observations that are single whole numbers in a small range index states.

    Such states are one-hot encoded, as a `Discrete` observation is. A log has no spaces to declare that, so it is
    inferred from the values, even if they are floats.
    """
    observations = columns["observation"]
    actions = 1 if _has_continuous_actions(columns) else int(columns["action"].max()) + 1
    if observations.ndim > 1:
        return TaskSetting(observations.shape[1:], stored_type(observations.dtype), actions, is_control=False)

    values = np.r_[observations, columns["next_observation"]]
    whole_values = values.astype(int)
    if (values == whole_values).all() and np.ptp(whole_values) < _MOST_CATEGORIES:
        categories = int(np.ptp(whole_values)) + 1
        return TaskSetting((), "int32", actions, categories, first_category=int(whole_values.min()), is_control=False)
    return TaskSetting((1,), "float32", actions, is_control=False)


def _has_continuous_actions(columns: _Columns) -> bool:
    """Returns whether the actions are vectors, or are not all whole numbers."""
    actions = columns["action"]
    return actions.ndim > 1 or bool((actions != np.round(actions.astype(float))).any())


def _with_continuous_actions(
    setting: TaskSetting, columns: _Columns, policy: GivenPolicy | None
) -> tuple[TaskSetting, Experience]:
    """Does the rest of `read_log` for continuous actions, whose bounds are the least and the greatest in the log."""
    if policy is None:
        raise ValueError(
            "log's action is continuous, so give policy=: a function from an observation to an action. "
            "To evaluate the policy that made the log, leave the column out."
        )
    taken = columns["action"].reshape(len(columns["action"]), -1).astype(np.float32)
    bounds = tuple(zip(taken.min(0).tolist(), taken.max(0).tolist(), strict=True))
    setting = setting._replace(action_shape=columns["action"].shape[1:], action_bounds=bounds)

    def wanted_at(observation: np.ndarray) -> np.ndarray:
        action = np.asarray(policy(observation), np.float32)
        if action.size != setting.action_size or not np.isfinite(action).all():
            raise ValueError(f"policy must give one finite action, of shape {setting.action_shape}; got {action}.")
        return action.ravel()

    observations = columns["observation"].astype(setting.dtype)
    wanted = np.array([wanted_at(observation) for observation in observations])
    _check_tried(observations.reshape(len(taken), -1), taken, wanted)
    experience = _as_experience(columns | {"action": np.zeros(len(taken))}, setting, None)
    after_last_steps = _last_steps_of_trajectories(columns) + 1
    taken, wanted = (np.insert(values, after_last_steps, 0, axis=0)[:, None] for values in (taken, wanted))
    return setting, experience._replace(taken=taken, wanted=wanted)


def _check_tried(observations: np.ndarray, taken: np.ndarray, wanted: np.ndarray) -> None:
    """Refuses a policy whose actions are often far from those that the log takes at such observations.

    The log's own policy is estimated by a quadratic regression. Only the scatter about it shows what an action does.
    """
    design = to_second_order((observations - observations.mean(0)) / (observations.std(0) + np.finfo(np.float32).tiny))
    usual = design @ np.linalg.lstsq(design, taken, rcond=None)[0]
    scatter = (taken - usual).std(0) + _ROUNDING * abs(taken).max(0)
    share = (abs(wanted - usual) > _FARTHEST_DEVIATIONS * scatter).any(1).mean()
    if share > _MOST_UNTRIED:
        raise ValueError(
            f"At {share:.0%} of log's observations, policy takes an action far from any that log tries there, so it "
            "cannot be evaluated. Log with more random actions."
        )


def _as_experience(columns: _Columns, setting: TaskSetting, policy: GivenPolicy | None) -> Experience:
    """Returns the transitions as one stream, in which each step's next observation is that of the next row.

    A transition that begins where the one before it ended joins its trajectory, so that a target can span both. After
    the last transition of each trajectory, a row with `NO_ACTION` is inserted to hold its next observation.

    For example, the transitions a→b, b→c and d→e give five rows with the observations a, b, c, d and e. Those of c and
    e have `NO_ACTION`.
    """
    last_steps = _last_steps_of_trajectories(columns)

    def with_final_rows(column: np.ndarray, final_entries: np.ndarray | int) -> np.ndarray:
        return np.insert(column, last_steps + 1, final_entries, axis=0)

    final_observations = columns["next_observation"][last_steps]
    observations = with_final_rows(columns["observation"].astype(setting.dtype), final_observations)
    experience = Experience(
        observation=observations.reshape(len(observations), *setting.shape),
        action=with_final_rows(columns["action"].astype(int), NO_ACTION),
        preferred=_policy_actions(setting, policy, observations, logged_actions=columns["action"]),
        reward=with_final_rows(columns["reward"].astype(float), 0),
        discount=with_final_rows(columns["discount"].astype(float), 0),
        dt=with_final_rows(columns["dt"].astype(float), 0),
        terminated=with_final_rows(columns["terminated"] > 0, False),
    )
    return jax.tree.map(lambda column: column[:, None], experience)  # with an axis for the one stream


def _last_steps_of_trajectories(columns: _Columns) -> np.ndarray:
    """Returns the indices of the transitions that terminate, or that the next one in the log does not continue."""
    observations = columns["observation"]
    next_begins_here = (columns["next_observation"][:-1] == observations[1:]).all(_entry_axes(observations))
    is_continued = next_begins_here & (columns["terminated"][:-1] == 0)
    return np.flatnonzero(~np.r_[is_continued, False])


def _policy_actions(
    setting: TaskSetting, policy: GivenPolicy | None, observations: np.ndarray, logged_actions: np.ndarray
) -> np.ndarray:
    """Returns the policy's action at each observation, and refuses a policy that takes one which the log lacks."""
    if policy is None:
        actions = np.zeros(len(observations), int)
    else:
        actions = np.array([setting.action_index(policy, observation) for observation in observations])
    untried = set(actions) - set(logged_actions)
    if untried:
        raise ValueError(f"policy takes the action {min(untried)}, which log never tries, so it cannot be evaluated.")
    return actions
