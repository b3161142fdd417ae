"""Finds out whether Triton works on a GPU. That it imports does not show it."""

import functools

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from ...library import UnavailableError
from .strips import OPTIONS


@triton.jit
def probe_kernel(unused: tl.int32) -> None:
    pass


@functools.cache
def probe_triton(device: torch.device) -> GPUTarget:
    """Compiles and launches an empty kernel, without waiting for it. Returns what Triton targets.

    Triton builds its driver module and launcher on first use, with the machine's C compiler.
    """
    try:
        with torch.cuda.device(device):
            probe_kernel[(1,)](0, **OPTIONS)
            return triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton's failures have no common class
        raise UnavailableError(
            f"Triton cannot launch a kernel on {device} ({type(error).__name__}: "
            f"{' '.join(str(error).split()):.300}); it needs a C compiler, found through CC or "
            "the PATH, and Python's headers"
        ) from error
