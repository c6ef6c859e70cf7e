"""The numbers that are sampled, as one unconstrained vector, which is called a position.

The priors are run as a NumPyro program, and NumPyro maps its sites to and from their unconstrained coordinates.

A parameter that varies has a value for each series. On the unconstrained scale those values are normal, with a centre
and a spread. The parameter's prior is that of the centre, and the spread is half-normal, as wide as that prior. These
values, and those of any prior that depends on other parameters, have the coordinates that `centring` describes.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, SoftplusTransform
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.errors import ModelError
from sdeprob.inference.centring import InCoordinates, PartialCentring, fitted_pseudo_observation, location_and_scale
from sdeprob.inference.likelihood import HIDDEN, Params
from sdeprob.inference.numpyro_modules import bind_submodules
from sdeprob.problem.priors import Conditional, Draws, in_turn, parents_of, shape_of, typical_law
from sdeprob.problem.programs import isolated, sample_sites
from sdeprob.problem.values import is_distribution, suggestion

bind_submodules()

# A parameter that varies adds variables with these names to the posterior.
SPREAD = "{}_spread"
BY_SERIES = "{}_by_series"

_WIDTH_DRAWS = 1000  # from a prior, by which its width is measured
_ONE_SIGMA_LEVELS = (0.16, 0.84)  # a normal law's quantiles at these levels are two standard deviations apart


class Unknowns(eqx.Module):
    """The map from a position to the posterior's variables, with their prior density.

    Attributes:
        priors: The NumPyro distribution or the `Conditional` of each parameter that is fitted.
        spread_scales: For each parameter that varies, the scale of the half-normal prior of its spread.
        pseudo_observations: For each site that is partially centred, the `y` and the `p` of each of its numbers.
        hidden: The number of hidden values of the state that are sampled too.
    """

    priors: dict[str, Any]
    spread_scales: dict[str, Float[Array, ""]]
    pseudo_observations: dict[str, Float[Array, "2 ..."]]
    hidden: int = eqx.field(static=True, default=0)

    @classmethod
    def of(cls, priors: dict[str, Any], varying: tuple[str, ...], series_count: int, hidden: int = 0) -> "Unknowns":
        """Returns the unknowns with pseudo-observations of precision 0, which is the non-centred form."""
        spread_scales: dict[str, Array] = {}
        pseudo_observations: dict[str, Array] = {}
        for name in varying:
            draws = priors[name].sample(jax.random.key(0), (_WIDTH_DRAWS,))
            low, high = np.quantile(biject_to(priors[name].support).inv(draws), _ONE_SIGMA_LEVELS)
            spread_scales[name] = np.asarray((high - low) / 2)
            pseudo_observations[BY_SERIES.format(name)] = np.zeros((2, series_count))
        for name, prior in priors.items():
            if isinstance(prior, Conditional) and location_and_scale(prior.typical) is not None:
                pseudo_observations[name] = np.zeros((2, *shape_of(prior)))
        return cls(priors, spread_scales, pseudo_observations, hidden)

    @property
    def varying(self) -> tuple[str, ...]:
        """The names of the parameters that have a value for each series."""
        return tuple(self.spread_scales)

    @property
    def size(self) -> int:
        """The length of a position."""
        return sum(block.size for block in self._zeros().values())

    def name_of(self, coordinate: int) -> str:
        """Returns the name of the variable to which a coordinate of a position belongs."""
        blocks = self._unravel(np.eye(1, self.size, coordinate)[0])
        name = next(name for name, block in blocks.items() if block.any())
        return "the start" if name == HIDDEN else name

    def constrained(self, position: Float[Array, " unknown"]) -> dict[str, jax.Array]:
        """Returns every variable of the posterior. Hidden values of the state pass through unchanged."""
        coordinates = self._unravel(position)
        values = coordinates | self._site_values(coordinates)
        for name in self.varying:
            values[BY_SERIES.format(name)] = biject_to(self.priors[name].support)(values[BY_SERIES.format(name)])
        return values

    def log_prior(self, position: Float[Array, " unknown"]) -> Float[jax.Array, ""]:
        """Returns the log prior density of a position. That of hidden values is part of the likelihood instead."""
        with isolated():
            return -potential_energy(self._program, (), {}, self._unravel(position))

    def params(self, position: Float[Array, " unknown"]) -> dict[str, jax.Array]:
        """Returns what a likelihood reads. Under the name of a parameter that varies, it has the series' values."""
        values = self.constrained(position)
        params = {name: values[BY_SERIES.format(name) if name in self.varying else name] for name in self.priors}
        if self.hidden:
            params[HIDDEN] = values[HIDDEN]
        return params

    def prior_draw(self, key: jax.Array) -> Float[jax.Array, " unknown"]:
        """Returns a position with the parameters drawn from their priors, and with every series at the centre.

        These are the candidates from which the search for the peak starts. All other coordinates are 0, which puts the
        series at the centre as long as the pseudo-observations have precision 0.
        """
        draw = _one_draw(self.priors, jax.random.split(key, len(self.priors)))
        return ravel_pytree(self._zeros() | self._coordinates_of(draw))[0]

    @property
    def plain_names(self) -> list[str]:
        """The parameters that have one coordinate for each of their numbers, as a simplex does not."""
        zeros = self._zeros()
        return [name for name, prior in self.priors.items() if name in zeros and zeros[name].shape == shape_of(prior)]

    def rearranged(
        self, position: Float[Array, " unknown"], order: Int[Array, " number"], signs: Float[Array, " number"]
    ) -> tuple[Float[jax.Array, " unknown"], Float[jax.Array, ""]]:
        """Returns the position at which the numbers of `plain_names` have changed places and signs, and its log prior.

        The position is NaN if a number lands outside its prior's support.
        """
        values = self.constrained(position)
        numbers, unravel = ravel_pytree({name: values[name] for name in self.plain_names})
        moved = self._coordinates_of(values | unravel(numbers[order] * signs))
        new_position = ravel_pytree(self._unravel(position) | moved)[0]
        return new_position, self.log_prior(new_position)

    def recentred(
        self, peak: Float[Array, " unknown"], curvatures: Float[Array, " unknown"]
    ) -> tuple["Unknowns", Float[np.ndarray, " unknown"]]:
        """Returns the unknowns with fitted pseudo-observations, and the position that the peak has among those.

        `peak` is the posterior's in the non-centred form, and `curvatures` is the diagonal of the potential's Hessian
        there.
        """
        coordinates = self._unravel(peak)
        curvature_of = self._unravel(curvatures)
        values = self._site_values(coordinates)
        with isolated():
            sites = handlers.trace(handlers.substitute(self._sites, values)).get_trace()
        pseudo_observations: dict[str, Array] = {}
        for name in self.pseudo_observations:
            fitted = fitted_pseudo_observation(sites[name]["fn"], coordinates[name], curvature_of[name])
            pseudo_observations[name] = np.asarray(fitted)
            coordinates[name] = 0 * coordinates[name]
        unknowns = dataclasses.replace(self, pseudo_observations=pseudo_observations)
        return unknowns, np.asarray(ravel_pytree(coordinates)[0])

    def draws_for_a_new_series(self, name: str, draws: Params, key: jax.Array) -> np.ndarray:
        """Returns a new series' value of a parameter that varies, for each posterior draw of its centre and spread."""
        transform = biject_to(self.priors[name].support)
        normals = jax.random.normal(key, draws[name].shape)
        return np.asarray(transform(transform.inv(draws[name]) + draws[SPREAD.format(name)] * normals))

    def _sites(self) -> None:
        """This NumPyro program draws the parameters, and the series' values of those that vary, unconstrained."""
        values = sample_sites(self.priors)
        for name, scale in self.spread_scales.items():
            # With an exponential in place of softplus, the potential would rise too steeply for NUTS at wide spreads.
            softplus = ComposeTransform([SoftplusTransform(), AffineTransform(0.0, scale)])
            spread = numpyro.sample(SPREAD.format(name), InCoordinates(dist.HalfNormal(scale), softplus))
            centre = biject_to(self.priors[name].support).inv(values[name])
            series_shape = self.pseudo_observations[BY_SERIES.format(name)].shape[1:]
            numpyro.sample(BY_SERIES.format(name), dist.Normal(centre, spread).expand(series_shape))

    def _centred(self, program: Callable[[], object]) -> Callable[[], object]:
        config: dict[str, Any] = {name: PartialCentring(pseudo) for name, pseudo in self.pseudo_observations.items()}
        return handlers.reparam(program, config)

    @property
    def _program(self) -> Callable[[], object]:
        return self._centred(self._sites)

    def _site_values(self, coordinates: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        with isolated():
            return constrain_fn(self._program, (), {}, coordinates, return_deterministic=True)

    def _coordinates_of(self, values: Mapping[str, Array]) -> dict[str, jax.Array]:
        """Returns the coordinates at which the parameters with priors have these values."""
        sampled = {name: values[name] for name in _sampled_laws(self.priors)}
        with isolated():
            return unconstrain_fn(self._centred(partial(sample_sites, self.priors)), (), {}, sampled)

    def _zeros(self) -> dict[str, jax.Array]:
        """Returns zeros in the shape of each variable's unconstrained coordinates."""
        zeros = {}
        for name, law in _sampled_laws(self.priors).items():
            zeros[name] = jnp.zeros(biject_to(law.support).inverse_shape(law.shape()))
        for name in self.varying:
            zeros[SPREAD.format(name)] = jnp.zeros(())
            zeros[BY_SERIES.format(name)] = jnp.zeros(self.pseudo_observations[BY_SERIES.format(name)].shape[1])
        if self.hidden:
            zeros[HIDDEN] = jnp.zeros(self.hidden)
        return zeros

    def _unravel(self, position: Float[Array, " unknown"]) -> dict[str, jax.Array]:
        """Splits a position into the unconstrained coordinates of each variable."""
        unravel: Callable[[Any], dict[str, jax.Array]] = ravel_pytree(self._zeros())[1]
        return unravel(position)


def check_priors(method: str, priors: Mapping[str, Any]) -> None:
    """Raises unless there is a parameter to fit, and every uncertain one has a continuous prior."""
    if not priors:
        raise ModelError(
            f"{method} estimates the params that are NumPyro distributions, and there are none: give priors."
        )
    for name, prior in priors.items():
        if isinstance(prior, Draws) or getattr(typical_law(prior), "is_discrete", False):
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
        if name not in priors or shape_of(priors[name]):
            raise ValueError(f"vary names {name!r}, which is no single number with a prior. {suggestion(name, priors)}")
        if isinstance(priors[name], Conditional) or name in parents_of(priors):
            raise ValueError(
                f"vary names {name!r}, which depends on another site of params, or another on it. Give it a prior of "
                "its own, and combine it with the other in a coefficient."
            )
        for reserved in (SPREAD.format(name), BY_SERIES.format(name)):
            if reserved in priors:
                raise ValueError(f"vary needs the name {reserved!r} for itself: rename that parameter.")
    return varying


def parameter_draws(priors: Mapping[str, Any], count: int) -> dict[str, Array]:
    """Returns some independent draws of each parameter, which are the same at every call."""
    return _parameter_draws(dict(priors), jax.random.split(jax.random.key(0), (len(priors), count)))


@jit
def _parameter_draws(priors: dict[str, Any], keys: jax.Array) -> dict[str, Array]:
    return jax.vmap(partial(_one_draw, priors), 1)(keys)


def _one_draw(priors: Mapping[str, Any], keys: jax.Array) -> dict[str, Array]:
    """Returns a joint draw of the parameters, given a key for each."""
    key_of = dict(zip(priors, keys, strict=True))
    return in_turn(priors, lambda name, prior: prior.sample(key_of[name]))


def _sampled_laws(priors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a typical distribution of each parameter that is drawn, and not computed from others."""
    laws = {name: typical_law(prior) for name, prior in priors.items()}
    return {name: law for name, law in laws.items() if is_distribution(law)}
