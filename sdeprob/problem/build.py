"""Making a `FullProblem` from a declaration, with the checks that need the whole model."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, renewed
from sdeprob._runtime.caching import Keyed
from sdeprob._tracing.replay import CallLog, NoFingerprint, value_fingerprint
from sdeprob.errors import ModelError, warn
from sdeprob.problem import finishing, priors, programs
from sdeprob.problem.boundaries import Absorb, Reflect
from sdeprob.problem.builder import Builder, RewardKeys, is_zero
from sdeprob.problem.dates import At
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.indices_as_actions import check_policy_gives_actions
from sdeprob.problem.lookups import check_fixed_indices
from sdeprob.problem.parts import Level
from sdeprob.problem.policy import Override, choices
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.rewards import part_names
from sdeprob.problem.start import is_plain
from sdeprob.problem.stopping import rule_of
from sdeprob.problem.time.instants import check_instants
from sdeprob.problem.tracing import Point
from sdeprob.problem.values import Function

_MOST_REMEMBERED = 8  # problems that `current_problem` keeps

_serial_numbers = itertools.count()


def build_problem(model: Declaration, override: Override | None = None, *, check: bool = False) -> FullProblem:
    """Returns the model's problem, in JAX's current precision.

    `check` adds the checks that are needed only once for each model, such as that its functions are pure.
    """
    parameters = programs.resolved(model.params, model._layout)
    if not check:  # a posterior may be declared, so that `with_draws` can then be called
        programs.refuse_a_posterior(parameters.observed)
    problem = _built(model, parameters.params, override, check=check)
    if not problem.parts:
        return problem
    # The names of the parts are known only once the rewards have been traced, so the problem is built a second time.
    # With weights, the total and each part have the same programs, and so share compiled code.
    return _built(model, parameters.params, override, weights=dict.fromkeys(problem.parts, np.ones(())))


def build_problem_of_a_part(
    model: Declaration, override: Override | None, whole: FullProblem, name: str
) -> FullProblem:
    """Returns the problem `whole` in float64, with only the part of its rewards that has this name.

    It differs from `whole` only in its weights, so the same random numbers give the same paths, unless the policy
    reads `accrued`. The `start` is copied, since `with_its_start` adds that after a problem is built.
    """
    weights = {part: np.asarray(1.0 if part == name else 0.0) for part in whole.parts}
    with jax.enable_x64(True):
        problem = _built(model, model._resolved_params, override, weights=weights)
    return dataclasses.replace(problem, start=whole.start)


def builder_of(model: Declaration) -> Builder:
    """Returns a builder that traces further functions of the model, with its uncertain parameters open."""
    return Builder(_with_open_parameters(renewed(model), renewed(model._resolved_params)), override=None, check=False)


def with_its_start(model: Declaration, problem: FullProblem) -> FullProblem:
    """Returns the problem for paths from the model's own `x0`, which each path draws if it is uncertain.

    A start that is a function of fixed parameters alone is the same for all paths, and needs no draw.
    """
    if is_plain(model.x0):
        return problem
    draw = builder_of(model).start(partial(finishing.state_draw, model._layout))
    is_uncertain = draw.reads("key") or any(map(priors.is_open, draw.constants))
    return dataclasses.replace(problem, start=draw) if is_uncertain else problem


def problem_in_float32(model: Declaration, override: Override | None, draws_its_start: bool = False) -> FullProblem:
    """Returns the `current_problem` traced in float32, and `with_its_start` if that is asked for.

    Monte Carlo tries it on a few paths, and uses it if its rounding is small enough. A jaxpr has fixed dtypes, so the
    problem in float64 cannot simply be cast.
    """
    with jax.enable_x64(False):
        problem = current_problem(model, override)
        return with_its_start(model, problem) if draws_its_start else problem


def current_problem(model: Declaration, override: Override | None = None) -> FullProblem:
    """Returns what `build_problem` would, outside JAX's transformations. A recent problem serves if it is still right.

    It is right if the model holds the same numbers and the same functions, and those functions, traced afresh, still
    have the same fingerprint. A model that holds anything else, such as a user's own distribution, is built anew.

    The same function is not enough, since it may read a global that has changed. So the calls that the last build made
    of the user's functions are logged, and only those are traced again, which costs less than a whole build.
    """
    if not all(isinstance(event, At) for event in model.events):  # no log holds the calls of a custom event's methods
        return build_problem(model, override)
    try:
        declared = value_fingerprint((model, override), Function, _identity_of)
    except NoFingerprint:
        return build_problem(model, override)
    # The key holds on to the model's functions, so that no other object can take the `id` of one of them.
    memory = _memory_for(Keyed((declared, jnp.result_type(float)), (jax.tree.structure(model),)))
    latest = memory.latest
    if latest is not None and latest.calls.fingerprint() == latest.fingerprint:
        return latest.problem

    calls = CallLog()
    with calls.recording():
        problem = build_problem(_copied(model), _copied(override))
    fingerprint = None if is_traced(problem) else calls.fingerprint()  # a function may have closed over a tracer
    memory.latest = None if fingerprint is None else _Build(problem, calls, fingerprint)
    return problem


class _Build(NamedTuple):
    """A problem, the calls of the user's functions that building it made, and their fingerprint at that time."""

    problem: FullProblem
    calls: CallLog
    fingerprint: Hashable


@dataclasses.dataclass
class _Memory:
    """Holds the latest build of one model in one precision, if that may be reused."""

    latest: _Build | None = None


@functools.lru_cache(_MOST_REMEMBERED)
def _memory_for(key: Keyed) -> _Memory:
    """Returns the same memory for equal keys. It is empty at first."""
    return _Memory()


def _identity_of(function: Function) -> Hashable:
    """Returns a key for a function's arrays, by their values, and for the rest of it, by identity."""
    arrays, others, structure = function.leaves
    return value_fingerprint(arrays, Function, _identity_of), tuple(map(id, others)), structure


def _copied(tree: Any) -> Any:
    """Copies a pytree's NumPy arrays, so that a remembered problem shares no memory that a user could write to."""
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def _built(
    model: Declaration,
    params: dict[str, Any],
    override: Override | None,
    *,
    check: bool = False,
    weights: Mapping[str, Array] | None = None,
) -> FullProblem:
    """Traces every coefficient, and returns the problem. `weights` are those of the named parts of the rewards.

    `params` are the model's, resolved. With `check`, the user's functions are traced twice to see that they are pure,
    and `_check_whole` is applied.
    """
    model, params, override = renewed((model, params, override))
    uncertain = priors.uncertain(params)
    plates = programs.plates_of(model.params)
    model = _with_open_parameters(model, params)
    reward_keys: RewardKeys = {}
    builder = Builder(model, override, check, weights, reward_keys)
    # The policy is checked by itself, so that an error names it. A stopping rule is the library's own, and is pure.
    if check and rule_of(model) is None and model._policy is not None:
        builder.traced_if_pure("policy", _all_of_the_policy, model)

    layout = model._layout
    nonnegative = _nonnegative_components(model)
    has_discount = model.discount_rate is not None and not is_zero(model.discount_rate)
    terminal_reward = model.terminal_reward
    custom_events = tuple(event for event in model.events if not isinstance(event, At))
    problem = FullProblem(
        t0=model.t0,
        horizon=model.horizon,
        declared_drift=builder.traced("drift", model.drift, layout.flatten),
        noise=builder.noise(),
        reward=builder.traced("reward", model.reward, is_reward=True),
        discount_rate=builder.traced("discount_rate", model.discount_rate) if has_discount else None,
        terminal=None if terminal_reward is None else builder.payment("terminal_reward", terminal_reward),
        absorbers=builder.absorbers(),
        reflectors=builder.reflectors(),
        jumps=builder.jumps(),
        dated=builder.dated_events(),
        custom_events=custom_events,
        tracks=builder.tracks(),
        priors=uncertain,
        plates=plates,
        hold=None if override is None else override.hold,
        layout=layout,
        nonnegative=nonnegative,
        is_stratonovich=model.calculus == "stratonovich",
        # An event's methods can be traced only within a whole step, so each build counts as new code.
        untraced_code=next(_serial_numbers) if custom_events else priors.code_fingerprint(uncertain),
        parts=part_names(reward_keys),  # this comes last, since tracing the rewards fills in their keys
    )
    if check:
        _check_whole(model, problem)
    return problem


def _with_open_parameters(model: Declaration, params: dict[str, Any]) -> Declaration:
    """Returns the model with these parameters, and for each uncertain one an `Open` number that paths supply."""
    opened = {name: priors.opened(name, prior) for name, prior in priors.uncertain(params).items()}
    return model._with_params(params | opened)


def _nonnegative_components(model: Declaration) -> tuple[int, ...]:
    """Returns, in order, the flat components that the model declares to be nonnegative."""
    layout = model._layout
    if isinstance(model.nonnegative, bool):
        return tuple(range(layout.size)) if model.nonnegative else ()
    components: set[int] = set()
    for name in model.nonnegative:
        components.update(layout.components("nonnegative", name))
    return tuple(sorted(components))


def _all_of_the_policy(model: Declaration, point: Point) -> jax.Array:
    """Returns the policy's actions and their shares as one vector, so that it can be traced like a coefficient."""
    taken = choices(model, point)
    return jnp.hstack([jnp.ravel(part) for part in (*taken.actions, *taken.shares)])


def _check_whole(model: Declaration, problem: FullProblem) -> None:
    """Refuses a model whose arguments are each valid, but do not fit together."""
    _check_levels(model)
    _check_periods(problem)
    if model.horizon is not None and not is_traced(model.t0, model.horizon, problem.schedules):
        for schedule in problem.schedules:
            schedule.between(float(model.t0), float(model.horizon))  # this refuses too many dates
    start = model._layout.flatten("x0", model._start)
    check_starts(problem, start)
    check_fixed_indices(problem, start)
    check_instants(problem, start)
    check_policy_gives_actions(model, problem, start)
    _warn_of_a_payment_in_advance(problem)


def _warn_of_a_payment_in_advance(problem: FullProblem) -> None:
    """Warns if an `At` lists its dates from the start itself, since such a date has passed and does nothing."""
    for dated in problem.dated:
        times = dated.schedule.times
        if times is not None and len(times) and not is_traced(times, problem.t0) and times[0] == problem.t0:
            warn(
                "An At has its first date at t0, which has passed, so it does nothing then. For a payment in advance, "
                "make that date t0 + 1e-6.",
                UserWarning,
            )


def check_starts(problem: FullProblem, starts: Array) -> None:
    """Refuses flat starts that break `nonnegative`, unless they are traced."""
    if is_traced(starts):
        return
    for component in problem.nonnegative:
        if np.any(starts[..., component] < 0):
            name = problem.layout.names[component]
            raise ModelError(f"x0 puts {name} below 0, but nonnegative names it: change one of the two.")


def _check_periods(problem: FullProblem) -> None:
    """Refuses a periodic component that also has a level, a running extreme or a floor at 0.

    Solvers keep such a component unwrapped, so each of those would act on a value that the user never sees.
    """
    # `problem.levels` lacks the levels that are watched only on dates.
    absorbing_levels = [absorber.excess for absorber in problem.absorbers if isinstance(absorber.excess, Level)]
    levels = [*problem.levels, *absorbing_levels]
    components_by_use: dict[str, Sequence[int | None]] = {
        "an Absorb or a Reflect at a level (Absorb's where= sees it wrapped)": [level.component for level in levels],
        "a running extreme": [track.component for track in problem.tracks],
        "nonnegative": problem.nonnegative,
    }
    for period in problem.layout.periods:
        for use, components in components_by_use.items():
            if period.component in components:
                raise ModelError(f"{problem.names[period.component]} is Periodic, so it cannot also have {use}.")


class _FixedLevel(NamedTuple):
    component: int
    side: str  # "below" or "above"
    position: np.ndarray


def _check_levels(model: Declaration) -> None:
    """Refuses fixed levels that leave a component no room, which is usually a swap of the sides."""
    for lower, upper in itertools.permutations(_fixed_levels(model), 2):
        are_opposite = lower.component == upper.component and lower.side == "below" and upper.side == "above"
        if are_opposite and lower.position >= upper.position:
            raise ModelError(
                f"boundaries leave no room between below={lower.position} and above={upper.position}. "
                "`below` is the lower level and `above` the upper one."
            )


def _fixed_levels(model: Declaration) -> list[_FixedLevel]:
    """Returns the levels that are plain numbers, and that are watched all the time.

    Levels on dates are left out, since a lower one may lie above an upper one that applies on other dates.
    """
    levels = []
    for boundary in model.boundaries:
        if not isinstance(boundary, Absorb | Reflect) or getattr(boundary, "schedule", None) is not None:
            continue
        for side in ("below", "above"):
            position = getattr(boundary, side)
            if isinstance(position, np.ndarray):
                levels.append(_FixedLevel(model._layout.component("on", boundary.on), side, position))
    return levels
