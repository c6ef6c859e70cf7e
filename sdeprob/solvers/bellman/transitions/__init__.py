"""The transitions form, which backs a law up through short simulated paths."""
