"""Logged transitions, as rows for the replay buffer."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from sdeprob._runtime.labels import entries_in_one_order
from sdeprob.agents.replay import Rows
from sdeprob.agents.setting import Setting, stored_type
from sdeprob.problem.values import suggestion

_NEEDED = ("observation", "reward", "next_observation")
_OPTIONAL = ("action", "terminated", "dt", "discount")
_OTHER_NAMES = {
    "terminated": ("done", "terminal", "termination", "terminated", "is_terminal"),
    "action": ("action",),
    "discount": ("discount", "gamma"),
    "dt": ("dt", "duration"),
}
_FEWEST = 10
_MOST_ACTIONS = 1024
_MOST_CATEGORIES = 256


def logged_rows(log: Any, policy: Callable[[Any], Any] | None, discount: float) -> tuple[Setting, Rows]:
    """Where a transition begins at the end of the one before, the two are joined into a run."""
    columns = _complete(_columns(log))
    now, later, reward = (columns[name] for name in ("observation", "next_observation", "reward"))
    if now.shape != later.shape:
        raise ValueError(f"log's observation has shape {now.shape}, and its next_observation {later.shape}.")
    action, terminated = (columns.get(name, np.zeros(len(now))) for name in ("action", "terminated"))
    dt = columns.get("dt", np.ones(len(now)))
    factor = columns.get("discount", discount ** np.maximum(dt, 0))
    rules = {
        "action": (
            np.isin(action, np.arange(_MOST_ACTIONS)),
            f"an index, from 0 to {_MOST_ACTIONS - 1} (or left out, to evaluate the policy that made the log)",
        ),
        "terminated": (np.isin(terminated, (0, 1)), "true or false"),
        "dt": (dt >= 0, "at least 0"),
        "discount": ((factor >= 0) & (factor <= 1), "from 0 to 1"),
    }
    for name, (holds, rule) in rules.items():
        if not holds.all():
            raise ValueError(f"log's {name} must be {rule}; got {columns[name][~holds][0]:g}.")
    setting = Setting(now.shape[1:], stored_type(now.dtype), int(action.max()) + 1, is_control=False)
    if now.ndim == 1:
        setting = _for_single_numbers(setting, np.r_[now, later])
    if policy is None and setting.actions > 1:
        raise ValueError("log has several actions, so give policy=: a function from an observation to an action.")

    joins = (later[:-1] == now[1:]).reshape(len(now) - 1, -1).all(-1) & (terminated[:-1] == 0)
    ends = np.flatnonzero(~np.r_[joins, False])
    observations = np.insert(now.astype(setting.dtype), ends + 1, later[ends], axis=0)
    preferred = [setting.index_of(policy, one) for one in observations] if policy else np.zeros(len(observations), int)
    if untried := set(preferred) - set(action):
        raise ValueError(f"policy takes the action {min(untried)}, which log never tries, so it cannot be evaluated.")
    observations = observations.reshape(len(observations), *setting.shape)
    rest = (np.insert(column.astype(float), ends + 1, 0) for column in (reward, factor, dt, terminated))
    rows = Rows(observations, np.insert(action.astype(int), ends + 1, -1), np.array(preferred), *rest)
    return setting, Rows(*(column[:, None] for column in rows._replace(terminated=rows.terminated > 0)))


def _for_single_numbers(setting: Setting, values: np.ndarray) -> Setting:
    """A few whole numbers are the indices of states."""
    if (values == values.astype(int)).all() and np.ptp(values := values.astype(int)) < _MOST_CATEGORIES:
        return setting._replace(dtype="int32", categories=int(np.ptp(values)) + 1, first_category=int(values.min()))
    return setting._replace(shape=(1,), dtype="float32")


def _columns(log: Any) -> dict[str, np.ndarray]:
    if not hasattr(log, "keys"):
        raise ValueError(f"log must be a dict or a DataFrame, with the columns {', '.join(_NEEDED)}.")
    names = [str(name) for name in log]
    for name in _NEEDED:
        if name not in names:
            raise ValueError(f"log lacks the column {name!r}. {suggestion(name, names)}")
    for name, meant in itertools.product(names, _OTHER_NAMES):
        if name.lower().removesuffix("s") in _OTHER_NAMES[meant] and meant not in names:
            raise ValueError(f"log has the column {name!r}, which would be ignored: name it {meant!r}.")
    given = entries_in_one_order({name: log[name] for name in (*_NEEDED, *_OPTIONAL) if name in names})
    columns = {name: _numbers(name, column) for name, column in given.items()}
    for name, column in columns.items():
        is_seen = name.endswith("observation")
        if len(column) != len(columns["reward"]) or not (is_seen or column.size == len(column)):
            raise ValueError(f"log's {name} has shape {column.shape}, and needs one entry for each reward.")
        columns[name] = column if is_seen else column.ravel()
    return columns


def _numbers(name: str, column: Any) -> np.ndarray:
    import pandas as pd

    is_plain_array = getattr(getattr(column, "dtype", None), "kind", "O") != "O" and not hasattr(column, "iloc")
    try:
        if not is_plain_array:
            entries = [np.nan if np.ndim(entry) == 0 and pd.isna(entry) else entry for entry in column]
            shape = max(map(np.shape, entries), key=len, default=())
            column = [entry if np.ndim(entry) else np.full(shape, entry) for entry in entries] if shape else entries
        array = np.asarray(column)
    except (TypeError, ValueError) as error:
        raise ValueError(f"log's {name} must hold numbers, with one shape in every row.") from error
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(f"log's {name} must hold plain numbers, one entry for each row; it holds {array.dtype}.")
    return array


def _complete(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without the rows that have a gap. A terminal row needs no next observation."""
    now = columns["observation"]
    later = columns["next_observation"]
    if "terminated" in columns and now.shape == later.shape:
        is_terminal = (columns["terminated"] == 1).reshape(-1, *[1] * (now.ndim - 1))
        columns["next_observation"] = np.where(is_terminal & np.isnan(later), now, later)
    for name, column in columns.items():
        if np.isinf(column).any():
            raise ValueError(f"log's {name} holds an infinite number: mend that row, or make it NaN to skip it.")
    whole = ~np.any([np.isnan(column).any(tuple(range(1, column.ndim))) for column in columns.values()], axis=0)
    if whole.sum() < _FEWEST:
        raise ValueError(f"log has {whole.sum()} complete transitions, and at least {_FEWEST} are needed.")
    return {name: column[whole] for name, column in columns.items()}
