"""Solving on scattered states, with no mesh: from the generator, or from simulated transitions."""
