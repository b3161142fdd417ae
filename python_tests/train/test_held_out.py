"""Nothing of a later period reaches training or validation."""

import numpy as np
import pandas as pd
import pytest
import torch

from dropmessage_kernels.train import train
from dropmessage_kernels.train.config import MODELS

from .test_ordinary_tables import in_scratch_folder  # noqa: F401

COUNT, ROWS = 100, 600
QUICK = {"label": "y", "epochs": 3, "hidden": 4, "layers": 2, "baseline": False}
BOTH = {"time_column": "opened", "edge_time_column": "day"}


def tables(seed):
    """Days 0 to 5 train, 6 and 7 validate. Some edges are older than their ends."""
    rng = np.random.default_rng(seed)
    nodes = pd.DataFrame({"id": range(COUNT), "opened": np.arange(COUNT) // 10})
    nodes["amount"], nodes["y"] = rng.normal(seed, 1 + seed, COUNT), rng.integers(2, size=COUNT)
    nodes["kind"] = rng.choice(["a", "b", f"c{seed}"], COUNT)
    edges = pd.DataFrame(rng.integers(COUNT, size=(ROWS, 2)), columns=["source", "target"])
    edges["day"], edges["sum"] = np.arange(ROWS) % 10, rng.random(ROWS)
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
    plain, new_val, new_train = (fitted(day, epochs=1, **BOTH) for day in (10, 6, 5))
    assert plain[2].split[::10].tolist() == ["train"] * 6 + ["val"] * 2 + ["test"] * 2
    assert plain[0] == new_val[0] != new_train[0]


def test_rows_of_a_given_test_part_are_in_no_statistics():
    (nodes, edges), part = tables(0), ["train"] * 60 + ["val"] * 20 + ["test"] * 20
    options = QUICK | {"edges": edges % 80, "model": "gcn", "batch_norm": True}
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
