"""The solvers, the refiner that sizes them, and the choice among them."""
