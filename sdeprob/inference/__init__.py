"""Fitting parameters to observed states, and taking posteriors from other tools."""
