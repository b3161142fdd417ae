"""Counts what a GPU would do: launches with their bytes, waits, atomics and live memory.

A launch moves each of its tensors once, as Inductor counts too.
"""

import math
import weakref
from dataclasses import dataclass, field

import torch

_NO_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided")
_NO_LAUNCH += ("_unsafe_view", "lift_fresh", "detach", "resize_")
_ONLY_WRITES = ("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "zero_", "fill_")
_READS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select", "bincount")
_READS += ("_unique2", "unique_dim", "unique_consecutive")
_ATOMIC = ("index_add", "scatter_add", "embedding_dense_backward")


@dataclass
class Ledger:
    launches: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    atomics: list[str] = field(default_factory=list)
    moved: int = 0
    held: int = 0  # beyond what was held when it was opened
    peak: int = 0


_open, _storages = [Ledger()], set()


def count(step):
    """The Ledger of one call."""
    _open[0] = ledger = Ledger()
    step()
    _open[0] = Ledger()
    return ledger


def bytes_of(tensor):
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size if stride else min(size, 1) for size, stride in sizes) * tensor.itemsize


def launch(name, moved):
    _open[0].launches.append(name)
    _open[0].moved += moved


def wait(name):
    _open[0].waits.append(name)


def _free(key, size):
    _storages.remove(key)
    _open[0].held -= size


def _allocate(host):
    storage, ledger = host.untyped_storage(), _open[0]
    if id(storage) not in _storages:
        _storages.add(id(storage))
        weakref.finalize(storage, _free, id(storage), storage.nbytes())
        ledger.held += storage.nbytes()
        ledger.peak = max(ledger.peak, ledger.held)


def _waits(name, args, kwargs, given, made):
    if name in ("_to_copy", "copy_"):  # to the host, or from its pageable memory
        source, to = given[-1], made[0]
        return source.device != to.device and bool(source.is_cuda or source.dim())
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("index", "index_put", "index_put_"):
        indices = [index for index in args[1] if index is not None]
        is_fill = name != "index" and args[2].numel() == 1 and len(indices) == 1
        is_masked = any(index.dtype == torch.bool for index in indices) and not is_fill
        return is_masked or any(index.dim() and not index.is_cuda for index in indices)
    return name in _READS


def enter(op, args, kwargs, given, made):
    """An operation of torch's that involves the device, with the tensors that it took and gave."""
    name = op.overloadpacket.__name__
    for tensor in made:
        if tensor.is_cuda:
            _allocate(tensor.host)
    if op.is_view or name in _NO_LAUNCH:
        return
    if _waits(name, args, kwargs, given, made):
        wait(name)
    launch(name, sum(map(bytes_of, made if name in _ONLY_WRITES else given + made)))
    if name.rstrip("_") in _ATOMIC and made[0].is_floating_point():
        _open[0].atomics.append(name)
