"""Results that are built on the solvers: fields, exit times, sensitivities, future values and sample paths."""
