"""Node features that are mostly zero, such as bags of words.

The paper's layers mask their input. Its sums stay sparse here, up to the linear map behind them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...backends.interface import Call, Messages, Nonzeros, real_dtype
from ...graph import Graph
from ...graph.planner import expand_rows
from ...graph.topology import check_count
from ...ops import drop_message, drop_rows
from ...ops.sparse import cpu_backend, read_nonzeros

# Beyond these shares of non-zeros, the dense matrix is faster: as the input, in a further hop, and
# in the product of a hop's sums.
MAX_DENSITY = 0.05
MAX_SENT_DENSITY = 0.08
MAX_PRODUCT_DENSITY = 0.2


class SparseFeatures(NamedTuple):
    """As a graph from columns to nodes, a linear map of them is one gather-reduce."""

    dense: Tensor
    nonzeros: Graph
    node: Tensor  # of each non-zero
    by_row: Nonzeros | None  # on the CPU
    factor: Tensor | None = None  # of each non-zero, after dropping; the matrices do not have it

    def times(self, weight: Tensor, backend: str) -> Tensor:
        """x @ weight.T"""
        return drop_message(weight.t(), self.nonzeros, self.factor, p=0.0, backend=backend)

    def dropped(self, p: Any, whole_rows: bool, backend: str) -> "SparseFeatures":
        ones = torch.ones(len(self.dense if whole_rows else self.node), device=self.node.device)
        factor = drop_rows(ones, p, mode="edge" if whole_rows else "message", backend=backend)
        return self._replace(factor=factor[self.node] if whole_rows else factor)


def sparse_if_it_pays(x: Tensor) -> Tensor | SparseFeatures:
    if x.count_nonzero() > MAX_DENSITY * x.numel():
        return x
    node, column = indices = x.nonzero().t()
    value = x[node, column]
    graph = Graph(torch.stack([column, node]), (x.shape[1], len(x)), edge_weight=value)
    matrix = torch.sparse_coo_tensor(indices, value, x.shape, check_invariants=False)
    return SparseFeatures(x, graph, node, read_nonzeros(matrix) if x.is_cpu else None)


def density(x: Nonzeros) -> float:
    return len(x.value) / max((len(x.ptr) - 1) * x.width, 1)


def _messages(call: Call, x: Nonzeros, weight: Tensor | None) -> Messages:
    heads = 1 if weight is None or weight.dim() == 1 else weight.shape[1]
    columns = x.value.new_empty((0, heads, x.width))
    m = Messages(call, columns, weight, by_head=True, gathered=False)
    m.checked("x", x.ptr, (m.direction.sources + 1,), torch.int64)
    return m


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        weight, call, x, gain, start, start_gain = inputs
        m = _messages(call, x, weight)
        pairs = torch.cat([x.ptr[:1], x.ptr.diff().index_select(0, m.csr.index).cumsum(0)])
        most = pairs.index_select(0, m.csr.ptr).diff() * m.heads
        most = most if start is None else most + start.ptr.diff()
        room = torch.cat([x.ptr[:1], most.clamp(max=m.width).cumsum(0)])
        size = int(room[-1])  # only the pages that the kernel writes to become real
        ptr, column, value = (
            torch.zeros_like(room),
            x.column.new_empty(size),
            x.value.new_empty(size),
        )
        matrices = (x, start, Nonzeros(ptr, column, value, m.width))
        cpu_backend(call, m.device).sparse(m, "rows", matrices, room, gain, start_gain)
        column, value = column[: ptr[-1]], value[: ptr[-1]]
        ctx.call, ctx.x, ctx.gain = call, x, gain
        ctx.save_for_backward(weight, ptr, column)
        ctx.mark_non_differentiable(ptr, column)
        ctx.set_materialize_grads(False)
        return ptr, column, value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _ptr: None, _column: None, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, ptr, column = ctx.saved_tensors
        m, out = _messages(ctx.call, ctx.x, weight), weight.new_zeros(weight.shape)
        matrices = (ctx.x, Nonzeros(ptr, column, grad.contiguous(), m.width), out)
        cpu_backend(ctx.call, m.device).sparse(m, "dots", matrices, gain=ctx.gain)
        return out, *[None] * 5


def send(
    call: Call,
    x: Nonzeros,
    weight: Tensor | None,
    gain: float = 1.0,
    start: Nonzeros | None = None,
    start_gain: float = 0.0,
) -> Nonzeros:
    """gain * each target's sum of messages + start_gain * start, as far as the mask has kept any.

    With `[positions, heads]` weights each head sends `x`, and their sums stand side by side. Only
    the weights have a gradient.
    """
    heads = 1 if weight is None or weight.dim() == 1 else weight.shape[1]
    weight = None if weight is None else weight.to(real_dtype(x.value.dtype))
    ptr, column, value = _Send.apply(weight, call, x, gain, start, start_gain)
    return Nonzeros(ptr, column, value, heads * x.width)


def to_dense(x: Nonzeros) -> Tensor:
    rows = len(x.ptr) - 1
    place = expand_rows(x.ptr, len(x.value)).long() * x.width + x.column
    return x.value.new_zeros(rows * x.width).scatter_(0, place, x.value).view(rows, x.width)


def times(x: Nonzeros, weight: Tensor, backend: str) -> Tensor:
    """x @ weight.T"""
    if density(x) > MAX_PRODUCT_DENSITY:
        return torch.nn.functional.linear(to_dense(x), weight)
    check_count(len(x.value), "edges")
    graph = Graph.from_csr(x.ptr.int(), x.column, (x.width, len(x.ptr) - 1))
    return drop_message(weight.t(), graph, x.value, p=0.0, backend=backend)
