"""Shell scripts that stand in for compilers and other tools."""

import os

CUDA_11_7 = (35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87)
CUDA_12_4 = (*CUDA_11_7[2:], 89, 90)
CUDA_13_0 = (75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121)  # in nvcc's own order
_STEER_A_BUILD = ("CMAKE_", "CUDA", "CXX", "NVCC_", "TORCH_CUDA_")


def tool(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def toolkit(home, architectures=CUDA_13_0, otherwise="exit 0"):
    """A CUDA_HOME whose nvcc lists `architectures`, and runs `otherwise` for any other call."""
    listing = " ".join(f"sm_{number}" for number in architectures)
    script = f'case "$*" in *--list-gpu-code) printf "%s\\n" {listing};; *) {otherwise};; esac'
    return tool(home / "bin" / "nvcc", script).parents[1]


def environment(**variables):
    """This process's, with `variables` in place of its own settings for builds."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_STEER_A_BUILD)}
    return kept | {name: str(value) for name, value in variables.items()}
