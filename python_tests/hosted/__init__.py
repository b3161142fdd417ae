"""Back ends whose kernels run in a child process: see runner.cpp."""

import ctypes
import fcntl
import functools
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import torch

from dropmessage_kernels.backends.native import Cpu, Cuda

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "hosted"
FUNCTIONS = ("gather_reduce", "edge_dot", "narrow", "sort")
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
    return b"".join(struct.pack("d" if isinstance(v, float) else "q", v) for v in values)


class Runner:
    """Stands in for dropmessage_kernels.library.Library and CpuLibrary."""

    def __init__(self, name):
        BUILD.mkdir(parents=True, exist_ok=True)
        with open(BUILD / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run(["make", "-s", f"BUILD={BUILD}", BUILD / name], cwd=HERE, check=True)
        self.command = ["qemu-aarch64"] * (name == "aarch64") + [BUILD / name]
        self.process = None

    def run(self, name, problem):
        self.call(name, problem, (None, torch.get_num_threads(), 0))

    def call(self, name, problem, launch):
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        buffers, structs = {}, b""
        for fields in (problem, launch):
            structs += numbers(len(fields))
            for field in fields:
                if not isinstance(field, torch.Tensor):
                    structs += numbers(0, 0 if field is None else field)
                elif field.data_ptr() == 0:
                    structs += numbers(0, 0)
                else:
                    assert field.is_contiguous()
                    key = (field.data_ptr(), field.nbytes)
                    structs += numbers(1, buffers.setdefault(key, len(buffers)))

        sent = [ctypes.string_at(*buffer) for buffer in buffers]
        request = [numbers(FUNCTIONS.index(name.split("_", 2)[2]), len(buffers))]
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
        if error:
            raise RuntimeError(f"{name} failed: {error.decode()}")


class EmulatedCuda(Cuda):
    def _stream(self, device):
        return 0


@functools.cache
def runner(name):
    return Runner(name)


def load(name, device):
    return EmulatedCuda(runner(name)) if name == "emulated-cuda" else Cpu(runner(name))
