"""The tails of `V(t, X_t)` that ordinary outer paths are too few to meet.

A value is rare where a path is on its way to a rare outcome of the return. So the outer paths are steered along the
routes to those outcomes, which `solvers/monte_carlo/steering/` finds, and a grid values the states that they reach.
"""

import dataclasses
from operator import itemgetter
from typing import Any

import numpy as np
from jaxtyping import Float

from sdeprob.accuracy.solving import Outcome
from sdeprob.analysis.future_values.remaining import OuterStates, observe_outer_state
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.statistics import measured_tails
from sdeprob.problem.problem import FullProblem
from sdeprob.simulation.engine import Simulation
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.steering.outcomes import SIGNS, tail_of_returns
from sdeprob.solvers.monte_carlo.steering.paths import PathEnds, batches, new_numbers
from sdeprob.solvers.monte_carlo.steering.sampler import TailSampler, WeightedPaths
from sdeprob.solvers.monte_carlo.steering.splicing import Tail


@dataclasses.dataclass(frozen=True)
class SteeredStates:
    """Where some steered outer paths are on each date, at both levels, and their weights."""

    fine: list[OuterStates]
    coarse: list[OuterStates]
    weights: Float[np.ndarray, " path"]

    def tails(
        self, problem: FullProblem, fine_values: np.ndarray, coarse_values: np.ndarray, body: QuantileFunction
    ) -> list[Tail]:
        """Returns the tails of these values of its states on one date, beside the law of as many ordinary paths."""

        def ends(values: np.ndarray) -> PathEnds:
            return PathEnds(values, values, np.zeros(len(values), int), np.zeros(len(values)))

        paths = WeightedPaths(ends(fine_values), ends(coarse_values), self.weights)
        tails = (tail_of_returns(problem, paths, body, sign, len(self.weights)) for sign in SIGNS)
        return [tail for tail in tails if tail is not None]


def sampler_for(pilot: Outcome, budget: float) -> TailSampler | None:
    """Returns the sampler of the return's rare outcomes, if the pilot run has found that they matter."""
    if not measured_tails(pilot.solution.sample):
        return None
    return MonteCarlo().path_estimator(pilot.task).rare_outcomes(pilot.sizes.until, budget).sampler(0).fit()


def steered_states(sampler: TailSampler, ordinary: Simulation, count: int) -> SteeredStates:
    """Returns so many steered paths, with the time grid and the save times of the ordinary outer paths."""
    paths = sampler.search.paths
    simulation = paths.simulation_on(ordinary.grid, ordinary.save_pairs)
    pieces: list[Any] = []
    for part in batches(count, paths.size):
        normals, weights = sampler.shuffled_draws(part)
        arguments = (observe_outer_state, sampler.search.start[None], normals, new_numbers(sampler.rng, part))
        fine, coarse = (paths.run(simulation.at_level(level), *arguments, itemgetter(0)) for level in (0, 1))
        pieces.append((*fine, *coarse, weights))
    fine_flat, fine_alive, coarse_flat, coarse_alive, weights = (
        np.concatenate(field, -1) for field in zip(*pieces, strict=True)
    )
    return SteeredStates(_by_date(fine_flat, fine_alive), _by_date(coarse_flat, coarse_alive), weights)


def _by_date(flat: Float[np.ndarray, "date d path"], is_alive: np.ndarray) -> list[OuterStates]:
    """Returns the states on each date. A path that steering has made unstable counts as ended."""
    is_valued = is_alive & np.isfinite(flat).all(1)
    return [OuterStates(states.T, flags) for states, flags in zip(flat, is_valued, strict=True)]
