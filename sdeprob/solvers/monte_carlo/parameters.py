"""How the return depends on uncertain parameters: its law given each of some draws, and their share of its variance."""

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, divide
from sdeprob.errors import SolverError
from sdeprob.laws.estimate import ConditionalLaws
from sdeprob.laws.export import CHAINS
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.backends import map_paths
from sdeprob.simulation.costs import step_seconds
from sdeprob.simulation.engine import Simulation
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.mapping import PathMap
from sdeprob.simulation.noise import NoiseSource, Sharing
from sdeprob.simulation.scheme import Scheme
from sdeprob.solvers.monte_carlo.planning import NO_PERIOD
from sdeprob.solvers.monte_carlo.return_sampler import ReturnSampler

_MOST_DRAWS = 1000  # of the parameters
_FEWEST_PATHS = 1024  # for each draw
_ENOUGH_DRAWS = 500  # past which the time goes to more paths for each
_CELLS = 128  # of each conditional law
_SECONDS = 3.0  # nominal, for all the conditional laws; with many starts or costly paths, there are fewer draws
_PATH_SECONDS = 2e-7  # nominal, for each path beside its steps
_ODD_STRIDE = np.uint32(0x9E3779B1)  # near 2³² over the golden ratio, so that it scatters the paths' numbers


def by_draw(
    simulation: Simulation,
    starts: Float[Array, "start d"],
    scheme: Scheme,
    steps: int,
    returns: Float[np.ndarray, "start path"],
) -> ConditionalLaws:
    """Returns the law of the return given each of some draws of the parameters, from further paths.

    It also returns the parameters' share of the variance. The simulation must draw one set of parameters for each path
    from `noise.key`, as those of `plan_simulation` do. Draw `i` of the parameters is then that of its path `i`.

    Args:
        steps: The steps of a path. They only price the work, which decides how many draws there are.
        returns: Those of the simulation's own paths, which are numbered from 0 with no gap.
    """
    noise = simulation.noise
    paths = returns.shape[-1]

    # The paths are simulated again with the same parameters and with independent noise. `Sharing` keeps the key of the
    # parameters, and `~noise.key` is another key for the noise. That key only scrambles the same Sobol points anew, and
    # two scrambles of them stay related path by path. So the stride also gives each path another point. It is odd so
    # that no two paths get the same number modulo 2³².
    same_parameters = Sharing(noise.key, paths=np.uint32(1), period=NO_PERIOD, stride=_ODD_STRIDE)
    with_other_noise = simulation._replace(noise=noise._replace(key=~noise.key, sharing=same_parameters))
    repeated = ReturnSampler(with_other_noise, scheme).returns(starts, range(paths))
    share = explained_share(returns, repeated)

    # Each draw then gets a group of paths. The groups of one chain have the same noise, so their laws differ by the
    # parameters alone. Each chain has other noise, so that R-hat and MCSE see the error which its draws share.
    path_seconds = len(starts) * (steps * step_seconds(simulation.problem, scheme) + _PATH_SECONDS)
    draws, group_size = _draws_and_paths(paths, _SECONDS / path_seconds)
    in_groups = Sharing(noise.key, paths=np.uint32(group_size), period=np.uint32(CHAINS * group_size))
    grouped = simulation._replace(noise=noise._replace(sharing=in_groups))
    conditional = ReturnSampler(grouped, scheme).returns(starts, range(draws * group_size))
    if not (np.isfinite(conditional).all() and np.isfinite(repeated).all()):
        raise SolverError("Paths became NaN or infinite for some draws of the parameters: narrow them, or raise steps.")

    # The axes become `(start, draw, path)`, and each cell is then the mean of an equal run of the sorted paths.
    ordered = np.sort(conditional.reshape(len(starts), draws, group_size))
    cells = ordered.reshape(len(starts), draws, _CELLS, -1).mean(-1)
    return ConditionalLaws(_parameter_draws(simulation, draws, len(starts)), cells, share, simulation.problem.plates)


def _draws_and_paths(run_paths: int, affordable_paths: float) -> tuple[int, int]:
    """Returns the number of draws, and that of the paths for each, which is a multiple of `_CELLS`.

    The chains together get about as many paths as the run took to meet its tolerance, if those can be afforded.
    """
    wanted = max(min(run_paths / CHAINS, affordable_paths / _ENOUGH_DRAWS), _FEWEST_PATHS)
    paths = 2 ** int(np.log2(wanted))
    draws = int(np.clip(affordable_paths / paths, CHAINS, _MOST_DRAWS))
    draws = min(draws // CHAINS * CHAINS, run_paths)
    return draws, paths if draws > CHAINS else _CELLS


def explained_share(
    first: Float[np.ndarray, "start path"], second: Float[np.ndarray, "start path"]
) -> Float[np.ndarray, " start"]:
    """Returns `Var E[G | θ] / Var G`, from pairs of returns that have the same parameters `θ` and independent noise.

    Such returns covary by the variance of the conditional mean, so the share is `1 - Var(G₁ - G₂) / (Var G₁ + Var G₂)`.
    """
    # Offsets from the first draw make the variance of equal returns exactly 0.
    first = first - first[:, :1]
    second = second - second[:, :1]
    # If the return does not vary at all, the parameters explain none of it.
    unexplained = divide((first - second).var(-1), first.var(-1) + second.var(-1), 1.0)
    return np.clip(1 - unexplained, 0, 1)


def _parameter_draws(simulation: Simulation, draws: int, starts: int) -> dict[str, Array]:
    """Returns the parameters of so many first paths, each with the axes `[start, draw]` before its own."""
    noise = simulation.noise._replace(bridge=None)
    by_name = map_paths(PathMap(_parameters_of_a_path, simulation.problem, noise, (), draws))
    return {name: np.repeat(np.moveaxis(values, -1, 0)[None], starts, 0) for name, values in by_name.items()}


def _parameters_of_a_path(
    problem: FullProblem, noise: NoiseSource, per_path: tuple[()], index: Array, loops: Loops
) -> dict[str, Array]:
    """This is `NoiseSource.parameters` with the signature of a `PathFunction`."""
    return noise.parameters(problem, index)
