"""Reads the forms in which callers pass edges, and checks all that needs no look at the values."""

import operator
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import coo_indices, never_compiled, sparse_values
from .cache import expand_once
from .planner import expand_rows
from .topology import check_count

Pair = tuple[int, int]
Size = int | Pair | None
INDEX_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Adjacency(NamedTuple):
    edge_index: Tensor  # a plain tensor [2, E]
    values: Tensor | None  # a sparse matrix's
    size: tuple[int, int] | None  # sources and targets, if known


def check_tensor(
    tensor: Tensor, name: str, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        names = " or ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
        raise TypeError(f"{name} must have dtype {names}, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but must be on {device}")


def check_shape(tensor: Tensor, name: str, *shapes: tuple[int, ...]) -> None:
    for shape in shapes:
        if tensor.dim() == len(shape) and tensor.shape == shape:
            return
    expected = " or ".join([str(list(shape)) for shape in shapes])
    raise ValueError(f"{name} must have shape {expected}, got {list(tensor.shape)}")


def check_ids(ids: Tensor | None, name: str, count: int, device: torch.device) -> None:
    if ids is not None:
        check_tensor(ids, name, INDEX_DTYPES, device)
        check_shape(ids, name, (count,))


def read_count(count: Any, name: str) -> int:
    if not isinstance(count, (int, torch.SymInt)):
        if not hasattr(count, "__index__"):
            raise TypeError(f"{name} must be an integer, got {count!r}")
        count = operator.index(count)
    if count < 0:
        raise ValueError(f"{name} must not be negative, got {count}")
    check_count(count, f"nodes ({name})")
    return count


def read_size(size: Size, own: tuple[int, int] | None = None) -> tuple[int, int] | None:
    """`size` as a pair. It must agree with the size that the graph brings, if any."""
    if size is None:
        return own
    pair = size if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2:
        raise ValueError(f"size must be a node count or (sources, targets), got {size}")
    pair = (read_count(pair[0], "size"), read_count(pair[1], "size"))
    if own is not None and pair != own:
        raise ValueError(f"size={size} does not match the graph's {own} sources and targets")
    return pair


def _is_instance(value: object, module: str, name: str) -> bool:
    """isinstance for a class of an optional package, without importing that."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_torch_sparse(graph: object) -> bool:
    return isinstance(graph, Tensor) and graph.layout != torch.strided


def is_sparse_class(graph: object) -> bool:
    """torch_sparse's SparseTensor, which is no tensor."""
    return not isinstance(graph, Tensor) and hasattr(graph, "storage")


def is_sparse(graph: Any) -> bool:
    return graph.layout != torch.strided if isinstance(graph, Tensor) else is_sparse_class(graph)


def check_ptr(ptr: Tensor, name: str, edges: int) -> None:
    ends = ptr[[0, -1]].tolist()
    if ends != [0, edges]:
        raise ValueError(f"{name} must run from 0 to {edges}, got {ends[0]} to {ends[1]}")
    if len(falls := (ptr[1:] < ptr[:-1]).nonzero()):
        raise ValueError(f"{name} must not fall, but does after index {int(falls[0])}")


def _sparse_edges(major: Tensor, minor: Tensor, compressed: bool, by_target: bool) -> Tensor:
    def expand() -> Tensor:
        if compressed:
            check_ptr(major, "the sparse matrix's compressed indices", len(minor))
        ends = [minor, expand_rows(major, len(minor)) if compressed else major]
        return torch.stack(ends if by_target else ends[::-1])

    return expand_once(major.detach(), minor.detach(), (compressed, by_target), expand)


@never_compiled
def _read_sparse(adj_t: Any) -> Adjacency:
    if not isinstance(adj_t, Tensor):  # torch_sparse.SparseTensor
        ptr, index, values = adj_t.csr()
        size = (adj_t.size(1), adj_t.size(0))
        return Adjacency(_sparse_edges(ptr, index, True, True), values, size)
    if adj_t.sparse_dim() != 2 or adj_t.dim() != 2 + adj_t.dense_dim():
        raise ValueError(f"a sparse graph must be one matrix, got shape {list(adj_t.shape)}")
    if adj_t.layout == torch.sparse_csr:
        edge_index = _sparse_edges(adj_t.crow_indices(), adj_t.col_indices(), True, True)
    elif adj_t.layout == torch.sparse_csc:
        edge_index = _sparse_edges(adj_t.ccol_indices(), adj_t.row_indices(), True, False)
    elif adj_t.layout == torch.sparse_coo:
        if adj_t.requires_grad and not adj_t.is_coalesced():
            raise ValueError("a sparse COO graph that requires grad must be coalesced first")
        indices = coo_indices(adj_t)
        edge_index = _sparse_edges(indices[0], indices[1], False, True)
    else:
        raise TypeError(f"a sparse graph must be COO, CSR or CSC, got layout {adj_t.layout}")
    values = sparse_values(adj_t)
    # No longer a view of the matrix, which the compiler could not take as an input.
    values = values.clone() if values.requires_grad else values.detach()
    return Adjacency(edge_index, values, (adj_t.shape[1], adj_t.shape[0]))


def other_side(own: tuple[int | None, int | None], end: int, rows: int) -> int | None:
    """What an EdgeIndex of size `own` says of the side opposite `end`, whose features have `rows`.

    It infers a size from its largest indices when it fills its caches, and isolated nodes may come
    after those. A size that falls short of the features on both sides is such a guess.
    """
    this, other = own[end], own[1 - end]
    return None if other is None or (this is not None and max(this, other) < rows) else other


def _size_of_edge_index(graph: Any, default: Pair | None) -> Pair | None:
    sources, targets = own = graph.sparse_size()
    if default is not None:
        other = other_side(own, 0, default[0])
        return max(sources or 0, default[0]), default[1] if other is None else other
    if sources is None and targets is None:
        return None
    # Like PyG, take the graph for square, unless the unknown side's indices say otherwise.
    known, unknown = (targets, graph[0]) if sources is None else (sources, graph[1])
    guess = known if None not in own or not len(unknown) else max(known, int(unknown.max()) + 1)
    return guess if sources is None else sources, guess if targets is None else targets


def is_edge_index(graph: object) -> bool:
    return _is_instance(graph, "torch_geometric", "EdgeIndex")


def read_adjacency(graph: Any, size: Size, default: Pair | None = None) -> Adjacency:
    """Reads an edge_index, a PyG EdgeIndex or a sparse adj_t. `default` is the size that the
    features suggest."""
    values, own = None, None
    if is_sparse(graph):
        graph, values, own = _read_sparse(graph)
    elif type(graph) is not Tensor and is_edge_index(graph):
        graph, own = (
            graph.as_tensor(),
            _size_of_edge_index(graph, default) if size is None else None,
        )
    check_tensor(graph, "edge_index", INDEX_DTYPES)
    if graph.dim() != 2 or graph.shape[0] != 2:
        raise ValueError(f"edge_index must have shape [2, E], got {list(graph.shape)}")
    check_count(graph.shape[1], "edges")
    known = None if own is None else read_size(own)
    return Adjacency(graph, values, known if size is None else read_size(size, known))
