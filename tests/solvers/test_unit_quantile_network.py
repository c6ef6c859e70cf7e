"""The quantile network before training, and with any weights."""

import numpy as np
import pytest

from sdeprob._runtime.networks import Network
from sdeprob.solvers.neural.network import QuantileNetwork, Scales

SCALES = Scales(np.zeros(3), np.ones(3), level=np.array(5.0), swing=np.array(3.0), spread=np.array(2.0))
POINTS = np.random.default_rng(0).normal(size=(20, 3))


def test_an_untrained_network_gives_the_gaussian_of_its_scales():
    laws = QuantileNetwork.untrained(SCALES, 8, np.random.default_rng(0)).laws(POINTS)
    assert laws.mean() == pytest.approx(5, abs=1e-4)
    assert laws.central_moment(2) == pytest.approx(4, rel=0.01)


def test_quantiles_increase_whatever_the_weights():
    rng = np.random.default_rng(1)
    weights = QuantileNetwork.untrained(SCALES, 8, rng).network.weights
    network = Network({name: rng.normal(0, 0.3, array.shape) for name, array in weights.items()})
    assert (np.diff(QuantileNetwork(network, SCALES).knots(POINTS)) > 0).all()
