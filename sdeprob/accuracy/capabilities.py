"""What a model may have beyond a plain diffusion, under the names that `Solver.takes` lists."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from sdeprob.accuracy.solution import Task
from sdeprob.pde.time_steps import likely_timeline
from sdeprob.simulation.time_scales import rates_at

_SHORT_SHARE = 1 / 16  # of the time that matters: a few dozen even steps could pass over anything shorter


class Capability(NamedTuple):
    """A feature of a model that not every solver takes.

    Attributes:
        description: The words for it, in the message that refuses a solver.
        is_needed: Returns something true if a task has the feature, such as its list of absorbers.
    """

    description: str
    is_needed: Callable[[Task], object]


def _has_pulses(task: Task) -> bool:
    """Returns whether anything in the model lasts for so short a time that even steps could pass over it.

    An example is a reward that is paid only for `1.0 < t < 1.01`, with a horizon of 10. A solver with a few dozen even
    steps could miss it at every size, so halving the steps would show no error. The timeline's pieces are the spans
    between the times at which anything changes abruptly.
    """
    if task.is_traced:  # the sizes were fixed outside the transformation, where this was checked
        return False
    timeline = likely_timeline(task.problem, np.asarray(task.starts), with_clocks=True)
    if timeline.warning:  # something changes too fast for the timeline to follow
        return True
    if timeline.pieces == 1:
        return False
    # The time that matters is the whole span, or the discount's lifetime `1 / β` if that is shorter.
    discount_rate = rates_at(task.problem, task.starts).discount
    time_that_matters = 1 / max(1 / np.ptp(timeline.times), discount_rate)
    return bool(np.diff(timeline.times).min() < _SHORT_SHARE * time_that_matters)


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
# These are all the features that leave the law of the return a function of the time and the state alone.
MARKOV = ("absorb", "reflect", "jumps", "random_terminal_reward", "pulses")


def not_taken(takes: Collection[str], task: Task) -> str | None:
    """Returns the reason to refuse the task to a solver that takes these features, or `None` if it needs no other."""
    for name, capability in CAPABILITIES.items():
        if name not in takes and capability.is_needed(task):
            return f"it does not take {capability.description}"
    return None
