"""The Monte Carlo solver: its arguments, their checks, and how a file holds them. `estimator.py` does the work."""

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

    Choose it where the state has more than a few components, or where no other solver takes the model. It solves no
    equation for the law: it integrates the SDE and the discounted return along each path, and gives the law of those
    returns.

    The step is Platen's, of weak order 2, with Brownian bridges at boundaries. Beside each path a coarse one
    takes double steps through the same noise, and the distance between their laws estimates the bias.
    Sobol points drive the paths, and eight independent scrambles of them estimate the sampling error.

    Past 24 Brownian motions, paths are independent. A pair of steps holds up to 512 jumps. Normal and exponential sizes
    have float32's digits, as the Brownian increments do.

    Args:
        paths: The number of paths from each start.
        steps: The number of steps of each path. There are at least two between any two dates or switches.
        integrator: A Diffrax SDE solver to step with instead. The law stays the same. One that steps within a step,
            such as `HalfSolver`, is refused.
        until: With no horizon, for how long paths are followed. The rest of the return is
            extrapolated, and counted in the error.
        growth: The last step's length over the first's.
        precision: The precision of the paths of `evaluate_returns`. By default a long run uses float32, if a sample of
            its paths in both precisions shows that rounding is far inside the tolerance. Rounding counts in the error.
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

    _has_replicas = True  # its draws can be dealt into independent chains, when they are exported for ArviZ

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(positive_number, "until", "growth")
        if self.growth is not None and self.growth < 1:
            raise ValueError(f"growth must be at least 1, which gives equal steps; got {self.growth:g}.")
        is_known_precision = isinstance(self.precision, str) and self.precision in ("float32", "float64")
        if self.precision is not None and not is_known_precision:
            raise ValueError(f"precision must be 'float32', 'float64' or None; got {self.precision!r}.")
        if not isinstance(self.splitting, bool | None):
            raise ValueError(f"splitting must be True, False or None; got {self.splitting!r}.")
        if self._has_integrator:
            from sdeprob.simulation.diffrax_bridge import check_integrator

            check_integrator(self.integrator)

    @property
    def _has_integrator(self) -> bool:
        """Whether it holds a Diffrax solver. Diffrax is imported only if it does."""
        return self.integrator is not None and not isinstance(self.integrator, _Unavailable)

    @property
    def _scheme(self) -> Scheme:
        """The scheme that takes each step."""
        if self.integrator is None:
            return Platen()
        from sdeprob.simulation.diffrax_bridge import DiffraxScheme

        return DiffraxScheme(self.integrator)

    def unsupported(self, problem: Problem, starts: Starts) -> str | None:
        """Returns a reason only if it was loaded from a file that could not hold its integrator."""
        if isinstance(self.integrator, _Unavailable):
            return f"a file does not hold the integrator {self.integrator} itself; pass it again as integrator="
        return None

    def estimator(self, task: Task) -> Estimator:
        """Returns its estimator for a Markov chain or for an SDE, whichever the task has."""
        if task.is_chain:
            # These mean nothing for a chain, and its estimator refuses them.
            has_sde_arguments = bool(self.integrator is not None or self.until or self.growth)
            return ChainPathEstimator(self, task, has_sde_arguments)
        return self.path_estimator(task)

    def path_estimator(self, task: Task) -> PathEstimator:
        """Returns its estimator for an SDE."""
        return PathEstimator(self, task, self._scheme, self.precision)

    def _arguments(self) -> dict[str, Any]:
        """Returns the arguments as a file holds them. Of an integrator it holds only the name of the class.

        The integrator's own arguments are dropped, since they can be any objects, and a file holds JSON. On loading,
        `_integrator_named` builds it with its defaults, or marks it as unavailable if it has a required argument.
        """
        arguments = super()._arguments()
        if self._has_integrator:
            arguments["integrator"] = f"{type(self.integrator).__name__}()"
        return arguments

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Returns the solver that a file describes, with its integrator built again from the name."""
        if "integrator" in arguments:
            arguments = arguments | {"integrator": _integrator_named(arguments["integrator"])}
        return cls(**arguments)


class _Unavailable(str):
    """The name of an integrator that a file mentions, and that Diffrax cannot supply."""


def _integrator_named(name: str) -> object:
    """Returns the Diffrax solver that a name such as `"Heun()"` stands for, or else an `_Unavailable`."""
    import diffrax

    kind = getattr(diffrax, name.removesuffix("()"), None)
    if not (isinstance(kind, type) and issubclass(kind, diffrax.AbstractSolver)):
        return _Unavailable(name)
    try:
        return kind()
    except TypeError:  # it took arguments, which the file lacks
        return _Unavailable(name)
