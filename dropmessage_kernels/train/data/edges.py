"""Sorting and merging edges, in little more memory than they take.

An edge is packed into one int64, so that NumPy sorts it in place, with vector instructions.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config import Config

Edges = tuple[Tensor, Tensor | None]  # edge_index and weights
BLOCK = 1 << 22
"""So many edges are worked on at once, which bounds the temporaries."""
_KEYS_A_THREAD = 1 << 20
_MOST_THREADS = 4  # each one more costs a pass over the keys


class Period(NamedTuple):
    """What some rows of the edges show."""

    edge_index: Tensor
    weight: Tensor | None
    summaries: list[np.ndarray]  # each with a value for each node


def pack(major: np.ndarray, minor: np.ndarray, out: np.ndarray) -> None:
    np.left_shift(major, 32, out=out, dtype=np.int64)
    out |= minor


def sort(keys: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """May reorder `keys` in place."""
    if weight is None:
        threads = min(torch.get_num_threads(), _MOST_THREADS, len(keys) // _KEYS_A_THREAD + 1)
        cuts = [len(keys) * part // threads for part in range(1, threads)]
        for start, cut in itertools.pairwise([0, *cuts]):  # one at a time, NumPy vectorises it
            keys[start:].partition(cut - start)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.ndarray.sort, np.split(keys, cuts)))
        return keys, None
    order = keys.argsort(kind="stable")
    return keys[order], weight[order]


def distinct_edges(
    ends: np.ndarray, weight: np.ndarray | None, directed: bool, dtype: Any = np.int64
) -> Edges:
    """Each pair once, sorted by source, with the sum of its weights. Undirected: both ways.

    Example:
        >>> distinct_edges(np.array([[0, 1, 1], [1, 0, 1]]), np.array([1.0, 2.0, 5.0]), False)
        (tensor([[0, 1, 1],
                [1, 0, 1]]), tensor([3., 3., 5.]))
    """
    count = ends.shape[1]
    keys = np.empty(count if directed else 2 * count, np.int64)
    pack(ends[0], ends[1], keys[:count])
    if not directed:
        pack(ends[1], ends[0], keys[count:])
        if weight is not None:  # a self-loop is its own reverse
            weight = np.concatenate([weight, weight * (ends[0] != ends[1])])
    keys, weight = sort(keys, weight)
    first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    edge_index, done = np.empty((2, np.count_nonzero(first)), dtype), 0
    for start in range(0, len(keys), BLOCK):
        block = keys[start : start + BLOCK][first[start : start + BLOCK]]
        edge_index[0, done : done + len(block)] = block >> 32
        edge_index[1, done : done + len(block)] = block & (2**32 - 1)
        done += len(block)
    if weight is None:
        return torch.from_numpy(edge_index), None
    summed = np.add.reduceat(weight, np.flatnonzero(first))
    return torch.from_numpy(edge_index), torch.from_numpy(summed).float()


def edges_as_read(ends: np.ndarray, weight: np.ndarray | None, config: Config) -> Edges:
    """The edges of a file. Only directed ones without weights keep their order and repeats."""
    # Whole-graph training goes through PyG's tools, which need int64.
    is_whole = config.command != "predict" and not config.given & {"batch_size", "fanout"}
    dtype = np.int64 if is_whole else np.int32
    if config.directed and weight is None:
        return torch.from_numpy(np.ascontiguousarray(ends, dtype)), None
    return distinct_edges(ends, weight, config.directed, dtype)
