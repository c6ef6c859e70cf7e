"""What a solver is asked, and what one run of it gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt32

from sdeprob.arrays import Array, namespace
from sdeprob.laws.estimate import ByDraw, Estimate
from sdeprob.laws.quantiles import QuantileFunction, relative, stretches
from sdeprob.laws.returns import Diagnostics, Returns
from sdeprob.laws.statistics import Sample, Target
from sdeprob.problem.finite import FiniteProblem


class Task(NamedTuple):
    problem: Any  # a `FullProblem`, or the `FiniteProblem` of a Markov chain
    starts: Float[Array, "start d"]
    tol: float
    key: UInt32[Array, "2"]
    is_traced: bool = False  # by `jit`, `vmap` or `grad`
    target: Target | None = None  # the statistic whose error the tolerance bounds
    in_float32: Callable[[], Any] | None = None  # traces the problem again, in that precision
    # Only fields set the rest.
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
MEAN = ErrorSource("mean")  # what an independent value of the mean shows beyond the other sources
ALL_SOURCES = ErrorSource("all sources")
Errors = dict[ErrorSource, Float[Array, " start"]]  # in the measure of `distance`
Shifts = dict[ErrorSource, Float[Array, "start form cell"]]  # how far each source may have moved each cell of the law


class Solution(NamedTuple):
    """The outcome of one run at fixed sizes."""

    law: QuantileFunction
    errors: Errors
    bias: Callable[[], Shifts] | None = None  # a function, since most runs never need it; none if the form is unknown
    draws: Float[Array, "start draw"] | None = None
    particles: Float[Array, "start particle"] | None = None
    diagnostics: Diagnostics | None = None
    sample: Sample | None = None
    by_draw: Callable[[], ByDraw] | None = None
    failure: Callable[[], Exception] | None = None  # explains NaN paths, if there were any
    unfinished: Float[Array, " start"] | None = None  # the share of paths that were cut

    @property
    def error(self) -> Float[Array, " start"]:
        return sum(self.errors.values())

    def worst(self, source: ErrorSource) -> float:
        return np.max(self.errors.get(source, 0.0))

    def shifts(self) -> Shifts:
        if self.bias:
            return self.bias()
        biases = (error for source, error in self.errors.items() if not source.is_sampling)
        return {ALL_SOURCES: stretches(self.law, sum(biases, np.zeros(self.law.batch_shape)))}

    def with_error(self, source: ErrorSource, error: Array) -> "Solution":
        """With one more source, whose form is not known."""
        shifts = {source: stretches(self.law, error)}
        return self._replace(errors=self.errors | {source: error}, bias=lambda: self.shifts() | shifts)

    def for_target(self, target: Target | None) -> "Solution":
        """With the errors of that statistic in place of the whole law's."""
        if target is None or self.failure:
            return self
        law, errors, shifts = self.law, {}, self.shifts()
        for source, error in self.errors.items():
            if source.is_sampling and self.sample:
                errors[source] = relative(target._sampling_error(law, self.sample, 2), law.scale())
            elif source in shifts:
                # One number can agree between two runs by chance, where two whole laws cannot.
                moved = relative(target._moved(law, shifts[source]), law.scale())
                errors[source] = namespace(law).maximum(moved, error / 2)
            else:  # of unknown form, so it may lie mostly in the tail
                errors[source] = error / target._share**0.5
        return self._replace(errors=errors, bias=lambda: shifts)

    def as_returns(self, task: Task, solver: Any, shape: tuple[int, ...]) -> Returns:
        shifts = list(self.shifts().values())
        bias, names = namespace(shifts).concatenate(shifts, axis=-2), task.problem.layout.names
        common = (self.law, bias, self.error, self.error <= task.tol, self.draws, task.starts, names, self.particles)
        by_draw, target = self.by_draw() if self.by_draw else None, repr(task.target) if task.target else None
        estimate = Estimate(*common, self.sample, by_draw, target, unfinished=self.unfinished)
        return Returns(estimate.reshape(shape), solver, self.diagnostics)
