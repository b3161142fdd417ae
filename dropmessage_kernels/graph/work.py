"""The GPU kernels' units of work: whole rows, and pieces of hubs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .planner import counting

HUB_EDGES = 256
"""On a GPU, a row with more edges than this is cut into pieces."""
UNSORTED_SLOTS = 2**18
"""Up to so many edges, a kernel is shorter than the launches that would sort its rows."""


class WorkList(NamedTuple):
    """Padded to lengths that the host can work out, so that building it reads nothing back."""

    segments: Tensor  # int32 [count, 4]: first slot, end slot, row, piece or -1 for a whole row
    hubs: Tensor  # int32 [hubs, 3]: row, first piece, end piece
    pieces: int  # rows of scratch memory; padding writes to the last, which no hub reads


def list_work(
    ptr: Tensor, slots: int, longest: int, hub_edges: int, count: Tensor | None = None
) -> WorkList:
    """Cuts rows of more than `hub_edges` edges into pieces, and puts the longest segments first.

    Neighbouring segments then have nearly equal lengths, so the rows that share a warp finish
    together, and the long ones do not start last. `count` is `counting(ptr, rows)`, if at hand.
    """
    rows = ptr.shape[0] - 1
    count = counting(ptr, rows) if count is None else count
    columns = ptr[:-1, None], ptr[1:, None], count[1:-1, None], count[:1, None].expand(rows, 1)
    whole = torch.cat(columns, dim=1)
    if longest > hub_edges or (longest > 1 and slots > UNSORTED_SLOTS):
        degree, row = ptr.diff().sort(descending=True, stable=True)
        whole = whole.index_select(0, row)
    hubs = min(slots // (hub_edges + 1), rows) if longest > hub_edges else 0
    if hubs == 0:
        return WorkList(whole, whole.new_empty(0, 3), 0)

    # The hubs are the first of these rows. Summing a piece and summing a hub's pieces are both
    # serial: the root keeps both short.
    row, begin, edges = row[:hubs], whole[:hubs, 0], degree[:hubs].long()
    is_hub = edges > hub_edges
    pieces = -(-edges // edges.double().sqrt().long().clamp(min=hub_edges)) * is_hub
    last = pieces.cumsum(0)
    spare = slots // hub_edges + hubs
    piece = torch.arange(spare, device=ptr.device)
    hub = torch.searchsorted(last[:-1], piece, right=True)
    first, parts = (last - pieces)[hub], pieces[hub].clamp(min=1)
    cuts = [begin[hub] + edges[hub] * (piece - first + i) // parts for i in (0, 1)]
    of_hubs = torch.stack([*cuts, row[hub], piece], dim=1).int()

    padding = whole.new_zeros(4)
    padding[3:].fill_(spare)
    of_hubs = of_hubs.where((piece < last[-1])[:, None], padding)
    segments = torch.cat([of_hubs, padding.where(is_hub[:, None], whole[:hubs]), whole[hubs:]])
    order = (segments[:, 0] - segments[:, 1]).argsort(stable=True)
    listed = torch.stack([row, last - pieces, last], dim=1).int()
    return WorkList(segments[order], listed, spare + 1)
