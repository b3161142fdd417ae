"""Building without a compiler, and with a broken source. .ci/run tests a real wheel."""

import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def build(pytestconfig, tmp_path):
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    for name in ("csrc", "dropmessage_kernels"):
        shutil.copytree(pytestconfig.rootpath / name, tmp_path / name)

    def run(*arguments, **variables):
        options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True}
        return subprocess.run([sys.executable, *arguments], text=True, **options)

    return run


SLOW_PATH = """
import sys, torch, dropmessage_kernels as dm
print(dm.drop_message(torch.ones(1, 4), torch.zeros(2, 1, dtype=int), seed=0).tolist())
print("cpu" in dm.available_backends(), "torch_geometric" in sys.modules)
"""


def test_without_a_compiler_it_installs_and_warns(build):
    built = build("setup.py", "build_ext", "--inplace", CXX="no-such-compiler")
    assert built.returncode == 0
    assert "SLOW" in built.stderr
    used = build("-c", SLOW_PATH)
    assert used.stdout.splitlines() == ["[[2.0, 0.0, 2.0, 2.0]]", "False False"]
    assert "SLOW reference path" in used.stderr


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_compile_error_fails_the_install(build, tmp_path):
    for source in (tmp_path / "csrc" / "cpu").glob("*.cpp"):
        source.write_text("#error broken on purpose")
    built = build("setup.py", "build_ext", "--inplace", CMAKE_ARGS="-DDROPMESSAGE_CUDA=OFF")
    assert built.returncode != 0
    assert "broken on purpose" in built.stdout + built.stderr


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("requested", "chosen"),
    [
        ("8.0 9.0+PTX", "80-real;90-real;90-virtual"),
        ("Hopper", "90-real;90-virtual"),
        ("h100", "like 8.0"),
    ],
)
def test_torch_cuda_arch_list(pytestconfig, monkeypatch, requested, chosen):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    script = pytestconfig.rootpath / "csrc" / "cuda" / "architectures.cmake"
    run = subprocess.run(["cmake", "-P", script], capture_output=True, text=True)
    assert chosen in " ".join((run.stdout + run.stderr).split())
