"""`Model`, which users declare, and whose methods lead to all that the library does.

`Declaration` stores the arguments. Each method here checks its own arguments, builds the model's `FullProblem`, and
hands the work to the package that does it. A package that is slow to import is imported by the method that needs it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import numpy as np
from jaxtyping import Float

from sdeprob._runtime.arrays import Array, KeyData, as_key_data, is_staging, is_traced, positive_number, whole_number
from sdeprob._runtime.entry import public_class
from sdeprob._runtime.forks import refuse_if_forked
from sdeprob._runtime.labels import Labelled, aligned_with, as_pandas, is_series, labels_of, order_of
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solution import Task
from sdeprob.accuracy.solver import Solver
from sdeprob.analysis.exit_times import ExitTimes, find_exit_times
from sdeprob.analysis.fields.building import solve_field
from sdeprob.analysis.fields.field import ReturnField
from sdeprob.analysis.sample_paths import Paths, sample_paths
from sdeprob.analysis.sensitivities.steep_steps import refusing_steep_steps
from sdeprob.errors import ModelError, SolverError, warn
from sdeprob.inference.draws import joint_draws
from sdeprob.inference.fit import Fit
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.returns import Returns
from sdeprob.laws.statistics import CVaR, Mean
from sdeprob.laws.targets import Bound, Target, checked_goal, checked_target
from sdeprob.model.text import as_text
from sdeprob.problem import values
from sdeprob.problem.actions import Interval
from sdeprob.problem.build import (
    build_problem,
    build_problem_of_a_part,
    check_starts,
    current_problem,
    problem_in_float32,
    with_its_start,
)
from sdeprob.problem.contracts import KEEPING_A_RULE, contract_of, has_contract, with_its_rule_checked
from sdeprob.problem.declaration import Declaration, as_dict_of_params
from sdeprob.problem.events import refuse_custom_events
from sdeprob.problem.generator import generator_of, quantile_residual_of
from sdeprob.problem.plates import refuse_units, split_by_unit
from sdeprob.problem.policy import Override, held
from sdeprob.problem.priors import shape_of
from sdeprob.problem.problem import FullProblem
from sdeprob.problem.programs import Site, explaining_functions_in
from sdeprob.problem.start import is_plain
from sdeprob.problem.state import Layout
from sdeprob.problem.stopping import Optimality, optimality_of, rule_of, with_rule
from sdeprob.solvers import choice
from sdeprob.solvers.hjb import HJB
from sdeprob.solvers.monte_carlo import MonteCarlo
from sdeprob.solvers.monte_carlo.lookups import check_lookups_on_paths, with_misreads_as_nan

if TYPE_CHECKING:
    import pandas as pd

    from sdeprob.agents.environment import ModelEnv
    from sdeprob.inference.posterior import Posterior
    from sdeprob.inference.sampling import ChainSizes

_DEFAULT_RTOL_OF_AN_ENDING = 0.05  # for the chance of the ending that is the `target` of `exit_times`


@public_class
class Model(Declaration):
    """An SDE with rewards: the state follows `dX = drift dt + diffusion dW`, and earns `G = ∫ D(t) reward dt + D(τ) g`.

    `G` is the return. `D` is the discount so far, τ is the time of absorption or the horizon, whichever comes first,
    and `g` is what that ending pays. A model is immutable, and is a JAX pytree.

    Each coefficient is a constant, or a function of one state. A function's arguments are bound by their names, which
    may be `x`, `t`, `action`, or any key of `params`, of `track`, or of a state that is a dict.

    A wrong declaration raises a `ModelError` at once. So does a fixed index that is out of range, which JAX would
    clamp. Any other such index raises one when paths show that it is reached and matters, or under `jit` makes the
    result NaN. Clip it yourself if the last entry is meant to hold.

    Labels from pandas and xarray are honoured. A Series as `x0` names the components, for `on=` and `correlation`.
    Coefficients, parameters, actions and batches of starts that have the state's labels are put in its order, and a
    `correlation` may name only some. New values of a labelled parameter are put in its order, and Series that belong
    together, such as dates and amounts, in that of the first. If `x0` has no labels and two arguments order theirs
    differently, the model is refused. A Series that a function closes over is used as it stands.

    A program in `params` may use plates, which become dimensions, and `handlers.reparam` and `handlers.do`. A site that
    is observed and has no uncertain parent is fixed. With any other observed site or a `factor`, the model is refused
    until `with_draws` has given it draws. NumPyro's `scan` and `cond`, subsampled plates and hidden sites are refused.

    Args:
        x0: The default start, which also fixes the state's form: a number, an array, or a dict or tuple of those. Each
            may also be a NumPyro distribution, which each path draws from, or a function of parameters giving either.
        t0: The start time.
        drift: The drift, in the state's form. A number is broadcast, and a missing key means 0.
        diffusion: The diffusion. As a number or in the state's form, it gives each component its own Brownian motion.
            For a state of shape `(d,)` it may also be a `(d, m)` matrix. A key that a dict lacks has no noise.
        correlation: The correlation between the Brownian motions. It is one number for every pair, a matrix in the
            order of `x0`, a dict such as `{("s", "v"): -0.7}`, or a function of parameters that gives one of those.
        calculus: Whether the SDE is meant in Itô's sense or in Stratonovich's. No integrator changes the law.
        reward: What is paid per unit time. This and any other reward may be a dict of named parts, which
            `returns.parts` then has.
        discount_rate: The rate β at which rewards are discounted. It may be a function.
        discount_factor: The discount per unit time, `exp(-β)`, to give instead of the rate. It is stored as the rate.
        horizon: The end time.
        terminal_reward: What reaching the horizon pays. It may be, or give, a NumPyro distribution.
        boundaries: A list of `Absorb`, `Reflect`, `Stop` and `Periodic`.
        nonnegative: The names or the indices of the components that cannot go below 0, or `True` for all of them.
        jumps: A list of `Jumps`.
        events: A list of `At`. On one date they act in the order of the list, then `boundaries` do, and then the
            horizon does.
        track: A dict from names to `Max` and `Min`. Every function may name these running extremes.
        params: A dict from names to parameters. Numbers and arrays can change without compiling anything again. A
            NumPyro distribution is drawn from once by each path. It may also be a NumPyro program with no arguments,
            whose sites are the parameters, with any further entries of a dict that it returns.
        actions: A list of actions, or an `Interval`.
        policy: A function that gives the action, or a `Categorical` that indexes `actions`. It may also name `accrued`
            and `discount`, which are the return and the discount so far.

    Example:
        >>> model = sp.Model(x0=1.0, drift=lambda x: -x, diffusion=0.5, reward=lambda x: x, discount_rate=1.0)
        >>> print(f"{model.evaluate_returns().mean():.2f}")
        0.50
    """

    def __check_init__(self) -> None:
        """Traces every coefficient once, so that a mistake shows when the model is declared. Equinox calls this."""
        with jax.enable_x64(True), explaining_functions_in(self.params):
            build_problem(self, check=True)
        with_its_rule_checked(self)

    def __repr__(self) -> str:
        return as_text(self, one_argument_per_line=True)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these arguments changed. `params={...}` changes only the parameters that it names.

        A value for a site of a program fixes that site, and the sites that depend on it follow. Within `numpyro.plate`,
        a parameter or `x0` may have the plate's axes before its own, for `sample`.

        If the model has the best rule for a `Stop`, and the changes matter to it, the rule is found again for the copy.
        Where that cannot be done, as for uncertain parameters, the copy has no rule. A `fixed()` rule stays as it is.

        Example:
            >>> float(model.replace(x0=2.0).x0)
            2.0
        """
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        arguments["policy"] = arguments.pop("_policy")
        layout = arguments.pop("_layout")
        parameter_labels = dict(arguments.pop("_parameter_labels"))
        arguments["track"] = {name: self.track[name] for name in layout.tracked}  # JAX may have sorted the keys
        for name in changes:
            if name not in arguments and name != "discount_factor":
                hint = values.suggestion(name, arguments)
                raise ModelError(f"replace got {name!r}, which is no argument of Model. {hint}")
        if "discount_factor" in changes:
            # A model takes a rate or a factor but not both, and an earlier factor was stored as the rate.
            del arguments["discount_rate"]

        optimality = None if "policy" in changes else optimality_of(self)
        if optimality is not None:
            arguments["policy"] = None
        arguments |= {name: as_pandas(value) for name, value in changes.items()}
        is_a_program = callable(arguments["params"])
        arguments["params"] = as_dict_of_params(arguments["params"], arguments["x0"])
        if isinstance(arguments["params"], Mapping) or is_series(arguments["params"]):
            # A new program takes the place of all of an earlier one.
            kept_params = {
                name: old for name, old in self.params.items() if not (is_a_program and isinstance(old, Site))
            }
            arguments["params"] = kept_params | {
                name: aligned_with(f"params[{name!r}]", value, parameter_labels.get(name, ()))
                for name, value in arguments["params"].items()
            }
        arguments |= split_by_unit(self, arguments["x0"], arguments["params"])
        arguments["x0"] = _in_the_order_of(layout, arguments["x0"])
        model = type(self)(**arguments)
        # Stored parameters are plain arrays, so the new model is told the labels of those that have kept their shape.
        kept = {
            name: labels
            for name, labels in parameter_labels.items()
            if name in model.params and shape_of(model.params[name]) == shape_of(self.params[name])
        }
        object.__setattr__(model, "_parameter_labels", tuple((kept | dict(model._parameter_labels)).items()))

        if self.params and changes.keys() == {"params"} and not is_a_program:
            # With no new function to read it, a new name can only be a misspelling.
            for name in model.params:
                if name not in self.params:
                    raise ModelError(f"params has no {name!r} to replace. {values.suggestion(name, self.params)}")
        return model if optimality is None else self._passing_its_rule_to(model, optimality)

    def evaluate_returns(
        self,
        x0: Any = None,
        *,
        solver: Solver | None = None,
        tol: float = DEFAULT_TOL,
        target: Target | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        action: Any = None,
        hold: Any = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> Returns:
        """Computes the law of the return, with an estimate of its error.

        Args:
            x0: The start, in the state's form with any leading batch axes. By default it is the model's own.
            solver: The method. By default it is the cheapest that applies. Under `jit`, `vmap` and `grad` its sizes
                must be fixed, as those of `returns.solver` are.
            tol: The error to reach, as `distance` measures it.
            target: A statistic whose error `tol` is to bound instead, on the same scale: `Mean`, `Probability`,
                `Quantile` or `CVaR`. The rest of the law is then only as good as `summary()` says.
            atol: A bound on the target's error bar in its own units, to give instead of `tol`.
            rtol: A bound on that bar as a share of the target's value. If both are given, meeting either is enough.
            action: An action to take at first, after which the policy follows.
            hold: The time for which `action` is taken.
            seed: An integer or a JAX key.
            progress: Whether to show a progress bar. By default one appears for long work.
            budget: The most work to spend on reaching `tol`, in nominal seconds on two CPU cores. If that is too
                little, `converged` is false and an `AccuracyWarning` says why.

        Returns:
            One law, or a batch of laws with the leading axes of `x0`.

        Example:
            >>> model.evaluate_returns([1.0, 3.0], tol=0.02).mean().round(1)
            array([0.5, 1.5])
        """
        tol = positive_number("tol", tol)
        budget = positive_number("budget", budget)
        starts = self._starts(x0)
        key = as_key_data(seed)
        goal = checked_goal(target, atol, rtol)
        override = held(self, action, hold)
        uses_its_own_start = x0 is None
        with self._problem(starts, key, override=override) as (problem, traced):
            # Only the model's own `x0` may be random. A start that is given here replaces it, and is a fixed state.
            if uses_its_own_start:
                problem = with_its_start(self, problem)
            in_float32 = partial(problem_in_float32, self, override, uses_its_own_start)
            task = Task(problem, _as_rows(starts), tol, key, is_traced=traced, in_float32=in_float32, **goal)
            if (optimality := optimality_of(self)) is not None:
                task = task._replace(shortfall=optimality.shortfalls(task.starts))
            if traced:
                task = refusing_steep_steps(task, self._starts(None))
            if problem.parts and not traced:
                task = task._replace(of_a_part=partial(build_problem_of_a_part, self, override, problem))
            check_lookups_on_paths(task)
            outcome = choice.solve(solver, task, budget, progress)
            if traced:
                outcome = with_misreads_as_nan(outcome)
        return outcome.as_returns(starts.shape[:-1])

    def solve(
        self,
        solver: Solver | None = None,
        *,
        over: tuple[Any, Any] | None = None,
        tol: float = DEFAULT_TOL,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> ReturnField:
        """Computes the law of the return from every start in a region, and at every time up to the horizon.

        The other arguments are as for `evaluate_returns`.

        `tol` is met at evenly spread starts, up to three quarters of the way to the horizon. With no horizon a field
        has only the time `t0`. Two dimensions with a horizon usually need a larger `tol` or `budget` than the defaults.

        Args:
            over: The region's corners `(low, high)`, each a number or in the state's form. By default it is where
                paths from `x0` spend 95% of their discounted time, out to any boundary near that.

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
            # A field holds the laws from fixed states, so an uncertain `x0` is not drawn: `start` is its typical value.
            task = Task(problem, start[None], tol, key)
            check_lookups_on_paths(task)
            if region is not None:
                self._check_rule_covers("over", region)
            tabulated = solve_field(solver, task, _on_the_host(region), budget, progress)
        return tabulated.as_field(self._layout, np.asarray(start), is_stationary=not problem.is_timed)

    def exit_times(
        self,
        x0: Any = None,
        *,
        solver: MonteCarlo | HJB | None = None,
        tol: float = DEFAULT_TOL,
        target: str | None = None,
        rtol: float | None = None,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> ExitTimes:
        """Computes the chance of each ending, and the law of its time.

        The other arguments are as for `evaluate_returns`.

        Args:
            solver: `MonteCarlo`. For a state with one component and no jumps or dates, it may also be `HJB`.
            target: The name of one ending, whose chance is wanted however rare it is.
            rtol: A bound on that chance's error bar, as a share of the chance. By default it is 0.05.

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
        bound = None
        if target is not None:
            bound = Bound.of(atol=None, rtol=_DEFAULT_RTOL_OF_AN_ENDING if rtol is None else rtol)
        with self._concrete_problem("exit_times", starts, key) as problem:
            if x0 is None:
                problem = with_its_start(self, problem)
            task = Task(problem, _as_rows(starts), tol, key, bound=bound)
            self._check_rule_covers("x0", task.starts)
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
        """Computes derivatives of a statistic of the return, with error bars that include bias.

        It picks a method that is sound for the model. Dates stay where they are as `t0` moves, and the best rule for a
        `Stop` moves with the number that is varied. The other arguments are as for `evaluate_returns`.

        There may be up to 4,096 numbers. Under a stopping rule from regression, or for a statistic other than the mean,
        each takes two more rules.

        Args:
            wrt: The names of the numbers to vary: `"x0"`, keys of a dict state, keys of `params`, or `"t0"`. The
                entries of an array are named `name[i]`.
            of: The statistic, which is a `Mean`, `Probability`, `Quantile` or `CVaR`.
            order: With 2, the second derivative in each number is computed too.
            rtol: A bound on each error bar, as a share of its derivative.
            atol: A bound on each error bar in its own units. Meeting either bound is enough.

        Returns:
            A table with a row for each number. Its columns are `value` and `error`, and at order 2 also `second` and
            `second_error`. Its `attrs` have `converged`, and each row's method in `methods`.

        Example:
            >>> print(f"{model.sensitivities('x0').value['x0']:.2f}")
            0.50
        """
        from sdeprob.analysis.sensitivities.choice import find_sensitivities
        from sdeprob.analysis.sensitivities.inputs import named_inputs
        from sdeprob.control.stopping.bumped import BumpedStopping

        if isinstance(order, bool) or np.ndim(order) or order not in (1, 2):
            raise ValueError(f"order must be 1 or 2; got {order!r}.")
        target = checked_target(of, "of")
        bound = Bound.of(atol, rtol)
        budget = positive_number("budget", budget)
        inputs = named_inputs(self, wrt)
        start = self._starts(None)
        key = as_key_data(seed)
        with self._concrete_problem("sensitivities", start, key) as problem:
            task = Task(with_its_start(self, problem), start[None], DEFAULT_TOL, key, target=target)
            check_lookups_on_paths(task)
            optimality = optimality_of(self)
            stopping = None if optimality is None else BumpedStopping(self, np.asarray(start), optimality)
            return find_sensitivities(self, task, inputs, int(order), bound, budget, progress, stopping)

    def value_at(
        self,
        times: Any,
        *,
        tol: float = DEFAULT_TOL,
        seed: Any = 0,
        progress: bool | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> Returns:
        """Computes the law of the value `V(t, X_t)` at each of `times`.

        The value is the mean of what is still to come, discounted to `t`. It is 0 for a path that has ended. On a date
        it is taken after what happens then, and at the horizon it is the mean of `terminal_reward`. The other
        arguments are as for `evaluate_returns`.

        There may be up to 2,000 times. The value comes from a grid where one applies, and otherwise from nested paths,
        whose noise counts in the error.

        Returns:
            A batch of laws with the shape of `times`. Its draws are joint: those with one index are from one path.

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
            task = Task(with_its_start(self, problem), start[None], tol, key)
            check_lookups_on_paths(task)
            return future_values(task, times, budget, progress)

    def simulate(self, times: Any, *, paths: int, x0: Any = None, seed: Any = 0) -> Paths:
        """Simulates so many `paths`, and returns the state and the return so far of each at `times`.

        The steps between those times are as fine as accuracy needs. `x0` and `seed` are as for `evaluate_returns`.

        The step is halved until doubling it moves the law of each component by under 0.5% of its spread. The result may
        hold 2²⁸ numbers, and cannot be made under `jit`.

        Example:
            >>> model.simulate([0.5, 1.0], paths=3).states.shape
            (3, 2)
        """
        paths = whole_number("paths", paths)
        starts = self._starts(x0)
        key = as_key_data(seed)
        with self._concrete_problem("simulate", starts, key, times) as problem:
            self._check_rule_covers("x0", _as_rows(starts))
            with_a_start = with_its_start(self, problem) if x0 is None else problem
            simulated = sample_paths(with_a_start, np.asarray(starts), times, paths, key)
            task = Task(problem, _as_rows(starts), 1.0, key)  # the check does not read the tolerance
            check_lookups_on_paths(task, simulated.times.max())
            return simulated

    def sample(self, name: str, times: Any, *, obs: Any = None, steps: int | None = None) -> Any:
        """Makes the process a site of your own NumPyro program, and returns its states at `times`, from `x0` at `t0`.

        With no `obs` the path is latent. Its standard normal increments are the site `{name}_increments`, and `name` is
        a deterministic site. With `obs`, the site `name` has the log likelihood of each row, as `fit` computes it. The
        deterministic site `{name}_step_error` is above 1 where `steps` are too few. With `obs`, `{name}_shape_error` is
        above 1 where that likelihood differs from simulated transitions, jumps aside. `with_draws` warns of both.

        Parameters that have priors become sites too, under their own names. Within `numpyro.plate`, each unit has a
        path of its own, and the plate's axes come before the time's.

        An uncertain start is the site `{name}_x0`, or `{name}_x0_{key}`. To call this twice or within a plate, draw the
        parameters yourself. In ArviZ a dict of states is one array, with the components last.

        `obs` takes the models that `fit` does, if they have a diffusion. Its rows are in a plate `{name}_time`, which
        lies left of any others. A row at `t0` takes the place of `x0`, and a first row after `t0` is a transition from
        `x0`.

        The steps have weak order 2, land on dates and switches, and are stable however fast a component reverts. One
        step is exact for independent Ornstein-Uhlenbeck processes, and with `obs` for any linear model. Any other
        latent path has at least 64 in all. Its gradient is refused where that of the return is.

        Args:
            name: The name of the site.
            times: The times, in increasing order.
            obs: The states that were observed, in the form of the result. NaN marks what is missing.
            steps: The number of steps between two times. By default it is 1 where that is exact, and else at least 4.

        Returns:
            The states in the form of `x0`, with the time on a first axis. With `obs` they are the observed ones.

        Example:
            >>> import jax, numpyro
            >>> prior = numpyro.infer.Predictive(lambda: model.sample("path", [0.5, 1.0]), num_samples=3)
            >>> prior(jax.random.key(0))["path"].shape
            (3, 2)
        """
        from sdeprob.inference.sites.process import sample_process

        if not isinstance(name, str):
            raise ValueError(f'name must be a string, as in sample("path", times); got {name!r}.')
        refuse_custom_events("sample", self.events)
        steps = None if steps is None else whole_number("steps", steps)
        return sample_process(self._decided(), name, times, obs, steps)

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
        """Samples the posterior of the `params` that are distributions, given observed series of the state.

        The result's `method` tells how that was done. `seed` and `progress` are as for `evaluate_returns`.

        Tables are read by these rules:

        - Columns are matched to the state's keys or labels, and others are ignored. A name that differs only in case is
          an error. With a column `action`, the model needs no policy.
        - The earliest date is `t0`, even if its row is a gap. With one step for `times`, dated rows that run from the
          newest are reversed.
        - A linear model uses a partly missing row exactly. For others it is a gap, unless half of the rows or more are
          so.
        - A repeated or missing time, text that is no number, and a value that the model cannot reach raise a
          `ValueError` that names the row.
        - A series starts at its first row. If `x0` is computed from parameters, as a dose is, or if an ODE's start is
          not flat, it starts at `t0` instead. Dated series, and those whose first row has no value, never do.

        A CSV file may be in UTF-8, UTF-16 or a Windows encoding, and may have:

        - Commas, semicolons, tabs, bars or spaces between its columns, and a title above its header, or no header.
        - Decimal commas, and marks between thousands. `1,234` is an error unless other numbers settle what it means.
        - Empty lines, which are skipped. A missing value is an empty cell, `""` or `NA`, and its row still takes a
          step.
        - Dates such as `2021-01-31`, `20210131`, `31.01.2021`, `30-Dec-66`, `Nov-20` and `2020Q3`. Those that could be
          read in two ways are an error.
        - Labels such as `1.10`, `NA` and `TRUE`, which stay as they were written.

        A discrete parameter is refused. The size of a jump must be one random number with a quantile function.

        Args:
            states: The observations. They are an array with a row for each time, a dict of those, a pandas Series or
                DataFrame, or the path of a CSV file; or else a list of series. Rows may come in any order, and NaN
                marks what is missing. A column that is named like a fixed parameter, or `action`, sets that from its
                row until the next.
            times: The rows' times, as numbers or dates; or the one step between rows; or the name of a column. By
                default they are the index, or the one column of dates.
            time_unit: Where the times are dates, the length of the model's unit of time, such as `"year"`, `"day"`,
                `"15min"` or a timedelta.
            latent: The components that are never observed. They start as `x0` says, which may be a distribution.
            noise: The standard deviation of the error of measurement. It is a number, a parameter's name, or a dict of
                those by component. With it, the model may have no diffusion. A noisy component's start has a flat
                prior, unless `x0` gives it a distribution or a function.
            by: The column that tells independent series apart.
            vary: The parameters of which each series has its own value. For `mu`, the values `mu_by_series` are normal
                around `mu` on the unconstrained scale, and their `mu_spread` has a half-normal prior as wide as that
                of `mu`. In a program, such a site may have no parent and no child.
            chains: The number of Markov chains.
            warmup: The number of draws with which each chain adapts.
            draws: The number of draws that each chain then keeps.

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
        request = FitRequest(states, times, time_unit, latent, noise, by, vary)
        key = as_key_data(seed)
        with self._fitting("fit", key):
            posterior = fit_series(self, request, key, sizes, progress)
            return self._fitted(posterior)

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
        """Samples the posterior of the `params` that are distributions, given only when and how paths ended.

        Such data come from experiments on decisions, for example. The state must have one component. The other
        arguments are as for `fit`.

        Constant coefficients and bounds use the series of images. Others solve the forward equation for each distinct
        condition, of which there may be 512. Jumps, dates, an uncertain `x0`, short pulses and `Absorb(where=)` are
        refused. A time that is after the horizon by more than the delay is an error. There is no lapse rate, so a row
        that is all but impossible warns.

        Args:
            data: A DataFrame, a dict of columns, or the path of a CSV file, with a row for each path. A column that is
                named like a parameter, or `action`, sets that for each row.
            time: The name of the column of times.
            ending: The name of the column of endings. Each is the name of an `Absorb`, or `"horizon"` for a path that
                was still going at its time.
            delay: The name of a parameter that is added to each time, such as the time for perception and movement.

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
        key = as_key_data(seed)
        with self._fitting("fit_exits", key) as problem:
            observed = trials(self, problem, data, time, ending, by, delay)
            posterior = fit_exits(self, observed, delay, vary, key, sizes, progress)
            return self._fitted(posterior)

    def with_draws(self, posterior: Any) -> Self:
        """Returns the model with joint draws of its parameters, of which each path takes one.

        `posterior` is an ArviZ object, a `Fit`, a NumPyro `MCMC`, or a dict or DataFrame of arrays whose
        leading axes are draws, or chains and draws. Variables that are not in `params` are ignored, and a parameter
        with no draws keeps its value. The entries of a parameter are matched by label to those that it was declared
        with, or else to the state's. `to_arviz` keeps the names of its dimensions, but not their labels.

        Example:
            >>> scaled = sp.Model(x0=0.0, reward=lambda k: k, horizon=1.0, params={"k": 0.0})
            >>> print(f"{scaled.with_draws({'k': [1.0, 3.0]}).evaluate_returns().mean():.1f}")
            2.0
        """
        return self.replace(params=joint_draws(self, posterior))

    def optimize_policy(
        self,
        *,
        objective: CVaR | None = None,
        over: tuple[Any, Any] | None = None,
        seed: Any = 0,
        effort: float = 1.0,
        progress: bool | None = None,
    ) -> Self:
        """Returns the model with the best policy set.

        If the model's own policy is an Equinox module with arrays, those are trained, and the result has a module of
        the same class. Otherwise the policy is found by policy iteration in one or two dimensions, and is a trained
        network in more. Its `policy(x, t, accrued, discount)` then takes batches, and has `plot()`.

        The result is compared with any policy that the model had, on fresh paths. If it is no better, a warning says
        so, and the model keeps the better one.

        For a model with a `Stop`, the policy is the rule for stopping. That is found on a grid or else by regression,
        and also has `bounds` on the best value. `seed` and `progress` are as for `evaluate_returns`.

        In a tie the model keeps its own policy, unless the new one is from a grid, which also sees outcomes that no
        path reached. A module that is far worse than a linear feedback, as an untrained one is, is first fitted to that
        feedback. It needs no `actions` if they have no bounds. The library's network is smooth in time, so it follows a
        short window less closely than a grid does. For a CVaR in two dimensions the grid is coarse, and more `effort`
        still gains.

        A `Stop` is refused together with `actions`, priors, an uncertain `x0` or an `objective`.

        Args:
            objective: What to optimise. By default the mean return is maximised. `CVaR(alpha)` maximises the CVaR of
                the whole return from `x0`, and with `tail="upper"` it minimises that of a cost.
            over: The corners `(low, high)` of a region of further starts, from which the policy must be good too. It
                is for the mean only.
            effort: A factor on the grid's nodes and steps, or on the network's iterations.

        Example:
            >>> steering = model.replace(drift=lambda action: action, reward=lambda x: -(x**2), actions=[-1.0, 1.0])
            >>> float(steering.optimize_policy().policy(0.5))
            -1.0
        """
        effort = positive_number("effort", effort)
        region = None if over is None else self._layout.flatten_region("over", over)
        return self._optimized(objective, region, as_key_data(seed), effort, progress)

    def to_gymnasium(
        self, dt: Any, *, over: tuple[Any, Any] | None = None, until: float | None = None, substeps: int | None = None
    ) -> "ModelEnv":
        """Returns the model as a Gymnasium environment.

        An observation is the flat state, any running extremes, and then the time if anything depends on it. An action
        is an index into `actions`, or a point of their `Interval`. A reward is discounted to the start of its step.
        Absorption and the horizon terminate an episode. A step's `info` has its `dt`, and the `discount` across it.

        A model with no `actions` has the one action 0. `reset(options={"x0": x})` sets the start, and uncertain
        parameters are drawn at each reset. An agent trains on it in float32, over up to 32 parallel episodes.

        It can be copied, cloudpickled and put in Gymnasium's vector environments. JAX cannot run after a fork, so in a
        forked worker it starts an interpreter of its own. `AsyncVectorEnv(..., context="spawn")` saves that, and is
        needed if making the model itself computes with JAX.

        Args:
            dt: The length of a step, which is a number or a NumPyro distribution.
            over: The corners `(low, high)` of a region. Episodes then start evenly within it, instead of at `x0`.
            until: The time after which an episode is truncated. With no horizon, the default is the time at which its
                discount falls below 0.0001. With dates or switches and no constant discount, it is 10,000 steps.
            substeps: The number of the integrator's steps within one step of the environment. By default it follows
                the model's time scales.

        Example:
            >>> env = model.replace(actions=[0.0, 1.0]).to_gymnasium(dt=0.1)
            >>> env.reset(seed=0)[0].tolist()
            [1.0]
        """
        from sdeprob.agents.environment import ModelEnv

        refuse_custom_events("to_gymnasium", self.events)
        if self._stops:
            raise ModelError("to_gymnasium does not take a Stop: write a known rule as an Absorb, or leave it out.")
        if over is None and not is_plain(self.x0):  # a function of fixed parameters is not plain, and yet is certain
            is_uncertain = with_its_start(self, build_problem(self)).start is not None
            if is_uncertain:
                raise ModelError("to_gymnasium does not draw an uncertain x0: fix it, or give over=(low, high).")
        return ModelEnv(self, dt, over, until, substeps)

    def generator(self, f: Callable[..., Any]) -> Callable[..., Array]:
        """Applies the model's generator to `f`, and returns the function `(x, t=t0) ↦ (L f)(x)`.

        `L f = b·∇f + ½ tr(σσᵀ ∇²f)`, for Itô's drift `b` and the diffusion `σ`. Each kind of jump adds
        `rate E[f(x + size) - f(x)]`. `f` names its arguments as a coefficient does. `x` may have leading batch axes.

        It has no `∂/∂t` term. It takes one directional second derivative for each Brownian motion, and forms no
        Hessian.

        Example:
            >>> float(model.generator(lambda x: x**2)(1.0))
            -1.75
        """
        return generator_of(self, build_problem(self._closed()), f)

    def quantile_residual(self, q: Callable[..., Any]) -> Callable[..., Array]:
        """Returns the residual of the distributional HJB equation for the quantiles `q`, a function of `(x, u, t=t0)`.

        The residual is `∂q/∂t + L q + r - βq - ½ ∂/∂u (|σᵀ∇q|² / (∂q/∂u))`. It vanishes for the return's own quantiles
        where they are smooth. `q` names its arguments as a coefficient does, and names the level `u`.
        """
        return quantile_residual_of(self, build_problem(self._closed()), q)

    def to_diffrax(self, brownian_path: Any, *, calculus: Literal["ito", "stratonovich"] | None = None) -> Any:
        """Returns the state's drift and diffusion as terms for `diffeqsolve`. Boundaries and rewards are left out.

        A model whose state jumps or is updated is refused.

        Args:
            brownian_path: A Diffrax Brownian path of shape `(m,)`, for the model's `m` independent Brownian motions.
            calculus: The calculus of the solver that you will use: `"ito"` for `Euler` and `ItoMilstein`, and
                `"stratonovich"` for `Heun` and the rest. By default it is the model's own.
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
        """Makes a model from Diffrax terms, which are called with `args`. `rest` takes the other arguments of `Model`.

        In Diffrax the solver decides the calculus: give `"ito"` if you used `Euler` or `ItoMilstein`,
        and `"stratonovich"` otherwise.

        The state may be a tuple, and a named tuple becomes a dict.
        """
        from sdeprob.simulation.diffrax_bridge import from_terms

        for name in ("drift", "diffusion"):
            if name in rest:
                raise ModelError(f"from_diffrax takes {name} from terms: leave {name}= out.")
        x0, drift, diffusion = from_terms(terms, x0, args)
        return cls(x0=x0, drift=drift, diffusion=diffusion, calculus=calculus, **rest)

    def _fitting(self, method: str, key: Array) -> contextlib.AbstractContextManager[FullProblem]:
        """Returns the `_concrete_problem` of a fit. The data may hold the actions, so the model needs no policy yet."""
        model = self
        if self.actions is not None and self._policy is None and not self._stops:
            model = self.replace(policy=self.actions.low if isinstance(self.actions, Interval) else self.actions[0])
        return model._concrete_problem(method, self._starts(None), key)

    def _fitted(self, posterior: "Posterior") -> Fit:
        """Issues the sampler's warnings, and returns the fit, which holds this model with the posterior's draws."""
        from sdeprob.inference.current import fitted_model

        for warning in posterior.warnings:
            warn(warning)
        return Fit(fitted_model(self, posterior), posterior)

    def _optimized(
        self,
        objective: CVaR | None,
        region: Float[Array, "2 d"] | None,
        key: KeyData,
        effort: float,
        progress: bool | None,
    ) -> Self:
        """Does the work of `optimize_policy`, for arguments that have been checked."""
        from sdeprob.control.choice import best_policy
        from sdeprob.control.stopping.choice import best_rule

        refuse_custom_events("optimize_policy", self.events)
        start = self._starts(None)
        # `_concrete_problem` cannot make this check, since it refuses a model that has no policy yet.
        if is_staging() or is_traced(self, key, region):
            raise SolverError("optimize_policy chooses its own sizes, so it cannot run under jit, vmap or grad.")
        # `replace` may have just found this very rule.
        found = optimality_of(self)
        if found and not objective and found.has_settings(region, effort, key) and has_contract(self, found.contract):
            return self
        with jax.enable_x64(True):
            # With no declared actions, only the policy gives an action its shape.
            uncontrolled = self if self.actions is None and not self._stops else self.replace(policy=None)
            problem = build_problem(uncontrolled)
            choice.require_an_end(problem)
            if (self._stops or objective) and with_its_start(self, problem).start is not None:
                raise ModelError("A Stop or an objective is optimized from one start, and x0 is uncertain: fix it.")
            settings = (np.asarray(start), _on_the_host(region), objective, effort, key, progress)
            policy = best_rule(uncontrolled, *settings) if self._stops else best_policy(self, problem, *settings)
            controlled = self.replace(policy=policy)
            controlled._check_lookups(start, key)
            return controlled

    def _check_lookups(self, start: Array, key: KeyData) -> None:
        """Raises an error if an index goes out of range on the paths that the model's policy takes."""
        check_lookups_on_paths(Task(with_its_start(self, build_problem(self)), _as_rows(start), DEFAULT_TOL, key))

    def _passing_its_rule_to(self, changed: Self, optimality: Optimality) -> Self:
        """Returns a changed model that has no rule yet, with its best rule if `optimize_policy` could find that."""
        if has_contract(changed, optimality.contract):
            return with_rule(changed, rule_of(self))
        if not changed._stops or is_traced(optimality) or contract_of(changed) is None:
            return changed
        over = optimality.over if changed._layout == self._layout else None
        try:
            return changed._optimized(None, over, optimality.key, float(optimality.effort), progress=None)
        except (ModelError, SolverError):  # the next call asks for `optimize_policy`, which then gives the reason
            return changed

    def _check_rule_covers(self, argument: str, starts: Float[Array, "start d"]) -> None:
        """Warns if the model's best stopping rule was not solved for all of these starts."""
        optimality = optimality_of(self)
        if optimality is not None and not optimality.covers(starts).all():
            warn(
                f"{argument} reaches beyond the starts for which the stopping rule was found, so the rule may be poor "
                "there. Give optimize_policy a region that covers it, as over=(low, high)."
            )

    def _closed(self) -> Self:
        """Returns the `_decided` model, or refuses it if it holds values for each unit of a plate."""
        refuse_units(self.params)
        return self._decided()

    def _decided(self) -> Self:
        """Returns the model, or refuses it if it leaves a decision open, or has the stopping rule of another model."""
        if self.actions is not None and self._policy is None:
            raise ModelError("The model has actions but no policy to choose among them: give policy=.")
        if self._stops and self._policy is None:
            raise ModelError(
                f"The model has a Stop but no rule for using it: call optimize_policy() first. {KEEPING_A_RULE}"
            )
        return with_its_rule_checked(self)

    def _starts(self, x0: object) -> Float[Array, "*batch d"]:
        """Returns the user's `x0` as flat states. For `None` it is the model's own start, or a typical value of it."""
        return self._layout.flatten_batch("x0", self._start if x0 is None else x0)

    @contextlib.contextmanager
    def _concrete_problem(self, method: str, starts: Array, *inputs: object) -> Iterator[FullProblem]:
        """Yields the problem as `_problem` does, or under `jit`, `vmap` or `grad` raises an error naming `method`."""
        with self._problem(starts, *inputs) as (problem, traced):
            if traced:
                raise SolverError(
                    f"{method} chooses its own sizes, so it cannot run under jit, vmap or grad. "
                    "There, use evaluate_returns or to_diffrax."
                )
            yield problem

    @contextlib.contextmanager
    def _problem(
        self, starts: Array, *inputs: object, override: Override | None = None
    ) -> Iterator[tuple[FullProblem, bool]]:
        """Yields the model's problem, and whether the call is under `jit`, `vmap` or `grad`.

        If it is not, the `with` block computes in float64, and a recent problem may be reused. If it is, the caller's
        precision stays, and the problem is built anew since it may hold tracers. `inputs` are the call's other
        arguments that may be traced, and `override` is an action that is held at first in place of the policy.
        """
        refuse_if_forked()
        traced = is_staging() or is_traced(self, starts, inputs, override)
        if not traced:
            with jax.enable_x64(True):
                problem = current_problem(self._closed(), override)
                if not is_traced(problem):  # a function may have closed over a tracer
                    check_starts(problem, starts)
                    yield problem, False
                    return
        yield build_problem(self._closed(), override), True


def _in_the_order_of(layout: Layout, x0: Any) -> Any:
    """Returns the `x0` of a changed model, with the old state's order and labels if it has the same components.

    The model's other arguments are stored in that order, so a new start must not change it.
    """
    keys = layout.keys
    labels = layout.labels
    has_the_same_names = order_of(labels_of(x0), keys or labels) is not None
    # A Series with the old names, or a tuple for a state that was one, is put in the old state's form and order.
    if has_the_same_names or (layout.is_tuple and isinstance(x0, tuple)):
        x0 = layout.arranged("x0", x0)
    fits_the_labels = labels and is_plain(x0) and np.shape(x0) == (len(labels),)
    # A vector of the old length gets the old labels, so that other arguments can still be matched by them.
    if fits_the_labels and labels_of(x0) in ((), labels):
        return Labelled(values.numbers("x0", x0), labels)
    # A dict with the old keys gets their old order.
    if isinstance(x0, Mapping) and set(x0) == set(keys):
        return {key: x0[key] for key in keys}
    return x0


def _as_rows(starts: Float[Array, "*batch d"]) -> Float[Array, "start d"]:
    """Returns the starts with their batch axes flattened into one, as a `Task` has them."""
    return starts.reshape(-1, starts.shape[-1])


def _on_the_host(region: Float[Array, "2 d"] | None) -> Float[np.ndarray, "2 d"] | None:
    """Returns a region that is known not to be traced as a NumPy array, or `None` if there is no region."""
    return None if region is None else np.asarray(region)


def _chain_sizes(chains: int, warmup: int, draws: int) -> "ChainSizes":
    """Checks and returns these arguments of `fit` and `fit_exits`."""
    from sdeprob.inference.sampling import ChainSizes

    return ChainSizes(
        whole_number("chains", chains), whole_number("warmup", warmup), whole_number("draws", draws, least=4)
    )
