"""The commands, their options, and the model file."""

import argparse
import ast
import json
import math
import runpy
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdeprob.accuracy.refinement import DEFAULT_BUDGET
from sdeprob.accuracy.solver import Solver
from sdeprob.errors import AccuracyWarning, SolverError
from sdeprob.laws.comparison import compare
from sdeprob.laws.display import aligned, rounded, statistics
from sdeprob.laws.files import replacing, writable
from sdeprob.laws.returns import Returns
from sdeprob.model.model import Model
from sdeprob.problem.values import suggestion
from sdeprob.solvers.choice import FOR_MODELS

SOLVERS = {kind.__name__: kind for kind in FOR_MODELS}
# argparse exits with 2
_FAILED = 1
_NOT_CONVERGED = 3


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_joined(sys.argv[1:] if arguments is None else arguments))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", AccuracyWarning)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            model = _load_model(options.file, options.param)
            has_no_rule = model._stops and model.policy is None
            return options.command(model.optimize_policy(seed=options.seed) if has_no_rule else model, options)
    except (ValueError, SolverError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _FAILED


def _joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take a start such as -1e-3 for an option."""
    words = iter(arguments)
    return [f"{word}={next(words, '')}" if word == "--x0" else word for word in words]


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("file", type=Path, metavar="FILE.py", help="a Python file that defines `model`")
    common.add_argument("--tol", type=float, default=0.01, help="the error to reach (default: 0.01)")
    common.add_argument("--x0", type=_literal, metavar="X", help="""the start: 1.5, [0,1] or '{"s":90,"v":0.04}'""")
    common.add_argument("--param", type=_assignment, action="append", default=[], metavar="K=V", help="may be repeated")
    common.add_argument("--seed", type=int, default=0, help="default: 0")
    common.add_argument(
        "--budget", type=float, default=DEFAULT_BUDGET, metavar="SECONDS", help="the most work to spend"
    )

    parser = argparse.ArgumentParser(prog="sdeprob", description="The law of an SDE's discounted return.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        parents=[common],
        help="evaluate a model",
        epilog="The exit status is 3 if the result is not converged.",
    )
    run.set_defaults(command=_run)
    run.add_argument("--solver", type=_solver, metavar="NAME", help=f"one of {', '.join(SOLVERS)}")
    run.add_argument("--plot", type=_new_file, metavar="PNG", help="draw the law to this file")
    run.add_argument("--save", type=_new_file, metavar="NC", help="write the result, for sdeprob.load")
    run.add_argument("--json", action="store_true", help="print JSON instead of a table")
    commands.add_parser("compare", parents=[common], help="run every solver that applies").set_defaults(
        command=_compare
    )
    return parser


def _run(model: Model, options: argparse.Namespace) -> int:
    _check_outputs(options)
    returns = _evaluate(model, options.solver, options)
    print(json.dumps(_as_json(returns), indent=2) if options.json else returns)
    if options.save:
        returns.save(options.save)
    if options.plot:
        with replacing(options.plot) as draft:
            returns.plot().savefig(draft, dpi=150)
    return 0 if np.all(returns.converged) else _NOT_CONVERGED


def _check_outputs(options: argparse.Namespace) -> None:
    """Before any work is done."""
    if options.plot:
        from matplotlib.backend_bases import FigureCanvasBase

        options.plot = options.plot if options.plot.suffix else options.plot.with_suffix(".png")
        if options.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot is {options.plot}, which is no image: end its name with .png, .pdf or .svg.")
    outputs = {name: writable(path) for name, path in (("--save", options.save), ("--plot", options.plot)) if path}
    if len(set(outputs.values())) < len(outputs):
        raise ValueError(f"--save and --plot are both {options.save}: give each a file of its own.")
    for name, path in outputs.items():
        if path.exists() and (path.samefile(options.file) or path.suffix == ".py"):
            raise ValueError(f"{name} is {path}, which would overwrite a Python file: give another path.")
    if options.save and options.save.is_file() and options.save.stat().st_size:
        with open(options.save, "rb") as older:
            if older.read(4) != b"\x89HDF" and options.save.suffix != ".nc":
                raise ValueError(f"--save is {options.save}, which holds other data: give another path, or delete it.")


def _compare(model: Model, options: argparse.Namespace) -> int:
    print(side_by_side(lambda solver: _evaluate(model, solver, options)))
    return 0


def _evaluate(model: Model, solver: Any, options: argparse.Namespace) -> Returns:
    return model.evaluate_returns(options.x0, solver=solver, tol=options.tol, seed=options.seed, budget=options.budget)


def _as_json(returns: Returns) -> Any:
    if returns.shape:
        return [_as_json(one) for one in returns]

    def number(value: Any) -> float | None:
        return float(value) if math.isfinite(value) else None

    table = statistics(returns._estimate)
    return {
        **{name: number(value) for name, (value, _) in table.items()},
        "error_bars": {name: number(bar) for name, (_, bar) in table.items()},
        "error": number(returns.error),
        "converged": returns.converged,
        "solver": repr(returns.solver),
    }


def _load_model(path: Path, params: list[tuple[str, Any]]) -> Model:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    sys.path.insert(0, str(path.resolve().parent))  # so that it can import its neighbours, as a script can
    try:
        model = runpy.run_path(str(path)).get("model")
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error
    if not isinstance(model, Model):
        raise ValueError(f"{path} must define a variable `model` that is an sp.Model.")
    for name, _ in params:
        if name not in model.params:
            raise ValueError(f"--param names {name!r}, which is not in params. {suggestion(name, model.params)}")
    return model.replace(params=dict(params)) if params else model


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, a list or a dict with quoted keys") from None


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} must have the form name=value")
    return name.strip(), _literal(value.strip())


def _solver(text: str) -> Any:
    for name, solver in SOLVERS.items():
        if name.lower() == text.lower().replace("-", "").replace("_", ""):
            return solver()
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SOLVERS)}")


def _new_file(text: str) -> Path:
    if not Path(text).resolve().parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    return Path(text)


# MERGED:
# Every solver on one model, side by side.


def side_by_side(evaluate: Callable[[Solver], Returns]) -> str:
    results = {}
    seconds = {}
    notes = []
    for kind in FOR_MODELS:
        began = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the table says it
                returns = evaluate(kind())
        except SolverError as error:
            notes.append(f"{kind.__name__}: {str(error).partition(' These can')[0].removeprefix(kind.__name__ + ' ')}")
            continue
        if returns.shape:
            raise ValueError("compare shows one start: give --x0 without batch axes.")
        results[kind.__name__] = returns
        seconds[kind.__name__] = time.perf_counter() - began
    if not results:
        raise SolverError("No solver gave a result.\n" + "\n".join(notes))
    table = compare(results)
    rows = [
        ["", *results],
        *([name, *map(rounded, table[name], bars.values())] for name, bars in table.attrs["error"].items()),
        ["seconds, with compiling", *(f"{spent:.2f}" for spent in seconds.values())],
        ["estimated error", *(f"{error:.2g}" for error in table["error"])],
        ["converged", *("yes" if is_met else "NO" for is_met in table["converged"])],
        *(
            [
                f"distance to {truth}",
                *(f"{one:.2g}" * (ours != truth) for ours, one in table[f"distance to {truth}"].items()),
            ]
            for truth in results
        ),
    ]
    return "\n".join([*aligned(rows), "", *(repr(returns.solver) for returns in results.values()), *notes])
