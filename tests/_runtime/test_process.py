"""Nothing hangs or crashes the process: Ctrl-C, a full disk, a signal during a save, or a fork."""

import copy
import itertools
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

import sdeprob as sp
from sdeprob._runtime import clock
from sdeprob.accuracy.refinement import Measured, refine, try_in_turn
from tests import ROOT


def run_script(script, *arguments):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=240, env=environment)


MISHAPS = """
import multiprocessing, os, resource, signal, sys
import sdeprob as sp

def mean(_):
    return sp.Model(x0=0.0, diffusion=1.0, reward=lambda x: x, horizon=1.0).evaluate_returns(tol=0.05)

returns = mean(0)
try:
    multiprocessing.get_context("fork").Pool(1).map(mean, [0])
except RuntimeError as error:
    print(error)

returns.save(sys.argv[1])
soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, hard))
try:
    returns.save(sys.argv[1])
except OSError:
    print("the disk is full", flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

os.fsync = lambda _: os.kill(os.getpid(), signal.SIGTERM)
returns.save(sys.argv[1])
print("still alive")
"""


@pytest.mark.verify
def test_a_fork_a_full_disk_and_a_signal(tmp_path):
    finished = run_script(MISHAPS, tmp_path / "result.nc")
    assert finished.returncode == -signal.SIGTERM, finished.stderr
    assert '"spawn"' in finished.stdout and finished.stdout.endswith("the disk is full\n")
    assert [path.name for path in tmp_path.iterdir()] == ["result.nc"]
    assert sp.load(tmp_path / "result.nc").converged


# The signal comes during the first compilation that lasts 0.2 s. The training's takes over ten times as long.
INTERRUPTED = """
import os, signal, threading
import jax, numpy as np
import sdeprob as sp

timers = []

def interrupt(event, duration_secs, **_):
    if "to_mlir" in event:
        timers.append(threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)))
        timers[-1].start()
    elif "backend_compile" in event:
        while timers:
            timers.pop().cancel()

signal.signal(signal.SIGINT, signal.default_int_handler)
jax.monitoring.register_event_duration_secs_listener(interrupt)
limits = sp.Interval(-np.ones(4), np.ones(4))
model = sp.Model(
    x0=np.ones(4), drift=lambda action: action, diffusion=0.3, reward=lambda x: -x @ x, horizon=1.0, actions=limits
)
try:
    model.optimize_policy()
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.verify
def test_the_process_exits_cleanly_after_ctrl_c_while_it_compiles():
    finished = run_script(INTERRUPTED)
    assert (finished.returncode, finished.stdout) == (0, "interrupted\n"), finished.stderr


def test_methods_that_are_tried_in_turn_share_twice_the_budget(monkeypatch):
    """Each run takes half a second by the clock, and nominally nothing."""
    ticks = itertools.count(1)
    now = [0.0]
    monkeypatch.setattr(clock, "_readings", lambda: (now[0], 0.0, now[0], 0.0))
    monkeypatch.setattr(clock.Stopwatch, "seconds", lambda stopwatch: now[0] - stopwatch._began[0])

    def run(sizes, report):
        now[0] = 0.5 * next(ticks)
        report(1.0)
        return Measured(None, 1.0)

    def method(budget):
        return refine(1, run, lambda sizes, *_: sizes + 1, 0.1, budget=budget, first_limit=60.0)

    attempts, _ = try_in_turn([method] * 4, 2.0)
    assert attempts and 2 < now[0] <= 4


@pytest.mark.parametrize("solver", [sp.MonteCarlo(), pytest.param(sp.HJB(), marks=pytest.mark.verify)])
def test_exit_times_pickle_and_copy(solver):
    walls = [sp.Absorb(above=1.0, name="up"), sp.Absorb(below=-1.0)]
    ends = sp.Model(x0=0.0, drift=lambda x: 0.5 - x, diffusion=1.0, boundaries=walls).exit_times(solver=solver, tol=0.1)
    for other in (pickle.loads(pickle.dumps(ends)), copy.deepcopy(ends)):
        assert repr(other) == repr(ends) and other["up"].mean() == ends["up"].mean()
        np.testing.assert_array_equal(other.log_prob("up", [0.3, 2.0]), ends.log_prob("up", [0.3, 2.0]))


def test_a_slash_in_a_key_can_be_written_to_netcdf(tmp_path):
    model = sp.Model(x0={"EUR/USD": 1.0, "EUR_USD": 2.0}, reward=1.0, horizon=1.0)
    starts = {"EUR/USD": np.arange(2.0), "EUR_USD": np.ones(2)}
    data = model.evaluate_returns(starts).to_arviz()
    assert data.posterior["start EUR_USD_"].attrs["long_name"] == "start EUR/USD"
    assert (data.posterior["start EUR_USD"] == 1).all()
    data.to_netcdf(tmp_path / "returns.nc")
