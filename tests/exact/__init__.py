"""Return laws known in closed form or by inverting a transform, with no grid and no simulation."""
