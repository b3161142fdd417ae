"""Runs that commit 21fe9ac saved: each once finished, and once stopped on its way."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train import predict
from dropmessage_kernels.train.results import load_model

ON_NODES = ["gcn", "gat", "pygs-gat", "appnp", "dagnn", "gcnii"]
TABLES = ["--nodes", "nodes.csv", "--edges", "edges.csv"]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "saved" / "runs_21fe9ac.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ON_NODES)
def test_a_model_gives_its_old_scores(name):
    scores = predict(f"{name}/finished", nodes="nodes.csv", edges="edges.csv").predictions
    old = pd.read_csv(f"{name}/finished/predictions.csv").drop(columns="split")
    pd.testing.assert_frame_equal(scores, old, check_dtype=False, atol=1e-6)


@pytest.mark.parametrize("name", [*ON_NODES, "npz"])
def test_a_checkpoint_ends_with_the_weights_that_it_would_have_had(name):
    command, files = ("compare", ["--dataset", "cora.npz"]) if name == "npz" else ("train", TABLES)
    assert main([command, "--resume", f"{name}/stopped", *files]) == 0
    states = (load_model(f"{name}/{end}/model.pt").state_dict() for end in ("stopped", "finished"))
    torch.testing.assert_close(*states)
    assert main([command, "--resume", f"{name}/finished"]) == 0


@pytest.mark.parametrize(("name", "epochs_done"), [("link", 2), ("directed-link", 0)])
def test_a_link_checkpoint_goes_on_unless_its_links_had_leaked(capsys, name, epochs_done):
    assert main(["train", "--resume", f"{name}/stopped", *TABLES]) == 0
    assert f"and {epochs_done} epoch(s)" in capsys.readouterr().err
    assert json.loads(Path(name, "stopped/results.json").read_text())["runs"][0]["epochs"] == 4
    if epochs_done:
        now, old = (pd.read_csv(f"link/{end}/predictions.csv") for end in ("stopped", "finished"))
        assert len(now.query("label == 1").merge(old, on=["source", "target"])) == now.label.sum()


def test_pickled_networks_give_their_old_outputs():
    path = Path(__file__).parents[1] / "saved" / "networks_21fe9ac.pt"
    for network, inputs, expected in torch.load(path, weights_only=False).values():
        torch.testing.assert_close(network(*inputs), expected)
