"""One step of policy iteration, on small chains that are written by hand."""

import itertools

import numpy as np
import pytest
from scipy import sparse

from sdeprob.control.policy_iteration import PolicyOperator, _LocalSearch, improve_policy, iterate_policy

NODES = 4
DISCOUNT_RATE = 0.3


def random_operator(rng, action):
    rates = rng.uniform(0, 2, (NODES, NODES))
    matrix = rates - np.diag(rates.sum(1) + DISCOUNT_RATE)
    codes = np.full((NODES, 1), float(action))
    return PolicyOperator(codes, sparse.csr_array(matrix), rng.normal(size=NODES), np.ones(NODES, bool))


def values_under(operators, policy, shift, later):
    matrix = np.array([operators[action].matrix.toarray()[node] for node, action in enumerate(policy)])
    source = np.array([operators[action].source[node] for node, action in enumerate(policy)])
    return np.linalg.solve(shift * np.eye(NODES) - matrix, source + shift * later)


@pytest.mark.parametrize("shift", [0.0, 5.0])
@pytest.mark.parametrize("seed", range(3))
def test_a_step_finds_the_best_of_all_policies(seed, shift):
    rng = np.random.default_rng(seed)
    operators = [random_operator(rng, action) for action in range(3)]
    later = rng.normal(size=NODES)
    policies = list(itertools.product(range(3), repeat=NODES))
    all_values = np.array([values_under(operators, policy, shift, later) for policy in policies])

    values, best, is_settled = iterate_policy(operators[0], operators, None, None, later, shift, 50)
    assert is_settled
    assert values == pytest.approx(all_values.max(0))
    assert tuple(best.codes[:, 0]) == policies[all_values.sum(1).argmax()]


def test_a_tie_keeps_the_current_action():
    current = random_operator(np.random.default_rng(0), 0)
    twin = current._replace(codes=current.codes + 1)
    later = np.zeros(NODES)
    assert not improve_policy(current, [twin], current.evaluate(0.0, later), 0.0, later).codes.any()


def test_the_local_search_finds_actions_between_those_of_the_lattice():
    best_codes = np.array([0.0, 0.123, 0.777, 1.0])

    def operator_of(codes):
        codes = np.clip(np.broadcast_to(codes, (NODES, 1)), 0, 1)
        reward = 1 - (codes[:, 0] - best_codes) ** 2
        return PolicyOperator(codes, sparse.csr_array(-np.eye(NODES)), reward, np.ones(NODES, bool))

    lattice = [operator_of(code) for code in (0.0, 0.5, 1.0)]
    _, best, _ = iterate_policy(lattice[1], lattice, operator_of, _LocalSearch((NODES, 1)), np.zeros(NODES), 0.0, 50)
    assert best.codes[:, 0] == pytest.approx(best_codes, abs=1e-6)
