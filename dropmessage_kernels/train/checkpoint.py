"""The file from which `--resume` goes on: the options, the finished runs, and the one under way."""

import zlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import ranks
from .data import Molecules, NodeData, SparseRows
from .options import INPUTS, flag
from .outputs import replacing
from .report import note
from .results import read_saved

NAME = "checkpoint.pt"
FORMAT_VERSION = 1
_PATHS = (*INPUTS, "data_dir", "json")
_NOT_SAVED = ("out", "resume", "given")
# Files may move, because their content is compared.
_MAY_CHANGE = (*_PATHS, "checkpoint_every")


def _content(value: Any) -> Iterator[Any]:
    if isinstance(value, (Tensor, np.ndarray)):
        yield np.ascontiguousarray(value)
    elif isinstance(value, SparseRows):
        yield from (value.matrix.indptr, value.matrix.indices, value.matrix.data)
    elif isinstance(value, list) and value and isinstance(value[0], str):
        yield "\0".join(value).encode()
    elif isinstance(value, (list, tuple)):
        for part in value:
            yield from _content(part)


def fingerprint(data: NodeData | Molecules) -> int:
    """A checksum of the data as it was understood: its arrays, ids and classes."""
    checksum = 0
    for name, value in vars(data).items():
        for buffer in _content(value) if name != "raw_x" else ():  # `x` stands for that
            checksum = zlib.crc32(buffer, checksum)
    return checksum


def _plain(options: Namespace) -> dict[str, Any]:
    """In types that `torch.load` opens without running code, and for any working directory."""
    values = {name: value for name, value in vars(options).items() if name not in _NOT_SAVED}
    if str(options.dataset).lower().endswith(".npz"):
        values["dataset"] = Path(options.dataset)
    for name, value in values.items():
        if isinstance(value, Path):
            values[name] = str(value.expanduser().absolute())
        elif isinstance(value, tuple):
            values[name] = list(value)
    return values


def write(folder: Path, options: Namespace, content: dict[str, Any]) -> None:
    head = {"format": FORMAT_VERSION, "options": _plain(options), "ranks": ranks.count()}
    with replacing(folder / NAME) as partial:
        torch.save(head | content, partial)


def _read(folder: Path, may_start: bool) -> dict[str, Any] | None:
    if (folder / NAME).exists():
        return read_saved(folder / NAME, "checkpoint", "training", FORMAT_VERSION)
    if (folder / "results.json").exists():
        raise FileExistsError(f"{folder} holds finished results, so there is nothing to resume")
    if not may_start:
        raise FileNotFoundError(f"{folder} has no {NAME} to resume from")
    note(f"{folder} has no {NAME} yet, so training starts from the beginning")
    return None


def resume(options: Namespace) -> dict[str, Any] | None:
    """The checkpoint that `--resume` asks for, if any. `options` become the ones that it holds."""
    if options.resume is None:
        return None
    folder = options.out if options.resume is True else options.resume
    if folder is None or (options.out and options.out.resolve() != folder.resolve()):
        raise ValueError("name one folder to go on in: --resume DIR, or --out DIR --resume")
    content = ranks.on_first(lambda: _read(folder, may_start=options.resume is True))
    if content is None:
        return None

    saved, now = content["options"], _plain(options)
    if saved["command"] != options.command:
        raise ValueError(f"{folder} was started by `dropmessage {saved['command']}`")
    if content["ranks"] != ranks.count():
        raise ValueError(f"{folder} was started on {content['ranks']} rank(s), not {ranks.count()}")
    for name, value in saved.items():
        is_moved_array = name == "dataset" and str(now[name]).lower().endswith(".npz")
        if name not in options.given:
            setattr(options, name, Path(value) if name in _PATHS and value else value)
        elif now[name] != value and name not in _MAY_CHANGE and not is_moved_array:
            before = f"with {flag(name)} {value}" if value else f"without this {flag(name)}"
            raise ValueError(f"{folder} was started {before}, and --resume cannot change that")
    options.out = folder
    return content
