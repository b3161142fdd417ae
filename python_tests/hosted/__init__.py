"""Back ends whose kernels run in a child process: see runner.cpp."""

import ctypes
import fcntl
import functools
import platform
import shutil
import struct
import subprocess
from pathlib import Path

from dropmessage_kernels import abi
from dropmessage_kernels.backends.native import Cpu, Cuda
from dropmessage_kernels.library import CpuLibrary

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "hosted"
NAMES = ("sanitised-baseline", "sanitised-avx2", "emulated-avx512", "aarch64", "emulated-cuda")


def missing_tool(name):
    """What this machine lacks to run one of NAMES, or None."""
    cross = ["aarch64-linux-gnu-g++", "qemu-aarch64"] if name == "aarch64" else []
    if tool := next((t for t in ["make", "g++", *cross] if not shutil.which(t)), None):
        return tool
    if name != "sanitised-baseline" and platform.machine() != "x86_64":
        return "an x86-64 processor"
    if name == "sanitised-avx2" and "avx2" not in Path("/proc/cpuinfo").read_text():
        return "AVX2"
    if name == "emulated-avx512" and not Path("/usr/include/simde").exists():
        return "SIMDe"
    return None


def numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


class Runner:
    """Stands in for a Library. Its addresses are tickets for (address, size) pairs."""

    parallel, isa_number, run = 0, 0, CpuLibrary.run

    def __init__(self, name):
        BUILD.mkdir(parents=True, exist_ok=True)
        with open(BUILD / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run(["make", "-s", f"BUILD={BUILD}", BUILD / name], cwd=HERE, check=True)
        self.command = ["qemu-aarch64"] * (name == "aarch64") + [BUILD / name]
        self.process, self.tickets, self.extents = None, {}, [None]
        self.launch = "DmCuda" if name == "emulated-cuda" else "DmCpu"
        self.functions = {short: functools.partial(self.call, short) for short in abi.FUNCTIONS}

    def address(self, tensor):
        assert tensor.is_contiguous()
        extent = (tensor.data_ptr(), tensor.nbytes)
        if extent[0] and extent not in self.tickets:
            self.tickets[extent] = len(self.extents)
            self.extents.append(extent)
        return self.tickets.get(extent, 0)

    def call(self, name, problem, launch):
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        buffers, structs = {}, b""
        for declared, packed in ((abi.FUNCTIONS[name], problem), (self.launch, launch)):
            codes = abi.fields(declared).values()
            structs += numbers(len(codes))
            for code, (field,) in zip(codes, struct.iter_unpack("q", packed), strict=True):
                if code == "P" and field:
                    structs += numbers(1, buffers.setdefault(self.extents[field], len(buffers)))
                else:
                    structs += numbers(0, field)

        sent = [ctypes.string_at(*buffer) for buffer in buffers]
        request = [numbers(list(abi.FUNCTIONS).index(name), len(buffers))]
        for (address, size), content in zip(buffers, sent, strict=True):
            request += [numbers(size, address % 16), content]
        self.process.stdin.write(b"".join([*request, structs]))
        self.process.stdin.flush()

        reply = self.process.stdout
        length = reply.read(8)
        assert length, f"{name} crashed with status {self.process.wait()}; see the captured stderr"
        error = reply.read(*struct.unpack("q", length))
        for (address, size), content in zip(buffers, sent, strict=True):
            if (received := reply.read(size)) != content:
                ctypes.memmove(address, received, size)
        return error


class EmulatedCuda(Cuda):
    def _stream(self, device):
        return 0


@functools.cache
def runner(name):
    return Runner(name)


def load(name, device):
    return EmulatedCuda(runner(name)) if name == "emulated-cuda" else Cpu(runner(name))
