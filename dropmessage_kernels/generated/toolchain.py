"""Compiles C++ with the system's compiler, and keeps the result in a cache of the user's own."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from ..library import UnavailableError

CACHE_VARIABLE = "DROPMESSAGE_CACHE"
_HEADERS = ("vectors.h", "template.h")
_FLAGS = (
    "-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-pipe", "-w", "-fwrapv",
    "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing",
    "-fno-exceptions", "-fno-rtti",
)  # fmt: skip


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    flags: tuple[str, ...]
    letter: str  # of its vector functions, in x86-64's ABI

    def vector_function(self, name: str, dtype: torch.dtype, arity: int) -> str | None:
        """Its symbol in glibc's libmvec, if that has it."""
        symbol = f"_ZGV{self.letter}N{self.vector_bytes // dtype.itemsize}{'v' * arity}_{name}"
        return symbol if hasattr(_vector_library(), symbol) else None


_AVX512 = ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")
TARGETS = {
    "baseline": Target(16, 16, (), "b"),
    "avx2": Target(32, 16, ("-mavx2", "-mfma"), "d"),
    "avx512": Target(64, 32, (*_AVX512, "-mfma"), "e"),
}


@functools.cache
def _vector_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libmvec.so.1")
    except OSError:
        return None


def find_compiler() -> list[str]:
    given = shlex.split(os.environ.get("CXX", ""))
    for command in [given] if given else (["g++"], ["c++"], ["clang++"]):
        if shutil.which(command[0]):
            return command
    named = f"CXX names {given[0]}, which was not found" if given else "install g++, or set CXX"
    raise UnavailableError(f"there is no C++ compiler ({named})")


def _is_own(path: Path) -> bool:
    """Whether only this user, or root, can have put it there. What it holds will be run."""
    status = path.stat()
    return status.st_uid in (os.getuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _cache() -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get(CACHE_VARIABLE) or Path(home, "dropmessage-kernels")).absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder if _is_own(folder) else None
    except OSError:
        return None


def _open(path: Path) -> ctypes.CDLL | None:
    """A cached library ends in its own digest, since loading a cut one could crash."""
    try:
        content, size = path.read_bytes(), hashlib.sha256().digest_size
        is_whole = hashlib.sha256(content[:-size]).digest() == content[-size:]
        return ctypes.CDLL(str(path)) if is_whole and _is_own(path) else None
    except OSError:
        return None


def _keep(content: bytes, path: Path) -> None:
    """Other processes see all of it or nothing. A cache that takes no file is only read."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            own = Path(folder, path.name)
            own.write_bytes(content + hashlib.sha256(content).digest())
            own.chmod(0o755)
            own.replace(path)
    except OSError:
        pass


def _compile(text: str, flags: tuple[str, ...], path: Path) -> None:
    command = [*find_compiler(), *flags, "-o", str(path), "-x", "c++", "-", "-lm"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise UnavailableError(
            f"{command[0]} failed: {errors[0] if errors else done.stderr.strip()}"
        )


def whole_text(source: str, target: Target) -> str:
    sizes = f"constexpr int kVectorBytes = {target.vector_bytes}, kRegisters = {target.registers};"
    headers = [Path(__file__).with_name(name).read_text("utf-8") for name in _HEADERS]
    return "\n".join([sizes, *headers, source])


@functools.cache
def library_of(source: str, target: Target) -> ctypes.CDLL:
    text, flags = whole_text(source, target), (*_FLAGS, *target.flags)
    name = hashlib.sha256(repr((text, flags, platform.machine())).encode()).hexdigest() + ".so"
    cache = _cache()
    if library := cache and _open(cache / name):
        return library
    try:
        with tempfile.TemporaryDirectory() as folder:
            _compile(text, flags, built := Path(folder, name))
            if cache is not None:
                _keep(built.read_bytes(), cache / name)
            return (cache and _open(cache / name)) or ctypes.CDLL(str(built))
    except OSError as error:
        raise UnavailableError(f"a compiled kernel does not load: {error}") from error
