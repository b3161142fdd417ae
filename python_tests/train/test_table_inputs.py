"""Tables in other layouts and formats, which give the plain pair's graph or a message."""

import bz2
import gzip
import lzma
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch_geometric.utils import to_undirected

from dropmessage_kernels.train.data import edges
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.tasks import LinkTask

from .test_own_graph import assert_same, inputs, read

NODES = pd.DataFrame(
    {"id": [3, 1, 0, 2, 5, 4], "amount": [1.5, 2, 7, -1, 0, 2], "y": ["a", "b"] * 3}
)
EDGES = pd.DataFrame({"source": [5, 0, 0, 2, 4], "target": [3, 1, 2, 2, 1]})
SWAPPED = EDGES.iloc[:, ::-1]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(options="", fitted=True, **given):
    """Each table is a frame, a text, a Path, None, or a name and a function that writes there."""
    words = ["--label", "y", "--directed", *options.split(" ") * bool(options)]
    for role, table in ({"nodes": NODES, "edges": EDGES} | given).items():
        path = table if isinstance(table, Path) else Path(f"{role}.csv")
        if isinstance(table, pd.DataFrame):
            table.to_csv(path, index=False)
        elif isinstance(table, str):
            path.write_text(table, newline="")
        elif isinstance(table, tuple):
            table[1](path := Path(table[0]))
        words += [f"--{role.replace('_', '-')}", str(path)] * (table is not None)
    return read(words, fitted)


def text(table, **how):
    return table.to_csv(index=False, **how)


def packed(name, pack):
    return name, lambda path: path.write_bytes(pack(text(EDGES).encode()))


def both(change):
    return {"nodes": change(text(NODES)), "edges": change(text(EDGES))}


SAME = {
    "an edge id": {"edges": EDGES.set_axis(["from_id", "to_id"], axis=1).reset_index(names="id")},
    "ends in the other order": {"edges": SWAPPED.set_axis(["ToNodeId", "FromNodeId"], axis=1)},
    "saved indices": {
        "nodes": NODES.to_csv(),
        "edges": EDGES.set_axis(["a", "b"], axis=1).to_csv(),
    },
    "the id as a saved index": {"nodes": NODES.set_index("id").rename_axis(None).to_csv()},
    "the id last, by another name": {"nodes": NODES.rename(columns={"id": "key"}).iloc[:, ::-1]},
    "ends as a Parquet index": {
        "edges": ("e.parquet", EDGES.assign(a=1, b=2).set_index(["source", "target"]).to_parquet)
    },
    "the id as index and column": {"nodes": ("n.pq", NODES.set_index("id", drop=False).to_parquet)},
    "integer column names": {"edges": ("e.parquet", EDGES.set_axis([0, 1], axis=1).to_parquet)},
    "ids as floats in Parquet": {"edges": ("e.parquet", EDGES.astype(float).to_parquet)},
    ".parquet.gzip": {
        "edges": ("e.parquet.gzip", lambda p: EDGES.to_parquet(p, compression="gzip"))
    },
    ".gz": {"edges": packed("e.csv.gz", gzip.compress)},
    ".bz2": {"edges": packed("e.csv.bz2", bz2.compress)},
    ".xz": {"edges": packed("e.csv.xz", lzma.compress)},
    ".zst": {"edges": packed("e.csv.zst", lambda content: pa.compress(content, "zstd"))},
    ".zip": {"edges": ("e.csv.zip", lambda path: EDGES.to_csv(path, index=False))},
    ".tar.gz": {"edges": ("e.csv.tar.gz", lambda path: EDGES.to_csv(path, index=False))},
    "semicolons and decimal commas": both(lambda t: t.replace(",", ";").replace(".", ",")),
    "bars, and ends of other names": {"edges": text(EDGES.set_axis([*"ab"], axis=1), sep="|")},
    "a title": both(lambda t: "Report, June\nExported,by me,today\n\n" + t),
    "a title over ends of other names": {
        "edges": "June,\n" + text(EDGES.set_axis([*"ab"], axis=1))
    },
    "a line for Excel": both(lambda t: "sep=;\n" + t.replace(",", ";")),
    "ends beside a column of small numbers": {
        "edges": SWAPPED.set_axis(["to_account", "from_account"], axis=1).assign(step=1)
    },
    "the label in capitals": {"nodes": NODES.rename(columns={"id": "ID", "y": "Y"})},
    "a column of one value": {"nodes": NODES.assign(remark="none")},
    "a short row": {"edges": text(EDGES.assign(memo=[*"abcd", ""])).replace(",\n", "\n")},
    "a long separator": both(lambda t: t.replace(",", "||")) | {"options": "--sep ||"},
    "aligned columns": both(lambda t: " " + t.replace(",", " \t ")) | {"options": r"--sep \s+"},
    "no header": {"edges": text(EDGES, header=False), "options": "--no-header"},
    "remarks": {"edges": "# a, b, c\n# d\n" + text(EDGES), "options": "--comment #"},
    "a cell of two lines": {"edges": EDGES.assign(memo=["one\ntwo", *"abcd"])},
    "quotes as text": {
        "edges": text(EDGES.assign(memo=['"rent', "x", "x", 'tv 55"', "x"]), quoting=3),
        "options": "--quotes text",
    },
    "two spellings": {"nodes": NODES.assign(y=["a", "b", "A", "b", "a", "B"])},
    "labels apart": {"nodes": NODES[["id", "amount"]], "labels": NODES[["y", "id"]][::-1]},
    "features apart": {
        "nodes": NODES[["id", "y"]],
        "feature_file": NODES[["amount", "id"]][::-1].rename(columns={"id": "key"}),
    },
    "unknown ids skipped": {"edges": text(EDGES) + "9,1\n1,\n", "options": "--skip-unknown"},
}
REFUSED = {
    "could be in the columns 'id', 'a', 'b'; choose with --source and --target": {
        "edges": EDGES.set_axis(["a", "b"], axis=1).reset_index(names="id")
    },
    "could be in the columns 'rank', 'unnamed_1'; choose with --id": {
        "nodes": NODES.assign(rank=range(6)).set_index("id").rename_axis(None).to_csv()
    },
    "row 2: a quote opens a cell that takes in the next rows": {
        "edges": text(EDGES.assign(memo=['"rent', "x", "x", 'tv 55"', "x"]), quoting=3)
    },
    "row 5: a quote opens a cell": {
        "edges": text(EDGES.assign(memo=[*"abc", '"rent', "x"]), quoting=3)
    },
    "A quote may be open": {"edges": 'source,target\n0,1\n"2,3\n4,5\n'},
    "edges.csv has only the column 'source:target'.*--sep": {"edges": text(EDGES, sep=":")},
    "',' or ';' could separate its cells; pass --sep": {"edges": "a,b;c\n0,1;2\n"},
    "2 fields in line 7, saw 3": {"edges": text(EDGES) + "1,2,3\n"},
    "could be in the columns 'From Bank', 'a', 'To Bank', 'b'; choose with --source": {
        "edges": EDGES.iloc[:, [0, 0, 1, 1]].set_axis(["From Bank", "a", "To Bank", "b"], axis=1)
    },
    "--no-header edges": {"edges": text(EDGES, header=False)},
    "'9' is not a node id in nodes.csv; pass --skip-unknown": {"edges": text(EDGES) + "9,1\n"},
    "labels.csv, row 3, column 'id': '9' is not a node": {"labels": "id,y\n1,a\n9,b\n"},
    "both have the column 'amount'": {"feature_file": NODES[["id", "amount"]]},
    "not a weight": {"edges": EDGES.assign(w=[1, 1, -1, 1, 1]), "options": "--weight-column w"},
    "--feature-rows table or": {"feature_file": ("x.npy", lambda p: np.save(p, np.eye(6)))},
    "has 5 rows": {"feature_file": ("x.npy", lambda path: np.save(path, np.eye(5)))},
    "holds list": {"nodes": ("n.parquet", NODES.assign(tags=[[1]] * 6).to_parquet)},
    "--label-id: there is no table of labels": {"options": "--label-id id"},
}


@pytest.mark.parametrize("how", SAME.values(), ids=SAME)
def test_it_reads_like_the_plain_pair(how):
    assert_same(load(**how), load())


@pytest.mark.parametrize(("message", "how"), REFUSED.items(), ids=list(REFUSED))
def test_the_message_names_the_cause(message, how):
    with pytest.raises(ValueError, match=message):
        load(**how)


@pytest.mark.parametrize(
    "suffix", ["zip", "gz", "bz2", "xz", "zst", "tar", "parquet", "npy", "npz"]
)
@pytest.mark.parametrize("content", [b"", b"hello"])
def test_a_damaged_file_is_named(suffix, content):
    with pytest.raises(ValueError, match=f"x.{suffix}"):
        load(feature_file=(f"x.{suffix}", lambda path: path.write_bytes(content)))


def test_the_order_of_the_columns_changes_nothing():
    nodes = NODES.assign(age=[*"341592"])
    assert_same(load(nodes=nodes.iloc[:, ::-1]), load(nodes=nodes))


def test_an_archive_of_several_files_lists_them():
    load()
    with pytest.raises(ValueError, match="must hold one file, but holds"):
        load(edges=Path(shutil.make_archive(f"{Path.cwd()}-both", "zip")))


def test_numbers_in_two_spellings_are_one_class_unless_asked(capsys):
    nodes = NODES.assign(y=["1", "0", "1.0", "0.0", "01", "1"])
    assert load(nodes=nodes).classes == ["0", "01", "1"]
    assert "read '1' = '1.0', '0' = '0.0'" in capsys.readouterr().err
    assert len(load("--exact-spelling", nodes=nodes).classes) == 5


def test_what_was_understood_is_printed(capsys):
    nodes = NODES.assign(kind=[*"uvuvu", ""], note="\x1b[2J").rename(columns={"note": "a\nb"})
    rows = text(EDGES.assign(w=1, day=30)) + "9,1,1,1\n"
    load("--ignore a\nb --weight-column w --skip-unknown", nodes=nodes, edges=rows)
    assert capsys.readouterr().err.splitlines() == [
        "edges.csv: skipped 1 of 6 rows with unknown ids, such as '9' in row 7",
        "ids       'id' in nodes.csv",
        "ends      'source' to 'target' in edges.csv, directed, weighted by 'w'",
        "label     'y': 'a' 3, 'b' 3; 0 without",
        "feature   'amount': numbers",
        "feature   'kind': 2 categories, some missing",
        "left out  'day' in edges.csv; to learn from a column, list it after --edge-features",
        r"left out  'a\nb' in nodes.csv",
    ]


def test_the_weights_of_repeated_edges_add_up():
    data = load("--weight-column w", edges="source,target,w\n1,3,0.5\n3,1,4\n1,3,2\n")
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 1], [1, 0]], [4, 2.5])


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_matrix_follows_the_table_or_the_ids(name):
    matrix = np.arange(12.0).reshape(6, 2)
    np.save("x.npy", matrix)
    scipy.sparse.save_npz("x.npz", scipy.sparse.coo_matrix(matrix))
    for order, rows in (("table", range(6)), ("id", NODES["id"])):
        x = load(f"--feature-rows {order}", feature_file=Path(name)).x[:]
        assert x[:, 1:].tolist() == matrix[rows].tolist()
        assert torch.equal(x[:, :1], load().x)
    data = load(nodes=None, labels=NODES[["id", "y"]][:2], feature_file=Path(name))
    assert (data.x[:].tolist(), data.y.tolist()) == (matrix.tolist(), [-1, 1, -1, 0, -1, -1])


def test_edges_and_labels_alone_train_on_degrees_and_say_so():
    data = load(nodes=None, labels="id,y\n1,a\n7,b\n")
    assert data.name == "edges.csv with degrees as features"
    assert inputs(data) == ["log in-degree", "log out-degree"]
    degrees = np.log1p([(EDGES["target"] == int(node)).sum() for node in data.ids])
    assert sorted(data.ids) == [0, 1, 2, 3, 4, 5, 7]
    assert data.x[:, 0].tolist() == pytest.approx((degrees - degrees.mean()) / degrees.std())


@pytest.mark.parametrize("threads", [1, 3])
def test_edges_are_merged_as_pyg_does(monkeypatch, set_threads, threads):
    monkeypatch.setattr(edges, "BLOCK", 100)
    monkeypatch.setattr(edges, "_KEYS_A_THREAD", 100)
    set_threads(threads)
    ends = torch.randint(30, (2, 600))
    assert torch.equal(edges.distinct_edges(ends.numpy(), None, False)[0], to_undirected(ends))


def test_degrees_do_not_give_away_the_held_out_edges():
    pairs = pd.DataFrame(np.random.default_rng(0).integers(40, size=(200, 2)), columns=["a", "b"])
    data = load(nodes=None, edges=pairs, labels="id,y\n1,a\n7,b\n", fitted=False)
    task = LinkTask(data, settings_for("tables", task="link"))
    seen = task.graph.edge_index[1].bincount(minlength=40).log1p()
    torch.testing.assert_close(task.x[:, 0], (seen - seen.mean()) / seen.std(correction=0))
