"""The eager road on the stand-in, with its work counted in ledger.py.

Planner, tiles and schedules see the device. Only the last call, into the CPU's kernels, gets host
memory.
"""

import contextlib
from unittest import mock

from dropmessage_kernels import backends, library, torch_internals
from dropmessage_kernels.backends.native import Cpu
from dropmessage_kernels.generated import cpu
from dropmessage_kernels.graph.work import HUB_EDGES

from . import ledger, stand_in

_compile_kernel = cpu.compile_kernel


class _Library:
    """Counts the bytes of each tensor whose address is taken. One of the host's has no `host`."""

    def __init__(self):
        self.real, self.moved = library.cpu_library(), 0

    def __getattr__(self, name):
        return getattr(self.real, name)

    def address(self, tensor):
        self.moved += ledger.bytes_of(tensor)
        return tensor.host.data_ptr()


class Kernels(Cpu):
    def __init__(self):
        super().__init__(_Library())

    def _launch(self, name, m, own, reduce, launch=None):
        m.csr.work_list(HUB_EDGES)
        m.direction.packed.pop(self.library, None)  # so that the graph's arrays count each time
        super()._launch(name, m, own, reduce)
        ledger.launch(name, self.library.moved)
        self.library.moved = 0


def compile_kernel(kernel, library):
    """Of each array, a launch moves at most one row for each of its edges."""
    compiled = _compile_kernel(kernel, library)
    touched = {*kernel.loads.values(), *(sink.array for sink in kernel.sinks)}

    def run(arrays, stretch):
        compiled.run(arrays, stretch)
        edges, library.moved = stretch.end - stretch.first, 0
        notes = [t for name, t in arrays.items() for a in touched if name.startswith(f"{a.name}_")]
        moved = [
            min(tensor.nbytes, edges * tensor[:1].nbytes if tensor.dim() else tensor.nbytes)
            for tensor in (*notes, *(arrays[array.name] for array in touched))
        ]
        ledger.launch("generated", sum(moved) + 3 * 4 * edges)  # with both ends and the position

    return compiled._replace(run=run)


@contextlib.contextmanager
def _as_plain_tensors():
    """Modules hold `is_eager` by name, so its code is what has to change."""
    code = torch_internals.is_eager.__code__
    torch_internals.is_eager.__code__ = (lambda *values: True).__code__
    try:
        yield
    finally:
        torch_internals.is_eager.__code__ = code


@contextlib.contextmanager
def card():
    tolist, loaders = stand_in.OnCard.tolist, dict.fromkeys(("cuda", "triton"), lambda _: Kernels())
    with (
        stand_in.card(),
        mock.patch.object(stand_in, "OBSERVERS", [ledger.enter]),
        mock.patch.object(stand_in.OnCard, "tolist", lambda t: ledger.wait("tolist") or tolist(t)),
        mock.patch.dict(backends.LOADERS, loaders),
        mock.patch.object(cpu, "compile_kernel", compile_kernel),
        _as_plain_tensors(),
    ):
        yield
