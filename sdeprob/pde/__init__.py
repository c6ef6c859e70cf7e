"""A problem on a grid of states: its region, its mesh, its Markov chain, and marching in time."""
