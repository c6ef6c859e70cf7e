"""All that reads a jaxpr, except for the compiler of native kernels."""
