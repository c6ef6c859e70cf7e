"""The kinds of event, and which of them a problem has.

`protocol.py` says what the engine asks of an event. docs/architecture.md shows how to add a kind.
"""

from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.absorption import Absorption
from sdeprob.simulation.events.dates import DatedUpdates
from sdeprob.simulation.events.extremes import RunningExtremes
from sdeprob.simulation.events.jumps import PoissonJumps
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.events.reflection import Reflection


def events_of(problem: FullProblem) -> tuple[Event, ...]:
    """Returns a problem's events, in the order in which they act.

    Custom events come first, so that the boundaries see what they have done. Running extremes follow reflection, so
    they count the reflected path, and precede absorption, whose boundaries may read them.
    """
    events = [event.original.numbered(number) for number, event in enumerate(problem.custom_events)]
    if problem.dated:
        events.append(DatedUpdates())
    if problem.reflectors:
        events.append(Reflection())
    if problem.tracks:
        events.append(RunningExtremes())
    if problem.absorbers:
        events.append(Absorption())
    if problem.jumps:
        events.append(PoissonJumps())
    return tuple(events)
