"""Agents that learn the law of the return from experience: a Gymnasium environment, or logged transitions."""

from sdeprob.agents.deicide import DEICIDE
from sdeprob.agents.learned import Learned
from sdeprob.agents.quantile_td import QuantileTD
from sdeprob.agents.sketch_dqn import SketchDQN

__all__ = ["DEICIDE", "Learned", "QuantileTD", "SketchDQN"]
