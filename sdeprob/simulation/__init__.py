"""Simulating paths: their state, noise, schemes, time grids and events, and the bridge to Diffrax."""
