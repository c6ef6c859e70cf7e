"""A filter on a grid, for rows that each hide at most one number, such as a variance (Kitagawa, 1987).

Each row has nodes `x[j]` for its hidden number, which are the midpoints of cells of width `w[j]`. With `p` for the
filtering probabilities of the nodes of the row before, the recursion is

    q[j] = w[j] · measurement density(x[j]) · Σ_i p[i] · transition density(x[i] → x[j]).

The sum of `q` is the row's likelihood, and `q` over that sum is the next `p`. The nodes are evenly spaced on a
variance-stabilising scale: the number itself if its family is normal, its square root if gamma, its log if lognormal.

There are two filters. The adaptive one places each row's nodes where the rows before it point, and so holds for any
parameters. The fixed one keeps the ranges that the adaptive one found. It can then compute the transitions of all rows
together, which is several times as quick.

A *part* is one member of the mixture over jumps in a `TransitionLaw`, and a *step* is the transition over one gap.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from sdeprob._runtime.arrays import Array, chunk_rows, divide, middle_levels
from sdeprob._runtime.interpolation import lagrange_weights
from sdeprob._tracing.batching import over_paths
from sdeprob.inference.families import FAMILIES, GAMMA, LOGNORMAL, NORMAL, marginal
from sdeprob.inference.likelihood import OneStepPredictions, Params, Steps, split_params
from sdeprob.inference.moments import SQUARINGS
from sdeprob.inference.series import FIXED, ObservedSeries, SeriesLikelihood, StartLaw, TransitionLaw

# The family of the hidden number may differ from row to row, so arrays hold it as one of these codes.
_NORMAL = FAMILIES.index(NORMAL)
_GAMMA = FAMILIES.index(GAMMA)
_LOGNORMAL = FAMILIES.index(LOGNORMAL)

# These set the nodes of the fixed filter.
_NODE_COUNTS = (24, 32, 40, 48, 64, 96, 144)  # the choices are few, since each is compiled anew
_KEPT_COUNT = 0.82  # the present count stays if the one now needed is at least this share of it
_MARGIN = 0.06  # the share of a row's range that is added at each end
_USUAL_SPACING = 1.5  # standard deviations of a step, at which the midpoint rule errs by 3e-4
_USUAL_ROWS = 0.9  # the share of the rows whose nodes are at least that close
_WIDEST_SPACING = 2.2  # standard deviations of a step in any row, at which the rule errs by 0.03
_BLOCK_ENTRIES = 2**16  # the entries of the transition matrices that are held at once, so that they stay in the cache

# The fixed filter interpolates the moments of a step from a few knots, if the errors are below these shares of the
# step's standard deviation.
_KNOT_COUNTS = (3, 6, 12)
_MEAN_KNOT_ERROR = 2e-3  # for the mean over a row's nodes, in 99% of the cases
_WORST_KNOT_ERROR = 0.03  # for any node, whose variance could otherwise turn negative

# These set the nodes of the adaptive filter, which first searches a wide range for the one that holds the number.
_ADAPTIVE_NODES = 64
_SEARCH_NODES = 96
_SEARCH_REACH = 7  # standard deviations on each side of a prediction or a measurement
_START_MARGIN = 0.2  # the share of the likely range of a random start that the search adds at each end
_TAIL = 1e-6  # the chance that is left out beyond each end of a row's range

_TINY = 1e-290  # keeps chances and the arguments of logs above 0


class _FixedPass(NamedTuple):
    """The results of the fixed filter."""

    terms: Float[jax.Array, " row"]  # of the log likelihood
    chances: Float[jax.Array, "row node"]  # the filtering probabilities
    laws: TransitionLaw  # of each row, from each node of the row before
    nodes: Float[jax.Array, "d row node"]


class _AdaptivePass(NamedTuple):
    """The results of the adaptive filter, for one row or for all. Lengths are on the stabilised scale."""

    terms: Float[jax.Array, "..."]  # of the log likelihood
    ranges: Float[jax.Array, "... 2"]  # the lowest and the highest likely value of the hidden number
    step_deviations: Float[jax.Array, "..."]  # of the step into the row, or 0 if the hidden number takes none


class _RowInputs(NamedTuple):
    """What the adaptive filter reads of one row."""

    values: Float[jax.Array, " d"]
    is_seen: Bool[jax.Array, " d"]
    is_hidden: Bool[jax.Array, " d"]
    family: Int[jax.Array, ""]
    edges: Float[jax.Array, " edge"]
    is_first: Bool[jax.Array, ""]
    is_fixed_start: Bool[jax.Array, ""]
    start_range: Float[jax.Array, "2"]
    noise_deviations: Float[jax.Array, " d"]


class _FilteringLaw(NamedTuple):
    """The law of the state in one row, given the data so far."""

    nodes: Float[jax.Array, "d node"]
    chances: Float[jax.Array, " node"]


class GridFilter(SeriesLikelihood):
    """The likelihood by a filter on a grid. Only `unadapted_terms` is of use until `adapted` has placed the nodes.

    Attributes:
        ranges: The two ends of each row's nodes in the fixed filter, on the stabilised scale.
        start_ranges: The range on that scale which the adaptive filter searches in a row that begins a series.
        nodes_needed: The number of nodes that would resolve every step. It may be more than `node_count`.
        node_count: The number of nodes in each row of the fixed filter.
        knots: The number of points from which a row's transitions are interpolated, or 0 to compute each node's.
    """

    ranges: Float[Array, "row 2"]
    start_ranges: Float[Array, "row 2"]
    nodes_needed: Float[Array, ""] | None = None
    node_count: int = eqx.field(static=True, default=_NODE_COUNTS[0])
    knots: int = eqx.field(static=True, default=0)
    method = "filter on a grid"
    step_counts = (1, 2, 4, 8, 16)
    first_steps = 1
    takes_traced_steps = False
    is_costly = True

    @classmethod
    def of(cls, series: ObservedSeries, likely_starts: Float[np.ndarray, "2 d"]) -> "GridFilter":
        """Returns a filter with no nodes placed. `likely_starts` bounds the likely start of each component."""
        hidden_component = series.is_hidden.argmax(0)
        ends = np.array([likely_starts.min(0)[hidden_component], likely_starts.max(0)[hidden_component]])
        start_ranges = np.asarray(_stabilised(ends, _hidden_families(series))).T
        return cls(series, np.zeros(start_ranges.shape), _widened(start_ranges, _START_MARGIN))

    @property
    def has_too_few_nodes(self) -> bool:
        """Whether over a quarter more nodes are needed than the filter has.

        That can happen only if even the largest of `_NODE_COUNTS` is too small. The fit then warns.
        """
        return self.nodes_needed is not None and bool(self.nodes_needed > 1.25 * self.node_count)

    def terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        return self._fixed_pass(params, steps).terms

    def unadapted_terms(self, params: Params, steps: Steps) -> Float[jax.Array, " row"]:
        return _adaptive_pass(self.series, self.start_ranges, params, steps).terms

    def adapted(self, params: Params) -> "GridFilter":
        """Returns the filter with the ranges and the numbers of nodes and of knots that these parameters need."""
        series = self.series
        adaptive = jax.device_get(_compiled_adaptive_pass(series, self.start_ranges, params, 1))
        # Parameters at which the adaptive filter fails say nothing of where the nodes belong, so those stay as they
        # are.
        if not np.isfinite(adaptive.ranges).all():
            return self
        ranges = _widened(adaptive.ranges, _MARGIN)

        needed = _nodes_needed(series, ranges, np.nan_to_num(adaptive.step_deviations))
        node_count = next((count for count in _NODE_COUNTS if count >= needed), _NODE_COUNTS[-1])
        # A slightly smaller count would save little work, and would have to be compiled.
        if _KEPT_COUNT * self.node_count <= node_count <= self.node_count:
            node_count = self.node_count

        knots = _knots_needed(series, ranges, params)
        return dataclasses.replace(
            self, ranges=ranges, nodes_needed=np.asarray(needed), node_count=node_count, knots=knots
        )

    def predicted(self, params: Params, steps: Steps, key: jax.Array) -> OneStepPredictions:
        series = self.series
        terms, chances, laws, nodes = self._fixed_pass(params, steps)
        measurement_key, node_key, offset_key = jax.random.split(key, 3)

        def nodes_as_parts(array: Array) -> Array:
            """Turns the axes `[..., part, row, node]` into `[..., part and node, row]`."""
            return array.swapaxes(-1, -2).reshape(*array.shape[:-3], -1, len(terms))

        # A row's predictive law is the mixture of the transitions from the nodes of the row before.
        weighted = laws._replace(log_weights=laws.log_weights + jnp.log(jnp.roll(chances, 1, 0)))
        draws, scores = series.draws_and_scores(
            weighted.map(nodes_as_parts), series.noise_deviations(params), measurement_key
        )

        # A drawn state is spread over its node's cell, so that a last state has a continuous law.
        cells = jax.random.categorical(node_key, jnp.log(chances)) + jax.random.uniform(offset_key, terms.shape)
        drawn, _ = _nodes_of_all_rows(series, self.ranges, (cells / self.node_count)[:, None])
        states = jnp.where(_is_fixed_start(series), nodes[..., 0], drawn[..., 0])
        return OneStepPredictions(terms, draws, scores, states.T)

    def _fixed_pass(self, params: Params, steps: Steps) -> _FixedPass:
        """Runs the filter on the nodes within `ranges`."""
        series = self.series
        nodes, widths = _nodes_of_all_rows(series, self.ranges, middle_levels(self.node_count))

        # Where `x0` fixes the hidden number, all the nodes are at that value and share the weight equally.
        is_fixed = _is_fixed_start(series)[:, None]
        start = series.start_laws(params, nodes)
        nodes = jnp.where(is_fixed & series.is_hidden[..., None], start.mean, nodes)
        widths = jnp.where(is_fixed, 1 / self.node_count, widths)

        priors = jnp.where(series.is_first[:, None], _start_density(series, start.log_density, series.is_hidden), 1)
        has_noise = series.is_seen & series.is_hidden
        measurements = _measurement_density(series, nodes, series.values, has_noise, series.noise_deviations(params))

        if self.knots:
            laws = _interpolated_transitions(series, params, nodes, self.knots, steps)
        else:
            laws = series.transitions(params, nodes, steps)
        likelihoods, chances = _forward_recursion(series, laws, nodes, widths * priors * measurements)
        return _FixedPass(jnp.log(likelihoods), chances, laws, nodes)


def squarings_for(rate: float, gap: float) -> int:
    """Returns the squarings of a matrix exponential over a gap, for a drift whose slope is about `rate`.

    They are few, since this filter takes a step from every node. Even at a rate eight times as high, they bring the
    exponent of the Taylor series down to 0.3.
    """
    halvings = math.ceil(math.log2(max(8 * rate * gap / 0.3, 1)))
    return int(np.clip(halvings, 0, SQUARINGS))


# The nodes and their weights, which both filters use.


def _hidden_families(series: ObservedSeries) -> Int[jax.Array, " row"]:
    """Returns the code of the family of each row's hidden number, or of the first component if the row hides none."""
    codes = jnp.array([FAMILIES.index(family) for family in series.families])
    return codes[series.is_hidden.argmax(0)]


def _is_fixed_start(series: ObservedSeries) -> Bool[Array, " row"]:
    """Returns whether each row begins a series with a hidden number that `x0` fixes."""
    return series.is_first & (series.is_hidden & series.starts_as(FIXED)[:, None]).any(0)


def _by_family(family: Array, normal: Array | int, gamma: Array, lognormal: Array) -> jax.Array:
    """Selects among three values by the code of a family."""
    return jnp.where(family == _NORMAL, normal, jnp.where(family == _GAMMA, gamma, lognormal))


def _stabilised(x: Array, family: Array) -> jax.Array:
    """Returns `x` on the scale on which the size of its noise is about constant."""
    return _by_family(family, x, jnp.sqrt(jnp.abs(x)), jnp.log(jnp.abs(x) + _TINY))


def _lower_end(low: Array, family: Array) -> jax.Array:
    """Returns the lower end of a range on the stabilised scale, where a square root cannot be negative."""
    return jnp.where(family == _GAMMA, jnp.maximum(low, 0), low)


def _widened(ranges: Float[np.ndarray, "row 2"], share: float) -> Float[np.ndarray, "row 2"]:
    """Returns the ranges with this share of their length added at each end."""
    return ranges + np.ptp(ranges, axis=1, keepdims=True) * [-share, share]


def _nodes(
    values: Float[Array, "d ..."],
    is_hidden: Bool[Array, "d ..."],
    family: Int[Array, "..."],
    ends: Float[Array, "2 ..."],
    levels: Float[Array, "... node"],
) -> tuple[Float[jax.Array, "d ... node"], Float[jax.Array, "... node"]]:
    """Returns the states whose hidden number is at these shares of its range, and the width of each one's cell.

    The arrays are for one row, or have an axis for all rows. The other components keep their observed values. In a row
    that hides nothing, all nodes are the observed state. Their widths add up to 1, so that the sum over the nodes is
    just the density of that state.
    """
    count = levels.shape[-1]
    is_hidden = is_hidden[..., None]
    family = family[..., None]
    low = _lower_end(ends[0][..., None], family)
    high = ends[1][..., None]
    stabilised = low + (high - low) * levels
    # The mask keeps the exponential finite in the rows that do not use it.
    x = _by_family(family, stabilised, stabilised**2, jnp.exp(stabilised * (family == _LOGNORMAL)))
    # A cell's width is in units of `x`, as the densities are, so it has the factor `dx / d(stabilised)`.
    jacobians = _by_family(family, 1, 2 * stabilised, x)
    widths = jacobians * (high - low) / count
    return jnp.where(is_hidden, x, values[..., None]), jnp.where(is_hidden.any(0), widths, 1 / count)


def _nodes_of_all_rows(
    series: ObservedSeries, ranges: Float[Array, "row 2"], levels: Float[Array, "... node"]
) -> tuple[Float[jax.Array, "d row node"], Float[jax.Array, "row node"]]:
    return _nodes(series.values, series.is_hidden, _hidden_families(series), ranges.T, levels)


def _measurement_density(
    series: ObservedSeries,
    nodes: Float[Array, "d ... node"],
    values: Float[Array, "d ..."],
    has_noise: Bool[Array, "d ..."],
    noise_deviations: Float[Array, "d ..."],
) -> Float[jax.Array, "... node"] | float:
    """Returns the density of the values that were measured with noise, if the true state is at each node."""
    if not any(series.is_noisy):
        return 1.0
    variances = jnp.where(has_noise, noise_deviations**2, 1)
    log_densities = marginal(NORMAL, nodes, variances[..., None], values[..., None]).log_density
    return jnp.exp((log_densities * has_noise[..., None]).sum(0))


def _start_density(
    series: ObservedSeries, log_densities: Float[Array, "d ... node"], is_hidden: Bool[Array, "d ..."]
) -> Float[jax.Array, "... node"]:
    """Returns the density that `x0` gives the hidden number at each node, or 1 if `x0` gives it no distribution."""
    has_prior = is_hidden & series.has_start_density.reshape(-1, *[1] * (is_hidden.ndim - 1))
    return jnp.exp(jnp.where(has_prior[..., None], log_densities, 0).sum(0))


# The fixed filter.


def _forward_recursion(
    series: ObservedSeries, laws: TransitionLaw, nodes: Float[Array, "d row node"], weights: Float[Array, "row node"]
) -> tuple[Float[jax.Array, " row"], Float[jax.Array, "row node"]]:
    """Returns each row's likelihood, and the filtering probabilities of its nodes.

    `weights` holds every factor of the recursion but the transition density. The matrices of that density are computed
    for a block of rows at a time.
    """
    rows, count = weights.shape
    # Each row has a matrix of `count²` entries for each part of its mixture.
    block_size = min(max(_BLOCK_ENTRIES // count**2 // len(laws.log_weights), 1), rows)
    rows_by_block = chunk_rows(rows, block_size)

    def in_blocks(array: Array) -> jax.Array:
        """Turns the axes `[..., row, node]` into `[block, ..., row in the block, node]`."""
        return jnp.moveaxis(array[..., rows_by_block, :], -3, 0)

    def filter_row(chances: jax.Array, row: tuple[jax.Array, Array]) -> tuple[jax.Array, Any]:
        matrix, weights = row
        # `_TINY` keeps the division defined where every node's density underflows, so that later rows are not NaN.
        joint = (chances @ matrix) * weights + _TINY
        likelihood = joint.sum()
        chances = joint / likelihood
        return chances, (likelihood, chances)

    def filter_block(chances: jax.Array, block: tuple[TransitionLaw, Array, Array, Array]) -> tuple[jax.Array, Any]:
        laws, nodes, weights, is_first = block
        # The new axes broadcast to `[row, node of the row before, node of this row]`.
        log_matrices = series.log_density(laws.map(lambda array: array[..., None]), nodes[:, :, None])
        # A matrix of ones makes the first row of a series independent of the row before it.
        matrices = jnp.exp(jnp.where(is_first[..., None], 0, log_matrices))
        return jax.lax.scan(filter_row, chances, (matrices, weights))

    blocks = jax.tree.map(in_blocks, (laws, nodes, weights, series.is_first[:, None]))
    # Any initial chances that add up to 1 would do, since the first row begins a series.
    _, (likelihoods, chances) = jax.lax.scan(filter_block, jnp.full(count, 1 / count), blocks)
    # The last block was filled up with repeats of the last row, whose results are dropped.
    return likelihoods.ravel()[:rows], chances.reshape(-1, count)[:rows]


def _interpolated_transitions(
    series: ObservedSeries, params: Params, nodes: Float[jax.Array, "d row node"], knots: int, steps: Steps
) -> TransitionLaw:
    """Returns the transitions from the nodes, as polynomials in the hidden number through so many Chebyshev points.

    Solving the moments' equations from every node is costly, and the moments are smooth in the starting point. So they
    are solved only from those points, the knots, which span each row's nodes.
    """
    chebyshev = np.cos(np.pi * (np.arange(knots) + 0.5) / knots)
    lowest = nodes[..., :1]
    spans = nodes[..., -1:] - lowest
    laws_from_knots = series.transitions(params, lowest + spans * (1 + chebyshev) / 2, steps)
    weights = lagrange_weights(list(chebyshev), _scaled_origins(series, nodes))

    def interpolated(at_knots: Array) -> Any:
        return sum(at_knots[..., [knot]] * weight for knot, weight in enumerate(weights))

    return laws_from_knots.map(interpolated)


def _scaled_origins(series: ObservedSeries, nodes: Float[jax.Array, "d row node"]) -> Float[jax.Array, "row node"]:
    """Returns the hidden number at the nodes from which each row's transitions set out, mapped linearly to [-1, 1]."""
    # Only the hidden component differs between nodes, so a sum over the components picks it out.
    from_lowest = (nodes - nodes[..., :1]).sum(0)
    spans = (nodes[..., -1:] - nodes[..., :1]).sum(0)
    scaled = 2 * divide(from_lowest, spans) - 1
    # A transition sets out from the row before, or in a first row from that row itself, as in `series.transitions`.
    return jnp.where(series.is_first[:, None], scaled, jnp.roll(scaled, 1, 0))


def _nodes_needed(
    series: ObservedSeries, ranges: Float[np.ndarray, "row 2"], step_deviations: Float[np.ndarray, " row"]
) -> float:
    """Returns the number of nodes at which each row's spacing resolves the step into it and the step out of it.

    The sum over the nodes is a midpoint rule for a transition density, which is accurate only if the spacing is not
    much more than that density's standard deviation. Most rows must meet `_USUAL_SPACING`, and all must meet the looser
    `_WIDEST_SPACING`, so that a few extreme rows do not set the cost of all.
    """
    has_a_range = np.asarray(series.is_hidden).any(0) & ~np.asarray(_is_fixed_start(series))
    lengths = np.where(has_a_range, np.ptp(ranges, axis=1), 0)
    in_deviations = np.maximum(divide(lengths, step_deviations), divide(lengths, np.roll(step_deviations, -1)))
    return max(np.quantile(in_deviations, _USUAL_ROWS) / _USUAL_SPACING, in_deviations.max() / _WIDEST_SPACING)


def _knots_needed(series: ObservedSeries, ranges: Float[np.ndarray, "row 2"], params: Params) -> int:
    """Returns the fewest knots from which the moments of the steps can be interpolated, or 0 if none are enough."""
    hides_a_number = np.asarray(series.is_hidden).any(0)
    if np.any(np.asarray(_hidden_families(series))[hides_a_number] == _LOGNORMAL):
        return 0  # its variance spans decades, which no polynomial follows

    means, variances, origins, is_skipped = jax.device_get(_moments_from_nodes(series, ranges, params))
    moments = np.r_[means, variances]
    # The axes are `[means and then variances, part, row, node]`. In these units, an error is that of the step's mean or
    # standard deviation, over that deviation: an error `δ` in a variance `v` moves its root by the share `δ / (2v)`.
    units = np.r_[np.sqrt(abs(variances)), 2 * variances]
    for knots in _KNOT_COUNTS:
        # A least-squares fit stands for the interpolation, so that the steps are compiled only once.
        # `basis` is `[row, node, knot]`, with orthonormal columns, so the next line projects onto the polynomials.
        basis = np.linalg.qr(np.polynomial.chebyshev.chebvander(origins, knots - 1))[0]
        fitted = (basis @ (basis.swapaxes(1, 2) @ moments[..., None]))[..., 0]
        errors = np.where(is_skipped[:, None], 0, abs(divide(moments - fitted, units)))
        if errors.max() < _WORST_KNOT_ERROR and np.quantile(errors.mean(-1), 0.99) < _MEAN_KNOT_ERROR:
            return knots
    return 0


@eqx.filter_jit
def _moments_from_nodes(series: ObservedSeries, ranges: Float[Array, "row 2"], params: Params) -> tuple[Array, ...]:
    """Returns the means and the variances of the steps from a coarse set of nodes, and those nodes within [-1, 1].

    Its last result marks the rows that no step reaches from a range of nodes.
    """
    nodes, _ = _nodes_of_all_rows(series, ranges, middle_levels(_NODE_COUNTS[0]))
    laws = series.transitions(params, nodes, 1)
    is_skipped = jnp.roll(_is_fixed_start(series), 1) | series.is_first
    return laws.moments.mean, laws.variances, _scaled_origins(series, nodes), is_skipped


# The adaptive filter.


def _adaptive_pass(
    series: ObservedSeries, start_ranges: Float[Array, "row 2"], params: Params, steps: Steps
) -> _AdaptivePass:
    """Runs the filter with each row's nodes placed where its hidden number is likely, given the rows up to it."""
    shared, by_row = split_params(params, series.varying, series.series_of_row)

    def step(previous: _FilteringLaw, of_the_row: tuple[dict[str, Array], Any, _RowInputs]) -> Any:
        row_params, inputs, row = of_the_row
        return _adaptive_step(series.in_a_row(shared | row_params, *inputs), previous, row, steps)

    rows_last = (
        series.values,
        series.is_seen,
        series.is_hidden,
        _hidden_families(series),
        series.edges,
        series.is_first,
        _is_fixed_start(series),
        start_ranges.T,
        series.noise_deviations(params),
    )
    rows = _RowInputs(*(jnp.moveaxis(array, -1, 0) for array in rows_last))
    inputs = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), (series.row_inputs, series.piece_inputs))
    # The scan needs a carry to begin with, but the first row begins a series and so takes its law from `x0`.
    unused_start = _FilteringLaw(
        jnp.repeat(series.values[:, :1], _ADAPTIVE_NODES, 1), jnp.full(_ADAPTIVE_NODES, 1 / _ADAPTIVE_NODES)
    )
    return jax.lax.scan(step, unused_start, (by_row, inputs, rows))[1]


_compiled_adaptive_pass = eqx.filter_jit(_adaptive_pass)


def _adaptive_step(
    series: ObservedSeries, previous: _FilteringLaw, row: _RowInputs, steps: Steps
) -> tuple[_FilteringLaw, _AdaptivePass]:
    """Filters one row twice: on a wide range to find where its hidden number lies, and then on that part alone.

    The wide range must allow for every outcome of the step, so the row's data may leave nearly all the chance in a few
    of its cells. Only the second pass gives the likelihood and the law that goes on to the next row.
    """
    laws = over_paths(lambda start: series.transition(start, row.edges, steps), previous.nodes)
    centres, deviations = _stabilised_moments(laws, row)
    wide = _range_to_search(row, centres, deviations, previous.chances * jnp.exp(laws.log_weights))

    _, searched = _joint_weights(series, previous, laws, row, wide, _SEARCH_NODES)
    # The narrow range keeps the cells of the search that hold all but `_TAIL` of the chance at each end.
    cumulative = searched.cumsum()
    first_cell = (cumulative < _TAIL * cumulative[-1]).sum()
    last_cell = (cumulative < (1 - _TAIL) * cumulative[-1]).sum()
    low = _lower_end(wide[0], row.family)
    ends = low + (wide[1] - low) * jnp.stack([first_cell, last_cell + 1]) / _SEARCH_NODES

    nodes, joint = _joint_weights(series, previous, laws, row, ends, _ADAPTIVE_NODES)
    likelihood = joint.sum()

    # The first part of the mixture is the step with no jump, which is the narrowest.
    # The step's deviation is not part of the filter: `_nodes_needed` reads it to space the fixed filter's nodes.
    # It is the mean over the previous nodes, narrowed by the correlations of the step from the likeliest of them.
    narrowing = _narrowing(laws.moments.covariance[:, :, 0, previous.chances.argmax()], row.is_hidden)
    step_deviation = deviations[0] @ previous.chances * narrowing * row.is_hidden.any() * ~row.is_first
    return _FilteringLaw(nodes, joint / likelihood), _AdaptivePass(jnp.log(likelihood), ends, step_deviation)


def _stabilised_moments(
    laws: TransitionLaw, row: _RowInputs
) -> tuple[Float[jax.Array, "part node"], Float[jax.Array, "part node"]]:
    """Returns the hidden number's centre and standard deviation after each step, on the stabilised scale.

    They come from the delta method, with a difference over a thousandth of a standard deviation.
    """
    mean = (row.is_hidden[:, None, None] * laws.moments.mean).sum(0)
    variance = (row.is_hidden[:, None, None] * laws.variances).sum(0)
    centre = _stabilised(mean, row.family)
    nudged = _stabilised(mean + 1e-3 * jnp.sqrt(variance), row.family)
    return centre, nudged * 1e3 - centre * 1e3


def _range_to_search(
    row: _RowInputs,
    centres: Float[jax.Array, "part node"],
    deviations: Float[jax.Array, "part node"],
    chances: Float[jax.Array, "part node"],
) -> Float[jax.Array, "2"]:
    """Returns a range, on the stabilised scale, that should hold the row's hidden number.

    It covers every step whose chance matters, or the likely starts in the first row of a series. If the number was
    measured with noise, the range around that measurement is taken in a first row, and wherever it is narrower.

    The filtering density is the product of the prediction's and the measurement's. So either range holds it unless the
    two conflict, and the narrower has the finer cells. In a first row the likely starts may be a single point, a plain
    `x0`, which says nothing of where a measured series began.
    """
    matters = chances > _TAIL / 100
    lowest = jnp.where(matters, centres - _SEARCH_REACH * deviations, jnp.inf).min()
    highest = jnp.where(matters, centres + _SEARCH_REACH * deviations, -jnp.inf).max()
    predicted = jnp.where(row.is_first, row.start_range, jnp.stack([lowest, highest]))

    # At most one component is hidden, so these sums pick it out.
    measurement = (row.is_hidden * row.values).sum()
    reach = _SEARCH_REACH * (row.is_hidden * row.is_seen * row.noise_deviations).sum()  # it is 0 with no measurement
    floor = jnp.where(row.family > _NORMAL, 1e-3 * reach, -jnp.inf)  # the other families are positive
    measured = _stabilised(jnp.maximum(measurement + reach * np.array([-1, 1]), floor), row.family)

    is_narrower = jnp.diff(measured)[0] < jnp.diff(predicted)[0]
    return jnp.where((reach > 0) & (row.is_first | is_narrower), measured, predicted)


def _joint_weights(
    series: ObservedSeries,
    previous: _FilteringLaw,
    laws: TransitionLaw,
    row: _RowInputs,
    ends: Float[jax.Array, "2"],
    count: int,
) -> tuple[Float[jax.Array, "d node"], Float[jax.Array, " node"]]:
    """Returns so many nodes between these ends, and the `q` of the filter's recursion at each."""
    nodes, widths = _nodes(row.values, row.is_hidden, row.family, ends, middle_levels(count))
    start = StartLaw.unstacked(jax.vmap(series.start_at, -1, -1)(nodes))
    # Where `x0` fixes the hidden number, all the nodes are at that value and share the weight equally.
    nodes = jnp.where(row.is_fixed_start & row.is_hidden[:, None], start.mean, nodes)
    widths = jnp.where(row.is_fixed_start, 1 / count, widths)

    matrix = jnp.exp(series.log_density(laws.map(lambda array: array[..., None]), nodes[:, None]))
    prior = _start_density(series, start.log_density, row.is_hidden)
    predictive = jnp.where(row.is_first, prior, previous.chances @ matrix)
    measurements = _measurement_density(series, nodes, row.values, row.is_seen & row.is_hidden, row.noise_deviations)
    return nodes, predictive * (widths * measurements) + _TINY


def _narrowing(covariance: Float[Array, "d d"], is_hidden: Bool[jax.Array, " d"]) -> Float[jax.Array, ""]:
    """Returns the factor `sqrt(1 - R²)` by which the observed components' steps narrow that of the hidden number.

    The nodes must resolve the step's density given the observed components, which is narrower than its marginal one.
    `R²` is taken as the sum of the hidden number's squared correlations with them. That is exact only if they are
    uncorrelated with each other, and can exceed 1 otherwise, so it is capped at 0.95.
    """
    explained = jnp.where(is_hidden, 0, divide((is_hidden @ covariance) ** 2, jnp.diag(covariance))).sum()
    variance = is_hidden @ covariance @ is_hidden
    return jnp.sqrt(jnp.clip(1 - divide(explained, variance), 0.05, 1))
