"""What must not leak into training, and what must come back as it came."""

import resource
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train import data, predict, train
from dropmessage_kernels.train.config import Config
from dropmessage_kernels.train.results import load_model
from dropmessage_kernels.train.tasks import LinkTask

COUNT = 120
rng = np.random.default_rng(0)
Y = (rng.random(COUNT) < 0.3).astype(int)
NODES = pd.DataFrame({"id": range(COUNT), "amount": rng.normal(Y).round(3), "y": Y})
EDGES = pd.DataFrame(rng.integers(100, size=(400, 2)), columns=["source", "target"])
SPLIT = ["train"] * 80 + ["val"] * 20 + ["test"] * 20
QUICK = {"label": "y", "epochs": 2, "hidden": 4, "baseline": False, "importance": False}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_csv(**tables):
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    return {name: f"{name}.csv" for name in tables}


def load(nodes=NODES, edges=EDGES, **options):
    return data.load(Config.of(label="y", **as_csv(nodes=nodes, edges=edges), **options))


def renamed(name):
    return {"nodes": NODES.assign(id=NODES.id.map(name)), "edges": EDGES.map(name)}


@pytest.mark.parametrize("directed", [False, True])
def test_no_held_out_pair_is_trained_on_or_comes_twice(directed):
    both_ways = pd.concat([EDGES, EDGES[1:].set_axis(["target", "source"], axis=1), EDGES[:50]])
    task = LinkTask(graph := load(edges=both_ways, directed=directed), Config(task="link"))

    def pairs(index):
        return [frozenset(pair) for pair in index.t().tolist()]

    held_out, truth = (torch.cat(parts, -1) for parts in zip(*task.parts.values(), strict=True))
    assert len(set(pairs(held_out))) == len(truth) == 2 * truth.sum() > 100
    seen, every = set(pairs(task.graph.edge_index)), set(pairs(graph.edge_index))
    assert every - seen == set(pairs(held_out[:, truth == 1])) == every & set(pairs(held_out))
    assert set(pairs(task.links)) <= seen


def test_nothing_is_fitted_on_held_out_rows():
    """The test rows have no edges, so nothing in them may move the other rows' scores."""
    nodes, options = NODES.assign(part=SPLIT, kind=["a", "b"] * 60), QUICK
    changed = nodes.copy()
    changed.loc[100:, ["amount", "kind"]] = [[1e4, "c"], [np.nan, None]] * 10
    first, second = (train(nodes=n, edges=EDGES, **options).predictions for n in (nodes, changed))
    assert first.split.tolist() == SPLIT
    pd.testing.assert_frame_equal(first[:80], second[:80])


@pytest.mark.parametrize(
    ("column", "cells", "why"),
    [
        ("customer", 10**14 + 7919 * rng.permutation(COUNT), None),
        ("row", rng.permutation(COUNT), "looks like an id"),
        ("shop_id", rng.integers(9, size=COUNT), None),
        ("mail", [f"{n}@example.org" for n in range(COUNT)], "looks like an id"),
        ("refunded", np.where(Y, "yes", "no"), "gives the label away"),
        ("refund", Y * rng.random(COUNT), "gives the label away"),
        ("days to refund", np.where(Y, rng.random(COUNT), np.nan), "gives the label away"),
        ("cents", rng.lognormal(9, 2, COUNT).round(), None),
        ("risk", Y + rng.random(COUNT), None),
    ],
)
def test_ids_and_copies_of_the_label_are_left_out_by_name(capsys, column, cells, why):
    nodes = NODES.assign(**{column: cells})
    assert [f.column for f in load(nodes).features] == ["amount", *[column] * (why is None)]
    assert (f"{column!r}, because it {why}" in capsys.readouterr().err) == bool(why)
    assert [f.column for f in load(nodes, features=column).features] == [column]


@pytest.mark.parametrize("form", ["frame", "csv"])
@pytest.mark.parametrize(
    ("name", "classes"),
    [(int, [0, 1]), (float, [False, True]), ("0{}".format, [0.0, 1.0]), (str, ["no", "yes"])],
)
def test_ids_and_labels_come_back_as_they_came(name, classes, form):
    tables = renamed(name)
    nodes = tables["nodes"] = tables["nodes"].assign(y=np.array(classes)[Y])
    if form == "csv":
        tables, nodes = as_csv(**tables), nodes.assign(id=NODES.id) if name is str else nodes
    run = train(**tables, **QUICK)
    for scores in (run.predictions, predict(run.folder, **tables).predictions):
        pd.testing.assert_frame_equal(
            scores[["id", "label"]], nodes[["id", "y"]].rename(columns={"y": "label"})
        )
        assert scores.prediction.dtype == nodes.y.dtype


def test_uuids_are_ids():
    tables = renamed(lambda number: uuid.UUID(int=2**127 + number))
    run = train(**tables, **QUICK)
    for scores in (run.predictions, predict(run.folder, **tables).predictions):
        assert scores.id.tolist() == tables["nodes"].id.tolist()


@pytest.mark.parametrize("first", [0, 10**10])
def test_whole_floats_are_the_same_nodes_and_rounded_ones_are_refused(first):
    edges, labels = (
        (EDGES + first).astype({"target": float}),
        NODES[["y"]].assign(id=NODES.id + first),
    )
    for tables in ({"edges": edges, "labels": labels}, as_csv(edges=edges, labels=labels)):
        assert data.load(Config.of(**tables, label="y")).ids.tolist() == labels.id.tolist()
    with pytest.raises(ValueError, match="is an id that was rounded"):
        data.load(Config.of(edges=edges * 1e17, task="link"))


def test_a_csv_holds_a_formula_or_changes_an_id_only_if_asked(capsys):
    tables = renamed("@user{}".format)
    run = train(**tables, **QUICK, out="run")
    assert "predictions.csv is not written" in capsys.readouterr().err
    assert (run.predictions.id[7], Path("run/predictions.csv").exists()) == ("@user7", False)
    with pytest.raises(ValueError, match="--csv-text"):
        predict("run", **tables, out="new.csv")
    for how, cell in (("exact", "@user7"), ("guarded", "'@user7")):
        predict("run", **tables, out=f"{how}.csv", csv_text=how)
        assert pd.read_csv(f"{how}.csv").id[7] == cell


@pytest.mark.parametrize(
    ("cells", "remedy", "before", "after"),
    [
        ([0.0, 1.0, -1.0], {"missing": -1}, 3, 2),
        (["a", "b", "unknown"], {"missing": "unknown"}, 3, 2),
        (["EU", "NA", "AS"], {"not_missing": "NA"}, 2, 3),
    ],
)
def test_a_doubtful_label_gets_a_line_with_its_remedy(capsys, cells, remedy, before, after):
    assert len(load(NODES.assign(y=cells * 40)).classes) == before
    assert f"pass --{next(iter(remedy)).replace('_', '-')} " in capsys.readouterr().err
    assert len(load(NODES.assign(y=cells * 40), **remedy).classes) == after
    assert "pass --" not in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_categories_take_one_column_and_are_learned(dtype):
    shop = np.arange(3000) % 300
    nodes = pd.DataFrame({"id": range(3000), "shop": [f"s{n:03}" for n in shop], "y": shop % 2})
    assert load(nodes).fitted(None, Config()).x.rows.shape == (3000, 1)
    run = train(nodes=nodes, edges=EDGES, label="y", epochs=25, lr=0.03, hidden=8, dtype=dtype)
    assert run.results["test_mean"] > 0.95


def test_a_sparse_matrix_is_a_table_of_edges():
    matrix = scipy.sparse.coo_array((np.ones(400), EDGES.to_numpy().T), (COUNT, COUNT))
    scipy.sparse.save_npz("edges.npz", matrix)
    for nodes, rows in ((renamed("A{}".format)["nodes"], None), (NODES[::-1], "id")):
        graph = data.load(Config.of(nodes=nodes, edges="edges.npz", label="y", feature_rows=rows))
        assert torch.equal(graph.edge_index, load(nodes if rows else NODES).edge_index)


def test_a_files_name_does_not_choose_the_settings(arrays):
    Path("cora.npz").write_bytes(arrays.read_bytes())
    first, second = (train(dataset=path, epochs=1).results for path in (arrays, "cora.npz"))
    assert first["settings"] == second["settings"]


def test_keywords_are_checked_as_flags_are():
    for wrong in ({"epochs": 0}, {"epochs": 2.5}, {"model": "cnn"}, {"directed": "no"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            train(**wrong)
    with pytest.raises(TypeError, match="no option 'epoch'"):
        train(epoch=1)


def test_a_full_disk_and_too_little_memory_are_one_line(arrays, capsys):
    words, before = (
        f"train --dataset {arrays} --epochs 1".split(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
        assert main([*words, "--out", "run"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert main([*words, "--hidden", str(2**44)]) == 1
    disk, memory = capsys.readouterr().err.splitlines()  # so without a progress bar, too
    assert disk.endswith("checkpoint.pt could not be written: File too large")
    assert "out of memory" in memory
    assert not list(Path("run").iterdir())


def test_damaged_weights_are_refused():
    path = train(nodes=NODES, edges=EDGES, label="y", epochs=1).folder / "model.pt"
    with zipfile.ZipFile(path) as archive:
        weights = archive.read(max(archive.infolist(), key=lambda entry: entry.file_size))
    path.write_bytes(path.read_bytes().replace(weights, bytes(8) + weights[8:]))
    with pytest.raises(ValueError, match="damaged"):
        load_model(path)
