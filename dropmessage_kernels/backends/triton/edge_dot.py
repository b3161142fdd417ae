"""The masked dot product of each message with its row of y.

HEAD_LANES lanes share one head of one segment: each takes every so-manyth strip. Then they go
on to the segment `stride` further on.
"""

import triton
import triton.language as tl

from .draw import column_words, draw_mask, mask_key
from .strips import BLOCK, DATA, activate, exp_below, find_strip, inverse, load_block, slope


@triton.jit(
    do_not_specialize=DATA,
    do_not_specialize_on_alignment=[
        "thresholds", "score_src", "score_dst", "index", "position", "id_low"
    ],
)  # fmt: skip
def edge_dot_kernel(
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
    y: tl.tensor,
    out: tl.tensor,
    delta: tl.tensor,
    alpha: tl.tensor,
    stride: tl.int32,
    PER_COLUMN: tl.constexpr,
    REAL: tl.constexpr,
    VECTOR: tl.constexpr,
    LANES: tl.constexpr,
    HEAD_LANES: tl.constexpr,
) -> None:
    head_width = head_vectors * VECTOR
    width = heads * head_width
    lane = tl.arange(0, LANES)
    group = tl.program_id(0).to(tl.int64) * (LANES // HEAD_LANES) + lane // HEAD_LANES
    number, head = group // heads, (group % heads).to(tl.int32)
    employed = number < stride
    if id_low is not None:
        key = mask_key(seed, seed_at, step)
        first_r = column_words(key, find_strip(head, lane % HEAD_LANES, head_width, employed)[0])

    left = tl.full([], count, tl.int32)
    while left > 0:
        working = employed & (number < left)
        segment = segments + 4 * tl.where(working, number + (count - left), 0)
        begin, row = tl.load(segment), tl.load(segment + 2).to(tl.int64)
        edges = tl.where(working, tl.load(segment + 1) - begin, 0)
        if score_src is not None:
            at_head = row * heads + head
            of_target, peak = tl.load(score_dst + at_head), tl.load(row_peak + at_head)
            share, row_delta = inverse(tl.load(row_total + at_head)), tl.load(delta + at_head)

        done, longest = 0, tl.max(edges)
        while done < longest:
            valid = done < edges
            slot = tl.where(valid, begin + done, 0)
            node, place = tl.load(index + slot).to(tl.int64), tl.load(position + slot)
            products, weight = tl.zeros((LANES, BLOCK), REAL), tl.full((LANES,), 1, REAL)
            first_strip = 0
            while first_strip < head_strips:
                block, keep = find_strip(head, first_strip + lane % HEAD_LANES, head_width, valid)
                column, room = block * BLOCK, width - block * BLOCK
                message = load_block(x + column + node * width, room, VECTOR).to(REAL)
                other = load_block(y + column + row * width, room, VECTOR).to(REAL)
                if id_low is not None:
                    r = first_r
                    if HEAD_LANES == 32 and first_strip > 0:  # a head of more than 256 columns
                        r = column_words(key, block)
                    drawn, weight = draw_mask(
                        key, r, id_low, id_high, thresholds, threshold_stride, threshold, slot,
                        node, valid, PER_COLUMN, REAL,
                    )  # fmt: skip
                    keep &= drawn
                if only_winner is not None:
                    won = load_block(only_winner + column + row * width, room, VECTOR)
                    keep &= won == place[:, None]
                products += tl.where(keep, message * other, 0)
                first_strip += HEAD_LANES

            by_head = tl.sum(products, 1).reshape(LANES // HEAD_LANES, HEAD_LANES)
            dot = tl.broadcast_to(tl.sum(by_head, 1, keep_dims=True), by_head.shape).reshape(LANES)
            if slot_weight is not None:
                weight *= tl.load(slot_weight + slot)
            dot = tl.where(dot == 0, 0, dot * weight)  # a dropped message stays 0 under any weight
            at, writes = place.to(tl.int64) * heads + head, valid & (lane % HEAD_LANES == 0)
            if score_src is not None:
                score = tl.load(score_src + node * heads + head) + of_target
                factor = slope(score, negative_slope)
                attention = exp_below(activate(score, negative_slope), peak) * share
                tl.store(alpha + at, attention, writes)
                dot = factor * attention * (dot - row_delta)
            tl.store(out + at, dot, writes)
            done += 1
        left -= stride
