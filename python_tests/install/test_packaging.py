"""Installs on machines unlike this one, with stand-in compilers. .ci/run tests a real wheel."""

import ctypes
import shutil
import subprocess
import sys
import zipfile

import pytest

from ..stand_ins import environment, tool, toolkit

NVCC = shutil.which("nvcc")
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")
INSTALL = ("setup.py", "build_ext", "--inplace")
SLOW_PATH = """
import sys, torch, dropmessage_kernels as dm
print(dm.drop_message(torch.ones(1, 4), torch.zeros(2, 1, dtype=int), seed=0).tolist())
print("cpu" in dm.available_backends(), "torch_geometric" in sys.modules)
"""


@pytest.fixture
def python(pytestconfig, tmp_path):
    """Runs Python in a copy of the project, whose kernels are emptied to compile at once, and
    which holds both libraries and both notes of an earlier install."""
    root = pytestconfig.rootpath
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(root / name, tmp_path)
    for name in ("csrc", "dropmessage_kernels"):
        shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for source in [*tmp_path.glob("csrc/cpu/*.cpp"), *tmp_path.glob("csrc/cuda/*.cu")]:
        source.write_text("")
    for name in ("cpu.so", "cpu.txt", "cuda.so", "cuda.txt"):
        (tmp_path / "dropmessage_kernels" / f"libdropmessage_{name}").write_text("stale")

    def run(*arguments, **variables):
        options = {"cwd": tmp_path, "env": environment(**variables), "capture_output": True}
        return subprocess.run([sys.executable, *arguments], text=True, **options)

    return run


def installed(tmp_path, process):
    """The libraries, loaded, and the notes' single lines, by the ends of their names."""
    assert process.returncode == 0, process.stdout + process.stderr
    found = {}
    for path in tmp_path.glob("dropmessage_kernels/libdropmessage_*"):
        name = path.name.removeprefix("libdropmessage_")
        (found[name],) = (
            path.read_text().splitlines() if path.suffix == ".txt" else [ctypes.CDLL(path)]
        )
    return found


def test_without_a_compiler_it_installs_and_warns(python, tmp_path):
    built = python(*INSTALL, CXX="no-such-compiler")
    notes = installed(tmp_path, built)
    assert set(notes) == {"cpu.txt", "cuda.txt"}
    assert all("no C++ compiler was found (tried no-such-compiler)" in n for n in notes.values())
    assert "SLOW" in built.stderr
    used = python("-c", SLOW_PATH)
    assert used.stdout.splitlines() == ["[[2.0, 0.0, 0.0, 2.0]]", "False False"]
    assert "SLOW reference path" in used.stderr


def test_a_wheel_carries_the_notes(python, tmp_path):
    compiler = tool(tmp_path / "c++", "echo no developer tools were found; exit 1")
    built = python("setup.py", "bdist_wheel", CXX=compiler)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        notes = [wheel.read(name).decode() for name in wheel.namelist() if "libdropm" in name]
    assert notes == [f"`{compiler} --version` failed; install a C++ compiler and reinstall\n"] * 2


@needs_cmake
def test_a_compile_error_fails_the_install(python, tmp_path):
    (tmp_path / "csrc/cpu/baseline.cpp").write_text("#error broken on purpose")
    built = python(*INSTALL, CMAKE_ARGS="-DDROPMESSAGE_CUDA=OFF")
    assert built.returncode != 0
    assert "broken on purpose" in built.stdout + built.stderr


@needs_cmake
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo libnvvm.so is missing >&2; exit 127", "libnvvm.so is missing"),
        ("echo In a.h: >&2; echo 'error: gcc 99; use 13' >&2; exit 1", "error: gcc 99; use 13"),
        # This one preprocesses, and fails only once CMake has taken it on.
        ('test "$1" = -E', "CMake Error"),
    ],
)
def test_a_failing_nvcc_is_reported(python, tmp_path, script, said):
    built = python(*INSTALL, CUDA_HOME=toolkit(tmp_path / "cuda", otherwise=script))
    found = installed(tmp_path, built)
    assert set(found) == {"cpu.so", "cuda.txt"}
    assert f"nvcc failed ({said}" in found["cuda.txt"]
    assert said in " ".join(built.stdout.split())


@needs_cmake
@needs_nvcc
@pytest.mark.slow
def test_a_kernel_that_nvcc_rejects_is_reported(python, tmp_path):
    (tmp_path / "csrc/cuda/edge_dot.cu").write_text("#error broken on purpose")
    built = python(*INSTALL, TORCH_CUDA_ARCH_LIST="8.0")
    found = installed(tmp_path, built)
    assert set(found) == {"cpu.so", "cuda.txt"}
    assert "broken on purpose" in found["cuda.txt"]
    assert "broken on purpose" in built.stderr


@needs_cmake
def test_an_architecture_that_nvcc_lacks_costs_only_the_cuda_library(python, tmp_path):
    variables = {"CUDA_HOME": toolkit(tmp_path / "cuda"), "TORCH_CUDA_ARCH_LIST": "Volta"}
    found = installed(tmp_path, python(*INSTALL, **variables))
    assert set(found) == {"cpu.so", "cuda.txt"}
    assert "compiles for sm_75 and newer, but TORCH_CUDA_ARCH_LIST is 'Volta'" in found["cuda.txt"]

    required = python(*INSTALL, CMAKE_ARGS="-DDROPMESSAGE_REQUIRE_CUDA=ON", **variables)
    assert required.returncode != 0
    assert "The CUDA kernels are required" in required.stdout


@needs_cmake
@needs_nvcc
@pytest.mark.slow
def test_the_toolkit_in_cuda_home_builds_what_it_can(python, tmp_path):
    calls = tmp_path / "calls"
    home = toolkit(tmp_path / "cuda", [80], f'echo "$@" >>{calls}; exec {NVCC} "$@"')
    found = installed(tmp_path, python(*INSTALL, CUDA_HOME=home, TORCH_CUDA_ARCH_LIST="7.5;8.0"))
    assert set(found) == {"cpu.so", "cuda.so"}
    (call,) = (line for line in calls.read_text().splitlines() if "gather_reduce.cu" in line)
    assert "sm_80" in call
    assert "sm_75" not in call


@needs_cmake
def test_macos_gets_a_library_of_the_same_name(python, tmp_path):
    # Refuses GNU's linker options as Apple's linker does, and translates Apple's for this machine.
    script = """
    for argument; do
      shift
      case $argument in
        *--as-needed*|*--exclude-libs*) echo "ld: unknown option: $argument" >&2; exit 1;;
        -dynamiclib) set -- "$@" -shared;;
        -install_name|@rpath/*|-Wl,-headerpad_max_install_names|-Wl,-search_paths_first) ;;
        *) set -- "$@" "$argument";;
      esac
    done
    exec c++ "$@"
    """
    options = "-DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DDROPMESSAGE_CUDA=OFF"
    options += f" -DCMAKE_INSTALL_NAME_TOOL={shutil.which('true')}"
    built = python(*INSTALL, CXX=tool(tmp_path / "apple-c++", script), CMAKE_ARGS=options)
    assert set(installed(tmp_path, built)) == {"cpu.so", "cuda.txt"}


@needs_cmake
@pytest.mark.parametrize(("system", "said"), [("Darwin", "broken on purpose"), ("Windows", "WSL")])
def test_other_systems_fall_back(python, tmp_path, system, said):
    (tmp_path / "csrc/cpu/baseline.cpp").write_text("#error broken on purpose")
    script = f"import platform, runpy, setuptools; platform.system = lambda: {system!r}\n"
    script += "runpy.run_path('setup.py')"
    built = python("-c", script, *INSTALL[1:], CMAKE_ARGS="-DDROPMESSAGE_CUDA=OFF")
    notes = installed(tmp_path, built)
    assert set(notes) == {"cpu.txt", "cuda.txt"}
    assert said in notes["cpu.txt"]
    assert "SLOW" in built.stderr
