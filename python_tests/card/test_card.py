"""Runs walk.py, with a stand-in for a GPU. Loading that changes torch for good."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..conftest import needs

HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_gpus_python_on_a_stand_in(pytestconfig, tmp_path):
    needs((torch.version.cuda or torch.version.hip) and "a torch without CUDA")
    home, library = Path(importlib.util.find_spec("torch").origin).parent, tmp_path / "hooks.so"
    linked = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
    compile_it = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", HERE / "hooks.cpp"]
    subprocess.run([*compile_it, *linked, "-o", library], check=True)
    start = f"import ctypes, pytest, sys; ctypes.CDLL({str(library)!r}); sys.exit(pytest.main())"
    command = [sys.executable, "-c", start, "-q", "--tb=short", HERE / "walk.py"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
