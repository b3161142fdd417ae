"""The options and fixtures of `pytest bench`."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Our outputs are in huge pages, so all of torch's are. It reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Where our kernels are held to AVX2, so are the peers'.
if os.environ.get("DROPMESSAGE_ISA") == "avx2":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
    for library in ("FBGEMM", "MKL"):
        os.environ[f"{library}_ENABLE_INSTRUCTIONS"] = "AVX2"

import pytest
import torch

from . import graphs
from .race import CLOCKS, Race
from .report import tables

_RECORDS = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("dropmessage").addoption
    add("--data-dir", type=Path, help="holds the real graphs; missing ones are generated")
    add("--device", default="cpu")
    add("--clock", choices=CLOCKS, default="wall", help="device: count only a GPU's own work")
    add("--results", type=Path, help="each finished benchmark adds a line of JSON to this file")
    add("--rounds", type=int, help="default: each benchmark's own")
    add(
        "--shrink", type=int, default=1, help="for a trial: generate graphs this many times smaller"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_RECORDS] = []
    if (folder := config.getoption("data_dir")) and not folder.is_dir():
        raise pytest.UsageError(f"--data-dir {folder} is not a folder")
    measures_cpu = config.getoption("device") == "cpu" and config.getoption("shrink") == 1
    if config.getoption("clock") == "device" and measures_cpu:
        raise pytest.UsageError("--clock device needs --device cuda, or --shrink for a trial")
    if results := config.getoption("results"):
        results.parent.mkdir(parents=True, exist_ok=True)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    for name, table in tables(config.stash[_RECORDS]).items():
        terminalreporter.write_sep("-", name)
        terminalreporter.write_line(table)


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    device = torch.empty(0, device=pytestconfig.getoption("device")).device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # for cuSPARSE
    return device


@pytest.fixture
def gpu_or_trial(device: torch.device, pytestconfig: pytest.Config) -> None:
    if device.type != "cuda" and pytestconfig.getoption("shrink") == 1:
        pytest.skip("needs --device cuda, or --shrink for a trial")


@pytest.fixture(scope="session")
def load(pytestconfig: pytest.Config, device: torch.device) -> Callable[[str], graphs.Workload]:
    folder, shrink = pytestconfig.getoption("data_dir"), pytestconfig.getoption("shrink")
    return functools.lru_cache(1)(lambda name: graphs.load(name, folder, device, shrink))


@pytest.fixture
def race(request: pytest.FixtureRequest, benchmark: Any, device: torch.device) -> Race:
    def keep(record: dict[str, Any]) -> None:
        request.config.stash[_RECORDS].append(record)
        if path := request.config.getoption("results"):
            with path.open("a") as file:
                file.write(json.dumps(record) + "\n")

    torch.manual_seed(0)
    benchmark.group = request.function.__name__.removeprefix("bench_")
    option = request.config.getoption
    return Race(benchmark, device, option("rounds"), keep, option("clock"))
