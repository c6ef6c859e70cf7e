"""The law of a transition with jumps, as a mixture over their number in the gap, which is Poisson.

The parts of the mixture are, in order: no jump; one jump, in several parts that keep the shape of the law of its size;
and each count from two up, for which the sum of the sizes is taken as normal.

A size is a function of a standard normal `Z = 0.8 U + 0.6 V`, where `U` and `V` are independent standard normals. Each
Gauss-Hermite node of `U`, an outer node, gives one part. The inner nodes, of `V`, give that part's mean and covariance.
The squares of the two weights add up to 1. The share that `V` has gives each part a width, so that the parts overlap
and their mixture is a smooth density, and not a spike at each outer node.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp
from jaxtyping import Bool, Float
from scipy.special import ndtr

from sdeprob._runtime.arrays import Array, divide
from sdeprob.errors import ModelError
from sdeprob.inference.families import LOGNORMAL, NORMAL, Families
from sdeprob.inference.moments import StateMoments
from sdeprob.problem.builder import Builder, is_zero
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.state import Layout
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import is_distribution


def _normal_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nodes and the weights of the Gauss-Hermite rule for a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


_OUTER_NODES, _OUTER_WEIGHTS = _normal_rule(9)
_INNER_NODES, _INNER_WEIGHTS = _normal_rule(3)
_LEVELS = ndtr(0.8 * _OUTER_NODES[:, None] + 0.6 * _INNER_NODES)  # the size's quantile level at each pair of nodes
_LEAST_FACTOR = 1e-12  # by which one jump may multiply a lognormal component, so that its log is finite
_LEAST_MEAN = 1e-3  # the share of a positive component's mean that is left after jumps, however far down they go
_TINY = 1e-300  # keeps the log of a weight finite


class JumpSource(NamedTuple):
    """One `Jumps` of the model, with its size tabulated."""

    rate: Traced
    # It gives `[part, inner node, 1 + d]`. The last axis holds the part's weight, and then the state's displacement.
    size_table: Traced


class _JumpMixture(NamedTuple):
    """The law of the displacement by jumps. For a lognormal component it is the displacement of the log."""

    log_weights: Float[jax.Array, " part"]  # not normalised
    means: Float[jax.Array, "part d"]
    covariances: Float[jax.Array, "part d d"]


def jump_sources(builder: Builder) -> tuple[JumpSource, ...]:
    """Returns those of the model's jumps that move the state.

    The model's own problem can only draw a size, so each size is traced again here as a table of its quantiles.
    """
    layout = builder.model._layout
    is_scalar_state = not (layout.keys or layout.shapes[0])
    sources = []
    for number, jump in enumerate(builder.model.jumps):
        if is_zero(jump.rate) or is_zero(jump.size):
            continue
        name = f"jumps[{number}]"
        # With no `on`, a size has the form of the state. A scalar state is treated as its one component.
        moves_whole_state = jump.on is None and not is_scalar_state
        component = None if moves_whole_state else layout.component(f"{name}: on=", jump.on)
        size_table = builder.traced(f"{name}.size", jump.size, partial(_size_table, layout, component))
        sources.append(JumpSource(builder.traced(f"{name}.rate", jump.rate), size_table))
    return tuple(sources)


def with_jumps(
    problem: FullProblem,
    sources: tuple[JumpSource, ...],
    families: Families,
    most_jumps: int,
    start: Float[Array, " d"],
    span: Float[Array, "2"],
    diffused: StateMoments,
) -> tuple[Float[jax.Array, " part"], StateMoments]:
    """Returns the log weight and the moments of each part of the mixture, with the parts on the last axis.

    `span` holds the gap's start and end, and `diffused` the moments at its end if there is no jump. Rates and sizes are
    read at the middle of the gap, halfway between `start` and that mean.
    """
    middle = problem.floored(Point(span.mean(), (start + diffused.mean) / 2))
    length = span[1] - span[0]
    is_lognormal = np.array(families) == LOGNORMAL  # jumps then multiply the component, so their logs add up

    tables = [source.size_table(middle) for source in sources]
    # The parts of all sources go end to end. A part's weight is the same at each inner node, so the first is read.
    expected_counts = jnp.concatenate(
        [source.rate(middle) * length * table[:, 0, 0] for source, table in zip(sources, tables, strict=True)]
    )
    sizes = jnp.concatenate(tables)[..., 1:]
    factors = 1 + sizes / jnp.where(is_lognormal, middle.x, 1)
    sizes = jnp.where(is_lognormal, jnp.log(jnp.maximum(factors, _LEAST_FACTOR)), sizes)

    means, covariances = _moments_at_the_end(sizes, _reversion_slopes(problem, middle, is_lognormal), length)
    mixture = _poisson_mixture(expected_counts, means, covariances, most_jumps)
    # Normalising supplies Poisson's factor `exp(-λ)`, and shares out the chance of more than `most_jumps` jumps.
    return mixture.log_weights - logsumexp(mixture.log_weights), _displaced(diffused, mixture, families)


def _reversion_slopes(problem: FullProblem, point: Point, is_lognormal: Bool[np.ndarray, " d"]) -> Float[Array, " d"]:
    """Returns the rate at which the drift `b` makes a displacement of each component grow.

    That is `∂b/∂x`, or `∂b/∂x - b/x` for the log of a lognormal component.
    """
    slopes = jnp.diag(jax.jacfwd(lambda x: problem.drift(point._replace(x=x)))(point.x))
    return slopes - jnp.where(is_lognormal, problem.drift(point) / jnp.where(is_lognormal, point.x, 1), 0)


def _moments_at_the_end(
    sizes: Float[jax.Array, "part inner d"], slopes: Float[Array, " d"], length: Array
) -> tuple[Float[jax.Array, "part d"], Float[jax.Array, "part d d"]]:
    """Returns, for each part, the mean and the covariance of what is left of one jump at the end of the gap.

    The drift multiplies a jump by `exp(slope * time left)`. The time left is uniform over the gap, and is integrated
    out by the two-point Gauss-Legendre rule. Each component has only its own slope, so this leaves out what a jump in
    one component does to the drift of another within the gap.
    """
    legendre_nodes = np.array([[-1], [1]]) / 3**0.5
    decays = jnp.exp(slopes * length * (1 + legendre_nodes) / 2)
    # The axes `[part, time, inner node, d]` become `[part, time and inner node, d]`, which `weights` matches.
    remainders = (sizes[:, None] * decays[:, None]).reshape(len(sizes), -1, len(slopes))
    weights = np.tile(_INNER_WEIGHTS, 2) / 2
    means = (remainders * weights[:, None]).sum(1)
    centred = remainders - means[:, None]
    covariances = (centred[..., None] * centred[..., None, :] * weights[:, None, None]).sum(1)
    return means, covariances


def _poisson_mixture(
    expected_counts: Float[jax.Array, " part"],
    means: Float[jax.Array, "part d"],
    covariances: Float[jax.Array, "part d d"],
    most_jumps: int,
) -> _JumpMixture:
    """Returns the law of the sum of a gap's jumps, from the expected count and the moments of each part of one jump.

    If `λ` jumps are expected in all, then `n` jumps have the weight `λⁿ / n!`, and `n` times the moments of one.
    The weight of a single jump, `λ`, stays split among its parts. The moments of one jump are those of the mixture of
    these parts, by the law of total covariance. The result's parts are in the order that the module's docstring gives.
    """
    expected = expected_counts.sum()
    shares = divide(expected_counts, expected)
    mean = (shares[:, None] * means).sum(0)
    centred = means - mean
    covariance = (shares[:, None, None] * (covariances + centred[..., None] * centred[:, None])).sum(0)

    counts = np.arange(2.0, most_jumps + 1)
    log_weights_of_several = counts * jnp.log(expected + _TINY) - gammaln(counts + 1)
    return _JumpMixture(
        log_weights=jnp.hstack([0.0, jnp.log(expected_counts + _TINY), log_weights_of_several]),
        means=jnp.concatenate([0 * mean[None], means, counts[:, None] * mean]),
        covariances=jnp.concatenate([0 * covariance[None], covariances, counts[:, None, None] * covariance]),
    )


def _displaced(diffused: StateMoments, jumps: _JumpMixture, families: Families) -> StateMoments:
    """Returns the moments of the state after the diffusion and each part of the jumps, with the parts last.

    A normal displacement `J` is added to the state, except that a lognormal component is multiplied by `exp(J)`.

    `J` is independent of the diffusion. Let `R` be the state's covariance with each lognormal component divided by its
    mean, and `C` the covariance of `J`. Then `R[i, j]` becomes

        (1 + R[i, j]) exp(C[i, j]) - 1    if both components are lognormal,
        R[i, j] + C[i, j]                 otherwise.

    Where just one is lognormal, that follows from Stein's lemma: `Cov(J[i], exp(J[j])) = C[i, j] E[exp(J[j])]`.
    """
    is_lognormal = np.array(families) == LOGNORMAL
    are_both_lognormal = np.outer(is_lognormal, is_lognormal)

    units = jnp.where(is_lognormal, diffused.mean, 1)
    relative = diffused.covariance / jnp.outer(units, units)
    # For independent factors, `1 + relative covariance` multiplies, and that of `exp(J)` is `exp(Cov J)`.
    multiplied = (1 + relative) * jnp.exp(jnp.where(are_both_lognormal, jumps.covariances, 0)) - 1
    relative = jnp.where(are_both_lognormal, multiplied, relative + jumps.covariances)

    variances = jnp.diagonal(jumps.covariances, 0, 1, 2)
    growth = jnp.exp(jnp.where(is_lognormal, jumps.means + variances / 2, 0))  # E[exp(J)]
    means = jnp.where(is_lognormal, diffused.mean * growth, diffused.mean + jumps.means)
    # Jumps are added to a gamma component, and may take its mean below 0, where that family has no density.
    means = jnp.where(np.array(families) == NORMAL, means, jnp.maximum(means, _LEAST_MEAN * diffused.mean))
    new_units = units * growth  # `[part, d]`: the new mean of a lognormal component, and 1 for any other
    covariances = relative * new_units[..., None] * new_units[:, None]
    return StateMoments(means.T, jnp.moveaxis(covariances, 0, -1))


def _size_table(layout: Layout, component: int | None, argument: str, size: Any) -> Float[jax.Array, "part inner _"]:
    """Returns the table of `JumpSource.size_table`, from a size as the user's function gives it.

    The size moves one `component`, or has the state's form if that is `None`. At most one number in it may be random.
    """
    if component is None:
        size = layout.arranged(argument, size)
    entries = dict(size) if isinstance(size, Mapping) else {None: size}
    random_keys = [key for key, entry in entries.items() if is_distribution(entry)]
    if len(random_keys) > 1 or any(np.prod(entries[key].shape()) > 1 for key in random_keys):
        raise ModelError(f"{argument} has several random numbers, and fit takes one: declare a Jumps for each.")

    def displacement(random_value: Array) -> jax.Array:
        # A size that is no dict is held under the key `None`, so that both forms are treated alike.
        known = entries | dict.fromkeys(random_keys, random_value)
        if component is not None:
            return jnp.asarray(known[None]).reshape(()) * np.eye(1, layout.size, component)[0]
        return jnp.asarray(layout.flatten(argument, known.get(None, known)))

    # A size that is not random has one part, and `displacement` ignores its values.
    weights: Array = np.ones(1)
    values: Array = np.zeros((1, len(_INNER_NODES)))
    if random_keys:
        weights, values = _quantiles_by_part(argument, entries[random_keys[0]])
    weight_at_each_node = weights[:, None] + 0 * values
    return jnp.concatenate([weight_at_each_node[..., None], jax.vmap(jax.vmap(displacement))(values)], -1)


def _quantiles_by_part(argument: str, law: Any) -> tuple[Float[Array, " part"], Float[Array, "part inner"]]:
    """Returns the weight of each part of a size's NumPyro distribution, and the sizes at that part's inner nodes.

    If the law is itself a mixture, each of its members gets a part for every outer node.
    """
    try:
        if not hasattr(law, "mixing_distribution"):
            return _OUTER_WEIGHTS, law.icdf(_LEVELS[..., None])[..., 0]
        if hasattr(law, "component_distributions"):  # its members may be of different families
            sizes = jnp.stack([member.icdf(_LEVELS) for member in law.component_distributions])
        else:
            sizes = jnp.moveaxis(law.component_distribution.icdf(_LEVELS[..., None]), -1, 0)
    except (NotImplementedError, ImportError) as error:
        raise ModelError(
            f"{argument} is a {type(law).__name__}, and fit needs its quantile function, which NumPyro lacks. "
            "Use a Normal, LogNormal, Laplace, Exponential or Pareto, or a transform or a mixture of those."
        ) from error
    weights = law.mixing_distribution.probs[:, None] * _OUTER_WEIGHTS
    return weights.ravel(), sizes.reshape(-1, len(_INNER_NODES))
