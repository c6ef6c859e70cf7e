"""Particle flows: Bellman solvers that hold the law of the return at each node as sorted particles.

The flows differ only in the step that moves the particles. `jko.py`, `svgd.py` and `langevin.py` each hold one flow
whole, with its equation in both forms of `solvers.bellman`. The other files serve all flows:

- `flow.py`: what a flow must supply, and what its steps are given.
- `solver.py`: the arguments that users give.
- `generator.py` and `transitions.py`: the solve in each form, with its sizes and its cost.
- `descent.py`: the energy that `JKO` and `SVGD` descend in the transitions form.
- `history.py`: the diagnostics.

To add a flow, write one file with a step for each form. `flow.py` says what each must do. This one takes the step of
`JKO` in generator form, and with transitions goes half as far as `JKO` does:

    import dataclasses
    from functools import partial

    from sdeprob.solvers.bellman.transitions.operator import TransitionPlan
    from sdeprob.solvers.flows.descent import DescendingPopulation
    from sdeprob.solvers.flows.flow import Flow
    from sdeprob.solvers.flows.jko import jko_step, proximal_step
    from sdeprob.solvers.flows.solver import ParticleSolver

    def generator_step(z, coefficients, cells, length):
        return jko_step(z, coefficients, cells, length)

    def descent_step(particles, sample):
        return (particles + proximal_step(particles, sample)) / 2

    @dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
    class Halfway(ParticleSolver):
        flow = Flow(
            step=generator_step,
            step_seconds=8e-8,
            stationary_steps=48,
            sweeps=2,
            population=partial(DescendingPopulation, descent_step),
            transitions=TransitionPlan(seconds=1e-7),
        )

`model.evaluate_returns(solver=Halfway())` then runs, with sizes, errors and diagnostics. Judge it on a law that is not
Gaussian, since in generator form the mean and the variance come from shared code. In `tests/families.py`,
`case("quadratic")` gives such a model with its exact quantiles, and `true_error` compares a result with them. Check it
once with `form="generator"` and once with `form="transitions"`, since each form runs only its own step.

To make it built in, export it here and in `sdeprob/__init__.pyi`, list it in `FOR_MODELS` in `solvers/choice.py`, and
in `tests/reference.py`. Then add it to the lists at the top of `tests/solvers/test_flows.py`,
`tests/solvers/test_generator_form.py` and `tests/test_features.py`. The last of those checks the table in
`docs/features.md`, which needs a column for it.
"""

from sdeprob.solvers.flows.jko import JKO
from sdeprob.solvers.flows.langevin import Langevin
from sdeprob.solvers.flows.svgd import SVGD

__all__ = ["JKO", "SVGD", "Langevin"]
