"""What each normal of a steered path decides, and the problem whose random coefficients take those normals.

The vector holds, in this order:

1. The Brownian increments over some blocks of steps, along their principal directions. A Brownian bridge fills in the
   steps, with random numbers that are not steered.
2. For each kind of jump, the hazards before its first jumps. A larger normal brings a jump sooner.
3. The draws of the priors, of the start, and of the first occurrences of each random payment, size and update.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, as_key, entry
from sdeprob._tracing.normal_draws import NormalSampler
from sdeprob.problem.dates import Schedule
from sdeprob.problem.priors import Draws, Open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point, Traced, trace

_KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)
_MOST_BROWNIAN = 1024  # normals; many motions get fewer blocks
_MOST_ROTATION = 2**15  # multiplications that turn those into the blocks' sums, which the native kernel can still take
_MOST_MOTIONS = 4096  # beyond which the Brownian motions are not steered
_FEWEST_BLOCKS = 16
_MOST_BLOCKS = 64
_FEWEST_JUMPS = 16  # of each kind, that are steered
_MOST_OCCURRENCES = 256  # of a jump or a date
_MOST_IN_A_SLOT = 4096  # normals; a larger draw is not steered
_MOST_REPEATED = 512  # normals, for a draw that recurs, so that the native kernel can still take the vector
_LATER_STREAM = 2**31 - 1  # of a draw's own key, which gives the normals of an occurrence that is not steered


class Slot(NamedTuple):
    """The part of the vector that decides one random thing.

    Attributes:
        name: The name of the `Open` constant that takes its normals.
        first: The index of its first normal.
        occurrences: How many of the times that it is drawn are steered.
        size: The number of normals in one draw.
        jump: The kind of jump that makes the draw, if one does.
    """

    name: str
    first: int
    occurrences: int
    size: int
    jump: int | None = None

    @property
    def indices(self) -> np.ndarray:
        """The indices of its normals in the vector, with the axes `(occurrence, normal)`."""
        return self.first + np.arange(self.occurrences * self.size).reshape(self.occurrences, self.size)

    def of(self, normals: Float[Array, " normal"]) -> Float[Array, "occurrence size"]:
        """Returns its part of the vector."""
        return normals[self.first : self.first + self.occurrences * self.size].reshape(self.occurrences, self.size)


class Inputs(NamedTuple):
    """The layout of the vector of normals.

    Attributes:
        blocks: The number of blocks of steps, each of which has a normal for each of the `motions`. Those come first.
        hazards: A slot for each kind of jump.
        draws: A slot for each prior and each random coefficient.
        is_whole: Whether nearly every jump and every date that counts is steered.
    """

    blocks: int
    motions: int
    hazards: tuple[Slot, ...]
    draws: tuple[Slot, ...]
    is_whole: bool

    @property
    def size(self) -> int:
        """The length of the vector."""
        slots = self.hazards + self.draws
        return self.blocks * self.motions + sum(slot.occurrences * slot.size for slot in slots)


class SteeredProblem(NamedTuple):
    """A problem whose random coefficients take normals as `Open` constants, and its priors as such coefficients."""

    problem: FullProblem
    priors: dict[str, Traced]
    inputs: Inputs


def jump_number(kind: int) -> str:
    """Returns the name of the `Open` constant that holds how many jumps of this kind a path has made."""
    return f"jumps[{kind}] so far"


def steered_problem(
    problem: FullProblem, span: float | None, time_scales: float | None, jumps: float
) -> SteeredProblem:
    """Returns the problem for paths that are followed for this span of time, which may be unknown.

    Args:
        time_scales: The span over the time scale of the drift. Noise must be steered afresh in each. It is `None` if
            one block will do.
        jumps: The number of jumps that a path is expected to make.
    """
    motions = problem.motions if problem.motions <= _MOST_MOTIONS else 0
    wanted_blocks = 1 if time_scales is None else np.clip(_power_of_two(2 * time_scales), _FEWEST_BLOCKS, _MOST_BLOCKS)
    blocks = 0
    if motions:
        blocks = max(int(min(wanted_blocks, _MOST_BROWNIAN // motions, math.sqrt(_MOST_ROTATION / motions))), 1)
    steered_jumps = int(np.clip(_power_of_two(2 * jumps + 8), _FEWEST_JUMPS, _MOST_OCCURRENCES))
    first = blocks * motions
    hazards = tuple(
        Slot(f"jumps[{kind}].rate", first + kind * steered_jumps, steered_jumps, 1)
        for kind in range(len(problem.jumps))
    )

    builder = _SlotBuilder(problem.layout, first + len(hazards) * steered_jumps)
    priors = {
        name: builder.steered(_as_coefficient(name, prior, problem.layout))
        for name, prior in problem.priors.items()
        if not isinstance(prior, Draws)  # ordinary paths meet every row of a posterior
    }
    dates = [_date_count(dated.schedule, span) for dated in problem.dated]
    steered = dataclasses.replace(
        problem,
        start=None if problem.start is None else builder.steered(problem.start),
        terminal=builder.payment(problem.terminal),
        absorbers=tuple(builder.within(absorber, ["payment"]) for absorber in problem.absorbers),
        jumps=tuple(
            builder.within(jump, ["size", "reward"], steered_jumps, kind) for kind, jump in enumerate(problem.jumps)
        ),
        dated=tuple(
            builder.within(dated, ["reward", "update"], count)
            for dated, count in zip(problem.dated, dates, strict=True)
        ),
    )
    is_whole = builder.is_whole and motions == problem.motions and jumps + 4 * jumps**0.5 < steered_jumps
    return SteeredProblem(steered, priors, Inputs(blocks, motions, hazards, tuple(builder.slots), is_whole))


def _power_of_two(least: float) -> int:
    return 2 ** math.ceil(math.log2(max(least, 1)))


def _date_count(schedule: Schedule, span: float | None) -> int:
    """Returns a number of dates that covers the schedule's within the span."""
    if schedule.times is not None:
        return len(schedule.times)
    if span is None:
        return _FEWEST_JUMPS
    assert schedule.every is not None
    return _power_of_two(span / float(schedule.every) + 1)


def _as_coefficient(name: str, prior: Any, layout: Layout) -> Traced:
    """Returns a prior as a random coefficient that does not read the point."""
    return trace(
        f"params[{name!r}]", lambda prior, _, key_data: prior.sample(as_key(key_data)), prior, layout, _KEY_DATA
    )


class _SlotBuilder:
    """Rewrites random coefficients, and gives each the next slot of the vector."""

    def __init__(self, layout: Layout, first: int):
        self.slots: list[Slot] = []
        self.is_whole = True
        self._layout = layout
        self._next = first

    def within(self, part: Any, fields: list[str], repeats: int | None = None, jump: int | None = None) -> Any:
        """Returns a part of the problem with the payments in these fields steered."""
        return dataclasses.replace(part, **{name: self.payment(getattr(part, name), repeats, jump) for name in fields})

    def payment(self, payment: Any, repeats: int | None = None, jump: int | None = None) -> Any:
        """Returns a `Payment` with its draw steered, or `None` for `None`."""
        if payment is None:
            return None
        return dataclasses.replace(payment, draw=self.steered(payment.draw, repeats, jump))

    def steered(self, draw: Traced, repeats: int | None = None, jump: int | None = None) -> Traced:
        """Returns the coefficient with its draws made from the normals of a new slot, or as it is if it has none.

        Args:
            repeats: For a coefficient that a path may draw many times, how many of those are wanted to be steered.
            jump: The kind of jump that makes those draws. By default dates make them, and their index counts them.
        """
        if not draw.reads("key"):
            return draw
        sampler = NormalSampler.of(draw.program.jaxpr, draw.key_variable)
        if not sampler.size:
            return draw
        room = max(_MOST_REPEATED // sampler.size, int(sampler.size <= _MOST_IN_A_SLOT))
        occurrences = min(repeats or 1, _MOST_OCCURRENCES, room)
        self.is_whole &= occurrences == (repeats or 1)
        if not occurrences:
            return draw
        slot = Slot(f"normals of {draw.program.argument}", self._next, occurrences, sampler.size, jump)
        self.slots.append(slot)
        self._next += occurrences * sampler.size

        def from_normals(inputs: tuple[Traced, Open, Open], point: Point, key_data: Array, *mark: Array) -> jax.Array:
            draw, table, count = inputs
            normals = table.typical[0]
            if repeats is not None:
                number = mark[0] if jump is None else count.typical
                unsteered = jax.random.normal(jax.random.fold_in(as_key(key_data), _LATER_STREAM), normals.shape)
                steered = entry(table.typical, jnp.minimum(number, occurrences - 1))
                normals = jnp.where(number < occurrences, steered, unsteered)
            return sampler(draw.inputs(point, key_data, *mark), normals)

        counter = "" if jump is None else jump_number(jump)
        inputs = (draw, Open(np.zeros((occurrences, sampler.size)), slot.name), Open(np.zeros((), np.int32), counter))
        extra = [jax.ShapeDtypeStruct(extra.shape, extra.dtype) for extra in draw.extra_types]
        return trace(draw.program.argument, from_normals, inputs, self._layout, *extra)


def random_coefficients(problem: FullProblem) -> Iterator[Traced]:
    """Yields the draws of the start, of the payments and updates, and of the jumps, as far as those are random."""
    parts = [*problem.payments, *(part for jump in problem.jumps for part in (jump.size, jump.reward))]
    draws = [part.draw for part in parts] + ([] if problem.start is None else [problem.start])
    return (draw for draw in draws if draw.reads("key"))
