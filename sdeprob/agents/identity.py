"""What a training run depends on, as arrays that a checkpoint keeps and compares.

A function is known by its values at fixed points, and by the numbers in it. Its text or its trace would change with
the version of Python or of JAX.
"""

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob.agents.simulator import Simulator
from sdeprob.problem.priors import drawn, is_open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Traced
from sdeprob.problem.values import Function, is_distribution

_NOT_NUMBERS = ("calculus", "nonnegative", "_layout")
_VALUES = ".values"
_CONSTANTS = ".constants"
_VERSION = "jax_version"
_POINTS = 512
_OBSERVATIONS = 256


def identity_of(
    key_data: np.ndarray, discount: float, env: Any, policy: Callable[[Any], Any] | None
) -> dict[str, np.ndarray]:
    """By the argument that gave each."""
    from sdeprob.agents.environment import ModelEnv

    arguments = {"seed": key_data, "discount_factor": discount, "env": _checksum(_described(env))}
    identity = {_VERSION: _checksum(jax.__version__)}
    observations = _observations(env.observation_space)
    if isinstance(env.unwrapped, ModelEnv):
        declared = env.unwrapped._declared
        arguments |= {name: value for name, value in vars(declared["model"]).items() if name not in _NOT_NUMBERS}
        arguments |= {"over": declared["region"], **{name: declared[name] for name in ("dt", "until", "substeps")}}
        for name, value in (vars(declared["model"]) | {"dt": declared["dt"]}).items():
            identity[f"{name.replace('_layout', 'x0')}.kind"] = _checksum(list(_kinds(value)))
        with jax.enable_x64(True):
            identity |= _functions(Simulator.of(**declared).problem, declared["region"])
    if policy is not None:
        first, second = (np.array([_action(policy, one) for one in observations]) for _ in range(2))
        identity["given policy" + _VALUES] = (
            first if np.array_equal(first, second, equal_nan=True) else np.zeros(0)
        )  # it is random
    return identity | {name: _numbers(value) for name, value in arguments.items()}


def changes(recorded: dict[str, np.ndarray], identity: dict[str, np.ndarray]) -> Iterator[str]:
    """Only what the file records is compared, so that arguments added later refuse no older file."""
    is_same_jax = np.array_equal(recorded.get(_VERSION, ()), identity[_VERSION])
    for name, old in recorded.items():
        new = identity.get(name, np.zeros(0))
        if name.endswith(_VALUES):
            is_same = old.shape == new.shape and np.allclose(old, new, rtol=1e-5, atol=1e-9, equal_nan=True)
        else:
            is_same = np.array_equal(old, new) or name == _VERSION or (name.endswith(_CONSTANTS) and not is_same_jax)
        yield from () if is_same else [name.removesuffix(_VALUES).removesuffix(_CONSTANTS).removesuffix(".kind")]


def _functions(problem: FullProblem, region: np.ndarray) -> dict[str, np.ndarray]:
    # its numbers are the same in every NumPy
    rng = np.random.RandomState(0)
    found = dict[str, Array]()
    sizes = np.geomspace(1e-2, 1e2, _POINTS)[:, None] * (0.1 + abs(region).max(0))
    states = region.mean(0) + sizes * rng.normal(size=(_POINTS, region.shape[1]))
    span = np.geomspace(1e-2, 1e3, _POINTS) if problem.horizon is None else problem.horizon - problem.t0
    times = problem.t0 + span * rng.uniform(size=_POINTS)
    counts = np.arange(_POINTS, dtype=np.uint32)
    for traced in problem.coefficients:
        name = traced.program.argument
        numbers = [one for one in traced.constants if one is not None and not is_open(one)]
        values = np.asarray(_values(traced, problem, times, states, counts), float).reshape(_POINTS, -1)
        found[name + _VALUES] = np.append(found.get(name + _VALUES, ()), values @ np.cos(np.arange(values.shape[1])))
        sums = [np.ravel(one).astype(float) @ np.cos(np.arange(np.size(one))) for one in numbers]
        found[name + _CONSTANTS] = np.union1d(found.get(name + _CONSTANTS, ()), np.array(sums, np.float32))
    return found


@jit
def _values(traced: Traced, problem: FullProblem, times: Array, states: Array, counts: Array) -> Array:
    def at(t: Array, x: Array, count: Array) -> Array:
        key_data = jnp.stack([count, count])
        slots = traced.program.jaxpr.invars[len(traced.constants) + 5 :]
        given = drawn(problem.priors, key_data)
        for one in filter(is_open, traced.constants):
            given.setdefault(
                one.name, one.typical + 3 * jnp.sin(count + jnp.arange(one.typical.size)).reshape(one.typical.shape)
            )
        marks = [jnp.full(slot.aval.shape, 8 + 8 * jnp.sin(count)) for slot in slots[1:]]
        known = dataclasses.replace(
            traced, constants=[given[one.name] if is_open(one) else one for one in traced.constants]
        )
        return known(problem.confined(problem.point(t, x)), *[key_data, *marks][: len(slots)])

    return jax.vmap(at)(times, states, counts)


def _action(policy: Callable[[Any], Any], observation: np.ndarray) -> float:
    try:
        action = np.ravel(policy(observation)).astype(float)
    except Exception:  # a policy need not know an observation that its environment never gives
        return np.nan
    return action @ np.cos(np.arange(len(action)))


def _observations(space: Any) -> np.ndarray:
    if not space.shape:
        return space.start + np.arange(min(space.n, _OBSERVATIONS))
    count = int(np.clip(2**20 // np.prod(space.shape), 4, _OBSERVATIONS))
    spread = np.geomspace(1e-2, 1e2, count) * np.random.RandomState(0).normal(size=(*space.shape, count))
    return np.clip(np.moveaxis(spread, -1, 0), space.low, space.high).astype(space.dtype)


def _described(env: Any) -> list[Any]:
    """The classes of an environment and of its wrappers, and the plain arguments that it was made with."""
    spec = env.spec
    arguments = {} if spec is None else {"id": spec.id, "steps": spec.max_episode_steps, **spec.kwargs}
    for wrapper in () if spec is None else spec.additional_wrappers:
        arguments |= wrapper.kwargs or {}
    plain = {
        name: one for name, one in arguments.items() if isinstance(one, int | float | str) and name != "render_mode"
    }
    return [type(env.unwrapped).__name__, sorted(plain.items())]


def _kinds(value: Any) -> Iterator[Any]:
    """All of a declared value but its numbers: its classes, and its names and choices."""
    if isinstance(value, Function | np.ndarray | jax.Array):
        return
    yield value if isinstance(value, str | int | float) else type(value).__name__
    if is_distribution(value):
        parts = {name: one for name, one in vars(value).items() if is_distribution(one)}
    else:
        parts = vars(value) if dataclasses.is_dataclass(value) else value if isinstance(value, dict) else {}
    for name, part in enumerate(value) if isinstance(value, tuple | list) else sorted(parts.items()):
        if not isinstance(part, tuple | None) or part:  # so that an argument added later changes nothing
            yield from (name, *_kinds(part))


def _checksum(value: Any) -> np.ndarray:
    return np.array([zlib.crc32(repr(value).encode())], float)


def _numbers(value: Any) -> np.ndarray:
    """The count of its arrays, then their entries."""
    parts = []
    for leaf in jax.tree.leaves(value, is_leaf=is_distribution):
        if is_distribution(leaf):  # NumPyro flattens its fields in an order that differs between processes
            leaf = _numbers({name: vars(leaf).get(name) for name in leaf.gather_pytree_data_fields()})
        parts.append(np.ravel(leaf))
    return np.hstack([float(len(parts)), *parts])
