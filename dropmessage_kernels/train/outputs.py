"""Writing files: checked before the work starts, never over a user's, and whole or not at all."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It takes the place of `path` only once it is complete and on the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def holds_our_results(path: Path) -> bool:
    """Also an empty file, such as `mktemp` makes, in which nothing can be lost."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size else None
    except ValueError:
        return False
    fields = set(content) if isinstance(content, dict) else set()
    ours = fields >= {"format", "version"} and bool(fields & {"runs", "chosen"})
    return ours or not path.stat().st_size


def claim(paths: list[tuple[str, Path]], inputs: Iterable[Any], ours: Iterable[Path] = ()) -> None:
    """Refuses paths that cannot be written without a loss, and makes the folders of the others.

    Args:
        paths: Each with the option that chose it.
        ours: The paths that may be replaced.
    """
    read = {path.resolve() for path in inputs if isinstance(path, Path)}
    taken: dict[Path, str] = {}
    for option, path in paths:
        if path.resolve() in read:
            raise FileExistsError(f"{path} is an input; choose another {option}")
        if os.path.lexists(path) and path not in ours:
            raise FileExistsError(f"{path} exists, and is not replaced; choose another {option}")
        for other, its_option in taken.items():
            if path.resolve().is_relative_to(other) or other.is_relative_to(path.resolve()):
                raise ValueError(f"{its_option} and {option} both need {path}")
        taken[path.resolve()] = option
    for option, path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise OSError(f"{option}: cannot write in {path.parent}: {error.strerror}") from error
