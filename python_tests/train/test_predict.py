"""`dropmessage predict`: a saved run on the training tables, and on others."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train import predict
from dropmessage_kernels.train.model.walk import Walk
from dropmessage_kernels.train.results import load_model
from dropmessage_kernels.train.tasks.decision import Decision

COUNT = 80
rng = np.random.default_rng(0)
IDS = np.array([f"n{number}" for number in range(COUNT)])
NODES = pd.DataFrame(
    {
        "account": IDS,
        "amount": rng.normal(100, 30, COUNT).round(2),
        "age": np.where(rng.random(COUNT) < 0.2, np.nan, rng.integers(90, size=COUNT)),
        "kind": rng.choice(["shop", "bank", "home"], COUNT),
        "fraud": rng.choice(["no", "yes", ""], COUNT),
    }
)
EDGES = pd.DataFrame(rng.choice(IDS[:-1], (300, 2)), columns=["payer", "payee"])
EDGES["sum"] = rng.random(300).round(2)
TABLES = "--nodes nodes.csv --edges edges.csv"


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NODES.to_csv("nodes.csv", index=False)
    EDGES.to_csv("edges.csv", index=False)


def train(options="", tables=TABLES):
    words = f"train {tables} --label fraud --epochs 3 --hidden 8 --out run --no-baseline {options}"
    assert main(words.split()) == 0
    return read("run/predictions.csv")


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def shuffled(table):
    return table.sample(frac=1, random_state=1).iloc[:, ::-1]


def chance_of(logits):
    return Decision(**torch.load("run/model.pt")["decision"]).probabilities(logits)[:, 1].tolist()


def chances(table):
    return table.set_index("id")["p(yes)"].astype(float).loc[IDS].to_numpy()


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--model sage --weight-column sum",
        "--directed --weight-column sum --model appnp --hops 2",
        "--batch-size 16 --model gat --heads 2",
        "--featureless degrees --directed",
        "--featureless embedding --model gcnii",
        "--categorical age --ignore amount --model dagnn --dtype float64",
    ],
)
def test_it_reproduces_the_runs_predictions(options):
    expected = train(options)
    assert main(f"predict run {TABLES} --out again".split()) == 0
    pd.testing.assert_frame_equal(read("again/predictions.csv"), expected.drop(columns="split"))

    shuffled(NODES.drop(columns="fraud").assign(extra=1)).to_csv("nodes.csv", index=False)
    shuffled(EDGES).to_parquet("edges.parquet")
    assert main(f"predict run {TABLES} --edges edges.parquet --out new.csv".split()) == 0
    scores = read("new.csv")
    assert list(scores) == ["id", "prediction", "p(no)", "p(yes)"]
    assert scores["id"].tolist() == shuffled(NODES)["account"].tolist()
    assert chances(scores) == pytest.approx(chances(expected), abs=1e-6)
    assert chances(scores).std() > 1e-4


def test_reading_options_are_saved_and_can_be_changed():
    for name, table in (("nodes", NODES), ("edges", EDGES)):
        table.to_csv(f"{name}.txt", sep=";", decimal=",", index=False, header=name == "nodes")
    texts = "--nodes nodes.txt --edges edges.txt"
    expected = chances(train("--sep ; --decimal , --no-header", texts))
    changed = "--sep , --decimal . --no-header none --source payer --target payee"
    for number, tables in enumerate([texts, f"{TABLES} {changed}"]):
        assert main(f"predict run/model.pt {tables} --out {number}.parquet".split()) == 0
        assert chances(pd.read_parquet(f"{number}.parquet")) == pytest.approx(expected)


def test_what_training_never_saw_is_counted_and_touches_no_other_node(capsys):
    expected, nodes = chances(train("--scaling standard")), NODES.copy()
    nodes.loc[COUNT - 1, ["amount", "kind", "fraud"]] = [1e300, "casino", "maybe"]
    nodes.loc[COUNT] = ["new", np.nan, np.nan, "casino", "YES"]
    [_, amount, _] = torch.load("run/model.pt")["preparation"]["features"]
    nodes.loc[COUNT + 1] = ["average", amount["means"][0], np.nan, "", ""]
    capsys.readouterr()
    scores = predict("run", nodes=nodes, edges=EDGES).predictions
    assert capsys.readouterr().err == (
        "not seen in training, and taken as its mean: 2 cell(s) of a new category in 'kind'; "
        "2 missing cell(s) in 'amount', 'kind'\n"
    )
    assert chances(scores)[:-1] == pytest.approx(expected[:-1], abs=1e-6)
    assert scores["label"].tolist()[-3:] == ["maybe", "YES", np.nan]
    assert scores["p(yes)"].iloc[-1] == pytest.approx(scores["p(yes)"].iloc[-2])


def test_new_nodes_have_an_embedding_of_zeros(capsys):
    train("--featureless embedding --model gcn")
    nodes = pd.DataFrame({"account": ["new", "newer", *IDS]})
    scores = predict("run", nodes=nodes, edges=EDGES).predictions["p(yes)"]
    assert "2 node(s)" in capsys.readouterr().err
    model = load_model("run/model.pt")
    assert not model.embedded[0].weight[COUNT].any()
    alone = chance_of(model(torch.tensor([COUNT]), torch.zeros(2, 0, dtype=int)))[0]
    assert scores[:2].tolist() == pytest.approx([alone, alone])


def test_embeddings_are_the_last_layers_input():
    expected = chances(train())
    assert main(f"predict run {TABLES} --out new.csv --embeddings states.npy".split()) == 0
    table = predict("run", nodes="nodes.csv", edges="edges.csv", embeddings=True).embeddings
    assert list(table) == ["id", *(f"h{place}" for place in range(8))]
    assert np.array_equal(np.load("states.npy"), table.set_index("id").loc[IDS])
    logits = load_model("run/model.pt").layers[-1](Walk(), torch.tensor(np.load("states.npy")))
    assert chance_of(logits) == pytest.approx(expected, abs=1e-6)


def test_a_link_model_scores_pairs():
    assert main(f"train {TABLES} --task link --weight-column sum --epochs 2 --out run".split()) == 0
    pairs = pd.DataFrame({"payee": ["n79", "n2"], "payer": ["n1", "n1"]})
    scores, states = predict("run", nodes=NODES, edges=EDGES, pairs=pairs, embeddings=True)
    states = states.set_index("id")
    assert scores[["source", "target"]].to_numpy().tolist() == [["n1", "n79"], ["n1", "n2"]]
    logits = (states.loc[["n79", "n2"]] @ states.loc["n1"]).to_numpy()
    assert scores["p(edge)"].to_numpy() == pytest.approx(1 / (1 + np.exp(-logits)))


def test_a_matrix_of_features(capsys):
    matrix = scipy.sparse.random_array((COUNT, 30), density=0.2, rng=0)
    scipy.sparse.save_npz("words.npz", matrix)
    np.save("words.npy", matrix.toarray())
    expected = chances(train("--feature-file words.npz --batch-size 20"))
    scores = predict("run", nodes=NODES, edges=EDGES, feature_file="words.npy").predictions
    assert chances(scores) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match=r"trained on 30 columns .* but got 0"):
        predict("run", nodes=NODES, edges=EDGES)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --nodes lost.csv", "column(s) 'amount', 'kind', which are not in 'lost.csv'"),
        ("run", "need --nodes"),
        ("run --nodes nodes.csv --label typo", "no column 'typo'"),
        ("run --nodes nodes.csv --out nodes.csv", "is an input"),
        ("run --nodes nodes.csv --out lost.csv", "exists, and is not replaced"),
        ("run --nodes nodes.csv --out run", "exists, and is not replaced"),
        ("run --nodes nodes.csv --embeddings new.csv", "both need new.csv"),
        ("run --nodes nodes.csv --out new.xlsx", "must end in .csv or .parquet"),
        ("run --nodes nodes.csv --pairs edges.csv", "--task link"),
        ("run --nodes nodes.csv --weight-column sum", "trained without weights"),
        ("nodes.csv", "is no model"),
        (
            str(Path(__file__).parents[1] / "saved" / "model_format_1.pt"),
            "lacks the columns' names",
        ),
    ],
)
def test_refusals(capsys, words, message):
    train("--epochs 1")
    NODES[["account", "age"]].to_csv("lost.csv", index=False)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert main(f"predict --edges edges.csv --out new.csv {words}".split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_a_model_of_format_2_predicts_as_when_it_was_saved():
    nodes = pd.DataFrame({"account": [*"abc"], "amount": [70, 99, 160], "age": [30, None, 61]})
    edges = pd.DataFrame({"payer": [*"ab"], "payee": [*"bc"], "sum": [0.5, 2]})
    saved = Path(__file__).parents[1] / "saved" / "model_format_2.pt"
    scores = predict(saved, nodes=nodes.assign(kind=["shop", "bank", "home"]), edges=edges)
    assert scores.predictions["p(yes)"].tolist() == pytest.approx(
        [0.542356, 0.537119, 0.512968], abs=1e-5
    )
