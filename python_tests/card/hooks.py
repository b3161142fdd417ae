"""Lets a torch without CUDA make tensors that call themselves cuda:0. Load it before torch."""

import ctypes
import importlib.util
import subprocess
import tempfile
from pathlib import Path


def load():
    home, source = Path(importlib.util.find_spec("torch").origin).parent, Path(__file__)
    linked = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/hooks.so"
        subprocess.run([*command, source.with_suffix(".cpp"), *linked, "-o", library], check=True)
        ctypes.CDLL(library)
