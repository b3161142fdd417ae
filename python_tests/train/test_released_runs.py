"""Runs that commits 21fe9ac and 3ac2ee8 saved: each once finished, and once stopped on its way."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train import predict
from dropmessage_kernels.train.results import load_model

SAVED = Path(__file__).parents[1] / "saved"
MASKED = [f"21fe9ac/{name}" for name in ("gcn", "gat", "pygs-gat", "appnp", "dagnn", "gcnii")]
# These drop nothing. Their tables have columns that today's rules read in another way.
UNMASKED = [f"3ac2ee8/{name}" for name in ("default", "gcn", "time", "sampled", "typed")]


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    commit, name = request.param.split("/")
    shutil.unpack_archive(SAVED / f"runs_{commit}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return Path(name)


def nodes_of(run):
    return "nodes.parquet" if run.name == "typed" else "nodes.csv"


def resume(run):
    """Gives the weights that it ends with, and those that the release ended with."""
    command, files = "train", ["--nodes", nodes_of(run), "--edges", "edges.csv"]
    if run.name == "npz":
        [path] = Path().glob("*.npz")
        command, files = "compare" if path.stem == "cora" else "train", ["--dataset", str(path)]
    assert main([command, "--resume", f"{run}/stopped", *files]) == 0
    assert main([command, "--resume", f"{run}/finished"]) == 0
    return [load_model(run / end / "model.pt") for end in ("stopped", "finished")]


@pytest.mark.parametrize("run", MASKED + UNMASKED, indirect=True)
def test_a_model_gives_its_old_scores(run):
    scores = predict(run / "finished", nodes=nodes_of(run), edges="edges.csv").predictions
    old = pd.read_csv(run / "finished/predictions.csv").drop(columns="split")
    pd.testing.assert_frame_equal(scores, old, check_dtype=False, atol=1e-6)


@pytest.mark.parametrize("run", [*UNMASKED, "3ac2ee8/link", "3ac2ee8/npz"], indirect=True)
def test_a_checkpoint_ends_with_the_weights_that_it_would_have_had(run, set_threads):
    set_threads(2)  # as it had: Adam magnifies the rounding in a bias that a batch norm cancels
    torch.testing.assert_close(*(model.state_dict() for model in resume(run)))


@pytest.mark.parametrize("run", [*MASKED, "21fe9ac/npz"], indirect=True)
def test_a_checkpoint_of_an_earlier_mask_goes_on_from_its_weights(run):
    """Adam moves a weight by about the learning rate, 0.01 at most, in each of four steps."""
    weights = (list(model.parameters()) for model in resume(run))
    torch.testing.assert_close(*weights, atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("run", "epochs_done"), [("21fe9ac/link", 2), ("21fe9ac/directed-link", 0)], indirect=["run"]
)
def test_a_link_checkpoint_goes_on_unless_its_links_had_leaked(capsys, run, epochs_done):
    resume(run)
    assert f"and {epochs_done} epoch(s)" in capsys.readouterr().err
    assert json.loads((run / "stopped/results.json").read_text())["runs"][0]["epochs"] == 4
    if epochs_done:
        now, old = (pd.read_csv(run / end / "predictions.csv") for end in ("stopped", "finished"))
        assert len(now.query("label == 1").merge(old, on=["source", "target"])) == now.label.sum()


@pytest.mark.parametrize("run", ["3ac2ee8/default"], indirect=True)
def test_pickled_networks_give_their_old_outputs(run):
    for path in (SAVED / "networks_21fe9ac.pt", "networks.pt"):
        for network, inputs, expected in torch.load(path, weights_only=False).values():
            torch.testing.assert_close(network(*inputs), expected)
