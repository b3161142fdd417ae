"""Choices that sizes decide, and that change no result: which graphs are worth following."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from ..ops.tiles import tile_bytes
from ..torch_internals import in_the_example, is_traced

SMALL_EDGES = 4096
SMALL_BYTES = 1 << 20
"""Up to both of these on a CPU, following a function takes longer than building its one tile."""


def holds(comparison: bool, if_unknown: bool = False) -> bool:
    """The compiler guards it, and compiles again when it changes. An exported program must take
    all sizes, so it keeps its example's answer."""
    if not torch.compiler.is_exporting():
        return guard_or_true(comparison) if if_unknown else guard_or_false(comparison)
    answer = in_the_example(comparison)
    return if_unknown if answer is None else answer


def row_bytes(values: Iterable[object], dim: int) -> int:
    """Of the widest among tensors and pairs of them, whose rows lie along `dim`."""
    widest = 1
    for value in values:
        for tensor in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(tensor, Tensor) and tensor.dim() and tensor.layout == torch.strided:
                shape, axis = tensor.shape, dim % tensor.dim()
                row = shape[:axis].numel() * shape[axis + 1 :].numel()
                widest = max(widest, row * tensor.itemsize)
    return widest


def fits_small(count: int, row: int, device: torch.device) -> bool:
    """For so many edges, with so many bytes each."""
    if is_traced() or device.type != "cpu":
        return False
    return count <= SMALL_EDGES and count * row <= min(SMALL_BYTES, tile_bytes(device))


def are_few(count: int, device: torch.device) -> bool:
    """For code that is written by hand, whose widest value is yet to come. One answer for all its
    values keeps them from being half built and half deferred."""
    return fits_small(count, SMALL_BYTES // SMALL_EDGES, device)


def is_small(edge_index: Tensor, values: Iterable[object], dim: int) -> bool:
    """`values` are what the function gets rows of."""
    if is_traced() or edge_index.layout != torch.strided or edge_index.shape[1] > SMALL_EDGES:
        return False
    return fits_small(edge_index.shape[1], row_bytes(values, dim), edge_index.device)
