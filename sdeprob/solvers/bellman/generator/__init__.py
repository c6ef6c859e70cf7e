"""The generator form, which applies the SDE's generator to a basis at scattered states, and simulates no transition.

It writes the return from a state as `G = V + s Z`, with the mean `V`, the standard deviation `s`, and a standardised
return `Z`. The law of `Z` is called the *shape*. `estimator.py` takes these steps in turn:

1. `moments.py` solves the linear equations of `V` and `s²`, by Galerkin's method (`galerkin.py`).
2. `shapes.py` solves the equation of the shape, which `operator.py` states. A solver's own `ShapeRepresentation`
   holds the shape at each node, and moves it.
3. `solution.py` reads the three at any state and time, with `standardised.py` turning a shape into quantiles.
"""
