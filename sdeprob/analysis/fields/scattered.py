"""A field that the generator form holds, as weights of basis functions that were fitted on scattered states.

The generator form is in `sdeprob.solvers.bellman.generator`. A *level* here is one of its solves, at the finest sizes
or at coarser ones. The differences between the levels give the error.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.analysis.fields.regions import checked_starts, spanning_axes, spread_over
from sdeprob.analysis.fields.table import FieldLaws
from sdeprob.laws import files
from sdeprob.problem.state import Period
from sdeprob.solvers.bellman.basis import Coordinates, Ridges, ScatteredBasis
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator, GeneratorField
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis
from sdeprob.solvers.bellman.generator.solution import GeneratorLevel, GeneratorSolution
from sdeprob.solvers.bellman.generator.standardised import Readout, law_through

_CHECKED_STARTS = 96  # at which the error is estimated
_PATH_STARTS = 4096  # of the paths that find the states on which the basis is fitted
_CORNER_STRIDE = 8  # one of those paths in so many starts at a corner of the region
_TRUSTED_SPREAD = 0.5  # of the least spread that was checked: the floor holds for laws down to this spread
_LEVELS = 4  # that a `GeneratorSolution` has


class ScatteredTable(NamedTuple):
    """The laws of a field as a solution in generator form, which is read and saved as a `LawTable` is.

    Attributes:
        axes: What the field covers, as `spanning_axes` gives it.
        solution: The bases, and their weights at the finest sizes and at coarser ones.
        floor: The error that the check against Monte Carlo left, as a share of the spread. No law claims less.
        least_spread: The least spread of the laws in that check.
    """

    axes: tuple[np.ndarray, ...]
    solution: GeneratorSolution
    floor: float
    least_spread: float

    def at(self, points: Float[np.ndarray, "point 1+d"]) -> FieldLaws:
        """Returns the law and its error at each row, which is a time followed by a state.

        The coarser levels give each state its own error. For a law that is narrower than all that were checked, the
        floor under that error grows in inverse proportion to its spread.
        """
        quantiles, errors_by_size = self.solution.read(points[:, 1:], points[:, 0])
        laws = law_through(quantiles)
        growth = divide(_TRUSTED_SPREAD * self.least_spread, laws.spread(), 1.0)
        error = np.maximum(errors_by_size.sum(0), self.floor * np.maximum(growth, 1))
        return FieldLaws(laws, error, interpolation_error=np.zeros(len(points)))

    def variables(self) -> files.Variables:
        """Returns the variables that store the table in a file.

        Each array of the solution is named by its path in the pytree, as in `generator_levels_0_moments`.
        """
        arrays = {}
        for path, leaf in jax.tree.leaves_with_path(self.solution):
            arrays["generator_" + jax.tree_util.keystr(path, simple=True, separator="_")] = leaf
        for axis, nodes in enumerate(self.axes):
            arrays[f"axis_{axis}_nodes"] = nodes
        for number, period in enumerate(self.solution.functions.basis.coordinates.periods):  # these are no leaves
            arrays[f"period_{number}"] = np.array(period, float)
        return files.with_own_dimensions({**arrays, "floor": self.floor, "least_spread": self.least_spread})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "ScatteredTable":
        """Returns the table whose `variables` a file holds."""
        periods = tuple(
            Period(int(component), float(low), float(high))
            for component, low, high in files.under("period_", arrays).values()
        )
        functions = _restored_basis(files.under("generator_functions_", arrays), periods)
        levels = [_restored_level(files.under(f"generator_levels_{level}_", arrays)) for level in range(_LEVELS)]
        solution = GeneratorSolution(functions, levels, arrays["generator_factors"])
        axis_count = len(files.under("axis_", arrays))
        axes = tuple(arrays[f"axis_{axis}_nodes"] for axis in range(axis_count))
        return cls(axes, solution, float(arrays["floor"]), float(arrays["least_spread"]))


def scattered_task(task: Task, over: Float[np.ndarray, "2 d"]) -> Task:
    """Returns the task of fitting the generator form all over the region, and of checking it at some starts there."""
    rng = np.random.default_rng(task.key)
    checked, times = checked_starts(task.problem, over, _CHECKED_STARTS, rng)
    path_starts = spread_over(over, _PATH_STARTS, rng)

    # Each corner has its own chance of taking the low end in a component, so that the lowest and the highest corner
    # come up even in high dimension.
    corner_count, dimension = path_starts[1::_CORNER_STRIDE].shape
    uniform = rng.random((corner_count, dimension))
    chance_of_low = rng.random((corner_count, 1))
    path_starts[1::_CORNER_STRIDE] = np.where(uniform < chance_of_low, over[0], over[1])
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
    table = ScatteredTable(
        axes=spanning_axes(estimator.task.problem, over, start),
        solution=jax.tree.map(np.asarray, field.solution),
        floor=max(float(field.floor), float(other_errors)),
        least_spread=field.least_spread,
    )
    return table, outcome


def _restored_basis(arrays: dict[str, np.ndarray], periods: tuple[Period, ...]) -> ShapeBasis:
    """Returns a solution's `functions`, from their arrays, which are named by their paths within it."""
    coordinates = Coordinates(**files.under("basis_coordinates_", arrays), periods=periods)
    basis = ScatteredBasis(coordinates, arrays["basis_pilot"], Ridges(**files.under("basis_ridges_", arrays)))
    return ShapeBasis(basis, arrays["summaries"], arrays["shift"], Ridges(**files.under("ridges_", arrays)))


def _restored_level(arrays: dict[str, np.ndarray]) -> GeneratorLevel:
    """Returns one of a solution's `levels`, from its arrays, which are named by their paths within it."""
    readout = Readout(**files.under("readout_", arrays))
    return GeneratorLevel(arrays["times"], arrays["moments"], arrays["shapes"], readout)
