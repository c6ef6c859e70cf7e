"""The user's declaration, checked and made uniform for the solvers."""
