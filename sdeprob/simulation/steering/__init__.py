"""Steered paths: those of the ordinary engine, as a function of a vector of standard normals that the caller chooses.

With independent normals they have exactly the law of ordinary paths. With normals from another law they go where that
law sends them, and the ratio of the two densities is their weight. `inputs.py` says what each normal decides,
`watching.py` records how near a path comes to each branch of the model, and `paths.py` runs one path.
"""
