"""Jumps at Poisson times, whose rates may depend on the state.

A jump comes when the integral of its rate, the *hazard*, reaches an exponential variable. The rate at a step's start
places the jump, and the trapezoid rule then corrects the hazard, whose error is carried over to the next jump.

A *tilt* is the change of measure of `tilting.py`, under which jumps are simulated at other rates than their own.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array, divide
from sdeprob.problem.parts import Jump
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point
from sdeprob.simulation import threefry
from sdeprob.simulation.events.protocol import Event, Step
from sdeprob.simulation.samplers import drawn_by_inversion
from sdeprob.simulation.state import Origin, PathState, Scalar, choose
from sdeprob.simulation.tilting import tilted_outcome

# These are the streams of a path's key from which a jump draws.
_SIZE_STREAM = 0
_REWARD_STREAM = 1
_INVERSION_STREAM = 2  # for the bits that Sobol points may replace


class Hazards(NamedTuple):
    """The memory of `PoissonJumps`, with an entry for each kind of jump.

    Attributes:
        left: How much more of its hazard must pass before its next jump.
        tilts: Under a tilt, a factor of its rate and a number that is then added. Otherwise this is empty.
    """

    left: tuple[Scalar, ...]
    tilts: tuple[tuple[Scalar, Scalar], ...] = ()

    def tilted(self, rates: list[Scalar]) -> list[Scalar]:
        """Returns the rates at which jumps are simulated, given their true rates."""
        if not self.tilts:
            return rates
        return [rate * factor + added for rate, (factor, added) in zip(rates, self.tilts, strict=True)]


class _Candidate(NamedTuple):
    """The next jump of one kind. `log_ratio` is the logarithm of its likelihood ratio, under a tilt."""

    wait: Scalar
    kind: Array | int
    displacement: Float[Array, " d"]
    reward: Scalar
    log_ratio: Scalar | None = None


class PoissonJumps(Event):
    """All of a problem's kinds of jump."""

    def initial_memory(self, problem: FullProblem, state: PathState, origin: Origin) -> Hazards:
        if origin.first_jumps:
            return Hazards(origin.first_jumps)
        return Hazards((jnp.ones(()),) * len(problem.jumps))  # the path takes no step, as with `Origin.at`

    def renewed(self, memory: Hazards, origin: Origin) -> Hazards:
        """Draws the hazards again, which an exponential's lack of memory allows, and takes up the new origin's tilt."""
        if origin.tilt is None:
            return Hazards(origin.first_jumps)
        totals_over_bins = tuple((tilt.scaled[-1], tilt.added[-1]) for tilt in origin.tilt.jumps)
        return Hazards(origin.first_jumps, totals_over_bins)

    def time_to_next(self, problem: FullProblem, point: Point, memory: Hazards) -> Scalar:
        return reduce(jnp.minimum, _waits(problem, point, memory))

    def on_step(self, problem: FullProblem, step: Step, memory: Hazards, origin: Origin) -> tuple[Step, Hazards]:
        """Counts the hazards down. Under a tilt, a step with no jump has the likelihood ratio `exp(∫ (λ' - λ) dt)`."""
        rates = _mean_rates(problem, step)
        is_valid = reduce(jnp.minimum, rates) >= 0
        tilted_rates = memory.tilted(rates)
        left = tuple(hazard - step.length * rate for hazard, rate in zip(memory.left, tilted_rates, strict=True))
        if memory.tilts:
            step = step._replace(log_ratio=step.length * (sum(tilted_rates) - sum(rates)))
        # A negative rate must not pass unseen, so it makes the path fail.
        return step.paying(jnp.where(is_valid, 0, jnp.nan)), memory._replace(left=left)

    def occur(
        self, problem: FullProblem, state: PathState, step: Step, memory: Hazards, origin: Origin
    ) -> tuple[PathState, Hazards]:
        """Applies the jump that cut the step short, and gives its kind a new exponential hazard.

        The kind is traced, so a jump of every kind is drawn, and that whose wait was the shortest is kept.
        `state` is the path at the end of `step`, just before the jump. Its count of interruptions is the counter of the
        jump's random numbers, so the fine and the coarse path share those of their first jump, their second and so on.
        """
        before = problem.confined(state.point(problem))
        rates = memory.tilted(_mean_rates(problem, step))
        size_words = threefry.hashed(origin.key_data, state.interruptions, np.uint32(_SIZE_STREAM))
        reward_words = threefry.hashed(origin.key_data, state.interruptions, np.uint32(_REWARD_STREAM))
        outcome_bits, hazard_bits = _bits_for_inversion(origin, state.interruptions)

        # `on_step` has already counted the step down, so it is added back to find the waits that placed the jump.
        left_at_start = tuple(hazard + step.length * rate for hazard, rate in zip(memory.left, rates, strict=True))
        waits = _waits(problem, step.start, memory._replace(left=left_at_start))
        size_key = jnp.stack(size_words)
        reward_key = jnp.stack(reward_words)
        candidates = []
        for kind, jump in enumerate(problem.jumps):
            if memory.tilts:
                assert origin.tilt is not None
                tilted = tilted_outcome(jump, origin.tilt.jumps[kind], before, size_key, reward_key)
                candidates.append(_Candidate(waits[kind], kind, *tilted))
            else:
                displacement, reward = _outcome(jump, before, outcome_bits, size_key, reward_key)
                candidates.append(_Candidate(waits[kind], kind, displacement, reward))
        earliest = candidates[0]
        for candidate in candidates[1:]:
            earliest = choose(candidate.wait < earliest.wait, candidate, earliest)

        # The new hazard is added to what is left of the old one. That is 0 for a constant rate, and otherwise is the
        # error of having placed the jump by the rate at the step's start.
        new_hazard = -jnp.log(threefry.uniform(hazard_bits))
        left = tuple(
            hazard + jnp.where(earliest.kind == kind, new_hazard, 0) for kind, hazard in enumerate(memory.left)
        )
        after = state.paid(earliest.reward)._replace(x=state.x + earliest.displacement)
        if earliest.log_ratio is not None:
            after = after._replace(log_weight=state.log_weight + earliest.log_ratio)
        return after, memory._replace(left=left)


def _bits_for_inversion(origin: Origin, interruptions: UInt32[Array, ""]) -> tuple[Array, Array]:
    """Returns the bits that decide a jump's outcome, and those that decide the hazard until the next jump.

    The path's Sobol point gives them for its first few jumps, if it has one. Otherwise they are pseudo-random. The
    words of `early_jumps` alternate between the two uses, as `_from_sobol_point` in `noise.py` counts them.
    """
    bits = list(threefry.hashed(origin.key_data, interruptions, np.uint32(_INVERSION_STREAM)))
    if origin.early_jumps is not None:
        for place, word in enumerate(origin.early_jumps):
            jump_number, use = divmod(place, 2)
            bits[use] = jnp.where(interruptions == jump_number, word, bits[use])
    return bits[0], bits[1]


def _outcome(jump: Jump, point: Point, bits: Array, size_key: Array, reward_key: Array) -> tuple[Array, Array]:
    """Returns a jump's displacement and reward, as `Jump.outcome` does.

    The bits decide the size by inversion, or if the size is certain, the reward.
    """
    size = drawn_by_inversion(jump.size.draw, bits, point, size_key)
    displacement = jump.displacement(size, point.x.size)
    if jump.size.is_random:
        return displacement, jump.reward.draw(point, reward_key, size)
    return displacement, drawn_by_inversion(jump.reward.draw, bits, point, reward_key, size)


def _waits(problem: FullProblem, point: Point, hazards: Hazards) -> list[Scalar]:
    """Returns the time until the next jump of each kind, if its rate stayed as it is at this point.

    The trapezoid rule can take a hazard below 0 before its jump has come. That jump is then due at once.
    """
    rates = hazards.tilted([jump.rate(problem.confined(point)) for jump in problem.jumps])
    # The reciprocal of a constant rate is computed once, where a division would be computed at every step.
    return [
        jnp.where(rate > 0, jnp.maximum(hazard, 0) * divide(1.0, rate), jnp.inf)
        for hazard, rate in zip(hazards.left, rates, strict=True)
    ]


def _mean_rates(problem: FullProblem, step: Step) -> list[Scalar]:
    """Returns the true rate of each kind of jump, averaged over the step by the trapezoid rule."""
    start = problem.confined(step.start)
    end = problem.confined(step.end)
    return [(jump.rate(start) + jump.rate(end)) / 2 for jump in problem.jumps]
