"""What the engine asks of every kind of event."""

import copy
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from sdeprob._runtime.arrays import Array, as_key
from sdeprob.problem.events import CustomEvent
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry
from sdeprob.simulation.increments import Increments
from sdeprob.simulation.state import STOPPED, Origin, PathState
from sdeprob.simulation.time_grid import Due

_FIRST_STREAM = 2**30  # of a path's key; jumps and dates draw from the lower ones


class Step(NamedTuple):
    """One step of the diffusion, as the events before this one have left it."""

    start: Point
    end: Point
    length: Array
    increments: Increments  # whose bridge maxima are this event's own
    ending: Array  # as in `PathState`
    paid: Array | None = None  # along the step, before discounting
    log_ratio: Array | None = None  # of the likelihoods, for an event that follows a tilt

    def paying(self, amount: Array) -> "Step":
        return self._replace(paid=amount if self.paid is None else self.paid + amount)

    def stopped(self, where: Array) -> "Step":
        """The path ends at `start`, with nothing more paid."""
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
        return type(self).time_to_next is not Event.time_to_next

    def key(self, origin: Origin, counter: Array) -> PRNGKeyArray:
        """A key of this event's own, for this path. In `occur`, `1 + state.interruptions` is a new counter each time.

        A path and its coarse path get the same key for the same counter, which keeps their distance a measure of bias.
        """
        stream = np.uint32(_FIRST_STREAM + self._number)
        return as_key(jnp.stack(threefry.hashed(origin.key_data, jnp.asarray(counter, np.uint32), stream)))

    def numbered(self, number: int) -> Self:
        event = copy.copy(self)
        object.__setattr__(event, "_number", number)
        return event

    def bridge_maxima(self, problem: FullProblem) -> int:
        """How many maxima of the Brownian bridge it needs in a step."""
        return 0

    def uses_areas(self, problem: FullProblem) -> bool:
        """Whether it needs the space-time Lévy areas."""
        return False

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Any:
        """When the path starts."""
        return None

    def renewed(self, memory: Any, origin: Origin) -> Any:
        """For a copy of the path, which goes on with a new origin. Copies share all that is not drawn again here."""
        return memory

    def on_step(self, problem: FullProblem, step: Step, memory: Any, origin: Origin) -> tuple[Step, Any]:
        """Within a step, or the part of one up to an interruption. A countdown in `memory` loses `step.length` here."""
        return step, memory

    def time_to_next(self, problem: FullProblem, point: Point, memory: Any) -> Array:
        """The time from `point` until it next occurs, or infinity. A step that is longer is cut short there."""
        raise NotImplementedError

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Any, origin: Origin
    ) -> tuple[PathState, Any]:
        """At the end of a step that it cut short."""
        raise NotImplementedError

    def at_breakpoint(self, problem: FullProblem, state: PathState, due: Due, origin: Origin) -> PathState:
        """At a date, a switch in time or the horizon, if the model has any date or switch.

        `due.count[k]` is how many dates of its `k`-th `At` fall here, and may be 0.
        """
        return state

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Any
    ) -> tuple[PathState, Any]:
        """At the start, and after anything that is not continuous: an interruption, or a breakpoint.

        Here a boundary deals with a path that has landed beyond it. `due` is none except at a breakpoint.
        """
        return state, memory

    def finalise(self, problem: FullProblem, state: PathState, memory: Any) -> PathState:
        """The path as it is saved, ended or not. Work that a path needs only once belongs here, outside the loop."""
        return state
