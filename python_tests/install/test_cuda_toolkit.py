"""Which nvcc the build takes, and which architectures it asks of it."""

import os
import re
import shutil
import subprocess

import pytest
from torch.utils.cpp_extension import _get_cuda_arch_flags

from ..stand_ins import CUDA_11_7, CUDA_12_4, CUDA_13_0, environment, tool, toolkit

CMAKE = shutil.which("cmake")
pytestmark = pytest.mark.skipif(not CMAKE, reason="needs CMake")
DEFAULT = "75-real;80-real;90-real;90-virtual;100-real;120-real"


@pytest.fixture
def configure(pytestconfig):
    """Everything that the choice prints, on one line."""

    def run(*options, **variables):
        command = [CMAKE, *options, "-P", pytestconfig.rootpath / "csrc/cuda/architectures.cmake"]
        done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return " ".join((done.stdout + done.stderr).split())

    return run


def chosen(output):
    return re.search(r"CUDA architectures: (\S+)", output)[1]


@pytest.mark.parametrize(
    ("supported", "expected"),
    [
        (CUDA_11_7, "75-real;80-real;87-virtual"),
        (CUDA_12_4, "75-real;80-real;90-real;90-virtual"),
        (CUDA_13_0, DEFAULT),
        (CUDA_13_0[6:], "90-real;90-virtual;100-real;120-real"),
    ],
)
def test_the_default_follows_nvcc(configure, tmp_path, supported, expected):
    output = configure(CUDA_HOME=toolkit(tmp_path, supported))
    assert chosen(output) == expected
    assert "Warning" not in output


@pytest.mark.parametrize(
    "requested",
    [
        *("Kepler", "Kepler+Tesla", "Maxwell", "Maxwell+Tegra", "Pascal", "Volta", "Volta+Tegra"),
        *("Turing", "Ampere", "Ampere+Tegra", "Ampere+Tegra+PTX", "Ada", "Hopper", "Blackwell"),
        *("Blackwell+Tegra", "8.0 9.0+PTX", "7.5;Hopper 12.0", "9.0a+PTX", "10.0a;10.0"),
    ],
)
def test_a_list_means_what_it_does_to_torch(configure, tmp_path, monkeypatch, requested):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    codes = re.findall(r"code=(sm|compute)_(\d+)", " ".join(_get_cuda_arch_flags()))
    expected = {f"{number}-{'real' if kind == 'sm' else 'virtual'}" for kind, number in codes}
    home = toolkit(tmp_path, {*CUDA_11_7, *CUDA_13_0})
    output = configure(CUDA_HOME=home, TORCH_CUDA_ARCH_LIST=requested)
    assert sorted(chosen(output).split(";")) == sorted(expected)


@pytest.mark.parametrize(
    ("requested", "expected", "said"),
    [
        ("7.0;8.0", "80-real", "sm_70 is left out"),
        ("Pascal Hopper", "90-real;90-virtual", "sm_60 is left out, sm_61 is left out"),
        ("Rubin", "103-virtual", "sm_107 gets the PTX of sm_103"),
        ("7.0", "none,", "compiles for sm_75 and newer, but TORCH_CUDA_ARCH_LIST is '7.0'"),
        ("8.0 h100", "none,", "TORCH_CUDA_ARCH_LIST has 'h100'; write entries like 8.0"),
    ],
)
def test_what_nvcc_lacks_is_reported(configure, tmp_path, requested, expected, said):
    output = configure(CUDA_HOME=toolkit(tmp_path), TORCH_CUDA_ARCH_LIST=requested)
    assert chosen(output) == expected
    assert said in output


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [("echo 12.0; echo 8.6; echo 8.6", "86-real;120-real;120-virtual"), ("exit 9", DEFAULT)],
)
@pytest.mark.parametrize("requested", ["native", "Auto"])
def test_native_is_the_gpus_of_the_machine(configure, tmp_path, requested, gpus, expected):
    folder = tool(tmp_path / "driver" / "nvidia-smi", gpus).parent
    path = f"{folder}:{os.environ['PATH']}"
    output = configure(CUDA_HOME=toolkit(tmp_path), PATH=path, TORCH_CUDA_ARCH_LIST=requested)
    assert chosen(output) == expected
    assert ("shows no GPU" in output) == (expected == DEFAULT)


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("86", "86-real;86-virtual"),
        ("70;80-real;90a-virtual", "80-real;90-virtual"),
        ("all-major", "75-real;80-real;90-real;100-real;110-real;120-real;120-virtual"),
        ("all", "".join(f"{number}-real;" for number in sorted(CUDA_13_0)) + "121-virtual"),
        ("OFF", "left"),
    ],
)
def test_cmakes_own_list_comes_first(configure, tmp_path, requested, expected):
    option = f"-DCMAKE_CUDA_ARCHITECTURES={requested}"
    output = configure(option, CUDA_HOME=toolkit(tmp_path), TORCH_CUDA_ARCH_LIST="7.5")
    assert chosen(output) == expected


def test_the_order_of_the_variables(configure, tmp_path):
    variables = {"CUDA_HOME": toolkit(tmp_path)}
    rising = {"CUDAARCHS": 89, "TORCH_CUDA_ARCH_LIST": 80, "CMAKE_CUDA_ARCHITECTURES": 86}
    for name, number in rising.items():
        variables[name] = f"{number}-real"
        assert chosen(configure(**variables)) == variables[name]


def test_the_order_in_which_nvcc_is_found(configure, tmp_path):
    # Every search is confined to tmp_path, which hides this machine's own toolkit.
    confined = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY"]
    homes = [toolkit(tmp_path / name) for name in ("a", "b", "c", "d", "usr/local/cuda")]
    nvccs = [home / "bin" / "nvcc" for home in homes]
    variables = {"CUDA_HOME": homes[1], "CUDA_PATH": homes[2], "PATH": homes[3] / "bin"}
    output = configure(*confined, CUDACXX=f"{nvccs[0]} -ccbin g++", **variables)
    assert f"nvcc: {nvccs[0]}" in output
    assert chosen(output) == DEFAULT
    for nvcc in nvccs[1:]:
        assert f"nvcc: {nvcc} " in configure(*confined, **variables)
        nvcc.unlink()
    assert "nvcc was not found" in configure(*confined, **variables)
