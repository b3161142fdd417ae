"""Summaries of the edges' columns, and which columns mattered."""

import itertools

import numpy as np
import pandas as pd
import pytest

from dropmessage_kernels.train import predict, train
from dropmessage_kernels.train.run import importance

from .test_ordinary_tables import QUICK, in_scratch_folder, load  # noqa: F401

COUNT, ROWS = 300, 1500
rng = np.random.default_rng(0)
Y = np.arange(COUNT) % 3 == 0
NODES = pd.DataFrame({"id": range(COUNT), "noise": rng.normal(size=COUNT), "y": Y * 1})
PAID = pd.DataFrame(rng.integers(COUNT - 1, size=(ROWS, 2)), columns=["source", "target"])
PAID = pd.concat([PAID, PAID[:200]], ignore_index=True)
PAID["amount"] = np.where(PAID.index % 9, rng.normal(2 * Y[PAID.source]).round(1), np.nan)
PAID["way"] = rng.choice(["card", "cash", None], len(PAID))
PAID["shop"] = rng.zipf(1.3, len(PAID)).clip(max=40)
PAID["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(PAID.index % 50, "D")
ALL = {"edge_features": ["amount", "way", "shop", "date"], "categorical": "shop"}
LEARNS = {"label": "y", "epochs": 25, "hidden": 8, "layers": 1, "lr": 0.03, "baseline": False}


@pytest.mark.parametrize(("side", "end"), [("outgoing", "source"), ("incoming", "target")])
def test_each_kind_is_summarised_over_all_rows(side, end):
    graph = load(NODES, PAID, **ALL)
    found = dict(zip((f.column for f in graph.features[1:]), graph.summaries, strict=True))
    assert sum(name.startswith(f"{side} shop: share") for name in found) == 16
    for node in (*range(12), COUNT - 1):
        rows = PAID[PAID[end] == node]
        ages = (PAID.date.max() - rows.date).dt.days
        expected = {"rows": len(rows), "amount: sum": rows.amount.sum()}
        for name in ("mean", "min", "max", "std"):
            expected |= {
                f"amount: {name}": rows.amount.agg(name),
                f"date: {name} age": ages.agg(name),
            }
        for column, value in (("way", "cash"), ("shop", 1)):
            expected[f"{column}: different values"] = rows[column].nunique()
            expected[f"{column}: share of {value}"] = sum(rows[column] == value) / max(len(rows), 1)
        own = {name: found[f"{side} {name}"][node] for name in expected}
        assert own == pytest.approx(expected, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("options", [{"baseline": True}, {"batch_size": 100, "epochs": 12}])
def test_the_model_and_the_trees_learn_from_a_column_which_is_then_named(capsys, options):
    run = train(nodes=NODES, edges=PAID, edge_features="amount", **LEARNS | options)
    assert min([run.results["test_mean"], *run.results.get("baseline", {}).values()]) > 0.9
    table = pd.read_csv(run.folder / "importance.csv")
    assert table.column[0] == "amount of the edges"
    assert table.loss[0] > 0.25 > 0.1 > table.loss[1:].abs().max()
    assert {*table.column[1:]} == {"noise", "number of edges", "(the edges)"}
    assert f"shuffled: 'amount of the edges' {table.loss[0]:.4f}" in capsys.readouterr().out
    assert ">amount of the edges<" in (run.folder / "importance.svg").read_text()


def test_predict_summarises_as_training_did(capsys):
    run = train(nodes=NODES, edges=PAID, **ALL, **QUICK)

    def scores(edges):
        return predict(run.folder, nodes=NODES, edges=edges).predictions["p(1)"].to_numpy()

    rare = ~PAID.shop.isin(PAID.shop.value_counts()[:25].index)
    for same in (
        PAID[::-1].rename(columns=str.upper),
        PAID.assign(date=PAID.date + pd.Timedelta(days=400), shop=PAID.shop + 1000 * rare),
    ):
        assert scores(same) == pytest.approx(run.predictions["p(1)"].to_numpy(), abs=1e-6)
    assert "warning: far" not in capsys.readouterr().err
    assert abs(scores(PAID.assign(amount=PAID.amount * 100)) - scores(PAID)).max() > 1e-3
    assert "'outgoing amount: sum' (mostly" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no column 'way'"):
        scores(PAID.drop(columns="way"))


def test_a_column_of_the_edges_that_holds_the_label_is_warned_of(capsys):
    load(NODES, PAID.assign(flagged=Y[PAID.source]), edge_features=["flagged", "way"])
    assert "a value of 'flagged of the edges', or" in capsys.readouterr().err


def test_the_edges_matter_where_neighbours_decide():
    hubs = pd.DataFrame({"source": COUNT + Y, "target": range(COUNT)})
    nodes = pd.concat([NODES, pd.DataFrame({"id": [COUNT, COUNT + 1], "noise": [-9, 9]})])
    run = train(nodes=nodes, edges=hubs, directed=True, **LEARNS)
    losses = pd.read_csv(run.folder / "importance.csv").set_index("column").loss
    assert losses["(the edges)"] > 0.3


@pytest.mark.parametrize("passes", [1, 24])
def test_a_wide_table_is_searched_in_groups_within_the_time(monkeypatch, passes):
    """The clock is such that the time lasts for so many passes."""
    calls, measure = [], importance.measure

    def with_a_clock(task, model, score, _):
        model.register_forward_hook(lambda *_: calls.append(1))
        clock = type("Clock", (), {"perf_counter": itertools.count().__next__})
        monkeypatch.setattr(importance, "time", clock)
        return measure(task, model, score, passes)

    monkeypatch.setattr(importance, "measure", with_a_clock)
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(COUNT, 60))).add_prefix("x")
    nodes = NODES.join(wide).assign(
        **{"=$risk^$<b>名": Y * 3 + wide.x0[::-1].to_numpy()}, z=NODES.id % 20
    )
    folder = train(nodes=nodes, edges=PAID, categorical="z", **LEARNS).folder
    table = pd.read_csv(folder / "importance.csv")
    assert (len(table), passes - 1 <= len(calls) <= passes) == (64, True)
    if passes == 1:
        assert table.dropna().column.tolist() == ["(the edges)"]
    else:
        assert (table.column[0], table.group_size[0]) == ("'=$risk^$<b>名", 1)
        assert table.loss[0] > 0.25
        assert ">=$risk^$&lt;b&gt;名<" in (folder / "importance.svg").read_text("utf-8")
