"""Nothing of a later period reaches training or validation."""

import numpy as np
import pandas as pd
import pytest
import torch

from dropmessage_kernels.train import train
from dropmessage_kernels.train.config import MODELS

from .test_ordinary_tables import in_scratch_folder  # noqa: F401

COUNT, ROWS = 100, 600
QUICK = {
    "label": "y",
    "epochs": 3,
    "hidden": 4,
    "layers": 2,
    "baseline": False,
    "importance": False,
}
BOTH = {"time_column": "opened", "edge_time_column": "day"}
SUMMARIES = {"edge_features": ["sum", "way", "date"]}


def tables(seed):
    """Days 0 to 5 train, 6 and 7 validate. Some edges are older than their ends."""
    rng = np.random.default_rng(seed)
    nodes = pd.DataFrame({"id": range(COUNT), "opened": np.arange(COUNT) // 10})
    nodes["amount"], nodes["y"] = rng.normal(seed, 1 + seed, COUNT), rng.integers(2, size=COUNT)
    nodes["kind"] = rng.choice(["a", "b", f"c{seed}"], COUNT)
    edges = pd.DataFrame(rng.integers(COUNT, size=(ROWS, 2)), columns=["source", "target"])
    edges["day"], edges["sum"] = np.arange(ROWS) % 10, rng.random(ROWS)
    edges["way"] = rng.choice(["card", "cash", f"w{seed}"], ROWS)
    edges["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(edges.day + edges["sum"], "D")
    return nodes, edges


def changed_from(day, by_ends):
    """Other rows for the nodes from that day on, and other edges in place of theirs."""
    (nodes, edges), (new_nodes, new_edges) = tables(0), tables(1)
    if by_ends:
        is_old, is_new = (
            e[["source", "target"]].max(axis=1) >= 10 * day for e in (edges, new_edges)
        )
        edges = pd.concat([edges[~is_old], new_edges[is_new]])
    else:
        edges = edges.where(edges.day < day, new_edges)
    return {"nodes": nodes.where(nodes.opened < day, new_nodes), "edges": edges}


def fitted(day, **options):
    run = train(**changed_from(day, "edge_time_column" not in options), **QUICK | options)
    weights = torch.load(run.folder / "model.pt")["state_dict"].values()
    return [own.tolist() for own in weights], run.results["val_mean"], run.predictions


@pytest.mark.parametrize(
    "options",
    [
        *({"model": model, "batch_norm": model != "residual", **BOTH} for model in MODELS),
        {"time_column": "opened", "model": "gcn"},
        {"time_column": "opened", **SUMMARIES},
        {"fanout": 3, **SUMMARIES, **BOTH},
        {"fanout": 3, "weight_column": "sum", **BOTH},
        {"featureless": "degrees", "model": "gcn", "p": "diversity", **BOTH},
    ],
    ids=str,
)
def test_the_test_period_changes_no_weight_and_no_validation_score(options):
    (*plain, scores), (*changed, new_scores) = fitted(10, **options), fitted(8, **options)
    assert plain == changed
    assert not scores.equals(new_scores)


def test_the_validation_period_changes_no_weight():
    plain, new_val, new_train = (fitted(day, epochs=1, **SUMMARIES, **BOTH) for day in (10, 6, 5))
    assert plain[2].split[::10].tolist() == ["train"] * 6 + ["val"] * 2 + ["test"] * 2
    assert plain[0] == new_val[0] != new_train[0]


def growing(seed):
    """Node n has its first edge on day n // 10. The last day's edges depend on the seed."""
    edges = pd.concat([tables(0)[1], tables(0)[1][:COUNT].assign(source=range(COUNT), target=0)])
    edges["day"] = edges[["source", "target"]].max(axis=1) // 10
    is_late = edges.day.to_numpy() == 9
    edges.loc[is_late, ["sum", "way"]] = seed, f"late{seed}"
    edges.loc[is_late, "target"] = 90 + (edges.target[is_late] + seed) % 10
    return edges


@pytest.mark.parametrize("task", ["node", "link"])
def test_the_edges_times_alone_split_and_hide_the_test_period(task):
    options = QUICK | SUMMARIES | {"nodes": tables(0)[0], "edge_time_column": "day", "task": task}
    runs = [train(edges=growing(seed), **options) for seed in (0, 1)]
    torch.testing.assert_close(
        *(torch.load(run.folder / "model.pt")["state_dict"] for run in runs), rtol=0, atol=0
    )
    assert runs[0].results["val_mean"] == runs[1].results["val_mean"]
    scores, edges = runs[0].predictions, growing(0)
    if task == "node":
        assert scores.split.tolist() == ["train"] * 60 + ["val"] * 20 + ["test"] * 20
    else:
        newest, tested = (
            {frozenset(pair) for pair in rows[["source", "target"]].to_numpy()}
            for rows in (edges.query("day == 9 and source != target"), scores.query("label == 1"))
        )
        assert tested == newest


def test_a_node_without_an_edge_comes_last(capsys):
    edges = growing(0).query("source != 5 and target != 5")
    run = train(nodes=tables(0)[0], edges=edges, edge_time_column="day", **QUICK)
    assert run.predictions.split[4:7].tolist() == ["train", "test", "train"]
    assert "the 1 without an edge" in capsys.readouterr().err


def test_rows_of_a_given_test_part_are_in_no_statistics():
    (nodes, edges), part = tables(0), ["train"] * 60 + ["val"] * 20 + ["test"] * 20
    options = QUICK | {
        "edges": edges[["source", "target"]] % 80,
        "model": "gcn",
        "batch_norm": True,
    }
    both = (nodes, nodes.where(nodes.id < 80, tables(1)[0]))
    first, second = (train(nodes=own.assign(part=part), **options).predictions for own in both)
    pd.testing.assert_frame_equal(first[:80], second[:80])


@pytest.mark.parametrize("factors", [(1000, 1), (1, 1000)])
def test_times_in_two_units_are_refused(factors):
    nodes, edges = tables(0)
    nodes["opened"] = (1_700_000_000 + nodes.opened) * factors[0]
    edges["day"] = (1_700_000_000 + edges.day) * factors[1]
    with pytest.raises(ValueError, match="same unit"):
        train(nodes=nodes, edges=edges, **QUICK, **BOTH)


def test_a_training_period_of_one_class_is_refused():
    nodes, edges = tables(0)
    with pytest.raises(ValueError, match="class '1' in train"):
        train(nodes=nodes.assign(y=nodes.y * (nodes.opened > 5)), edges=edges, **QUICK, **BOTH)
