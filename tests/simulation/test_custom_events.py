"""A new kind of event is one class. What cannot follow it says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from sdeprob.simulation.events.protocol import Event


class Failure(Event):
    """Ends the path after a Weibull time, and pays."""

    shape: float
    reward: float = 0.0

    can_end = True

    def initial_memory(self, problem, state, origin):
        return jax.random.exponential(self.key(origin, 0)) ** (1 / self.shape)

    def time_to_next(self, problem, point, memory):
        return jnp.maximum(memory, 0)

    def on_step(self, problem, step, memory, origin):
        return step, memory - step.length

    def occur(self, problem, state, step, memory, origin):
        return state.paid(self.reward).stopped(), jnp.inf + memory


MODEL = sp.Model(x0=0.0, reward=1.0, events=[Failure(2.0, reward=3.0)])


def test_an_event_may_end_the_return():
    returns = MODEL.evaluate_returns(tol=0.02)
    assert returns.converged and sp.distance(returns, stats.weibull_min(2.0, loc=3)) < 2 * returns.error


def test_two_events_of_one_kind_are_independent():
    model = MODEL.replace(events=[Failure(1.0), Failure(1.0)], horizon=20.0, terminal_reward=100.0)
    returns = model.evaluate_returns(tol=0.03)
    assert sp.distance(returns, stats.expon(scale=0.5)) < 2 * returns.error


class Payment(Failure):
    """At a fixed time."""

    is_random = can_end = False

    def initial_memory(self, problem, state, origin):
        return jnp.asarray(self.shape)

    def occur(self, problem, state, step, memory, origin):
        return state.paid(self.reward), jnp.inf + memory


def test_an_event_on_the_horizon_or_very_late_happens():
    model = sp.Model(x0=0.0, events=[Payment(1.0, reward=7.0)], horizon=1.0)
    assert [model.evaluate_returns(solver=sp.MonteCarlo(steps=n)).mean() for n in (16, 46, 50, 98)] == [7] * 4
    late = sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, discount_rate=0.5, events=[Payment(15.0, reward=1e3)])
    assert late.evaluate_returns(tol=0.03).mean() == pytest.approx(1e3 * np.exp(-7.5), abs=0.05)


def test_what_the_engine_would_discard_is_refused():
    class Undeclared(Failure):
        can_end = False

    class Tax(Event):
        def on_step(self, problem, step, memory, origin):
            return step._replace(end=step.end._replace(accrued=0.7 * step.end.accrued)), memory

    for event, message in [(Undeclared(1.0), "can_end = True"), (Tax(), r"step\.paying")]:
        with pytest.raises(sp.ModelError, match=message):
            MODEL.replace(events=[event], horizon=1.0).evaluate_returns()


@pytest.mark.parametrize(
    "call",
    [
        lambda: MODEL.replace(horizon=1.0).evaluate_returns(solver=sp.HJB()),
        lambda: jax.grad(lambda x0: MODEL.evaluate_returns(x0, solver=sp.MonteCarlo(paths=8, steps=4, until=1)).mean())(
            1.0
        ),
        MODEL.solve,
        MODEL.exit_times,
        MODEL.optimize_policy,
        lambda: MODEL.fit(np.arange(5.0), 1.0),
        lambda: MODEL.to_gymnasium(0.1),
        lambda: MODEL.generator(lambda x: x),
    ],
)
def test_what_would_ignore_it_refuses(call):
    with pytest.raises((sp.ModelError, sp.SolverError), match="custom event"):
        call()


class Recovery(Event):
    """Ends the path in the step in which a countdown of 1 runs out, and pays 2 in that step."""

    can_end = True
    is_random = False

    def initial_memory(self, problem, state, origin):
        return jnp.ones(())

    def on_step(self, problem, step, memory, origin):
        has_run_out = memory <= step.length
        return step.paying(2.0 * has_run_out).stopped(has_run_out), memory - step.length


def test_a_payment_in_the_step_that_ends_the_path_counts_once():
    model = sp.Model(x0=0.0, events=[Recovery()], horizon=3.0, terminal_reward=100.0)
    assert model.evaluate_returns().mean() == pytest.approx(2.0)
