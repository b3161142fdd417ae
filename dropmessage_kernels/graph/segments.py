"""The GPU kernels' units of work: whole rows, and pieces of hubs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .csr import Csr, expand_rows


class Segments(NamedTuple):
    segments: Tensor  # int32 [count, 4]: first slot, end slot, row, piece or -1 for a whole row
    hubs: Tensor  # int32 [hubs, 3]: row, first piece, end piece
    pieces: int


def whole_rows(csr: Csr) -> Segments:
    """One segment for each row, in order. Does not wait for the device."""
    row = torch.arange(csr.rows, dtype=torch.int32, device=csr.ptr.device)
    segments = torch.stack([csr.ptr[:-1], csr.ptr[1:], row, torch.full_like(row, -1)], dim=1)
    return Segments(segments, segments.new_empty(0, 3), 0)


def balanced(csr: Csr, hub_edges: int) -> Segments:
    """Cuts rows of more than `hub_edges` edges into pieces, and puts the longest segments first.

    Neighbouring segments then have nearly equal lengths, so the rows that share a warp finish
    together, and the long ones do not start last.
    """
    degree = csr.ptr.diff().long()
    is_hub = degree > hub_edges
    row = is_hub.nonzero().flatten()
    edges = degree[row]
    # Summing a piece and summing a hub's pieces are both serial: the root keeps both short.
    count = -(-edges // edges.double().sqrt().long().clamp(min=hub_edges))
    piece_ptr = torch.cat([count.new_zeros(1), count.cumsum(0)])
    pieces = int(piece_ptr[-1])
    hub = expand_rows(piece_ptr, pieces)
    piece = torch.arange(pieces, device=row.device)
    rank = piece - piece_ptr[hub]
    begin, end = (csr.ptr[row[hub]] + edges[hub] * r // count[hub] for r in (rank, rank + 1))

    of_hubs = torch.stack([begin, end, row[hub], piece], dim=1).int()
    segments = torch.cat([of_hubs, whole_rows(csr).segments[~is_hub]])
    order = (segments[:, 0] - segments[:, 1]).argsort(stable=True)
    hubs = torch.stack([row, piece_ptr[:-1], piece_ptr[1:]], dim=1).int()
    return Segments(segments[order], hubs, pieces)
