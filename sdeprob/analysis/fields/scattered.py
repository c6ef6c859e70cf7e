"""A field that the generator form holds, as weights of basis functions that were fitted on scattered states.

The generator form is in `sdeprob.solvers.bellman.generator`. A *level* here is one of its solves, at the finest sizes
or at coarser ones. The differences between the levels give the error.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide, namespace
from sdeprob._runtime.host_or_compiled import held_constant
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.analysis.fields.regions import checked_starts, spanning_axes, with_some_corners
from sdeprob.analysis.fields.storage import named_leaves, region_arrays, restored_axes, restored_basis
from sdeprob.analysis.fields.table import FieldLaws
from sdeprob.laws import files
from sdeprob.solvers.bellman.basis import Ridges
from sdeprob.solvers.bellman.error_map import ErrorMap
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator, GeneratorField
from sdeprob.solvers.bellman.generator.residual import probe_count
from sdeprob.solvers.bellman.generator.shape_equation import ShapeBasis
from sdeprob.solvers.bellman.generator.solution import GeneratorLevel, GeneratorSolution
from sdeprob.solvers.bellman.generator.standardised import Readout, law_through
from sdeprob.solvers.bellman.ranges import UNBOUNDED, clipped

_PATH_STARTS = 4096  # of the paths that find the states on which the basis is fitted
_TRUSTED_SPREAD = 0.5  # of the least spread that was checked: the floor holds for laws down to this spread
_LEVELS = 4  # that a `GeneratorSolution` has


class ScatteredTable(NamedTuple):
    """The laws of a field as a solution in generator form, which is read and saved as a `LawTable` is.

    Attributes:
        axes: What the field covers, as `spanning_axes` gives it.
        solution: The bases, and their weights at the finest sizes and at coarser ones.
        floor: The error that the check against Monte Carlo left, as a share of the spread. No law claims less.
        least_spread: The least spread of the laws whose errors were estimated.
        residuals: The errors that the residuals of the equations show, all over the region. Format 2 has none.
        limits: The range of returns that the rewards allow.
    """

    axes: tuple[np.ndarray, ...]
    solution: GeneratorSolution
    floor: float
    least_spread: float
    residuals: ErrorMap | None = None
    limits: Float[np.ndarray, " 2"] = UNBOUNDED

    def at(self, points: Float[Array, "point 1+d"]) -> FieldLaws:
        """Returns the law and its error at each row, which is a time followed by a state.

        The coarser levels and the residuals give each state its own error. For a law that is narrower than all that
        were checked, the floor under that error grows in inverse proportion to its spread.
        """
        quantiles, errors_by_size = self.solution.read(points[:, 1:], points[:, 0])
        xp = namespace(points)
        laws = clipped(law_through(quantiles), self.limits)
        growth = divide(_TRUSTED_SPREAD * self.least_spread, held_constant(laws).spread(), 1.0)
        error = xp.maximum(errors_by_size.sum(0), self.floor * xp.maximum(growth, 1))
        if self.residuals is not None:
            error = xp.maximum(error, self.residuals.at(points))
        return FieldLaws(laws, error, interpolation_error=np.zeros(len(points)))

    def variables(self) -> files.Variables:
        """Returns the variables that store the table in a file.

        Each array of the solution is named by its path in the pytree, as in `generator_levels_0_moments`.
        """
        arrays = named_leaves("generator_", self.solution) | region_arrays(self.axes, self.solution.functions.basis)
        if self.residuals is not None:
            arrays |= {f"residuals_{name}": array for name, array in self.residuals._asdict().items()}
        arrays |= {"floor": self.floor, "least_spread": self.least_spread, "limits": self.limits}
        return files.with_own_dimensions(arrays)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "ScatteredTable":
        """Returns the table whose `variables` a file holds."""
        of_functions = files.under("generator_functions_", arrays)
        basis = restored_basis(files.under("basis_", of_functions), arrays)
        ridges = Ridges(**files.under("ridges_", of_functions))
        functions = ShapeBasis(basis, of_functions["summaries"], of_functions["shift"], ridges)
        levels = [_restored_level(files.under(f"generator_levels_{level}_", arrays)) for level in range(_LEVELS)]
        solution = GeneratorSolution(functions, levels, arrays["generator_factors"])
        residuals = files.under("residuals_", arrays)
        return cls(
            restored_axes(arrays),
            solution,
            float(arrays["floor"]),
            float(arrays["least_spread"]),
            ErrorMap(**residuals) if residuals else None,
            arrays.get("limits", UNBOUNDED),
        )


def scattered_task(task: Task, over: Float[np.ndarray, "2 d"]) -> Task:
    """Returns the task of fitting the generator form all over the region, and of checking it at some starts there."""
    rng = np.random.default_rng(task.key)
    checked, times = checked_starts(task.problem, over, probe_count(task), rng, with_corners=True)
    path_starts = with_some_corners(over, _PATH_STARTS, rng, repeats=True)
    return task._replace(starts=checked, times=times, extra_starts=path_starts)


def scattered_table(
    estimator: GeneratorEstimator,
    over: Float[np.ndarray, "2 d"],
    start: Float[np.ndarray, " d"],
    budget: float,
    progress: bool | None,
) -> tuple[ScatteredTable, Outcome]:
    """Solves a `scattered_task`, and returns its table with the solver's outcome. `start` is the model's `x0`."""
    outcome = solve(estimator, budget, progress)
    field: GeneratorField = outcome.solution.details
    # The coarser levels show only the errors that some size reduces, so the others go into the floor.
    other_errors = sum(error.max() for source, error in outcome.solution.errors.items() if not source.size)
    task = estimator.task
    table = ScatteredTable(
        axes=spanning_axes(task.problem, over, start),
        solution=jax.tree.map(np.asarray, field.solution),
        floor=max(float(field.floor), float(other_errors)),
        least_spread=field.least_spread,
        residuals=ErrorMap.of(np.c_[task.start_times, task.starts], field.residual_errors),
        limits=field.limits,
    )
    return table, outcome


def _restored_level(arrays: dict[str, np.ndarray]) -> GeneratorLevel:
    """Returns one of a solution's `levels`, from its arrays, which are named by their paths within it."""
    readout = Readout(**files.under("readout_", arrays))
    return GeneratorLevel(arrays["times"], arrays["moments"], arrays["shapes"], readout)
