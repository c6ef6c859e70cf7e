"""What a particle flow shows of its work."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np

from sdeprob.laws import export
from sdeprob.laws.axes import finished, literal, next_colour, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_STATES = 5
_MOST_PARTICLES = 256
_MOST_LINES = 32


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

    def plot(self, state: int = 0, *, ax: Any = None, label: str | None = None) -> "Figure":
        """The paths of some particles at one of `states`, and the change in each iteration."""
        from matplotlib.ticker import MaxNLocator

        left, *right = panels(ax, 1, 2, (9, 3.3), sharex=True)
        shown = self.snapshots[:, state, _ranks(self.snapshots.shape[-1], _MOST_LINES)]
        colour = next_colour(left)
        left.plot(shown, color=colour, linewidth=0.7)[0].set_label(literal(label))
        left.set(
            xlabel="iteration", ylabel=f"particles at state {', '.join(f'{x:.3g}' for x in self.states[state, :3])}"
        )
        left.xaxis.set_major_locator(MaxNLocator(integer=True))
        for axes in right:
            axes.semilogy(np.arange(len(self.changes)) + 1, np.maximum(self.changes, 1e-16), ".-", color=colour)
            axes.set(xlabel="iteration", ylabel="change, as a share of the spread")
        return finished(left)

    def to_arviz(self) -> Any:
        """The `snapshots` as one chain of `returns`, along `iteration` and `state`. A draw is one particle."""
        coords: dict[str, Any] = {"iteration": np.arange(len(self.snapshots)), "state": np.arange(len(self.states))}
        coords |= {"change": ("iteration", np.r_[np.nan, self.changes])}
        coords |= {f"x[{at}]": ("state", one) for at, one in enumerate(self.states.T)}
        origin = export.STRATIFIED | {"draws": "A flow's particles, of equal mass. They interact, and are not sampled."}
        return export.posterior(
            {"returns": (["iteration", "state"], np.moveaxis(self.snapshots, -1, 0))}, coords, {}, origin
        )

    def _stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {}, {name: array for name, array in vars(self).items() if array is not None}

    @classmethod
    def _restored(cls, described: dict[str, Any], arrays: dict[str, np.ndarray]) -> "FlowHistory":
        return cls(**arrays)

    def __repr__(self) -> str:
        return f"FlowHistory({len(self.changes)} iterations, last change {self.changes[-1]:.2g})"


class Recorder:
    """Measures and keeps each iteration. `weights` turn a distance at each node into a share of the spread."""

    def __init__(self, points: np.ndarray, weights: np.ndarray, starts: np.ndarray, particles: np.ndarray):
        chosen = starts[_ranks(len(starts), _MOST_STATES), None]
        self.shown = np.unique((abs(points - chosen) / np.ptp(points, axis=0)).sum(-1).argmin(-1))
        self._states = points[self.shown]
        self._weights = weights
        self._last = particles
        self._kept = np.ix_(self.shown, _ranks(particles.shape[-1], _MOST_PARTICLES))
        self._snapshots = [particles[self._kept]]
        self._changes = list[float]()
        self._energies = list[np.ndarray]()

    def distance(self, one: np.ndarray, other: np.ndarray) -> float:
        return float(self._weights @ abs(one - other).mean(-1))

    def add(self, particles: np.ndarray, energies: np.ndarray | None = None) -> None:
        self._snapshots.append(particles[self._kept])
        self._changes.append(self.distance(particles, self._last))
        self._energies += [] if energies is None else [energies[self.shown]]
        self._last = particles

    def history(self) -> FlowHistory:
        energies = np.array(self._energies) if self._energies else None
        return FlowHistory(self._states, np.array(self._snapshots), np.array(self._changes), energies)


def _ranks(count: int, most: int) -> np.ndarray:
    return np.unique(((np.arange(most) + 0.5) * count / most).astype(int))
