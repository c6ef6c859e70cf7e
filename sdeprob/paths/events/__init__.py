"""The kinds of event, and which of them a problem has."""

from sdeprob.paths.events.absorption import Absorption
from sdeprob.paths.events.dates import DatedUpdates
from sdeprob.paths.events.extremes import RunningExtremes
from sdeprob.paths.events.jumps import PoissonJumps
from sdeprob.paths.events.protocol import Event
from sdeprob.paths.events.reflection import Reflection
from sdeprob.problem.problem import FullProblem


def events_of(problem: FullProblem) -> tuple[Event, ...]:
    """In the order in which they act."""
    kinds = {
        DatedUpdates: problem.dated,
        Reflection: problem.reflectors,
        RunningExtremes: problem.tracks,
        Absorption: problem.absorbers,
        PoissonJumps: problem.jumps,
    }
    return tuple(kind() for kind, parts in kinds.items() if parts)
