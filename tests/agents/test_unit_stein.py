"""The Stein step of DEICIDE."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sdeprob._runtime.arrays import middle_levels
from sdeprob.agents import stein

COUNT = 16

compiled_step = jax.jit(stein.stein_step)


def stein_step(particles, targets):
    """Returns the step for a batch of one law."""
    return np.asarray(compiled_step(np.float32(particles)[None], np.float32(targets)[None]))[0]


def skewed_particles(seed):
    return np.sort(np.random.default_rng(seed).gamma(2, size=COUNT))


@given(st.floats(-3, 3), st.floats(0.1, 10), st.integers(0, 100))
def test_the_step_rests_at_its_target_and_takes_its_mean(shift, stretch, seed):
    particles = skewed_particles(seed)
    targets = shift + stretch * particles
    assert abs(stein_step(particles, particles)).max() < 1e-5
    assert (particles + stein_step(particles, targets)).mean() == pytest.approx(targets.mean(), abs=1e-4)


def test_the_step_is_the_gap_between_the_smoothed_cdfs_over_the_density():
    particles = skewed_particles(0)
    targets = 1 + 2 * skewed_particles(1)
    bandwidth = stein._BANDWIDTH * particles.std() + stein._LEAST_BANDWIDTH
    kernel = stats.triang(0.5, loc=-bandwidth, scale=2 * bandwidth)
    gap = kernel.cdf(particles[:, None] - particles).mean(1) - kernel.cdf(particles[:, None] - targets).mean(1)
    density = kernel.pdf(particles[:, None] - particles).mean(1)
    expected = gap / (density + stein._DAMPING / bandwidth)
    step = stein_step(particles, targets)
    assert step - step.mean() == pytest.approx(expected - expected.mean(), abs=1e-4)


def test_the_mean_step_to_single_targets_is_the_step_to_their_law():
    particles = skewed_particles(0)
    targets = skewed_particles(1)
    single_steps = [stein_step(particles, np.full(COUNT, target)) for target in targets]
    assert np.mean(single_steps, axis=0) == pytest.approx(stein_step(particles, targets), abs=1e-4)


def test_repeated_steps_take_a_gaussian_to_a_skewed_law():
    particles = stats.norm.ppf(middle_levels(COUNT))
    targets = stats.expon.ppf(middle_levels(COUNT))
    for _ in range(200):
        particles = particles + stein_step(particles, targets) / 2
    assert abs(np.sort(particles) - targets).mean() < 0.02


@pytest.mark.parametrize(("step", "copies"), [(stein.step_to_a_sample, 1), (stein.step_to_a_law, 2)])
def test_particles_that_have_come_together_part_again(step, copies):
    law = np.float32(stats.expon.ppf(middle_levels(COUNT)))
    particles = np.maximum(law, law[COUNT // 2])[None]
    compiled = jax.jit(step)
    for _ in range(400):
        particles = particles + compiled(particles, law.repeat(copies)[None]) / 10
    assert abs(particles - law).mean() < 0.01
