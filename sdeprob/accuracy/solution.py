"""What a solver is asked, which is a `Task`, and what one run of it gives, which is a `Solution`.

A solution keeps the error from each source apart, so that the size which causes the largest one can be grown. Errors
begin as those of the whole law: a W₁ distance, as a share of the law's scale. If the task has a target,
`Solution.for_target` replaces them by the errors of that one statistic.

A law is stored as a quantile function in *cells*, each of which covers a range of levels. A source's *shifts* say how
far it may have moved each cell, which gives the error bar of any statistic. A target's *reach* is how far it typically
moves for each unit of the whole law's error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, KeyData, namespace
from sdeprob.laws.estimate import ConditionalLaws, Estimate, Parts
from sdeprob.laws.quantiles import QuantileFunction, relative, shift_and_dilation
from sdeprob.laws.returns import Diagnostics, Returns
from sdeprob.laws.statistics import STANDARD_ERRORS, Mean, Probability, Sample
from sdeprob.laws.targets import Bound, Target
from sdeprob.problem.finite import FiniteProblem
from sdeprob.problem.problem import FullProblem

_STANDARD_ERRORS_IN_TOL = 2  # `tol` asks for a typical error, and so covers fewer than an error bar does
_LEAST_RESOLVED_CHANCE = 1e-5  # a law that was not sampled is not trusted on a rarer outcome

# A bias is taken to move a target by at least this share of what is typical for its effect on the whole law.
_LEAST_EFFECT = 1 / 2
_LEAST_EFFECT_ON_A_MEAN = 1 / 8  # it is less, since shifts of opposite signs cancel in a mean


class Task(NamedTuple):
    """The laws that are wanted of a problem, and how accurate they must be.

    Attributes:
        problem: A `FullProblem`, or the `FiniteProblem` of a Markov chain.
        starts: The flat states from which the law of the return is wanted.
        tol: The error to reach at every start.
        key: The seed of all random numbers.
        is_traced: Whether the call is under `jit`, `vmap` or `grad`.
        target: The statistic whose error the tolerance bounds, if that is not the whole law's.
        in_float32: Traces the problem again, in that precision. Only `evaluate_returns` sets it.
        of_a_part: Returns the problem that pays only one key of the rewards, where those are dicts.
        bound: The `atol` and `rtol` of the target's error bar. Errors are then scaled so that `tol` stands for them.
        times: The time of each start, if they are not all at `t0`. Only fields and future values set this field and
            the two that follow.
        extra_starts: Further starts that the solution must cover, though not to the tolerance.
        kept: The times at which to keep the solution.
        shortfall: How far the mean under the model's stopping rule may be below the best, from each start. Only
            `evaluate_returns` sets it.
    """

    problem: Any
    starts: Float[Array, "start d"]
    tol: float
    key: KeyData
    is_traced: bool = False
    target: Target | None = None
    in_float32: Callable[[], FullProblem] | None = None
    of_a_part: Callable[[str], FullProblem] | None = None
    bound: Bound | None = None
    times: Float[Array, " start"] | None = None
    extra_starts: Float[Array, "other d"] | None = None
    kept: Float[Array, " time"] | None = None
    shortfall: Float[Array, " start"] | None = None

    @property
    def is_chain(self) -> bool:
        """Whether the problem is a Markov chain's, and not an SDE's."""
        return isinstance(self.problem, FiniteProblem)

    @property
    def start_times(self) -> Float[Array, " start"]:
        """The time of each start, which is `t0` unless `times` says otherwise."""
        return np.full(len(self.starts), self.problem.t0) if self.times is None else self.times


class ErrorSource(NamedTuple):
    """One cause of error, such as the time step, and what would reduce it.

    Attributes:
        label: Its name in messages.
        size: The name of the solver's argument that reduces it. With `None` it is charged to all of the sizes, and
            with `""` to none of them.
        advice: What the user should do, if no size that is free to grow can reduce it.
        is_sampling: Whether it is the noise of `Solution.sample`.
        is_of_tails: Whether it is the error of that sample's measured tails.
        is_a_floor: Whether only the least that it can be is known.
    """

    label: str
    size: str | None = None
    advice: str | None = None
    is_sampling: bool = False
    is_of_tails: bool = False
    is_a_floor: bool = False


UNSEEN = ErrorSource(
    "unseen outcomes", advice="It gave one return, but the model may allow others that are rarer than it can see."
)
FAR_TAIL = ErrorSource("far tail", advice="It does not resolve so small a chance: use sp.MonteCarlo().")
MEAN = ErrorSource("mean")  # the error that an independent value of the mean shows, beyond that of the other sources
ALL_SOURCES = ErrorSource("all sources")
STOPPING_RULE = ErrorSource(
    "stopping rule",
    size="",
    advice=(
        "The stopping rule may be that far short of the best: raise effort in optimize_policy, and give it over= for "
        "starts far from x0. For the return of this very rule, use replace(policy=model.policy.fixed())."
    ),
)

Errors = dict[ErrorSource, Float[Array, " start"]]  # they are in the measure of `sp.distance`, unless said otherwise
# These say how far each source may have moved each cell of the law. A source may have several rows, one for each form
# that its error may take.
Shifts = dict[ErrorSource, Float[Array, "start form cell"]]


class Exits(NamedTuple):
    """How and when paths end. The last ending stands for a path that meets no absorber at all.

    Attributes:
        chances: The probability of each ending.
        bars: The error bars of those probabilities.
        counts: The number of paths that met each ending. Where an equation was solved, it only says whether any can.
        laws: The law of the time since `t0`, given the ending. The batch has the axes `(start, ending)`.
        errors: The errors of those laws.
        log_density: Where an equation was solved, it takes an ending's index and some times, and returns the log
            density of that ending, with the axes `(start, time)`.
    """

    chances: Float[np.ndarray, "start ending"]
    bars: Float[np.ndarray, "start ending"]
    counts: np.ndarray
    laws: QuantileFunction
    errors: Float[np.ndarray, "start ending"]
    log_density: Callable[[int, np.ndarray], np.ndarray] | None = None


class Solution(NamedTuple):
    """All that one run at fixed sizes has found. The fields that are functions compute what most runs never need.

    Attributes:
        law: The law of the return from each start.
        errors: The estimated error from each source.
        bias: Returns how far the biases may have moved each cell. It is `None` if only their sizes are known.
        draws: The unsorted draws, where the law was made from draws.
        particles: The sorted particles, where a flow made the law.
        diagnostics: What the solver shows of its work.
        sample: How the law was sampled, if it was.
        by_draw: Returns the conditional laws, where parameters are uncertain.
        parts: Returns the law from each key, where rewards are dicts.
        failure: Returns the error that explains the NaN paths, if there were any.
        unfinished: The share of paths that were still going when they were cut.
        target_errors: The target's errors in its own units, where it was solved for apart from the law.
        noise_of_bias: How much of each source's effect on the target may be chance, in the target's own units.
        error_unit: With a `Bound`, the factor that turns `error` into the target's error bar.
        exits: How and when paths end, where the run was for `exit_times`.
        details: Whatever else the run found, such as its laws at all other starts. Each estimator says what.
    """

    law: QuantileFunction
    errors: Errors
    bias: Callable[[], Shifts] | None = None
    draws: Float[Array, "start draw"] | None = None
    particles: Float[Array, "start particle"] | None = None
    diagnostics: Diagnostics | None = None
    sample: Sample | None = None
    by_draw: Callable[[], ConditionalLaws] | None = None
    parts: Callable[[], Parts] | None = None
    failure: Callable[[], Exception] | None = None
    unfinished: Float[Array, " start"] | None = None
    target_errors: Errors | None = None
    noise_of_bias: Errors | None = None
    error_unit: Float[Array, " start"] | None = None
    exits: Exits | None = None
    details: Any = None

    @property
    def error(self) -> Float[Array, " start"]:
        """The sum of the errors from all sources."""
        total: Any = sum(self.errors.values())  # mypy would allow for the integer 0, which is the sum of no source
        return total

    def worst(self, source: ErrorSource) -> float:
        """Returns the largest error from this source over the starts, or 0 if the run has no such source."""
        return np.max(self.errors.get(source, 0.0))

    def shifts(self) -> Shifts:
        """Returns how far the biases may have moved each cell. If their forms are unknown, they count as one source."""
        if self.bias:
            return self.bias()
        biases = [error for source, error in self.errors.items() if not source.is_sampling]
        total_bias = sum(biases, np.zeros(self.law.batch_shape))
        return {ALL_SOURCES: shift_and_dilation(self.law, total_bias)}

    def with_error(self, source: ErrorSource, error: Float[Array, " start"]) -> "Solution":
        """Returns the solution with one more source of error, of which only the size is known."""
        added_shifts = {source: shift_and_dilation(self.law, error)}
        return self._replace(errors=self.errors | {source: error}, bias=lambda: self.shifts() | added_shifts)

    def with_shortfall(self, task: Task) -> "Solution":
        """Returns the solution with the error of the task's stopping rule, if it has one, which no size reduces."""
        if task.shortfall is None or self.failure:
            return self
        solution = self.with_error(STOPPING_RULE, relative(task.shortfall, self.law.scale()))
        if self.target_errors is None:
            return solution
        return solution._replace(target_errors=self.target_errors | {STOPPING_RULE: task.shortfall})

    def for_target(self, task: Task) -> "Solution":
        """Returns the solution with the errors of the task's target, if it has one, in place of the whole law's.

        Each error is that source's part of the target's error bar, over a scale. With a `Bound`, the scale is chosen
        so that the errors add up to `tol` just when the bar meets the bound.
        """
        target = task.target
        if target is None or self.failure:
            return self
        xp = namespace(self.law, self.errors)
        shifts = self.shifts()
        bars = self._target_bars(target, shifts, task)
        if task.bound is None:
            scale = target._scale(self.law)
            error_unit = None
        else:
            scale = task.bound.allowed(target._of(self.law), sum(bars.values())) / task.tol
            # A bound allows no error at all if it has only `rtol` and the value is 0. The unit is then 1, so that the
            # bar can still be reported.
            error_unit = xp.where(scale > 0, scale, 1.0)
        errors = {source: relative(bar, scale) for source, bar in bars.items()}

        # An error of 1 or more with no shifts marks what could not be measured at all, so it must stay at 1 in any
        # unit. The exception is a sampled probability, whose bar already allows for an event that no draw has met.
        covers_the_unseen = self.sample is not None and isinstance(target, Probability)
        for source, law_error in self.errors.items():
            is_of_the_sample = source.is_sampling or source.is_of_tails
            is_measured = source in shifts or is_of_the_sample or (source is UNSEEN and covers_the_unseen)
            if source in errors and not is_measured:
                errors[source] = xp.maximum(errors[source], law_error >= 1)
        return self._replace(errors=errors, bias=lambda: shifts, error_unit=error_unit)

    def _target_bars(self, target: Target, shifts: Shifts, task: Task) -> Errors:
        """Returns each source's part of the target's error bar, in the target's own units.

        `self.errors` are those of the whole law. Such an error times the target's `_reach` is its *typical effect*.
        Each source is converted by the first rule that applies:

        - Sampling error gets a multiple of the target's own standard error.
        - The error of measured tails gets the change in the target when their chances move by their bars.
        - A bias with no `shifts` gets its typical effect over `√p`, where `p` is the chance of the outcomes that decide
          the target. An error that is spread evenly would have the factor 1, and one that lies wholly among those
          outcomes `1 / p`. The factor used is the geometric mean of the two.
        - A bias with shifts gets no bar if the solver has measured `target_errors`, which take its place.
        - Otherwise it gets the change in the target when the law's cells are shifted, less what noise explains.
        """
        xp = namespace(self.law, self.errors)
        standard_errors = STANDARD_ERRORS if task.bound else _STANDARD_ERRORS_IN_TOL
        least_effect = _LEAST_EFFECT_ON_A_MEAN if isinstance(target, Mean) else _LEAST_EFFECT
        noise_of_bias = self.noise_of_bias or {}
        reach = target._reach(self.law)

        bars = {}
        noise_in_biases = 0.0
        for source, error in self.errors.items():
            is_infinite = xp.isinf(error)  # it is kept out of the product, which would be NaN for a reach of 0
            typical_effect = xp.where(is_infinite, np.inf, reach * xp.where(is_infinite, 0, error))
            if source.is_sampling and self.sample:
                bars[source] = target._sampling_error(self.law, self.sample, standard_errors)
            elif source.is_of_tails and self.sample and self.sample.tails:
                bars[source] = target._tail_bar(self.law, self.sample.tails)
            elif source not in shifts:
                # Its form is unknown, so it may lie mostly in the tail that decides the target.
                bars[source] = typical_effect / target._share**0.5
            elif self.target_errors is None:
                effect = target._moved(self.law, shifts[source])
                noise = xp.minimum(effect, noise_of_bias.get(source, 0.0))
                # One number can agree between two runs by chance, where two whole laws cannot. Hence the floor.
                bars[source] = xp.maximum(effect - noise, least_effect * typical_effect)
                noise_in_biases = noise_in_biases + noise

        # What chance explains of a bias is mended by more paths, so it is charged to the sampling.
        bars |= {source: bar + noise_in_biases for source, bar in bars.items() if source.is_sampling}
        if self.sample is None and self.target_errors is None and not isinstance(target, Mean):
            bars[FAR_TAIL] = self._far_tail_bar(target, reach, task)
        return bars | (self.target_errors or {})

    def _far_tail_bar(self, target: Target, reach: Float[Array, " start"], task: Task) -> Float[Array, " start"]:
        """Returns the bar of a target that lies further in the tail than a grid or a basis resolves, and otherwise 0.

        Those cut the tails off, and so can give exactly the same wrong value at every size.
        """
        xp = namespace(self.law, self.errors)
        # The law of a model with nothing random has no tail to cut off. A Markov chain gets no such bar either.
        is_random = not task.is_chain and task.problem.is_random
        if isinstance(target, Probability):
            is_unresolved = target._scale(self.law) < _LEAST_RESOLVED_CHANCE
            return xp.where(is_unresolved & is_random, _LEAST_RESOLVED_CHANCE, 0)
        tail_chance = target._share + 0 * reach  # the second term gives it an entry for each start
        return xp.where((tail_chance < _LEAST_RESOLVED_CHANCE) & is_random, reach, 0)

    def as_returns(self, task: Task, solver: object, shape: tuple[int, ...]) -> Returns:
        """Returns the result that users see, as a batch of this shape. `solver` has the sizes of this run."""
        shifts = list(self.shifts().values())
        error = self.error
        estimate = Estimate(
            law=self.law,
            # The forms of all the sources go on one axis, which gives `(start, form, cell)`.
            bias=namespace(shifts).concatenate(shifts, axis=-2),
            error=error,
            converged=error <= task.tol,
            draws=self.draws,
            starts=task.starts,
            names=task.problem.layout.names,
            particles=self.particles,
            sample=self.sample,
            by_draw=self.by_draw() if self.by_draw else None,
            target=repr(task.target) if task.target else None,
            unfinished=self.unfinished,
            error_unit=self.error_unit,
            parts=self.parts() if self.parts else None,
        )
        return Returns(estimate.reshape(shape), solver, self.diagnostics)
