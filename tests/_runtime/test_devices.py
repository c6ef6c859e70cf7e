"""What can be shown of an accelerator without one."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

import sdeprob as sp
from sdeprob._runtime import clock, devices
from sdeprob._runtime.arrays import is_staging, is_traced
from sdeprob._runtime.compiling import Compiled
from sdeprob._tracing.jaxprs import equations
from sdeprob.problem.build import build_problem
from sdeprob.simulation import costs, runs
from sdeprob.simulation.scheme import Platen
from sdeprob.solvers.monte_carlo import blocks, sampling
from tests import ROOT, families
from tests.sweeps import swept

FLOWS = (sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin)
ON_THE_HOST = [sp.HJB(), sp.NeuralQuantiles(iterations=100), *(kind(form="transitions") for kind in FLOWS)]


@pytest.fixture
def accelerator(monkeypatch):
    """Takes the device for one that is 32 times as fast as the native kernel on two cores, with so many bytes free."""

    def pretend(free=2**36):
        for name, module in list(sys.modules.items()):
            if name.startswith("sdeprob.") and hasattr(module, "is_accelerated"):
                monkeypatch.setattr(module, "is_accelerated", lambda: True)
        monkeypatch.setattr(devices, "free_bytes", lambda: free)
        monkeypatch.setattr(costs, "speed", lambda: costs.Speed(32 * costs._KERNEL_GAIN, 2e-5))

    return pretend


def for_cuda(function, *arguments, **keywords):
    return jax.export.export(function, platforms=["cuda"])(*arguments, **keywords).mlir_module()


@pytest.mark.parametrize("name", swept(["heston", "shot-noise", "two-barrier"], quick=["shot-noise"]))
def test_paths_lower_for_cuda_with_no_call_to_the_host(name):
    model, solver = families.case(name)[0], sp.MonteCarlo(paths=1024, steps=8, until=4.0)
    text = for_cuda(jax.jit(lambda x0: model.evaluate_returns(x0, solver=solver).error), model.x0)
    assert "stablehlo.while" in text and "callback" not in text


@pytest.mark.verify
@pytest.mark.parametrize("kind", FLOWS)
def test_the_generator_form_lowers_for_cuda(kind):
    model = families.ou()[0]
    solver = model.evaluate_returns(solver=kind(form="generator"), tol=0.1).solver
    text = for_cuda(jax.jit(lambda x0: model.evaluate_returns(x0, solver=solver).mean()), 1.0)
    assert "stablehlo.while" in text and "callback" not in text and "lapack" not in text


@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
@pytest.mark.parametrize("solver", swept(ON_THE_HOST, quick=ON_THE_HOST[:1]), ids=repr)
def test_each_kernel_of_a_solver_that_the_host_drives_lowers_for_cuda(solver, monkeypatch):
    calls = {}

    def recording(kernel):
        def call(*arguments, **keywords):
            if kernel not in calls and not is_traced(arguments) and not is_staging():
                calls[kernel] = for_cuda(kernel.jitted, *arguments, **keywords)
            return kernel(*arguments, **keywords)

        return call

    for module in [module for name, module in sys.modules.items() if name.startswith("sdeprob.")]:
        for name, kernel in [entry for entry in vars(module).items() if isinstance(entry[1], Compiled)]:
            monkeypatch.setattr(module, name, recording(kernel))
    families.ou()[0].evaluate_returns(solver=solver, tol=0.1, budget=1)
    assert calls and not any("callback" in text or "lapack" in text for text in calls.values())


@pytest.mark.parametrize("name", ["ou", "shot-noise"])
@pytest.mark.verify
def test_paths_need_no_implicit_transfer(name, only_xla):
    model = families.case(name)[0]
    expected = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03).mean()
    with jax.transfer_guard("disallow"), jax.transfer_guard_host_to_device("disallow"):
        assert model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03).mean() == expected


@pytest.mark.verify
def test_a_second_device_is_honoured_in_every_thread():
    script = """
import jax
jax.config.update("jax_platforms", "cpu"); jax.config.update("jax_num_cpu_devices", 2)
import sdeprob as sp
from sdeprob.simulation import costs, xla_backend
costs._suits_the_kernel = lambda problem: False
from models.quadratic_cost import model
kernel, used = xla_backend.apply_to_chunk, set()
def noted(*arguments):
    outcome = kernel(*arguments)
    used.update(device.id for leaf in jax.tree.leaves(outcome) for device in leaf.devices())
    return outcome
xla_backend.apply_to_chunk = noted
with jax.default_device(jax.devices()[1]):
    model.evaluate_returns(solver=sp.MonteCarlo(paths=20_000), tol=0.1)
print(used)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.strip() == "{1}", run.stderr


def test_a_chunk_is_as_wide_as_the_paths_and_the_free_memory_allow(accelerator, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerated", lambda: False)
    problem = build_problem(families.ou()[0])
    narrow = costs.chunk_size(problem, 10**9)
    accelerator()
    widths = [costs.chunk_size(problem, paths) // narrow for paths in (narrow, 2 * narrow, 10**9)]
    assert widths == [1, 4, 64]
    accelerator(free=2**29)
    assert narrow < costs.chunk_size(problem, 10**9) < 64 * narrow


@pytest.mark.verify
def test_few_long_paths_return_to_the_cpu_and_many_do_not(accelerator, monkeypatch):
    accelerator()
    problem = build_problem(families.ou()[0])
    assert not costs.forecast(problem, Platen(), 10**6, 100).prefers_kernel
    monkeypatch.setattr(runs, "run_on_xla", None)
    model, law = families.ou(theta=2000.0, beta=1.0)
    returns = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03)
    assert returns.converged and families.true_error(returns, law.quantile(families.LEVELS)) < 0.03


def test_an_accelerator_waits_for_the_host_at_one_loop_alone(accelerator):
    """A `while` has a condition that the host must read, and a `scan` has a fixed length."""
    accelerator()
    model = families.case("two-barrier")[0].replace(events=[sp.At(every=0.5, reward=1.0)])
    solver = sp.MonteCarlo(paths=1024, steps=16, until=4.0)
    jaxpr = jax.make_jaxpr(lambda x0: model.evaluate_returns(x0, solver=solver).error)(0.0).jaxpr
    loops = [equation for equation in equations(jaxpr) if equation.primitive.name == "while"]
    within = {inner.primitive.name for loop in loops for inner in equations(loop.params["body_jaxpr"].jaxpr)}
    assert "scan" in within and within.isdisjoint({"while", "cond"})


def test_every_matrix_product_of_a_path_has_full_precision():
    matrix = np.eye(10) + 0.1
    model = sp.Model(x0=np.ones(10), drift=lambda x: -matrix @ x, diffusion=matrix, reward=lambda x: x[0], horizon=1.0)
    solver = sp.MonteCarlo(paths=64, steps=4)
    text = for_cuda(jax.jit(lambda x0: model.evaluate_returns(x0, solver=solver).mean()), np.ones(10))
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) >= 3 and all("HIGHEST" in line for line in products)


@pytest.mark.verify
def test_sorting_and_tallies_on_the_device_give_the_law_of_those_on_the_host(accelerator, monkeypatch):
    model = sp.Model(x0=0.0, diffusion=1.0, horizon=1.0, terminal_reward=lambda x: x.clip(0))
    options = {"x0": [0.0, 1.0], "solver": sp.MonteCarlo(paths=2**17 + 1000, steps=2, precision="float64")}
    monkeypatch.setattr(sampling, "BLOCK", 2**16)
    on_the_host = model.evaluate_returns(**options)
    accelerator()
    monkeypatch.setattr(devices, "_WORTH_A_TRANSFER", 1000)
    monkeypatch.setattr(costs, "_suits_the_kernel", lambda problem: False)
    summary = blocks._summary_on_the_device
    kinds = []
    monkeypatch.setattr(
        blocks, "_summary_on_the_device", lambda *given: kinds.append(type(given[1])) or summary(*given)
    )
    on_the_device = model.evaluate_returns(**options)
    assert len(kinds) == 4 and np.ndarray not in kinds
    assert sp.distance(on_the_device, on_the_host).max() < 1e-5
    assert on_the_device.cdf(0.0) == pytest.approx(stats.norm.cdf([0.0, -1.0]), abs=1e-4)


def test_waiting_for_an_accelerator_counts_against_the_budget(accelerator, monkeypatch):
    monkeypatch.undo()  # which lets the clock run
    readings = iter([(0.0, 0.0, 0.0, 0.0), (0.1, 0.1, 5.0, 1.0)])
    monkeypatch.setattr(clock, "_readings", lambda: next(readings))
    accelerator()
    assert clock.Stopwatch().seconds() == 4


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
def test_a_faster_device_buys_accuracy(accelerator, monkeypatch):
    model, quantiles = families.case("quadratic")
    solver = sp.MonteCarlo(steps=2048)  # so that the cost is in the steps, and not in sorting the returns
    slow = model.evaluate_returns(solver=solver, tol=1e-4, budget=0.15)
    accelerator()
    fast = model.evaluate_returns(solver=solver, tol=1e-4, budget=0.15)
    assert fast.error < slow.error / 2 and families.true_error(fast, quantiles) < 2 * fast.error


@pytest.mark.verify
def test_a_faster_device_keeps_work_from_the_host(accelerator):
    starts, model = np.linspace(0, 1, 48), families.ou()[0]
    assert isinstance(model.evaluate_returns(starts).solver, sp.HJB)
    accelerator()
    assert isinstance(model.evaluate_returns(starts).solver, sp.MonteCarlo)


def test_a_replay_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("sdeprob.agents.training.free_bytes", lambda: 2**20)
    env = families.ou()[0].replace(actions=[0.0, 1.0]).to_gymnasium(dt=0.1)
    with pytest.raises(ValueError, match="replay needs"):
        sp.agents.QuantileTD().train(env, steps=10**5)
