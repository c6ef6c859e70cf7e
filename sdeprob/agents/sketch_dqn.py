"""Sketch-TD with a network. A law's *sketch* is the mean `U = E φ(G)` of some features `φ` of the return `G`.

The features, and a regression on them over a grid of returns, are fixed after the warm-up. They are kept among the
scales, and files hold them under these keys. The regression has a constant feature too, which comes first.

| key | meaning |
| --- | --- |
| `anchors`, `slopes` | Feature `i` is `kernel(slopes[i] (z - anchors[i]))`. |
| `z` | The grid of returns. |
| `fit` | The matrix that takes a function's values on the grid to its coefficients on the features. |
| `readout` | The coefficients of the function `z` itself, which give a law's mean from its sketch. |
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.optimize import nnls

from sdeprob._runtime.arrays import Array, increasing_pair, whole_number
from sdeprob._runtime.networks import Network
from sdeprob.agents import torso
from sdeprob.agents.base import Agent
from sdeprob.agents.learner import Networks
from sdeprob.agents.replay import Batch, Replay
from sdeprob.agents.scales import AgentScales
from sdeprob.agents.setting import ObservationBatch, TaskSetting
from sdeprob.errors import SolverError, warn
from sdeprob.laws.empirical import from_masses
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.solvers.sketch_dp import features as families

# The kernels, in JAX, of the families whose features lie from 0 to 1.
_KERNELS: dict[type, Callable[[Array], jax.Array]] = {
    families.Sigmoid: jax.nn.sigmoid,
    families.Gaussian: lambda y: jnp.exp(-(y**2) / 2),
}

# The features and their regression
_DEFAULT_FEATURES = 40
_POINTS_PER_FEATURE = 3  # on the grid of returns, by default
_LEAST_POINTS = 16  # on the grid of returns
_MOST_POINTS = 2**15  # on the grid of returns
_SUPPORT_MARGIN = 0.05  # of the expected range of returns; the default support is so much wider on each side
_OUTER_ANCHORS = 0.08  # the share of a user's anchors that lie beyond each end of the default support
_RIDGE = 1e-3  # of the largest singular value, over the number of features; it damps the network's own errors
_MOST_RESIDUAL = 0.01  # in any feature, of the fit to a typical Bellman step

# The untrained network
_INITIAL_DECAY = 12  # across the support, the log of the untrained law's density falls by this much
_LEAST_INITIAL_FEATURE = 0.01  # an output starts at least this far from 0 and 1, where its sigmoid is flat

# Recovering a law from its sketch
_CELLS_PER_FEATURE = 2  # in the law's histogram
_SMOOTHING = 0.01  # the weight of the differences between neighbouring cells, where a feature's weight is 1
_TOTAL_MASS_WEIGHT = 100.0  # the weight of the condition that the masses add up to 1
_ITERATIONS_PER_CELL = 50  # the limit on non-negative least squares

# The check that the support was wide enough
_CHECKED_OBSERVATIONS = 16
_END_WIDTH = 0.02  # of the support; a return that is nearer to an end counts as being at it
_LEAST_INNER_MASS = 0.9  # the mean probability away from both ends, below which the check warns


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SketchDQN(Agent):
    """Learns each action's mean features `U = E φ(G)` (Wenliang and others, 2024).

    The target is `B U` of the next state, where the Bellman matrix `B` fits `φ(r + γz) ≈ B φ(z)` for that
    step's own reward and discount. The mean is a linear readout of `U`.

    Features whose fit leaves a residual above 0.01 are refused. Laws that pile up at an end of `support` warn.

    Args:
        features: A number of sigmoids, or an `sp.sketch.Sigmoid` or `sp.sketch.Gaussian`.
        support: `(low, high)`: the range of returns. By default it is guessed from the first rewards.
        points: The number of returns on which `B` is fitted. By default three for each feature.
    """

    features: int | families.Features | None = None
    support: tuple[float, float] | None = None
    points: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(families.checked(self.features)) not in _KERNELS:
            raise ValueError("features must lie from 0 to 1, as the network's outputs do: use Sigmoid or Gaussian.")
        if isinstance(self.features, np.integer):
            object.__setattr__(self, "features", int(self.features))
        self._check(increasing_pair, "support")
        if self.points is not None:
            self._check(whole_number, "points", least=_LEAST_POINTS)
            if self.points > _MOST_POINTS:
                raise ValueError(f"points is {self.points}, and the limit is {_MOST_POINTS}.")

    @classmethod
    def atari(cls, **changes: Any) -> Self:
        """Returns an agent with the paper's settings, for rewards clipped to ±1 and a stack of four 84 × 84 frames.

        Its target network trails smoothly, where the paper's is copied at intervals. The paper's run has
        `steps=50_000_000`, and a quarter as many `updates`. Install the extra `atari`, and see `benchmarks/agents.py`
        for the wrappers. A `FrameStackObservation` outermost lets the buffer store each frame once. Only a short run
        has been checked.
        """
        arguments: dict[str, Any] = {
            "features": families.Sigmoid(anchors=np.linspace(-12, 12, 401), slope=10.0),
            "support": (-10, 10),
            "points": 10_000,
            "learning_rate": 5e-5,
            "anneal": False,
            "batch": 32,
            "lag": 2500,
            "lookahead": 1,
            "exploration": 0.01,
            "longest_hold": 1,
        }
        return cls(**(arguments | changes))

    def _feature_values(self, scales: AgentScales, z: Float[Array, "*batch"]) -> Float[jax.Array, "*batch feature"]:
        """Returns `φ(z)`, without the constant feature."""
        kernel = _KERNELS[type(families.checked(self.features))]
        return kernel(scales["slopes"] * (z[..., None] - scales["anchors"]))

    def _chosen_support(self, scales: AgentScales) -> tuple[float, float]:
        """Returns the user's support, or else most of the span of their anchors, or else the expected range.

        The support is the range of returns that a law can hold. Anchors must reach beyond it for the regression to fit
        near its ends, so the outermost of a user's anchors are left outside.
        """
        if self.support is not None:
            return self.support
        anchors = getattr(self.features, "anchors", None)
        if anchors is None:
            margins = np.ptp(scales["range"]) * np.array([-_SUPPORT_MARGIN, _SUPPORT_MARGIN])
            low, high = margins + scales["range"]
        else:
            low, high = np.quantile(anchors, [_OUTER_ANCHORS, 1 - _OUTER_ANCHORS])
        return low, high

    def _calibrate(self, setting: TaskSetting, scales: AgentScales, batch: Batch) -> tuple[TaskSetting, AgentScales]:
        """Places the features on the support, and adds them and their regression to the scales.

        `z` is an even grid on the support, and `fit` maps a function's values on it to its coefficients in the features
        `φ`, the constant one included. So `readout = fit @ z` holds those of the identity, and takes a sketch to the
        law's mean.

        A sketch has a linear Bellman update only if `φ(r + γ z) - φ(z)` is a combination of the features. That is
        checked for the typical reward and discount, and `SolverError` is raised if the fit is poor.
        """
        low, high = self._chosen_support(scales)
        family = families.checked(self.features)
        family = family._resized(family.count or _DEFAULT_FEATURES)
        features: Any = family._placed(lambda count: np.linspace(low, high, count))  # a `Sigmoid` or a `Gaussian`
        z = np.linspace(low, high, self.points or _POINTS_PER_FEATURE * features.count)
        design = features(z)
        fit = _ridge_inverse(design, features.count)

        typical_discount = 1 - 1 / scales["life"]
        change = features(scales["reward"] + typical_discount * z) - design
        residual = abs(design @ (fit @ change) - change).max()
        if residual > _MOST_RESIDUAL:
            raise SolverError(
                f"These features fit a Bellman step with a residual of {residual:.2g}, and the limit is "
                f"{_MOST_RESIDUAL}: give more of them, a lower slope, or anchors that reach beyond support=."
            )
        sketch_scales = {"anchors": features.anchors, "slopes": features.slope, "z": z, "fit": fit, "readout": fit @ z}
        return super()._calibrate(setting, scales | sketch_scales, batch)

    def _new_networks(self, setting: TaskSetting, scales: AgentScales, rng: np.random.Generator) -> Networks:
        """Returns one network, which at first gives every action the sketch of a Laplace law that peaks nearest 0."""
        z = np.asarray(scales["z"])
        peak = np.clip(0, z[0], z[-1])
        density = np.exp(-abs(z - peak) / np.ptp(z) * _INITIAL_DECAY)
        sketch = density @ np.asarray(self._feature_values(scales, z)) / density.sum()
        sketch = np.clip(sketch, _LEAST_INITIAL_FEATURE, 1 - _LEAST_INITIAL_FEATURE)
        logits = np.log(sketch / (1 - sketch))

        weights = torso.new_network(setting, self.width, setting.actions * len(sketch), rng).weights
        # The last layer's bias has the highest number. That layer's matrix starts at 0, so the bias is the output.
        output_bias = max(name for name in weights if name.startswith("bias_"))
        return {"sketch": Network(weights | {output_bias: np.tile(logits, setting.actions)})}

    def _sketches(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[jax.Array, "batch action feature"]:
        """Returns each action's sketch, which is the sigmoid of the network's outputs."""
        outputs = torso.outputs(setting, scales, weights["sketch"], observations)
        return jax.nn.sigmoid(outputs).reshape(len(outputs), setting.actions, -1)

    def _values(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> Float[Array, "batch action"]:
        """Returns each action's mean return."""
        return _affine_map(scales["readout"], self._sketches(setting, scales, weights, observations))

    def _loss(
        self,
        setting: TaskSetting,
        scales: AgentScales,
        weights: Networks,
        target_weights: Networks,
        batch: Batch,
        endings: Batch | None,
    ) -> Float[Array, ""]:
        """Returns the mean of `|U(x, a) - B U(x', a')|² / 2`, in which the target network gives the second sketch.

        The next action `a'` is the greedy one, or else the given policy's.
        """
        next_sketches = self._sketches(setting, scales, target_weights, batch.next_observation)
        if setting.is_control:
            next_action: Array = _affine_map(scales["readout"], next_sketches).argmax(-1)
        else:
            next_action = batch.next_preferred
        next_sketch = torso.at_action(next_sketches, next_action)
        targets = self._bellman_backup(scales, next_sketch, batch.reward, batch.discount)

        sketch = torso.at_action(self._sketches(setting, scales, weights, batch.observation), batch.action)
        return (batch.weight * ((sketch - targets) ** 2).sum(-1)).mean() / 2

    def _bellman_backup(
        self,
        scales: AgentScales,
        sketches: Float[Array, "batch feature"],
        reward: Float[Array, " batch"],
        discount: Float[Array, " batch"],
    ) -> Float[Array, "batch feature"]:
        """Returns `B U`, the sketch of `r + γ G` given the sketch `U` of `G`, without forming the matrix `B`.

        The regression turns `U` into signed masses `mⱼ` at the points `zⱼ` of the grid. These points are moved, and
        kept within the support:

            B U = Σⱼ mⱼ φ(r + γ zⱼ) + γ (U - Σⱼ mⱼ φ(zⱼ))

        The second term restores what the regression misses of `U`. So only the change is fitted, and the ridge has
        nothing to shrink when the step is short.
        """
        z = scales["z"]
        masses = _affine_map(scales["fit"], sketches)  # [batch, point]
        moved_points = jnp.clip(reward + discount * z[:, None], z[0], z[-1])  # [point, batch]
        unfitted = sketches - jnp.matmul(masses, self._feature_values(scales, z), precision="highest")

        def add_point(total: Array, point: tuple[Array, Array]) -> tuple[Array, None]:
            mass, moved_point = point
            return total + mass[:, None] * self._feature_values(scales, moved_point), None

        # A loop over the points avoids an array of the shape (point, batch, feature).
        backed_up, _ = jax.lax.scan(add_point, discount[:, None] * unfitted, (masses.T, moved_points))
        return backed_up

    def _laws(
        self, setting: TaskSetting, scales: AgentScales, weights: Networks, observations: ObservationBatch
    ) -> QuantileFunction:
        """Returns the histograms on the support whose sketches are nearest to the network's."""
        sketches = np.asarray(self._sketches(setting, scales, weights, observations), float)
        z = np.asarray(scales["z"])
        cells = _CELLS_PER_FEATURE * sketches.shape[-1]
        edges = np.linspace(z[0], z[-1], cells + 1, dtype=float)
        cell_features = np.asarray(self._feature_values(scales, (edges[1:] + edges[:-1]) / 2))
        return from_masses(_masses_with_sketches(sketches, cell_features), edges)

    def _check_result(self, setting: TaskSetting, scales: AgentScales, weights: Networks, replay: Replay) -> None:
        """Warns if the laws at a few observations from the replay buffer pile up at the ends of the support.

        `_bellman_backup` clips returns to the support, so mass at an end means that the true law goes beyond it.
        """
        sample = jax.jit(Replay.sample, static_argnums=(1, 3))
        batch = sample(replay, setting, jax.random.key(0), _CHECKED_OBSERVATIONS)
        laws = self._laws(setting, scales, weights, batch.observation)

        low, high = np.asarray(scales["z"])[[0, -1]]
        inner_ends = low + (high - low) * np.array([_END_WIDTH, 1 - _END_WIDTH])
        inner_mass = np.diff(laws.cdf(laws.for_each_law(inner_ends)))
        if inner_mass.mean() < _LEAST_INNER_MASS:
            warn(f"The learned laws pile up at an end of their range, {low:.3g} to {high:.3g}: give a wider support=.")

    def _arguments(self) -> dict[str, Any]:
        """Returns the arguments as JSON for a file, in which a family of features becomes a dict."""
        arguments = super()._arguments()
        if isinstance(self.features, families.Features):
            arguments["features"] = families.describe(self.features)
        return arguments

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Returns the agent that `_arguments` described."""
        if isinstance(arguments.get("features"), dict):
            arguments = arguments | {"features": families.restore(arguments["features"])}
        return cls(**arguments)


def _ridge_inverse(design: Float[np.ndarray, "point 1+feature"], features: int) -> Float[np.ndarray, "1+feature point"]:
    """Returns `(ΦᵀΦ + λ² I)⁻¹ Φᵀ` for the design matrix `Φ`, by its singular value decomposition.

    The ridge `λ` keeps the network's own errors from being amplified.
    """
    left, singular_values, right = np.linalg.svd(design, full_matrices=False)
    ridge = _RIDGE * singular_values[0] / features
    return (right.T * singular_values / (singular_values**2 + ridge**2)) @ left.T


def _masses_with_sketches(
    sketches: Float[np.ndarray, "*batch feature"], cell_features: Float[np.ndarray, "cell feature"]
) -> Float[np.ndarray, "*batch cell"]:
    """Returns, for each sketch, the cells' probabilities that reproduce it best, by non-negative least squares.

    A heavily weighted equation makes them add up to 1. A light penalty on the differences between neighbours picks the
    smoothest among the laws that have nearly the same sketch.
    """
    cells = len(cell_features)
    total_mass = np.full((1, cells), _TOTAL_MASS_WEIGHT)
    roughness = _SMOOTHING * np.diff(np.eye(cells), axis=0)
    matrix = np.r_[total_mass, cell_features.T, roughness]

    def solve(sketch: np.ndarray) -> np.ndarray:
        right_side = np.r_[_TOTAL_MASS_WEIGHT, sketch, np.zeros(len(roughness))]
        masses, _ = nnls(matrix, right_side, maxiter=_ITERATIONS_PER_CELL * (cells + 1))
        return masses

    return np.apply_along_axis(solve, -1, sketches)


def _affine_map(coefficients: Float[Array, "1+feature ..."], sketches: Float[Array, "*batch feature"]) -> Array:
    """Returns `(1, U) @ coefficients` for each sketch `U`. The first coefficient is that of the constant feature."""
    return coefficients[0] + jnp.matmul(sketches, coefficients[1:], precision="highest")
