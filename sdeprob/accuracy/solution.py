"""What a solver is asked, and what one run of it gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array, namespace
from sdeprob.laws.estimate import ConditionalLaws, Estimate, Parts
from sdeprob.laws.quantiles import QuantileFunction, relative, shift_and_dilation
from sdeprob.laws.returns import Diagnostics, Returns
from sdeprob.laws.statistics import Mean, Probability, Sample
from sdeprob.laws.targets import Bound, Target
from sdeprob.problem.finite import FiniteProblem


class Task(NamedTuple):
    problem: Any  # a `FullProblem`, or the `FiniteProblem` of a Markov chain
    starts: Float[Array, "start d"]
    tol: float
    key: UInt32[Array, "2"]
    is_traced: bool = False  # by `jit`, `vmap` or `grad`
    target: Target | None = None  # the statistic whose error the tolerance bounds
    in_float32: Callable[[], Any] | None = None  # traces the problem again, in that precision
    of_a_part: Callable[[str], Any] | None = None  # gives the problem that pays only that key of the rewards
    bound: Bound | None = None  # on the target's error bar. Errors are then scaled so that `tol` stands for it.
    # Only fields and future values set the rest.
    times: Float[Array, " start"] | None = None  # of the starts, where they are not all at t0
    extra_starts: Float[Array, "other d"] | None = None  # further starts to cover, though not to the tolerance
    kept: Float[Array, " time"] | None = None  # the times at which to keep the solution

    @property
    def is_chain(self) -> bool:
        return isinstance(self.problem, FiniteProblem)

    @property
    def start_times(self) -> Float[Array, " start"]:
        return np.full(len(self.starts), self.problem.t0) if self.times is None else self.times


class ErrorSource(NamedTuple):
    """A source of error."""

    label: str  # for messages
    size: str | None = None  # the solver's argument that reduces it; with none, it is charged to all of them
    advice: str | None = None  # what to do, if no argument that is left out can reduce it
    is_sampling: bool = False  # whether it is the noise of `Solution.sample`


UNSEEN = ErrorSource(
    "unseen outcomes", advice="It gave one return, but the model may allow others that are rarer than it can see."
)
FAR_TAIL = ErrorSource("far tail", advice="It does not resolve so small a chance: use sp.MonteCarlo().")
_RESOLVED = 1e-5  # the least chance, in a law that was not sampled
MEAN = ErrorSource("mean")  # what an independent value of the mean shows beyond the other sources
ALL_SOURCES = ErrorSource("all sources")
Errors = dict[ErrorSource, Float[Array, " start"]]  # in the measure of `distance`
Shifts = dict[ErrorSource, Float[Array, "start form cell"]]  # how far each source may have moved each cell of the law


class Exits(NamedTuple):
    """How paths end. The arrays have the axes `[start, ending]`, and the last ending stands for no absorber at all."""

    chances: np.ndarray
    bars: np.ndarray  # of the chances
    counts: np.ndarray  # of the paths that met each ending
    laws: QuantileFunction  # of the time since `t0`, given the ending
    errors: np.ndarray  # of those laws
    # Where an equation was solved: the log density of an ending, by its column, at some times, as `[start, time]`.
    log_density: Callable[[int, np.ndarray], np.ndarray] | None = None


class Solution(NamedTuple):
    """The outcome of one run at fixed sizes."""

    law: QuantileFunction
    errors: Errors
    bias: Callable[[], Shifts] | None = None  # a function, since most runs never need it; none if the form is unknown
    draws: Float[Array, "start draw"] | None = None
    particles: Float[Array, "start particle"] | None = None
    diagnostics: Diagnostics | None = None
    sample: Sample | None = None
    by_draw: Callable[[], ConditionalLaws] | None = None
    parts: Callable[[], Parts] | None = None
    failure: Callable[[], Exception] | None = None  # explains NaN paths, if there were any
    unfinished: Float[Array, " start"] | None = None  # the share of paths that were cut
    of_the_target: Errors | None = None  # its errors in its own units, where it was solved for apart from the law
    noise_of_bias: Errors | None = None  # how much of a source's effect on the target may be chance, in its own units
    error_unit: Float[Array, " start"] | None = None  # as in `Estimate`
    exits: Exits | None = None  # for `exit_times`
    details: Any = None  # whatever else the run found, such as its laws at all other starts; each estimator says what

    @property
    def error(self) -> Float[Array, " start"]:
        return sum(self.errors.values())

    def worst(self, source: ErrorSource) -> float:
        return np.max(self.errors.get(source, 0.0))

    def shifts(self) -> Shifts:
        if self.bias:
            return self.bias()
        biases = (error for source, error in self.errors.items() if not source.is_sampling)
        return {ALL_SOURCES: shift_and_dilation(self.law, sum(biases, np.zeros(self.law.batch_shape)))}

    def with_error(self, source: ErrorSource, error: Array) -> "Solution":
        """With one more source, whose form is not known."""
        shifts = {source: shift_and_dilation(self.law, error)}
        return self._replace(errors=self.errors | {source: error}, bias=lambda: self.shifts() | shifts)

    def for_target(self, task: Task) -> "Solution":
        """With the errors of the task's target, if it has one, in place of the whole law's."""
        if (target := task.target) is None or self.failure:
            return self
        xp = namespace(self.law, self.errors)
        shifts = self.shifts()
        bars = self._bars(target, shifts, 3 if task.bound else 2, not task.is_chain and task.problem.is_random)
        unit = task.bound.allowed(target._of(self.law), sum(bars.values())) / task.tol if task.bound else None
        scale = target._scale(self.law) if unit is None else unit
        errors = {source: relative(bar, scale) for source, bar in bars.items()}
        # An error of 1 with no form marks what could not be measured at all, in any unit.
        for source in errors.keys() & self.errors.keys() - shifts.keys():
            if not source.is_sampling and not (source is UNSEEN and self.sample and isinstance(target, Probability)):
                errors[source] = xp.maximum(errors[source], self.errors[source] >= 1)
        unit = None if unit is None else xp.where(unit > 0, unit, 1.0)
        return self._replace(errors=errors, bias=lambda: shifts, error_unit=unit)

    def _bars(self, target: Target, shifts: Shifts, standard_errors: float, is_random: bool) -> Errors:
        """In the target's own units."""
        law = self.law
        xp = namespace(self.law, self.errors)
        bars = {}
        reach = target._reach(law)
        by_chance = 0.0
        for source, error in self.errors.items():
            typical = xp.where(xp.isinf(error), np.inf, reach * xp.where(xp.isinf(error), 0, error))
            if source.is_sampling and self.sample:
                bars[source] = target._sampling_error(law, self.sample, standard_errors)
            elif source not in shifts:  # of unknown form, so it may lie mostly in the tail
                bars[source] = typical / target._share**0.5
            elif self.of_the_target is None:
                # One number can agree between two runs by chance, where two whole laws cannot.
                least = typical / (8 if isinstance(target, Mean) else 2)
                moved = target._moved(law, shifts[source])
                noise = xp.minimum(moved, (self.noise_of_bias or {}).get(source, 0.0))
                bars[source] = xp.maximum(moved - noise, least)
                by_chance = by_chance + noise
        bars |= {source: bar + by_chance for source, bar in bars.items() if source.is_sampling}  # more paths mend it
        if self.sample is None and self.of_the_target is None and not isinstance(target, Mean):
            # A grid or a basis cuts the tails off, and so can give exactly 0 at every size.
            chance = target._scale(law) if isinstance(target, Probability) else target._share + 0 * reach
            bars[FAR_TAIL] = xp.where(
                (chance < _RESOLVED) & is_random, _RESOLVED if isinstance(target, Probability) else reach, 0
            )
        return bars | (self.of_the_target or {})

    def as_returns(self, task: Task, solver: Any, shape: tuple[int, ...]) -> Returns:
        shifts = list(self.shifts().values())
        bias = namespace(shifts).concatenate(shifts, axis=-2)
        names = task.problem.layout.names
        common = (self.law, bias, self.error, self.error <= task.tol, self.draws, task.starts, names, self.particles)
        by_draw = self.by_draw() if self.by_draw else None
        target = repr(task.target) if task.target else None
        parts = self.parts() if self.parts else None
        estimate = Estimate(*common, self.sample, by_draw, target, None, self.unfinished, self.error_unit, parts)
        return Returns(estimate.reshape(shape), solver, self.diagnostics)
