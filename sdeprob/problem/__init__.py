"""The user's declaration, checked and made uniform for the solvers.

`declaration.py` stores a model's arguments. `build.py` traces each of its functions, and makes the `FullProblem` of
`problem.py`, which is all that a solver sees.

Throughout this package, a parameter named `argument` is the name under which the user gave a value, such as `"drift"`
or `"jumps[0].rate"`. It serves only in error messages. A value is typed `Any` where the user may give it in many forms.
"""
