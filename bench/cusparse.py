"""cuSPARSE's sparse x dense product with a chosen algorithm. torch's `A @ x` offers no choice."""

import ctypes
import functools
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

# The constants of cusparse.h and library_types.h. The other COO algorithms are for columns.
ALGORITHMS = {"CSR_ALG1": 4, "CSR_ALG2": 6, "CSR_ALG3": 12, "COO_ALG4": 5}
_TYPES = {torch.float32: 0, torch.bfloat16: 14}
_AS_IT_IS, _FROM_ZERO, _INT32, _ROW_MAJOR, _NOT_SUPPORTED = 0, 0, 2, 2, 10


class Cusparse:
    """A handle on the default stream of the current device."""

    def __init__(self, path: str) -> None:
        self._dll = ctypes.CDLL(path)
        self._dll.cusparseGetErrorString.restype = ctypes.c_char_p
        self.handle = self.create("")

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._dll, f"cusparse{name}")(*arguments):
            error = NotImplementedError if status == _NOT_SUPPORTED else RuntimeError
            raise error(f"cusparse{name}: {self._dll.cusparseGetErrorString(status).decode()}")

    def create(self, kind: str, *arguments: Any) -> c_void_p:
        self.call(f"Create{kind}", byref(created := c_void_p()), *arguments)
        return created


@functools.cache
def torchs_cusparse() -> Cusparse:
    """A look-up through torch's extension module finds the copy that torch has loaded."""
    return Cusparse(torch._C.__file__)


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


class Product:
    """`matrix @ x` for a square CSR matrix and any contiguous x like `like`, summed in float32.

    Descriptors, workspace and preprocessing are done once, so that a call only allocates its result
    and launches. NotImplementedError means that the algorithm does not take such arguments.
    """

    def __init__(self, library: Cusparse, algorithm: str, matrix: Tensor, like: Tensor) -> None:
        self._library, dtype = library, _TYPES[like.dtype]
        rows, columns = matrix.crow_indices().int(), matrix.col_indices().int()
        nodes, width, edges = map(c_int64, (*like.shape, len(columns)))
        if algorithm.startswith("COO"):
            kind, index_types, rows = "Coo", [_INT32], torch.repeat_interleave(rows.diff())
        else:
            kind, index_types = "Csr", [_INT32, _INT32]
        self._arrays = rows, columns, matrix.values().to(like.dtype)  # cuSPARSE copies nothing
        sparse = library.create(
            kind, nodes, nodes, edges, *map(_address, self._arrays), *index_types, _FROM_ZERO, dtype
        )
        out = torch.empty_like(like)
        self._x, self._out = (
            library.create("DnMat", nodes, width, width, _address(dense), dtype, _ROW_MAJOR)
            for dense in (like, out)
        )
        problem = (
            *(library.handle, _AS_IT_IS, _AS_IT_IS, byref(c_float(1)), sparse, self._x),
            *(byref(c_float(0)), self._out, _TYPES[torch.float32], ALGORITHMS[algorithm]),
        )
        library.call("SpMM_bufferSize", *problem, byref(size := c_size_t()))
        self._workspace = like.new_empty(size.value, dtype=torch.uint8)
        self._arguments = (*problem, _address(self._workspace))
        library.call("SpMM_preprocess", *self._arguments)

    def __call__(self, x: Tensor) -> Tensor:
        out, call = torch.empty_like(x), self._library.call
        call("DnMatSetValues", self._x, _address(x))
        call("DnMatSetValues", self._out, _address(out))
        call("SpMM", *self._arguments)
        return out
