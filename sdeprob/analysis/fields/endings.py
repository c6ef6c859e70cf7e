"""A field with an `Absorb` past two dimensions, which holds the law as a mixture over how paths end.

`sdeprob.solvers.bellman.transitions.field_estimator` finds it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.devices import full_precision
from sdeprob.accuracy.solving import Outcome, solve
from sdeprob.analysis.fields.regions import spanning_axes
from sdeprob.analysis.fields.storage import named_leaves, region_arrays, restored_axes, restored_basis
from sdeprob.analysis.fields.table import FieldLaws
from sdeprob.laws import files
from sdeprob.solvers.bellman.transitions.field_estimator import MixtureEstimator, MixtureField
from sdeprob.solvers.bellman.transitions.mixture import EndingLaws, MixtureLaws


class EndingTable(NamedTuple):
    """The laws of such a field, which are read and saved as a `LawTable` is.

    Attributes:
        axes: What the field covers, as `spanning_axes` gives it.
        unsettled: The error that the solver reported, which every law has.
    """

    axes: tuple[np.ndarray, ...]
    field: MixtureField
    unsettled: float

    def at(self, points: Float[Array, "point 1+d"]) -> FieldLaws:
        """Returns the law and its error at each row, which is a time followed by a state."""
        with full_precision():
            laws, errors = self.field.read(points[:, 1:])
        return FieldLaws(laws, errors.sum(0) + self.unsettled, interpolation_error=np.zeros(len(points)))

    def variables(self) -> files.Variables:
        """Returns the variables that store the table in a file."""
        arrays = named_leaves("mixture_", self.field) | region_arrays(self.axes, self.field.basis)
        return files.with_own_dimensions({**arrays, "unsettled": self.unsettled})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "EndingTable":
        """Returns the table whose `variables` a file holds."""
        factors = arrays["mixture_factors"]
        levels = []
        for number in range(len(factors) + 1):
            own = files.under(f"mixture_levels_{number}_", arrays)
            levels.append(MixtureLaws(EndingLaws(**files.under("endings_", own)), own["baseline"], own["survivors"]))
        basis = restored_basis(files.under("mixture_basis_", arrays), arrays)
        field = MixtureField(basis, levels, factors, arrays["mixture_limits"])
        return cls(restored_axes(arrays), field, float(arrays["unsettled"]))


def ending_table(
    estimator: MixtureEstimator,
    over: Float[np.ndarray, "2 d"],
    start: Float[np.ndarray, " d"],
    budget: float,
    progress: bool | None,
) -> tuple[EndingTable, Outcome]:
    """Solves a `scattered_task`, and returns its table with the solver's outcome. `start` is the model's `x0`."""
    outcome = solve(estimator, budget, progress)
    unsettled = sum(float(error.max()) for source, error in outcome.solution.errors.items() if not source.size)
    return EndingTable(spanning_axes(estimator.task.problem, over, start), outcome.solution.details, unsettled), outcome
