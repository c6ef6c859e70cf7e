"""All the code that reads a jaxpr, except for the compiler of native kernels.

JAX does not promise to keep the names of its primitives, of their parameters or of its private functions. So only this
package matches them, and `tests/_tracing/test_unit_jax_assumptions.py` has a test for each thing that it assumes.
"""
