"""The mask of docs/mask.md in Triton. A kernel makes the key and its columns' words once, outside
its loop over edges."""

import triton
import triton.language as tl

from ... import mask
from .strips import BLOCK, divide, interleave

DRAWS = tl.constexpr(mask.DRAWS)
GAMMA, MULTIPLIER_0, MULTIPLIER_1 = map(tl.constexpr, (mask.GAMMA, *mask.MULTIPLIERS))
ONES = tl.constexpr(2**64 - 1)


@triton.jit
def splitmix(seed: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Output n of SplitMix64, in uint64."""
    z = n.to(tl.uint64) * GAMMA + (seed + GAMMA)
    z = (z ^ z >> 30) * MULTIPLIER_0
    z = (z ^ z >> 27) * MULTIPLIER_1
    return z ^ z >> 31


@triton.jit
def mask_key(seed: tl.tensor, seed_at: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Takes the seed at an address, or `seed` if that is 0: one kernel for warm-up and capture."""
    address = tl.full([], seed_at, tl.int64)
    stored = tl.load(address.to(tl.pointer_type(tl.int64)), address != 0, 0)
    chosen = tl.where(address != 0, stored, tl.full([], seed, tl.int64)).to(tl.uint64)
    return splitmix(splitmix(chosen, tl.full([], 0, tl.int64)), tl.full([], step, tl.int64))


@triton.jit
def column_pair(key: tl.tensor, pair: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The r of the columns 2 * pair and 2 * pair + 1."""
    words = splitmix(key ^ ONES, pair.to(tl.uint32))
    return words.to(tl.uint32), (words >> 32).to(tl.uint32)


@triton.jit
def column_words(key: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The r `[lanes, 8]` of each lane's block."""
    r0, r1 = column_pair(key, block * 4)
    r2, r3 = column_pair(key, block * 4 + 1)
    r4, r5 = column_pair(key, block * 4 + 2)
    r6, r7 = column_pair(key, block * 4 + 3)
    return interleave(r0, r1, r2, r3, r4, r5, r6, r7)


@triton.jit
def draw_mask(
    key: tl.tensor,
    r: tl.tensor,
    id_low: tl.tensor,
    id_high: tl.tensor,
    thresholds: tl.tensor,
    threshold_stride: tl.tensor,
    threshold: tl.tensor,
    slot: tl.tensor,
    source: tl.tensor,
    valid: tl.tensor,
    PER_COLUMN: tl.constexpr,
    REAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The kept columns `[lanes, 8]` of one edge for each lane, and the scale."""
    edge = tl.load(id_low + slot).to(tl.int64)
    if id_high is not None:
        edge = tl.load(id_high + slot).to(tl.int64) << 32 | edge.to(tl.uint32).to(tl.int64)
    if thresholds is not None:
        threshold = tl.load(thresholds + source * threshold_stride)
    else:
        threshold = tl.full(slot.shape, threshold, tl.int32)
    words = splitmix(key, edge)
    draws = tl.broadcast_to((words >> 32).to(tl.uint32)[:, None], (slot.shape[0], BLOCK))
    if PER_COLUMN:
        product = tl.mul((words.to(tl.uint32) | 1)[:, None], r, sanitize_overflow=False)
        draws = tl.add(product, draws, sanitize_overflow=False)
    alive = valid & (threshold < DRAWS)
    # With the draw in a word's high half, the bits below it cannot change the comparison.
    keep = (draws >= (threshold.to(tl.uint32) << 16)[:, None]) & alive[:, None]
    kept_draws = tl.maximum(-threshold + DRAWS, 1).to(REAL)
    return keep, divide(tl.full(slot.shape, DRAWS, REAL), kept_draws)
