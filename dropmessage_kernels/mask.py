"""The mask in plain torch, which is its specification, and the arguments that select one."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

MODES = ("message", "feature", "edge", "node")
PER_COLUMN_MODES = ("message", "feature")
PER_SOURCE_MODES = ("feature", "node")

DRAWS = 1 << 16
"""The values of a draw. As a threshold, it drops everything."""
MAX_WIDTH = 2**24

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""With GAMMA, the constants of SplitMix64."""
_LOW = 0xFFFFFFFF
_WORD = 2**64  # taken off those constants, it makes them int64 with the same bits


def _fold(word: Tensor, shift: int) -> Tensor:
    """word ^ word >> shift, with an unsigned shift."""
    return word ^ (word >> shift & (_WORD >> shift) - 1)


def splitmix(seed: Tensor, n: Tensor) -> Tensor:
    """Output n of SplitMix64, on int64 tensors that stand for unsigned words."""
    word = seed + (n + 1) * (GAMMA - _WORD)
    word = _fold(word, 30) * (MULTIPLIERS[0] - _WORD)
    word = _fold(word, 27) * (MULTIPLIERS[1] - _WORD)
    return _fold(word, 31)


def draws(
    ids: Tensor, width: int, seed: int | Tensor, step: int, per_column: bool = True
) -> Tensor:
    """The 16-bit draws [len(ids), width] of int64 ids, or without `per_column` [len(ids), 1]."""
    key = torch.as_tensor(seed, device=ids.device).reshape(())
    for n in (0, step):
        key = splitmix(key, torch.full_like(key, n))
    words = splitmix(key, ids[:, None])
    a, b = words & _LOW | 1, words >> 32 & _LOW
    if not per_column:
        return b >> 16
    column = torch.arange(width, device=ids.device)
    r = splitmix(~key, column // 2) >> column % 2 * 32 & _LOW
    return (a * r + b & _LOW) >> 16


def unchecked_thresholds_of(p: Tensor) -> Tensor:
    return (p.double() * DRAWS + 0.5).floor().int()


def thresholds_of(p: Tensor) -> Tensor:
    """The int32 thresholds of rates. Checking their range waits for the device."""
    outside = ~((p >= 0) & (p <= 1))
    if outside.any():
        where = f" at index {int(outside.nonzero()[0])}" if p.dim() else ""
        raise ValueError(f"p must be in [0, 1], got {float(p[outside][0])}{where}")
    return unchecked_thresholds_of(p)


def check_rate(p: float) -> None:
    if not isinstance(p, (float, int, numbers.Real)):
        raise TypeError(f"p must be a float, a tensor or Rates, got {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"p must be in [0, 1], got {p}")


def check_rate_tensor(p: Tensor) -> None:
    if not isinstance(p, Tensor) or not p.is_floating_point():
        raise TypeError(f"p must be a floating-point tensor, got {getattr(p, 'dtype', type(p))}")
    if p.dim() > 1:
        raise ValueError(f"p must hold one rate for each source, got shape {tuple(p.shape)}")
    if p.requires_grad:
        raise ValueError("p requires grad, but the mask has no gradient; pass p.detach()")


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")


class Rates:
    """One drop rate for each source node, checked once, so that a call never waits for the device.

    It takes a tensor of `[sources]`, and stands wherever a rate does.

    Example:
        >>> rates = Rates(torch.tensor([0.1, 0.5, 0.9]))
        >>> len(rates)
        3
    """

    _any = True  # whether one of them drops anything

    def __init__(self, rates: Tensor) -> None:
        check_rate_tensor(rates)
        if rates.dim() != 1:
            raise ValueError("Rates takes one rate for each source; pass a single rate as a float")
        with torch.inference_mode(False):
            self._thresholds = thresholds_of(rates)
        self._any = bool(self._thresholds.any())

    @property
    def device(self) -> torch.device:
        return self._thresholds.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Rates":
        moved = Rates.__new__(Rates)
        moved._thresholds = self._thresholds.to(torch.device(device), non_blocking=non_blocking)
        moved._any = self._any
        return moved

    def __len__(self) -> int:
        return len(self._thresholds)

    def __repr__(self) -> str:
        return f"Rates(sources={len(self)}, device={self.device})"


torch.serialization.add_safe_globals([Rates])

Rate = float | Tensor | Rates
Seed = int | Tensor | None


class Mask(NamedTuple):
    """Selects one mask."""

    seed: int | Tensor | None = None  # an int64, by value or in a tensor; None keeps everything
    threshold: int = 0
    thresholds: Tensor | None = None  # replaces `threshold`: int32 [sources], or 0-d for all
    step: int = 0
    mode: str = "message"

    def at_step(self, step: int) -> "Mask":
        return Mask(self.seed, self.threshold, self.thresholds, step, self.mode)

    def with_thresholds(self, thresholds: Tensor) -> "Mask":
        return Mask(self.seed, 0, thresholds, self.step, self.mode)


KEEP_ALL = Mask()
