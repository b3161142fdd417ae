"""The stand-in's back end: the CPU's kernels on its host memory, with a GPU's schedule."""

from dropmessage_kernels import library
from dropmessage_kernels.backends.native import Cpu
from dropmessage_kernels.generated import cpu
from dropmessage_kernels.graph.work import HUB_EDGES

from . import ledger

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
