"""Derivatives of a statistic of the return, in starts and parameters, with error bars.

`inputs.py` finds the numbers that the user names, and bumps them. `choice.py` tries the methods in turn: each path's
own derivative (`pathwise.py`), and finite differences (`differences.py`) of the values that `valuations.py` gives.
`derivatives.py` has what every method is asked, and what it answers. `steep_steps.py` finds smooth steps that act as
jumps, and `moving_rule.py` adds what the movement of a stopping rule changes.
"""
