"""The model at the nodes. The generator form sees it only through these tables, so nothing else is compiled for it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, ArrayLike, namespace
from sdeprob.problem.parts import Reflector
from sdeprob.problem.problem import FullProblem, coefficients_in
from sdeprob.problem.tracing import Point
from sdeprob.simulation.backends import at_each_state
from sdeprob.solvers.bellman.generator.jumps import JumpQuadrature, Landings
from sdeprob.solvers.bellman.ito import ItoProcess


class WallTables(NamedTuple):
    """One reflecting wall, as each node sees it.

    Attributes:
        depth: The node's distance from it.
        variance: That of the motion across the wall, where the node is moved onto it.
        reward: What a unit of push pays there.
    """

    depth: Float[Array, " node"]
    variance: Float[Array, " node"]
    reward: Float[Array, " node"]


class ModelTables(NamedTuple):
    """The coefficients at some states. Every array has a row for each of them.

    Attributes:
        drift: In Itô's calculus.
        amplitude: As `Noise` has it. With no noise it is 0.
        terminal: What the horizon would pay.
        landings: Those of each kind of jump.
    """

    states: Float[Array, "node d"]
    drift: Float[Array, "node d"]
    amplitude: Float[Array, "node d *column"]
    reward: Float[Array, " node"]
    discount_rate: Float[Array, " node"]
    terminal: Float[Array, " node"]
    jump_rates: Float[Array, "node kind"]
    walls: tuple[WallTables, ...]
    landings: tuple[Landings, ...] = ()

    @property
    def income(self) -> Float[Array, " node"]:
        """What is paid in a unit of time, on average, with the jumps' rewards."""
        return self.reward + sum((jumps.rates * jumps.rewards).sum(1) for jumps in self.landings)


class TabulatedModel(NamedTuple):
    """A problem, with the sums that stand for its jumps."""

    problem: FullProblem
    quadratures: tuple[JumpQuadrature, ...]

    @classmethod
    def of(cls, problem: FullProblem, states: Float[Array, "node d"]) -> "TabulatedModel":
        """Returns it for these nodes. Their values are read only if the problem has jumps."""
        kinds = range(len(problem.jumps))
        return cls(problem, tuple(JumpQuadrature.of(problem, kind, np.median(states, 0)) for kind in kinds))

    def without_jumps(self, t: ArrayLike, states: Float[Array, "node d"]) -> ModelTables:
        """Returns the tables at this time, but for the landings."""
        times = t + namespace(t, states).zeros(len(states))
        return at_each_state(_coefficients, self.problem, times, states)

    def at(self, t: ArrayLike, states: Float[Array, "node d"]) -> ModelTables:
        """Returns the tables at this time."""
        tables = self.without_jumps(t, states)
        times = t + 0 * tables.reward
        landings = [
            quadrature.landings(self.problem, kind, times, states, tables.jump_rates[:, kind])
            for kind, quadrature in enumerate(self.quadratures)
        ]
        return tables._replace(landings=tuple(landings))

    def state(self, tables: ModelTables) -> ItoProcess:
        """Returns the state's motion between jumps. It holds `σ` in full, so it is made for few nodes at a time."""
        noise = self.problem.noise
        if noise is None:
            return ItoProcess(tables.states, tables.drift, tables.amplitude[:, None])
        mixing = np.eye(tables.amplitude.shape[-1]) if noise.mixing is None else noise.mixing
        if noise.is_diagonal:
            return ItoProcess(tables.states, tables.drift, mixing.T * tables.amplitude[:, None])
        return ItoProcess(tables.states, tables.drift, (tables.amplitude @ mixing).swapaxes(1, 2))


def operator_reads_time(problem: FullProblem) -> bool:
    """Returns whether the generator or the discount depends on time, so that each step needs tables of its own."""
    parts = (problem.declared_drift, problem.noise, problem.discount_rate, problem.jumps)
    return any(coefficient.reads("t") for coefficient in coefficients_in(parts))


def _coefficients(problem: FullProblem, t: Array, x: Float[Array, " d"]) -> ModelTables:
    """Returns one row of the tables."""
    point = problem.floored(Point(t, x))
    terminal: Array = jnp.zeros(())
    if problem.terminal is not None and problem.horizon is not None:
        unused_key_data = np.zeros(2, np.uint32)  # this form refuses a random terminal reward
        terminal = problem.terminal.draw(point._replace(t=problem.horizon), unused_key_data)
    return ModelTables(
        x,
        problem.drift(point),
        jnp.zeros_like(x) if problem.noise is None else problem.noise.amplitude(point),
        problem.reward(point),
        problem.rate(point),
        terminal,
        problem.jump_rates(point),
        tuple(_wall(problem, reflector, point) for reflector in problem.reflectors),
    )


def _wall(problem: FullProblem, reflector: Reflector, point: Point) -> WallTables:
    on_the_wall = reflector.level.onto(point)
    variance = (problem.loading(on_the_wall, reflector.level.normal(len(point.x))) ** 2).sum()
    return WallTables(-reflector.level(point), variance, reflector.reward(on_the_wall))
