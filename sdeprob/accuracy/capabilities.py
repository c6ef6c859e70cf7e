"""What a model may have beyond a plain diffusion, under the names that `Solver.takes` lists."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.solution import Task
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.simulation.time_scales import rates_at

_SHORT = 1 / 16  # of the time that matters: a few dozen even steps could pass over anything shorter


class Capability(NamedTuple):
    description: str
    is_needed: Callable[[Task], object]


def _has_pulses(task: Task) -> bool:
    if task.is_traced:  # the sizes were fixed outside, where this was checked
        return False
    timeline = likely_timeline(task.problem, task.starts, with_clocks=True)
    if timeline.pieces == 1:
        return bool(timeline.warning)
    span = 1 / max(1 / np.ptp(timeline.times), rates_at(task.problem, task.starts).discount)
    return bool(timeline.warning or np.diff(timeline.times).min() < _SHORT * span)


CAPABILITIES = {
    "dates": Capability("dates (At, or an Absorb with at or every)", lambda task: task.problem.schedules),
    "track": Capability("running extremes (track)", lambda task: task.problem.tracks),
    "absorb": Capability("absorbing boundaries (Absorb)", lambda task: task.problem.absorbers),
    "reflect": Capability("reflecting boundaries (Reflect)", lambda task: task.problem.reflectors),
    "jumps": Capability("jumps", lambda task: task.problem.jumps),
    "priors": Capability("uncertain params (priors, or posterior draws)", lambda task: task.problem.priors),
    "random_terminal_reward": Capability(
        "a random terminal_reward", lambda task: task.problem.terminal and task.problem.terminal.is_random
    ),
    "random_start": Capability("an uncertain x0", lambda task: task.problem.start is not None),
    "hold": Capability("a held action", lambda task: task.problem.hold is not None),
    "history": Capability(
        "a policy that reads accrued or discount", lambda task: task.problem.reads("accrued", "discount")
    ),
    "custom_events": Capability("custom events", lambda task: task.problem.custom_events),
    "perpetual": Capability(
        "a return with no horizon, discount or Absorb",
        lambda task: task.problem.is_open_ended and not task.problem.can_end_early,
    ),
    "pulses": Capability("short windows, pulses or fast cycles in time", _has_pulses),
}
# All that leave the law of the return a function of the time and the state alone.
MARKOV = ("absorb", "reflect", "jumps", "random_terminal_reward", "pulses")


def not_taken(takes: Collection[str], task: Task) -> str | None:
    """Why a solver that takes these cannot take the task."""
    needed = (one for name, one in CAPABILITIES.items() if name not in takes and one.is_needed(task))
    return next((f"it does not take {one.description}" for one in needed), None)
