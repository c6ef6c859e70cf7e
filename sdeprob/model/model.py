"""`Model`: the front door."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import numpy as np

from sdeprob._runtime.arrays import Array, as_key_data, is_staging, is_traced, positive_number, whole_number
from sdeprob._runtime.labels import Labelled, is_series, labels_of, order_of
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.analysis.exit_times import ExitTimes, find_exit_times
from sdeprob.analysis.fields import building
from sdeprob.analysis.fields.field import ReturnField
from sdeprob.analysis.sample_paths import Paths, sample_paths
from sdeprob.errors import ModelError, SolverError, warn
from sdeprob.inference.draws import joint_draws
from sdeprob.inference.fit import Fit
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import CVaR, Mean
from sdeprob.laws.targets import Bound, Target, checked_goal, checked_target
from sdeprob.model.text import as_text
from sdeprob.problem import values
from sdeprob.problem.build import (
    build_problem,
    build_problem_of_a_part,
    check_starts,
    current_problem,
    problem_in_float32,
    with_its_start,
)
from sdeprob.problem.declaration import Declaration
from sdeprob.problem.events import refuse_custom_events
from sdeprob.problem.generator import generator_of, quantile_residual_of
from sdeprob.problem.policy import Override, held
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.start import is_plain
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.lookups import check_lookups_on_paths

if TYPE_CHECKING:
    import pandas as pd


class Model(Declaration):
    """A state SDE and a reward: `dX = drift dt + diffusion dW`, `G = ∫ D(t) reward dt + D(τ) g`.

    `D` is the discount so far, τ the first of absorption and the horizon, and `g` what that ending
    pays. A model is immutable, and a JAX pytree. Each coefficient is a constant, or a function of
    one state whose arguments are bound by name: `x`, `t`, `action`, or a key of `params`, of `track` or of a
    dict state.

    Args:
        x0: The default start. It fixes the state's form: a number, an array, or a dict of those. Each may also be a
            NumPyro distribution, which each path draws, or a function of parameters giving either.
        t0: The start time.
        drift: In the state's form. A number is broadcast, and a missing key means 0.
        diffusion: A number or the state's form, giving each component its own Brownian motion; or,
            for a state of shape `(d,)`, a `(d, m)` matrix.
        correlation: Between the Brownian motions: a number for every pair, a matrix in the order of
            `x0`, a dict such as `{("s", "v"): -0.7}`, or a function of parameters giving one of those.
        calculus: How the diffusion is meant. No integrator changes the law.
        reward: Per unit time. Any reward may be a dict of named parts, which `returns.parts` then has.
        discount_rate: β, which may be a function.
        discount_factor: `exp(-β)` per unit time, instead. It is stored as the rate.
        horizon: The end time.
        terminal_reward: What reaching the horizon pays. It may be, or give, a NumPyro distribution.
        boundaries: A list of `Absorb`, `Reflect`, `Stop` and `Periodic`.
        nonnegative: `True`, or the names or indices of components that cannot go below 0.
        jumps: A list of `Jumps`.
        events: A list of `At`. On one date they act as listed, then `boundaries`, and then the horizon.
        track: A dict from names to `Max` and `Min`. Every function may name these running extremes.
        params: Names for numbers and arrays, which can change without compiling; or for NumPyro
            distributions, which each path draws once.
        actions: A list of actions, or an `Interval`.
        policy: A function giving the action, or a `Categorical` that indexes `actions`. It
            may also name `accrued` and `discount`.

    Example:
        >>> model = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x, discount_rate=1.0)
        >>> print(f"{model.evaluate_returns().mean():.2f}")
        0.50
    """

    def __check_init__(self) -> None:
        with jax.enable_x64(True):
            build_problem(self, check=True)

    def __repr__(self) -> str:
        return as_text(self, "\n    ")

    def replace(self, **changes: Any) -> Self:
        """A changed copy. `params={...}` changes only the parameters that it names.

        Example:
            >>> float(model.replace(x0=2.0).x0)
            2.0
        """
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        layout = arguments.pop("_layout")
        keys = layout.keys
        labels = layout.labels
        arguments["track"] = {name: self.track[name] for name in self._layout.tracked}  # in the order first typed
        for name in changes.keys() - {*arguments, "discount_factor"}:
            raise ModelError(
                f"replace got {name!r}, which is no argument of Model. {values.suggestion(name, arguments)}"
            )
        if "discount_factor" in changes:
            del arguments["discount_rate"]
        arguments |= changes
        if isinstance(params := changes.get("params"), Mapping) or is_series(params):
            arguments["params"] = {**self.params, **params}  # type: ignore[dict-item]
        x0 = arguments["x0"]
        if order_of(labels_of(x0), keys or labels) or (layout.is_tuple and isinstance(x0, tuple)):
            x0 = arguments["x0"] = layout.arranged("x0", x0)
        if labels and is_plain(x0) and np.shape(x0) == (len(labels),) and labels_of(x0) in ((), labels):
            arguments["x0"] = Labelled(values.numbers("x0", x0), labels)
        if isinstance(arguments["x0"], Mapping) and set(arguments["x0"]) == set(keys):
            arguments["x0"] = {key: arguments["x0"][key] for key in keys}
        model = type(self)(**arguments)
        if self.params and changes.keys() == {"params"}:
            # With no new function, a new name can only be a misspelling.
            for name in model.params.keys() - self.params.keys():
                raise ModelError(f"params has no {name!r} to replace. {values.suggestion(name, self.params)}")
        return model

    def evaluate_returns(
        self,
        x0: Any = None,
        *,
        solver: Solver | None = None,
        tol: float = 0.01,
        target: Target | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        action: Any = None,
        hold: Any = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> Returns:
        """The law of the return.

        Args:
            x0: The start, in the state's form with any leading batch axes.
            solver: By default the cheapest that applies. Under `jit`, `vmap` and `grad` its sizes
                must be fixed, as those of `returns.solver` are.
            tol: The error to reach, as `distance` measures it.
            target: A statistic whose error `tol` is to bound instead, on the same scale: `Mean`, `Probability`,
                `Quantile` or `CVaR`. The rest of the law is then only as good as `summary()` says.
            atol: A bound on the target's error bar in its own units, instead of `tol`.
            rtol: The same, as a share of its value. With both, meeting either is enough.
            action: An action to take for the time `hold`, after which the policy follows.
            seed: An integer or a JAX key.
            progress: Whether to show a bar. By default it appears for long work.
            budget: The most work to spend on reaching `tol`, in nominal seconds on two CPU cores.
                If that is too little, `converged` is false and an `AccuracyWarning` says why.

        Returns:
            One law, or a batch with the leading axes of `x0`.

        Example:
            >>> model.evaluate_returns([1.0, 3.0], tol=0.02).mean().round(1)
            array([0.5, 1.5])
        """
        tol = positive_number("tol", tol)
        budget = positive_number("budget", budget)
        starts = self._starts(x0)
        key = as_key_data(seed)
        goal = checked_goal(target, atol, rtol)
        with self._problem(starts, key, override=(override := held(self, action, hold))) as (problem, traced):
            problem = with_its_start(self, problem) if x0 is None else problem
            narrow = partial(problem_in_float32, self, override, x0 is None)
            task = Task(problem, starts.reshape(-1, starts.shape[-1]), tol, key, traced, in_float32=narrow, **goal)
            if problem.parts and not traced:
                task = task._replace(of_a_part=partial(build_problem_of_a_part, self, override, problem))
            check_lookups_on_paths(task)
            outcome = choice.solve(solver, task, budget, progress)
        return outcome.as_returns(starts.shape[:-1])

    def solve(
        self,
        solver: Solver | None = None,
        *,
        over: tuple[Any, Any] | None = None,
        tol: float = 0.01,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> ReturnField:
        """The law of the return at every start in a region, and at every time up to the horizon.

        Args:
            over: `(low, high)`, each a number or in the state's form. By default, where paths from `x0` go.

        The rest is as for `evaluate_returns`.

        Example:
            >>> field = model.solve(over=(0.0, 2.0))
            >>> print(f"{field(0.8).mean():.2f}")
            0.40
        """
        tol = positive_number("tol", tol)
        budget = positive_number("budget", budget)
        refuse_custom_events("solve", self.events)
        start = self._starts(None)
        key = as_key_data(seed)
        region = None if over is None else self._layout.flatten_region("over", over)
        with self._concrete_problem("solve", start if region is None else region, key) as problem:
            choice.require_an_end(problem)
            check_lookups_on_paths(task := Task(problem, start[None], tol, key))
            tabulated = building.build(solver, task, region, budget, progress)
        return tabulated.as_field(self._layout, start, is_stationary=not problem.is_timed)

    def exit_times(
        self,
        x0: Any = None,
        *,
        solver: MonteCarlo | HJB | None = None,
        tol: float = 0.01,
        target: str | None = None,
        rtol: float | None = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> ExitTimes:
        """The chance of each ending, and the law of its time. The other arguments are as for `evaluate_returns`.

        Args:
            solver: `MonteCarlo`, or for one component with no jumps or dates `HJB`.
            target: The name of one ending, whose chance is wanted however rare it is.
            rtol: A bound on that chance's error bar, as a share of it. By default 0.05.

        Example:
            >>> walls = [sp.Absorb(below=0.0, name="ruin"), sp.Absorb(above=5.0)]
            >>> print(f"{sp.Model(x0=1.0, diffusion=1.0, boundaries=walls).exit_times().probability('ruin'):.1f}")
            0.8
        """
        tol = positive_number("tol", tol)
        budget = positive_number("budget", budget)
        starts = self._starts(x0)
        key = as_key_data(seed)
        if target is None and rtol is not None:
            raise ValueError("rtol bounds the chance of one ending: give its name as target.")
        bound = None if target is None else Bound.of(None, 0.05 if rtol is None else rtol)
        with self._concrete_problem("exit_times", starts, key) as problem:
            problem = with_its_start(self, problem) if x0 is None else problem
            task = Task(problem, starts.reshape(-1, starts.shape[-1]), tol, key, bound=bound)
            check_lookups_on_paths(task)
            return find_exit_times(solver, task, starts.shape[:-1], target, budget, progress)

    def sensitivities(
        self,
        wrt: str | Sequence[str],
        *,
        of: Target = Mean(),  # noqa: B008
        order: int = 1,
        rtol: float | None = 0.01,
        atol: float | None = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> "pd.DataFrame":
        """Derivatives of a statistic of the return, with error bars that include bias. It picks a sound method.

        Args:
            wrt: Names: `"x0"`, keys of a dict state, keys of `params`, or `"t0"`. An array's entries are `name[i]`.
            of: `Mean`, `Probability`, `Quantile` or `CVaR`.
            order: 2 adds the second derivative in each number.
            rtol: A bound on each error bar, as a share of its value.
            atol: The same in its own units. Meeting either is enough.

        Returns:
            A row for each number, with the columns `value` and `error`, and at order 2 `second` and `second_error`.
            Its `attrs` have `converged`, and each row's method in `methods`.

        Example:
            >>> print(f"{model.sensitivities('x0').value['x0']:.2f}")
            0.50
        """
        from sdeprob.analysis.sensitivities.choice import find_sensitivities
        from sdeprob.analysis.sensitivities.inputs import named_inputs

        if isinstance(order, bool) or np.ndim(order) or order not in (1, 2):
            raise ValueError(f"order must be 1 or 2; got {order!r}.")
        target = checked_target(of, "of")
        bound = Bound.of(atol, rtol)
        budget = positive_number("budget", budget)
        inputs = named_inputs(self, wrt)
        start = self._starts(None)
        key = as_key_data(seed)
        with self._concrete_problem("sensitivities", start, key) as problem:
            check_lookups_on_paths(
                task := Task(with_its_start(self, problem), start[None], DEFAULT_TOL, key, target=target)
            )
            return find_sensitivities(self, task, inputs, int(order), bound, budget, progress)

    def value_at(
        self,
        times: Any,
        *,
        tol: float = 0.01,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> Returns:
        """The law of the value `V(t, X_t)` at each of `times`: the mean of what is still to come, discounted to `t`.

        It is 0 for a path that has ended. On a date it is taken after what happens then, and at the horizon it is the
        mean of `terminal_reward`. The other arguments are as for `evaluate_returns`.

        Returns:
            A batch with the shape of `times`. Its draws are joint: each index is one path.

        Example:
            >>> model.value_at([1.0, 2.0]).mean().round(2)
            array([0.18, 0.07])
        """
        from sdeprob.analysis.future_values.laws import future_values

        tol = positive_number("tol", tol)
        budget = positive_number("budget", budget)
        start = self._starts(None)
        key = as_key_data(seed)
        with self._concrete_problem("value_at", start, key, times) as problem:
            check_lookups_on_paths(task := Task(with_its_start(self, problem), start[None], tol, key))
            return future_values(task, times, budget, progress)

    def simulate(self, times: Any, *, paths: int, x0: Any = None, seed: Any = 0) -> Paths:
        """The states and the return so far at `times`, with steps between them as fine as accuracy needs.

        Example:
            >>> model.simulate([0.5, 1.0], paths=3).states.shape
            (3, 2)
        """
        paths = whole_number("paths", paths)
        starts = self._starts(x0)
        key = as_key_data(seed)
        with self._concrete_problem("simulate", starts, key, times) as problem:
            simulated = sample_paths(
                with_its_start(self, problem) if x0 is None else problem, starts, times, paths, key
            )
            check_lookups_on_paths(Task(problem, starts.reshape(-1, starts.shape[-1]), 1.0, key), simulated.times.max())
            return simulated

    def fit(
        self,
        states: Any,
        times: Any = None,
        *,
        time_unit: Any = None,
        latent: str | int | Sequence[str | int] = (),
        noise: Any = None,
        by: str | None = None,
        vary: str | Sequence[str] = (),
        seed: Any = 0,
        chains: int = 4,
        warmup: int = 300,
        draws: int = 500,
        progress: bool | None = None,
    ) -> Fit:
        """The posterior of the `params` that are distributions, given observed series. `fit.method` tells how.

        Args:
            states: An array with a row for each time, a dict of those, a pandas Series or DataFrame, or the path of a
                CSV file; or a list of series. Rows may come in any order, and NaN marks what is missing.
            times: Numbers or dates; the one step between rows; or the name of a column. By default the index.
            time_unit: For dates, the length of the model's unit of time: `"year"`, `"day"`, `"15min"`, a timedelta.
            latent: The components that are never observed. They start as `x0` says, which may be a distribution.
            noise: The standard deviation of measurement: a number, a parameter's name, or a dict of those by component.
            by: The column that tells independent series apart.
            vary: Parameters of which each series has its own value, partially pooled.
            chains: The number of chains.
            warmup: The number of draws with which each chain adapts.
            draws: The number that each then keeps.

        Example:
            >>> from numpyro.distributions import HalfNormal
            >>> unsure = model.replace(diffusion=lambda s: s, params={"s": HalfNormal(1.0)})
            >>> path = model.simulate(jnp.arange(1000) / 10, paths=1).states[0]
            >>> print(f"{float(unsure.fit(path, 0.1).to_arviz().posterior['s'].mean()):.1f}")
            0.5
        """
        from sdeprob.inference.fitting import FitRequest, fit_series

        refuse_custom_events("fit", self.events)
        sizes = _chain_sizes(chains, warmup, draws)
        asked = FitRequest(states, times, time_unit, latent, noise, by, vary)
        with self._concrete_problem("fit", self._starts(None), key := as_key_data(seed)) as problem:
            return self._fitted(fit_series(self, problem, asked, key, sizes, progress))

    def fit_exits(
        self,
        data: Any,
        *,
        time: str,
        ending: str,
        delay: str | None = None,
        by: str | None = None,
        vary: str | Sequence[str] = (),
        seed: Any = 0,
        chains: int = 4,
        warmup: int = 300,
        draws: int = 500,
        progress: bool | None = None,
    ) -> Fit:
        """The same, given only when and how paths ended, as in decisions. The state has one component.

        Args:
            data: A DataFrame, a dict of columns, or the path of a CSV file. A column that is named like a parameter
                sets it for that row.
            time: The column of times.
            ending: The column of endings, each an `Absorb`'s name; or `"horizon"`, for a path still going at its time.
            delay: A parameter that is added to each time, such as that of perception and movement.

        Example:
            >>> from numpyro.distributions import Normal
            >>> walls = [sp.Absorb(above=1.0, name="yes"), sp.Absorb(below=-1.0, name="no")]
            >>> choice = sp.Model(x0=0.0, drift=lambda v: v, diffusion=1.0, boundaries=walls, params={"v": Normal()})
            >>> data = {"rt": [0.5, 1.0, 1.5] * 100, "said": ["yes", "yes", "no"] * 100}
            >>> print(f"{choice.fit_exits(data, time='rt', ending='said').model.params['v'].values.mean():.1f}")
            0.3
        """
        from sdeprob.inference.exits import fit_exits
        from sdeprob.inference.trials import trials

        sizes = _chain_sizes(chains, warmup, draws)
        with self._concrete_problem("fit_exits", self._starts(None), key := as_key_data(seed)) as problem:
            return self._fitted(
                fit_exits(self, trials(self, problem, data, time, ending, by), delay, vary, key, sizes, progress)
            )

    def with_draws(self, posterior: Any) -> Self:
        """The model with joint draws of its parameters, of which each path takes one.

        `posterior` is an ArviZ object, a `Fit`, a NumPyro `MCMC`, or a dict or DataFrame of arrays whose
        leading axes are draws, or chains and draws. Variables that are not in `params` are ignored.

        Example:
            >>> scaled = sp.Model(x0=0.0, reward=lambda k: k, horizon=1.0, params={"k": 0.0})
            >>> print(f"{scaled.with_draws({'k': [1.0, 3.0]}).evaluate_returns().mean():.1f}")
            2.0
        """
        return self.replace(params=joint_draws(self.params, posterior))

    def optimize_policy(
        self,
        *,
        objective: CVaR | None = None,
        over: tuple[Any, Any] | None = None,
        seed: Any = 0,
        effort: float = 1.0,
        progress: bool | None = None,
    ) -> Self:
        """The model with the best policy set: by policy iteration in one or two dimensions, or else a network.

        Its `policy(x, t, accrued, discount)` takes batches, and has `plot()`. For a model with a `Stop` it is
        the rule for stopping, found on a grid or else by regression, and it also has `bounds` on the best value.

        Args:
            objective: By default the mean return is maximised. `CVaR(alpha)` maximises that of the whole
                return from `x0`, and with `tail="upper"` minimises that of a cost.
            over: `(low, high)`: further starts from which the policy must be good, for the mean.
            effort: Multiplies the grid's nodes and steps, or the network's iterations.

        Example:
            >>> steering = model.replace(drift=lambda action: action, reward=lambda x: -(x**2), actions=[-1.0, 1.0])
            >>> float(steering.optimize_policy().policy(0.5))
            -1.0
        """
        from sdeprob.control.choice import best_policy
        from sdeprob.control.stopping.choice import best_rule

        refuse_custom_events("optimize_policy", self.events)
        effort = positive_number("effort", effort)
        start = self._starts(None)
        key = as_key_data(seed)
        region = None if over is None else self._layout.flatten_region("over", over)
        if is_staging() or is_traced(self, key, region):
            raise SolverError("optimize_policy chooses its own sizes, so it cannot run under jit, vmap or grad.")
        with jax.enable_x64(True):
            choice.require_an_end(problem := build_problem(uncontrolled := self.replace(policy=None)))
            if (self._stops or objective) and with_its_start(self, problem).start is not None:
                raise ModelError("A Stop or an objective is optimized from one start, and x0 is uncertain: fix it.")
            optimize = best_rule if self._stops else best_policy
            return self.replace(policy=optimize(uncontrolled, start, region, objective, effort, key, progress))

    def to_gymnasium(
        self, dt: Any, *, over: tuple[Any, Any] | None = None, until: float | None = None, substeps: int | None = None
    ) -> Any:
        """A Gymnasium environment. Its `info` has each step's `dt`, and the `discount` across it.

        An observation is the flat state, any running extremes, and then the time if anything depends on it. An
        action is an index into `actions`, or a point of their `Interval`. A reward is discounted to its
        step's start. Absorption and the horizon terminate an episode.

        Args:
            dt: The length of a step: a number, or a NumPyro distribution.
            over: `(low, high)`: episodes start evenly within it, instead of at `x0`.
            until: The time after which an episode is truncated. With no horizon, the default is when
                its discount falls below 0.0001.
            substeps: Of the integrator, within a step. By default they follow the model's time scales.

        Example:
            >>> env = model.replace(actions=[0.0, 1.0]).to_gymnasium(dt=0.1)
            >>> env.reset(seed=0)[0].tolist()
            [1.0]
        """
        from sdeprob.agents.environment import ModelEnv

        refuse_custom_events("to_gymnasium", self.events)
        if self._stops:
            raise ModelError("to_gymnasium does not take a Stop: write a known rule as an Absorb, or leave it out.")
        if over is None and not is_plain(self.x0) and with_its_start(self, build_problem(self)).start is not None:
            raise ModelError("to_gymnasium does not draw an uncertain x0: fix it, or give over=(low, high).")
        return ModelEnv(self, dt, over, until, substeps)

    def generator(self, f: Callable[..., Any]) -> Callable[..., Array]:
        """The function `(x, t=t0) ↦ (L f)(x)`, where `L f = b·∇f + ½ tr(σσᵀ ∇²f)` in Itô form.

        Each kind of jump adds `rate E[f(x + size) - f(x)]`. `f` names its arguments like a
        coefficient. `x` may have leading batch axes.

        Example:
            >>> float(model.generator(lambda x: x**2)(1.0))
            -1.75
        """
        return generator_of(self, build_problem(self._closed()), f)

    def quantile_residual(self, q: Callable[..., Any]) -> Callable[..., Array]:
        """The function `(x, u, t=t0) ↦` the residual of the distributional HJB equation, for the quantiles `q`.

        It is `∂q/∂t + L q + r - βq - ½ ∂/∂u (|σᵀ∇q|² / (∂q/∂u))`, which vanishes for the return's own
        quantiles where they are smooth. `q` names its arguments like a coefficient, and the level as `u`.
        """
        return quantile_residual_of(self, build_problem(self._closed()), q)

    def to_diffrax(self, brownian_path: Any, *, calculus: Literal["ito", "stratonovich"] | None = None) -> Any:
        """The state's drift and diffusion as terms for `diffeqsolve`, without boundaries or rewards.

        Args:
            brownian_path: Of shape `(m,)`, for the model's `m` independent Brownian motions.
            calculus: That of the solver you will use: `"ito"` for `Euler` and `ItoMilstein`, and
                `"stratonovich"` for `Heun` and the rest. By default the model's own.
        """
        from sdeprob.simulation.diffrax_bridge import to_terms

        if calculus not in (None, "ito", "stratonovich"):
            raise ValueError(f"calculus must be 'ito' or 'stratonovich'; got {calculus!r}.")
        stratonovich = (calculus or self.calculus) == "stratonovich"
        return to_terms(build_problem(self._closed()), brownian_path, stratonovich=stratonovich)

    @classmethod
    def from_diffrax(
        cls, terms: Any, *, x0: Any, calculus: Literal["ito", "stratonovich"], args: Any = None, **rest: Any
    ) -> Self:
        """A model from Diffrax terms. `rest` takes the other arguments of `Model`.

        In Diffrax the solver decides the calculus: give `"ito"` if you used `Euler` or `ItoMilstein`,
        and `"stratonovich"` otherwise.
        """
        from sdeprob.simulation.diffrax_bridge import from_terms

        for name in rest.keys() & {"drift", "diffusion"}:
            raise ModelError(f"from_diffrax takes {name} from terms: leave {name}= out.")
        x0, drift, diffusion = from_terms(terms, x0, args)
        return cls(x0=x0, drift=drift, diffusion=diffusion, calculus=calculus, **rest)

    def _fitted(self, posterior: Any) -> Fit:
        from sdeprob.inference.current import fitted_model

        for warning in posterior.warnings:
            warn(warning)
        return Fit(fitted_model(self, posterior), posterior)

    def _closed(self) -> Self:
        if self.actions is not None and self.policy is None:
            raise ModelError("The model has actions but no policy to choose among them: give policy=.")
        if self._stops and self.policy is None:
            raise ModelError("The model has a Stop but no rule for using it: call optimize_policy() first.")
        return self

    def _starts(self, x0: Any) -> Array:
        return self._layout.flatten_batch("x0", self._start if x0 is None else x0)

    @contextlib.contextmanager
    def _concrete_problem(self, method: str, starts: Array, *inputs: Any) -> Iterator[FullProblem]:
        with self._problem(starts, *inputs) as (problem, traced):
            if traced:
                raise SolverError(
                    f"{method} chooses its own sizes, so it cannot run under jit, vmap or grad. "
                    "There, use evaluate_returns or to_diffrax."
                )
            yield problem

    @contextlib.contextmanager
    def _problem(
        self, starts: Array, *inputs: Any, override: Override | None = None
    ) -> Iterator[tuple[FullProblem, bool]]:
        """The problem, and whether it is being traced. If not, the block computes in float64."""
        traced = is_staging() or is_traced(self, starts, inputs, override)
        if not traced:
            with jax.enable_x64(True):
                problem = current_problem(self._closed(), override)
                if not is_traced(problem):  # a function may have closed over a tracer
                    check_starts(problem, starts)
                    yield problem, False
                    return
        yield build_problem(self._closed(), override), True


def _chain_sizes(chains: Any, warmup: Any, draws: Any) -> Any:
    from sdeprob.inference.sampling import ChainSizes

    return ChainSizes(
        whole_number("chains", chains), whole_number("warmup", warmup), whole_number("draws", draws, least=4)
    )
