"""The value of a path's deterministic site, for a state that has several parts."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob.problem.state import Layout


@jax.tree_util.register_pytree_node_class
class States(dict[str, Array]):
    """States as a dict of their parts, which also passes for one array with the components on its last axis.

    NumPyro's `Predictive`, `log_likelihood` and `summary`, and ArviZ, take every site of a posterior for an array. They
    fail on a plain dict.
    """

    def __init__(self, layout: Layout, parts: Sequence[Array]):
        super().__init__(zip(layout.keys, parts, strict=True))
        self._layout = layout

    @property
    def shape(self) -> tuple[int, ...]:
        first = self[self._layout.keys[0]]
        return (*first.shape[: first.ndim - len(self._layout.shapes[0])], self._layout.size)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([np.reshape(part, (*self.shape[:-1], -1)) for part in self.values()], -1, dtype=dtype)

    def mean(self, *arguments: Any, **keywords: Any) -> Any:
        return np.asarray(self).mean(*arguments, **keywords)

    def var(self, *arguments: Any, **keywords: Any) -> Any:
        return np.asarray(self).var(*arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        """Returns the part with this key. Any other index is applied to the leading axes of every part."""
        if isinstance(index, str):
            return super().__getitem__(index)
        return States(self._layout, [part[index] for part in self.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return States, (self._layout, list(self.values()))

    def tree_flatten(self) -> tuple[list[Array], Layout]:
        return list(self.values()), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, parts: Sequence[Array]) -> "States":
        return cls(layout, parts)
