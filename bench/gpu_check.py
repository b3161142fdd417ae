"""Builds, tests, sanitises, benchmarks and sweeps the GPU kernels, offline, within 10 minutes.

A stage that fails or runs out of time stops no other, and results are written as they come.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import report
from .tables import from_dicts

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 570
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GPU_TESTS = (
    "backends",
    "generated",
    "graph",
    "ops",
    "lazy/test_map_messages.py",
    "nn/test_layers.py",
)
"""The files with tests that are marked gpu. They need no package beyond those in docs/gpu.md."""
_SMALL_CASE = [
    *("python_tests/backends/test_gpu.py", "python_tests/generated/test_kernels.py"),
    *("-k", "other_launch_parameters or forces"),
]


@dataclass
class Stage:
    name: str
    seconds: int  # its time limit
    commands: list[list[str]]
    variables: dict[str, str] = field(default_factory=dict)


def plan(out: Path, data_dir: Path | None, rehearse: bool) -> list[list[Stage]]:
    """Phases, whose stages run side by side. A benchmark has the machine to itself."""
    major, minor = (9, 0) if rehearse else torch.cuda.get_device_capability()
    cores, folder = os.cpu_count() or 1, "build/gpu_check"
    for_this_gpu = ["-DDROPMESSAGE_REQUIRE_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={major}{minor}"]
    build = [
        ["cmake", "-S", ".", "-B", folder, *for_this_gpu],
        ["cmake", "--build", folder, "--parallel", str(cores)],
        ["cmake", "--install", folder, "--prefix", "dropmessage_kernels"],
    ]

    # A rehearsal runs the CUDA source in the tests' emulator, which has the host's sanitisers.
    files = [f"python_tests/{name}" for name in GPU_TESTS]
    selection = ["-k", "emulated-cuda and known_masks"] if rehearse else ["-m", "gpu"]
    shards, one_thread = max(min(cores - 4, 12), 2), {"OMP_NUM_THREADS": "1"}
    checks = [
        Stage(
            f"tests {shard + 1} of {shards}",
            150,
            [[*PYTEST, *files, *selection, f"--shard={shard}/{shards}"]],
            one_thread,
        )
        for shard in range(shards)
    ]
    for tool in ("memcheck", "racecheck"):
        sanitiser = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitiser += ["--report-api-errors=no"]  # a failed launch raises in the test
        for kernel in (
            "gather_reduce",
            "merge_hubs",
            "edge_dot",
            "generated",
            "merge_pieces",
            "blank_empty_rows",
        ):
            sanitiser += ["--kernel-name", f"kns={kernel}_kernel"]
        command = (
            [*PYTEST, *_SMALL_CASE]
            if rehearse
            else [*sanitiser, *PYTEST, *_SMALL_CASE, "-m", "gpu"]
        )
        checks.append(Stage(tool, 150, [command], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}))
    training = [sys.executable, "-m", "examples.mesh_graph_net", "--steps=20"]
    checks.append(
        Stage("training", 150, [[*training, "--device", "cpu" if rehearse else "cuda"]], one_thread)
    )
    static = ["--arch", f"{major}{minor}", "--json", str(out / "static.json")]
    checks.append(
        Stage("static report", 150, [[sys.executable, "-m", "bench.static_report", *static]])
    )

    bench = [*PYTEST, "--device=cpu" if rehearse else "--device=cuda"]
    trial = ["--shrink=1000", "--rounds=1"]
    if not rehearse:
        warm_up = [
            *bench,
            *trial,
            "bench/bench_gpu.py",
            "-k",
            "bench_sweep and arxiv or bench_kernels",
        ]
        checks.append(Stage("compile for the sweep", 150, [warm_up], one_thread))
    bench += [f"--results={out / 'results.jsonl'}", *(trial if rehearse else [])]
    bench += [f"--data-dir={data_dir}"] if data_dir else []
    op = ["bench/bench_gpu.py::bench_small", "bench/bench_gpu.py::bench_gpu"]
    others = ["bench/bench_gpu.py::bench_kernels", "bench/bench_models.py"]
    others += ["bench/bench_layers.py::bench_layers", "bench/bench_cudnn.py"]
    others += ["bench/bench_batches.py"]
    # Device times vary little, and the sweep needs no other: launch parameters are the device's.
    on_device = ["--clock=device", "--rounds=1" if rehearse else "--rounds=3"]
    timed = {
        "the op, wall time": (150, op),
        "generated kernels, wall time": (
            90,
            ["bench/bench_tiles.py", "-k", "not growth and (silu or EdgeConv or GATv2)"],
        ),
        "the op, device time": (150, op + on_device),
        "other kernels and models, wall time": (90, others),
        "other kernels and models, device time": (90, others + on_device),
        "sweep, device time": (60, ["bench/bench_gpu.py::bench_sweep", *on_device]),
    }
    return [
        [Stage("build", 120, build)],
        checks,
        *([Stage(name, limit, [bench + chosen])] for name, (limit, chosen) in timed.items()),
    ]


def execute(stage: Stage, seconds: float) -> tuple[str, str]:
    """The outcome and the output."""
    deadline, outcome = time.monotonic() + seconds, "passed"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        for command in stage.commands:
            options: dict[str, Any] = {"stdout": log, "stderr": log, "start_new_session": True}
            try:
                process = subprocess.Popen(
                    command, cwd=ROOT, env=os.environ | stage.variables, **options
                )
                if status := process.wait(max(deadline - time.monotonic(), 0)):
                    outcome = f"failed with status {status}"
            except OSError as error:
                outcome = f"did not start: {error}"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                outcome = "ran out of time"
            if outcome != "passed":
                break
        log.seek(0)
        return outcome, log.read()


def run(phases: list[list[Stage]], out: Path, title: str, patience: float = 1) -> bool:
    """Whether every stage passed. `patience` multiplies all time limits."""
    deadline, lock = time.monotonic() + patience * TOTAL_SECONDS, threading.Lock()
    rows: list[dict[str, Any]] = []

    def finish(stage: Stage) -> None:
        start = time.monotonic()
        outcome, output = execute(stage, min(patience * stage.seconds, deadline - start))
        with lock:
            rows.append(
                {
                    "stage": stage.name,
                    "outcome": outcome,
                    "seconds": round(time.monotonic() - start),
                }
            )
            print(*rows[-1].values(), sep=", ", flush=True)
            with (out / "log.txt").open("a") as log:
                log.write(f"===== {stage.name}: {outcome}\n{output}\n")
            (out / "stages.json").write_text(json.dumps({"title": title, "stages": rows}, indent=1))
            results = out / "results.jsonl"
            tables = report.tables(report.read(results)) if results.exists() else {}
            parts = [
                f"## {name}\n\n{table}\n"
                for name, table in ({"stages": from_dicts(rows)} | tables).items()
            ]
            (out / "report.md").write_text("\n".join([f"# {title}\n", *parts]), encoding="utf-8")

    for phase in phases:
        with ThreadPoolExecutor(len(phase)) as pool:
            list(pool.map(finish, phase))
    return all(row["outcome"] == "passed" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs", time.strftime("gpu-%Y%m%d-%H%M%S")), metavar="DIR")
    add(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="holds graphs/ogbn-arxiv.npz and graphs/flickr.npz",
    )
    add("--rehearse", action="store_true", help="go through every stage without a GPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; pass --rehearse to go through the stages without one")
    out = options.out.resolve()
    if (out / "stages.json").exists():
        parser.error(f"{out} already holds results")
    out.mkdir(parents=True, exist_ok=True)
    phases = plan(out, options.data_dir and options.data_dir.resolve(), options.rehearse)
    if options.rehearse:
        passed = run(phases, out, "A rehearsal on the CPU: no figure here is a GPU's", patience=10)
    else:
        passed = run(phases, out, torch.cuda.get_device_name())
    print((out / "report.md").read_text(encoding="utf-8"))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
