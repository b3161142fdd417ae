"""Runs walk.py, with a stand-in for a GPU. Loading that changes torch for good."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..conftest import needs

HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_gpus_python_on_a_stand_in(pytestconfig):
    needs((torch.version.cuda or torch.version.hip) and "a torch without CUDA")
    start = "from python_tests.card import hooks; hooks.load(); import pytest; exit(pytest.main())"
    command = [sys.executable, "-c", start, "-q", "--tb=short", HERE / "walk.py"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
