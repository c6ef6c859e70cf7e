"""The families of features that the sketch solvers and agents take.

The *sketch* of a law is the vector of its features' means, `E[φ(G)]` (Wenliang and others, 2024). This module only
makes the families public, as `sp.sketch`. They are defined in `solvers/sketch_dp/features.py`.
"""

from sdeprob.solvers.sketch_dp.features import (
    Erf,
    Gaussian,
    Indicators,
    Parabolic,
    Polynomials,
    Quartic,
    Sigmoid,
    Sinusoids,
    Tanh,
)

__all__ = ["Erf", "Gaussian", "Indicators", "Parabolic", "Polynomials", "Quartic", "Sigmoid", "Sinusoids", "Tanh"]
