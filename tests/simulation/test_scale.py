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


def in_processes(setups, folder):
    paths = [folder / f"{index}.nc" for index in range(len(setups))]
    runs = [
        subprocess.Popen([sys.executable, "-c", SCRIPT.format(setup=setup), path], cwd=ROOT)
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


@pytest.mark.verify
def test_two_hosts_give_the_same_law(in_blocks, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    setup = ON_CPU + "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r})"
    for returns in in_processes([setup.format(address, rank) for rank in range(2)], tmp_path):
        assert_same(returns, in_blocks)
