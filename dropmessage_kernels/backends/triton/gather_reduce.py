"""The masked gather-reduce. A lane sums one strip of one segment, in slot order,
and then the same strip of the segment `stride` further on.

The pieces of a hub go to scratch memory, and a second kernel merges them, also in order.
"""

import triton
import triton.language as tl

from .draw import column_words, draw_mask, mask_key
from .strips import (
    BLOCK,
    DATA,
    NEGATIVE_INFINITY,
    activate,
    divide,
    exp_below,
    find_strip,
    inverse,
    load_block,
    offset,
    row_of,
    store_rounded,
)


@triton.jit
def keep_larger(
    best: tl.tensor, winner: tl.tensor, value: tl.tensor, position: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first edge always wins, then only a larger value or the first NaN."""
    wins = valid & ((winner < 0) | (~(value <= best) & (best == best)))
    return tl.where(wins, value, best), tl.where(wins, position, winner)


@triton.jit
def finish(
    out: tl.tensor,
    residual: tl.tensor,
    at: tl.tensor,
    value: tl.tensor,
    edges: tl.tensor,
    gain: tl.tensor,
    residual_gain: tl.tensor,
    wanted: tl.tensor,
    REDUCE: tl.constexpr,
) -> None:
    """Writes the output for reduced values. The minimum is the maximum of negated messages."""
    if REDUCE == "mean":
        value = divide(value, tl.maximum(edges, 1).to(value.dtype))
    if REDUCE == "min":
        value = 0 - value
    value *= tl.full([], gain, value.dtype)
    if residual is not None:
        added = tl.load(residual + at, wanted).to(value.dtype)
        value += tl.full([], residual_gain, value.dtype) * added
    store_rounded(out + at, value, wanted)


@triton.jit(
    do_not_specialize=DATA,
    do_not_specialize_on_alignment=[
        "thresholds", "edge_weight", "score_src", "score_dst", "index", "position", "id_low"
    ],
)  # fmt: skip
def gather_reduce_kernel(
    segments: tl.tensor,
    count: tl.int32,
    index: tl.tensor,
    position: tl.tensor,
    seed: tl.int64,
    seed_at: tl.int64,
    id_low: tl.tensor,
    id_high: tl.tensor,
    thresholds: tl.tensor,
    threshold_stride: tl.int32,
    threshold: tl.int32,
    step: tl.int64,
    slot_weight: tl.tensor,
    heads: tl.int32,
    head_vectors: tl.int32,
    head_strips: tl.int32,
    x: tl.tensor,
    only_winner: tl.tensor,
    score_src: tl.tensor,
    score_dst: tl.tensor,
    row_peak: tl.tensor,
    row_total: tl.tensor,
    negative_slope: tl.float64,
    edge_weight: tl.tensor,
    out: tl.tensor,
    row_winner: tl.tensor,
    residual: tl.tensor,
    gain: tl.float64,
    residual_gain: tl.float64,
    piece_value: tl.tensor,
    piece_winner: tl.tensor,
    piece_peak: tl.tensor,
    piece_total: tl.tensor,
    stride: tl.int32,
    REDUCE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WEIGHT_BY_HEAD: tl.constexpr,
    PER_COLUMN: tl.constexpr,
    REAL: tl.constexpr,
    VECTOR: tl.constexpr,
    LANES: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
) -> None:
    head_width = head_vectors * VECTOR
    width, strips = heads * head_width, heads * head_strips
    first_lane = tl.program_id(0).to(tl.int64) * LANES
    lane = (first_lane % strips).to(tl.int32) + tl.arange(0, LANES)
    number = (first_lane // strips).to(tl.int32) + lane // strips
    employed = number < stride
    head = lane % strips // head_strips
    block, owns = find_strip(head, lane % head_strips, head_width, employed)
    column, room = block * BLOCK, width - block * BLOCK
    if id_low is not None:
        key = mask_key(seed, seed_at, step)
        r = column_words(key, block)

    left = tl.full([], count, tl.int32)
    while left > 0:
        working = employed & (number < left)
        segment = segments + 4 * tl.where(working, number + (count - left), 0).to(tl.int64)
        begin, row, piece = tl.load(segment), tl.load(segment + 2), tl.load(segment + 3)
        edges = tl.where(working, tl.load(segment + 1) - begin, 0)
        value = tl.zeros((LANES, BLOCK), REAL)
        winner = tl.full((LANES, BLOCK), -1, tl.int32)
        peak, total = tl.full((LANES,), NEGATIVE_INFINITY, REAL), tl.zeros((LANES,), REAL)
        if REDUCE == "softmax":
            of_target = tl.load(score_dst + offset(row, heads) + head)

        # A lane that has run out of edges reads its last one again and keeps nothing.
        last = tl.maximum(begin + edges - 1, 0)
        done, longest = 0, tl.max(edges)
        while done < longest:
            # All the gathers come first, so that they are in flight while the masks are drawn.
            slots, nodes, rows = (), (), ()  # type: tuple, tuple, tuple
            for i in tl.static_range(IN_FLIGHT):
                slots += (tl.minimum((begin + done).to(tl.uint32) + i, last.to(tl.uint32)),)
                nodes += (tl.load(index + slots[i]),)
            for i in tl.static_range(IN_FLIGHT):
                rows += (load_block(row_of(x + column, nodes[i], width), room, VECTOR),)
            for i in tl.static_range(IN_FLIGHT):
                valid, slot, node, message = done + i < edges, slots[i], nodes[i], rows[i].to(REAL)
                place = tl.load(position + slot)
                if id_low is not None:
                    keep, weight = draw_mask(
                        key, r, id_low, id_high, thresholds, threshold_stride, threshold, slot,
                        row if TRANSPOSED else node, valid, PER_COLUMN, REAL,
                    )  # fmt: skip
                else:
                    keep, weight = valid[:, None], tl.full((LANES,), 1, REAL)
                if only_winner is not None:
                    target = node if TRANSPOSED else row
                    won = load_block(only_winner + column + offset(target, width), room, VECTOR)
                    keep = keep & (won == place[:, None])
                if slot_weight is not None:
                    weight *= tl.load(slot_weight + slot)
                if WEIGHT_BY_HEAD:
                    weight *= tl.load(edge_weight + offset(place, heads) + head)
                elif edge_weight is not None:
                    weight *= tl.load(edge_weight + place)

                if REDUCE == "softmax":
                    score = tl.load(score_src + offset(node, heads) + head) + of_target
                    score = tl.where(valid, activate(score, negative_slope), NEGATIVE_INFINITY)
                    new_peak = tl.maximum(peak, score)
                    carry, share = exp_below(peak, new_peak), exp_below(score, new_peak)
                    peak, total = new_peak, total * carry + share
                    value *= carry[:, None]
                    weight *= share
                if row_winner is not None:
                    message *= (-weight if REDUCE == "min" else weight)[:, None]
                    value, winner = keep_larger(
                        value, winner, tl.where(keep, message, 0), place[:, None], valid[:, None]
                    )
                else:
                    value = tl.where(keep, value + weight[:, None] * message, value)
            done += IN_FLIGHT

        whole = piece < 0
        to = tl.where(whole, row, piece).to(tl.int64)
        at = (to * width + column)[:, None] + tl.arange(0, BLOCK)
        of_row, of_piece = owns & (working & whole)[:, None], owns & (working & ~whole)[:, None]
        tl.store(piece_value + at, value, of_piece)
        if row_winner is not None:
            tl.store(row_winner + at, winner, of_row)
            tl.store(piece_winner + at, winner, of_piece)
        if REDUCE == "softmax":
            leads, at_head = working & (lane % head_strips == 0), to * heads + head
            tl.store(row_peak + at_head, peak, leads & whole)
            tl.store(row_total + at_head, total, leads & whole)
            tl.store(piece_peak + at_head, peak, leads & ~whole)
            tl.store(piece_total + at_head, total, leads & ~whole)
            value *= inverse(total)[:, None]
        finish(out, residual, at, value, edges[:, None], gain, residual_gain, of_row, REDUCE)
        left -= stride


@triton.jit(do_not_specialize=["count", "heads", "head_width"])
def merge_hubs_kernel(
    hubs: tl.tensor,
    count: tl.int32,
    ptr: tl.tensor,
    heads: tl.int32,
    head_width: tl.int32,
    row_peak: tl.tensor,
    row_total: tl.tensor,
    out: tl.tensor,
    row_winner: tl.tensor,
    residual: tl.tensor,
    gain: tl.float64,
    residual_gain: tl.float64,
    piece_value: tl.tensor,
    piece_winner: tl.tensor,
    piece_peak: tl.tensor,
    piece_total: tl.tensor,
    REDUCE: tl.constexpr,
    REAL: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One lane for each column of each hub."""
    width = heads * head_width
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    working, column = lane // width < count, lane % width
    hub, head = hubs + 3 * tl.where(working, lane // width, 0), column // head_width
    row, begin = tl.load(hub).to(tl.int64), tl.load(hub + 1).to(tl.int64)
    pieces = tl.where(working, tl.load(hub + 2) - tl.load(hub + 1), 0)
    working &= pieces > 0  # the list is padded

    value, winner = tl.zeros((LANES,), REAL), tl.full((LANES,), -1, tl.int32)
    peak, total = tl.full((LANES,), NEGATIVE_INFINITY, REAL), tl.zeros((LANES,), REAL)
    done, most = 0, tl.max(pieces)
    while done < most:
        valid, piece = done < pieces, begin + done
        part = tl.load(piece_value + piece * width + column, valid, 0)
        if REDUCE == "softmax":
            part_peak = tl.load(piece_peak + piece * heads + head, valid, NEGATIVE_INFINITY)
            new_peak = tl.maximum(peak, part_peak)
            carry, share = exp_below(peak, new_peak), exp_below(part_peak, new_peak)
            total = total * carry + share * tl.load(piece_total + piece * heads + head, valid, 0)
            peak, value = new_peak, value * carry + share * part
        elif row_winner is not None:
            place = tl.load(piece_winner + piece * width + column, valid)
            value, winner = keep_larger(value, winner, part, place, valid)
        else:
            value += part
        done += 1

    at = row * width + column
    if row_winner is not None:
        tl.store(row_winner + at, winner, working)
    if REDUCE == "softmax":
        leads = working & (column % head_width == 0)
        tl.store(row_peak + row * heads + head, peak, leads)
        tl.store(row_total + row * heads + head, total, leads)
        value *= inverse(total)
    edges = tl.load(ptr + row + 1) - tl.load(ptr + row)
    finish(out, residual, at, value, edges, gain, residual_gain, working, REDUCE)
