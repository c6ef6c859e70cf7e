import os

# Two workers on two cores: further BLAS threads would only spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import arviz  # noqa: F401  (its first import writes a file, for which parallel workers would race)
import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
