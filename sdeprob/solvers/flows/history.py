"""What a particle flow shows of its work: `FlowHistory`, and the recorder that collects one in the transitions form."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from sdeprob.laws import export
from sdeprob.laws.axes import AxesLike, finished, literal, next_colour, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN_PARTICLES = 256  # in a snapshot at one state
_MOST_SHOWN_STATES = 5
_MOST_PLOTTED_PARTICLES = 32
_LEAST_PLOTTED_CHANGE = 1e-16  # since a logarithmic axis cannot show 0


class FlowHistory(eqx.Module):
    """`returns.diagnostics` of `JKO`, `SVGD` and `Langevin`. Where time matters, iterations run backwards in it.

    Attributes:
        states: One flat state in each row: nodes of the grid near the starts.
        snapshots: `[iteration, state, particle]`, from the initial particles on; at most 256 of them, by rank.
        changes: For each later iteration, how far particles moved, as a share of the return's spread.
        energies: For `JKO`, `[iteration, state, 2]`: the energy before its step, and after it.
    """

    states: np.ndarray
    snapshots: np.ndarray
    changes: np.ndarray
    energies: np.ndarray | None = None

    def plot(self, state: int = 0, *, ax: AxesLike = None, label: str | None = None) -> "Figure":
        """Draws the paths of some particles at one of `states`, and beside them the change in each iteration."""
        from matplotlib.ticker import MaxNLocator

        particle_axes, *other_axes = panels(ax, 1, 2, (9, 3.3), sharex=True)
        colour = next_colour(particle_axes)
        ranks = _spread_indices(self.snapshots.shape[-1], _MOST_PLOTTED_PARTICLES)
        lines = particle_axes.plot(self.snapshots[:, state, ranks], color=colour, linewidth=0.7)
        lines[0].set_label(literal(label))
        components = ", ".join(f"{x:.3g}" for x in self.states[state, :3])
        particle_axes.set(xlabel="iteration", ylabel=f"particles at state {components}")
        particle_axes.xaxis.set_major_locator(MaxNLocator(integer=True))

        for change_axes in other_axes:  # there are none if the user gave a single axes
            iterations = np.arange(len(self.changes)) + 1
            change_axes.semilogy(iterations, np.maximum(self.changes, _LEAST_PLOTTED_CHANGE), ".-", color=colour)
            change_axes.set(xlabel="iteration", ylabel="change, as a share of the spread")
        return finished(particle_axes)

    def to_arviz(self) -> Any:
        """Returns the `snapshots` as one chain of `returns`, along `iteration` and `state`. A draw is one particle."""
        coords: dict[str, Any] = {
            "iteration": np.arange(len(self.snapshots)),
            "state": np.arange(len(self.states)),
            "change": ("iteration", np.r_[np.nan, self.changes]),
        }
        for index, component in enumerate(self.states.T):
            coords[f"x[{index}]"] = ("state", component)
        draws = np.moveaxis(self.snapshots, -1, 0)
        origin = export.STRATIFIED | {"draws": "A flow's particles, of equal mass. They interact, and are not sampled."}
        return export.posterior({"returns": (["iteration", "state"], draws)}, coords, {}, origin)

    def _stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns what a file keeps of it: no entries for the header, and its arrays by name."""
        return {}, {name: array for name, array in vars(self).items() if array is not None}

    @classmethod
    def _restored(cls, described: dict[str, Any], arrays: dict[str, np.ndarray]) -> "FlowHistory":
        """Returns the history from what `_stored` gave."""
        return cls(**arrays)

    def __repr__(self) -> str:
        return f"FlowHistory({len(self.changes)} iterations, last change {self.changes[-1]:.2g})"


class HistoryRecorder:
    """Measures how far each iteration moves the particles, and keeps some of them at the nodes nearest to a few starts.

    Args:
        points: The nodes.
        weights: They turn a distance between laws at each node into one share of the return's spread.
        particles: The first particles.

    Attributes:
        shown_nodes: The indices of the nodes that the history shows.
    """

    def __init__(
        self,
        points: Float[np.ndarray, "node d"],
        weights: Float[np.ndarray, " node"],
        starts: Float[np.ndarray, "start d"],
        particles: Float[np.ndarray, "node particle"],
    ):
        shown_starts = starts[_spread_indices(len(starts), _MOST_SHOWN_STATES)]
        # These are `[start, node]`. Each component counts as a share of its range, so that units do not matter.
        distances = (np.abs(points - shown_starts[:, None]) / np.ptp(points, axis=0)).sum(-1)
        self.shown_nodes = np.unique(distances.argmin(-1))
        self._shown_entries = np.ix_(self.shown_nodes, _spread_indices(particles.shape[-1], MOST_SHOWN_PARTICLES))
        self._states = points[self.shown_nodes]
        self._weights = weights
        self._last_particles = particles
        self._snapshots = [particles[self._shown_entries]]
        self._changes: list[float] = []
        self._energies: list[np.ndarray] = []

    def distance(self, first: Float[np.ndarray, "node particle"], second: Float[np.ndarray, "node particle"]) -> float:
        """Returns the weighted sum over the nodes of W₁ between two sets of sorted particles."""
        return self.average(np.abs(first - second).mean(-1))

    def average(self, distances: Float[np.ndarray, " node"]) -> float:
        """Returns a distance at each node as one share of the return's spread."""
        return float(self._weights @ distances)

    def add(
        self, particles: Float[np.ndarray, "node particle"], energies: Float[np.ndarray, "shown 2"] | None = None
    ) -> None:
        """Records the particles after an iteration, with any energies at the shown nodes before and after it."""
        self._snapshots.append(particles[self._shown_entries])
        self._changes.append(self.distance(particles, self._last_particles))
        if energies is not None:
            self._energies.append(energies)
        self._last_particles = particles

    def history(self) -> FlowHistory:
        """Returns all that has been recorded so far."""
        energies = np.array(self._energies) if self._energies else None
        return FlowHistory(self._states, np.array(self._snapshots), np.array(self._changes), energies)


def _spread_indices(count: int, most: int) -> Int[np.ndarray, " index"]:
    """Returns at most `most` of the indices below `count`, evenly spread."""
    return np.unique(((np.arange(most) + 0.5) * count / most).astype(int))
