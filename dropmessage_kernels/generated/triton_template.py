"""What generated Triton kernels call, and the kernels that run before and after one."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion as Version
from triton.language.extra import libdevice

from ..backends.triton import INTERPRETED
from ..backends.triton.strips import divide, store_rounded


class _InterpretedLibrary:
    """Triton's interpreter lacks libdevice. Its tensors hold NumPy arrays, which torch can take."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = getattr(torch, "round" if name == "rint" else name)

        def apply(*args: tl.tensor) -> tl.tensor:
            result = args[0] + args[-1]  # for its shape
            result.handle.data = function(*[torch.tensor(x.handle.data) for x in args]).numpy()
            return result

        return apply


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """By hand: a cast would truncate in Triton's interpreter."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def take(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The same columns `[1, n]` of each row."""
    return tl.gather(x, tl.broadcast_to(index, (x.shape[0], index.shape[1])), 1)


@triton.jit
def take_flat(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Before 3.9, Triton's compiler may abort as it tries to keep a gather within each warp."""
    places = tl.arange(0, x.shape[0])[:, None] * x.shape[1] + index
    return tl.reshape(tl.gather(tl.ravel(x), tl.ravel(places), 0), places.shape)


@triton.jit
def keep_extremum(
    best: tl.tensor, winner: tl.tensor, ties: tl.tensor,
    value: tl.tensor, position: tl.tensor, count: tl.tensor, LARGEST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """An earlier edge keeps a tie, and the first NaN wins. A winner of -1 stands for none."""
    loses = value <= best if LARGEST else value >= best
    stays = (winner >= 0) & (loses | (best != best))
    ties = tl.where(stays, ties + tl.where(value == best, count, 0), count)
    return tl.where(stays, best, value), tl.where(stays, winner, position), ties


@triton.jit(do_not_specialize=["rows", "size"])
def blank_empty_rows_kernel(
    ptr: tl.tensor, out: tl.tensor, rows: tl.int32, size: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLANK: tl.constexpr,
) -> None:  # fmt: skip
    """A generated kernel writes all the others."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_empty = tl.load(ptr + row, row < rows, 0) == tl.load(ptr + row + 1, row < rows, 1)
    tl.store(out + row * size + column, BLANK, is_empty & (column < size))


@triton.jit(do_not_specialize=["first", "end", "chunk_slots", "size"])
def merge_pieces_kernel(
    rows: tl.tensor, first: tl.int64, end: tl.int64, chunk_slots: tl.int64, size: tl.int32,
    out: tl.tensor, pieces: tl.tensor, winners: tl.tensor, piece_winners: tl.tensor,
    all_ties: tl.tensor, piece_ties: tl.tensor, LARGEST: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The first chunk that resumes a row takes in its own piece and all later ones, in order."""
    chunk = tl.program_id(0).to(tl.int64)
    begin = first + chunk * chunk_slots
    row = tl.load(rows + begin)
    resumes = tl.load(rows + begin - 1, begin > 0, -1) == row
    before = begin - chunk_slots - 1
    if resumes & (tl.load(rows + before, (chunk > 0) & (before >= 0), -1) != row):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        inside, at = column < size, row.to(tl.int64) * size + column
        total = tl.load(out + at, inside)
        winner = tl.load(winners + at, inside) if winners is not None else column
        ties = tl.load(all_ties + at, inside) if all_ties is not None else column
        while tl.load(rows + begin, begin < end, -1) == row:
            own = chunk * size + column
            piece = tl.load(pieces + own, inside)
            if winners is None:
                total += piece
            else:
                position = tl.load(piece_winners + own, inside)
                count = tl.load(piece_ties + own, inside) if all_ties is not None else column
                total, winner, ties = keep_extremum(
                    total, winner, ties, piece, position, count, LARGEST
                )
            chunk, begin = chunk + 1, begin + chunk_slots
        tl.store(out + at, total, inside)
        if winners is not None:
            tl.store(winners + at, winner, inside)
        if all_ties is not None:
            tl.store(all_ties + at, ties, inside)


NAMES = {
    "triton": triton,
    "tl": tl,
    "library": _InterpretedLibrary() if INTERPRETED else libdevice,
    **{f.__name__: f for f in (divide, store_rounded, to_bfloat16, square_root, keep_extremum)},
    "take": take if Version(triton.__version__) >= Version("3.9") else take_flat,
}
"""The globals of a generated kernel."""
