"""drop_message of a sparse x, on the CPU.

The sum of `weight * keep * scale * value * y[target]` over all edges and non-zeros is linear in
each of `value`, `weight` and `y`. The primitive is its derivative by one of the three, given the
other two: by `y` the output, by the others their gradients. So its derivatives are itself again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import resolve, select
from ..backends.interface import Call, Messages, Nonzeros, real_dtype
from ..backends.native import Cpu
from ..graph.inputs import check_ptr, check_shape
from ..graph.planner import expand_rows
from ..library import empty
from ..torch_internals import coo_indices, never_compiled, sparse_values
from .arguments import check_sparse_features
from .dispatch import run
from .primitive import Gradients, Primitive, add_up, primitive

_FACTORS = ("values", "dots", "rows")  # the derivatives by value, weight and y


def _check_indices(indices: Tensor, name: str, count: int) -> None:
    if indices.numel():
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= count:
            wrong = lowest if lowest < 0 else highest
            raise IndexError(f"the sparse x has the {name} {wrong}, but only {count} {name}s")


def _check_compressed(ptr: Tensor, lines: int, count: int) -> None:
    check_shape(ptr, "the sparse x's compressed indices", (lines + 1,))
    check_ptr(ptr, "the sparse x's compressed indices", count)


def cpu_backend(call: Call, device: torch.device) -> Cpu:
    backend = select(call.backend, device) if device.type == "cpu" else None
    if not isinstance(backend, Cpu):
        raise NotImplementedError(
            f"only the cpu back end takes a sparse x, but this one is on device {device} with "
            f"backend={call.backend!r}; pass x.to_dense()"
        )
    return backend


@primitive("sparse_messages")
class SparseMessages(Primitive):
    """Takes value, weight and y, of which the one that `to` asks for is None, and x's structure."""

    @staticmethod
    def launch(*inputs: Any) -> Tensor:
        value, weight, y, ptr, column, width, mean, to, call = inputs
        like, plan = y if value is None else value, call.plan
        backend, columns = cpu_backend(call, like.device), like.new_empty((0, width))
        m = Messages(call, columns, weight, transposed=to == "values", mean=mean, gathered=False)
        ptr = m.checked("x's ptr", ptr, (m.direction.sources + 1,), torch.int64)
        column = m.checked("x's columns", column, (column.numel(),), torch.int32)
        _check_compressed(ptr, m.direction.sources, len(column))
        _check_indices(column, "column", width)

        shapes = {"values": column.shape, "dots": (m.positions,), "rows": (plan.targets, width)}
        out = empty(like, shapes[to], m.real)
        value = out if to == "values" else m.checked("x", value, column.shape, m.real)
        y = None if to == "rows" else m.checked("y", y, (m.direction.targets, width), m.real)
        if out.numel():
            x = Nonzeros(ptr, column, value, width)
            backend.sparse(m, to, (x, y, out.zero_() if to == "dots" else out))
        return out

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        SparseMessages.save(ctx, inputs, None)
        return SparseMessages.launch(*inputs)

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.width, ctx.mean, ctx.to, ctx.call = inputs[5:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *factors, ptr, column = ctx.saved_tensors
        factors[_FACTORS.index(ctx.to)] = grad

        def by(place: int) -> Tensor:
            options = (ptr, column, ctx.width, ctx.mean, _FACTORS[place], ctx.call)
            return run("sparse_messages", *factors[:place], None, *factors[place + 1 :], *options)

        return (*[by(i) if ctx.needs_input_grad[i] else None for i in range(3)], *[None] * 6)

    @staticmethod
    def tangent(inputs: Sequence[Any], output: Any, tangents: Gradients) -> Tensor | None:
        moved = [(i, tangent) for i, tangent in enumerate(tangents[:3]) if tangent is not None]
        return add_up(*[run("sparse_messages", *inputs[:i], t, *inputs[i + 1 :]) for i, t in moved])


def _rows_and_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of a COO or CSC matrix's values."""
    if x.layout == torch.sparse_coo:
        return coo_indices(x)[0], coo_indices(x)[1]
    ptr, row = x.ccol_indices(), x.row_indices()
    _check_compressed(ptr, x.shape[1], len(row))
    return row, expand_rows(ptr, len(row))


def read_nonzeros(x: Tensor) -> Nonzeros:
    """With differentiable values. torch itself does not check a sparse tensor's indices."""
    if x.requires_grad and not (x.layout == torch.sparse_coo and x.is_coalesced()):
        read_nonzeros(x.detach())
        x = x.to_sparse_coo().coalesce()  # any other's values() lose their second derivative
    value = sparse_values(x)
    if x.layout == torch.sparse_csr:
        ptr, column = x.crow_indices().long(), x.col_indices()
        _check_compressed(ptr, x.shape[0], len(column))
    else:
        row, column = _rows_and_columns(x)
        _check_indices(row, "row", x.shape[0])
        if (row[1:] < row[:-1]).any():
            row, order = row.sort(stable=True)
            column, value = column[order], value[order]
        ptr = torch.searchsorted(row.contiguous(), torch.arange(x.shape[0] + 1, dtype=row.dtype))
    _check_indices(column, "column", x.shape[1])
    return Nonzeros(ptr.detach(), column.detach().int(), value.to(real_dtype(x.dtype)), x.shape[1])


@never_compiled
def reduce_sparse(call: Call, x: Tensor, weight: Tensor | None, reduce: str) -> Tensor:
    """`reduce_messages` of a sparse x."""
    check_sparse_features(x)
    if reduce not in ("sum", "mean"):
        raise NotImplementedError(f"reduce={reduce!r} needs a dense x; pass x.to_dense()")
    if x.is_cpu and resolve(call.backend, x.device) == "reference":
        read_nonzeros(x)  # to_dense() would follow any index
        options = (1.0, 0.0, reduce == "mean", False, call)
        return run("gather_reduce", x.to_dense(), weight, None, None, *options)
    cpu_backend(call, x.device)
    ptr, column, value, width = read_nonzeros(x)
    structure = (ptr, column, width, reduce == "mean", "rows", call)
    return run("sparse_messages", value, weight, None, *structure).to(x.dtype)
