"""Sketch-DP: dynamic programming on the means of some features of the return (Wenliang and others, 2024).

**The idea.** Fix a vector of features `φ(z)`, such as a constant 1 and some sigmoids along the range of returns. The
*sketch*, or *embedding*, of the return `G(x)` from the state `x` is `U(x) = E φ(G(x))`. One step of the process pays a
*gain* `r` and has a discount *factor* `γ`, so that `G(x) = r + γ G(X')`. Regression finds the *Bellman matrix* `B` for
which `φ(r + γz) ≈ B φ(z)`. The Bellman equation then becomes a linear one in the sketches:

    U(x) = E[B U(X')].

A *sweep* applies its right side once, at every state. The mean return is a linear *readout* of a sketch, and a whole
law is *imputed* from it by least squares.

**The files**, in the order in which to read them.

- `solver.py` has `SketchDP`, and says which of the four methods below a task gets.
- `features.py` has the families of features, which users know as `sp.sketch`.
- `space.py` places features on a range of returns. It has the Bellman matrices, the readout and the imputation.
- `sweeps.py` has the sweep over a finite set of states.
- `diagnostics.py` has `Sketch`, which shows users the embeddings and the matrices.

The methods differ in how they take the expectation over the next state `X'`.

- `chain.py` sums over a Markov chain's transitions. It is the simplest, so read it first. `SketchTD` samples them.
- `mesh.py` takes exact steps of a chain that stands for the SDE on a mesh, in one or two dimensions.
- `scattered.py` simulates short paths from scattered states, and regresses on functions of the state.
- `generator.py` lets the step shrink to 0, which leaves a differential equation.

A method only solves at given sizes, and says what that costs. An estimator outside this folder calls it again with each
size halved, to find the error, and grows the sizes until that meets the tolerance. Each method's module names its own.
"""
