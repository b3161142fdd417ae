"""The file from which `--resume` goes on: the options, the finished runs, and the one under way."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..config import Config, Files, Settings, names
from ..data.inputs import Coded, SparseRows
from ..data.record import Molecules, NodeData
from ..migrations.files import migrate_checkpoint
from ..options import flag
from ..results import read_saved
from .outputs import replacing

NAME = "checkpoint.pt"
FORMAT_VERSION = 3
# Files may move, because their content is compared.
MAY_CHANGE = {*names(Files), "data_dir", "json", "csv_text", "checkpoint_every", "out", "resume"}
_IN_MEMORY = ""  # in place of a DataFrame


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


def fingerprint(data: NodeData | Molecules, config: Config) -> int:
    """A checksum of the data as it was understood: its arrays, ids and classes."""
    parts: Any = tuple(vars(data).values())
    checksum = 0
    if isinstance(data, NodeData):
        data = (
            data.fitted(None, replace(config, raw_features=False)) if config.reader == 1 else data
        )
        ids = inputs = None
        if data.tables is not None:
            ids, inputs = data.tables.ids.to_pylist(), [i for f in data.features for i in f.inputs]
            inputs += [f"matrix column {place}" for place in range(data.tables.matrix_width)]
        parts = [data.edge_index, None if isinstance(data.x, Coded) else data.x, data.y]
        parts += [data.splits, ids, data.classes, inputs, data.rates, data.edge_weight, data.values]
        parts += [data.held_out if config.reader > 1 else None, *data.earlier.values()]
        parts += data.summaries
    for buffer in _content(parts):
        checksum = zlib.crc32(buffer, checksum)
    return checksum


def write(config: Config, grid: list[Config], content: dict[str, Any]) -> None:
    """In types that `torch.load` opens without running code, and for any working directory."""
    options = {name: getattr(config, name) for name in config.given - {"out", "resume"}}
    options |= {"data_dir": config.data_dir} | ({"dataset": f} if (f := config.array_file) else {})
    for name, value in options.items():
        if isinstance(value, Path):
            options[name] = str(value.expanduser().absolute())
        elif name in names(Files):
            options[name] = _IN_MEMORY
    head = {"format": FORMAT_VERSION, "command": config.command, "reader": config.reader}
    head |= {"options": options, "grid": [c.part(Settings) for c in grid], "ranks": ranks.count()}
    with replacing(config.out / NAME) as file:
        torch.save(head | content, file)


def read(folder: Path) -> dict[str, Any]:
    content = read_saved(folder / NAME, "checkpoint", "training", FORMAT_VERSION)
    migrate_checkpoint(content)
    return content


def refuse_changes(config: Config, saved: Config, options: set[str] | frozenset[str]) -> None:
    if saved.command != config.command:
        raise ValueError(f"{config.out} was started by `dropmessage {saved.command}`")
    for name in sorted(options - MAY_CHANGE - ({"dataset"} if config.array_file else set())):
        value, now = getattr(saved, name), getattr(config, name)
        if now != (tuple(value) if isinstance(value, list) else value):
            before = f"with {flag(name)} {value}" if value else f"without this {flag(name)}"
            raise ValueError(f"{config.out} was started {before}, and --resume cannot change that")


def resumed_config(config: Config, content: dict[str, Any]) -> Config:
    """The saved one, with the paths that are given now."""
    if (count := content["ranks"]) != ranks.count():
        raise ValueError(f"{config.out} was started on {count} rank(s), not {ranks.count()}")
    for name in names(Files):
        if content["options"].get(name) == _IN_MEMORY and name not in config.given:
            raise ValueError(f"{config.out} was started on {name} in memory; pass them again")
    saved = Config.of(content["command"], **content["options"])
    settings = content["grid"][0] | {"device": saved.device}
    refuse_changes(config, replace(saved, **settings), config.given)
    now = {name: getattr(config, name) for name in config.given | {"out"}}
    return replace(
        saved, **now, reader=content["reader"], given=saved.given | (config.given & MAY_CHANGE)
    )
