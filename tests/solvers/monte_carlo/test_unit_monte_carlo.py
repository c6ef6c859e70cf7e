"""The pure pieces of Monte Carlo, against exact answers."""

import numpy as np
import pytest

from sdeprob.laws.empirical import from_draws
from sdeprob.laws.joint import SCRAMBLES
from sdeprob.simulation.time_grid import TimeGrid
from sdeprob.solvers.monte_carlo.blocks import Bins
from sdeprob.solvers.monte_carlo.errors import quantile_shifts, replicates_of
from sdeprob.solvers.monte_carlo.horizon_cut import EndingSummary, power_law_tail
from sdeprob.solvers.monte_carlo.missed_outcomes import _outer_cell_shifts
from sdeprob.solvers.monte_carlo.parameters import explained_share
from sdeprob.solvers.monte_carlo.sizing import last_step


def test_each_replicate_has_the_sorted_draws_of_one_scramble():
    draws = np.arange(32.0 * SCRAMBLES)[None, ::-1]
    expected = [np.sort(draws[0, first::SCRAMBLES]) for first in range(SCRAMBLES)]
    np.testing.assert_array_equal(replicates_of(draws)[0], expected)
    assert replicates_of(draws[:, 1:]) is None


def test_quantile_shifts_add_up_to_the_change_of_the_mean():
    first = np.linspace(0, 1, 2000)[None]
    law = from_draws(first)
    assert quantile_shifts(law, first, first[:, ::-1] + 0.5) == pytest.approx(0.5)
    dilation = quantile_shifts(law, first, 3 * first)
    assert (law.mass * dilation).sum() == pytest.approx(1.0, abs=1e-3)
    assert dilation[0, 0] < 0.01 and dilation[0, -1] > 1.99


def test_outer_cells_move_by_what_the_mean_has_missed():
    law = from_draws(np.arange(10.0)[None])
    shifts = _outer_cell_shifts(law, np.array([[0.2, 0.3]]))
    assert (law.mass[:, None] * shifts).sum(-1)[0] == pytest.approx([-0.2, 0.3])
    assert not shifts[..., 1:-1].any()


def test_a_power_law_is_recovered_from_two_windows():
    # Returns of -1 / t change at the rate 1 / t², and have 1 / 8 still to come at t = 8.
    times = np.array([4.0, 6.0, 8.0])
    power, to_come = power_law_tail((-1 / times)[:, None, None], times)
    assert power[0] == pytest.approx(2, rel=1e-4)
    assert to_come[0] * (1 / 6 - 1 / 8) == pytest.approx(1 / 8, rel=1e-3)


def test_the_typical_end_ignores_paths_that_go_on_or_never_began():
    is_alive = np.array([[False, False, False, False, True]])
    summary = EndingSummary.of_lengths(is_alive, np.array([[0.0, 1.0, 2.0, 4.0, 9.0]]))
    assert (summary.unfinished, summary.typical_end, summary.last_exit, summary.last_end) == (0.2, 2.0, 4.0, 9.0)


def test_tallies_of_blocks_keep_the_mean_the_range_and_an_atom():
    blocks = np.random.default_rng(0).normal(size=(2, 1, 4096)).clip(min=0)
    bins = Bins.of(from_draws(blocks[0]))
    first, second = (bins.tally(np.sort(block)[:, None]) for block in blocks)
    tally = first.merged(second)
    assert (tally.counts.sum(), tally.least.min(), tally.most.max()) == (blocks.size, 0, blocks.max())
    law = bins.laws(tally)
    assert law.mean()[0] == pytest.approx(blocks.mean(), rel=1e-6)
    assert law.cdf(np.zeros((1, 1)))[0, 0] == pytest.approx((blocks == 0).mean())


def test_the_share_of_the_variance_that_a_parameter_explains():
    parameter, noise, other_noise = np.random.default_rng(0).normal(size=(3, 1, 40_000))
    assert explained_share(2 * parameter + noise, 2 * parameter + other_noise)[0] == pytest.approx(0.8, abs=0.01)
    assert explained_share(np.full((1, 7), 0.1), np.full((1, 7), 0.1))[0] == 0


@pytest.mark.parametrize("growth", [1.0, 6.0])
def test_the_last_step_is_that_of_the_grid(growth):
    steps = 10_000
    last = 1 - TimeGrid.graded(1.0, steps, growth).elapsed(steps - 1)
    assert last_step(growth) == pytest.approx(last * steps, rel=1e-3)
