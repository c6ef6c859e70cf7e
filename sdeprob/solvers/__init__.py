"""The solver protocol, each built-in solver, their estimates of error, and the choice among them."""
