"""The part of a problem that moves the state, and what can be told of it while its parameters are traced."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from sdeprob._runtime.arrays import Array, Tree, is_traced
from sdeprob.errors import ModelError
from sdeprob.problem.parts import Payment
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.time.timeline import Timeline, find_timeline
from sdeprob.problem.tracing import Point, Traced, trace

_STAND_IN = 0.5  # for a traced number: it is a valid rate, scale, share and correlation


def motion_of(problem: FullProblem) -> FullProblem:
    """Returns the problem with nothing paid, so that no reward costs time, adds a breakpoint or is refused."""

    def zero(amount: Traced) -> Traced:
        extra = [jax.ShapeDtypeStruct(extra.shape, extra.dtype) for extra in amount.extra_types]
        return trace(amount.program.argument, lambda *_: jnp.zeros(()), (), problem.layout, *extra)

    def unpaid(part: Tree, field: str) -> Tree:
        amount = getattr(part, field)
        nothing = Payment(zero(amount.draw)) if isinstance(amount, Payment) else zero(amount)
        return dataclasses.replace(part, **{field: nothing})  # type: ignore[type-var]

    return dataclasses.replace(
        unpaid(problem, "reward"),
        horizon=None,
        discount_rate=None,
        terminal=None,
        absorbers=tuple(unpaid(absorber, "payment") for absorber in problem.absorbers),
        reflectors=tuple(unpaid(reflector, "reward") for reflector in problem.reflectors),
        jumps=tuple(unpaid(jump, "reward") for jump in problem.jumps),
        dated=tuple(unpaid(dated, "reward") for dated in problem.dated if dated.update is not None),
    )


def is_linear(problem: FullProblem) -> bool:
    """Returns whether the drift is affine, the noise is additive and nothing else acts, whatever the parameters are.

    `kalman.is_linear` tells more models to be so, but needs the parameters' values.
    """
    if problem.jumps or problem.absorbers or problem.reflectors or problem.nonnegative or problem.layout.periods:
        return False
    if (problem.noise is not None and problem.noise.amplitude.reads("x")) or not problem.declared_drift.is_polynomial:
        return False

    def jacobian(drift: Traced, point: Point) -> jax.Array:
        return jax.jacfwd(lambda x: drift(point._replace(x=x)))(point.x)

    return not trace("drift", jacobian, problem.declared_drift, problem.layout).reads("x")


def with_stand_ins(tree: Tree) -> Tree:
    """Returns the tree with a plausible number for each traced one. It serves choices that rarely depend on those."""
    return jax.tree.map(lambda leaf: np.full(leaf.shape, _STAND_IN, leaf.dtype) if is_traced(leaf) else leaf, tree)


def timeline_of(problem: FullProblem, times: Array, start: Array) -> Timeline | None:
    """Returns the breakpoints up to the last time, or `None` if nothing depends on time.

    A feature that a traced parameter moves has no breakpoint.
    """
    if not problem.changes_in_time:
        return None
    if is_traced(times, problem.t0, problem.schedules):
        raise ModelError(
            "The model depends on time, so sample must know times, t0 and any dates beforehand, and they are traced "
            "here. Make them with NumPy, or outside the program, and do not pass them through jit."
        )
    if times[-1] == problem.t0:
        return None
    known_priors = {name: prior for name, prior in problem.priors.items() if not is_traced(prior)}
    known = dataclasses.replace(problem, priors=known_priors, start=None)
    timeline = find_timeline(known, times[-1], np.asarray(with_stand_ins(start))[None])
    if timeline.warning:
        raise ModelError(timeline.warning)
    return timeline
