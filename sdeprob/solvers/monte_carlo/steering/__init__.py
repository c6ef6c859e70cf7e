"""Outcomes that ordinary paths are too few to meet: finding them from the model's branches, and measuring them.

A steered path is a function of a vector of standard normals (`simulation/steering/`). A rare outcome is then a region
far from the origin, and a *route* is a direction that leads there. Its *radius* is the distance in standard deviations,
so a radius of 6 stands for a chance of about 10⁻⁹.

| file | job |
| --- | --- |
| `screening.py` | Tells from the model and its ordinary paths whether anything could have been missed |
| `paths.py` | Runs steered paths from one start, and counts their cost |
| `routes.py` | Finds the likeliest routes to each side of a branch that few paths reached |
| `mixtures.py` | The Gaussian mixtures from which the normals are drawn, and their fit by cross-entropy |
| `sampler.py` | Importance sampling along those routes, until the tails are known well enough |
| `splicing.py` | Joins the measured tails to the law of ordinary paths |
| `many_starts.py` | Chooses which of many starts to search |
| `outcomes.py` | All of that for one task |
| `joining.py` | Puts the findings into a solution's law, or into its error |
| `traced.py` | A fixed set of routes, for calls under `jit` |

The weights are exact whatever the mixture is, so a poor one costs time and adds no bias. But a route that no search has
found shows in no estimate. That is why the routes come from the branches, and not from the returns alone.
"""
