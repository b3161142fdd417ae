"""Time and peak memory of a step, and the unfused models that ours are measured against."""

import copy
import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.nn import GCN, MessagePassing

from ..nn import convert
from .report import say


def seconds(step: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def resident_bytes(field: str = "VmRSS") -> int:
    """This process's memory, on Linux with glibc, after handing back what has been freed."""
    if field == "VmRSS":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int:
    """The most memory that a step holds beyond what was held before it.

    On the CPU this is resident memory, so it includes what native code allocates.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    step()
    return max(resident_bytes("VmHWM") - before, 0)


def with_unfused_dropout(model: torch.nn.Module, p: float) -> torch.nn.Module:
    """DropMessage as it is done without this package: `F.dropout` on the result of `message`."""
    for layer in model.modules():
        if isinstance(layer, MessagePassing):
            layer.register_message_forward_hook(lambda at, _, out: F.dropout(out, p, at.training))
    return model


def show_fused_and_unfused(data: Any, device: torch.device, backend: str, p: float = 0.3) -> None:
    x, edge_index = data.x[:].to(device), data.edge_index.to(device)
    model = GCN(x.shape[1], 64, 2, len(data.classes)).to(device)
    fused = convert(copy.deepcopy(model), p, backend=backend, verbose=False)
    say(f"One forward and backward step of PyG's 2-layer GCN, dropping messages at p = {p}:")
    for name, contender in (("fused", fused), ("unfused", with_unfused_dropout(model, p))):

        def step(contender: torch.nn.Module = contender) -> None:
            contender(x, edge_index).sum().backward()

        fastest = min(seconds(step, device) for _ in range(3))
        say(f"  {name:8}{1e3 * fastest:8.1f} ms{peak_bytes(step, device) / 1e6:8.0f} MB")
