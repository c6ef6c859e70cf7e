"""The law of what an ending, a date or a jump pays, at many points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import sparse

from sdeprob._runtime.arrays import ArrayLike, divide
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.jaxprs import array_type
from sdeprob.laws.empirical import graded_levels
from sdeprob.laws.quantiles import QuantileFunction, point_masses
from sdeprob.pde.coefficients import evaluated_in_chunks, tabulate
from sdeprob.problem.expectations import numbered_words, weighed_cells
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced

SAMPLES = {1: 16, 2: 4}  # the points along each axis of a cell at which it is sampled, by the dimension of the mesh
MOST_DRAWS = 2**17  # of a random payment, at one point
DRAWS_PER_OUTCOME = 64  # of a random payment, for each of the values to which `jump_outcomes` then reduces its law

_DRAWS_IN_ALL = 2**20  # with many points, each gets fewer draws than were asked for, to keep the total near this
_MOST_THINNING = 128  # but its draws are divided by no more than this
_LEAST_DRAWS = 16  # and it keeps at least this many
_DRAWS_PER_QUANTILE = 32  # a payment's quantile function serves with this many times fewer values than draws do
_LEAST_QUANTILES = 64  # that are left after that saving
_LEAST_CHANCE = 1e-13  # the mean of a cell with less chance than this would be lost in rounding


class Ending(NamedTuple):
    """One way for paths to end, with what it pays.

    Attributes:
        weights: A `[node, law]` matrix of the rate, or the chance, of ending from each node with each law of payment.
        laws: Those laws.
    """

    weights: sparse.csr_array
    laws: QuantileFunction

    @classmethod
    def unpaid(cls, weights: Float[np.ndarray, " node"]) -> "Ending":
        """Returns the ending that pays 0, at this rate or chance from each node."""
        return cls(sparse.csr_array(weights[:, None]), point_masses(np.zeros(1)))

    def mean(self) -> Float[np.ndarray, " node"]:
        """Returns, for each node, the weighted sum of the mean payments."""
        return self.weights @ self.laws.mean()

    def mean_square_from(self, values: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        """Returns, for each node, the weighted sum of `E (payment - values[node])²`."""
        links = self.weights.tocoo()
        squares = (self.laws.mean()[links.col] - values[links.row]) ** 2 + self.laws.central_moment(2)[links.col]
        return np.bincount(links.row, links.data * squares, len(values))


def payout(
    problem: FullProblem,
    payment: Payment | None,
    t: ArrayLike,
    points: Float[np.ndarray, "point d"],
    draws: int,
    marks: np.ndarray | None = None,
) -> QuantileFunction:
    """Returns the law of a payment at each point, or a batch of one law if the state does not matter.

    Args:
        payment: What is paid. `None` pays 0.
        draws: The most draws from which the law of a random payment is made, at each point.
        marks: For the payment of a jump or a date, the jump's size or the date's index at each point.
    """
    if payment is None:
        return point_masses(np.zeros(1))
    if not payment.draw.reads("x") and marks is None:
        points = points[:1]
    if payment.draw.reads("tracked"):
        # An extreme that is short of its state is mirrored, as the solution is. Clipping it would make an atom.
        # Only the extremes differ in `up_to_date`. Points that came without extremes just get them.
        up_to_date = tabulate(problem, t, points).flat
        points = 2 * up_to_date - points if points.shape == up_to_date.shape else up_to_date
    points = floored(problem, points)

    count = _draws_at_each_point(payment, len(points), draws)
    times = np.full(len(points) * count, t, float)
    # The rows run over `[point, draw]`. All points get the same keys, so that their laws differ by no sampling noise.
    key_data = np.tile(numbered_words(count), (len(points), 1))
    arguments = [times, np.repeat(points, count, 0), key_data]
    if marks is not None:
        # The mark is the last input of the traced payment, and must have the shape with which that was traced.
        mark_shape = array_type(payment.draw.program.jaxpr.invars[-1]).shape
        arguments.append(np.repeat(marks, count).reshape(-1, *mark_shape))
    (drawn,) = evaluated_in_chunks(_drawn, payment.weighed or payment.draw, *arguments)
    if payment.weighed is None:
        # A payment that is not random was drawn once at each point.
        return point_masses(drawn.ravel())
    # The axes are `[point, draw, entry]`. The entries are a quantile alone, or a draw and its log density.
    return QuantileFunction(*weighed_cells(drawn.reshape(len(points), count, -1)))


def floored(problem: FullProblem, points: Float[np.ndarray, "point d"]) -> Float[np.ndarray, "point d"]:
    """Returns the points with any component that is declared nonnegative raised to at least 0."""
    if not problem.nonnegative:
        return points
    is_nonnegative = np.isin(np.arange(points.shape[1]), problem.nonnegative)
    return np.where(is_nonnegative, np.maximum(points, 0), points)


def drawn_states(
    problem: FullProblem, update: Payment, t: float, points: Float[np.ndarray, "point d"], date_index: ArrayLike
) -> Float[np.ndarray, "point d"]:
    """Returns the states to which a date's update takes these points. The update must not be random."""
    count = len(points)
    if problem.tracks:
        points = tabulate(problem, t, points).flat
    # The traced update takes a key, though it does not read it.
    unused_keys = np.zeros((count, 2), np.uint32)
    (states,) = evaluated_in_chunks(
        _drawn, update.draw, np.full(count, t), points, unused_keys, np.full(count, date_index)
    )
    return states


def jump_outcomes(
    laws: QuantileFunction, count: int, cuts: Float[np.ndarray, "row cut"] | None = None
) -> tuple[Float[np.ndarray, "row value"], Float[np.ndarray, "row value"]]:
    """Reduces each law to about `count` values, and returns those values and their chances.

    A law that is made of no more atoms than that keeps them. Any other is cut into cells, and each cell is replaced by
    its mean. With `cuts`, there is a row of results for each of its rows, whose cells also end at the values in that
    row. There must then be one law for each row, or one for all.

    This is the quadrature for the sizes and the payments of jumps, and for the random parts of dates. The cells' means
    keep the law's mean exact, and the cells are finest in the tails.
    """
    rows = len(laws.low) if cuts is None else len(cuts)
    is_atom = (laws.low == laws.high) & (laws.mass > 0)
    most_atoms = is_atom.sum(-1).max()
    has_only_atoms = is_atom.any() and (is_atom | (laws.mass == 0)).all()
    if laws.low.shape[-1] == 1 or (has_only_atoms and most_atoms <= count):
        atoms_first = np.argsort(~is_atom, kind="stable")[:, : max(most_atoms, 1)]
        shape = (rows, atoms_first.shape[1])
        values = np.take_along_axis(laws.low, atoms_first, -1)
        chances = np.take_along_axis(laws.mass, atoms_first, -1)
        return np.broadcast_to(values, shape), np.broadcast_to(chances, shape)

    # A law is read at one row of levels. If one law serves all the rows, this shape joins them into one.
    by_law = (len(laws.low), -1)
    levels = np.tile(graded_levels(count), (rows, 1))
    if cuts is not None:
        levels_of_cuts = laws.cdf(cuts.reshape(by_law)).reshape(cuts.shape)
        levels = np.sort(np.c_[levels, levels_of_cuts])
    chances = np.diff(levels)
    # The integrals are taken about the median, so that a law far from 0 loses no digits in their differences.
    centre = laws.median()
    integrals = np.diff(laws.integral(levels.reshape(by_law), centre).reshape(levels.shape))
    # A cell's mean is the integral of the quantile function over its levels, divided by its chance. A cell with next to
    # no chance gets the median, and is kept so that all rows have the same length.
    return centre[:, None] + divide(integrals, chances * (chances > _LEAST_CHANCE)), chances


def _draws_at_each_point(payment: Payment, points: int, wanted: int) -> int:
    """Returns how many times to draw a payment at each of so many points, where `wanted` times were asked for."""
    if payment.weighed is None:
        return 1
    # The points share `_DRAWS_IN_ALL`, but the two floors come first, so with very many points the total is greater.
    affordable = max(_DRAWS_IN_ALL // points, wanted // _MOST_THINNING, _LEAST_DRAWS)
    count = min(wanted, affordable)
    # Quantiles at chosen levels have no sampling noise, so fewer serve. A single point is cheap, and keeps them all.
    if payment.has_quantiles and points > 1:
        count = min(count, max(wanted // _DRAWS_PER_QUANTILE, _LEAST_QUANTILES))
    return count


@jit
def _drawn(
    draw: Traced, times: Float[jax.Array, " row"], points: Float[jax.Array, "row d"], *extra: jax.Array
) -> tuple[jax.Array]:
    """Returns one draw for each row, in a tuple. `extra` holds the key data, and then the marks if there are any."""

    def draw_one(t: jax.Array, x: jax.Array, *extra: jax.Array) -> jax.Array:
        return jnp.asarray(draw(Point(t, x), *extra))

    return (jax.vmap(draw_one)(times, points, *extra),)
