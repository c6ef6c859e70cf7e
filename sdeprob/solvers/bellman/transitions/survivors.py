"""The transitions that do not end a path, in the form in which a solver backs a law up through them.

A solver holds only the law given that the first transition does not end the path, less a smooth baseline. Where such a
transition leads, the next one may end the path, with the chance and the law that `EndingLaws` gives. That is drawn
once, and makes a longer transition which has ended. So the solver's own backup needs no change.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, count_below, middle_levels
from sdeprob._runtime.host_or_compiled import in_batches
from sdeprob.pde.transitions import Transitions
from sdeprob.solvers.bellman.basis import ScatteredBasis
from sdeprob.solvers.bellman.generator.standardised import EDGES
from sdeprob.solvers.bellman.smoothing import Smoother
from sdeprob.solvers.bellman.transitions.bases import values_in_float32
from sdeprob.solvers.bellman.transitions.mixture import EndingLaws

_PATHS_AT_ONCE = 2**13
_RARE = 0.2  # the chance of an ending in a transition, over the share that the discount takes
_ROUNDS = 3  # of choosing the baseline's penalty, and solving for it


class Survivors(NamedTuple):
    """Some transitions from each node, with what is known of the endings."""

    basis: ScatteredBasis
    nodes: Float[np.ndarray, "node d"]
    transitions: Transitions
    endings: EndingLaws

    def baseline(self) -> Float[np.ndarray, " function"]:
        """Returns the weights of their mean return `V`, which solves `V = E[gain + factor (ended + goes_on V)(X')]`.

        Endings that are rare where the paths go are left out, since they would add noise and hardly move the body.
        """
        gains, factors, ends = self._by_node(slice(None))
        counts = (factors > 0).sum(1)

        some_ends = ends[factors > 0][:: max(counts.sum() // _PATHS_AT_ONCE, 1)]
        are_rare = self.endings.chances(self.basis(some_ends))[:, -1].mean() > 1 - _RARE * (1 - factors.max())

        def sums(rows: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
            gains, factors, ends = rows
            values = values_in_float32(self.basis, ends.reshape(-1, ends.shape[-1]))
            chances = self.endings.chances(values)
            if are_rare:
                chances = np.broadcast_to(np.eye(chances.shape[1])[-1], chances.shape)
            ended = (chances[:, :-1] * self.endings.means(values)).sum(1).reshape(gains.shape)
            goes_on = (factors * chances[:, -1].reshape(gains.shape)).astype(np.float32)
            later = (goes_on[:, None] @ values.reshape(*gains.shape, -1))[:, 0]
            return ((factors > 0) * gains + factors * ended).sum(1), later

        paid, later = in_batches(sums, (gains, factors, ends), max(_PATHS_AT_ONCE // gains.shape[1], 1))
        paid = paid[:, None] / np.maximum(counts, 1)[:, None]
        later = later / np.maximum(counts, 1)[:, None]
        smoother = Smoother(self.basis, self.basis(self.nodes), 1.0 * counts)
        weights = np.zeros((self.basis.count, 1))
        for _ in range(_ROUNDS):
            penalty = smoother.penalties(paid + later @ weights)
            matrix = np.eye(self.basis.count) - smoother.fit(later, penalty)
            weights = np.linalg.solve(matrix, smoother.fit(paid, penalty))
        return weights[:, 0]

    def for_a_solver(self, rows: np.ndarray, baseline: Float[np.ndarray, " function"], count: int) -> Transitions:
        """Returns so many transitions from each of these nodes, of the return less the baseline.

        Each path that goes on serves several of them, at other levels.
        """
        rng = np.random.default_rng(0)
        gains, factors, ends = self._by_node(rows)
        values = values_in_float32(self.basis, ends.reshape(-1, ends.shape[-1])).reshape(*gains.shape, -1)
        flat_values = values.reshape(-1, self.basis.count)
        alive_first = np.argsort(factors <= 0, axis=1, stable=True)
        nodes = np.arange(len(gains))[:, None]
        paths = alive_first[nodes, np.arange(count) % (factors > 0).sum(1, keepdims=True)]
        later = (flat_values @ baseline.astype(np.float32)).reshape(gains.shape)[nodes, paths].astype(float)
        chances = self.endings.chances(flat_values).reshape(*gains.shape, -1)[nodes, paths]

        # Sampling is systematic along each row, so that a node has as many endings as their chances add up to.
        totals = np.cumsum(1 - chances[..., -1], 1) + rng.random((len(gains), 1))
        has_ended = np.diff(np.floor(totals), prepend=0) > 0
        cumulative = chances[has_ended][:, :-1].cumsum(1)
        chosen = (cumulative < rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(1)
        ended_values = values[has_ended.nonzero()[0], paths[has_ended]]
        payments = np.zeros(len(chosen))
        for ending in np.unique(chosen).tolist():
            payments[chosen == ending] = _drawn(self.endings.quantiles(ended_values[chosen == ending], ending), rng)
        later[has_ended] = payments

        factors = factors[nodes, paths]
        gains = gains[nodes, paths] + factors * later - self.basis(self.nodes[rows]) @ baseline[:, None]
        unused = np.broadcast_to(0.0, gains.shape)
        levels = rng.permutation(middle_levels(count))
        ends = np.moveaxis(ends[nodes, paths], -1, 0)
        return Transitions(gains, factors * ~has_ended, ends, levels, unused, has_ended - 1, unused)

    def _by_node(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the gains, the factors and the ends of the transitions from these nodes, with the nodes first."""
        transitions = self.transitions
        return transitions.gain[rows], transitions.factor[rows], np.moveaxis(transitions.ends[:, rows], 0, -1)


def _drawn(quantiles: Float[Array, "law level"], rng: np.random.Generator) -> Float[Array, " law"]:
    """Returns one draw from each law, as the middle of a cell between two of its quantiles."""
    cells = count_below(EDGES, rng.random(len(quantiles)), inclusive=True) - 1
    rows = np.arange(len(quantiles))
    return (quantiles[rows, cells] + quantiles[rows, cells + 1]) / 2
