"""Families of features, whose means under a law are its sketch (Wenliang and others, 2024)."""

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
