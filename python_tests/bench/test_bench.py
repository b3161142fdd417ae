"""The benchmarks run, at a tiny size. Nothing here looks at a time."""

import json
import re
import subprocess
import sys

import pytest
import torch

from bench import gpu_check, graphs, plot, report
from bench.contenders import Contenders
from bench.tables import fill_page
from dropmessage_kernels import backends


@pytest.mark.slow
def test_every_benchmark_runs_and_gets_a_table(pytestconfig, tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    chosen = "(arxiv and 16) or 128-both or 1M or build or overhead or variants or kernels"
    chosen += " or (GAT and not 0k and not flickr and not larger) or larger-LGConv"
    chosen += " or 1k-16 or (growth and EGNN) or (steps and GCN)"
    chosen += " or silu or small-EGNN or (order and 64) or 0.02 or (epoch and gcn and one)"
    options = ["--shrink=500", "--rounds=1", f"--results={results}", "-k", chosen]
    subprocess.run(
        [sys.executable, "-m", "pytest", "bench", *options], cwd=pytestconfig.rootpath, check=True
    )
    report.main([str(results), str(page)])
    assert all(f"<!-- {name} -->\n|" in page.read_text() for name in report._ROWS)
    assert "generated like ogbn-arxiv" in page.read_text()
    plot.main([str(results), str(tmp_path / "plot.png")])


def test_a_run_that_is_held_to_avx2_has_its_own_table():
    best = {"benchmark": "spmm", "graph": "flickr", "width": 7, "machine": "one"}
    best["seconds"] = {"fused": 1, "spmm: peer": 2}
    held = best | {"held_to": "avx2", "seconds": {"fused": 3, "spmm: peer": 2}}
    tables = report.tables([best, held])
    assert tables["spmm"].endswith("1 ratios on ogbn-arxiv and Flickr: 0.50.")
    assert tables["spmm, avx2"].endswith("1 ratios on ogbn-arxiv and Flickr: 1.50.")


def test_a_wrong_result_is_not_timed(monkeypatch):
    class Wrong:
        def gather_reduce(self, messages, reduce, out, *_):
            out.zero_()

    monkeypatch.setitem(backends.LOADERS, "wrong", lambda _: Wrong())
    contenders = Contenders(graphs.load("flickr", None, torch.device("cpu"), 500), 8, "float32")
    with pytest.raises(AssertionError, match="a wrong result"):
        contenders.fused("wrong")


def test_filling_a_page_keeps_its_text(tmp_path):
    (page := tmp_path / "page.md").write_text("a\n<!-- t -->\nold\n<!-- end -->\nb\n")
    fill_page(page, {"t": r"| new \| \1 |"})
    assert page.read_text() == "a\n<!-- t -->\n| new \\| \\1 |\n<!-- end -->\nb\n"
    fill_page(page, {"u": "more"})
    assert page.read_text().endswith("b\n\n## u\n\n<!-- u -->\nmore\n<!-- end -->\n")


def test_a_failed_stage_does_not_stop_the_others(tmp_path):
    commands = [["false"], ["no-such-tool"], ["sleep", "60"], ["echo", "hello"]]
    phases = [[gpu_check.Stage(c[0], 1 if c[0] == "sleep" else 60, [c])] for c in commands]
    assert not gpu_check.run(phases, tmp_path, "a test")
    outcomes = [
        row["outcome"] for row in json.loads((tmp_path / "stages.json").read_text())["stages"]
    ]
    assert [outcome.split()[0] for outcome in outcomes] == ["failed", "did", "ran", "passed"]
    assert "hello" in (tmp_path / "log.txt").read_text()


def test_the_check_on_a_gpu_has_every_file_with_gpu_tests(pytestconfig):
    tests = pytestconfig.rootpath / "python_tests"
    marks = re.compile(r"mark\.gpu|def test_\w+\([^)]*\b(device|target|build)\b[,)]")
    found = [
        str(p.relative_to(tests)) for p in tests.rglob("test_*.py") if marks.search(p.read_text())
    ]
    assert len(found) > 8
    assert [name for name in found if not name.startswith(gpu_check.GPU_TESTS)] == []
