"""What the engine asks of every kind of event."""

from typing import Any, ClassVar, NamedTuple

from sdeprob.arrays import Array
from sdeprob.paths.increments import Increments
from sdeprob.paths.state import Origin, PathState
from sdeprob.paths.time_grid import Due
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point


class Step(NamedTuple):
    """One step of the diffusion, as the events before this one have left it."""

    start: Point
    end: Point
    length: Array
    increments: Increments  # whose channels of peaks are this event's own
    ending: Array  # set it to stop the path at `start`, and finish the work in `resolve`
    paid: Array | None = None  # along the step, before discounting

    def paying(self, amount: Array) -> "Step":
        return self._replace(paid=amount if self.paid is None else self.paid + amount)


class Event:
    """Anything that acts on a path beside its diffusion. Override what applies.

    Each method sees one path, with that path's parameters in `problem`. `memory` is the event's own, and is kept
    in the path's state. The engine discards what an event does to a path that has ended.
    """

    can_end: ClassVar[bool] = False
    interrupts: ClassVar[bool] = False  # whether it has `wait` and `occur`

    def peaks(self, problem: FullProblem) -> int:
        """How many maxima of the Brownian bridge it needs in a step."""
        return 0

    def uses_areas(self, problem: FullProblem) -> bool:
        """Whether it needs the space-time Lévy areas."""
        return False

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Any:
        return None

    def during(self, problem: FullProblem, step: Step, memory: Any, origin: Origin) -> tuple[Step, Any]:
        """Within a step."""
        return step, memory

    def wait(self, problem: FullProblem, point: Point, memory: Any) -> Array:
        """The time after which it cuts the step short, to `occur`."""
        raise NotImplementedError

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Any, origin: Origin
    ) -> tuple[PathState, Any]:
        """At the end of a step that it cut short."""
        raise NotImplementedError

    def on_date(self, problem: FullProblem, state: PathState, due: Due, origin: Origin) -> PathState:
        """At a breakpoint of the time grid, before anything settles."""
        return state

    def settle(self, problem: FullProblem, state: PathState, due: Due | None, memory: Any) -> tuple[PathState, Any]:
        """At the start, and after anything that is not continuous: an interruption, or a breakpoint."""
        return state, memory

    def resolve(self, problem: FullProblem, state: PathState, memory: Any) -> PathState:
        """The path as it is saved. Work that a path needs only once belongs here, outside the loop."""
        return state
