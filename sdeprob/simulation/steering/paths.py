"""One steered path, from its vector of normals to what is kept of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array
from sdeprob.problem.priors import in_order, supplied
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced
from sdeprob.simulation import threefry
from sdeprob.simulation.engine import Simulation, simulate_from
from sdeprob.simulation.events import events_of
from sdeprob.simulation.events.jumps import PoissonJumps
from sdeprob.simulation.loops import Loops
from sdeprob.simulation.scheme import Scheme
from sdeprob.simulation.state import Origin, PathState
from sdeprob.simulation.steering.inputs import Inputs
from sdeprob.simulation.steering.watching import SteeredJumps, Watch, hazard_at

_PRIOR_STREAM = 2**32 - 2  # of a path's key, for whatever a prior or the start draws that is not steered


class SteeredPath(NamedTuple):
    """This `PathFunction` gives what is observed of a steered path at each save time, and its margins then.

    Its problem is that of a `SteeredProblem`. Its shared arguments are the other fields of a `Simulation`, and the
    steered priors. Each path has a start, its normals, and a number that fixes the randomness that is not steered.
    """

    inputs: Inputs
    watch: Watch
    scheme: Scheme
    observe: Callable[[FullProblem, PathState], Any]

    def __call__(self, problem: FullProblem, shared: Any, per_path: Any, index: Array, loops: Loops) -> Any:
        other_fields, priors = shared
        simulation = Simulation(problem, *other_fields)
        origin = self._origin(simulation, priors, *per_path)
        events = [
            SteeredJumps(self.watch, self.inputs.hazards) if isinstance(event, PoissonJumps) else event
            for event in events_of(problem)
        ]

        def observe(problem: FullProblem, state: PathState) -> tuple[Any, Array]:
            return self.observe(problem, state), self.watch.margins_at_the_end(problem, state)

        return simulate_from(simulation, origin, self.scheme, observe, loops, [self.watch, *events])

    def _origin(
        self,
        simulation: Simulation,
        priors: dict[str, Traced],
        start: Float[Array, " d"],
        normals: Float[Array, " normal"],
        number: UInt32[Array, ""],
    ) -> Origin:
        """Returns an ordinary path's origin, with all that the normals decide put in its place."""
        problem, _, noise, _ = simulation
        inputs = self.inputs
        unsteered_priors = {name: prior for name, prior in problem.priors.items() if name not in priors}
        unsteered = dataclasses.replace(problem, priors=unsteered_priors, start=None)
        origin = noise._replace(bridge=None).origin(unsteered, start, number)

        def key_data(counter: int) -> jax.Array:
            return jnp.stack(threefry.hashed(origin.key_data, np.uint32(counter), np.uint32(_PRIOR_STREAM)))

        params = {**origin.params, **{slot.name: slot.of(normals) for slot in inputs.hazards + inputs.draws}}
        no_state = Point.with_no_state(problem.t0)
        places = {name: place for place, name in enumerate(priors, 1)}
        for name in in_order(priors):
            params[name] = supplied(priors[name], params)(no_state, key_data(places[name]))
        if problem.start is not None:
            start = supplied(problem.start, params)(no_state, key_data(0))

        block_sums = None
        if inputs.blocks:
            assert noise.bridge is not None
            by_direction = normals[: inputs.blocks * inputs.motions].reshape(inputs.blocks, inputs.motions)
            block_sums = jnp.matmul(noise.bridge.rotation, by_direction, precision="highest")
        first_jumps = tuple(hazard_at(normals[slot.first]) for slot in inputs.hazards)
        return origin._replace(start=start, params=params, block_sums=block_sums, first_jumps=first_jumps)
