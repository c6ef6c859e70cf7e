"""Particle flows: the laws at the nodes of a grid, each held by particles of equal mass."""

from sdeprob.solvers.flows.jko import JKO
from sdeprob.solvers.flows.langevin import Langevin
from sdeprob.solvers.flows.svgd import SVGD

__all__ = ["JKO", "SVGD", "Langevin"]
