"""What can be shown of an accelerator without one."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import sdeprob as sp
from sdeprob import devices
from sdeprob.problem.build import build_problem
from sdeprob.simulation import costs
from tests import families
from tests.sweeps import swept

JITTED = type(jax.jit(abs))
FLOWS = (sp.SketchDP, sp.JKO, sp.SVGD, sp.Langevin)
ON_THE_HOST = [sp.HJB(), sp.NeuralQuantiles(iterations=100), *(kind(form="transitions") for kind in FLOWS)]


@pytest.fixture
def accelerator(monkeypatch):
    """Takes the device for one that is 32 times as fast as two cores, with so many bytes free."""

    def pretend(free=2**36):
        monkeypatch.setattr(devices, "is_accelerated", lambda: True)
        monkeypatch.setattr(devices, "free_bytes", lambda: free)
        monkeypatch.setattr(costs, "speed", lambda: costs.Speed(32, 2e-5))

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
            if kernel not in calls and not sp.arrays.is_traced(arguments) and not sp.arrays.is_staging():
                calls[kernel] = for_cuda(kernel, *arguments, **keywords)
            return kernel(*arguments, **keywords)

        return call

    for module in [module for name, module in sys.modules.items() if name.startswith("sdeprob.")]:
        for name, kernel in [entry for entry in vars(module).items() if type(entry[1]) is JITTED]:
            monkeypatch.setattr(module, name, recording(kernel))
    families.ou()[0].evaluate_returns(solver=solver, tol=0.1, budget=1)
    assert calls and not any("callback" in text or "lapack" in text for text in calls.values())


@pytest.mark.parametrize("name", ["ou", "shot-noise"])
def test_paths_need_no_implicit_transfer(name):
    model = families.case(name)[0]
    expected = model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03).mean()
    with jax.transfer_guard("disallow"), jax.transfer_guard_host_to_device("disallow"):
        assert model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.03).mean() == expected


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
    run = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.stdout.strip() == "{1}", run.stderr


def test_wide_chunks_need_many_paths_and_free_memory(accelerator, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerated", lambda: False)
    problem = build_problem(families.ou()[0])
    narrow = costs.chunk_size(problem, 10**9)
    accelerator()
    assert [costs.chunk_size(problem, paths) for paths in (2 * narrow, 10**9)] == [narrow, 32 * narrow]
    accelerator(free=2**29)
    assert narrow < costs.chunk_size(problem, 10**9) < 32 * narrow


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore::sdeprob.AccuracyWarning")
def test_a_faster_device_buys_accuracy(accelerator, monkeypatch):
    model, quantiles = families.case("shot-noise")
    slow = model.evaluate_returns(solver=sp.MonteCarlo(), tol=1e-4, budget=0.15)
    accelerator()
    fast = model.evaluate_returns(solver=sp.MonteCarlo(), tol=1e-4, budget=0.15)
    assert fast.error < slow.error / 2 and families.true_error(fast, quantiles) < 2 * fast.error


@pytest.mark.verify
def test_a_faster_device_keeps_work_from_the_host(accelerator):
    starts, model = np.linspace(0, 1, 12), families.ou()[0]
    assert isinstance(model.evaluate_returns(starts).solver, sp.HJB)
    accelerator()
    assert isinstance(model.evaluate_returns(starts).solver, sp.MonteCarlo)


def test_a_replay_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("sdeprob.agents.training.free_bytes", lambda: 2**20)
    env = families.ou()[0].replace(actions=[0.0, 1.0]).to_gymnasium(dt=0.1)
    with pytest.raises(ValueError, match="replay needs"):
        sp.agents.QuantileTD().train(env, steps=10**5)
