"""A field that the generator form's bases hold, in place of a table."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np

from sdeprob._runtime.arrays import divide
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.analysis.fields.regions import checked_starts, spanning_axes, spread_over
from sdeprob.laws import files
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.problem.state import Period
from sdeprob.solvers import choice
from sdeprob.solvers.bellman.basis import Coordinates, Ridges, ScatteredBasis
from sdeprob.solvers.bellman.generator.estimator import GeneratorEstimator, GeneratorField
from sdeprob.solvers.bellman.generator.shapes import ShapeBasis
from sdeprob.solvers.bellman.generator.solution import Expansion, GeneratorSolution
from sdeprob.solvers.bellman.generator.standardised import Readout, law_through

# starts: at which the error is estimated; from which paths find the nodes
_CHECKED = 96
_SOURCES = 4096
_CORNERS = 8  # one of those paths in so many starts at a corner of the region


class ScatteredTable(NamedTuple):
    axes: tuple[np.ndarray, ...]  # as for a network
    solution: GeneratorSolution
    floor: float  # the error that the check against Monte Carlo left
    least_spread: float  # of the laws in that check

    def at(self, points: np.ndarray) -> tuple[QuantileFunction, np.ndarray, np.ndarray]:
        """The coarser levels give each state its own error. The floor's share grows as the spread shrinks."""
        quantiles, errors = self.solution.read(points[:, 1:], points[:, 0])
        laws = law_through(quantiles)
        floor = self.floor * np.maximum(divide(0.5 * self.least_spread, laws.spread(), 1.0), 1)
        return laws, np.maximum(errors.sum(0), floor), np.zeros(len(points))

    def variables(self) -> files.Variables:
        paths = jax.tree.leaves_with_path(self.solution)
        arrays = {"generator_" + jax.tree_util.keystr(path, simple=True, separator="_"): leaf for path, leaf in paths}
        arrays |= {f"axis_{axis}_nodes": nodes for axis, nodes in enumerate(self.axes)}
        periods = np.reshape(self.solution.functions.basis.coordinates.periods, (-1, 3))
        arrays |= {f"period_{number}": period for number, period in enumerate(periods)}
        return files.with_own_dimensions(arrays | {"floor": self.floor, "least_spread": self.least_spread})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "ScatteredTable":
        def under(*path: Any) -> dict[str, Any]:
            return files.under("_".join(map(str, ("generator", *path, ""))), arrays)

        periods = tuple(Period(int(row[0]), *row[1:].tolist()) for row in files.under("period_", arrays).values())
        coordinates = Coordinates(**under("functions", "basis", "coordinates"), periods=periods)
        wide = under("functions")
        basis = ScatteredBasis(coordinates, wide["basis_pilot"], Ridges(**under("functions", "basis", "ridges")))
        functions = ShapeBasis(basis, wide["summaries"], wide["shift"], Ridges(**under("functions", "ridges")))
        levels = [
            Expansion(level["times"], level["moments"], level["shapes"], Readout(**files.under("readout_", level)))
            for level in (under("levels", number) for number in range(4))
        ]
        axes = tuple(arrays[f"axis_{axis}_nodes"] for axis in range(len(files.under("axis_", arrays))))
        solution = GeneratorSolution(functions, levels, arrays["generator_factors"])
        return cls(axes, solution, float(arrays["floor"]), float(arrays["least_spread"]))


def scattered_estimator(solver: Any, task: Task, over: np.ndarray) -> GeneratorEstimator:
    rng = np.random.default_rng(task.key)
    (checks, times) = checked_starts(task.problem, over, _CHECKED, rng)
    sources = spread_over(over, _SOURCES, rng)
    corners = sources[1::_CORNERS]
    corners[:] = np.where(rng.random(corners.shape) < rng.random((len(corners), 1)), *over)
    return cast(
        GeneratorEstimator, choice.estimator_of(solver, task._replace(starts=checks, times=times, extra_starts=sources))
    )


def scattered_table(
    estimator: GeneratorEstimator, over: np.ndarray, start: np.ndarray, budget: float, progress: bool | None
) -> tuple[ScatteredTable, Outcome]:
    outcome = solve(estimator, budget, progress)
    field: GeneratorField = outcome.solution.details
    unheld = [error.max() for source, error in outcome.solution.errors.items() if not source.size]
    floor = float(max(field.floor, sum(unheld)))
    axes = spanning_axes(estimator.task.problem, over, start)
    return ScatteredTable(axes, jax.tree.map(np.asarray, field.solution), floor, field.least_spread), outcome
