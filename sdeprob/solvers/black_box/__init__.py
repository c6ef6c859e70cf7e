"""Estimating the error of a solver that offers only `run`, as a user's does."""
