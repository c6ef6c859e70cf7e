"""The parts of the distributional HJB equation: its cells, its sweeps, and the laws that are read from them."""

import numpy as np
import pytest
from numpy.polynomial import legendre
from scipy import sparse

from sdeprob.laws.quantiles import point_masses
from sdeprob.pde.payouts import Ending
from sdeprob.solvers.hjb import cells, sweeps
from sdeprob.solvers.hjb.cdfs import from_cdf, with_atoms

EDGES = np.array([-2.0, -0.5, 0.0, 0.4, 1.5, 3.0])


def means(cdfs):
    """The mean of a law is the top of the axis, less the integral of its CDF."""
    return EDGES[-1] - cdfs[..., 0] @ np.diff(EDGES)


def atoms_at(places):
    return cells.projected(EDGES, Ending(sparse.csr_array(np.eye(len(places))), point_masses(np.array(places))))


def test_projection_keeps_the_mean():
    assert means(atoms_at([-1.0, 0.1, 2.0])) == pytest.approx([-1.0, 0.1, 2.0])


def test_a_remap_moves_the_mean_exactly():
    remap = cells.Remap.of(EDGES, np.array([0.3, -0.2]), np.array([0.5, 0.9]))
    assert means(remap(atoms_at([-0.2, 1.0]))) == pytest.approx([0.3 - 0.5 * 0.2, -0.2 + 0.9])


def test_transport_is_exact_for_a_linear_cdf():
    middles = (EDGES[1:] + EDGES[:-1]) / 2
    half_widths = np.diff(EDGES) / 2
    identity = np.c_[middles, half_widths, np.zeros(5)]  # the coefficients of F(z) = z
    term = cells.transport(EDGES, np.array([0.2]), np.array([0.7]))
    applied = np.einsum("cij,cj->ci", term.blocks[:, 0], identity)
    applied -= term.from_below[:, 0] * EDGES[:-1, None] + term.from_above[:, 0] * EDGES[1:, None]
    assert legendre.legval(0.3, applied.T) == pytest.approx(0.2 - 0.7 * (middles + 0.3 * half_widths))


@pytest.mark.parametrize("solvers", [sweeps._banded_solvers, sweeps._dense_solvers, sweeps._sparse_solvers])
def test_each_factorisation_solves_a_cells_equations(solvers):
    rng = np.random.default_rng(0)
    operator = np.triu(np.tril(rng.normal(size=(5, 5)), 2), -1) + 9 * np.eye(5)
    blocks = rng.normal(size=(2, 5, 3, 3))
    right_side = rng.normal(size=(5, 3))
    solution = solvers(sparse.coo_array(operator), blocks)[1](right_side.ravel()).reshape(5, 3)
    assert operator @ solution + np.einsum("nij,nj->ni", blocks[1], solution) == pytest.approx(right_side)


def test_sweeps_give_the_mean_of_a_return_that_turns_round_often():
    generator = np.array([[-2.0, 2.0], [1.0, -1.0]])
    reward = np.array([-1.0, 2.0])
    equation = sweeps.Sweeps(sparse.csr_array(generator), 0.0, cells.transport(EDGES, reward, np.ones(2)), None)
    cdfs = equation.solve(np.zeros((2, 5, 3)), np.zeros((2, 5, 3)), 1e-12)
    assert means(cdfs) == pytest.approx(np.linalg.solve(np.eye(2) - generator, reward), abs=1e-9)


def test_flattening_a_dip_keeps_the_mean():
    values = np.array([0.0, 0.3, 0.6, 0.5, 0.9, 1.0])
    law = from_cdf(EDGES, values[None])
    assert (law.mass >= 0).all()
    assert law.mean() == pytest.approx(EDGES[-1] - np.trapezoid(values, EDGES))


def test_an_atom_gathers_the_mass_around_its_place():
    uniform = from_cdf(np.linspace(0, 1, 11), np.linspace(0, 1, 11)[None])
    law = with_atoms(uniform, np.array([0.5]), np.array([[0.2]]))
    assert law.quantile(np.array([[0.3, 0.41, 0.59, 0.7]]))[0] == pytest.approx([0.3, 0.5, 0.5, 0.7])
