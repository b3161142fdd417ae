"""Chooses a back end: by name, or for "auto" from a fixed table."""

import functools
import importlib.util
import warnings
from collections.abc import Callable

import torch

from ..library import UnavailableError, cpu_library
from .interface import Backend
from .native import Cpu, Cuda, cuda_library, probe_cuda
from .reference import Reference

AUTO = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
"""For each kind of device, the back ends that "auto" tries before it takes the reference."""


def _require(device: torch.device, kind: str) -> None:
    if device.type != kind:
        raise UnavailableError(f"it takes {kind} tensors, and these are on device {device}")
    if kind == "cuda" and not torch.cuda.is_available():
        raise UnavailableError("torch sees no GPU")


def _load_cpu(device: torch.device) -> Backend:
    _require(device, "cpu")
    return Cpu(cpu_library())


def _load_cuda(device: torch.device) -> Backend:
    if torch.version.hip:
        raise UnavailableError("this torch is for ROCm, and the CUDA kernels are for NVIDIA's GPUs")
    library = cuda_library()
    _require(device, "cuda")
    probe_cuda(device.index)
    return Cuda(library)


def _load_triton(device: torch.device) -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise UnavailableError("the triton package is not installed")
    try:
        from .triton import INTERPRETED, Triton
        from .triton.probe import probe_triton
    except (ImportError, OSError) as error:
        raise UnavailableError(f"the triton package does not load: {error}") from error
    if INTERPRETED:
        return Triton()
    try:
        _require(device, "cuda")
    except UnavailableError as error:
        raise UnavailableError(f"{error}; TRITON_INTERPRET=1 runs it on the CPU") from None
    return Triton(probe_triton(device))


def _load_reference(device: torch.device) -> Backend:
    if device.type == "mps":
        raise UnavailableError(
            "MPS has no float64 and no segment_reduce; move the model to the CPU"
        )
    return Reference()


LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": _load_cpu,
    "cuda": _load_cuda,
    "triton": _load_triton,
    "reference": _load_reference,
}


def check_backend(name: str) -> None:
    if name != "auto" and name not in LOADERS:
        raise ValueError(f"backend must be one of auto, {', '.join(LOADERS)}, got {name!r}")


def why_not(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device, or None if it can."""
    try:
        LOADERS[name](device)
    except UnavailableError as error:
        return str(error)
    return None


@functools.cache
def resolve(name: str, device: torch.device) -> str:
    """The name of the back end that `name` stands for on a device."""
    if name != "auto":
        return name
    reasons = []
    for candidate in AUTO.get(device.type, ()):
        if (reason := why_not(candidate, device)) is None:
            return candidate
        reasons.append(f"{candidate}: {reason}")
    _load_reference(device)  # which refuses a device that it cannot run on
    warnings.warn(
        f"dropmessage-kernels is on its SLOW reference path for device {device} "
        f"({'; '.join(reasons) or 'there are no kernels for it'})",
        RuntimeWarning,
        stacklevel=2,
    )
    return "reference"


@functools.cache
def select(name: str, device: torch.device) -> Backend:
    name = resolve(name, device)
    try:
        return LOADERS[name](device)
    except UnavailableError as error:
        raise UnavailableError(f"backend={name!r} cannot run: {error}") from None


def backend_problems() -> dict[str, str | None]:
    """For each back end, why it cannot run on this machine, or None if it can."""
    gpu = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return {
        name: why_not(name, gpu if name in AUTO["cuda"] else torch.device("cpu"))
        for name in LOADERS
    }


def available_backends() -> list[str]:
    """The names of the back ends that can run on this machine.

    Example:
        >>> "reference" in available_backends()
        True
    """
    return [name for name, problem in backend_problems().items() if problem is None]
