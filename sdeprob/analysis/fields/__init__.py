"""A field is the law of the return at every start in a region, and at every time up to the horizon.

`building.py` chooses a method, and `field.py` has the result that users see. A field holds its laws in one of four
ways: on a lattice (`table.py`, which `lattice.py` fills), in the bases of the generator form (`scattered.py`), as a
mixture over the endings (`endings.py`), or in a network (`neural.py`).

A region `over` is always a box, given as its lowest corner and its highest.
"""
