"""Loads the native libraries and calls them. csrc/dropmessage.h defines their structs."""

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ISAS = ("baseline", "avx2", "avx512")
ISA_VARIABLE = "DROPMESSAGE_ISA"

Field = Tensor | int | float | None
"""One field of a C struct: a tensor stands for its address, and None for null."""

_CODES = {float: "d", type(None): "?7x"}  # None packs as false, padded to a null pointer
_HUGE_PAGE_BYTES = 2 << 20


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why."""


class Library:
    """A shared library whose functions take two structs and return an error message or null."""

    def __init__(self, name: str, remedy: str) -> None:
        path = Path(__file__).with_name(f"libdropmessage_{name}.so")
        if not path.exists():
            raise UnavailableError(f"{path.name} was not built; {remedy} and reinstall")
        try:
            self.dll = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"{path.name} does not load: {error}") from error

    def call(self, name: str, problem: Sequence[Field], launch: Sequence[Field]) -> None:
        function = getattr(self.dll, name)
        function.restype = ctypes.c_char_p
        fields: list[Any] = [*problem, *launch]
        layout, tensors = _layout(tuple(map(type, fields)))
        for place in tensors:
            fields[place] = fields[place].data_ptr()
        packed = layout.pack(*fields)
        if error := function(packed, packed[8 * len(problem) :]):
            raise RuntimeError(f"{name} failed: {error.decode()}")


@functools.cache
def _layout(types: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
    """How to pack fields of these types, and the places of the tensors among them."""
    codes = [_CODES.get(kind, "q") for kind in types]
    tensors = [place for place, kind in enumerate(types) if issubclass(kind, Tensor)]
    return struct.Struct("".join(codes)), tensors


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
            parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        except AttributeError as error:
            raise UnavailableError("this build of torch has no OpenMP runtime") from error
        self._parallel = ctypes.cast(parallel, ctypes.c_void_p).value

    def run(self, name: str, problem: Sequence[Field]) -> None:
        self.call(name, problem, (self._parallel, torch.get_num_threads(), ISAS.index(self.isa)))


@functools.cache
def _load_cpu_library() -> CpuLibrary | str:
    try:
        return CpuLibrary(os.environ.get(ISA_VARIABLE))
    except UnavailableError as error:
        return str(error)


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
