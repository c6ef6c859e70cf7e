"""Sketch-TD with a network."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import nnls

from sdeprob._runtime.arrays import Array, increasing_pair, whole_number
from sdeprob._runtime.networks import Network
from sdeprob.agents import torso
from sdeprob.agents.base import Agent
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch, Replay
from sdeprob.agents.setting import Scales, Setting
from sdeprob.errors import SolverError, warn
from sdeprob.laws.empirical import from_masses
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.sketch_dp import features as families

_SHAPES: dict[type, Any] = {families.Sigmoid: jax.nn.sigmoid, families.Gaussian: lambda y: jnp.exp(-(y**2) / 2)}
_COUNT = 40
_POINTS_EACH = 3
_MOST_POINTS = 2**15
_RIDGE = 1e-3
_MOST_RESIDUAL = 0.01
_SMOOTHING = 0.01


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchDQN(Agent):
    """Learns each action's mean features `U = E φ(G)` (Wenliang and others, 2024).

    The target is `B U` of the next state, where the Bellman matrix `B` fits `φ(r + γz) ≈ B φ(z)` for that
    step's own reward and discount. The mean is a linear readout of `U`.

    Args:
        features: A number of sigmoids, or an `sp.sketch.Sigmoid` or `sp.sketch.Gaussian`.
        support: `(low, high)`: the range of returns. By default it is guessed from the first rewards.
        points: The number of returns on which `B` is fitted. By default three for each feature.
    """

    features: Any = None
    support: tuple[float, float] | None = None
    points: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(families.checked(self.features)) not in _SHAPES:
            raise ValueError("features must lie from 0 to 1, as the network's outputs do: use Sigmoid or Gaussian.")
        if isinstance(self.features, np.integer):
            object.__setattr__(self, "features", int(self.features))
        self._check(increasing_pair, "support")
        if self.points is not None:
            self._check(whole_number, "points", least=16)
            if self.points > _MOST_POINTS:
                raise ValueError(f"points is {self.points}, and the limit is {_MOST_POINTS}.")

    @classmethod
    def atari(cls, **changes: Any) -> Self:
        """With the paper's settings, for rewards clipped to ±1 and a stack of four 84 × 84 frames."""
        features = families.Sigmoid(anchors=np.linspace(-12, 12, 401), slope=10.0)
        sketch = {"features": features, "support": (-10, 10), "points": 10_000}
        learning = {"learning_rate": 5e-5, "anneal": False, "batch": 32, "lag": 2500, "lookahead": 1}
        return cls(**{**sketch, **learning, "exploration": 0.01, "longest_hold": 1, **changes})

    def _features(self, scales: Scales, z: Array) -> Array:
        shape = _SHAPES[type(families.checked(self.features))]
        return shape(scales["slopes"] * (z[..., None] - scales["anchors"]))

    def _adapted(self, setting: Setting, scales: Scales, batch: Batch) -> tuple[Setting, Scales]:
        family = families.checked(self.features)
        anchors = getattr(family, "anchors", None)
        margin = np.ptp(scales["range"]) * np.array([-0.05, 0.05])
        low, high = self.support or (
            scales["range"] + margin if anchors is None else np.quantile(anchors, [0.08, 0.92])
        )
        placed: Any = family._resized(family.count or _COUNT)._placed(lambda count: np.linspace(low, high, count))
        z = np.linspace(low, high, self.points or _POINTS_EACH * placed.count)
        samples = placed(z)
        left, singular, right = np.linalg.svd(samples, full_matrices=False)
        # Damped, so that the network's own errors are not amplified.
        fit = (right.T * singular / (singular**2 + (_RIDGE * singular[0] / placed.count) ** 2)) @ left.T
        change = placed(scales["reward"] + (1 - 1 / scales["life"]) * z) - samples
        if (residual := abs(samples @ (fit @ change) - change).max()) > _MOST_RESIDUAL:
            raise SolverError(
                f"These features fit a Bellman step with a residual of {residual:.2g}, and the limit is "
                f"{_MOST_RESIDUAL}: give more of them, a lower slope, or anchors that reach beyond support=."
            )
        own = {"anchors": placed.anchors, "slopes": placed.slope, "z": z, "fit": fit, "readout": fit @ z}
        return super()._adapted(setting, scales | own, batch)

    def _new_networks(self, setting: Setting, scales: Scales, rng: np.random.Generator) -> Networks:
        z = scales["z"]
        chances = np.exp(-abs(z - np.clip(0, z[0], z[-1])) / np.ptp(z) * 12)
        start = np.clip(chances @ np.asarray(self._features(scales, z)) / chances.sum(), 0.01, 0.99)
        weights = torso.new_network(setting, self.width, setting.actions * len(start), rng).weights
        last = max(name for name in weights if name.startswith("bias_"))
        return {"sketch": Network(weights | {last: np.tile(np.log(start / (1 - start)), setting.actions)})}

    def _sketches(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        outputs = torso.outputs(setting, scales, weights["sketch"], observations)
        return jax.nn.sigmoid(outputs).reshape(len(outputs), setting.actions, -1)

    def _values(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> Array:
        return _read(scales["readout"], self._sketches(setting, scales, weights, observations))

    def _loss(
        self, setting: Setting, scales: Scales, weights: Networks, lagging: Networks, batch: Batch, endings: Any
    ) -> Array:
        later = self._sketches(setting, scales, lagging, batch.later)
        best = _read(scales["readout"], later).argmax(-1) if setting.is_control else batch.later_preferred
        targets = self._backed_up(scales, torso.of_action(later, best), batch.gain, batch.factor)
        own = torso.of_action(self._sketches(setting, scales, weights, batch.observation), batch.action)
        return (batch.weight * ((own - targets) ** 2).sum(-1)).mean() / 2

    def _backed_up(self, scales: Scales, sketches: Array, gain: Array, factor: Array) -> Array:
        """`B U` without forming `B`: the regression turns `U` into signed masses on its points, which are moved."""
        z = scales["z"]
        masses = _read(scales["fit"], sketches)
        moved = jnp.clip(gain + factor * z[:, None], z[0], z[-1])

        def add(total: Array, point: tuple[Array, Array]) -> tuple[Array, None]:
            return total + point[0][:, None] * self._features(scales, point[1]), None

        # Fitting only the change leaves the damping nothing to shrink when the step is short.
        unfitted = sketches - jnp.matmul(masses, self._features(scales, z), precision="highest")
        return jax.lax.scan(add, factor[:, None] * unfitted, (masses.T, moved))[0]

    def _laws(self, setting: Setting, scales: Scales, weights: Networks, observations: Array) -> QuantileFunction:
        """By least squares over the simplex. Among laws with nearly the same sketch, it takes the smoothest."""
        sketches = np.asarray(self._sketches(setting, scales, weights, observations), float)
        edges = np.linspace(scales["z"][0], scales["z"][-1], 2 * sketches.shape[-1] + 1, dtype=float)
        cells = np.asarray(self._features(scales, (edges[1:] + edges[:-1]) / 2)).T
        roughness = _SMOOTHING * np.diff(np.eye(len(edges) - 1), axis=0)
        system = np.r_[np.full((1, len(edges) - 1), 100.0), cells, roughness]
        goals = np.pad(sketches, ((0, 0), (0, 0), (1, len(roughness))), constant_values=((0, 0), (0, 0), (100, 0)))
        masses = np.apply_along_axis(lambda goal: nnls(system, goal, maxiter=50 * len(edges))[0], -1, goals)
        return from_masses(masses, edges)

    def _review(self, setting: Setting, scales: Scales, weights: Networks, replay: Replay) -> None:
        batch = jax.jit(Replay.drawn, static_argnums=(1, 3))(replay, setting, jax.random.key(0), 16)
        low, high = scales["z"][[0, -1]]
        laws = self._laws(setting, scales, weights, batch.observation)
        inside = np.diff(laws.cdf(laws.for_each_law(low + (high - low) * np.array([0.02, 0.98]))))
        if inside.mean() < 0.9:
            warn(f"The learned laws pile up at an end of their range, {low:.3g} to {high:.3g}: give a wider support=.")

    def _arguments(self) -> dict[str, Any]:
        is_family = isinstance(self.features, families.Features)
        return super()._arguments() | ({"features": families.describe(self.features)} if is_family else {})

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        features = arguments.get("features")
        return cls(**{**arguments, "features": families.restore(features) if isinstance(features, dict) else features})


def _read(coefficients: Array, sketches: Array) -> Array:
    """A linear map whose first row is for the constant feature."""
    return coefficients[0] + jnp.matmul(sketches, coefficients[1:], precision="highest")
