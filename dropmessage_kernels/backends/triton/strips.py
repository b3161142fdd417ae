"""Triton functions that both kernels use.

As in the CUDA kernels, a lane works on a strip: the columns of one block of 8 that lie in one
head. Tensors are `[lanes]` or `[lanes, 8]`, built so that a lane stays within one thread and the
loops need no layout conversion. A constexpr stands on the right of a tensor: on the left,
Triton 3.8's interpreter makes the result a constexpr too.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(8)
NEGATIVE_INFINITY = tl.constexpr(float("-inf"))

DATA = [
    "count", "stride", "heads", "head_vectors", "head_strips",
    "seed", "seed_at", "threshold_stride", "threshold", "step",
]  # fmt: skip
"""The kernels' arguments on which nothing is specialised."""

OPTIONS = {"enable_fp_fusion": True}
"""For every launch. A multiply and an add become one instruction, whatever Triton's default is."""


@triton.jit
def offset(row: tl.tensor, length: tl.tensor) -> tl.tensor:
    """row * length in 64 bits. Unsigned, it is one multiply."""
    return (row.to(tl.uint32).to(tl.uint64) * length.to(tl.uint32).to(tl.uint64)).to(tl.int64)


@triton.jit
def row_of(first: tl.tensor, row: tl.tensor, length: tl.tensor) -> tl.tensor:
    """first + row * length. Counted in bytes, the multiply does the addition too."""
    row_bytes = length * (first.dtype.element_ty.primitive_bitwidth // 8)
    return (first.to(tl.pointer_type(tl.int8)) + offset(row, row_bytes)).to(first.dtype)


@triton.jit
def concatenate(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Two `[lanes, n]` side by side. It only renames registers."""
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def interleave(
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor,
    c4: tl.tensor, c5: tl.tensor, c6: tl.tensor, c7: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Eight `[lanes]` as the columns of one `[lanes, 8]`."""
    even = tl.join(tl.join(c0, c4), tl.join(c2, c6))
    odd = tl.join(tl.join(c1, c5), tl.join(c3, c7))
    return tl.join(even, odd).reshape(c0.shape[0], BLOCK)


@triton.jit
def load_block(start: tl.tensor, room: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Eight elements from each pointer, VECTOR at a time. From `room` on, they are arbitrary."""
    if VECTOR == 8:
        block = tl.load(start[:, None] + tl.arange(0, 8))
    elif VECTOR == 4:
        second = start + (room > 4).to(tl.int32) * 4
        block = concatenate(
            tl.load(start[:, None] + tl.arange(0, 4)), tl.load(second[:, None] + tl.arange(0, 4))
        )
    else:
        block = interleave(
            tl.load(start), tl.load(start + 1, room > 1),
            tl.load(start + 2, room > 2), tl.load(start + 3, room > 3),
            tl.load(start + 4, room > 4), tl.load(start + 5, room > 5),
            tl.load(start + 6, room > 6), tl.load(start + 7, room > 7),
        )  # fmt: skip
    return block


@triton.jit
def find_strip(
    head: tl.tensor, number: tl.tensor, head_width: tl.tensor, working: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A strip's block, and which of its columns the strip owns. An empty strip gets block 0."""
    begin, end = head * head_width, (head + 1) * head_width
    block = begin // BLOCK + number
    column = (block * BLOCK)[:, None] + tl.arange(0, BLOCK)
    owns = working[:, None] & (column >= begin[:, None]) & (column < end[:, None])
    return tl.where(working & (block * BLOCK < end), block, 0), owns


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not in float32."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def slope(x: tl.tensor, negative_slope: tl.tensor) -> tl.tensor:
    """leaky_relu(x) is x * slope(x)."""
    return tl.where(x > 0, 1, tl.full([], negative_slope, x.dtype))


@triton.jit
def activate(x: tl.tensor, negative_slope: tl.tensor) -> tl.tensor:
    """leaky_relu, under which -inf stays -inf whatever the slope."""
    return x * tl.where(x == NEGATIVE_INFINITY, 1, slope(x, negative_slope))


@triton.jit
def exp_below(score: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(score - peak), which is 0 rather than NaN while every score so far is -inf."""
    return tl.exp(score - tl.where(peak == NEGATIVE_INFINITY, 0, peak))


@triton.jit
def inverse(total: tl.tensor) -> tl.tensor:
    """1 / total. A total of 0 only ever divides zeros."""
    return 1 / tl.where(total == 0, 1, total)


@triton.jit
def store_rounded(to: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    """Rounds to bfloat16 by hand: a cast would truncate in Triton's interpreter."""
    if to.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value == value, bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000) >> 16
        value = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(to, value, wanted)
