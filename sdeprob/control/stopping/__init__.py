"""Optimal stopping: finding a rule, and bounding how far it is from the best."""
