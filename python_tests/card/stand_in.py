"""A device that calls itself cuda:0, for a torch without CUDA whose hooks.cpp has been loaded.

Its tensors hold host data, refuse to mix with the host's, and follow CUDA's autocast. `EVENTS` has
what would have waited, been read back or been recorded. eager.py runs our kernels on it.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from dropmessage_kernels.lazy import rules

DEVICE, EVENTS, CURRENT = torch.device("cuda", 0), [], SimpleNamespace(stream=0)
OBSERVERS = []
"""Each is given an operation, its arguments, and the tensors that it took and gave."""
_READS = ("_local_scalar_dense", "nonzero", "equal")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=DEVICE)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _on_host(op, args, kwargs or {})

    def __getitem__(self, index):
        return super().__getitem__(torch.as_tensor(index) if isinstance(index, list) else index)

    def tolist(self):
        EVENTS.append(("read", CURRENT.stream))
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def record_stream(self, stream):
        EVENTS.append(("recorded", stream.cuda_stream, id(self)))

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin, is_parameter = OnCard(self.host.clone()), isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def __repr__(self):
        return f"OnCard({self.host})"


def _check_devices(op, args, tensors):
    name, here = op.overloadpacket.__name__, [isinstance(t, OnCard) for t in tensors if t.dim()]
    if name in _INDEXING:
        mixes = not isinstance(args[0], OnCard)
    else:
        mixes = any(here) and not all(here) and name != "copy_"
    if mixes:
        raise RuntimeError(f"{op} got tensors of both devices")
    EVENTS.extend([("read", CURRENT.stream)] * (name in _READS))


def _on_host(op, args, kwargs):
    if op is torch.ops.prim.device.default:
        return DEVICE
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    involved, asked = any(isinstance(t, OnCard) for t in tensors), kwargs.get("device")
    stays = involved if asked is None else asked.type == "cuda"
    if not (involved or stays):
        return op(*args, **kwargs)
    if involved:
        _check_devices(op, args, tensors)
    owners = {id(getattr(t, "host", t)): t for t in tensors} if op._schema.is_mutable else {}
    own, named = tree_map(lambda t: getattr(t, "host", t), (args, dict(kwargs)))
    with torch.no_grad():
        out = op(*own, **named | ({"device": torch.device("cpu")} if asked and stays else {}))

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        owner = owners.get(id(value))
        if isinstance(owner, OnCard) and owner.shape != value.shape:  # resized by out=
            owner.data = OnCard(value)
        return owner if owner is not None else OnCard(value) if stays else value

    out = tree_map(back, out)
    made = [t for t in tree_leaves(out) if isinstance(t, torch.Tensor)]
    for observe in OBSERVERS:
        observe(op, args, kwargs, tensors, made)
    return out


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _on_host(op, args, kwargs or {})


def _stream(*_):
    number = CURRENT.stream
    return SimpleNamespace(
        cuda_stream=number,
        record_event=lambda: number,
        wait_event=lambda event: EVENTS.append(("waited", number, event)),
    )


def on_stream(number):
    return mock.patch.object(CURRENT, "stream", number)


@contextlib.contextmanager
def card():
    tensor, start_autocast = torch.tensor, torch.autocast.__init__

    def yes(*_, **__):
        return True

    def zero(*_, **__):
        return 0

    def autocast(*args, **kwargs):
        with mock.patch.multiple(torch.cuda, is_available=yes, is_bf16_supported=yes):
            start_autocast(*args, **kwargs)

    def raw_stream(device):
        return CURRENT.stream

    def new_tensor(data, device="cpu", **options):
        return tensor(data, **options).to(device or "cpu")

    def tensor_like(like, data, **options):
        return new_tensor(data, **{"dtype": like.dtype, "device": like.device} | options)

    idle = ("_lazy_init", "set_device", "synchronize", "current_device", "memory_allocated")
    idle += ("max_memory_allocated", "reset_peak_memory_stats", "is_current_stream_capturing")
    own = {"current_stream": _stream, "default_generators": (torch.Generator(),)}
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    with (
        mock.patch.multiple(torch.cuda, **dict.fromkeys(idle, zero), **own),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", raw_stream, create=True),
        mock.patch.object(torch, "tensor", new_tensor),
        mock.patch.object(torch.Tensor, "new_tensor", tensor_like),
        mock.patch.object(torch.autocast, "__init__", autocast),
        mock.patch.object(rules, "_ORDINARY", (*rules._ORDINARY, OnCard)),
        torch.autograd.set_multithreading_enabled(False),
        _Factories(),
    ):
        yield
