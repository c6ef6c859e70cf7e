"""The parts of a Bellman solver that do not depend on how it holds a law.

A Bellman solver has three parts. A *basis* turns values at some states, the *nodes*, into values at any state. An
*operator* backs a law up through the dynamics. A *representation* holds the law at a node: particles in
`solvers.flows`, or the means of features in `solvers.sketch_dp`.

The operator has two forms, between which `forms.py` chooses:

- `generator/` applies the SDE's generator to the basis, and simulates no transition. It needs a smooth law.
- `transitions/` backs a law up through short simulated paths. It takes barriers, jumps, atoms and gaps too.

On scattered nodes the two forms share how the nodes are drawn (`nodes.py`), the basis (`basis.py`), the choice of sizes
(`scattered_sizes.py`), and a check against Monte Carlo (`check.py`).
"""
