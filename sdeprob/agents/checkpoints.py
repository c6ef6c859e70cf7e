"""Checkpoints: files that hold a `Learned`, and beside it all that training needs to go on.

The arrays of the loop's `State` are named by their paths of fields, such as `replay.rows.action`. Those of the run's
identity tell whether a later call is the same run.
"""

import os
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.replacement import writable
from sdeprob.agents.identity import RunIdentity, changed_arguments
from sdeprob.agents.learned import CurveRows, Learned, named_arrays
from sdeprob.agents.learner import Learner
from sdeprob.agents.loop import AgentState, State
from sdeprob.agents.replay import NO_ACTION
from sdeprob.agents.setting import TaskSetting
from sdeprob.laws import files

_IDENTITY_PREFIX = "identity."


class Checkpoint(NamedTuple):
    """The contents of a checkpoint's file."""

    learned: Learned
    arrays: dict[str, np.ndarray]  # all of the file's, by name


def save(path: str | os.PathLike[str], learned: Learned, state: State, identity: RunIdentity) -> None:
    """Writes a checkpoint. The parts of the replay buffer that have never been written are left out."""
    arrays = _state_arrays(state)
    for name, array in arrays.items():
        if name.startswith("replay.rows."):
            arrays[name] = np.asarray(array)[: int(state.replay.count)]
    arrays["replay.endings"] = np.asarray(state.replay.endings)[: int(state.replay.ending_count)]
    arrays |= {_IDENTITY_PREFIX + name: array for name, array in identity.items()}
    learned._write(path, arrays)


def read(
    path: str | os.PathLike[str] | None, agent: Learner, setting: TaskSetting, identity: RunIdentity
) -> Checkpoint | None:
    """Returns the checkpoint at `path`, or `None` if there is no such file.

    It refuses a file from any run but the one that the other arguments describe, so that none is ever overwritten.
    """
    if path is None or not writable(path).exists():
        return None
    contents = files.read(path)
    if _IDENTITY_PREFIX + "seed" not in contents.arrays:
        raise ValueError(f"checkpoint is {path}, which holds no training state: give another path.")
    earlier = Learned._from_contents(contents)

    differences = []
    if earlier.agent != agent:
        differences.append(f"agent, {earlier.agent!r}")
    # These two fields are chosen after the warm-up, so this run's setting still has their defaults.
    # The labels are part of the model's identity, and older files have none.
    if earlier._setting._replace(lookahead=1, uses_model=False, labels=setting.labels) != setting:
        differences.append("kind of environment or task")
    differences += changed_arguments(files.under(_IDENTITY_PREFIX, contents.arrays), identity)
    if differences:
        raise ValueError(
            f"checkpoint is {path}, which differs from this run in its {'; '.join(differences)}. "
            "Go on as it was made, or give another path."
        )
    return Checkpoint(earlier, contents.arrays)


def resume(checkpoint: Checkpoint, blank: State) -> tuple[TaskSetting, State, CurveRows]:
    """Returns the setting, the state and the learning curve from which a run goes on.

    `blank` is the state in which the run would otherwise begin. It gives the structure of the state, and the size of
    the replay buffer, which is larger than before if the run is being extended.
    """
    learned = checkpoint.learned
    # `blank` has no networks yet, and the template needs them to name every array of the file.
    template = blank._replace(agent=AgentState.new(learned._scales, learned._weights))
    leaves = [checkpoint.arrays[name] for name in _state_arrays(template)]
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)

    # `save` left out the parts of both rings that were never written.
    rows = jax.tree.map(lambda ring: _padded(ring, blank.replay.capacity), state.replay.rows)
    endings = _padded(state.replay.endings, len(blank.replay.endings))
    if state.streams is None:
        # An outside environment cannot be restored, so its episode is cut off at the newest row. Otherwise the next
        # episode's first observation would be read as the outcome of that row's step.
        newest_row = (state.replay.count - 1) % len(rows.action)
        rows.action[newest_row] = NO_ACTION
        state = state._replace(running=blank.running)
    state = state._replace(replay=state.replay._replace(rows=rows, endings=endings))
    return learned._setting, jax.tree.map(jnp.array, state), learned._curve.tolist()


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    """Returns a copy of the array, with zeros added along its first axis until it has at least this length."""
    missing = max(length - len(array), 0)
    other_axes = [(0, 0)] * (array.ndim - 1)
    return np.pad(array, [(0, missing), *other_axes])


def _state_arrays(state: State) -> dict[str, Array]:
    """Returns the state's arrays by their names in a file. As in format 1, the field `agent` is called `mind` there."""
    return {re.sub(r"^agent\.", "mind.", name): array for name, array in named_arrays(state).items()}
