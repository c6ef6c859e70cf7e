"""The series for Brownian motion with drift between two absorbing sides."""

import jax
import numpy as np
import pytest
from scipy import integrate

from sdeprob.pde.exit_density import ABOVE, BELOW, FrozenCoefficients


@pytest.mark.parametrize("drift", [0.0, 3.0, -8.0])
def test_the_chance_of_survival_is_what_the_densities_of_leaving_leave(drift):
    frozen = FrozenCoefficients(np.array([0.05, 0.95]), np.array([-drift, drift]), -np.ones(2))
    times = np.geomspace(1e-5, 0.3, 4001)
    with jax.enable_x64(True):
        log_density = jax.jit(jax.vmap(frozen.by_series, (0, None)))
        density = np.exp(log_density(times, BELOW)) + np.exp(log_density(times, ABOVE))
        survival = np.exp(jax.jit(jax.vmap(frozen.log_survival))(times))
    has_left = integrate.cumulative_simpson(density, x=times, initial=0)
    np.testing.assert_allclose(survival, 1 - has_left, atol=1e-6)
