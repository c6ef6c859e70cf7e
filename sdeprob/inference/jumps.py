"""Jumps within a gap, as a mixture over their number. One jump keeps the shape of its size, and more are normal."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp
from scipy.special import ndtr

from sdeprob._runtime.arrays import Array, divide
from sdeprob.errors import ModelError
from sdeprob.inference.families import LOGNORMAL, Families
from sdeprob.inference.moments import Moments
from sdeprob.problem.builder import Builder, is_zero
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import is_distribution

# A size is a function of a standard normal, which is split in two: one part picks a component, and one spreads it.
(_OUTER, _OUTER_WEIGHTS), (_INNER, _INNER_WEIGHTS) = (np.polynomial.hermite_e.hermegauss(count) for count in (9, 3))
_LEVELS = ndtr(0.8 * _OUTER[:, None] + 0.6 * _INNER)
_OUTER_WEIGHTS = _OUTER_WEIGHTS / _OUTER_WEIGHTS.sum()
_INNER_WEIGHTS = _INNER_WEIGHTS / _INNER_WEIGHTS.sum()


class Kind(NamedTuple):
    rate: Traced
    nodes: Traced  # [component of the mixture, inner node, 1 + d]: its weight, and the displacement


def kinds_of(builder: Builder) -> tuple[Kind, ...]:
    """The jumps that move the state."""
    kinds = []
    layout = builder.model._layout
    for number, jump in enumerate(builder.model.jumps):
        if not (is_zero(jump.rate) or is_zero(jump.size)):
            name = f"jumps[{number}]"
            is_whole = jump.on is None and (layout.keys or layout.shapes[0])
            on = None if is_whole else layout.component(f"{name}: on=", jump.on)
            nodes = builder.traced(f"{name}.size", jump.size, partial(_nodes, layout, on))
            kinds.append(Kind(builder.traced(f"{name}.rate", jump.rate), nodes))
    return tuple(kinds)


def with_jumps(
    problem: FullProblem,
    kinds: tuple[Kind, ...],
    families: Families,
    most: int,
    start: Array,
    span: Array,
    law: Moments,
) -> tuple[Array, Moments]:
    """Log weights, and moments with a last axis for the mixture. `law` is that of the diffusion alone."""
    point = problem.floored(Point(span.mean(), (start + law.mean) / 2))
    length = span[1] - span[0]
    is_relative = np.array(families) == LOGNORMAL  # a jump then multiplies, and its logs add up
    tables = [kind.nodes(point) for kind in kinds]
    weights = jnp.concatenate(
        [kind.rate(point) * length * one[:, 0, 0] for kind, one in zip(kinds, tables, strict=True)]
    )
    sizes = jnp.concatenate(tables)[..., 1:]
    sizes = jnp.where(is_relative, jnp.log(jnp.maximum(1 + sizes / jnp.where(is_relative, point.x, 1), 1e-12)), sizes)

    # The drift wears a jump down for the rest of the gap, which is uniform.
    slope = jnp.diag(jax.jacfwd(lambda x: problem.drift(point._replace(x=x)))(point.x))
    slope -= jnp.where(is_relative, problem.drift(point) / jnp.where(is_relative, point.x, 1), 0)
    left = jnp.exp(slope * length * (1 + np.array([[-1], [1]]) / 3**0.5) / 2)
    sizes = (sizes[:, None] * left[:, None]).reshape(len(sizes), -1, len(start))
    inner = np.tile(_INNER_WEIGHTS, 2) / 2

    means = (sizes * inner[:, None]).sum(1)
    apart = sizes - means[:, None]
    covariances = (apart[..., None] * apart[..., None, :] * inner[:, None, None]).sum(1)
    expected = weights.sum()
    shares = divide(weights, expected)
    counts = np.arange(2.0, most + 1)
    mean = (shares[:, None] * means).sum(0)
    covariance = (shares[:, None, None] * (covariances + (means - mean)[..., None] * (means - mean)[:, None])).sum(0)
    means = jnp.concatenate([0 * mean[None], means, counts[:, None] * mean])
    covariances = jnp.concatenate([0 * covariance[None], covariances, counts[:, None, None] * covariance])
    logs = jnp.hstack([0.0, jnp.log(weights + 1e-300), counts * jnp.log(expected + 1e-300) - gammaln(counts + 1)])

    both = np.outer(is_relative, is_relative)
    scale = jnp.where(is_relative, law.mean, 1)
    relative = law.covariance / jnp.outer(scale, scale)
    relative = jnp.where(both, (1 + relative) * jnp.exp(jnp.where(both, covariances, 0)) - 1, relative + covariances)
    growth = jnp.exp(jnp.where(is_relative, means + jnp.diagonal(covariances, 0, 1, 2) / 2, 0))
    moved = jnp.where(is_relative, law.mean * growth, law.mean + means)
    scale = scale * growth
    moved = jnp.where(np.array(families) == "normal", moved, jnp.maximum(moved, 1e-3 * law.mean))
    return logs - logsumexp(logs), Moments(moved.T, jnp.moveaxis(relative * scale[..., None] * scale[:, None], 0, -1))


def _nodes(layout: Layout, on: int | None, argument: str, value: Any) -> Array:
    parts = (
        dict(value)
        if isinstance(value := value if on is not None else layout.arranged(argument, value), Mapping)
        else {None: value}
    )
    random = [key for key, part in parts.items() if is_distribution(part)]
    if len(random) > 1 or any(np.prod(parts[key].shape()) > 1 for key in random):
        raise ModelError(f"{argument} has several random numbers, and fit takes one: declare a Jumps for each.")

    def displaced(size: Array) -> Array:
        own = parts | dict.fromkeys(random, size)
        if on is not None:
            return jnp.asarray(own[None]).reshape(()) * np.eye(1, layout.size, on)[0]
        return jnp.asarray(layout.flatten(argument, own.get(None, own)))

    weights, sizes = _components(argument, parts[random[0]]) if random else (np.ones(1), np.zeros((1, len(_INNER))))
    return jnp.concatenate([(weights[:, None] + 0 * sizes)[..., None], jax.vmap(jax.vmap(displaced))(sizes)], -1)


def _components(argument: str, law: Any) -> tuple[Array, Array]:
    """The weight of each, and the sizes at its inner nodes."""
    try:
        if not hasattr(law, "mixing_distribution"):
            return _OUTER_WEIGHTS, law.icdf(_LEVELS[..., None])[..., 0]
        if hasattr(law, "component_distributions"):
            sizes = jnp.stack([one.icdf(_LEVELS) for one in law.component_distributions])
        else:
            sizes = jnp.moveaxis(law.component_distribution.icdf(_LEVELS[..., None]), -1, 0)
    except (NotImplementedError, ImportError) as error:
        raise ModelError(
            f"{argument} is a {type(law).__name__}, and fit needs its quantile function, which NumPyro lacks. "
            "Use a Normal, LogNormal, Laplace, Exponential or Pareto, or a transform or a mixture of those."
        ) from error
    return (law.mixing_distribution.probs[:, None] * _OUTER_WEIGHTS).ravel(), sizes.reshape(-1, len(_INNER))
