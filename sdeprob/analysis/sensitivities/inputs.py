"""The numbers that `wrt` names, and the model with one of them moved."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.errors import ModelError
from sdeprob.problem.build import build_problem, check_starts, with_its_start
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.start import is_plain
from sdeprob.problem.values import suggestion

MOST_INPUTS = 4096
START = "<start>"
TIME = "<t0>"


class Input(NamedTuple):
    """One number."""

    label: str
    owner: str  # a key of `params`, `START` or `TIME`
    place: int  # in its flat array


class Setting(NamedTuple):
    problem: FullProblem
    start: np.ndarray


def named_inputs(model: Declaration, wrt: Any) -> list[Input]:
    names = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Iterable) else None
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f'wrt must be a name or a list of names, such as ["x0", "vol"]; got {wrt!r}.')
    inputs = list(dict.fromkeys(one for name in names for one in _entries(model, str(name))))
    if len(inputs) > MOST_INPUTS:
        raise ValueError(f"wrt names {len(inputs):,} numbers, and the limit is {MOST_INPUTS:,}: name single entries.")
    return inputs


def _entries(model: Declaration, name: str) -> list[Input]:
    layout = model._layout
    whole = name.partition("[")[0]
    if name in model.params or (whole in model.params and name not in layout.keys):
        found = _of_a_parameter(name if name in model.params else whole, model.params)
    elif name in layout.keys or whole in (*layout.keys, "x0"):
        if not is_plain(model.x0):
            raise ValueError(f"wrt names {name!r}, and x0 is a function or a distribution: name a parameter in it.")
        labels = layout.names if layout.keys else ["x0" + label[1:] for label in layout.names]
        places = (
            range(layout.size)
            if whole == "x0" and name not in layout.keys
            else layout.components("wrt", name if name in layout.keys else whole)
        )
        found = [Input(labels[place], START, place) for place in places]
    elif name == "t0":
        return [Input(name, TIME, 0)]
    else:
        hint = suggestion(name, ["x0", *layout.keys, *model.params, "t0"])
        raise ValueError(
            f"wrt names {name!r}, which is no start or parameter. {hint} To add one, declare it in params."
        )
    if name == whole or name in (*model.params, *layout.keys):
        return found
    if chosen := [one for one in found if one.label.replace(" ", "") == name.replace(" ", "")]:
        return chosen
    raise ValueError(
        f"wrt names {name!r}, but the entries of {whole!r} run from {found[0].label} to {found[-1].label}."
    )


def _of_a_parameter(name: str, params: Mapping[str, Any]) -> list[Input]:
    value = params[name]
    if not eqx.is_inexact_array(value) or not value.size:
        raise ValueError(
            f"wrt names {name!r}, which is no float or array of floats. For a distribution or a function, "
            "declare the number within it in params, and name that."
        )
    indices = enumerate(np.ndindex(value.shape))
    return [Input(name + (str(list(index)) if index else ""), name, place) for place, index in indices]


@dataclasses.dataclass
class Bumps:
    """A model and its start, with any one number moved."""

    model: Declaration
    base: Setting
    _known: dict[tuple[Input, float], Setting | None] = dataclasses.field(default_factory=dict)

    def value(self, one: Input) -> float:
        return float(np.ravel(self.array(one.owner))[one.place])

    def array(self, owner: str) -> np.ndarray:
        return self.base.start if owner == START else self.model.t0 if owner == TIME else self.model.params[owner]

    def setting(self, arrays: Mapping[str, Array]) -> Setting:
        """With these owners' arrays replaced, which may be traced."""
        changed = {name: array for name, array in arrays.items() if name not in (START, TIME)}
        model = self.model
        if not changed and TIME not in arrays:
            return self.base._replace(start=arrays[START])
        parts = ({**model.params, **changed}, arrays.get(TIME, model.t0))
        model = eqx.tree_at(lambda model: (model.params, model.t0), model, parts)
        start = self.base.start if is_plain(model.x0) else model._layout.flatten("x0", model._start)
        return Setting(with_its_start(model, build_problem(model)), arrays.get(START, start))

    def moved(self, one: Input, by: float) -> Setting | None:
        """Or `None`, if that makes the model invalid or takes its start across a boundary."""
        if not by:
            return self.base
        if (one, by) not in self._known:
            array = np.array(self.array(one.owner), float)
            array.flat[one.place] += by
            self._known[one, by] = self._if_alike({one.owner: array})
        return self._known[one, by]

    def has_no_effect(self, one: Input) -> bool:
        """Whether nothing reads it."""
        moved = None if one.owner in (START, TIME) else self.moved(one, 1e-3 * abs(self.value(one)) or 1e-3)
        return moved is not None and are_equal(moved, self.base)

    def first_bump(self, one: Input, lifetime: float) -> float:
        """A fraction of how far noise carries a start, or of the number itself."""
        if one.owner == TIME:
            return lifetime / 16
        reach = float(_noise(*self.base, one.place)) * lifetime**0.5 if one.owner == START else 0.0
        return 0.3 * reach if 0 < reach < np.inf else 0.1 * abs(self.value(one)) or 0.02

    def _if_alike(self, arrays: Mapping[str, Array]) -> Setting | None:
        try:
            moved = self.setting(arrays)
            check_starts(*moved)
        except ModelError:
            return None
        is_over = moved.problem.horizon is not None and moved.problem.t0 > moved.problem.horizon
        return None if is_over or not np.array_equal(_sides(*moved), _sides(*self.base)) else moved


def are_equal(first: Any, second: Any) -> bool:
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


@jit
def _noise(problem: FullProblem, start: Array, component: Array) -> Array:
    return jnp.linalg.norm(problem.loading(problem.point(problem.t0, start), jax.nn.one_hot(component, len(start))))


@jit
def _sides(problem: FullProblem, start: Array) -> Array:
    """What changes where the value has a kink, or stops being defined."""
    point = problem.point(problem.t0, start)
    inside = problem.confined(point)
    levels = [one.excess(point) for one in problem.barriers] + [one.level(point) for one in problem.reflectors]
    passed = [one.times <= problem.t0 for one in problem.schedules if one.times is not None]
    motion = problem.drift(inside).sum() + problem.loading(inside, jnp.ones_like(start)).sum()
    return jnp.hstack([jnp.array(levels) > 0, *passed, problem.jump_rates(inside) < 0, jnp.isnan(motion)])
