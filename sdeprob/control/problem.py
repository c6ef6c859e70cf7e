"""A controlled problem on a mesh: one Markov chain for each way of giving every node an action."""

import math
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.control.action_set import ActionSet
from sdeprob.control.tables import nearest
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

_CODES = "<codes>"


class _ByNode(eqx.Module):
    """The action of the nearest node. Its arrays are supplied later."""

    action_set: ActionSet
    axes: tuple[Open, ...]
    codes: Open

    def __call__(self, model: Declaration, point: Point) -> Array:
        code = _looked_up([axis.typical for axis in self.axes], self.codes.typical, point.flat)
        return (
            jnp.tensordot(code, self.action_set.actions, 1)
            if self.action_set.is_listed
            else self.action_set.action(code, point)
        )


@jax.custom_jvp  # a derivative of its own marks it as no jump, so that coefficients are not averaged over cells
def _looked_up(axes: list[Array], codes: Array, x: Array) -> Array:
    return codes[tuple(map(nearest, axes, x))]


_looked_up.defjvp(lambda primals, _: (_looked_up(*primals), jnp.zeros(primals[1].shape[-1])))


@dataclass(frozen=True)
class ControlledDynamics:
    """A problem whose actions are tables over meshes of one shape."""

    problem: FullProblem
    action_set: ActionSet
    shape: tuple[int, ...]

    @classmethod
    def of(cls, model: Declaration, action_set: ActionSet, shape: tuple[int, ...]) -> "ControlledDynamics":
        axes = tuple(Open(np.arange(size, dtype=float), f"<axis {axis}>") for axis, size in enumerate(shape))
        codes = Open(np.zeros((*shape, len(action_set.actions) if action_set.is_listed else action_set.width)), _CODES)
        problem = build_problem(model, Override(_ByNode(action_set, axes, codes)))
        if problem.is_stratonovich and problem.noise and _names_action(problem.noise):
            raise ModelError("diffusion names action, so the best policy needs calculus='ito': convert the drift.")
        return cls(problem, action_set, shape)

    @property
    def is_changing(self) -> bool:
        return self.problem.between_dates().reads("t")

    @property
    def acts_on_dates(self) -> bool:
        return _names_action((self.problem.dated, self.problem.absorbers, self.problem.reflectors))

    def under(self, codes: np.ndarray, mesh: Mesh | None = None) -> FullProblem:
        """With a code for each node, or one for all states."""
        codes = np.eye(len(self.action_set.actions))[codes[..., 0].astype(int)] if self.action_set.is_listed else codes
        table = np.broadcast_to(codes, (math.prod(self.shape), codes.shape[-1])).reshape(*self.shape, -1)
        axes = {f"<axis {axis}>": nodes for axis, nodes in enumerate(mesh.axes if mesh else ())}
        return self.problem.given({_CODES: table, **axes})


@dataclass(frozen=True)
class ControlProblem:
    """A dynamics problem, with its mesh.

    Attributes:
        times: The ends of the time steps, or `t0` alone.
        timeline: Whose breakpoints are among `times`.
        margin: How far an interval's shares keep from 0 and 1, where a coefficient such as `log` is infinite.
        sense: -1 where the return is a cost.
    """

    dynamics: ControlledDynamics
    mesh: Mesh
    is_cut: np.ndarray
    times: np.ndarray
    timeline: Timeline | None
    margin: float
    sense: float

    def chain(self, codes: np.ndarray, t: float, *, monotone: bool = True) -> Chain:
        return build_chain(self.dynamics.under(codes, self.mesh), self.mesh, t, self.is_cut, monotone=monotone)

    def date_map(self, codes: np.ndarray, t: float, *, monotone: bool = True) -> DateMap | None:
        """Of the instant that ends at `t`."""
        grid = Grid(self.dynamics.under(codes, self.mesh), self.mesh, self.is_cut, self.times, self.timeline)
        return grid.date_map(t, monotone=monotone)

    @property
    def is_instant(self) -> np.ndarray:
        """For each step."""
        return instants_among(self.times, self.timeline)

    def allowed(self, codes: np.ndarray) -> np.ndarray:
        return codes if self.dynamics.action_set.is_listed else np.clip(codes, self.margin, 1 - self.margin)

    def grid(self, codes: np.ndarray) -> Grid:
        """Under the policy `codes[step, node]`."""
        problem = self.dynamics.under(codes[-1], self.mesh)
        return _PolicyGrid(problem, self.mesh, self.is_cut, self.times, self.timeline, control=self, codes=codes)


@dataclass(frozen=True, kw_only=True)
class _PolicyGrid(Grid):
    control: ControlProblem
    codes: np.ndarray
    _by_step: dict[int, Chain] = field(default_factory=dict, init=False)

    def chain(self, t: float, *, monotone: bool = True) -> Chain:
        step = min(int(np.searchsorted(self.times, t)), len(self.codes) - 1)
        if step not in self._by_step:
            self._by_step[step] = self.control.chain(self.codes[step], self.just_after(self.times[step]))
        return self._by_step[step]

    def date_map(self, t: float, *, monotone: bool = True) -> DateMap | None:
        if t not in self._maps:
            self._maps[t] = self.control.date_map(self.codes[np.searchsorted(self.times, t) - 1], t)
        return self._maps[t]


def _names_action(tree: Any) -> bool:
    return any(isinstance(node, Open) for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Open)))
