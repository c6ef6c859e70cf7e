"""Partial centring: the coordinates in which a hierarchical prior is sampled.

Let a value have the location `c` and the scale `τ` on its unconstrained scale, where both depend on other parameters.
Suppose that the data amounted to one normal observation `y` of it, with precision `p`. Given `c` and `τ`, it would be

    c + (1 - s) (y - c) + τ sqrt(s) z,    where s = 1 / (1 + p τ²),

for a standard normal `z`, which is taken as its coordinate. Any such pseudo-observation gives the same posterior, and a
good one makes it easy to sample. NumPyro's `LocScaleReparam` has the limits `p = 0` and `p = ∞`, each of which suits
only weak or only strong data, as `benchmarks/README.md` shows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import digamma, polygamma
from jaxtyping import Float
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, Transform
from numpyro.infer.reparam import Reparam

from sdeprob._runtime.arrays import Array

_LEAST_RATIO = 1e-3  # of a pseudo-observation's precision to the prior's, since a precision must be positive


class _Image(constraints.Constraint):
    """The values that a transform gives. `biject_to` of it is that transform."""

    def __init__(self, transform: Transform):
        self.transform = transform

    def __call__(self, value: Array) -> Array:
        return self.transform.codomain(value)

    def tree_flatten(self) -> tuple[tuple[Transform], tuple[tuple[str], dict[str, Any]]]:
        return (self.transform,), (("transform",), {})


biject_to.register(_Image, lambda image: image.transform)


class InCoordinates(dist.Distribution):
    """A distribution that NumPyro's inference unconstrains by a given transform, in place of its usual one."""

    pytree_data_fields = ("law", "transform")

    def __init__(self, law: dist.Distribution, transform: Transform):
        self.law = law
        self.transform = transform
        super().__init__(law.batch_shape, law.event_shape, validate_args=False)

    @property
    def support(self) -> _Image:  # type: ignore[override]
        return _Image(self.transform)

    def log_prob(self, value: Array) -> Array:  # type: ignore[override]
        return self.law.log_prob(value)


class PartialCentring(Reparam):
    """Gives a site the coordinate `z`, for a pseudo-observation that holds `y` and `p`."""

    def __init__(self, pseudo_observation: Float[Array, "2 ..."]):
        self.pseudo_observation = pseudo_observation

    def __call__(self, name: str, law: dist.Distribution, value: Array | None) -> tuple[InCoordinates, None]:
        observation, precision = self.pseudo_observation
        location, scale = _required_location_and_scale(law)
        shrinkage = 1 / (1 + precision * scale**2)
        affine = AffineTransform(location + (1 - shrinkage) * (observation - location), scale * shrinkage**0.5)
        return InCoordinates(law, ComposeTransform([affine, biject_to(law.support)])), None


def fitted_pseudo_observation(law: dist.Distribution, offsets: Array, curvatures: Array) -> Float[jax.Array, "2 ..."]:
    """Returns the `y` and the `p` that explain a posterior's peak, at which the site has this law.

    `offsets` are the site's coordinates there for `p = 0`, and `curvatures` is the diagonal of the potential's Hessian
    in them. With `r = p τ²`, a pseudo-observation would give the curvature `1 + r`, and the offset
    `(y - c) / τ · r / (1 + r)`. These two are solved for `y` and `p`, with which the peak has `z = 0`.
    """
    location, scale = _required_location_and_scale(law)
    ratio = jnp.maximum(curvatures - 1, _LEAST_RATIO)
    return jnp.stack([location + scale * offsets * (1 + 1 / ratio), ratio / scale**2])


def location_and_scale(law: Any) -> tuple[Array, Array] | None:
    """Returns the location and the scale of a law on its unconstrained scale, or `None` if they are not known."""
    if isinstance(law, dist.ExpandedDistribution | dist.Independent):
        return location_and_scale(law.base_dist)
    if isinstance(law, dist.Normal | dist.LogNormal | dist.StudentT | dist.Cauchy | dist.Laplace | dist.Logistic):
        return jnp.asarray(law.loc), jnp.asarray(law.scale)
    if isinstance(law, dist.MultivariateNormal):
        return jnp.asarray(law.loc), jnp.linalg.norm(law.scale_tril, axis=-1)
    # These are the mean and the standard deviation of a gamma variable's log, and of a beta variable's logit.
    if isinstance(law, dist.Gamma):
        shape = jnp.asarray(law.concentration, float)
        return digamma(shape) - jnp.log(law.rate), jnp.sqrt(polygamma(1, shape))
    if isinstance(law, dist.Beta):
        first = jnp.asarray(law.concentration1, float)
        second = jnp.asarray(law.concentration0, float)
        return digamma(first) - digamma(second), jnp.sqrt(polygamma(1, first) + polygamma(1, second))
    return None


def _required_location_and_scale(law: dist.Distribution) -> tuple[Array, Array]:
    known = location_and_scale(law)
    assert known is not None
    return known
