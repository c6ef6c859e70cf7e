"""How much of the return's spread is due to uncertain parameters."""

from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array, divide
from sdeprob.errors import SolverError
from sdeprob.laws.estimate import ConditionalLaws
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.noise import NoiseSource, Sharing
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.return_sampler import ReturnSampler

_DRAWS = 1000
_PATHS = 1024
_CELLS = 128
_SECONDS = 3.0  # nominal; with many starts or costly paths, there are fewer draws


def by_draw(
    simulation: Simulation, starts: np.ndarray, scheme: Scheme, steps: int, returns: np.ndarray
) -> ConditionalLaws:
    """Draw `i` of the parameters is that of path `i` of `returns`."""
    # Two paths with the same parameters and independent noise covary by the variance of the conditional mean.
    problem = simulation.problem
    noise = simulation.noise
    other = Sharing(noise.key, np.uint32(1), np.uint32(2**32 - 1), np.uint32(0x9E3779B1))
    independent = simulation._replace(noise=noise._replace(key=~noise.key, sharing=other))
    again = ReturnSampler(independent, scheme).returns(starts, range(returns.shape[-1]))
    first, second = (array - array[:, :1] for array in (returns, again))
    share = 1 - divide((first - second).var(-1), first.var(-1) + second.var(-1), 1.0)

    each = len(starts) * (steps * step_seconds(problem, scheme) + 2e-7)
    count = min(int(np.clip(_SECONDS / each / _PATHS, 4, _DRAWS)) // 4 * 4, returns.shape[-1])
    paths = _PATHS if count > 4 else _CELLS
    grouped = simulation._replace(noise=noise._replace(sharing=Sharing(noise.key, np.uint32(paths), np.uint32(paths))))
    given = ReturnSampler(grouped, scheme).returns(starts, range(count * paths)).reshape(len(starts), count, paths)
    if not (np.isfinite(given).all() and np.isfinite(again).all()):
        raise SolverError("Paths became NaN or infinite for some draws of the parameters: narrow them, or raise steps.")
    drawn = map_paths(PathMap(_parameters, problem, noise._replace(bridge=None, stress=None), (), count))
    params = {name: np.repeat(np.moveaxis(values, -1, 0)[None], len(starts), 0) for name, values in drawn.items()}
    return ConditionalLaws(
        params, np.sort(given).reshape(len(starts), count, _CELLS, -1).mean(-1), np.clip(share, 0, 1)
    )


def _parameters(problem: FullProblem, noise: NoiseSource, own: Any, index: Array, loops: Loops) -> dict[str, Array]:
    return noise.parameters(problem, index)
