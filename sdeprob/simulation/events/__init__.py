"""The kinds of event, and which of them a problem has."""

from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.events.absorption import Absorption
from sdeprob.simulation.events.dates import DatedUpdates
from sdeprob.simulation.events.extremes import RunningExtremes
from sdeprob.simulation.events.jumps import PoissonJumps
from sdeprob.simulation.events.protocol import Event
from sdeprob.simulation.events.reflection import Reflection


def events_of(problem: FullProblem) -> tuple[Event, ...]:
    """In the order in which they act. Custom ones come first, so that boundaries see what they did."""
    kinds = {
        DatedUpdates: problem.dated,
        Reflection: problem.reflectors,
        RunningExtremes: problem.tracks,
        Absorption: problem.absorbers,
        PoissonJumps: problem.jumps,
    }
    custom = (event.original.numbered(number) for number, event in enumerate(problem.custom_events))
    return (*custom, *(kind() for kind, parts in kinds.items() if parts))
