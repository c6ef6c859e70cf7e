"""The parts of a return. Each takes the total's own paths again, and is paid for its key alone."""

import jax
import numpy as np

from sdeprob._runtime.progress import no_progress
from sdeprob.accuracy.sizes import Sizes
from sdeprob.accuracy.solution import Task
from sdeprob.laws.estimate import Estimate, Parts
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.planning import plan_simulation
from sdeprob.solvers.monte_carlo.sampling import sample

_MOST_DRAWS = 2**20  # of each part, over all starts


def parts_of(task: Task, sizes: Sizes, scheme: Scheme) -> Parts:
    assert task.of_a_part is not None
    sizes = sizes.replace(paths=min(sizes.paths, max(_MOST_DRAWS // len(task.starts), 64)))
    estimates = []
    coarse = []
    with jax.enable_x64(True):
        plan = plan_simulation(task, sizes)
        for name in task.problem.parts:
            own = Task(task.of_a_part(name), task.starts, task.tol, task.key)
            shared = plan._replace(simulation=plan.simulation._replace(problem=own.problem))
            run = sample(own, shared, sizes, scheme, "float64", 0.0, no_progress, None)
            if run.solution.failure:
                raise run.solution.failure()
            solution = run.solution._replace(
                by_draw=None, draws=run.solution.draws if run.saved else run.solution.law.low
            )
            estimate: Estimate = solution.as_returns(own, None, (len(task.starts),))._stored
            estimates.append(estimate)
            coarse.append(run.saved.value[-1, 1] if run.saved else estimate.draws)
    return Parts(task.problem.parts, tuple(estimates), np.array(coarse).swapaxes(0, 1))
