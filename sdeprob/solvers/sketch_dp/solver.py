"""`SketchDP`: its arguments, and the choice among its four methods.

A Markov chain gets the method of `chain.py`. For an SDE, `bellman_estimator` chooses:

- `generator.py`, for `form="generator"`, and by default wherever that form applies and no size suggests the other;
- otherwise `mesh.py`, in one or two dimensions (one with jumps), unless `basis` is given;
- otherwise `scattered.py`. These last two are what users know as `form="transitions"`.
"""

import dataclasses
from functools import partial
from typing import Any, Literal, Self

from sdeprob._runtime.arrays import whole_number
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.capabilities import MARKOV
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.sizes import size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.errors import SolverError
from sdeprob.pde.marching import SLICES
from sdeprob.solvers.bellman.forms import BellmanMethod, bellman_estimator, check_form
from sdeprob.solvers.chains.estimator import ChainEstimator
from sdeprob.solvers.sketch_dp import features as families
from sdeprob.solvers.sketch_dp.chain import SweepsOnAChain
from sdeprob.solvers.sketch_dp.generator import SketchesInGeneratorForm
from sdeprob.solvers.sketch_dp.mesh import SketchesOnAMesh
from sdeprob.solvers.sketch_dp.scattered import SketchesOnTransitions


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchDP(BuiltIn):
    """Dynamic programming on `U(x) = E φ(G(x))`, the means of some features (Wenliang and others, 2024).

    Each sweep is `U(x) ← E[B U(X')]`, where regression gives the `B` with `φ(r + γz) ≈ B φ(z)`. In generator form the
    step is infinitesimal, and the return is standardised. Choose it for a `MarkovChain`; or for many starts in three or
    more dimensions, if the law has no sharp edge. At each state a sweep costs the square of the number of features.

    Smooth features converge fast. `Quartic`, `Parabolic` and `Indicators` are slow, and `Parabolic` may not reach
    `tol=0.01`. `Polynomials`, of which there may be 12, give exact moments and a rough law. On scattered states, time
    in a coefficient needs a horizon in the transitions form.

    Args:
        form: `"generator"` or `"transitions"`. By default the first, wherever it can hold the law and neither
            `nodes` nor `steps` is given.
        basis: The number of functions of the state. With transitions, it replaces a mesh by scattered states.
        nodes: The number of scattered states; on a mesh, that along each axis.
        steps: The number of steps in time. With no horizon it counts the sweeps of the generator form, or on a mesh
            the steps in the mean discounted life of a path. On scattered states it counts those within a transition.
        features: A family from `sp.sketch`, or a number of sigmoids.

    Example:
        >>> print(f"{model.evaluate_returns(solver=sp.SketchDP()).mean():.1f}")
        0.5
    """

    form: Literal["generator", "transitions"] | None = None
    basis: int | None = None
    nodes: int | None = size(48, order=2.2, least=8, factor=0.4)
    steps: int | None = size(2 * SLICES, order=2, factor=0.4)
    features: Any = None

    takes = MARKOV

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(whole_number, "basis")
        check_form(self.form)
        self._check(lambda _, given: families.checked(given), "features")  # a count becomes a family

    def estimator(self, task: Task) -> Estimator:
        """Returns the estimator of the method that suits the task and the arguments."""
        family = families.checked(self.features)
        if task.is_chain:
            if self.form == "generator" or self.basis:
                raise SolverError("A MarkovChain has no generator, and needs no basis: leave out form and basis.")
            return ChainEstimator(self, task, SweepsOnAChain(task, family, list(sizes_of(self).values())))
        method = BellmanMethod(
            SketchesInGeneratorForm(family),
            partial(SketchesOnAMesh, family, sizes_of(self)),
            SketchesOnTransitions(family),
        )
        return bellman_estimator(self, self.form, task, method)

    def _describe(self) -> dict[str, Any]:
        """Returns what a file holds of it, with its features as JSON."""
        return families.with_described_features(super()._describe(), self.features)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Makes the solver again from the arguments in a file."""
        return cls(**families.with_restored_features(arguments))
