"""The Monte Carlo solver's public face."""

import dataclasses
from typing import Any, ClassVar, Self

from sdeprob.arrays import positive_number, whole_number
from sdeprob.errors import SolverError
from sdeprob.paths.scheme import Platen, Scheme
from sdeprob.solvers.base import OnProgress, Solution, Solver, Task
from sdeprob.solvers.monte_carlo import sizing
from sdeprob.solvers.monte_carlo.planning import Sizes
from sdeprob.solvers.monte_carlo.sampling import MOST_STARTS_IN_BLOCKS, sample

MOST_HELD, MOST_PATHS = 2**26, 2**31
MOST_STEPS = 2**30


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MonteCarlo(Solver):
    """Simulates paths. It takes every model, in any dimension; a further digit costs up to a hundredfold.

    The step is Platen's, of weak order 2, with Brownian bridges at boundaries. Beside each path a coarse one
    takes double steps through the same noise, and the distance between their laws estimates the bias.
    Sobol points drive the paths, and eight independent scrambles of them estimate the sampling error.

    Args:
        paths: The number of paths from each start.
        steps: The number of steps of each path. There are at least two between any two dates or switches.
        integrator: A Diffrax SDE solver to step with instead. The law stays the same.
        until: With no horizon, for how long paths are followed. The rest of the return is
            extrapolated, and counted in the error.
        growth: The last step's length over the first's.
    """

    paths: int | None = None
    steps: int | None = None
    integrator: Any = None
    until: float | None = None
    growth: float | None = None

    _HOLDS_ALL: ClassVar[bool] = False  # of its draws at once

    def __post_init__(self) -> None:
        self._check(whole_number, "paths", "steps")
        self._check(positive_number, "until", "growth")
        if self.growth is not None and self.growth < 1:
            raise ValueError(f"growth must be at least 1, which gives equal steps; got {self.growth:g}.")
        if self.integrator is not None and not isinstance(self.integrator, _Unavailable):
            from sdeprob.paths.diffrax_bridge import check_integrator

            check_integrator(self.integrator)

    @property
    def _scheme(self) -> Scheme:
        if self.integrator is None:
            return Platen()
        from sdeprob.paths.diffrax_bridge import DiffraxScheme

        return DiffraxScheme(self.integrator)

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self.paths, self.steps, self.until, self.growth)

    def _with(self, sizes: Sizes) -> Self:
        return dataclasses.replace(self, **sizes._asdict())

    def _objection(self, task: Task) -> str | None:
        draws = len(task.starts) * (self.paths or sizing.FEWEST_PATHS)
        if (self.paths or 0) > MOST_PATHS:
            return f"paths is {self.paths:.3g}, and the limit is {MOST_PATHS:.3g}"
        if draws > MOST_HELD and (self._HOLDS_ALL or task.is_traced or len(task.starts) > MOST_STARTS_IN_BLOCKS):
            return f"paths times starts is {draws:.3g}, and the limit is {MOST_HELD:.3g}; lower paths, or split x0"
        if (self.steps or 0) > MOST_STEPS:
            return f"steps is {self.steps:.3g}, and the limit is {MOST_STEPS:.3g}"
        if isinstance(self.integrator, _Unavailable):
            return f"a file does not hold the integrator {self.integrator} itself; pass it again as integrator="
        return self._scheme.unsupported(task.problem)

    def _first(self, task: Task, budget: float) -> Self:
        if task.is_traced and (missing := sizing.lacking(self._sizes, task.problem)):
            raise SolverError(self._lacking(missing))
        return self._with(sizing.first(self._sizes, task, self._scheme, budget))

    def _seconds(self, task: Task) -> float:
        return sizing.seconds(self._sizes, task, self._scheme)

    def _forecast(self, task: Task) -> float:
        return sizing.forecast(task, self._scheme)

    def _run(self, task: Task, report: OnProgress, previous: Solution | None) -> Solution:
        return sample(task, self._sizes, self._scheme, report, previous)

    def _next(self, given: Self, task: Task, solution: Solution, budget: float) -> Self | None:
        sizes = sizing.improved(
            self._sizes, given._sizes, task, self._scheme, solution, budget, holds_all=self._HOLDS_ALL
        )
        return None if sizes is None else self._with(sizes)

    def _advice(self, given: Self, task: Task, solution: Solution) -> str:
        return sizing.advice(self._sizes, given._sizes, task, solution)

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        if self.integrator is not None and not isinstance(self.integrator, _Unavailable):
            arguments["integrator"] = f"{type(self.integrator).__name__}()"
        return arguments

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        if "integrator" not in arguments:
            return cls(**arguments)
        import diffrax

        name = arguments["integrator"]
        kind = getattr(diffrax, name.removesuffix("()"), None)
        try:
            is_solver = isinstance(kind, type) and issubclass(kind, diffrax.AbstractSolver)
            return cls(**{**arguments, "integrator": kind() if kind and is_solver else _Unavailable(name)})
        except TypeError:  # it took arguments, which the file lacks
            return cls(**{**arguments, "integrator": _Unavailable(name)})


class _Unavailable(str):
    """The name of an integrator that a file mentions, and that Diffrax cannot supply."""
