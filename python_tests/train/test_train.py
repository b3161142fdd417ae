"""The `dropmessage` command, from its arguments to the files that it writes."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels import backends
from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import DATASETS, METHODS, MODELS, Config
from dropmessage_kernels.train.data.arrays import load_arrays
from dropmessage_kernels.train.data.record import NodeData
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.generated import communities
from dropmessage_kernels.train.model import build_model
from dropmessage_kernels.train.results import load_model
from dropmessage_kernels.train.run import comparison, loop
from dropmessage_kernels.train.tasks import build_task

QUICK = "--epochs 25 --lr 0.03 --hidden 16 --layers 2 --hops 2 --no-baseline --no-importance"


@pytest.fixture
def train(arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(options="", command="train"):
        arguments = [command, "--dataset", str(arrays), *f"{QUICK} {options}".split()]
        assert main([*arguments, "--json", "results.json"]) == 0
        return json.loads(Path("results.json").read_text())

    return run


def test_info_says_why_a_back_end_is_missing(capsys, monkeypatch):
    for name in list(backends.LOADERS)[4:]:  # the tests' own
        monkeypatch.delitem(backends.LOADERS, name)
    assert main(["info"]) == 0
    states = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[1:])
    assert [name for name in states if states[name].startswith("works")] == dm.available_backends()
    assert torch.cuda.is_available() or states["cuda"].startswith("unavailable: ")


def test_without_a_data_set_it_shows_fused_and_unfused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = NodeData("a generated graph", "generated", *communities(200, 900, 8, 2))
    monkeypatch.setattr("dropmessage_kernels.train.data.generated_dataset", lambda: small)
    assert main(["train", "--epochs", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[::2] for line in lines[-2:]] == [
        ["fused", "ms", "MB"],
        ["unfused", "ms", "MB"],
    ]


@pytest.mark.parametrize(
    ("model", "drop"),
    [*((model, "message") for model in MODELS), *zip(MODELS[::-1], METHODS[:-1], strict=False)],
)
def test_each_model_and_each_method_learns(train, model, drop):
    assert train(f"--model {model} --drop {drop} --p 0.2")["test_mean"] > 0.65  # chance is 1/3


@pytest.mark.parametrize(
    "options",
    [
        "--dtype bfloat16",
        "--dtype float16",
        "--dtype float64 --metric f1",
        "--p diversity --metric average_precision",
        "--no-aggregate-first --model gat --heads 2 --metric roc_auc",
        "--backend reference --directed",
    ],
)
def test_options(train, options):
    results = train(options)
    assert results["test_mean"] > 0.7
    for name, value in re.findall(r"--(\w+) (\w+)", options):
        assert str(results["settings"][name]) == value


@pytest.mark.parametrize("metric", ["roc_auc", "accuracy"])
def test_links_within_groups_are_found(train, metric):
    ends = np.random.default_rng(0).integers(20, size=(2, 1500)) + 20 * (np.arange(1500) % 12)
    np.savez(
        "groups.npz",
        edge_index=ends,
        y=np.zeros(240),
        x=np.random.default_rng(1).normal(size=(240, 16)),
    )
    score = train(f"--dataset groups.npz --task link --metric {metric}")["test_mean"]
    assert score > {"roc_auc": 0.9, "accuracy": 0.65}[metric]


def test_results_model_and_predictions_agree(train, arrays):
    results = train("--runs 3 --seed 4 --out saved")
    tests = [run["test"] for run in results["runs"]]
    assert (results["backend"], results["metric"]) == ("cpu", "accuracy")
    assert [run["seed"] for run in results["runs"]] == [4, 5, 6]
    assert results["test_mean"] == pytest.approx(np.mean(tests))
    assert results["test_std"] == pytest.approx(np.std(tests, ddof=1))
    assert train("--seed 5")["test_mean"] == tests[1]

    predictions = pd.read_csv("saved/predictions.csv")
    held_out = predictions[predictions["split"] == "test"]
    best = max(results["runs"], key=lambda run: run["val"])
    assert (held_out["label"] == held_out["prediction"]).mean() == pytest.approx(best["test"])
    data = load_arrays(arrays, Config())
    logits = load_model("saved/model.pt")(data.x, data.edge_index)
    assert logits.argmax(dim=1).tolist() == predictions["prediction"].tolist()


def test_a_model_of_format_1_opens():
    saved = Path(__file__).parents[1] / "saved"
    x, edge_index, expected = torch.load(saved / "model_format_1_example.pt")
    torch.testing.assert_close(load_model(saved / "model_format_1.pt")(x, edge_index), expected)


def test_a_gat_that_was_saved_without_an_activation_keeps_relu():
    saved = Path(__file__).parents[1] / "saved"
    x, edge_index, expected = torch.load(saved / "gat_cora_03d8084_example.pt")
    model = load_model(saved / "gat_cora_03d8084.pt")
    torch.testing.assert_close(model(x.to_dense(), edge_index), expected)
    model.config = replace(model.config, activation="elu")
    assert not torch.allclose(model(x.to_dense(), edge_index), expected, atol=1e-3)


@pytest.mark.parametrize("command", ["train", "compare"])
def test_ctrl_c_keeps_the_finished_runs(arrays, tmp_path, monkeypatch, command):
    def run(data, settings, seed, finish=loop.run, **saving):
        if seed == 2:
            raise KeyboardInterrupt
        return finish(data, settings, seed, **saving)

    monkeypatch.setattr(loop, "run", run)
    assert (
        main(
            [
                command,
                "--dataset",
                str(arrays),
                "--out",
                str(tmp_path),
                "--runs",
                "5",
                "--epochs",
                "2",
            ]
        )
        == 130
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results.get("all", [results])[0]["runs"]) == 2
    assert (tmp_path / "model.pt").exists()


def test_compare_writes_a_table_and_a_plot(train):
    results = train("--drop none message --p 0.1 0.99 --runs 2 --out saved", "compare")
    assert [(s["settings"]["drop"], s["settings"]["p"]) for s in results["chosen"]] == [
        ("none", 0),
        ("message", 0.1),
    ]
    assert len(results["all"]) == 3
    assert Path("saved/comparison.md").read_text().count("±") == 4
    assert Path("saved/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_compare_picks_on_validation_only():
    tried = [{"settings": {"drop": "edge"}, "val_mean": v, "test_mean": 1 - v} for v in (0.4, 0.6)]
    assert comparison.best_rates(tried) == tried[1:]


def test_random_features_are_labelled(train):
    assert train("--random-features 5")["dataset"] == "small.npz with random features"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dataset imagenet", "must be an .npz file or one of cora"),
        ("--dataset absent.npz", "absent.npz"),
        ("--task graph", "does not apply"),
        ("--drop edge --p diversity", "per-node rates need --drop message"),
        ("--p column", "needs --rate-column"),
        ("--device tpu9", "--device tpu9 is not available"),
        ("--out earlier", "already holds results"),
        ("--json earlier", "earlier"),
    ],
)
def test_refusals(arrays, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    Path("earlier").mkdir()
    Path("earlier/results.json").write_text("kept")
    assert main(["train", "--dataset", str(arrays), "--epochs", "1", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert Path("earlier/results.json").read_text() == "kept"


@pytest.mark.parametrize(
    ("family", "chosen", "expected"),
    [
        ("pubmed", {"model": "gat"}, {"activation": "elu", "heads": 8}),
        ("flickr", {"model": "gat"}, {"activation": "elu", "hidden": 256}),
        ("flickr", {"model": "appnp"}, {"activation": "relu", "hidden": 256}),
        ("ogbn-arxiv", {"model": "gat"}, {"activation": "relu"}),
        ("ogbn-arxiv", {"model": "gcn"}, {"p": 0.2, "layers": 3}),
        ("ogbn-arxiv", {"model": "appnp"}, {"p": 0.2}),
        ("citeseer", {"model": "appnp"}, {"p": 0.7}),
        ("cora", {"model": "gcnii"}, {"conv_weight_decay": 0.01, "weight_decay": 5e-4}),
        ("cora", {"model": "gcnii", "weight_decay": 0.0}, {"conv_weight_decay": None}),
        *((name, {"model": "gcnii"}, {"layers": 8}) for name in (*DATASETS, "tables")),
        ("tolokers", {"model": "dagnn"}, {"layers": 2}),
        ("cora", {"task": "link"}, {"raw_features": True, "weight_decay": 5e-4}),
        ("pubmed", {"task": "link"}, {"raw_features": True, "lr": 0.01, "weight_decay": 0.0}),
        ("cora", {"model": "dagnn"}, {"epochs": 1000, "patience": None}),
    ],
)
def test_defaults(family, chosen, expected):
    assert expected.items() <= vars(settings_for(family, **chosen)).items()


def test_gcniis_convolutions_decay_at_their_own_rate():
    settings = settings_for("cora", model="gcnii")
    model = build_model(5, 3, settings, 0.0)
    linear, convolutions = loop._Training(model, None, settings, None).optimiser.param_groups
    assert (len(linear["params"]), linear["weight_decay"]) == (4, 5e-4)
    assert (len(convolutions["params"]), convolutions["weight_decay"]) == (8, 0.01)


@pytest.mark.parametrize("drops", [False, True])
def test_linear_inputs_are_dropped_only_on_request(drops):
    settings = settings_for("cora", model="dagnn", drop_linear_inputs=drops)
    settings = replace(settings, hops=0)
    model, x = build_model(50, 3, settings, 0.5), torch.ones(20, 50)
    graph = dm.Graph(torch.randint(20, (2, 60)), 20)
    assert torch.equal(model(x, graph), model(x, graph)) != drops


@pytest.mark.parametrize("raw", [False, True])
def test_raw_features(arrays, raw):
    data = load_arrays(arrays, Config())
    data.raw_x = 2 * data.x
    task = build_task(data, settings_for("cora", task="link", raw_features=raw), 0)
    assert torch.equal(task.x, data.x * (1 + raw))
