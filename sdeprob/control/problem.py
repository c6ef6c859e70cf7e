"""A controlled problem on a mesh: one Markov chain for each way of giving every node an action.

The model is traced once, under a policy that looks its action up in a table whose arrays are left open. Trying another
policy then only supplies other arrays, and compiles nothing.
"""

import math
from dataclasses import dataclass, field

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from sdeprob._runtime.arrays import Array
from sdeprob.control.action_set import ActionSet
from sdeprob.control.interpolation import nearest
from sdeprob.errors import ModelError
from sdeprob.pde.chain import Chain, build_chain
from sdeprob.pde.dates import DateMap
from sdeprob.pde.marching import Grid
from sdeprob.pde.mesh import Mesh
from sdeprob.pde.time_steps import instants_among
from sdeprob.problem.build import build_problem
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.policy import Override
from sdeprob.problem.priors import Open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline
from sdeprob.problem.tracing import Point

# These name the open arrays. No parameter of a model can have such a name.
_TABLE_NAME = "<codes>"
_AXIS_NAME = "<axis {}>"


class _NearestNodePolicy(eqx.Module):
    """Takes the action of the nearest node. Its arrays are supplied later, by `ControlledDynamics.under`.

    Attributes:
        axes: The nodes along each axis of the state.
        table: For each node, an interval's code, or a one-hot vector over the listed actions.
    """

    action_set: ActionSet
    axes: tuple[Open, ...]
    table: Open

    def __call__(self, model: Declaration, point: Point) -> Array:
        entry = _at_nearest_node([axis.typical for axis in self.axes], self.table.typical, point.flat)
        if self.action_set.is_listed:
            # The table holds floats, so a product with the one-hot vector selects the action.
            return jnp.tensordot(entry, self.action_set.listed, 1)
        return self.action_set.action(entry, point)


# The grid averages a coefficient over each cell if it may be discontinuous, which would mix the actions of nearby
# nodes. A function with a derivative of its own is not taken to be discontinuous.
@jax.custom_jvp
def _at_nearest_node(axes: list[Array], table: Float[Array, "*node entry"], x: Array) -> Float[Array, " entry"]:
    """Returns the table's entry for the node that is nearest to the state `x`."""
    return table[tuple(map(nearest, axes, x))]


@_at_nearest_node.defjvp
def _zero_derivative(primals: tuple[list[Array], Array, Array], _tangents: object) -> tuple[Array, Array]:
    """Returns the look-up's value, and its tangent, which is 0 since it is constant around each node."""
    axes, table, x = primals
    return _at_nearest_node(axes, table, x), jnp.zeros(table.shape[-1])


@dataclass(frozen=True)
class ControlledDynamics:
    """A problem whose actions are still to be given, as a table over any mesh of this `shape`."""

    problem: FullProblem
    action_set: ActionSet
    shape: tuple[int, ...]

    @classmethod
    def of(cls, model: Declaration, action_set: ActionSet, shape: tuple[int, ...]) -> "ControlledDynamics":
        """Traces the model under a policy whose table and nodes are left open."""
        axes = tuple(Open(np.arange(size, dtype=float), _AXIS_NAME.format(axis)) for axis, size in enumerate(shape))
        table = Open(np.zeros((*shape, action_set.choice_size)), _TABLE_NAME)
        problem = build_problem(model, Override(_NearestNodePolicy(action_set, axes, table)))
        # The conversion to Itô's form needs the slope of the diffusion, and so that of the policy, which this table
        # hides.
        if problem.is_stratonovich and problem.noise and reads_action(problem.noise, _TABLE_NAME):
            raise ModelError("diffusion names action, so the best policy needs calculus='ito': convert the drift.")
        return cls(problem, action_set, shape)

    @property
    def is_changing(self) -> bool:
        """Whether any coefficient that acts between the dates depends on time."""
        return self.problem.between_dates().reads("t")

    @property
    def acts_on_dates(self) -> bool:
        """Whether the action can change what happens on a date."""
        return reads_action((self.problem.dated, self.problem.absorbers, self.problem.reflectors), _TABLE_NAME)

    def under(self, codes: Float[np.ndarray, "*node code"], mesh: Mesh | None = None) -> FullProblem:
        """Returns the problem under a code for each node of the mesh. One code for all states needs no mesh."""
        entries = self.action_set.one_hot(codes) if self.action_set.is_listed else codes
        by_node = np.broadcast_to(entries, (math.prod(self.shape), entries.shape[-1]))
        arrays = {_TABLE_NAME: by_node.reshape(*self.shape, -1)}
        if mesh is not None:
            arrays |= {_AXIS_NAME.format(axis): nodes for axis, nodes in enumerate(mesh.axes)}
        return self.problem.given(arrays)


@dataclass(frozen=True)
class ControlProblem:
    """Controlled dynamics, with the mesh and the time steps on which they are solved.

    Attributes:
        is_cut: Marks the edges of the mesh that the true state can pass.
        times: The ends of the time steps, or `t0` alone for a stationary problem.
        timeline: The problem's breakpoints, which are all among `times`.
        margin: The distance that an interval's codes keep from 0 and 1, where a coefficient such as `log` is infinite.
        sense: It is 1 if the return is a reward, and -1 if it is a cost.
    """

    dynamics: ControlledDynamics
    mesh: Mesh
    is_cut: Bool[np.ndarray, "2 d"]
    times: Float[np.ndarray, " time"]
    timeline: Timeline | None
    margin: float
    sense: float

    @property
    def is_stationary(self) -> bool:
        return len(self.times) == 1

    @property
    def is_instant(self) -> Bool[np.ndarray, " step"]:
        """For each step, whether it is an instant: a very short step that ends on a date or a switch."""
        return instants_among(self.times, self.timeline)

    def chain(self, codes: Float[np.ndarray, "node code"], t: float, *, monotone: bool = True) -> Chain:
        """Returns the Markov chain at time `t`, when each node takes the action of its code."""
        return build_chain(self.dynamics.under(codes, self.mesh), self.mesh, t, self.is_cut, monotone=monotone)

    def date_map(self, codes: Float[np.ndarray, "node code"], t: float, *, monotone: bool = True) -> DateMap | None:
        """Returns what the instant that ends at `t` does under these actions, or `None` if it does nothing."""
        grid = Grid(self.dynamics.under(codes, self.mesh), self.mesh, self.is_cut, self.times, self.timeline)
        return grid.date_map(t, monotone=monotone)

    def allowed(self, codes: np.ndarray) -> np.ndarray:
        """Returns the codes, with those of an interval clipped to keep the margin from its ends."""
        if self.dynamics.action_set.is_listed:
            return codes
        return np.clip(codes, self.margin, 1 - self.margin)

    def grid(self, codes: Float[np.ndarray, "step node code"]) -> Grid:
        """Returns the uncontrolled problem on this grid that results from following a policy.

        The policy has a table of codes for each step. `_PolicyGrid` uses each for its own step, and the last one for
        what is paid at the end.
        """
        problem = self.dynamics.under(codes[-1], self.mesh)
        return _PolicyGrid(problem, self.mesh, self.is_cut, self.times, self.timeline, control=self, codes=codes)


@dataclass(frozen=True, kw_only=True)
class _PolicyGrid(Grid):
    """A grid whose actions change from step to step. Its chains are always monotone, as in policy iteration."""

    control: ControlProblem
    codes: Float[np.ndarray, "step node code"]
    _chain_by_step: dict[int, Chain] = field(default_factory=dict, init=False)
    _map_by_date: dict[float, DateMap | None] = field(default_factory=dict, init=False)

    def chain(self, t: float, *, monotone: bool = True) -> Chain:
        """Returns the chain of the step that begins at `t`, or of the last step if `t` is the end."""
        step = min(int(np.searchsorted(self.times, t)), len(self.codes) - 1)
        if step not in self._chain_by_step:
            self._chain_by_step[step] = self.control.chain(self.codes[step], self.just_after(self.times[step]))
        return self._chain_by_step[step]

    def date_map(self, t: float, *, monotone: bool = True) -> DateMap | None:
        """Returns what the instant that ends at `t` does, under the actions of that instant."""
        if t not in self._map_by_date:
            step = np.searchsorted(self.times, t) - 1
            self._map_by_date[t] = self.control.date_map(self.codes[step], t)
        return self._map_by_date[t]


def reads_action(coefficients: object, name: str) -> bool:
    """Returns whether any coefficient in a pytree reads the action, which shows as an open array of this name."""
    leaves = jax.tree.leaves(coefficients, is_leaf=lambda node: isinstance(node, Open))
    return any(isinstance(leaf, Open) and leaf.name == name for leaf in leaves)
