"""Policies that the library makes: they take batches, and can be plotted."""

import abc
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.laws.axes import finished, literal, panels
from sdeprob.problem.binding import Feedback
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class View(eqx.Module):
    """Where a policy is meant to be used. Its states are flat, and end with any running extremes."""

    layout: Layout = eqx.field(static=True)
    centre: Array
    region: Array  # [side, component]
    t0: Array
    end: Array = None  # of the times to show, for a stopping rule


class Policy(Feedback):
    """A function from a state to an action. It serves as the `policy` of a model."""

    view: View

    @abc.abstractmethod
    def _act(self, point: Point) -> Array: ...

    @property
    def _tracked(self) -> tuple[str, ...]:
        return self.view.layout.tracked

    def __call__(self, x: Any, t: Any = None, accrued: Any = 0.0, discount: Any = 1.0, **tracked: Any) -> Array:
        """The action at `x`, which has the state's form with any leading batch axes. `t` defaults to `t0`.

        If the model has a `track`, give the value of each by its name.
        """
        if set(tracked) != set(self._tracked):
            raise ValueError(f"This policy takes the running extremes {list(self._tracked)}; got {list(tracked)}.")
        states = self.view.layout.flatten_batch("x", x)
        if tracked:
            parts = jnp.broadcast_arrays(*jnp.moveaxis(states, -1, 0), *(tracked[name] for name in self._tracked))
            states = jnp.stack(parts, -1)
        return self._at(states, self.view.t0 if t is None else t, accrued, discount)

    def plot(
        self,
        t: float | None = None,
        accrued: float = 0.0,
        discount: float = 1.0,
        *,
        ax: Any = None,
        label: str | None = None,
    ) -> "Figure":
        """The action against the state: a curve, or a map over the first two components with the rest at `x0`."""
        view = self.view
        names = self.view.layout.names + self._tracked
        inside = np.linspace(0.01, 0.99, 401 if len(names) == 1 else 121)  # on a boundary any action may do
        axes = view.region[0, :2, None] + np.ptp(view.region, axis=0)[:2, None] * inside
        mesh = np.stack(np.meshgrid(*axes), -1)
        states = np.tile(view.centre, (*mesh.shape[:-1], 1))
        states[..., :2] = mesh
        actions = np.reshape(self._at(states, view.t0 if t is None else t, accrued, discount), (*mesh.shape[:-1], -1))
        count = min(actions.shape[-1], 3)
        drawn = panels(ax, 1, count, (1.3 + 4 * count, 3.5))
        for index, panel in enumerate(drawn):
            name = "action" if actions.shape[-1] == 1 else f"action[{index}]"
            panel.set(xlabel=literal(names[0]), ylabel=name if len(axes) == 1 else literal(names[1]))
            if len(axes) == 1:
                panel.plot(axes[0], actions[..., index], label=literal(label))
            else:
                image = panel.pcolormesh(*axes, actions[..., index], cmap="coolwarm", rasterized=True)
                panel.figure.colorbar(image, label=literal(name, label))
        return finished(drawn[0])

    def _at(self, states: Array, *rest: Any) -> Array:
        shape = np.broadcast_shapes(states.shape[:-1], *map(np.shape, rest))
        t, accrued, discount = (jnp.broadcast_to(jnp.asarray(part, float), shape) for part in rest)
        act = type(self)._act
        policy = jax.tree.map(lambda leaf: jnp.asarray(leaf) if eqx.is_array(leaf) else leaf, self)
        for _ in shape:
            act = eqx.filter_vmap(act, in_axes=(None, 0))
        return act(policy, Point(t, jnp.broadcast_to(states, (*shape, states.shape[-1])), accrued, discount))
