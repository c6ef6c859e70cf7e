"""The base class of the policies that the library makes. They take batches of states, and can be plotted."""

import abc
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike
from sdeprob.laws.axes import finished, literal, panels
from sdeprob.problem.binding import Feedback
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINTS = 401  # at which a policy of one component is plotted
_MAP_POINTS = 121  # along each side of the map of a policy of several components
_PLOT_MARGIN = 0.01  # the share of the region that is left out at each end, since on a boundary any action may do
_MOST_NAMES = 6  # of components, that a policy lists when it is printed
_MOST_PANELS = 3  # a plot has one for each entry of the action, up to this many


class View(eqx.Module):
    """The states and times for which a policy is meant. Its states are flat, and end with any running extremes.

    Attributes:
        layout: The form of the states that the policy is called with.
        centre: The state that gives a plot the values of the components that are not on its axes.
        region: The lower and the upper corner of the box to plot.
        t0: The time at which the policy is read by default.
        end: The last time to plot, for a stopping rule.
    """

    layout: Layout = eqx.field(static=True)
    centre: Float[Array, " d"]
    region: Float[Array, "2 d"]
    t0: Array
    end: Array | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each component, and then of each running extreme."""
        return self.layout.names + self.layout.tracked


class Policy(Feedback):
    """A function from a state to an action. It serves as the `policy` of a model."""

    view: View

    @abc.abstractmethod
    def _act(self, point: Point) -> Array:
        """Returns the action at one point, whose `x` ends with any running extremes."""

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
            components = jnp.moveaxis(states, -1, 0)
            extremes = [tracked[name] for name in self._tracked]
            states = jnp.stack(jnp.broadcast_arrays(*components, *extremes), -1)
        return self._act_on_batch(states, t, accrued, discount)

    def __repr__(self) -> str:
        names = self.view.names
        inputs = ", ".join(names) if len(names) <= _MOST_NAMES else f"{len(names)} components"
        return f"<{type(self).__name__} of {inputs}>"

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
        names = self.view.names
        coordinates, states = _states_to_plot(self.view)
        actions = np.reshape(self._act_on_batch(states, t, accrued, discount), (*states.shape[:-1], -1))
        entries = actions.shape[-1]
        columns = min(entries, _MOST_PANELS)
        figure_inches = (1.3 + 4 * columns, 3.5)
        axes = panels(ax, 1, columns, figure_inches)
        for index, panel in enumerate(axes):
            action_name = "action" if entries == 1 else f"action[{index}]"
            if len(coordinates) == 1:
                panel.set(xlabel=literal(names[0]), ylabel=action_name)
                panel.plot(coordinates[0], actions[..., index], label=literal(label))
            else:
                panel.set(xlabel=literal(names[0]), ylabel=literal(names[1]))
                image = panel.pcolormesh(*coordinates, actions[..., index], cmap="coolwarm", rasterized=True)
                panel.figure.colorbar(image, label=literal(action_name, label))
        return finished(axes[0])

    def _act_on_batch(
        self, states: Float[Array, "*batch d"], t: ArrayLike | None, accrued: ArrayLike, discount: ArrayLike
    ) -> Array:
        """Returns the actions at flat states, whose batch axes are broadcast against the other three arguments."""
        if t is None:
            t = self.view.t0
        batch = np.broadcast_shapes(states.shape[:-1], np.shape(t), np.shape(accrued), np.shape(discount))
        t, accrued, discount = (jnp.broadcast_to(jnp.asarray(part, float), batch) for part in (t, accrued, discount))
        # A traced index cannot look into a NumPy array, so the policy's tables become JAX's arrays.
        policy = jax.tree.map(lambda leaf: jnp.asarray(leaf) if eqx.is_array(leaf) else leaf, self)
        states = jnp.broadcast_to(states, (*batch, states.shape[-1]))
        act = type(self)._act
        for _ in batch:
            act = eqx.filter_vmap(act, in_axes=(None, 0))
        return act(policy, Point(t, states, accrued, discount))


def _states_to_plot(view: View) -> tuple[Float[Array, "axis point"], Float[np.ndarray, "*mesh d"]]:
    """Returns the coordinates along the first one or two components, and the states on the mesh that they span."""
    points = _CURVE_POINTS if len(view.names) == 1 else _MAP_POINTS
    shares = np.linspace(_PLOT_MARGIN, 1 - _PLOT_MARGIN, points)
    lows = view.region[0, :2, None]
    widths = np.ptp(view.region, axis=0)[:2, None]
    coordinates = lows + widths * shares
    mesh = np.stack(np.meshgrid(*coordinates), -1)
    states = np.tile(view.centre, (*mesh.shape[:-1], 1))
    states[..., :2] = mesh
    return coordinates, states
