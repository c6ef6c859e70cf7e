"""Rare events, by splitting and importance sampling with an importance function that is learned.

The event is that a path's outcome is above a threshold (`event.py`). Time is cut into stages. Before each stage the
paths are resampled and tilted towards the event, and their weights undo both (`stages.py`). One independent run through
all the stages is a *replica* (`replicas.py`). Pilot replicas train the importance function (`importance.py`), and the
scatter of the later ones gives the error (`search.py`, `tail_histogram.py`). A poor importance function costs time,
and adds no bias. `estimator.py` chooses the sizes, and `far_target.py` and `endings.py` join the results to the
ordinary paths'.

To *tilt* a path is to add a drift to its Brownian motions and to change the rates of its jumps, with the likelihood
ratio in its weight. *Ordinary* paths are those of plain Monte Carlo. A *route* is one of several distinct ways in which
the event can happen, such as one large jump or a long drift. A *bar* is an error bar, in the target's own units.
"""
