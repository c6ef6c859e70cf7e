"""A compiler from a JAX function of one path to machine code that takes many paths in the lanes of vector registers.

A kernel computes what `jax.vmap` of the function computes. XLA runs each step of a loop as many small programs that
pass arrays through memory. A kernel keeps the whole loop in registers, and leaves it when its own few paths are done.

The stages, in order:

- `reading` turns a jaxpr into the flat `program`, and refuses any primitive or parameter that it does not know.
- `memoisation` finds the work that depends on the step alone, and not on the path.
- `translation` walks that program. It takes each operation from `arithmetic`, `elementary`, `indexing`, `reductions`
  or `random_keys`, which are written in terms of `tensors` and `scalars`.
- `code` collects the resulting text in LLVM's language, and `machine` has LLVM compile it.
- `kernel` is the entry point. It passes NumPy arrays in and out.

A value is *uniform* if all paths share it, and *varying* otherwise. A uniform number is an ordinary scalar, and a
varying one is a vector with a lane for each path.
"""
