"""The sizes of a solve on scattered states, in either form. `nodes` follows `basis`, unless it is given."""

import dataclasses
import math
from collections.abc import Callable

from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import Cost, Halving
from sdeprob.accuracy.sizes import Size, Sizes, count_of
from sdeprob.accuracy.solution import Solution
from sdeprob.accuracy.solver import Solver

_NODES_FOR_EACH_FUNCTION = 6  # at the least, where `nodes` is given
_FEWEST_FUNCTIONS = 4
_PROGRESS = 0.85  # the factor by which two refinements must lower the error, for a third to be tried


@dataclasses.dataclass(eq=False)
class ScatteredSizes:
    """It halves and grows the `sizes`, which include `basis`, as `Halving` does.

    Attributes:
        nodes_each: The number of nodes for each function of the basis.
        cost: Returns that of one solve.
    """

    estimator: Estimator
    sizes: list[Size]
    cost: Callable[[Sizes], Cost]
    nodes_each: int
    fewest_nodes: int

    def __post_init__(self) -> None:
        self._given_nodes = count_of(self.estimator.given, "nodes")
        self.sizes = [self._limited(size._replace(grown=_doubled)) for size in self.sizes]
        self.halving = Halving(self.estimator, self.sizes, self.cost)
        self._errors: list[float] = []  # the worst of each run so far

    def nodes(self, sizes: Sizes) -> int:
        return self._given_nodes or max(self.nodes_each * sizes.basis, self.fewest_nodes)

    def first(self) -> Sizes:
        self.estimator.require_fixed([*(size.name for size in self.sizes), "nodes"])
        sizes = self.halving.first()
        return sizes.replace(nodes=self.nodes(sizes))

    def finer(self, sizes: Sizes, solution: Solution, budget: float) -> Sizes | None:
        self._errors.append(solution.error.max())
        if len(self._errors) > 2 and not self._errors[-1] < _PROGRESS * self._errors[-3]:
            return None
        finer = self.halving.finer(sizes, solution, budget)
        return None if finer is None else finer.replace(nodes=self.nodes(finer))

    def _limited(self, size: Size) -> Size:
        """The basis only ever doubles, and stays small beside any given number of nodes."""
        if size.name != "basis":
            return size
        most = max(self._given_nodes // _NODES_FOR_EACH_FUNCTION, _FEWEST_FUNCTIONS) if self._given_nodes else math.inf
        return size._replace(first=int(min(size.first or 0, most)), most=most, grown=lambda count, _: 2 * count)


def unsupported_sizes(given: Solver) -> str | None:
    functions = count_of(given, "basis") or _FEWEST_FUNCTIONS
    if _FEWEST_FUNCTIONS <= functions <= (count_of(given, "nodes") or math.inf) / 2:
        return None
    return f"it needs at least {_FEWEST_FUNCTIONS} functions in basis, and twice as many nodes"


def _doubled(count: int, factor: float) -> int:
    """Doubles a count once or twice, so that sizes recur and their programs are compiled once."""
    return count * (2 if factor < 3 else 4)
