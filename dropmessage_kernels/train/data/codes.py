"""Dictionary encoding of many ids, in a time that grows with their number and no faster.

One hash table of a million texts misses the cache several times for each cell. So the cells are
dealt into buckets by their bytes' sum, and each bucket has a small table of its own.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

_OFFSETS = {pa.string(): np.int32, pa.large_string(): np.int64}
_BUCKETS = 64
_CELLS_AT_ONCE = 1 << 17


def _encoded(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    if not len(cells):
        return np.empty(0, np.int32), pa.array([], cells.type)
    chunks = cells.dictionary_encode(null_encoding="encode").chunks
    return np.concatenate([chunk.indices.to_numpy() for chunk in chunks]), chunks[-1].dictionary


def _dealt(cells: pa.Array) -> tuple[np.ndarray, list[Any]]:
    """An order of the cells by bucket, and each bucket's cells."""
    _, offsets, content = cells.buffers()
    starts = np.frombuffer(offsets, _OFFSETS[cells.type])[cells.offset :][: len(cells) + 1]
    sums = np.zeros(starts[-1] - starts[0] + 1, np.uint8)
    np.frombuffer(content or b"", np.uint8)[starts[0] : starts[-1]].cumsum(out=sums[1:])
    bucket = np.diff(sums[starts - starts[0]]) % _BUCKETS
    order = bucket.argsort(kind="stable").astype(np.int32)
    ordered, counts = cells.take(order), np.bincount(bucket, minlength=_BUCKETS)
    return order, [ordered[end - n : end] for n, end in zip(counts, counts.cumsum(), strict=True)]


def codes_and_values(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's int32 place among the values, which are in no particular order."""
    if cells.type not in _OFFSETS:
        return _encoded(cells)
    pieces = [
        chunk[start : start + _CELLS_AT_ONCE]
        for chunk in cells.chunks
        for start in range(0, len(chunk), _CELLS_AT_ONCE)
    ]
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        orders, dealt = zip(*pool.map(_dealt, pieces), strict=True)
        buckets = map(pa.chunked_array, zip(*dealt, strict=True))
        by_bucket, values = zip(*pool.map(_encoded, buckets), strict=True)
    for part, first in zip(by_bucket, np.cumsum([0, *map(len, values)]).tolist(), strict=False):
        part += first
    counts = np.array([[len(bucket) for bucket in piece] for piece in dealt])
    codes, done = np.empty(len(cells), np.int32), 0
    for order, ends, sizes in zip(orders, counts.cumsum(axis=0), counts, strict=True):
        parts = [part[end - n : end] for part, end, n in zip(by_bucket, ends, sizes, strict=True)]
        codes[done : done + len(order)][order] = np.concatenate(parts)
        done += len(order)
    return codes, pa.concat_arrays(values)
