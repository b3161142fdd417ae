"""The command that runs the paper's experiments, at a tiny size or without training."""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from bench.paper import __main__ as paper
from bench.paper import probes, sections
from bench.paper.cells import PUBLISHED, cells
from bench.paper.report import chosen_runs
from bench.paper.store import Store
from bench.paper.summary import missing, with_published
from dropmessage_kernels.train.config import Config
from dropmessage_kernels.train.data.arrays import load_arrays
from dropmessage_kernels.train.run import loop


@pytest.mark.slow
def test_the_papers_command_resumes(arrays, tmp_path, monkeypatch):
    data = load_arrays(arrays, Config())
    data.x, data.edge_index = torch.cat([data.x, data.x.square()], 1), data.edge_index[:, ::4]
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1).unique(dim=1)
    monkeypatch.setattr(sections, "load_dataset", lambda *_: data)
    monkeypatch.setattr(probes, "ATTACK", {"block_size": 500, "epochs": 2, "epochs_resampling": 1})
    monkeypatch.setattr("bench.paper.theory.SAMPLES", 10)
    chosen = [section for section in sections.SECTIONS if section != "molecules"]
    arguments = [
        *["--datasets", "cora", "--runs", "1", "--epochs", "2", "--out"],
        str(tmp_path),
        "--sections",
        *chosen,
    ]
    paper.main(arguments)
    page = (tmp_path / "report.md").read_text()
    assert all(f"<!-- {name} -->\n|" in page for name in [*chosen[:-1], "regulariser", "entropy"])
    assert "83.33 ± 0.59" in page
    monkeypatch.setattr(loop, "run", None)
    paper.main(arguments)
    assert (tmp_path / "report.md").read_text() == page


def test_one_option_reaches_every_published_cell(tmp_path, monkeypatch):
    kept, run = defaultdict(list), {"val": 0.5, "p": 0.4}
    monkeypatch.setattr(Store, "get", lambda self, key, *_: kept[self.path.stem].append(key) or run)
    monkeypatch.setattr(sections, "load_dataset", lambda *_: SimpleNamespace(metric="roc_auc"))
    paper.main(["--all", "--out", str(tmp_path), "--sections", *PUBLISHED["section"].unique()])
    runs = {section: pd.DataFrame(keys) for section, keys in kept.items()}
    assert missing(with_published(runs)) == "441 of the 441 cells on public data have runs."


def test_the_command_without_options_has_the_runs_of_the_page(pytestconfig, tmp_path, monkeypatch):
    shutil.copytree(pytestconfig.rootpath / "bench/results/paper", tmp_path / "out")
    page = Path(shutil.copy(pytestconfig.rootpath / "docs/paper.md", tmp_path))
    before = page.read_text()
    monkeypatch.setattr(loop, "run", None)
    monkeypatch.setattr(sections, "load_dataset", lambda *_: SimpleNamespace(metric="roc_auc"))
    paper.main(["--out", str(tmp_path / "out"), "--page", str(page)])
    assert page.read_text() == before


@pytest.mark.parametrize(
    ("section", "dataset", "model", "runs"),
    [("nodes", "cora", "gat", 5), ("nodes", "flickr", "gcn", 10), ("links", "pubmed", "gat", 3)],
)
def test_a_chosen_cell_has_the_runs_of_the_page_or_of_its_section(section, dataset, model, runs):
    options = SimpleNamespace(datasets=[dataset], models=[model], runs=None, all=False)
    assert cells(section, options) == {(dataset, model): runs}


def test_a_record_of_other_settings_is_neither_reused_nor_reported(tmp_path, monkeypatch):
    calls, scores = [], {"val": 0.5, "test": 0.5, "best_epoch": 1}
    monkeypatch.setattr(sections, "load_dataset", lambda *_: None)
    monkeypatch.setattr(loop, "run", lambda *_: calls.append(1) or SimpleNamespace(record=scores))
    arguments = f"--sections nodes --datasets cora --models gcn --runs 1 --out {tmp_path}"
    paper.main(arguments.split())
    content = json.loads((tmp_path / "nodes.json").read_text())
    for record in content["records"]:
        record["setup"] = "hidden=3"
        record["test"] = 0.123
    (tmp_path / "nodes.json").write_text(json.dumps(content))
    paper.main(arguments.split())
    assert len(calls) == 10
    assert len(Store(tmp_path / "nodes.json").records) == 10
    assert "12.3" not in (tmp_path / "report.md").read_text()


def test_two_commands_can_share_a_folder(tmp_path):
    first, second = Store(tmp_path / "nodes.json"), Store(tmp_path / "nodes.json")
    first.get({"seed": 0}, lambda: {"meanwhile": second.get({"seed": 1}, dict)["seed"]})
    assert [record["seed"] for record in second.records] == [1, 0]


def test_the_papers_rates_are_chosen_on_validation():
    cell = {"dataset": "cora", "model": "gcnii", "variant": "", "epochs": 1, "method": "edge"}
    runs = [(0.1, 0, 0.5, 0.9), (0.4, 0, 0.6, 0.1), (0.4, 1, 0.2, 0.1)]
    frame = pd.DataFrame(runs, columns=["p", "seed", "val", "test"]).assign(**cell)
    assert chosen_runs(frame)["p"].tolist() == [0.4, 0.4]
