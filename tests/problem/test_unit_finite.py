"""The checks of a finite chain's transition matrix."""

import numpy as np
import pytest

from sdeprob.errors import ModelError
from sdeprob.problem.finite import finite_problem


def test_a_shortfall_is_a_chance_of_ending_unless_rounding_explains_it():
    rows = np.array([[0.5, 0.5 - 2e-7], [0.25, 0.5]], np.float32)
    rounded = finite_problem(rows, 1.0, 0.9)
    assert rounded.ending.tolist() == [0, 0.25]
    np.testing.assert_allclose(rounded.transition.sum(1), [1, 0.75], rtol=1e-14)
    assert finite_problem(rows.astype(float), 1.0, 0.9).ending[0] == pytest.approx(2e-7, rel=0.1)


def test_without_a_discount_every_state_must_lead_to_an_end():
    chain = np.eye(3, k=1)  # 0 goes to 1, 1 goes to 2, and 2 ends
    assert finite_problem(chain, 1.0, 1.0).ending.tolist() == [0, 0, 1]
    trap = np.array([[0, 0.5, 0], [0, 0, 1], [0, 1, 0]])
    with pytest.raises(ModelError, match="none from state 1"):
        finite_problem(trap, 1.0, 1.0)
