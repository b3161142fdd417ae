"""Draws the seed of a mask from the generator of its device."""

import threading

import torch
from torch import Tensor

from .torch_internals import is_recorded

_WORD = 2**64
_RESERVED = 4  # the smallest step of a CUDA generator's offset
_lock = threading.Lock()


def as_int64(seed: int) -> int:
    return seed - _WORD if seed >= _WORD // 2 else seed


def _scramble(word: int) -> int:
    """SplitMix64's finaliser: a bijection on 64 bits."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB % _WORD
    return word ^ word >> 31


def reserve_seed(generator: torch.Generator) -> int:
    """Advances a Philox generator on the host, and makes a seed of where it stood.

    Scrambled, so that neither torch's own kernels nor a neighbouring `manual_seed` share a key.
    """
    if hasattr(generator, "philox_state"):  # torch 2.14; atomic against torch's own draws
        seed, offset, _ = map(int, generator.philox_state(_RESERVED))
    else:
        with _lock:
            seed, offset = generator.initial_seed(), generator.get_offset()
            generator.set_offset(offset + _RESERVED)
    return as_int64(_scramble((_scramble(seed % _WORD) + offset + 1) % _WORD))


def draw_seed_tensor(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (1,), device=device)


def draw_seed(device: torch.device) -> int | Tensor:
    """By value where a tensor would cost a launch. Tracers and CUDA graphs need the tensor.

    A dispatch mode changes nothing: a checkpoint may run under one, and recompute outside it.
    """
    if device.type == "cuda" and not is_recorded() and not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[device.index]
        if generator.device == device:
            return reserve_seed(generator)
    return torch.randint(-(2**63), 2**63 - 1, (1,), device=device)
