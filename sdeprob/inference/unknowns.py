"""The numbers that are sampled, as one unconstrained vector, which is called a position.

A parameter that varies has a value for each series. On the unconstrained scale those values are normal, with a centre
`c` and a spread `τ`. The parameter's prior is that of the centre, and the spread is half-normal, as wide as that prior.

The series' values are partially non-centred. Suppose that a series' data amounted to one normal observation `y` of its
value, with precision `p`. Given `c` and `τ`, its offset `(value - c) / τ` would then be

    (1 - s) (y - c) / τ + sqrt(s) z,    where s = 1 / (1 + p τ²),

for a standard normal `z`. The position holds that `z`. Any such pseudo-observation gives the same posterior, and a good
one makes it easy to sample.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from jaxtyping import Float, Int
from numpyro.distributions import biject_to

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.errors import ModelError
from sdeprob.inference.likelihood import HIDDEN, Params
from sdeprob.problem.priors import Draws
from sdeprob.problem.values import suggestion

# A parameter that varies adds variables with these names to the posterior.
SPREAD = "{}_spread"
BY_SERIES = "{}_by_series"

_WIDTH_DRAWS = 1000  # from a prior, by which its width is measured
_ONE_SIGMA_LEVELS = (0.16, 0.84)  # a normal law's quantiles at these levels are two standard deviations apart


class Unknowns(eqx.Module):
    """The map from a position to the posterior's variables, with their prior density.

    Attributes:
        priors: The NumPyro distribution of each parameter that is fitted.
        spread_scales: For each parameter that varies, the scale of the half-normal prior of its spread.
        pseudo_observations: For each parameter that varies, the `y` and the `p` of each series.
        hidden: The number of hidden values of the state that are sampled too.
    """

    priors: dict[str, Any]
    spread_scales: dict[str, Float[Array, ""]]
    pseudo_observations: dict[str, Float[Array, "2 series"]]
    hidden: int = eqx.field(static=True, default=0)

    @classmethod
    def of(cls, priors: dict[str, Any], varying: tuple[str, ...], series_count: int, hidden: int = 0) -> "Unknowns":
        """Returns the unknowns with pseudo-observations of precision 0, which is the non-centred form."""
        spread_scales: dict[str, Array] = {}
        for name in varying:
            draws = _unconstrained_draws(priors[name], jax.random.key(0), (_WIDTH_DRAWS,))
            low, high = np.quantile(draws, _ONE_SIGMA_LEVELS)
            spread_scales[name] = np.asarray((high - low) / 2)
        return cls(priors, spread_scales, {name: np.zeros((2, series_count)) for name in varying}, hidden)

    @property
    def varying(self) -> tuple[str, ...]:
        """The names of the parameters that have a value for each series."""
        return tuple(self.pseudo_observations)

    @property
    def size(self) -> int:
        """The length of a position."""
        return sum(block.size for block in self._zeros().values())

    def name_of(self, coordinate: int) -> str:
        """Returns the name of the variable to which a coordinate of a position belongs."""
        blocks = self._unravel(np.eye(1, self.size, coordinate)[0])
        name = next(name for name, block in blocks.items() if block.any())
        return "the start" if name == HIDDEN else name

    def constrained(self, position: Float[Array, " unknown"]) -> tuple[dict[str, jax.Array], Float[jax.Array, ""]]:
        """Returns every variable of the posterior, and the log prior density of the position, up to a constant.

        The density is that of the unconstrained coordinates, so each prior comes with the Jacobian of its transform. In
        the module's notation, `shrinkage` is `s`, `normals` is `z`, `observation` is `y` and `precision` is `p`. Hidden
        values of the state pass through unchanged and add nothing here, since their density is part of the likelihood.
        """
        coordinates = self._unravel(position)
        values = dict(coordinates)
        log_prior = jnp.zeros(())
        for name, prior in self.priors.items():
            transform = biject_to(prior.support)
            values[name] = transform(coordinates[name])
            log_jacobian = transform.log_abs_det_jacobian(coordinates[name], values[name]).sum()
            log_prior += prior.log_prob(values[name]).sum() + log_jacobian

        for name, (observation, precision) in self.pseudo_observations.items():
            centre = coordinates[name]
            spread = self._spread(name, coordinates)
            shrinkage = 1 / (1 + precision * spread**2)
            normals = coordinates[BY_SERIES.format(name)]
            offsets = (1 - shrinkage) * (observation - centre) / spread + shrinkage**0.5 * normals
            values[SPREAD.format(name)] = jnp.asarray(spread)
            values[BY_SERIES.format(name)] = biject_to(self.priors[name].support)(centre + spread * offsets)

            # The offsets are standard normal under the prior, and `sqrt(s)` is the Jacobian of the map from `z` to
            # them. The spread is positive, so a normal density is its half-normal one up to a constant.
            log_prior_of_normals = (norm.logpdf(offsets) + jnp.log(shrinkage) / 2).sum()
            log_prior += log_prior_of_normals + norm.logpdf(spread / self.spread_scales[name])
            log_prior += jax.nn.log_sigmoid(coordinates[SPREAD.format(name)])  # the log Jacobian of softplus
        return values, log_prior

    def params(self, position: Float[Array, " unknown"]) -> dict[str, jax.Array]:
        """Returns what a likelihood reads. Under the name of a parameter that varies, it has the series' values."""
        values, _ = self.constrained(position)
        params = {name: values[BY_SERIES.format(name) if name in self.varying else name] for name in self.priors}
        if self.hidden:
            params[HIDDEN] = values[HIDDEN]
        return params

    def prior_draw(self, key: jax.Array) -> Float[jax.Array, " unknown"]:
        """Returns a position with the parameters drawn from their priors, and with every series at the centre.

        These are the candidates from which the search for the peak starts. All other coordinates are 0, which puts the
        series at the centre as long as the pseudo-observations have precision 0.
        """
        coordinates = self._zeros()
        keys = jax.random.split(key, len(self.priors))
        for (name, prior), prior_key in zip(self.priors.items(), keys, strict=True):
            coordinates[name] = _unconstrained_draws(prior, prior_key)
        return ravel_pytree(coordinates)[0]

    @property
    def plain_names(self) -> list[str]:
        """The parameters that have one coordinate for each of their numbers, as a simplex does not."""
        return [name for name, prior in self.priors.items() if self._zeros()[name].shape == prior.shape()]

    def rearranged(
        self, position: Float[Array, " unknown"], order: Int[Array, " number"], signs: Float[Array, " number"]
    ) -> tuple[Float[jax.Array, " unknown"], Float[jax.Array, ""]]:
        """Returns the position at which the numbers of `plain_names` have changed places and signs, and its log prior.

        The position is NaN if a number lands outside its prior's support.
        """
        values, _ = self.constrained(position)
        numbers, unravel = ravel_pytree({name: values[name] for name in self.plain_names})
        moved = {
            name: biject_to(self.priors[name].support).inv(value)
            for name, value in unravel(numbers[order] * signs).items()
        }
        new_position = ravel_pytree(self._unravel(position) | moved)[0]
        return new_position, self.constrained(new_position)[1]

    def recentred(
        self, peak: Float[Array, " unknown"], curvatures: Float[Array, " unknown"]
    ) -> tuple["Unknowns", Float[np.ndarray, " unknown"]]:
        """Returns the unknowns with fitted pseudo-observations, and the position that the peak has among those.

        `peak` is the posterior's in the non-centred form, and `curvatures` is the diagonal of the potential's Hessian
        there. With `r = p τ²`, a pseudo-observation would give a series' offset the curvature `1 + r` and the peak
        `(y - c) / τ · r / (1 + r)`. These two are solved for `y` and `p`.
        """
        coordinates = self._unravel(peak)
        curvature_of = self._unravel(curvatures)
        pseudo_observations: dict[str, Array] = {}
        for name in self.spread_scales:
            spread = self._spread(name, coordinates)
            offsets = coordinates[BY_SERIES.format(name)]
            ratio = jnp.maximum(curvature_of[BY_SERIES.format(name)] - 1, 1e-3)  # a precision must be positive
            observation = coordinates[name] + spread * offsets * (1 + 1 / ratio)
            pseudo_observations[name] = np.array([observation, ratio / spread**2])
            # The pseudo-observation accounts for the whole offset, so the same point has `z = 0`.
            coordinates[BY_SERIES.format(name)] = 0 * offsets
        unknowns = dataclasses.replace(self, pseudo_observations=pseudo_observations)
        return unknowns, np.asarray(ravel_pytree(coordinates)[0])

    def draws_for_a_new_series(self, name: str, draws: Params, key: jax.Array) -> np.ndarray:
        """Returns a new series' value of a parameter that varies, for each posterior draw of its centre and spread."""
        transform = biject_to(self.priors[name].support)
        normals = jax.random.normal(key, draws[name].shape)
        return np.asarray(transform(transform.inv(draws[name]) + draws[SPREAD.format(name)] * normals))

    def _zeros(self) -> dict[str, jax.Array]:
        """Returns zeros in the shape of each variable's unconstrained coordinates."""
        zeros = {}
        for name, prior in self.priors.items():
            zeros[name] = jnp.zeros(biject_to(prior.support).inverse_shape(prior.shape()))
        for name, pseudo_observation in self.pseudo_observations.items():
            zeros[SPREAD.format(name)] = jnp.zeros(())
            zeros[BY_SERIES.format(name)] = jnp.zeros(pseudo_observation.shape[1])
        if self.hidden:
            zeros[HIDDEN] = jnp.zeros(self.hidden)
        return zeros

    def _unravel(self, position: Float[Array, " unknown"]) -> dict[str, jax.Array]:
        """Splits a position into the unconstrained coordinates of each variable."""
        unravel: Callable[[Any], dict[str, jax.Array]] = ravel_pytree(self._zeros())[1]
        return unravel(position)

    def _spread(self, name: str, coordinates: Mapping[str, jax.Array]) -> Float[Array, ""]:
        """Returns the `τ` of a parameter that varies. Softplus makes its unconstrained coordinate positive."""
        return self.spread_scales[name] * jax.nn.softplus(coordinates[SPREAD.format(name)])


def check_priors(method: str, priors: Mapping[str, Any]) -> None:
    """Raises unless there is a parameter to fit, and every uncertain one has a continuous prior."""
    if not priors:
        raise ModelError(
            f"{method} estimates the params that are NumPyro distributions, and there are none: give priors."
        )
    for name, prior in priors.items():
        if isinstance(prior, Draws) or prior.is_discrete:
            raise ModelError(
                f"params[{name!r}] is discrete, or a posterior's draws: give it a continuous prior, or fix it."
            )


def varying_names(vary: str | Sequence[str] | None, priors: Mapping[str, Any], series_count: int) -> tuple[str, ...]:
    """Checks the argument `vary` of a fit, and returns its names without repeats."""
    if isinstance(vary, str):
        vary = [vary]
    varying = tuple(dict.fromkeys(vary or ()))
    if varying and series_count < 2:
        raise ValueError("vary needs several series: name the column that tells them apart as by, or give a list.")
    for name in varying:
        if name not in priors or priors[name].shape():
            raise ValueError(f"vary names {name!r}, which is no single number with a prior. {suggestion(name, priors)}")
        for reserved in (SPREAD.format(name), BY_SERIES.format(name)):
            if reserved in priors:
                raise ValueError(f"vary needs the name {reserved!r} for itself: rename that parameter.")
    return varying


def parameter_draws(priors: Mapping[str, Any], count: int) -> dict[str, Array]:
    """Returns some independent draws of each parameter, which are the same at every call."""
    return _parameter_draws(dict(priors), jax.random.split(jax.random.key(0), (len(priors), count)))


@jit
def _parameter_draws(priors: dict[str, Any], keys: jax.Array) -> dict[str, Array]:
    return {
        name: biject_to(prior.support)(jax.vmap(partial(_unconstrained_draws, prior))(prior_keys))
        for (name, prior), prior_keys in zip(priors.items(), keys, strict=True)
    }


def _unconstrained_draws(prior: Any, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    """Returns draws from a prior on the unconstrained scale."""
    return biject_to(prior.support).inv(prior.sample(key, shape))
