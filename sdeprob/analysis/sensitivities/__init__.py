"""Derivatives of a statistic of the return, in starts and parameters, with error bars."""
