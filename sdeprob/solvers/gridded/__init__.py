"""What all solvers on a grid share: the pilot run, the solves at several sizes, and reading them at any start."""
