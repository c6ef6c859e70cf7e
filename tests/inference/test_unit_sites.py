"""The parts of a latent path: its scheme, its steps and its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdeprob as sp
from sdeprob.inference.sites.recurrence import MOST_WITH_JACOBIANS, recurrence
from sdeprob.inference.sites.steps import steps_through
from sdeprob.problem.build import build_problem
from sdeprob.problem.time.timeline import Timeline
from sdeprob.problem.tracing import Point
from sdeprob.simulation.increments import Channels
from sdeprob.simulation.scheme import ExponentialPlaten

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(12)
STILL = build_problem(sp.Model(x0=0.0, t0=0.25))


def moments_of_a_step(model, lengths, powers):
    """Returns `E[X^power]` after one step of each length, with the axes `[length, power]`, by quadrature."""
    with jax.enable_x64(True):
        problem = build_problem(model)
        start = Point(0.0, jnp.reshape(model.x0, 1))

        def step(length, normal):
            drawn = Channels(1, 0, 0).increments(normal[None])
            return ExponentialPlaten().step(problem, start, start._replace(t=length), length, drawn)[0]

        ends = np.asarray(jax.jit(jax.vmap(jax.vmap(step, (None, 0)), (0, None)))(lengths, NODES))
    return (ends[:, None] ** np.array(powers)[:, None]) @ WEIGHTS / WEIGHTS.sum()


def test_a_step_of_any_length_is_exact_for_ornstein_and_uhlenbeck():
    lengths = np.array([1e-9, 0.01, 0.04, 1.0, 1e3])
    model = sp.Model(x0=2.0, drift=lambda x: 3 * (1 - x), diffusion=0.5)
    means, squares = moments_of_a_step(model, lengths, [1, 2]).T
    assert means == pytest.approx(1 + np.exp(-3 * lengths), rel=1e-8)
    assert squares - means**2 == pytest.approx(-0.25 * np.expm1(-6 * lengths) / 6, rel=1e-4)


def test_the_scheme_has_weak_order_two():
    """`X = sinh(Y)` for a Brownian motion `Y` with drift 1, so both its drift and its noise are nonlinear."""
    lengths = np.array([0.002, 0.001])
    model = sp.Model(x0=0.5, drift=lambda x: x / 2 + jnp.sqrt(1 + x**2), diffusion=lambda x: jnp.sqrt(1 + x**2))
    ends = np.sinh(np.arcsinh(0.5) + lengths[:, None] + np.sqrt(lengths[:, None]) * NODES)
    exact = (ends[:, None] ** np.arange(1, 5)[:, None]) @ WEIGHTS / WEIGHTS.sum()
    longer, shorter = abs(moments_of_a_step(model, lengths, [1, 2, 3, 4]) - exact)
    assert np.log2(longer / shorter) == pytest.approx(3, abs=0.15)  # the order of one step is one more


@given(
    gaps=st.lists(st.floats(1e-3, 10), min_size=1, max_size=6),
    breaks=st.lists(st.floats(0.01, 0.99), max_size=12, unique=True),
    steps=st.integers(1, 5),
    by_length=st.sampled_from([0.0, 0.5]),
    starts_at_t0=st.booleans(),
)
def test_the_steps_reach_every_time_and_breakpoint_and_keep_each_cells_variance(
    gaps, breaks, steps, by_length, starts_at_t0
):
    times = 0.25 + np.cumsum([0.0] * starts_at_t0 + gaps)
    edges = np.unique(np.r_[0.25, 0.25 + np.array(breaks) * sum(gaps), times[-1]])
    timeline = Timeline(edges, np.ones(len(edges), bool), np.zeros((len(edges), 0), int), 1e-12) if breaks else None
    found = steps_through(STILL, times, timeline, steps * len(times), by_length)
    reached = 0.25 + np.r_[0, np.cumsum(found.lengths)]
    assert (found.lengths >= 0).all()
    assert reached[found.saved] == pytest.approx(times)
    assert abs(reached - edges[:, None]).min(1).max() < 1e-9
    assert found.cells.max() < steps * len(times)
    variances = np.bincount(found.cells, found.shares**2)
    assert variances[np.bincount(found.cells, found.lengths) > 0] == pytest.approx(1)
    if not breaks and not by_length and not starts_at_t0:
        assert found.saved.tolist() == [steps * (place + 1) for place in range(len(times))]


@pytest.mark.parametrize("size", [2, MOST_WITH_JACOBIANS + 1])
def test_a_recurrence_has_the_gradient_of_its_loop(size):
    def step(rate, state, pushes):
        return jnp.sin(rate * jnp.roll(state, 1)) + state * pushes

    def unrolled(step, rate, state, inputs):
        return jnp.stack([state := step(rate, state, pushes) for pushes in inputs])

    def gradient(solve, *arguments):
        return jax.grad(lambda arguments: (solve(step, *arguments) ** 2).sum())(arguments)

    rng = np.random.default_rng(0)
    arguments = (0.7, rng.normal(size=size), rng.normal(size=(3, size)))
    ours, theirs = jax.jit(lambda *given: (gradient(recurrence, *given), gradient(unrolled, *given)))(*arguments)
    for own, other in zip(ours, theirs, strict=True):
        assert np.asarray(own) == pytest.approx(np.asarray(other), rel=1e-4, abs=1e-5)
