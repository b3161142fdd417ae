"""A layer's `message_and_aggregate`, with our kernel in the place of its sparse products."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric import EdgeIndex

from ..backends.interface import REAL, Call
from ..graph.inputs import is_torch_sparse
from ..lazy.functions import describe
from ..mask import Mask
from ..ops.arguments import read_graph
from ..ops.message import read_weight
from ..torch_internals import autograd_context, never_compiled
from .context import context
from .hop import Hop, send

_PRODUCTS = ("sparse.mm", "mm", "spmm", "matmul", "__matmul__")
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_REDUCTIONS = {"amax": "max", "amin": "min", "add": "sum"}
# torch_sparse's ops, and where each has the matrix's ptr. Columns and values follow; x is last.
_TORCH_SPARSE = {
    f"torch_sparse::spmm_{how}": int(how in ("sum", "mean"))
    for how in ("sum", "mean", "min", "max")
}


class _Products(TorchFunctionMode):
    def __init__(self, layer: Any, mask: Mask) -> None:
        super().__init__()
        self.layer, self.mask, self.count, self._context = layer, mask, 0, autograd_context()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = describe(func).name, kwargs or {}
        if autograd_context() != self._context:  # an autograd.Function's backward knows no mask
            return func(*args, **kwargs)
        if name in _TORCH_SPARSE and args[-1].dtype in REAL:
            ptr, index, values = args[_TORCH_SPARSE[name] :][:3]
            values = args[-1].new_ones(len(index)) if values is None else values
            shape, reduce = (len(ptr) - 1, args[-1].shape[-2]), name.rpartition("_")[2]
            out = self._multiply(
                torch.sparse_csr_tensor(ptr, index, values, shape), args[-1], reduce
            )
            return (out, None) if reduce in ("min", "max") else out
        if name in _PRODUCTS and len(args) > 1 and self._takes(*args[:2]) and "out" not in kwargs:
            reduce = args[2] if len(args) > 2 else kwargs.get("reduce", "sum")
            return self._multiply(args[0], args[1], reduce)
        return func(*args, **kwargs)

    @staticmethod
    def _takes(matrix: Any, x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and is_torch_sparse(matrix)
            and (matrix.layout in _LAYOUTS and matrix.dim() == 2)
            and (x.layout == torch.strided and x.dim() >= 2 and x.dtype in REAL)
        )

    def _multiply(
        self, matrix: Any, x: Tensor, reduce: str, weight: Any = None, size: Any = None
    ) -> Tensor:
        by_node = x.movedim(-2, 0)
        if matrix.layout == torch.sparse_coo:
            matrix = matrix.coalesce()
        plan, values = read_graph(matrix, size, rows := by_node.flatten(1), self.layer.backend)
        if (weight := weight if values is None else values) is not None:
            weight = weight if weight.is_floating_point() else weight.to(x.dtype)
            weight = read_weight(weight, "the sparse graph's values", rows, plan.positions)
        call = Call(plan, self.mask, self.layer.backend)
        out = send(Hop(self.layer, call, _REDUCTIONS.get(reduce, reduce), weight), rows)
        self.count += 1
        return out.view(plan.targets, *by_node.shape[1:]).movedim(0, -2)

    def matmul(
        self,
        graph: EdgeIndex,
        other: Tensor,
        input_value: Tensor | None = None,
        other_value: None = None,
        reduce: str = "sum",
        transpose: bool = False,
    ) -> Tensor:
        """EdgeIndex's method, which has an autograd.Function of its own."""
        size = (other.shape[-2], graph.get_sparse_size(int(transpose)))
        edge_index = graph.as_tensor() if transpose else graph.as_tensor().flip(0)
        return self._multiply(edge_index, other, reduce, input_value, size)


@never_compiled  # Dynamo cannot trace a sparse tensor
def with_fused_products(layer: Any, mask: Mask, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Every product gets the same mask: together they stand for one message matrix."""
    products, graph = _Products(layer, mask), args[0]
    if isinstance(graph, EdgeIndex) and mask.seed is not None:
        graph = graph.clone()
        graph.matmul = functools.partial(products.matmul, args[0])
    if context.log is not None:
        context.log.multiplying.add(layer)
    with products:
        out = layer.message_and_aggregate(graph, *args[1:], **kwargs)
    if products.count == 0 and mask.seed is not None and out.numel() and out.any():
        raise NotImplementedError(
            f"{type(layer).__name__}.message_and_aggregate multiplies no sparse matrix with dense "
            "features, so its messages cannot be dropped; pass it an edge_index"
        )
    return out
