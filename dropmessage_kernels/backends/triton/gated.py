"""Messages that are a sum of terms behind a gate.

Sums and messages take one lane for each strip, as in gather_reduce.py, and dot products several
lanes for each head, as in edge_dot.py.
"""

import triton
import triton.language as tl

from .draw import column_words, draw_mask, mask_key
from .strips import BLOCK, DATA, find_strip, load_block, offset, store_rounded

_UNALIGNED = ["thresholds", "index", "position", "id_low"]


@triton.jit
def add_up(
    of_node: tl.tensor, of_row: tl.tensor, of_edge: tl.tensor,
    node: tl.tensor, row: tl.tensor, place: tl.tensor, column: tl.tensor, width: tl.tensor,
    REAL: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of the sum of those terms that are there.

    The first is not added to 0: the compiler would keep that addition, since it changes -0.
    """
    total, room = tl.zeros((column.shape[0], BLOCK), REAL), width - column
    if of_node is not None:
        total = load_block(of_node + column + offset(node, width), room, VECTOR).to(REAL)
    if of_row is not None:
        term = load_block(of_row + column + offset(row, width), room, VECTOR).to(REAL)
        total = term if of_node is None else total + term
    if of_edge is not None:
        term = load_block(of_edge + column + offset(place, width), room, VECTOR).to(REAL)
        total = term if of_node is None and of_row is None else total + term
    return total


@triton.jit
def pass_gate(value: tl.tensor, gate: tl.tensor, above: tl.tensor, below: tl.tensor) -> tl.tensor:
    """Like a ReLU, a shut gate turns an infinite value into 0, and lets NaN through."""
    factor = tl.where(gate > 0, tl.full([], above, value.dtype), tl.full([], below, value.dtype))
    return factor * tl.where((factor == 0) & (value == value), 0, value)


@triton.jit(do_not_specialize=DATA, do_not_specialize_on_alignment=[*_UNALIGNED, "edge_weight"])
def gated_sum_kernel(
    segments: tl.tensor, count: tl.int32, index: tl.tensor, position: tl.tensor,
    seed: tl.int64, seed_at: tl.int64, id_low: tl.tensor, id_high: tl.tensor,
    thresholds: tl.tensor, threshold_stride: tl.int32, threshold: tl.int32, step: tl.int64,
    slot_weight: tl.tensor, heads: tl.int32, head_vectors: tl.int32, head_strips: tl.int32,
    value_node: tl.tensor, value_row: tl.tensor, value_edge: tl.tensor,
    gate_node: tl.tensor, gate_row: tl.tensor, gate_edge: tl.tensor,
    above: tl.float64, below: tl.float64,
    edge_weight: tl.tensor, out: tl.tensor, piece_value: tl.tensor,
    TRANSPOSED: tl.constexpr, WEIGHT_BY_HEAD: tl.constexpr, PER_COLUMN: tl.constexpr,
    REAL: tl.constexpr, VECTOR: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each row's sum, or without `piece_value` each edge's message."""
    head_width = head_vectors * VECTOR
    width, strips = heads * head_width, heads * head_strips
    first_lane = tl.program_id(0).to(tl.int64) * LANES
    lane = (first_lane % strips).to(tl.int32) + tl.arange(0, LANES)
    number = first_lane // strips + lane // strips
    working = number < count
    segment = segments + 4 * tl.where(working, number, 0)
    begin, row, piece = tl.load(segment), tl.load(segment + 2), tl.load(segment + 3)
    edges = tl.where(working, tl.load(segment + 1) - begin, 0)
    head = lane % strips // head_strips
    block, owns = find_strip(head, lane % head_strips, head_width, working)
    column = block * BLOCK
    if id_low is not None:
        key = mask_key(seed, seed_at, step)

    total = tl.zeros((LANES, BLOCK), REAL)
    done, longest = 0, tl.max(edges)
    while done < longest:
        valid = done < edges
        slot = tl.where(valid, begin + done, 0)
        node, place = tl.load(index + slot), tl.load(position + slot)
        value = add_up(
            value_node, value_row, value_edge, node, row, place, column, width, REAL, VECTOR
        )
        gate = add_up(gate_node, gate_row, gate_edge, node, row, place, column, width, REAL, VECTOR)
        if id_low is not None:
            keep, weight = draw_mask(
                key, column_words(key, block), id_low, id_high, thresholds, threshold_stride,
                threshold, slot, row if TRANSPOSED else node, valid, PER_COLUMN, REAL,
            )  # fmt: skip
        else:
            keep, weight = valid[:, None], tl.full((LANES,), 1, REAL)
        if slot_weight is not None:
            weight *= tl.load(slot_weight + slot)
        if WEIGHT_BY_HEAD:
            weight *= tl.load(edge_weight + offset(place, heads) + head)
        elif edge_weight is not None:
            weight *= tl.load(edge_weight + place)
        message = tl.where(keep, weight[:, None] * pass_gate(value, gate, above, below), 0)
        if piece_value is None:
            at_edge = (offset(place, width) + column)[:, None] + tl.arange(0, BLOCK)
            store_rounded(out + at_edge, message, owns & valid[:, None])
        else:
            total += message
        done += 1

    if piece_value is not None:
        whole = piece < 0
        at = (offset(tl.where(whole, row, piece), width) + column)[:, None] + tl.arange(0, BLOCK)
        tl.store(piece_value + at, total, owns & ~whole[:, None])
        store_rounded(out + at, total, owns & whole[:, None])


@triton.jit(do_not_specialize=DATA, do_not_specialize_on_alignment=_UNALIGNED)
def gated_dot_kernel(
    segments: tl.tensor, count: tl.int32, index: tl.tensor, position: tl.tensor,
    seed: tl.int64, seed_at: tl.int64, id_low: tl.tensor, id_high: tl.tensor,
    thresholds: tl.tensor, threshold_stride: tl.int32, threshold: tl.int32, step: tl.int64,
    slot_weight: tl.tensor, heads: tl.int32, head_vectors: tl.int32, head_strips: tl.int32,
    value_node: tl.tensor, value_row: tl.tensor, value_edge: tl.tensor,
    gate_node: tl.tensor, gate_row: tl.tensor, gate_edge: tl.tensor,
    above: tl.float64, below: tl.float64,
    other_node: tl.tensor, other_row: tl.tensor, other_edge: tl.tensor, out: tl.tensor,
    PER_COLUMN: tl.constexpr, REAL: tl.constexpr, VECTOR: tl.constexpr, LANES: tl.constexpr,
    HEAD_LANES: tl.constexpr,
) -> None:  # fmt: skip
    head_width = head_vectors * VECTOR
    width = heads * head_width
    lane = tl.arange(0, LANES)
    group = tl.program_id(0).to(tl.int64) * (LANES // HEAD_LANES) + lane // HEAD_LANES
    working, head = group // heads < count, (group % heads).to(tl.int32)
    segment = segments + 4 * tl.where(working, group // heads, 0)
    begin, row = tl.load(segment), tl.load(segment + 2)
    edges = tl.where(working, tl.load(segment + 1) - begin, 0)
    if id_low is not None:
        key = mask_key(seed, seed_at, step)
        first_r = column_words(key, find_strip(head, lane % HEAD_LANES, head_width, working)[0])

    done, longest = 0, tl.max(edges)
    while done < longest:
        valid = done < edges
        slot = tl.where(valid, begin + done, 0)
        node, place = tl.load(index + slot), tl.load(position + slot)
        products, weight = tl.zeros((LANES, BLOCK), REAL), tl.full((LANES,), 1, REAL)
        first_strip = 0
        while first_strip < head_strips:
            block, keep = find_strip(head, first_strip + lane % HEAD_LANES, head_width, valid)
            column = block * BLOCK
            value = add_up(
                value_node, value_row, value_edge, node, row, place, column, width, REAL, VECTOR
            )
            gate = add_up(
                gate_node, gate_row, gate_edge, node, row, place, column, width, REAL, VECTOR
            )
            other = add_up(
                other_node, other_row, other_edge, node, row, place, column, width, REAL, VECTOR
            )
            if id_low is not None:
                r = first_r
                if HEAD_LANES == 32 and first_strip > 0:
                    r = column_words(key, block)
                drawn, weight = draw_mask(
                    key, r, id_low, id_high, thresholds, threshold_stride, threshold, slot,
                    node, valid, PER_COLUMN, REAL,
                )  # fmt: skip
                keep &= drawn
            products += tl.where(keep, pass_gate(value, gate, above, below) * other, 0)
            first_strip += HEAD_LANES

        by_head = tl.sum(products, 1).reshape(LANES // HEAD_LANES, HEAD_LANES)
        dot = tl.broadcast_to(tl.sum(by_head, 1, keep_dims=True), by_head.shape).reshape(LANES)
        if slot_weight is not None:
            weight *= tl.load(slot_weight + slot)
        dot = tl.where(dot == 0, 0, dot * weight)  # a dropped message stays 0 under any weight
        tl.store(out + offset(place, heads) + head, dot, valid & (lane % HEAD_LANES == 0))
        done += 1
