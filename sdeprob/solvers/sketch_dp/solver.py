"""`SketchDP`, and the choice among its four methods.

`generator.py` has the generator form, `mesh.py` and `scattered.py` the transitions form, and `chain.py` finite chains.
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
from sdeprob.solvers.sketch_dp.sizing import with_described_features, with_restored_features


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchDP(BuiltIn):
    """Dynamic programming on `U(x) = E φ(G(x))`, the means of some features (Wenliang and others, 2024).

    Each sweep is `U(x) ← E[B U(X')]`, where regression gives the `B` with `φ(r + γz) ≈ B φ(z)`. In generator form the
    step is infinitesimal, and the return is standardised. Choose it for a `MarkovChain`; or for many starts in three or
    more dimensions, if the law has no sharp edge.

    Args:
        form: `"generator"` or `"transitions"`. By default the first, wherever it can hold the law and neither
            `nodes` nor `steps` is given.
        basis: The number of functions of the state. With transitions, it replaces a mesh by scattered states.
        nodes: The number of scattered states; on a mesh, that along each axis.
        steps: In time; with no horizon, the sweeps in generator form, and on a mesh the steps in the mean discounted
            life of a path; with transitions on scattered states, the steps within one.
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
        self._check(lambda _, given: families.checked(given), "features")

    def estimator(self, task: Task) -> Estimator:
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
        return with_described_features(super()._describe(), self.features)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**with_restored_features(arguments))
