"""A problem on a grid of states: its region, its mesh and its Markov chain. All of it runs on the host."""
