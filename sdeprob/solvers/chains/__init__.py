"""What solvers share on a finite Markov chain."""
