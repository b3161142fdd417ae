"""A user's two tables, as people save them."""

import json
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import Config, add_options
from dropmessage_kernels.train.data import load as load_data

NODES = """id,amount,kind,fraud
007,1.5,shop,yes
NA,,bank,no
9007199254740993,-2,shop,
zoë,4,bank,no
"""
EDGES = "source,target\n007,NA\nzoë,9007199254740993\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(words, fitted=True):
    add_options(parser := ArgumentParser(), "train")
    given = load_data(config := Config.of(**vars(parser.parse_args(words))))
    return given.fitted(None, config) if fitted else given


def inputs(data):
    return [name for feature in data.features for name in feature.inputs]


def load(nodes=NODES, edges=EDGES, options="", suffix="csv", encoding="utf-8"):
    for name, text in (("nodes", nodes), ("edges", edges)):
        if text is not None:
            Path(f"{name}.{suffix}").write_bytes(text.encode(encoding))
    arguments = f"--nodes nodes.{suffix} --edges edges.{suffix} --label fraud {options}"
    return read(arguments.split())


def assert_same(data, expected):
    first, second = ((d.tables.ids.to_pylist(), d.classes, inputs(d)) for d in (data, expected))
    assert first == second
    torch.testing.assert_close(*([d.edge_index, d.x, d.y] for d in (data, expected)))


def test_the_clean_files():
    data = load(options="--directed")
    assert data.ids.tolist() == ["007", "NA", "9007199254740993", "zoë"]
    assert data.edge_index.tolist() == [[0, 3], [1, 2]]
    assert (data.classes, data.y.tolist()) == (["no", "yes"], [1, 0, -1, 0])
    assert inputs(data) == ["amount", "amount is missing", "kind = bank", "kind = shop"]
    amounts = np.array([1.5, -2, 4])
    assert data.x[[0, 2, 3], 0].tolist() == pytest.approx(
        (amounts - amounts.mean()) / amounts.std()
    )
    assert data.x[1, 0] == 0


@pytest.mark.parametrize(
    ("change", "how"),
    [
        (lambda text: "\ufeff" + text, {}),
        (lambda text: text.replace("\n", "\r\n"), {}),
        (lambda text: text.replace("\n", "\n\n"), {}),
        (lambda text: text + ",\n", {}),
        (lambda text: "\n,,\n" + text, {}),
        (lambda text: text.replace(",", ", "), {}),
        (lambda text: text.replace("\n", ",\n"), {}),
        (lambda text: text.replace(",", "\t"), {"suffix": "tsv"}),
        (lambda text: text.replace(",", ";").replace(".", ","), {"options": "--sep ; --decimal ,"}),
        (lambda text: text, {"encoding": "utf-16", "options": "--encoding utf-16"}),
    ],
)
def test_ordinary_files_read_like_clean_ones(change, how):
    assert_same(load(change(NODES), change(EDGES), **how), load())


def test_a_row_of_totals_is_pointed_out(capsys):
    load(NODES + "Total,3.5,,\n")
    assert "row 6 ('Total')" in capsys.readouterr().err


def test_parquet_reads_like_csv():
    expected = load()
    for name in ("nodes", "edges"):
        text = pd.read_csv(f"{name}.csv", dtype=str, keep_default_na=False, na_values=[""])
        text.astype({"amount": float} if name == "nodes" else {}).to_parquet(f"{name}.parquet")
    assert_same(load(None, None, suffix="parquet"), expected)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            {"edges": EDGES + "\n007,ghost\n"},
            "edges.csv, row 5, column 'target': 'ghost' is not a node",
        ),
        (
            {"nodes": NODES + "007,1,shop,no\n"},
            "row 6, column 'id': '007' is already the id of row 2",
        ),
        ({"nodes": NODES + ",1,shop,no\n"}, "row 6, column 'id': '' is no node id"),
        ({"nodes": NODES.replace("1.5", '"1,500"')}, "row 2, column 'amount'.*--decimal"),
        ({"nodes": NODES.replace("1.5", "inf")}, "row 2.*not a finite number"),
        ({"nodes": NODES.replace(",", ":")}, "--sep"),
        ({"edges": "007,NA\nzoë,NA\n"}, "not with a header"),
        ({"nodes": ""}, "nodes.csv"),
        ({"encoding": "cp1252"}, "--encoding"),
        ({"nodes": NODES.replace("yes", "no")}, "2 to 1000 classes"),
        ({"options": "--features amount fraud"}, "cannot also be a feature"),
        ({"options": "--ignore colour"}, "no column 'colour'"),
        ({"options": "--split-column kind"}, "row 2.*not train, val or test"),
        ({"options": "--rate-column amount"}, "row 2.*not a rate"),
    ],
)
def test_errors_name_the_cause(how, message):
    with pytest.raises(ValueError, match=message):
        load(**how)


def test_a_rare_class_is_found_and_saved_under_the_users_ids():
    rng, count = np.random.default_rng(0), 400
    ids = ["=1+1", "-5", *(str(2**63 + 7 * i) for i in range(count - 2))]
    fraud = np.arange(count) % 10 == 0
    nodes = {
        "account": ids,
        "risk": np.where(rng.random(count) < 0.1, np.nan, rng.normal(4 * fraud)),
    }
    label = pd.Series(fraud.astype(int)).mask(rng.random(count) < 0.2)
    pd.DataFrame(nodes | {"fraud": label, "rate": 0.1}).to_csv("nodes.csv", index=False)
    pd.DataFrame({"a": ids[:-10], "b": ids[10:]}).to_csv("edges.csv", index=False)
    options = (
        "--label fraud --rate-column rate --metric f1 --epochs 30 --out saved --csv-text guarded"
    )
    assert main(f"train --nodes nodes.csv --edges edges.csv {options}".split()) == 0
    assert json.loads(Path("saved/results.json").read_text())["test_mean"] > 0.8
    assert pd.read_parquet("saved/predictions.parquet")["id"].tolist() == ids
    assert pd.read_csv("saved/predictions.csv", dtype=str)["id"].tolist() == ["'=1+1", *ids[1:]]
