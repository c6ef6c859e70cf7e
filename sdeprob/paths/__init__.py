"""Simulating paths: noise, schemes, time grids, boundaries and the bridge to Diffrax."""
