"""The `dropmessage` command."""

import argparse
import importlib.util
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from . import __version__
from .backends import backend_problems
from .library import ISA_VARIABLE, UnavailableError, cpu_library
from .train import ranks
from .train.config import Config, add_options
from .train.report import printable, say

_TRAINING_NEEDS = ("matplotlib", "pandas", "pyarrow", "sklearn", "tabulate", "torch_geometric")
_COMMANDS = {
    "train": "train one model, several times",
    "compare": "compare dropping methods and rates",
    "predict": "score tables with a saved run",
}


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
    for name, purpose in _COMMANDS.items():
        add_options(commands.add_parser(name, help=purpose), name)
    return parser


def _run(command: str, **options: Any) -> None:
    if command == "info":
        return info()
    if missing := [name for name in _TRAINING_NEEDS if importlib.util.find_spec(name) is None]:
        raise UnavailableError(
            f"training needs {', '.join(missing)}; install this package with its [train] extra"
        )
    # PyG 2.8 scripts functions as it is imported, about which a user can do nothing.
    warnings.filterwarnings("ignore", r".*torch\.jit.*(deprecated|not supported)")
    from .train import commands, prediction

    if command != "predict":
        commands.execute(Config.of(command, **options))
    elif ranks.launched() > 1:
        raise ValueError("predict runs in one process; start it without torchrun")
    elif "edges" not in options:
        raise ValueError("predict needs --edges")
    else:
        options["embeddings"], rows = (
            options["embeddings"] or False,
            "pairs" if options["pairs"] else "nodes",
        )
        count = len(prediction.predict(**options).predictions)
        say(f"{count:,} {rows} scored; saved in {options['out']}")
    return None


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(**vars(_parser().parse_args(argv)))
    except (ValueError, IndexError, OSError, UnavailableError) as error:
        print(printable(f"dropmessage: error: {error}"), file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        is_torchs = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
        if isinstance(error, RuntimeError) and not is_torchs:
            raise
        asked = re.search(r"allocate ([\d.]+ \w+)", str(error))
        print(
            f"dropmessage: error: out of memory{f', asking for {asked[1]}' if asked else ''}; "
            "lower --hidden, or train on samples with --batch-size and --fanout",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt as interrupt:
        print("dropmessage: interrupted; the finished runs are kept", file=sys.stderr)
        return getattr(interrupt, "exit_status", 130)
    return 0
