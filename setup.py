"""Drives CMake. CMAKE_ARGS passes options on, as in CMAKE_ARGS=-DDROPMESSAGE_CUDA=OFF."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

PACKAGE = "dropmessage_kernels"
ROOT = Path(__file__).resolve().parent


def has_compiler() -> bool:
    chosen = shlex.split(os.environ.get("CXX", ""))[:1]
    return any(map(shutil.which, chosen or ["c++", "g++", "clang++"]))


class BuildLibraries(build_ext):
    def run(self) -> None:
        package = ROOT / PACKAGE if self.inplace else Path(self.build_lib).resolve() / PACKAGE
        for stale in package.glob("libdropmessage_*.so"):
            stale.unlink()
        if not has_compiler():
            self.warn("no C++ compiler was found: CPU tensors will take the SLOW reference path")
            return
        build = Path(self.build_temp).resolve()
        # The cache would name the tools of an earlier, deleted build environment.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        generator = ["-GNinja"] if shutil.which("ninja") else []
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        for arguments in (
            ["-S", str(ROOT), "-B", str(build), *generator, *options],
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)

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
