"""The parts of a return whose rewards are dicts.

Each part takes the total's own paths again, and is paid for its key alone. So the parts' draws are joint, and add up to
the total's.
"""

from typing import Protocol

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Solution, Task
from sdeprob.laws.estimate import Estimate, Parts
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.planning import PathPlan, plan_simulation
from sdeprob.solvers.monte_carlo.sampling import Run, sample

_MOST_DRAWS = 2**20  # of each part, over all starts
_FEWEST_PATHS = 64  # from each start, however many starts there are


class PathsOfATask(Protocol):
    """What the parts need of the total's `PathEstimator`."""

    task: Task
    scheme: Scheme

    def for_task(self, task: Task) -> "PathsOfATask": ...

    def with_rare_outcomes(self, run: Run, plan: PathPlan) -> Solution: ...


def parts_of(total: PathsOfATask, sizes: Sizes) -> Parts:
    """Returns the law of each part, from the first paths of the run at these sizes."""
    task = total.task
    most_paths = max(_MOST_DRAWS // len(task.starts), _FEWEST_PATHS)
    sizes = sizes.replace(paths=min(sizes.paths, most_paths))
    with jax.enable_x64(True):
        plan = plan_simulation(task, sizes)
        results = [_one_part(total, name, plan, sizes) for name in task.problem.parts]
    estimates, coarse = zip(*results, strict=True)
    return Parts(task.problem.parts, estimates, np.stack(coarse, 1))


def _one_part(
    total: PathsOfATask, name: str, plan: PathPlan, sizes: Sizes
) -> tuple[Estimate, Float[Array, "start path"]]:
    """Returns the estimate of one part under the total's plan, and that part's returns on the coarse paths."""
    task = total.task
    assert task.of_a_part is not None
    part = Task(task.of_a_part(name), task.starts, task.tol, task.key)
    # Only the problem changes. The total's grid and noise stay, so that path `i` is the same path in every part.
    plan = plan._replace(simulation=plan.simulation._replace(problem=part.problem))
    run = sample(part, plan, sizes, total.scheme, precision="float64", seconds=0.0, report=no_progress, previous=None)
    if run.solution.failure:
        raise run.solution.failure()

    # A part may have rare outcomes that the total lacks. Its draws stay, since only they are joint.
    solution = total.for_task(part).with_rare_outcomes(run, plan)._replace(by_draw=None, draws=run.solution.draws)
    if run.saved is None:  # the part is not random, so its law's own cells stand for the draws at both levels
        solution = solution._replace(draws=solution.law.low)
        coarse = solution.law.low
    else:
        coarse = run.saved.value[-1, 1]
    return solution.as_returns(part, None, (len(task.starts),))._stored, coarse
