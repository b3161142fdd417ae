"""Writing files: checked before the work starts, never over a user's, and whole or not at all."""

import contextlib
import fcntl
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

_PARTIAL = f".{'[0-9a-f]' * 32}.partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write to. It takes the place of `path` only once it is complete and on the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides the first behind the second
        if not isinstance(
            cause := error if isinstance(error, OSError) else error.__context__, OSError
        ):
            raise
        raise OSError(f"{path} could not be written: {cause.strerror or cause}") from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """For this command alone. The lock ends with the process, however that ends."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another command is training into {folder}") from None
        yield
    finally:
        os.close(handle)


def clear_partial_files(folder: Path) -> None:
    """Those of a command that was killed."""
    for path in folder.glob(_PARTIAL):
        path.unlink()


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
