"""Loads the native libraries. abi.py has the layouts of their arguments."""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import abi
from .torch_internals import EXTENSION_FILE

ISAS = ("baseline", "avx2", "avx512")
ISA_VARIABLE = "DROPMESSAGE_ISA"

_HUGE_PAGE_BYTES = 2 << 20


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why."""


class Library:
    """A shared library whose functions take two structs and return an error message or null."""

    address: Callable[[Tensor], int] = staticmethod(Tensor.data_ptr)

    def __init__(self, name: str, remedy: str) -> None:
        path = Path(__file__).with_name(f"libdropmessage_{name}.so")
        if not path.exists():
            note = path.with_suffix(".txt")  # the build leaves its reason in the library's place
            reason = note.read_text("utf-8").strip() if note.exists() else f"{remedy} and reinstall"
            raise UnavailableError(f"{path.name} was not built: {reason}")
        try:
            self.dll = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"{path.name} does not load: {error}") from error
        self.functions: dict[str, Callable[[bytes, bytes], bytes | None]] = {}
        for short in abi.FUNCTIONS:
            if function := getattr(self.dll, f"dm_{name}_{short}", None):
                function.restype = ctypes.c_char_p
                self.functions[short] = function


def failure(name: str, error: bytes) -> RuntimeError:
    return RuntimeError(f"{name} failed: {error.decode()}")


class CpuLibrary(Library):
    """The CPU kernels of one instruction set, on torch's own thread pool."""

    def __init__(self, isa: str | None = None) -> None:
        super().__init__("cpu", "install a C++ compiler")
        self.isas = ISAS[: self.dll.dm_cpu_best_isa() + 1]
        self.isa = isa or self.isas[-1]
        if self.isa not in self.isas:
            raise ValueError(
                f"{ISA_VARIABLE}={isa!r}, but this processor runs only {', '.join(self.isas)}"
            )
        try:
            # A look-up through torch's extension module finds the runtime that torch has loaded.
            parallel = ctypes.CDLL(EXTENSION_FILE).GOMP_parallel
        except AttributeError as error:
            raise UnavailableError("this build of torch has no OpenMP runtime") from error
        self.parallel = ctypes.cast(parallel, ctypes.c_void_p).value
        self.isa_number = ISAS.index(self.isa)
        self.one_thread = abi.CPU.pack(self.parallel, 1, self.isa_number)

    def run(self, name: str, problem: bytes) -> None:
        launch = abi.CPU.pack(self.parallel, torch.get_num_threads(), self.isa_number)
        if error := self.functions[name](problem, launch):
            raise failure(name, error)


_loaded: dict[str, CpuLibrary | str] = {}


def _load_cpu_library() -> CpuLibrary | str:
    """Threads that start together get the same one, which `functools.cache` does not promise."""
    try:
        return _loaded.get("cpu") or _loaded.setdefault(
            "cpu", CpuLibrary(os.environ.get(ISA_VARIABLE))
        )
    except UnavailableError as error:
        return _loaded.setdefault("cpu", str(error))


def cpu_library() -> CpuLibrary:
    """The CPU library, or an UnavailableError."""
    library = _load_cpu_library()
    if isinstance(library, str):
        raise UnavailableError(library)
    return library


def cpu_library_for(tensor: Tensor) -> CpuLibrary | None:
    """The CPU library if it was built and can reach this tensor."""
    library = _load_cpu_library() if tensor.is_cpu else None
    return None if isinstance(library, str) else library


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on `like`'s device, in huge pages if it is a large one on the CPU."""
    tensor = like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=dtype)
    if tensor.nbytes >= 2 * _HUGE_PAGE_BYTES and (library := cpu_library_for(tensor)):
        library.dll.dm_cpu_advise_huge_pages(
            ctypes.c_void_p(tensor.data_ptr()), ctypes.c_int64(tensor.nbytes)
        )
    return tensor
