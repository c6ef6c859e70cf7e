"""The command line: `sdeprob run FILE.py` evaluates a model, and `sdeprob compare FILE.py` tries every solver on it.

The file is a Python script that defines `model`. An error is printed as one line, and not as a traceback.
"""

import argparse
import ast
import json
import math
import runpy
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdeprob._runtime.arrays import Array
from sdeprob._runtime.replacement import replacing, writable
from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import AccuracyWarning, SolverError
from sdeprob.laws.comparison import compare
from sdeprob.laws.display import aligned, rounded, statistics
from sdeprob.laws.estimate import DEFAULT_TOL
from sdeprob.laws.files import check_overwrite
from sdeprob.laws.returns import Returns
from sdeprob.model.model import Model
from sdeprob.problem.values import suggestion
from sdeprob.solvers.choice import FOR_MODELS

_SOLVERS = {kind.__name__: kind for kind in FOR_MODELS}

# These are exit statuses. argparse itself exits with 2, for a bad option.
_FAILED = 1
_NOT_CONVERGED = 3


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that these arguments give, or by default the process's own, and returns its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    options = _parser().parse_args(_with_start_attached(arguments))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", AccuracyWarning)
            warnings.showwarning = _print_warning
            model = _load_model(options.file, options.param)
            # A model with a `Stop` has no return until a rule says when to stop, so the best rule is found first.
            needs_a_stopping_rule = model._stops and model.policy is None
            if needs_a_stopping_rule:
                model = model.optimize_policy(seed=options.seed)
            return options.command(model, options)
    except (ValueError, SolverError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _FAILED


def _print_warning(message: Warning | str, *details: object, **named_details: object) -> None:
    """Stands in for `warnings.showwarning`, and leaves out the category, the file and the line."""
    print(f"warning: {message}", file=sys.stderr)


def _load_model(path: Path, params: list[tuple[str, object]]) -> Model:
    """Runs a Python file, and returns the `model` that it defines, with these parameters replaced."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    sys.path.insert(0, str(path.resolve().parent))  # so that it can import its neighbours, as a script can
    try:
        model = runpy.run_path(str(path)).get("model")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines_in_the_file = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines_in_the_file[-1]}" if lines_in_the_file else path
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error
    if not isinstance(model, Model):
        raise ValueError(f"{path} must define a variable `model` that is an sp.Model.")
    for name, _ in params:
        if name not in model.params:
            raise ValueError(f"--param names {name!r}, which is not in params. {suggestion(name, model.params)}")
    return model.replace(params=dict(params)) if params else model


def _evaluate(model: Model, solver: Solver | None, options: argparse.Namespace) -> Returns:
    """Returns the law of the model's return, for the options that both commands share."""
    return model.evaluate_returns(options.x0, solver=solver, tol=options.tol, seed=options.seed, budget=options.budget)


# The options.


def _parser() -> argparse.ArgumentParser:
    """Returns the parser of both commands. Each sets the option `command` to the function that carries it out."""
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("file", type=Path, metavar="FILE.py", help="a Python file that defines `model`")
    common.add_argument("--tol", type=float, default=DEFAULT_TOL, help=f"the error to reach (default: {DEFAULT_TOL})")
    common.add_argument("--x0", type=_literal, metavar="X", help="""the start: 1.5, [0,1] or '{"s":90,"v":0.04}'""")
    common.add_argument("--param", type=_assignment, action="append", default=[], metavar="K=V", help="may be repeated")
    common.add_argument("--seed", type=int, default=0, help="default: 0")
    common.add_argument(
        "--budget", type=float, default=DEFAULT_BUDGET, metavar="SECONDS", help="the most work to spend"
    )

    parser = argparse.ArgumentParser(prog="sdeprob", description="The law of an SDE's discounted return.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run_parser = commands.add_parser(
        "run",
        parents=[common],
        help="evaluate a model",
        epilog=f"The exit status is {_NOT_CONVERGED} if the result is not converged.",
    )
    run_parser.set_defaults(command=_run)
    run_parser.add_argument("--solver", type=_solver, metavar="NAME", help=f"one of {', '.join(_SOLVERS)}")
    run_parser.add_argument("--plot", type=_new_file, metavar="PNG", help="draw the law to this file")
    run_parser.add_argument("--save", type=_new_file, metavar="NC", help="write the result, for sdeprob.load")
    run_parser.add_argument("--json", action="store_true", help="print JSON instead of a table")

    compare_parser = commands.add_parser("compare", parents=[common], help="run every solver that applies")
    compare_parser.set_defaults(command=_compare)
    return parser


def _with_start_attached(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments with `--x0 X` written as `--x0=X`, since argparse would take `-1e-3` for an option."""
    attached = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--x0":
            argument += "=" + next(remaining, "")
        attached.append(argument)
    return attached


def _literal(text: str) -> object:
    """Parses an option's value as a Python literal."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, a list or a dict with quoted keys") from None


def _assignment(text: str) -> tuple[str, object]:
    """Parses `name=value`, whose value is a Python literal."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} must have the form name=value")
    return name.strip(), _literal(value.strip())


def _solver(text: str) -> Solver:
    """Returns the solver with this name. Case, hyphens and underscores do not matter, so `monte-carlo` will do."""
    wanted = text.lower().replace("-", "").replace("_", "")
    for name, kind in _SOLVERS.items():
        if name.lower() == wanted:
            return kind()
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_SOLVERS)}")


def _new_file(text: str) -> Path:
    """Parses the path of a file to write, whose folder must exist."""
    if not Path(text).expanduser().resolve().parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    return Path(text)


# The command `run`.


def _run(model: Model, options: argparse.Namespace) -> int:
    """Evaluates the model, prints the result, and writes any files. The files are checked before the work begins."""
    plot = None if options.plot is None else _image_path(options.plot)
    _check_outputs(options.file, options.save, plot)
    returns = _evaluate(model, options.solver, options)
    print(json.dumps(_as_json(returns), indent=2) if options.json else returns)
    if options.save:
        returns.save(options.save)
    if plot:
        with replacing(plot) as draft:
            returns.plot().savefig(draft, dpi=150)
    return 0 if np.all(returns.converged) else _NOT_CONVERGED


def _image_path(path: Path) -> Path:
    """Returns the path of the plot, with `.png` added if it has no suffix. It refuses a suffix that is no image's."""
    from matplotlib.backend_bases import FigureCanvasBase

    if not path.suffix:
        path = path.with_suffix(".png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot is {path}, which is no image: end its name with .png, .pdf or .svg.")
    return path


def _check_outputs(model_file: Path, save: Path | None, plot: Path | None) -> None:
    """Refuses outputs that cannot be written, or that would overwrite each other or a file of the user's."""
    given = {"--save": save, "--plot": plot}
    outputs = {option: writable(path) for option, path in given.items() if path}
    if len(set(outputs.values())) < len(outputs):
        raise ValueError(f"--save and --plot are both {save}: give each a file of its own.")
    for option, path in outputs.items():
        if path.exists() and (path.samefile(model_file) or path.suffix == ".py"):
            raise ValueError(f"{option} is {path}, which would overwrite a Python file: give another path.")
    if save:
        try:
            check_overwrite(save)
        except FileExistsError as error:
            raise ValueError(f"--save: {error}") from None


def _as_json(returns: Returns) -> dict[str, Any] | list[Any]:
    """Returns the summary of one law as a dict that JSON can hold, and those of a batch as nested lists."""
    if returns.shape:
        return [_as_json(row) for row in returns]
    summary = statistics(returns._estimate)
    values = {name: _json_number(value) for name, (value, _) in summary.items()}
    bars = {name: _json_number(bar) for name, (_, bar) in summary.items()}
    return {
        **values,
        "error_bars": bars,
        "error": _json_number(returns.error),
        "converged": returns.converged,
        "solver": repr(returns.solver),
    }


def _json_number(value: Array) -> float | None:
    """Returns one number as a float, or `None` if it is infinite or NaN, which JSON does not allow."""
    return float(value) if math.isfinite(value) else None


# The command `compare`.


def _compare(model: Model, options: argparse.Namespace) -> int:
    """Runs every solver on the model. It prints a table of their results, their sizes, and why any others failed."""
    results = {}
    seconds = {}
    failures = []
    for name, kind in _SOLVERS.items():
        began = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the table has a row for that
                returns = _evaluate(model, kind(), options)
        except SolverError as error:
            # `solvers/choice.py` ends a refusal with " These can: " and other solvers, which the table shows already.
            reason, _, _ = str(error).partition(" These can")
            failures.append(f"{name}: {reason.removeprefix(name + ' ')}")
            continue
        if returns.shape:
            raise ValueError("compare shows one start: give --x0 without batch axes.")
        results[name] = returns
        seconds[name] = time.perf_counter() - began
    if not results:
        raise SolverError("No solver gave a result.\n" + "\n".join(failures))

    table = aligned(_comparison_rows(results, seconds))
    solvers_with_sizes = [repr(returns.solver) for returns in results.values()]
    print("\n".join([*table, "", *solvers_with_sizes, *failures]))
    return 0


def _comparison_rows(results: dict[str, Returns], seconds: dict[str, float]) -> list[list[str]]:
    """Returns the cells of a table with a column for each solver. The first cell of each row is its label."""
    comparison = compare(results)
    rows = [["", *results]]
    # Each statistic has an error bar for each solver, which sets the digits that are shown of its value.
    for statistic, bars in comparison.attrs["error"].items():
        rows.append([statistic, *map(rounded, comparison[statistic], bars.values())])
    rows.append(["seconds, with compiling", *(f"{spent:.2f}" for spent in seconds.values())])
    rows.append(["estimated error", *(f"{error:.2g}" for error in comparison["error"])])
    rows.append(["converged", *("yes" if has_converged else "NO" for has_converged in comparison["converged"])])
    for reference in results:
        label = f"distance to {reference}"
        cells = ["" if name == reference else f"{distance:.2g}" for name, distance in comparison[label].items()]
        rows.append([label, *cells])
    return rows
