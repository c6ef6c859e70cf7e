"""Writes tests/data/asian_cdf.json: `python -m tests.exact.store_asian`."""

import json
import math

import numpy as np

from tests import DATA
from tests.exact.positive import asian

if __name__ == "__main__":
    stored = {}
    for mu, s, T, x0 in [(0.05, 0.5, 1.0, 2.0), (0.18, 0.3, 3.0, 2.0)]:
        law = asian(mu=mu, s=s, T=T, x0=x0)
        z = law.mean * np.exp(s * math.sqrt(T / 3) * np.linspace(-4.2, 4.8, 73))
        stored[f"{mu=} {s=} {T=} {x0=}"] = {"z": z.tolist(), "cdf": law.cdf(z).tolist()}
    (DATA / "asian_cdf.json").write_text(json.dumps(stored) + "\n")
