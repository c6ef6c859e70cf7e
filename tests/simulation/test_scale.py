"""Several devices, several hosts, and more paths than are held at once."""

import socket
import subprocess
import sys

import numpy as np
import pytest

import sdeprob as sp
from sdeprob.solvers.monte_carlo import sampling
from tests import ROOT, families

HELD, SOLVER = 2**15, sp.MonteCarlo(paths=100_000, steps=46)
ON_CPU = "jax.config.update('jax_platforms', 'cpu'); "
SCRIPT = f"""
import sys, jax
{{setup}}
import sdeprob as sp
from sdeprob.solvers.monte_carlo import sampling
from tests import families
assert jax.device_count() == 2
sampling.BLOCK = {HELD}
families.ou()[0].evaluate_returns([0.0, 1.0], solver=sp.{SOLVER}, tol=0.05).save(sys.argv[1])
"""


def in_processes(setups, folder, script=SCRIPT):
    paths = [folder / f"{index}.nc" for index in range(len(setups))]
    runs = [
        subprocess.Popen([sys.executable, "-c", script.format(setup=setup), path], cwd=ROOT)
        for setup, path in zip(setups, paths, strict=True)
    ]
    try:
        assert [run.wait(240) for run in runs] == [0] * len(runs)
    finally:
        for run in runs:
            run.kill()
    return [sp.load(path) for path in paths]


@pytest.fixture(scope="module")
def in_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "BLOCK", HELD)
        return families.ou()[0].evaluate_returns([0.0, 1.0], solver=SOLVER, tol=0.05)


def assert_same(returns, expected):
    assert sp.distance(returns, expected).max() < 1e-6
    np.testing.assert_allclose(returns.error, expected.error, rtol=1e-3)


def test_tallied_blocks_give_the_law_of_all_their_paths(in_blocks):
    whole = families.ou()[0].evaluate_returns([0.0, 1.0], solver=SOLVER, tol=0.05)
    np.testing.assert_allclose(in_blocks.mean(), whole.mean(), atol=1e-9)
    assert sp.distance(in_blocks, whole).max() < 5e-4
    assert families.true_error(in_blocks[1], families.case("ou")[1]) < 2 * in_blocks.error[1]


@pytest.mark.verify
def test_two_devices_give_the_same_law(in_blocks, tmp_path):
    setup = ON_CPU + "jax.config.update('jax_num_cpu_devices', 2)"
    assert_same(*in_processes([setup], tmp_path), in_blocks)


def two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    setup = ON_CPU + "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r})"
    return [setup.format(address, rank) for rank in range(2)]


@pytest.mark.verify
def test_two_hosts_give_the_same_law(in_blocks, tmp_path):
    for returns in in_processes(two_hosts(), tmp_path):
        assert_same(returns, in_blocks)


# Each host has a clock that runs at its own rate, and counts another number of cores.
UNEQUAL_SCRIPT = """
import itertools, sys, jax
{setup}
import sdeprob as sp
from sdeprob._runtime import clock, threads
from tests import families
ticks = itertools.count()
is_first = jax.process_index() == 0
threads.THREADS = 2 if is_first else 64
model = families.ou()[0]
clock.Stopwatch.seconds = lambda _: 0.0 if is_first else 1e3
assert model.evaluate_returns(solver=sp.MonteCarlo(), tol=0.003).converged
clock.Stopwatch.seconds = lambda _: 0.15 * next(ticks) if is_first else 0.0
model.evaluate_returns(solver=sp.MonteCarlo(), tol=1e-5, budget=1).save(sys.argv[1])
"""


@pytest.mark.verify
def test_the_first_host_decides_the_sizes_and_when_to_stop(tmp_path):
    first, second = in_processes(two_hosts(), tmp_path, UNEQUAL_SCRIPT)
    assert first.solver == second.solver and not first.converged
    assert_same(first, second)
