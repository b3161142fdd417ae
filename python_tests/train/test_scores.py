"""Scores that an analyst can use: the default model, probabilities, the baseline, and time."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from dropmessage_kernels.train import predict, train
from dropmessage_kernels.train.data.own_graph import load_own_graph
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.run import loop
from dropmessage_kernels.train.tasks import baseline
from dropmessage_kernels.train.tasks.decision import Decision, decide

from .test_ordinary_tables import in_scratch_folder  # noqa: F401

COUNT = 600
rng = np.random.default_rng(0)
NODES = pd.DataFrame({"id": range(COUNT), "amount": rng.lognormal(3, 1.5, COUNT)})
EDGES = pd.DataFrame(rng.integers(COUNT, size=(4 * COUNT, 2)), columns=["source", "target"])
RARE = (np.log(NODES.amount) + rng.normal(size=COUNT) > 5.5).astype(int)
QUICK = {"label": "y", "epochs": 10, "hidden": 8, "baseline": False, "importance": False}


@pytest.mark.parametrize("options", [{}, {"batch_size": 128, "epochs": 10}])
def test_the_default_learns_a_rule_on_the_nodes_own_column(options):
    nodes = NODES.assign(y=NODES.amount > 50)
    results = train(nodes=nodes, edges=EDGES, label="y", **{"epochs": 30} | options).results
    assert results["settings"]["model"] == "residual"
    assert min(results["test_mean"], results["baseline"]["columns"]) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_the_default_starts_at_the_classes_shares_and_its_first_steps_stay_near(seed):
    nodes, share = NODES.assign(y=NODES.id % 10 == 0), np.array([0.1, 0.9])
    config = settings_for("tables", nodes=nodes, edges=EDGES, label="y", epochs=5)
    losses, entropy = loop.run(load_own_graph(config), config, seed).losses, -share @ np.log(share)
    assert losses[0] == pytest.approx(entropy, rel=0.05)
    assert max(losses) < 2 * entropy


def test_unscaled_arrays_train_as_well():
    x = np.c_[2020 + rng.normal(size=COUNT), 1e6 * rng.normal(size=COUNT)]
    np.savez("graph.npz", x=x, y=x[:, 0] > 2020, edge_index=EDGES.to_numpy().T)
    assert train(dataset="graph.npz", epochs=40, baseline=False).results["test_mean"] > 0.85


@pytest.mark.parametrize(
    "options", [{}, {"model": "gcn", "class_weights": True}, {"model": "gcnii", "metric": "f1"}]
)
def test_scores_are_probabilities_and_the_threshold_is_saved(options):
    run = train(nodes=NODES.assign(y=RARE), edges=EDGES, **QUICK | options)
    [record], scores = run.results["runs"], run.predictions
    val, test = (scores[scores.split == part] for part in ("val", "test"))
    assert val["p(1)"].mean() == pytest.approx(val.label.mean(), abs=0.01)
    assert scores.prediction.equals((scores["p(1)"] >= record["threshold"]).astype(int))
    best = max(metrics.f1_score(val.label, val["p(1)"] >= cut) for cut in val["p(1)"])
    assert metrics.f1_score(val.label, val.prediction) == pytest.approx(best)
    expected = {
        "precision": metrics.precision_score(test.label, test.prediction, zero_division=0),
        "recall": metrics.recall_score(test.label, test.prediction),
        "average_precision": metrics.average_precision_score(test.label, test["p(1)"]),
    }
    assert {name: record[name] for name in expected} == pytest.approx(expected)
    again = predict(run.folder, nodes=NODES, edges=EDGES).predictions
    pd.testing.assert_frame_equal(again, scores.drop(columns=["split", "label"]))


@pytest.mark.parametrize("classes", [2, 5])
def test_calibration_undoes_a_temperature_and_the_losss_weights(classes):
    true = (2 * torch.randn(20_000, classes).double()).log_softmax(dim=1)
    y, prior = true.exp().multinomial(1).flatten(), np.linspace(0, 2, classes)
    logits = 3 * true - torch.from_numpy(prior)
    probability = decide(logits, y, "accuracy", 1, prior).probabilities(logits)
    assert (probability - true.exp()).abs().max() < 0.03


@pytest.mark.parametrize(
    ("metric", "score"),
    [("accuracy", 0.5), ("f1", 0.5), ("roc_auc", 0.75), ("average_precision", 5 / 6)],
)
def test_metrics(metric, score):
    second = torch.tensor([0.1, 0.6, 0.4, 0.9])
    logits = torch.stack([1 - second, second], dim=1).log()
    assert Decision().score(metric, logits, torch.tensor([0, 0, 1, 1])) == pytest.approx(score)


@pytest.mark.parametrize("most_rows", [1000, 150])
def test_the_trees_gain_from_neighbours_where_those_decide(monkeypatch, capsys, most_rows):
    monkeypatch.setattr(baseline, "MOST_ROWS", most_rows)
    sent = NODES.amount.map(np.log)[EDGES.source].groupby(EDGES.target.to_numpy()).mean()
    nodes = NODES.assign(y=sent.reindex(NODES.id) > 3, shop=[f"s{n % 30}" for n in range(COUNT)])
    results = train(nodes=nodes, edges=EDGES, label="y", directed=True, epochs=1).results
    assert results["baseline"]["columns"] < 0.65 < 0.9 < results["baseline"]["with_neighbours"]
    assert results["runs"][0]["baseline"]["training_rows"] == pytest.approx(
        min(most_rows, 360), abs=25
    )
    assert f"{results['baseline']['with_neighbours']:.4f} with their" in capsys.readouterr().out


def test_predict_says_that_the_degrees_have_moved(capsys):
    folder = train(nodes=NODES.assign(y=RARE), edges=EDGES, **QUICK).folder
    for edges, has_moved in ((EDGES, False), (EDGES[:200], True)):
        capsys.readouterr()
        predict(folder, nodes=NODES, edges=edges)
        assert ("'degree' (mostly" in capsys.readouterr().err) == has_moved


@pytest.mark.parametrize(("classes", "metric"), [(2, "roc_auc"), (3, "accuracy")])
def test_the_metric_of_an_npz_file(classes, metric, capsys):
    np.savez("own.npz", edge_index=EDGES.to_numpy().T, x=NODES, y=NODES.id % classes)
    assert train(dataset="own.npz", epochs=1, baseline=False).results["metric"] == metric
    out, err = capsys.readouterr()
    assert ("±" in out, "more --epochs may help" in err) == (False, True)


def test_predict_names_a_column_that_has_moved(capsys):
    nodes = NODES.assign(y=RARE, fee=NODES.amount.where(NODES.id % 4 == 0, 0), age=NODES.id % 70)
    folder = train(nodes=nodes, edges=EDGES, **QUICK).folder
    for column, factor in (("age", 1), ("amount", 100), ("amount", 0.01), ("fee", 1000)):
        capsys.readouterr()
        predict(folder, nodes=nodes.assign(**{column: nodes[column] * factor}), edges=EDGES)
        lines = capsys.readouterr().err.splitlines()
        assert [line.count("(mostly") * (column in line) for line in lines] == [1] * (factor != 1)
