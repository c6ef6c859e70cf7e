"""A run's whole state in a file: a `Learned`, and beside it what training needs to go on."""

import os
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob.agents.identity import changes
from sdeprob.agents.learned import Learned, named_arrays
from sdeprob.agents.learner import Learner
from sdeprob.agents.loop import AgentState, State
from sdeprob.agents.setting import Setting
from sdeprob.laws import files
from sdeprob.laws.files import writable

_IDENTITY = "identity."


class Saved(NamedTuple):
    learned: Learned
    arrays: dict[str, np.ndarray]


def save(path: str | os.PathLike[str], learned: Learned, state: State, identity: dict[str, np.ndarray]) -> None:
    written = int(state.replay.count)
    rows = jax.tree.map(lambda ring: np.asarray(ring)[:written], state.replay.rows)
    replay = state.replay._replace(
        rows=rows, endings=np.asarray(state.replay.endings)[: int(state.replay.ending_count)]
    )
    learned._write(
        path, _named(state._replace(replay=replay)) | {_IDENTITY + name: one for name, one in identity.items()}
    )


def found(path: Any, agent: Learner, setting: Setting, identity: dict[str, np.ndarray]) -> Saved | None:
    """The file's contents, if it exists. One from another run is refused, so that it is never overwritten."""
    if path is None or not writable(path).exists():
        return None
    saved = files.read(path)
    if _IDENTITY + "seed" not in saved.arrays:
        raise ValueError(f"checkpoint is {path}, which holds no training state: give another path.")
    earlier = Learned._from_contents(saved)
    differences = {
        f"agent, {earlier.agent!r}": earlier.agent != agent,
        "kind of environment or task": earlier._setting._replace(lookahead=1, uses_model=False) != setting,
    }
    # Only what the file records is compared, so that arguments added later refuse no older file.
    differences |= dict.fromkeys(changes(files.under(_IDENTITY, saved.arrays), identity), True)
    if changed := [what for what, differs in differences.items() if differs]:
        raise ValueError(
            f"checkpoint is {path}, which differs from this run in its {'; '.join(changed)}. "
            "Go on as it was made, or give another path."
        )
    return Saved(earlier, saved.arrays)


def resumed(saved: Saved, blank: State) -> tuple[Setting, State, list[list[float]]]:
    """`blank` has the sizes that the run now needs."""
    learned = saved.learned
    blank = blank._replace(agent=AgentState.new(learned._scales, learned._weights))
    state = jax.tree.unflatten(jax.tree.structure(blank), [saved.arrays[name] for name in _named(blank)])
    room = max(len(blank.replay.rows.action) - len(state.replay.rows.action), 0)
    rows = jax.tree.map(lambda ring: np.pad(ring, [(0, room)] + [(0, 0)] * (ring.ndim - 1)), state.replay.rows)
    if state.streams is None:  # an outside environment cannot be restored, so its episode is cut off
        rows.action[(state.replay.count - 1) % len(rows.action)] = -1
        state = state._replace(running=blank.running)
    endings = np.pad(state.replay.endings, [(0, len(blank.replay.endings) - len(state.replay.endings)), (0, 0)])
    state = state._replace(replay=state.replay._replace(rows=rows, endings=endings))
    return learned._setting, jax.tree.map(jnp.array, state), learned._curve.tolist()


def _named(state: State) -> dict[str, Any]:
    return {re.sub(r"^agent\.", "mind.", name): array for name, array in named_arrays(state).items()}  # as in format 1
