"""A layer's `message_and_aggregate`, with our kernel in the place of its sparse products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends.interface import REAL, Call
from ..graph.inputs import is_torch_sparse
from ..ops.arguments import read_graph
from ..ops.message import read_weight, reduce_messages
from .context import Rows

_PRODUCTS = ("_sparse_mm", "mm", "spmm", "matmul", "__matmul__")
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_REDUCTIONS = {"amax": "max", "amin": "min"}
# torch_sparse's ops, and where each has the matrix's ptr. Columns and values follow; x is last.
_TORCH_SPARSE = {"spmm_sum": 1, "spmm_mean": 1, "spmm_min": 0, "spmm_max": 0}


class _Products(TorchFunctionMode):
    def __init__(self, layer: Any, rows: Rows) -> None:
        super().__init__()
        self.layer, self.mask, self.count = layer, rows.mask, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _TORCH_SPARSE and args[-1].dtype in REAL:
            ptr, index, values = args[_TORCH_SPARSE[name] :][:3]
            values = args[-1].new_ones(len(index)) if values is None else values
            shape, reduce = (len(ptr) - 1, args[-1].shape[-2]), name.removeprefix("spmm_")
            out = self._multiply(
                torch.sparse_csr_tensor(ptr, index, values, shape), args[-1], reduce
            )
            return (out, None) if reduce in ("min", "max") else out
        if name in _PRODUCTS and len(args) > 1 and self._takes(*args[:2]) and "out" not in kwargs:
            reduce = args[2] if len(args) > 2 else kwargs.get("reduce", "sum")
            return self._multiply(args[0], args[1], _REDUCTIONS.get(reduce, reduce))
        return func(*args, **kwargs)

    @staticmethod
    def _takes(matrix: Any, x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and is_torch_sparse(matrix)
            and (matrix.layout in _LAYOUTS and matrix.dim() == 2)
            and (x.layout == torch.strided and x.dim() >= 2 and x.dtype in REAL)
        )

    def _multiply(self, matrix: Tensor, x: Tensor, reduce: str) -> Tensor:
        by_node = x.movedim(-2, 0)
        if matrix.layout == torch.sparse_coo:
            matrix = matrix.coalesce()
        plan, values = read_graph(matrix, None, rows := by_node.flatten(1), self.layer.backend)
        assert values is not None
        values = values if values.is_floating_point() else values.to(x.dtype)
        weight = read_weight(values, "the sparse graph's values", rows, plan.positions)
        out = reduce_messages(Call(plan, self.mask, self.layer.backend), rows, weight, reduce)
        self.layer._note_fused(plan.positions, rows)
        self.count += 1
        return out.view(plan.targets, *by_node.shape[1:]).movedim(0, -2)


@torch._disable_dynamo  # it cannot trace a sparse tensor
def with_fused_products(layer: Any, run: Callable[[], Tensor], rows: Rows) -> Tensor:
    """Every product gets the same mask: together they stand for one message matrix."""
    with _Products(layer, rows) as products:
        out = run()
    if products.count == 0 and layer._drops() and out.numel() and out.any():
        raise NotImplementedError(
            f"{type(layer).__name__}.message_and_aggregate multiplies no sparse matrix with dense "
            "features, so its messages cannot be dropped; pass it an edge_index"
        )
    return out
