"""Telling which equations of a jaxpr are the hidden layers of a neural network."""

from jax.extend.core import JaxprEqn, Literal, Var

from sdeprob._tracing.jaxprs import array_type

_LEAST_WIDTH = 16


class HiddenLayers:
    """The wide nonlinear equations that a product of matrices links to another such. It reads equations in order."""

    def __init__(self) -> None:
        self._hidden: set[int] = set()
        # For each variable: the `id`s of the wide equations behind it, and of those behind a product of matrices.
        self._behind: dict[Var, tuple[frozenset[int], frozenset[int]]] = {}

    def add(self, equation: JaxprEqn, is_nonlinear: bool) -> None:
        known = [
            self._behind[atom] for atom in equation.invars if not isinstance(atom, Literal) and atom in self._behind
        ]
        wide = frozenset[int]().union(*(pair[0] for pair in known))
        linked = frozenset[int]().union(*(pair[1] for pair in known))
        if equation.primitive.name == "dot_general":
            linked = wide
        elif is_nonlinear and array_type(equation.outvars[0]).size >= _LEAST_WIDTH:
            wide |= {id(equation)}
            self._hidden |= (linked | {id(equation)}) if linked else set()
        if wide:
            self._behind.update(dict.fromkeys(equation.outvars, (wide, linked)))

    def __contains__(self, equation: JaxprEqn) -> bool:
        return id(equation) in self._hidden
