"""Categorical dynamic programming: each state's law is a vector of masses on one fixed set of atoms.

A backup mixes the laws of the next states, moves each atom `z` to `r + γz`, and projects the result back onto the
atoms. All of that is linear in the masses, so it is two sparse products.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from sdeprob._runtime.arrays import increasing_pair
from sdeprob.accuracy.built_in import BuiltIn
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost
from sdeprob.accuracy.sizes import Size, Sizes, size, sizes_of
from sdeprob.accuracy.solution import Task
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.pde.ranges import Range
from sdeprob.problem.finite import FiniteProblem
from sdeprob.solvers.chains.estimator import USUAL_LIFETIMES, ChainEstimator, ChainSolution, start_states
from sdeprob.solvers.chains.outcomes import (
    FEWEST_OUTCOMES,
    MOST_OUTCOMES,
    count_random_rewards,
    lifetime,
    reward_outcomes,
)
from sdeprob.solvers.iteration import fixed_point

_SETTLED = 1e-9  # the distance from the fixed point at which backups stop, as a sum over one state's masses

_Masses = Float[np.ndarray, "state atom"]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CategoricalDP(BuiltIn):
    """Keeps each law on evenly spaced atoms, and splits each backed-up atom between its two neighbours.

    So it finds the fixed point of `G(x) = R(x) + γ G(X')`, projected onto the atoms. Choose it as the baseline for
    `SketchDP` on a `MarkovChain`. Its error falls as one over the atoms, and its cost grows at least in proportion.

    Args:
        atoms: The number of atoms.
        support: The lowest and the highest of them. By default they cover the returns.
    """

    atoms: int | None = size(256, order=1, least=2)
    support: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(increasing_pair, "support")

    def estimator(self, task: Task) -> Estimator | None:
        """Returns its estimator for a Markov chain, or `None` for an SDE."""
        if not task.is_chain:
            return None
        return ChainEstimator(self, task, _CategoricalMethod(task, list(sizes_of(self).values()), self.support))


class _CategoricalMethod(NamedTuple):
    """The `ChainMethod` of `CategoricalDP`. It has that solver's one size, `atoms`, and its argument `support`."""

    task: Task
    sizes: list[Size]
    support: tuple[float, float] | None

    def prepare(self, span: Range) -> Range:
        """Returns the range as it is, since the atoms are evenly spaced."""
        return span

    def cost(self, sizes: Sizes) -> Cost:
        """Returns the time and the memory of one solve. The coefficients are empirical."""
        problem = self.task.problem
        outcomes = problem.size + count_random_rewards(problem) * min(sizes.atoms, MOST_OUTCOMES)
        entries = 2 * sizes.atoms * outcomes  # of the projection, in which each landing goes to two atoms
        backup_seconds = 2e-5 + 1e-9 * (entries + sizes.atoms * problem.transition.nnz)
        return Cost(1e-7 * entries + USUAL_LIFETIMES * lifetime(problem) * backup_seconds, 60 * entries)

    def solve(self, sizes: Sizes, span: Range) -> ChainSolution:
        """Repeats the projected backup, from uniform laws, until it settles."""
        problem = self.task.problem
        low, high = self.support or (span.low, span.high)
        atoms = np.linspace(low, high, sizes.atoms)
        projection = _projection(problem, atoms)

        def backup(masses: _Masses) -> _Masses:
            at_next_state = np.c_[problem.transition @ masses, problem.ending]
            return (projection @ at_next_state.ravel()).reshape(masses.shape)

        uniform = np.full((problem.size, len(atoms)), 1 / len(atoms))
        # A backup is one step of the chain, which is this share of a lifetime.
        masses, _ = fixed_point(backup, uniform, _largest_change, _SETTLED, 1 / lifetime(problem))

        at_starts = masses[start_states(self.task)]
        # Each atom is a cell whose two ends are equal. Dividing by the total makes the last level exactly 1.
        levels = np.pad(np.cumsum(at_starts, -1), ((0, 0), (1, 0)))
        places = np.broadcast_to(atoms, at_starts.shape)
        return ChainSolution(QuantileFunction(levels / levels[:, -1:], places, places), at_starts @ atoms)


def _projection(problem: FiniteProblem, atoms: Float[np.ndarray, " atom"]) -> sparse.csr_array:
    """Returns the matrix that takes the law of `G(X')` to that of `R(x) + γ G(X')` on the atoms, for every state `x`.

    Its rows are `[state, atom]`, flattened. So are its columns, except that each state has one more, for the chance
    that the path ends, after which the return is 0.
    """
    count = len(atoms)
    rewards = reward_outcomes(problem, int(np.clip(count, FEWEST_OUTCOMES, MOST_OUTCOMES)))
    # A landing is the return `r + γz`, for an outcome `r` of a reward and an atom `z`. The added 0 is for ending.
    landings = rewards.value[:, None] + problem.factor * np.r_[atoms, 0]

    # Each landing is split between the atoms on either side, so as to keep its mean. One outside them is clipped.
    place = np.clip((landings - atoms[0]) / (atoms[-1] - atoms[0]), 0, 1) * (count - 1)
    atom_below = np.minimum(place.astype(int), count - 2)
    neighbours = np.array([atom_below, atom_below + 1])
    shares = np.array([atom_below + 1 - place, place - atom_below])

    # These arrays have the axes `[neighbour, outcome, landing]`. Entries with the same row and column add up.
    rows = rewards.state[:, None] * count + neighbours
    columns = np.broadcast_to(rewards.state[:, None] * (count + 1) + np.arange(count + 1), rows.shape)
    entries = rewards.chance[:, None] * shares
    shape = (problem.size * count, problem.size * (count + 1))
    return sparse.csr_array((entries.ravel(), (rows.ravel(), columns.ravel())), shape)


def _largest_change(masses: _Masses, before: _Masses) -> float:
    """Returns the sum of the absolute changes in a state's masses, for the state where that is largest."""
    return abs(masses - before).sum(-1).max()
