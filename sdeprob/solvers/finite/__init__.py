"""Solvers for finite Markov chains."""
