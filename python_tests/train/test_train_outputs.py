"""What the commands write, what they leave alone, and options that would have no effect."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train import results

from .test_predict import TABLES, tables  # noqa: F401

TRAIN = f"train {TABLES} --label fraud --epochs 1 --hidden 4 --no-baseline --no-importance"


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text", ["a\r=1", "a\n=1", "a;=1", "a\t=1", " =1", "\n@a", 'a",=1', "-5\n"]
)
def test_text_stays_in_its_cell(text, delimiter):
    results.write_table(
        Path("out.csv"), pd.DataFrame({"id": [text], f"p({text})": [0.5]}), "guarded"
    )
    with open("out.csv", newline="") as file:
        header, (cell, number) = csv.reader(file)
    assert (header, cell.removeprefix("'"), number) == (["id", f"p({text})"], text, "0.5")
    assert not cell.lstrip().startswith(tuple("=+-@"))
    if delimiter in text:
        assert f'"{cell}"'.replace('",=', '"",=') in Path("out.csv").read_text()


def test_a_message_cannot_steer_the_terminal(capsys):
    assert main(["train", "--edges", "\x1b[2J.parquet", "--label", "y"]) == 1
    assert r"\x1b[2J.parquet" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mine", "options"),
    [
        *((name, "--out .") for name in ("model.pt", "checkpoint.pt", *results.PREDICTIONS)),
        ("importance.svg", "--out . --importance"),
        ("checkpoint.pt", "--out . --resume"),
        ("model.pt", "--out . --resume"),
        ("notes.json", "--json notes.json"),
        ("file", "--out file"),
        ("file", "--json file/results.json"),
        ("file", "--json nodes.csv"),
        ("file", "--json link.json"),
        ("file", "--out new --json new/model.pt"),
        ("file", "--out new --json new"),
    ],
)
def test_paths_are_refused_before_the_data_is_read(monkeypatch, mine, options):
    monkeypatch.setattr("dropmessage_kernels.train.data.load", None)
    Path(mine).write_text('{"format": 1, "runs": "mine"}')
    Path("link.json").symlink_to("edges.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(f"{TRAIN} {options}".split()) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_our_own_results_may_be_replaced():
    for seed in (1, 2):
        assert main(f"{TRAIN} --json copy.json --seed {seed}".split()) == 0
        assert json.loads(Path("copy.json").read_text())["runs"][0]["seed"] == seed


@pytest.mark.parametrize(
    "options",
    ["--heads 1", "--hops 3", "--alpha 0.2", "--model dagnn --aggregate-first",
     "--drop none --p 0.5", "--data-dir .", "--layers 1 --batch-norm", "--patience 5",
     "--featureless degrees --ignore age"],
)  # fmt: skip
def test_a_setting_without_effect_gets_a_warning(capsys, options):
    assert main(f"{TRAIN} {options}".split()) == 0
    last = [word for word in options.split() if word.startswith("--")][-1]
    assert f"warning: {last} has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --dataset cora --label y --sep ,", "--label, --sep: only for your own tables"),
        ("train --dataset cora --directed", "--directed: only for"),
        (f"{TRAIN} --task link --batch-size 8", "--batch-size: --task link"),
        (f"{TRAIN} --task link --fanout 8", "--fanout applies to --task node"),
        (f"{TRAIN} --task link --split-column kind", "--split-column: --task link"),
        (f"{TRAIN} --edge-time-column sum --split-column kind", "--split-column: the times"),
        (f"{TRAIN} --edge-features sum --task link", "held out at random; pass --edge-time"),
        (f"{TRAIN} --edge-features sum --featureless degrees", "--edge-features: no features"),
        (f"{TRAIN} --time-column age", "is no time"),
        (f"{TRAIN} --fanout 8 8", "each of this residual's 3 hops"),
        (f"{TRAIN} --batch-size 1 --model gcn --batch-norm", "at least 2 nodes"),
        (f"{TRAIN} --model gat --weight-column sum", "learns its own edge weights"),
        (f"{TRAIN} --features age --categorical kind", "not a feature"),
        (f"{TRAIN} --random-features 2 --featureless degrees", "--featureless: "),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(capsys, words, message):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("options", ["", "--task link", "--batch-size 20"])
def test_weights_reach_training_also_through_drop_edge(options):
    def weights(name, more):
        assert (
            main(
                f"{TRAIN} --epochs 3 --model gcn --batch-norm {options} {more} --out {name}".split()
            )
            == 0
        )
        return torch.load(f"{name}/model.pt")["state_dict"]["norms.0.running_var"]

    plain = weights("plain", "--drop edge --p 0")
    assert not torch.allclose(weights("weighted", "--drop edge --p 0 --weight-column sum"), plain)
