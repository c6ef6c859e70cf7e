"""ε-greedy exploration with held actions."""

import jax
import numpy as np
import pytest

from sdeprob.agents.exploration import HeldAction, choose_action, draw_proposals
from sdeprob.agents.replay import NO_ACTION

STEPS = 400
STREAMS = 250
ACTIONS = 3
LONGEST = 10
PREFERRED = 7  # no random action has this index, so the policy's steps can be told apart

compiled_proposals = jax.jit(draw_proposals, static_argnums=(1, 3, 4))


def proposals_at(epsilon):
    return jax.device_get(compiled_proposals(jax.random.key(0), (STEPS, STREAMS), epsilon, ACTIONS, LONGEST))


def actions_taken(proposals, is_over):
    """Returns the action at each step, starting with no hold under way."""
    held = HeldAction(np.int32(0), np.int32(0))
    actions = []
    for step, is_over_now in enumerate(is_over):
        proposal = HeldAction(proposals.action[step], proposals.left[step])
        action, held = choose_action(np, held, proposal, PREFERRED, is_over_now)
        actions.append(action)
    return np.array(actions)


@pytest.mark.parametrize(("epsilon", "tolerance"), [(0.0, 0), (0.1, 0.01), (0.6, 0.01), (1.0, 0)])
def test_a_share_epsilon_of_all_steps_explore(epsilon, tolerance):
    actions = actions_taken(proposals_at(epsilon), [False] * STEPS)
    assert np.mean(actions != PREFERRED) == pytest.approx(epsilon, abs=tolerance)


def test_actions_are_uniform_and_lengths_have_a_harmonic_tail():
    proposals = proposals_at(1.0)
    assert np.bincount(proposals.action.ravel()) / (STEPS * STREAMS) == pytest.approx([1 / ACTIONS] * ACTIONS, abs=0.01)
    assert proposals.left.max() == LONGEST
    for length in range(1, LONGEST + 1):
        assert np.mean(proposals.left >= length) == pytest.approx(1 / length, abs=0.01)


def test_a_hold_ignores_later_proposals_until_it_runs_out():
    proposals = HeldAction(action=[0, 1, 2, 2, 0, 2], left=[0, 3, 5, 5, 0, 1])
    assert actions_taken(proposals, [False] * 6).tolist() == [PREFERRED, 1, 1, 1, PREFERRED, 2]


def test_a_hold_ends_with_its_episode():
    proposals = HeldAction(action=[1, 0, 0], left=[9, 0, 0])
    assert actions_taken(proposals, [False, True, False]).tolist() == [1, NO_ACTION, PREFERRED]
