"""The process as a site of a user's NumPyro program, which is `Model.sample`.

`process` reads the arguments and makes the sites. `latent` computes a path from its increments, on the steps that
`steps` lays out. `observed` has the likelihood of states that were seen, and `shapes` checks it. `motion` holds what
both kinds of site ask of a model, and `states` the form in which NumPyro keeps a path.

NumPyro runs a program first with numbers and then with tracers, and its sites must have the same shapes each time. So
no shape here depends on the value of a parameter or of a time.
"""
