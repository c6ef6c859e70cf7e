"""Halving sizes to find their errors, and growing them from those, for methods whose errors are known exactly."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdeprob.accuracy.convergence_study import ConvergenceStudy, SolverRun
from sdeprob.accuracy.estimator import Estimator
from sdeprob.accuracy.halving import MOST_BYTES, Cost, Halving, with_richardson_errors
from sdeprob.accuracy.sizes import Sizes, size, sizes_of
from sdeprob.accuracy.solution import ErrorSource, Solution, Task
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import SolverError
from sdeprob.laws.quantiles import QuantileFunction
from sdeprob.laws.returns import Returns

TOL = 0.01
TASK = Task(None, np.zeros((1, 1)), TOL, np.zeros(2, np.uint32))


@dataclasses.dataclass(frozen=True, repr=False)
class ThreeSizes(Solver):
    steps: int | None = size(first=16, order=1)
    nodes: int | None = size(first=32, order=2, least=8)
    paths: int | None = size(first=64, order=0.5)


STEPS, NODES, PATHS = sizes_of(ThreeSizes).values()
FIRST = Sizes(steps=16, nodes=32, paths=64)


class NestedLoops(Estimator):
    """It takes a microsecond for each step, node and path, and a kilobyte for each node."""

    @property
    def halving(self):
        return Halving(self, [STEPS, NODES, PATHS], self.cost)

    def cost(self, sizes):
        return Cost(1e-6 * math.prod(sizes.values()), 1024 * sizes.nodes)

    def first(self, budget):
        return self.halving.first()

    def seconds(self, sizes):
        return self.halving.seconds(sizes)

    def run(self, sizes, report):
        raise NotImplementedError

    def finer(self, sizes, solution, budget):
        return self.halving.finer(sizes, solution, budget)


def nested_loops(task=TASK, **given):
    return NestedLoops(ThreeSizes(**given), task)


def uniform(low):
    """Returns a batch of one uniform law, of width 4 and so of spread 1."""
    return QuantileFunction(np.array([[0.0, 1.0]]), np.array([[low]]), np.array([[low + 4.0]]))


def with_errors(**in_tolerances):
    errors = {ErrorSource(name, name): np.array([TOL * error]) for name, error in in_tolerances.items()}
    return Solution(uniform(0.0), errors)


def test_sizes_are_halved_from_last_to_first_but_samples_at_the_end():
    assert list(nested_loops().halving.levels(FIRST).items()) == [
        (None, FIRST),
        (NODES, Sizes(steps=16, nodes=16, paths=64)),
        (STEPS, Sizes(steps=8, nodes=16, paths=64)),
        (PATHS, Sizes(steps=8, nodes=16, paths=32)),
    ]


def test_a_size_that_is_too_small_is_doubled_and_an_unused_one_is_skipped():
    levels = nested_loops().halving.levels(Sizes(steps=None, nodes=15, paths=None))
    assert [level.nodes for level in levels.values()] == [15, 30]


def test_the_first_sizes_are_the_given_ones_and_must_be_given_under_jit():
    assert nested_loops(nodes=100).first(1) == FIRST.replace(nodes=100)
    with pytest.raises(SolverError, match="lacks steps and paths"):
        nested_loops(TASK._replace(is_traced=True), nodes=100).first(1)


def test_a_first_run_that_does_not_fit_in_memory_is_refused():
    assert nested_loops(nodes=MOST_BYTES // 1024).halving.unsupported() is None
    assert "needs 4 GB" in nested_loops(nodes=2 * MOST_BYTES // 1024).halving.unsupported()


@given(st.lists(st.floats(1e-3, 2.3), min_size=3, max_size=3).filter(lambda errors: sum(errors) > 1))
def test_growth_at_the_declared_orders_meets_the_tolerance(errors):
    errors = dict(zip(FIRST, errors, strict=True))
    finer = nested_loops().finer(FIRST, with_errors(**errors), math.inf)
    left = [errors[name] * (FIRST[name] / finer[name]) ** size.order for name, size in sizes_of(ThreeSizes).items()]
    assert sum(left) <= 0.8 + 1e-12


def test_a_small_error_leaves_its_share_to_the_others():
    finer = nested_loops().finer(FIRST, with_errors(steps=2.79, nodes=0.05, paths=0.05), math.inf)
    assert finer == FIRST.replace(steps=64)  # which cuts that error to 0.7 tolerances, and not to a third of 0.8


@given(st.floats(0.01, 100))
def test_growth_fits_the_budget_and_keeps_a_given_size(budget):
    estimator = nested_loops(nodes=32)
    finer = estimator.finer(FIRST, with_errors(steps=5, nodes=5, paths=5), budget)
    if finer is None:
        assert budget < 0.25
    else:
        assert estimator.seconds(finer) <= budget
        assert finer.nodes == 32
        assert finer.steps > 16


def test_nothing_grows_beside_a_large_error_that_no_size_reduces():
    solution = with_errors(steps=5).with_error(ErrorSource("cut", advice="Give a horizon."), np.array([20 * TOL]))
    assert nested_loops().finer(FIRST, solution, math.inf) is None


def test_richardsons_errors_are_exact_for_a_shift_of_the_declared_order():
    levels = nested_loops().halving.levels(FIRST)
    laws = {halved: uniform(1 / level.steps + level.paths**-0.5) for halved, level in levels.items()}
    errors = with_richardson_errors(laws[None], laws).errors
    assert errors[STEPS.source] == pytest.approx(1 / 16)
    assert errors[PATHS.source] == pytest.approx(1 / 8)
    assert errors[NODES.source] == 0


@pytest.mark.parametrize("true_order", [1, 0.5])
def test_a_convergence_study_finds_the_bias_even_if_the_order_is_overstated(true_order):
    def run(steps):
        quantiles = 4 * (np.arange(1000) + 0.5) / 1000 + steps**-true_order
        return SolverRun(Sizes(steps=steps), Returns.from_quantiles(quantiles[None]))

    study = ConvergenceStudy({None: run(16), STEPS: run(8)}, {STEPS: run(4)}, [run(8), run(8)], is_traced=False)
    assert study.solution().errors[STEPS.source] == pytest.approx(16**-true_order, rel=1e-3)
