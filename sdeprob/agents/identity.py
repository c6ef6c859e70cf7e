"""A run's *identity*: what it depends on, as arrays that a checkpoint keeps and compares.

A function is known by its values at fixed points, and by the numbers in it. Its text or its trace would change with
the version of Python or of JAX. Each array is named after the argument that it describes, with one of these suffixes.

| suffix | what the array holds |
| --- | --- |
| none | The argument's own numbers |
| `.kind` | A checksum of the rest of it: its classes, names and choices |
| `.values` | A function's values at fixed points |
| `.constants` | The numbers in a function's trace |

Existing checkpoints hold these arrays, so the test points, and all else that makes them, must stay as they are.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.compiling import jit
from sdeprob._tracing.jaxprs import array_type
from sdeprob.agents.setting import GivenPolicy
from sdeprob.agents.simulator import EnvArguments, Simulator
from sdeprob.problem.priors import drawn, is_open
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.tracing import Point, Traced
from sdeprob.problem.values import Function, is_distribution

if TYPE_CHECKING:
    import gymnasium

RunIdentity: TypeAlias = dict[str, np.ndarray]

_KIND = ".kind"
_VALUES = ".values"
_CONSTANTS = ".constants"
_JAX_VERSION = "jax_version"
_FIELDS_WITHOUT_NUMBERS = ("calculus", "nonnegative", "_layout")  # of a model, which are known by their kind alone

_TEST_POINTS = 512  # at which each coefficient of a model is evaluated
_STATE_SCALES = (1e-2, 1e2)  # the least and the most by which a test point's or a test observation's draw is multiplied
_LEAST_REGION_SIZE = 0.1  # is added to the size of the starts, so that test points spread even from a start at 0
_TIME_SCALES = (1e-2, 1e3)  # the shortest and the longest span of the test points' times, if there is no horizon
_PARAMETER_SWING = 3  # how far from its typical value a parameter without a prior is moved, at most
_MEAN_MARK = 8  # the mark, which is a jump's size or a date's index, runs from 0 to twice this

_MOST_TEST_OBSERVATIONS = 256  # at which a given policy is evaluated
_LEAST_TEST_OBSERVATIONS = 4
_MOST_TEST_NUMBERS = 2**20  # in all the test observations, which bounds the memory that images take

_RELATIVE_TOLERANCE = 1e-5  # within which two values of a function count as the same
_ABSOLUTE_TOLERANCE = 1e-9  # the same, for values near 0


def identity_of(key_data: Array, discount: float, env: "gymnasium.Env", policy: GivenPolicy | None) -> RunIdentity:
    """Returns the identity of a run with these arguments. A model's environment adds all that defines the model."""
    from sdeprob.agents.environment import ModelEnv

    arguments = {"seed": key_data, "discount_factor": discount, "env": _checksum(_env_description(env))}
    identity = {_JAX_VERSION: _checksum(jax.__version__)}
    if isinstance(env.unwrapped, ModelEnv):
        declared = env.unwrapped._declared
        arguments |= _numerical_arguments(declared)
        identity |= _kind_checksums(declared)
        with jax.enable_x64(True):
            identity |= _coefficient_identity(Simulator.of(**declared).problem, declared["region"])
    if policy is not None:
        identity["given policy" + _VALUES] = _policy_values(policy, env.observation_space)
    return identity | {name: _numbers_in(value) for name, value in arguments.items()}


def changed_arguments(recorded: RunIdentity, identity: RunIdentity) -> list[str]:
    """Returns the names of the arguments in which a run's identity differs from a recorded one, each once.

    Only what the file records is compared, so that arguments added later refuse no older file.
    """
    is_same_jax = np.array_equal(recorded.get(_JAX_VERSION, ()), identity[_JAX_VERSION])
    changed = []
    for name, old in recorded.items():
        # Another version of JAX is allowed, but it may trace the same function to other constants.
        if name == _JAX_VERSION or (name.endswith(_CONSTANTS) and not is_same_jax):
            continue
        new = identity.get(name, np.zeros(0))
        is_same = _are_close(old, new) if name.endswith(_VALUES) else np.array_equal(old, new)
        argument = name.removesuffix(_VALUES).removesuffix(_CONSTANTS).removesuffix(_KIND)
        if not is_same and argument not in changed:
            changed.append(argument)
    return changed


def _are_close(old: np.ndarray, new: np.ndarray) -> bool:
    """Returns whether two arrays of a function's values agree but for rounding. NaN agrees with NaN."""
    if old.shape != new.shape:
        return False
    return np.allclose(old, new, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE, equal_nan=True)


def _fields_of(model: Any) -> dict[str, Any]:
    """Returns a model's fields, without the labels of its parameters, which change nothing that it computes."""
    fields = {name: value for name, value in vars(model).items() if name != "_parameter_labels"}
    fields["policy"] = fields.pop("_policy")
    return fields


def _numerical_arguments(declared: EnvArguments) -> dict[str, Any]:
    """Returns the arguments of the model and of `to_gymnasium` that may hold numbers, by the names that users give."""
    model_fields = _fields_of(declared["model"])
    arguments = {name: value for name, value in model_fields.items() if name not in _FIELDS_WITHOUT_NUMBERS}
    return arguments | {
        "over": declared["region"],
        "dt": declared["dt"],
        "until": declared["until"],
        "substeps": declared["substeps"],
    }


def _kind_checksums(declared: EnvArguments) -> RunIdentity:
    """Returns a checksum of all but the numbers of each of the model's arguments, and of `dt`."""
    checksums = {}
    for name, value in (_fields_of(declared["model"]) | {"dt": declared["dt"]}).items():
        argument = "x0" if name == "_layout" else name  # the layout is the structure of `x0`
        checksums[argument + _KIND] = _checksum(list(_kinds_in(value)))
    return checksums


def _coefficient_identity(problem: FullProblem, region: Float[np.ndarray, "2 d"]) -> RunIdentity:
    """Returns the values at the test points, and the constants, of each of the problem's traced coefficients.

    Coefficients that come from one argument of the model share its two arrays.

    Both are needed. The values miss a change that matters only away from the test points, such as that of a distant
    threshold, and the constants miss a change of formula.
    """
    times, states = _test_points(problem, region)
    point_numbers = np.arange(_TEST_POINTS, dtype=np.uint32)
    identity: RunIdentity = {}
    for coefficient in problem.coefficients:
        values_name = coefficient.program.argument + _VALUES
        values = np.asarray(_coefficient_values(coefficient, problem, times, states, point_numbers), float)
        summaries = _summary(values.reshape(_TEST_POINTS, -1))
        identity[values_name] = np.append(identity.get(values_name, ()), summaries)

        # The constants are kept as a set, so that their order in the trace does not matter.
        constants_name = coefficient.program.argument + _CONSTANTS
        constants = [constant for constant in coefficient.constants if constant is not None and not is_open(constant)]
        summaries = np.array([_summary(np.ravel(constant).astype(float)) for constant in constants], np.float32)
        identity[constants_name] = np.union1d(identity.get(constants_name, ()), summaries)
    return identity


def _test_points(
    problem: FullProblem, region: Float[np.ndarray, "2 d"]
) -> tuple[Float[Array, " point"], Float[np.ndarray, "point d"]]:
    """Returns fixed pseudo-random times and states, from very near the centre of the starts to very far from it."""
    rng = np.random.RandomState(0)  # unlike `default_rng`, it gives the same numbers in every version of NumPy
    region_size = _LEAST_REGION_SIZE + abs(region).max(0)
    deviations = np.geomspace(*_STATE_SCALES, _TEST_POINTS)[:, None] * region_size
    states = region.mean(0) + deviations * rng.normal(size=(_TEST_POINTS, region.shape[1]))
    span = np.geomspace(*_TIME_SCALES, _TEST_POINTS) if problem.horizon is None else problem.horizon - problem.t0
    times = problem.t0 + span * rng.uniform(size=_TEST_POINTS)
    return times, states


@jit
def _coefficient_values(
    coefficient: Traced,
    problem: FullProblem,
    times: Float[Array, " point"],
    states: Float[Array, "point d"],
    point_numbers: UInt32[Array, " point"],
) -> Float[Array, "point ..."]:
    """Returns a coefficient's value at each test point.

    Whatever else it reads is made up from the point's number: its open parameters, its random key and its mark.

    The mark is the further input that some coefficients take: a jump's size, or a date's index. Open parameters are
    those that are supplied after tracing, such as the action. The made-up values need only vary and be repeatable.
    """
    # The program's inputs are its constants, the fields of a `Point`, and then perhaps a key and a mark.
    extra_inputs = coefficient.program.jaxpr.invars[len(coefficient.constants) + len(Point._fields) :]

    def value_at(t: Array, x: Array, number: Array) -> Array:
        key_data = jnp.stack([number, number])
        closed = _with_test_parameters(coefficient, drawn(problem.priors, key_data), number)
        extras = [key_data] if extra_inputs else []
        for mark_input in extra_inputs[1:]:
            extras.append(jnp.full(array_type(mark_input).shape, _MEAN_MARK + _MEAN_MARK * jnp.sin(number)))
        return closed(problem.confined(problem.point(t, x)), *extras)

    return jax.vmap(value_at)(times, states, point_numbers)


def _with_test_parameters(coefficient: Traced, prior_draws: dict[str, Array], number: Array) -> Traced:
    """Returns the coefficient with a value for each of its open parameters, at the test point with this number.

    An uncertain parameter takes its draw. Any other, such as the action, swings about its typical value.
    """

    def value_of(constant: Any) -> Array:
        if not is_open(constant):
            return constant
        if constant.name in prior_draws:
            return prior_draws[constant.name]
        typical = constant.typical
        return typical + _PARAMETER_SWING * jnp.sin(number + jnp.arange(typical.size)).reshape(typical.shape)

    return dataclasses.replace(coefficient, constants=[value_of(constant) for constant in coefficient.constants])


def _policy_values(policy: GivenPolicy, space: "gymnasium.Space") -> np.ndarray:
    """Returns a summary of the policy's action at each test observation, or an empty array if the policy is random.

    A random policy would give other values on resuming, and its own checkpoint would be refused. So it is evaluated
    twice, and is not compared if the two passes differ.
    """
    observations = _test_observations(space)
    first_pass = np.array([_action_summary(policy, observation) for observation in observations])
    second_pass = np.array([_action_summary(policy, observation) for observation in observations])
    is_deterministic = np.array_equal(first_pass, second_pass, equal_nan=True)
    return first_pass if is_deterministic else np.zeros(0)


def _action_summary(policy: GivenPolicy, observation: np.ndarray) -> float:
    """Returns the policy's action at one observation as one number, which is NaN if the policy fails there."""
    try:
        action = np.ravel(policy(observation)).astype(float)
    except Exception:  # a policy need not know an observation that its environment never gives
        return np.nan
    return float(_summary(action))


def _test_observations(space: Any) -> np.ndarray:
    """Returns the first values of a `Discrete` space, or fixed pseudo-random points of many sizes within a `Box`."""
    if not space.shape:
        return space.start + np.arange(min(space.n, _MOST_TEST_OBSERVATIONS))
    affordable = _MOST_TEST_NUMBERS // np.prod(space.shape)
    count = int(np.clip(affordable, _LEAST_TEST_OBSERVATIONS, _MOST_TEST_OBSERVATIONS))
    draws = np.geomspace(*_STATE_SCALES, count) * np.random.RandomState(0).normal(size=(*space.shape, count))
    return np.clip(np.moveaxis(draws, -1, 0), space.low, space.high).astype(space.dtype)


def _env_description(env: "gymnasium.Env") -> list[Any]:
    """Returns the name of an environment's class, and the plain arguments with which it and its wrappers were made.

    Only numbers and strings count as plain. The result is compared by its `repr`, and that of another object may hold
    an address that differs between processes.
    """
    arguments: dict[str, Any] = {}
    if env.spec is not None:
        arguments = {"id": env.spec.id, "steps": env.spec.max_episode_steps, **env.spec.kwargs}
        for wrapper in env.spec.additional_wrappers:
            arguments |= wrapper.kwargs or {}
    arguments.pop("render_mode", None)  # it does not affect training
    plain = {name: value for name, value in arguments.items() if isinstance(value, int | float | str)}
    return [type(env.unwrapped).__name__, sorted(plain.items())]


def _kinds_in(value: Any) -> Iterator[Any]:
    """Yields, depth first, all of a declared value but its arrays and functions: its classes, names and choices.

    For example, it tells a normal prior from a lognormal one that has the same parameters. Arrays and functions are
    compared by other entries of the identity.
    """
    if isinstance(value, Function | np.ndarray | jax.Array):
        return
    yield value if isinstance(value, str | int | float) else type(value).__name__
    for name, part in _named_parts(value):
        # A part that was not given is skipped, so that an argument added later changes nothing.
        is_absent = part is None or (isinstance(part, tuple) and not part)
        if not is_absent:
            yield name
            yield from _kinds_in(part)


def _named_parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the parts of a declared value with their positions or names, in a fixed order.

    Those of a distribution are the distributions that it is built on.
    """
    if isinstance(value, tuple | list):
        return enumerate(value)
    if is_distribution(value):
        return sorted((name, part) for name, part in vars(value).items() if is_distribution(part))
    if dataclasses.is_dataclass(value):
        return sorted(vars(value).items())
    if isinstance(value, dict):
        return sorted(value.items())
    return ()


def _summary(values: Float[np.ndarray, "*batch entry"]) -> Float[np.ndarray, "*batch"]:
    """Returns `Σᵢ values[i] cos(i)` over the last axis. The unequal weights make it notice entries that swap places."""
    return values @ np.cos(np.arange(values.shape[-1]))


def _checksum(value: Any) -> Float[np.ndarray, "1"]:
    """Returns the CRC-32 of the value's `repr`, as an array that a file can hold."""
    return np.array([zlib.crc32(repr(value).encode())], float)


def _numbers_in(value: Any) -> np.ndarray:
    """Returns one flat array with the number of a pytree's leaves, followed by all their entries.

    The count tells apart values whose entries are equal but are split among a different number of arrays.
    """
    parts = []
    for leaf in jax.tree.leaves(value, is_leaf=is_distribution):
        if is_distribution(leaf):
            # NumPyro flattens its fields in an order that differs between processes, and a dict sorts them.
            fields = {name: vars(leaf).get(name) for name in leaf.gather_pytree_data_fields()}
            parts.append(_numbers_in(fields))
        else:
            parts.append(np.ravel(leaf))
    return np.hstack([float(len(parts)), *parts])
