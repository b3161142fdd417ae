"""The built-in loaders, on small files in each data set's real layout."""

import json
import pickle
import shutil
import socket
import urllib.error
import urllib.request

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import DATASETS
from dropmessage_kernels.train.data import datasets

NODES = 12
RING = np.stack([np.arange(NODES), (np.arange(NODES) + 1) % NODES], axis=1)
X, Y = np.arange(1.0, 1 + 3 * NODES).reshape(NODES, 3), np.arange(NODES) % 2
PARTS = np.arange(NODES).reshape(3, 4)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_, **__):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(torch.hub, "urlopen", refuse)


def made(path):
    path.mkdir(parents=True, exist_ok=True)
    return path


def write_ogb(folder, split, raw):
    files = {f"raw/{name}": values for name, values in raw.items()}
    files |= {
        f"split/{split}/{n}": part
        for n, part in zip(("train", "valid", "test"), PARTS, strict=True)
    }
    for name, values in files.items():
        made((folder / name).parent)
        pd.DataFrame(values).to_csv(folder / f"{name}.csv.gz", header=False, index=False)


def write_arxiv(root):
    write_ogb(root / "ogbn_arxiv", "time", {"edge": RING, "node-feat": X, "node-label": Y})


def write_flickr(root):
    raw, ends = made(root / "Flickr" / "raw"), np.concatenate([RING, RING[:, ::-1]]).T
    scipy.sparse.save_npz(raw / "adj_full.npz", scipy.sparse.csr_matrix((np.ones(2 * NODES), ends)))
    np.save(raw / "feats.npy", X)
    (raw / "class_map.json").write_text(json.dumps(dict(enumerate(Y.tolist()))))
    (raw / "role.json").write_text(
        json.dumps(dict(zip(("tr", "va", "te"), PARTS.tolist(), strict=True)))
    )


def write_tolokers(root):
    masks = {
        f"{name}_masks": np.stack([np.isin(range(NODES), part)] * 10)
        for name, part in zip(("train", "val", "test"), PARTS, strict=True)
    }
    path = made(root / "tolokers" / "raw") / "tolokers.npz"
    np.savez(path, node_features=X.astype("float32"), node_labels=Y, edges=RING, **masks)


@pytest.mark.parametrize(
    ("name", "write"),
    {"ogbn-arxiv": write_arxiv, "flickr": write_flickr, "tolokers": write_tolokers}.items(),
)
def test_node_data_sets_leave_their_folder_untouched(tmp_path, name, write):
    write(tmp_path)
    before = set(tmp_path.rglob("*"))
    data = datasets.load_dataset(name, tmp_path)
    assert set(tmp_path.rglob("*")) == before
    assert sorted(data.edge_index.t().tolist()) == sorted(RING.tolist() + RING[:, ::-1].tolist())
    assert data.y.tolist() == Y.tolist()
    assert torch.stack(data.split(0)).tolist() == PARTS.tolist()
    assert np.allclose(data.x, (X - X.mean(0)) / X.std(0) if name == "tolokers" else X)


def test_planetoid_features_are_row_normalised(tmp_path):
    raw, x, y = (
        made(tmp_path / "Cora" / "raw"),
        scipy.sparse.csr_matrix(np.tile(X, (50, 1))),
        np.eye(2)[np.tile(Y, 50)],
    )
    files = {
        "x": x[:20],
        "allx": x[:550],
        "tx": x[550:],
        "y": y[:20],
        "ally": y[:550],
        "ty": y[550:],
    }
    for name, content in (files | {"graph": {0: [1], 1: [0]}}).items():
        (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(content))
    np.savetxt(raw / "ind.cora.test.index", range(550, 600), "%d")
    data = datasets.load_dataset("cora", tmp_path)
    assert [len(part) for part in data.split(0)] == [20, 500, 50]
    assert np.allclose(data.x[:NODES], X / X.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "metric"), [("molhiv", "roc_auc"), ("molpcba", "average_precision")]
)
def test_molecules(tmp_path, name, metric):
    """Chains of 2 and of 3 atoms take turns, and the label tells which it is."""
    labels = (
        Y[:, None]
        if name == "molhiv"
        else np.stack([Y, np.where(RING[:, 0] % 4 < 2, Y, np.nan)], 1)
    )
    raw = {"num-node-list": 2 + Y, "num-edge-list": 1 + Y, "graph-label": labels}
    raw |= {
        "edge": [[0, 1], [0, 1], [1, 2]] * 6,
        "node-feat": np.repeat(Y, 2 + Y)[:, None].repeat(9, 1),
    }
    write_ogb(tmp_path / f"ogbg_{name}", "scaffold", raw)
    x, edge_index, molecule = datasets.load_dataset(f"ogbg-{name}", tmp_path).batch(
        torch.tensor([3, 0])
    )
    assert (x[:, 0].tolist(), molecule.tolist()) == ([1, 1, 1, 0, 0], [0, 0, 0, 1, 1])
    assert edge_index.tolist() == [[0, 1, 3, 1, 2, 4], [1, 2, 4, 0, 1, 3]]
    options = f"--dataset ogbg-{name} --hidden 8 --layers 2 --epochs 20 --lr 0.03".split()
    assert main(["train", *options, "--data-dir", str(tmp_path), "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["metric"], results["test_mean"]) == (metric, 1)


def test_a_download_lands_in_the_data_folder(tmp_path, monkeypatch):
    write_arxiv(tmp_path)
    (tmp_path / "ogbn_arxiv").rename(tmp_path / "arxiv")
    archive = shutil.make_archive(tmp_path / "arxiv", "zip", tmp_path, "arxiv")
    monkeypatch.setattr(
        datasets, "download_url_to_file", lambda _, to, **__: shutil.copy(archive, to)
    )
    assert datasets.load_dataset("ogbn-arxiv", tmp_path / "data").nodes == NODES
    assert (tmp_path / "data" / "ogbn_arxiv" / "raw" / "edge.csv.gz").exists()


@pytest.mark.parametrize("name", DATASETS)
def test_offline_it_says_which_files_go_where(tmp_path, capsys, name):
    assert main(["train", "--dataset", name, "--data-dir", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert all(part in error for part in (str(tmp_path), " lacks ", "offline", "Get them from"))
    assert not list(tmp_path.iterdir())


def test_a_silent_server_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.undo()  # the stand-ins for being offline; this server is the test's own
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets, "_CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setattr(datasets.datasets.Planetoid, "url", url)
        with pytest.raises(FileNotFoundError, match="timed out"):
            datasets.load_dataset("cora", tmp_path)
