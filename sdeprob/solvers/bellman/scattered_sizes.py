"""The choice of sizes for a solve on scattered states, in either form.

The sizes are halved and grown as in `Halving`, with three differences. `nodes` follows `basis`, unless it is given.
Sizes grow only by powers of two, so that they recur and their programs are compiled once. And refining stops once it no
longer lowers the error.
"""

import math
from collections.abc import Callable

from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import Solution
from sdeprob.accuracy.solver import Solver

_LEAST_NODES_PER_FUNCTION = 6  # which limits the basis, where `nodes` is given and `basis` is not
_FEWEST_FUNCTIONS = 4
_LEAST_PROGRESS = 0.85  # the factor by which two refinements must lower the error, for a third to be tried


class ScatteredSizes:
    """Chooses the first and the finer sizes of one estimator.

    Args:
        sizes: Those that are halved and grown. They include `basis`, and not `nodes`.
        cost: Returns that of one solve.
        nodes_per_function: The number of nodes for each function of the basis, unless `nodes` is given.
        fewest_nodes: The least number of nodes, unless `nodes` is given.

    Attributes:
        halving: Gives the coarser levels of a run, and their time and memory.
    """

    def __init__(
        self,
        estimator: Estimator,
        sizes: list[Size],
        cost: Callable[[Sizes], Cost],
        *,
        nodes_per_function: int,
        fewest_nodes: int,
    ):
        self._estimator = estimator
        self._nodes_per_function = nodes_per_function
        self._fewest_nodes = fewest_nodes
        self._given_nodes = count_of(estimator.given, "nodes")
        self._worst_errors: list[float] = []  # one for each run so far
        self.halving = Halving(estimator, [self._with_growth_rule(size) for size in sizes], cost)

    def nodes(self, sizes: Sizes) -> int:
        """Returns the number of nodes that goes with these sizes."""
        return self._given_nodes or max(self._nodes_per_function * sizes.basis, self._fewest_nodes)

    def first(self) -> Sizes:
        """Returns the sizes of the first run, with `nodes` among them."""
        self._estimator.require_fixed([*(size.name for size in self.halving.sizes), "nodes"])
        sizes = self.halving.first()
        return sizes.replace(nodes=self.nodes(sizes))

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        """Returns the sizes of the next run, or `None` if none fit the budget or the error has stopped falling.

        It records the run's error, so it must be called once for each run. Progress is judged over two refinements.
        """
        errors = self._worst_errors
        errors.append(float(solution.error.max()))
        is_progressing = len(errors) < 3 or errors[-1] < _LEAST_PROGRESS * errors[-3]
        if not is_progressing:
            return None
        finer = self.halving.finer(sizes, solution, budget)
        return None if finer is None else finer.replace(nodes=self.nodes(finer))

    def _with_growth_rule(self, size: Size) -> Size:
        """Returns the size with its rule of growth. The basis only ever doubles, and stays small beside given nodes."""
        if size.name != "basis":
            return size._replace(grown=_doubled_once_or_twice)
        most = math.inf
        if self._given_nodes:
            most = max(self._given_nodes // _LEAST_NODES_PER_FUNCTION, _FEWEST_FUNCTIONS)
        first = int(min(size.first or 0, most))
        return size._replace(first=first, most=most, grown=lambda count, _factor: 2 * count)


def unsupported_sizes(given: Solver) -> str | None:
    """Returns a reason if the user has given too small a basis, or too few nodes to fit it."""
    functions = count_of(given, "basis") or _FEWEST_FUNCTIONS
    nodes = count_of(given, "nodes") or math.inf
    if _FEWEST_FUNCTIONS <= functions <= nodes / 2:
        return None
    return f"it needs at least {_FEWEST_FUNCTIONS} functions in basis, and twice as many nodes"


def _doubled_once_or_twice(count: int, factor: float) -> int:
    """Returns 2 or 4 times the count, whichever is nearer to the wanted factor."""
    return count * (2 if factor < 3 else 4)
