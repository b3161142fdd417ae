"""Drives CMake. CMAKE_ARGS passes options on, as in CMAKE_ARGS=-DDROPMESSAGE_CUDA=OFF.

A library that is not built leaves a note in its place: libdropmessage_<name>.txt, with the reason
and the remedy on one line.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

PACKAGE = "dropmessage_kernels"
ROOT = Path(__file__).resolve().parent
# What a tool says went wrong, in preference to CMake's summary of it.
DIAGNOSTICS = (r"^.*(?:\berror(?: #[\w-]+)?|\bfatal) *:.*", r"^CMake Error.*\n.*", r".+(?=\s*\Z)")


def compiler_problem() -> str | None:
    """Why no library can be built here, or None."""
    if platform.system() == "Windows":
        return "the native kernels do not build on Windows; install under WSL"
    chosen = shlex.split(os.environ.get("CXX", ""))
    commands = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    if not (found := next((c for c in commands if shutil.which(c[0])), None)):
        names = ", ".join(command[0] for command in commands)
        return f"no C++ compiler was found (tried {names}); install one or set CXX, and reinstall"
    # macOS has a `c++` before it has a compiler.
    if subprocess.run([*found, "--version"], capture_output=True).returncode:
        return f"`{shlex.join(found)} --version` failed; install a C++ compiler and reinstall"
    return None


def cmake(*arguments: str | Path) -> None:
    """Shows the output as it comes, and keeps it for the CalledProcessError."""
    command, lines = ["cmake", *map(str, arguments)], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, "".join(lines))


def compile_libraries(build: Path, *extra_options: str) -> None:
    options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    generator = ["-GNinja"] if shutil.which("ninja") else []
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
    # The cache would name the tools of an earlier, deleted build environment.
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    cmake("-S", ROOT, "-B", build, *generator, *options, *extra_options)
    cmake("--build", build, "--parallel", jobs)


def diagnostic(output: str) -> str:
    matches = (re.search(pattern, output, re.MULTILINE) for pattern in DIAGNOSTICS)
    return next((" ".join(match[0].split())[:400] for match in matches if match), "no output")


class BuildLibraries(build_ext):
    def run(self) -> None:
        package = ROOT / PACKAGE if self.inplace else Path(self.build_lib).resolve() / PACKAGE
        package.mkdir(parents=True, exist_ok=True)
        for stale in package.glob("libdropmessage_*"):
            stale.unlink()
        if not (problem := compiler_problem()):
            try:
                return self.build_into(package)
            except subprocess.CalledProcessError as error:
                # On Linux the CPU kernels are known to build, so a failure is one to be fixed.
                if platform.system() == "Linux":
                    raise
                problem = f"the build failed on {platform.system()} ({diagnostic(error.output)})"
        self.warn(f"CPU tensors will take the SLOW reference path: {problem}")
        for name in ("cpu", "cuda"):
            (package / f"libdropmessage_{name}.txt").write_text(f"{problem}\n", "utf-8")

    def build_into(self, package: Path) -> None:
        build = Path(self.build_temp).resolve()
        try:
            compile_libraries(build)
        except subprocess.CalledProcessError as error:
            # A fault of CUDA's must not cost the CPU library. Any other fault fails again.
            if (build / "libdropmessage_cuda.txt").exists():
                raise
            failure = (
                f"nvcc failed ({diagnostic(error.output)}); reinstall with `pip install -v` to see "
                "all of its output, with CUDA_HOME for another toolkit, or with CUDAHOSTCXX for "
                "another host compiler"
            )
            compile_libraries(build, f"-DDROPMESSAGE_CUDA_FAILURE={failure}")
            self.warn(f"the CUDA kernels were not built: {failure}")
        cmake("--install", build, "--prefix", package)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class AnyPythonWheel(bdist_wheel):
    """The libraries do not link Python, so the wheel is tied to the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"{PACKAGE}.libraries", sources=[])],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
