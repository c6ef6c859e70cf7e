"""The one network and the one training loop, which the neural solver, control and the agents share."""
