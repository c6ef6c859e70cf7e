"""Probability laws on the line: their statistics, distances, plots and files."""
