"""The `dropmessage` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from . import __version__
from .backends import backend_problems
from .library import ISA_VARIABLE, UnavailableError, cpu_library
from .train import options
from .train.report import printable

_TRAINING_NEEDS = ("matplotlib", "pandas", "pyarrow", "sklearn", "tabulate", "torch_geometric")


def info() -> None:
    print(f"dropmessage-kernels {__version__}, torch {torch.__version__}")
    problems = backend_problems()
    for name, problem in problems.items():
        state = "works" if problem is None else f"unavailable: {problem}"
        if name == "cpu" and problem is None:
            library = cpu_library()
            state += (
                f": {library.isa} on {torch.get_num_threads()} threads "
                f"({ISA_VARIABLE} may be {', '.join(library.isas)})"
            )
        print(f"  {name:10}{state}")
    if problems["cpu"]:
        print("WARNING: CPU tensors take the SLOW reference path.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dropmessage", description="Fused DropMessage kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say which back ends work, and why the others do not")
    options.add_train(commands.add_parser("train", help="train one model, several times"))
    options.add_compare(commands.add_parser("compare", help="compare dropping methods and rates"))
    options.add_predict(commands.add_parser("predict", help="score tables with a saved run"))
    return parser


def _run(arguments: argparse.Namespace) -> None:
    if arguments.command == "info":
        return info()
    if missing := [name for name in _TRAINING_NEEDS if importlib.util.find_spec(name) is None]:
        raise UnavailableError(
            f"training needs {', '.join(missing)}; install this package with its [train] extra"
        )
    from .train import commands

    return getattr(commands, arguments.command)(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(argv))
    except (ValueError, IndexError, OSError, UnavailableError) as error:
        print(printable(f"dropmessage: error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("dropmessage: interrupted; the finished runs are kept", file=sys.stderr)
        return getattr(interrupt, "exit_status", 130)
    return 0
