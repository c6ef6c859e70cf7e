"""Probability laws on the line: their statistics, distances, plots and files.

There are three layers. A `QuantileFunction` (quantiles.py) is a law, or a batch of laws. An `Estimate` (estimate.py)
adds what is known of its error. `Returns` (returns.py) wraps an estimate in the methods that users call.
"""
