import gc
import importlib.util
import os
import signal
from importlib.metadata import version
from pathlib import Path

# Two workers on two cores: further threads would only spin against each other. Most of their time goes to compiling.
XLA_FLAGS = [
    "--xla_disable_hlo_passes=cpu-parallel-task-assigner",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_backend_optimization_level=1",
    "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling=1,xla_cpu_disable_slp_vectorizer=1",
    *["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10."),
]
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))
# Compiled code is kept between runs, in a folder that git ignores.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

if importlib.util.find_spec("arviz"):  # `make gpu` runs without it
    import arviz  # noqa: F401  (its first import writes a file, for which parallel workers would race)
import matplotlib
import pytest
from hypothesis import settings

from sdeprob.simulation import costs
from sdeprob.simulation.native.program import Unsupported

gc.set_threshold(100_000, 50, 100)  # JAX's caches hold millions of objects, which each full collection visits
signal.signal(signal.SIGINT, signal.default_int_handler)  # tests send it, and a job in the background ignores it
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """No result may depend on the speed of the machine."""
    monkeypatch.setattr("sdeprob._runtime.clock.Stopwatch.seconds", lambda _: 0.0)
    monkeypatch.setattr(costs, "core_factor", lambda: 1)


@pytest.fixture
def only_xla(monkeypatch):
    """The native kernel refuses all work."""

    def refuse(*_):
        raise Unsupported("everything")

    monkeypatch.setattr("sdeprob.simulation.backends.run_natively", refuse)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
