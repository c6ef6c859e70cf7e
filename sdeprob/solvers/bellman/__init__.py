"""The parts of a Bellman solver that do not depend on how it holds a law.

A *basis* turns values at some states into values at any. An *operator* backs a law up through the dynamics. The
*representation* of the law is in `solvers.flows` for particles, and in `sdeprob.sketch` for sketches.
"""
