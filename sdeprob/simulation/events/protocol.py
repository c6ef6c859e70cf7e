"""What the engine asks of every kind of event."""

import copy
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int32, PRNGKeyArray

from sdeprob._runtime.arrays import Array, ArrayLike, as_key
from sdeprob.problem.events import CustomEvent
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry
from sdeprob.simulation.increments import Increments
from sdeprob.simulation.state import STOPPED, Origin, PathState, Scalar
from sdeprob.simulation.time_grid import Due

# A path's key is hashed with a counter and with a *stream*, which keeps the draws of different events apart.
_FIRST_STREAM = 2**30  # that of the first custom event; jumps and dates draw from the lower ones


class Step(NamedTuple):
    """One step of the diffusion, as the events before this one have left it.

    Attributes:
        start: The path at the step's start.
        end: The path at its end. The return and the discount there are predictions, which an event must not change.
        length: The time between them.
        increments: The step's random numbers, whose bridge maxima are this event's own.
        ending: How the path ends within the step, as in `PathState`.
        paid: What the events have paid along the step, before discounting.
        log_ratio: The logarithm of the step's likelihood ratio, from an event that follows a tilt.
    """

    start: Point
    end: Point
    length: Scalar
    increments: Increments
    ending: Int32[Array, ""]
    paid: Array | float | None = None
    log_ratio: Scalar | None = None

    def paying(self, amount: Array | float) -> "Step":
        """Returns the step with this further amount paid along it."""
        return self._replace(paid=amount if self.paid is None else self.paid + amount)

    def stopped(self, where: Bool[Array, ""] | bool) -> "Step":
        """Returns the step with its path ended at `start`, if the condition holds.

        The path then gets what `paying` has added to this step, but not the step's running reward.
        """
        return self._replace(ending=jnp.where(where & (self.ending < 0), jnp.int32(STOPPED), self.ending))


class Event(CustomEvent):
    """Anything that acts on a path beside its diffusion. Override what applies, and list an instance in `events`.

    It is an Equinox module, so its annotated attributes are its arguments. Each method sees one path, with that path's
    parameters in `problem`. `memory` is the event's own: arrays of fixed shapes, which the path's state carries. The
    engine discards what an event does to a path that has ended, except in `finalise`.
    """

    can_end: ClassVar[bool] = False  # whether it calls `stopped`
    is_random: ClassVar[bool] = True  # whether it draws anything of its own
    _number: int = eqx.field(static=True, default=0, init=False, repr=False)

    @property
    def interrupts(self) -> bool:
        """Whether the event cuts steps short, which it does if its class overrides `time_to_next`."""
        return type(self).time_to_next is not Event.time_to_next

    def key(self, origin: Origin, counter: ArrayLike) -> PRNGKeyArray:
        """Returns a key of this event's own, for this path. In `occur`, `1 + state.interruptions` is a new counter.

        A path and its coarse path get the same key for the same counter, which keeps their distance a measure of bias.
        """
        stream = np.uint32(_FIRST_STREAM + self._number)
        key_data = threefry.hashed(origin.key_data, jnp.asarray(counter, np.uint32), stream)
        return as_key(jnp.stack(key_data))

    def numbered(self, number: int) -> Self:
        """Returns a copy that knows its place among a model's custom events, and so draws from a stream of its own."""
        event = copy.copy(self)
        object.__setattr__(event, "_number", number)  # an Equinox module is frozen
        return event

    def bridge_maxima(self, problem: FullProblem) -> int:
        """Returns how many maxima of the Brownian bridge the event needs in a step."""
        return 0

    def uses_areas(self, problem: FullProblem) -> bool:
        """Whether the event needs the space-time Lévy areas."""
        return False

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Any:
        """Returns the event's memory when the path starts."""
        return None

    def renewed(self, memory: Any, origin: Origin) -> Any:
        """Returns the memory for a copy of the path, which goes on with a new origin.

        The copies of a path share all that is not drawn again here.
        """
        return memory

    def on_step(self, problem: FullProblem, step: Step, memory: Any, origin: Origin) -> tuple[Step, Any]:
        """Acts within a step, or within the part of one up to an interruption, and returns the step and the memory.

        A countdown in `memory` loses `step.length` here.
        """
        return step, memory

    def time_to_next(self, problem: FullProblem, point: Point, memory: Any) -> Scalar:
        """Returns the time from `point` until the event next occurs, or infinity. A longer step is cut short there.

        It is asked again at every step, so it may be an estimate from the current state. If it falls within the step,
        `occur` is called, whether or not a countdown in the memory has reached 0.
        """
        raise NotImplementedError

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Any, origin: Origin
    ) -> tuple[PathState, Any]:
        """Acts at the end of a step that the event has cut short, and returns the path and the memory."""
        raise NotImplementedError

    def at_breakpoint(self, problem: FullProblem, state: PathState, due: Due, origin: Origin) -> PathState:
        """Acts at a date, a switch in time or the horizon, if the model has any date or switch, and returns the path.

        `due.count[k]` is how many dates of the model's `k`-th `At` fall here, and may be 0.
        """
        return state

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Any
    ) -> tuple[PathState, Any]:
        """Acts at the start, and after an interruption or a breakpoint, and returns the path and the memory.

        Here a boundary deals with a path that has landed beyond it. `due` is `None` except at a breakpoint.
        """
        return state, memory

    def finalise(self, problem: FullProblem, state: PathState, memory: Any) -> PathState:
        """Returns the path as it is saved, whether it has ended or not.

        Work that a path needs only once belongs here, outside the loop. The memory from the step that ended the path is
        kept, so an event can record there that it was the cause.
        """
        return state
