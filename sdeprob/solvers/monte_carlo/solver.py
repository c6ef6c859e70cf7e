"""The Monte Carlo solver's public face."""

import dataclasses
from typing import Any, Literal, Self

from sdeprob._runtime.arrays import positive_number
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import CAPABILITIES
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.problem import Problem
from sdeprob.accuracy.sizes import size
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Starts
from sdeprob.simulation.scheme import Platen, Scheme
from sdeprob.solvers.chains.paths import ChainPathEstimator
from sdeprob.solvers.monte_carlo.estimator import FIRST_STEPS, PILOT_PATHS, PathEstimator


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MonteCarlo(BuiltIn):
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
        precision: Of the paths of `evaluate_returns`. By default a long run uses float32, if a sample of its paths
            in both precisions shows that rounding is far inside the tolerance. Rounding counts in the error.
        splitting: Whether a tail `target` is found by splitting and importance sampling. By default it is, if
            `paths` is left out and ordinary ones would be too many.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.MonteCarlo()).mean():.1f}")
        0.5
    """

    paths: int | None = size(PILOT_PATHS, order=0.5)
    steps: int | None = size(FIRST_STEPS, order=2)
    integrator: Any = None
    until: float | None = None
    growth: float | None = None
    precision: Literal["float32", "float64"] | None = None
    splitting: bool | None = None

    takes = tuple(CAPABILITIES)

    _has_replicas = True  # its draws can be dealt into independent chains

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(positive_number, "until", "growth")
        if self.growth is not None and self.growth < 1:
            raise ValueError(f"growth must be at least 1, which gives equal steps; got {self.growth:g}.")
        if not (
            self.precision is None or (isinstance(self.precision, str) and self.precision in ("float32", "float64"))
        ):
            raise ValueError(f"precision must be 'float32', 'float64' or None; got {self.precision!r}.")
        if not isinstance(self.splitting, bool | None):
            raise ValueError(f"splitting must be True, False or None; got {self.splitting!r}.")
        if self.integrator is not None and not isinstance(self.integrator, _Unavailable):
            from sdeprob.simulation.diffrax_bridge import check_integrator

            check_integrator(self.integrator)

    @property
    def _scheme(self) -> Scheme:
        if self.integrator is None:
            return Platen()
        from sdeprob.simulation.diffrax_bridge import DiffraxScheme

        return DiffraxScheme(self.integrator)

    def unsupported(self, problem: Problem, starts: Starts) -> str | None:
        if isinstance(self.integrator, _Unavailable):
            return f"a file does not hold the integrator {self.integrator} itself; pass it again as integrator="
        return None

    def estimator(self, task: Task) -> Estimator:
        if task.is_chain:
            return ChainPathEstimator(self, task, bool(self.integrator is not None or self.until or self.growth))
        return self.path_estimator(task)

    def path_estimator(self, task: Task) -> PathEstimator:
        """Returns its estimator for a model that is no chain."""
        return PathEstimator(self, task, self._scheme, self.precision)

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
