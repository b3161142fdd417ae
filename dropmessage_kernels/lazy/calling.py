"""Chooses how a message function is followed."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..ops.tiles import tile_bytes
from ..torch_internals import is_traced, is_transformed
from .eager import Eager
from .ends import Ends
from .session import Session
from .traced import Traced

SMALL_EDGES = 4096
SMALL_BYTES = 1 << 20
"""Up to both of these on a CPU, following a function takes longer than building its one tile."""


def row_bytes(values: Iterable[Any], dim: int) -> int:
    """Of the widest among tensors and pairs of them, whose rows lie along `dim`."""
    widest = 1
    for value in values:
        for tensor in value if type(value) in (tuple, list) else (value,):
            if isinstance(tensor, Tensor) and tensor.dim() and tensor.layout == torch.strided:
                shape, axis = tensor.shape, dim % tensor.dim()
                row = shape[:axis].numel() * shape[axis + 1 :].numel()
                widest = max(widest, row * tensor.itemsize)
    return widest


def is_small(edge_index: Tensor, values: Iterable[Any], dim: int) -> bool:
    """`values` are what the function gets rows of."""
    if is_traced() or not edge_index.is_cpu or edge_index.layout != torch.strided:
        return False
    count, most = edge_index.shape[1], min(SMALL_BYTES, tile_bytes(edge_index.device))
    return count <= SMALL_EDGES and count * row_bytes(values, dim) <= most


def why_not_followed() -> str | None:
    return "torch.func is active" if is_transformed() else None


def open_session(ends: Ends) -> Session:
    return Traced(ends) if is_traced() else Eager(ends)


@torch.compiler.assume_constant_result
def warn(text: str) -> None:
    """Under the compiler, this warns while tracing and does not break the graph."""
    warnings.warn(text, RuntimeWarning, stacklevel=2)
