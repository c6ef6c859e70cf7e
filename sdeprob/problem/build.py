"""From a declaration to a `FullProblem`, with the checks that need the whole model."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, is_traced, renewed
from sdeprob._runtime.caching import Keyed
from sdeprob.errors import ModelError
from sdeprob.problem import finishing, priors
from sdeprob.problem.boundaries import Absorb, Reflect
from sdeprob.problem.builder import Builder, is_zero
from sdeprob.problem.dates import At
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.lookups import check_fixed_indices
from sdeprob.problem.parts import Level
from sdeprob.problem.policy import Override, choices
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.rewards import part_names
from sdeprob.problem.snapshots import snapshot
from sdeprob.problem.start import is_plain
from sdeprob.problem.stopping import rule_of
from sdeprob.problem.tracing import Point


def build_problem(model: Declaration, override: Override | None = None, *, check: bool = False) -> FullProblem:
    """The problem, in JAX's current precision. `check` also refuses functions that are not pure."""
    problem = _built(model, override, check, None)
    # With weights, the total and each part have the same programs, and so share compiled code.
    return _built(model, override, False, dict.fromkeys(problem.parts, np.ones(()))) if problem.parts else problem


def build_problem_of_a_part(
    model: Declaration, override: Override | None, whole: FullProblem, name: str
) -> FullProblem:
    with jax.enable_x64(True):
        part = _built(model, override, False, {one: np.asarray(float(one == name)) for one in whole.parts})
    return dataclasses.replace(part, start=whole.start)


def builder_of(model: Declaration) -> Builder:
    """For a further function of the model, with its uncertain parameters open."""
    return Builder(_opened(renewed(model)), None, False)


def with_its_start(model: Declaration, problem: FullProblem) -> FullProblem:
    """For paths from the model's own `x0`, which each path draws if it is uncertain."""
    if is_plain(model.x0):
        return problem
    draw = builder_of(model).start(partial(finishing.state_draw, model._layout))
    is_uncertain = draw.reads("key") or any(map(priors.is_open, draw.constants))
    return dataclasses.replace(problem, start=draw) if is_uncertain else problem


def _opened(model: Declaration) -> Declaration:
    opened = {name: priors.opened(name, prior) for name, prior in priors.uncertain(model.params).items()}
    return eqx.tree_at(lambda model: model.params, model, {**model.params, **opened}) if opened else model


def _built(model: Declaration, override: Override | None, check: bool, weights: dict[str, Array] | None) -> FullProblem:
    model, override = renewed((model, override))
    uncertain = priors.uncertain(model.params)
    layout = model._layout
    model = _opened(model)
    seen: dict[str, tuple[str, ...] | None] = {}
    builder = Builder(model, override, check, weights, seen)
    if check and rule_of(model) is None and model.policy is not None:
        builder.pure("policy", _all_of_the_policy, model)
    listed = [(f"boundaries[{index}]", boundary) for index, boundary in enumerate(model.boundaries)]
    if isinstance(model.nonnegative, bool):
        nonnegative = set(range(layout.size if model.nonnegative else 0))
    else:
        nonnegative = {index for name in model.nonnegative for index in layout.components("nonnegative", name)}
    has_discount = model.discount_rate is not None and not is_zero(model.discount_rate)
    terminal = model.terminal_reward
    problem = FullProblem(
        t0=model.t0,
        horizon=model.horizon,
        declared_drift=builder.traced("drift", model.drift, layout.flatten),
        noise=builder.noise(),
        reward=builder.traced("reward", model.reward, is_reward=True),
        discount_rate=builder.traced("discount_rate", model.discount_rate) if has_discount else None,
        terminal=None if terminal is None else builder.payment("terminal_reward", terminal),
        absorbers=(*(builder.absorber(*entry) for entry in listed if isinstance(entry[1], Absorb)), *builder.stops()),
        reflectors=tuple(builder.reflector(*entry) for entry in listed if isinstance(entry[1], Reflect)),
        jumps=tuple(builder.jump(f"jumps[{n}]", jump) for n, jump in enumerate(model.jumps) if not is_zero(jump.rate)),
        dated=tuple(
            builder.dated(f"events[{n}]", at)
            for n, at in enumerate(model.events)
            if isinstance(at, At) and at.schedule.shape != (0,)
        ),
        custom_events=tuple(event for event in model.events if not isinstance(event, At)),
        tracks=tuple(builder.track(*entry) for entry in enumerate(layout.tracked)),
        priors=uncertain,
        hold=None if override is None else override.hold,
        layout=layout,
        nonnegative=tuple(sorted(nonnegative)),
        is_stratonovich=model.calculus == "stratonovich",
        parts=part_names(seen),
    )
    if check:
        _check_levels(model)
        _check_periods(problem)
        if model.horizon is not None and not is_traced(model.t0, model.horizon, problem.schedules):
            for schedule in problem.schedules:
                schedule.between(float(model.t0), float(model.horizon))  # which refuses too many dates
        check_starts(problem, start := layout.flatten("x0", model._start))
        check_fixed_indices(problem, start)
    return problem


def current_problem(model: Declaration, override: Override | None = None) -> FullProblem:
    """As `build_problem`, outside transformations. A recent one serves if nothing that the model reads has changed."""
    if (seen := snapshot((model, override))) is None:
        return build_problem(model, override)
    return _remembered(Keyed((seen, jnp.result_type(float)), (model, override)))


def problem_in_float32(model: Declaration, override: Override | None, draws_its_start: bool = False) -> FullProblem:
    with jax.enable_x64(False):
        problem = current_problem(model, override)
        return with_its_start(model, problem) if draws_its_start else problem


@functools.lru_cache(8)
def _remembered(key: Keyed) -> FullProblem:
    return build_problem(*key.arguments)


def check_starts(problem: FullProblem, starts: Array) -> None:
    """Refuse flat starts that break `nonnegative`."""
    for component in () if is_traced(starts) else problem.nonnegative:
        if np.any(starts[..., component] < 0):
            name = problem.layout.names[component]
            raise ModelError(f"x0 puts {name} below 0, but nonnegative names it: change one of the two.")


def _check_periods(problem: FullProblem) -> None:
    levels = [*problem.levels, *(one.excess for one in problem.absorbers if isinstance(one.excess, Level))]
    uses: dict[str, Sequence[int | None]] = {
        "an Absorb or a Reflect at a level (Absorb's where= sees it wrapped)": [level.component for level in levels],
        "a running extreme": [track.component for track in problem.tracks],
        "nonnegative": problem.nonnegative,
    }
    for period, (use, components) in itertools.product(problem.layout.periods, uses.items()):
        if period.component in components:
            raise ModelError(f"{problem.names[period.component]} is Periodic, so it cannot also have {use}.")


def _check_levels(model: Declaration) -> None:
    """Refuse fixed levels that leave a component no room, which is usually a swap of the sides."""
    sides = [
        (model._layout.component("on", boundary.on), side, getattr(boundary, side))
        for boundary in model.boundaries
        if isinstance(boundary, Absorb | Reflect)
        for side in ("below", "above")
        if isinstance(getattr(boundary, side), np.ndarray) and getattr(boundary, "schedule", None) is None
    ]
    for (component, side, low), (other, other_side, high) in itertools.permutations(sides, 2):
        if component == other and (side, other_side) == ("below", "above") and low >= high:
            raise ModelError(
                f"boundaries leave no room between below={low} and above={high}. "
                "`below` is the lower level and `above` the upper one."
            )


def _all_of_the_policy(model: Declaration, point: Point) -> Array:
    taken = choices(model, point)
    return jnp.hstack([jnp.ravel(part) for part in (*taken.actions, *taken.shares)])
