"""Recording how near a steered path comes to each side of each branch of its model, at any time.

The branches are those of the coefficients, which `_tracing/branches.py` finds, and the boundaries themselves.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int32

from sdeprob._runtime.arrays import Array, entry
from sdeprob._tracing.branches import Kind
from sdeprob._tracing.normal_draws import exponential_at
from sdeprob._tracing.sources import source_line
from sdeprob.problem.branches import branches_of, margins_of, open_places
from sdeprob.problem.priors import Conditional
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation.events.jumps import Hazards, PoissonJumps
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.steering.inputs import Slot, jump_number
from sdeprob.simulation.time_grid import Due

_JUST_REACHED = 1e-30  # the margin of an absorber that a path met between the ends of a step


class Side(NamedTuple):
    """One side of a branch, or a boundary.

    Attributes:
        place: Where the user wrote it, for messages.
        branch: A number that the sides of one branch share, as the entries of one comparison of arrays do.
    """

    place: str
    kind: Kind
    branch: int


class Approaches(NamedTuple):
    """The memory of `Watch`.

    Attributes:
        margins: For each of `watched_coefficients`, the greatest margins so far. They are -∞ until it is first read.
        boundaries: The same for each absorber, and then for each reflector.
        jumps: How many jumps of each kind the path has made.
    """

    margins: dict[str, Float[Array, " side"]]
    boundaries: Float[Array, " boundary"]
    jumps: tuple[Int32[Array, ""], ...]


def _running_coefficients(problem: FullProblem) -> list[Traced]:
    """Returns the coefficients that act at all times."""
    rates = (problem.declared_drift, problem.noise, problem.reward, problem.discount_rate)
    others = [jump.rate for jump in problem.jumps], [reflector.reward for reflector in problem.reflectors]
    return list(coefficients_in((rates, others, problem.tracks)))


def watched_coefficients(problem: FullProblem) -> dict[str, Traced]:
    """Returns each coefficient that may have branches, under a name that says when it acts."""
    watched = {f"running {place}": coefficient for place, coefficient in enumerate(_running_coefficients(problem))}
    watched |= {f"ending {place}": absorber.payment.draw for place, absorber in enumerate(problem.absorbers)}
    for kind, jump in enumerate(problem.jumps):
        watched |= {f"size {kind}": jump.size.draw, f"jump {kind}": jump.reward.draw}
    for place, dated in enumerate(problem.dated):
        watched[f"date {place}"] = dated.reward.draw
        if dated.update is not None:
            watched[f"update {place}"] = dated.update.draw
    if problem.terminal is not None:
        watched["horizon"] = problem.terminal.draw
    if problem.start is not None:
        watched["start"] = problem.start
    return watched | _conditional_priors(problem)


def _conditional_priors(problem: FullProblem) -> dict[str, Traced]:
    """Returns the functions by which priors depend on other parameters. Like the start, they act once."""
    conditionals = sorted(name for name, prior in problem.priors.items() if isinstance(prior, Conditional))
    return {f"prior {name}": problem.priors[name].numbers for name in conditionals}


class Watch(Event):
    """Keeps the greatest margin of every side. It must be the first of a path's events, so that it sees each overshoot.

    Attributes:
        watched: The name of each coefficient that has branches, with the places of its constants that paths supply.
    """

    watched: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)

    is_random = False

    @classmethod
    def of(cls, problem: FullProblem) -> "Watch":
        """Returns the event for a problem whose uncertain parameters are still open."""
        coefficients = watched_coefficients(problem).items()
        return cls(tuple((name, open_places(traced)) for name, traced in coefficients if branches_of(traced).listed))

    def sides(self, problem: FullProblem) -> Iterator[Side]:
        """Yields the sides in the order of `margins_at_the_end`."""
        coefficients = watched_coefficients(problem)
        branches = [
            (f"{coefficients[name].program.argument}, in {source_line(branch.equation)}", branch.kind, branch.size)
            for name, uncertain in self.watched
            for branch in branches_of(coefficients[name], uncertain).listed
        ]
        branches += [(f"the ending {absorber.name!r}", Kind.THRESHOLD, 1) for absorber in problem.absorbers]
        branches += [(reflector.level.position.program.argument, Kind.THRESHOLD, 1) for reflector in problem.reflectors]
        if _may_fall_short(problem):
            branches.append(("terminal_reward", Kind.THRESHOLD, 1))
        for number, (place, kind, count) in enumerate(branches):
            yield from [Side(place, kind, number)] * count

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Approaches:
        coefficients = watched_coefficients(problem)
        counts = {name: branches_of(coefficients[name], uncertain).count for name, uncertain in self.watched}
        margins: dict[str, Array] = {name: jnp.full(count, -np.inf, float) for name, count in counts.items()}
        boundaries = jnp.full(len(problem.absorbers) + len(problem.reflectors), -np.inf, float)
        memory = Approaches(margins, boundaries, (jnp.int32(0),) * len(problem.jumps))
        for name in _conditional_priors(problem):
            memory = self.seeing(problem, memory, name, True, state.point(problem))
        return self.seeing(problem, memory, "start", True, state.point(problem), _any_key(origin))

    def seeing(
        self, problem: FullProblem, memory: Approaches, name: str, is_used: Array | bool, point: Point, *extra: Any
    ) -> Approaches:
        """Returns the memory after the named coefficient has been read at this point, if the path uses it there."""
        uncertain = dict(self.watched).get(name)
        if uncertain is None:
            return memory
        margins = margins_of(watched_coefficients(problem)[name], uncertain, point, *extra)
        greatest = jnp.where(is_used & (margins > memory.margins[name]), margins, memory.margins[name])
        return memory._replace(margins={**memory.margins, name: greatest})

    def on_step(self, problem: FullProblem, step: Step, memory: Approaches, origin: Origin) -> tuple[Step, Approaches]:
        inside = problem.confined(step.end)
        for place in range(len(_running_coefficients(problem))):
            memory = self.seeing(problem, memory, f"running {place}", True, inside)
        return step, _seeing_boundaries(problem, memory, problem.within_step(step.end), None)

    def at_breakpoint(self, problem: FullProblem, state: PathState, due: Due, origin: Origin) -> PathState:
        """Reads each `At` that is due. One that follows another on a date is read before that other has acted."""
        memory = state.memory[0]
        point = problem.floored(state.point(problem)._replace(t=due.t))
        for place, dated in enumerate(problem.dated):
            index = jax.tree.map(jnp.asarray, dated.schedule).index(due.first[place])
            for name in (f"date {place}", f"update {place}"):
                memory = self.seeing(problem, memory, name, due.count[place] > 0, point, _any_key(origin), index)
        return state._replace(memory=(memory, *state.memory[1:]))

    def after_discontinuity(
        self, problem: FullProblem, state: PathState, due: Due | None, memory: Approaches
    ) -> tuple[PathState, Approaches]:
        return state, _seeing_boundaries(problem, memory, state.point(problem), due)

    def margins_at_the_end(self, problem: FullProblem, state: PathState) -> Float[jax.Array, " side"]:
        """Returns the greatest margins of a path that is being saved, with those of what its ending pays."""
        memory = state.memory[0]
        point = problem.floored(state.point(problem))
        key_data = jnp.stack(state.origin.key_data)
        memory = self.seeing(problem, memory, "horizon", state.is_alive, point, key_data)
        for place in range(len(problem.absorbers)):
            memory = self.seeing(problem, memory, f"ending {place}", state.ending == place, point, key_data)
        is_met = state.ending == np.arange(len(memory.boundaries))
        is_absorber = np.arange(len(memory.boundaries)) < len(problem.absorbers)
        boundaries = jnp.where(is_met & is_absorber, jnp.maximum(memory.boundaries, _JUST_REACHED), memory.boundaries)
        margins = [*(memory.margins[name] for name, _ in self.watched), boundaries]
        if _may_fall_short(problem):
            assert problem.horizon is not None
            margins.append(jnp.where(state.is_alive, _JUST_REACHED, point.t - problem.horizon)[None])
        return jnp.concatenate(margins)


def _may_fall_short(problem: FullProblem) -> bool:
    """Returns whether reaching the horizon is a side too, whose margin is minus the time that a path had left."""
    return problem.horizon is not None and bool(problem.absorbers)


def _seeing_boundaries(problem: FullProblem, memory: Approaches, point: Point, due: Due | None) -> Approaches:
    """Returns the memory with how far this point is beyond each boundary that is watched there."""
    excesses: list[Any] = []
    schedule = len(problem.dated)  # the absorbers' schedules follow those of the dated events
    for absorber in problem.absorbers:
        if absorber.schedule is None:
            excesses.append(absorber.excess(point))
            continue
        excesses.append(-np.inf if due is None else jnp.where(due.count[schedule] > 0, absorber.excess(point), -np.inf))
        schedule += 1
    excesses += [reflector.level(point) for reflector in problem.reflectors]
    beyond = jnp.array(excesses, float)
    return memory._replace(boundaries=jnp.where(beyond > memory.boundaries, beyond, memory.boundaries))


def _any_key(origin: Origin) -> jax.Array:
    """Returns a key for a coefficient that is read only for its margins. Its steered draws do not depend on the key."""
    return jnp.stack(origin.key_data)


class SteeredJumps(PoissonJumps):
    """The problem's jumps, of which the first take their hazards and their draws from the path's normals.

    Attributes:
        hazards: The slot of each kind's hazards, whose normals are among the path's parameters.
    """

    watch: Watch
    hazards: tuple[Slot, ...] = eqx.field(static=True)

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Hazards, origin: Origin
    ) -> tuple[PathState, Hazards]:
        seen: Approaches = state.memory[0]
        problem = problem.given({jump_number(kind): count for kind, count in enumerate(seen.jumps)})
        after, drawn = super().occur(problem, state, step, memory, origin)

        point = problem.confined(state.point(problem))
        counts = []
        left = []
        for kind, slot in enumerate(self.hazards):
            has_jumped = drawn.left[kind] != memory.left[kind]  # only the kind that jumps gets a further hazard
            count = seen.jumps[kind] + has_jumped
            normal = entry(origin.params[slot.name][:, 0], jnp.minimum(count, slot.occurrences - 1))
            is_steered = has_jumped & (count < slot.occurrences)
            left.append(jnp.where(is_steered, memory.left[kind] + hazard_at(normal), drawn.left[kind]))
            counts.append(count)

            size = problem.jumps[kind].size.draw(point, _any_key(origin))
            seen = self.watch.seeing(problem, seen, f"size {kind}", has_jumped, point, _any_key(origin))
            seen = self.watch.seeing(problem, seen, f"jump {kind}", has_jumped, point, _any_key(origin), size)
        after = after._replace(memory=(seen._replace(jumps=tuple(counts)), *after.memory[1:]))
        return after, drawn._replace(left=tuple(left))


def hazard_at(normal: Array) -> jax.Array:
    """Returns the standard exponential hazard that falls as this normal grows."""
    return exponential_at(-jnp.asarray(normal))
