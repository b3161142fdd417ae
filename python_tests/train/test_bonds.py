"""Molecules with bond features."""

import json

import numpy as np
import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import METHODS
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.model import build_model
from dropmessage_kernels.train.model.molecules import WithBonds
from dropmessage_kernels.train.results import load_model

from .test_datasets import NODES, Y, write_ogb
from .test_drop_rates import WIDTH, P, check_rate, with_positive_weights

ETHANOL = (
    torch.tensor([[5], [5], [7]]),
    torch.tensor([[0, 1, 1, 2], [1, 2, 0, 1]]),
    torch.zeros(3, dtype=int),
    torch.tensor([[0, 5, 1], [3, 0, 0]]).repeat(2, 1),
)


def model_with_bonds(p=0.0, **chosen):
    settings = settings_for("cora", task="graph", bond_features=True, hidden=WIDTH, **chosen)
    return build_model(1, 1, settings, p)


def with_bonds(network, x, edge_index, kinds):
    return network(x, WithBonds(network, x, dm.Graph(edge_index, len(x)), kinds))


def test_the_layer_is_gcn_on_gated_messages():
    network = model_with_bonds(layers=1).network
    layer, x = network.layers[0], torch.randn(3, WIDTH)
    bond = {(0, 1): [0, 11, 13], (1, 2): [3, 6, 12]}
    summed, degree = torch.zeros(3, WIDTH), [2, 3, 2]
    for i, j in [(0, 1), (1, 0), (1, 2), (2, 1), (0, 0), (1, 1), (2, 2)]:
        kinds = layer.bond.weight[:, bond.get((min(i, j), max(i, j)), [])].sum(dim=1)
        summed[i] += (x[j] + kinds).relu() / (degree[i] * degree[j]) ** 0.5
    torch.testing.assert_close(with_bonds(network, x, ETHANOL[1], ETHANOL[3]), layer.lin(summed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("first", [True, False])
def test_every_layer_is_fused(first, dtype):
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        rows = dm.explain(model_with_bonds(0.2, aggregate_first=first), *ETHANOL)
    assert [row.fused for row in rows] == [True, True]


@pytest.mark.parametrize("drop", METHODS)
def test_each_method_drops_at_its_rate(drop):
    def apply(network, x, edge_index):
        return with_bonds(network, x, edge_index, torch.zeros(edge_index.shape[1], 3, dtype=int))

    check_rate(with_positive_weights(model_with_bonds(P, drop=drop).network), "gcn", drop, apply)


def test_a_label_that_only_the_bonds_tell_is_learned(tmp_path, capsys):
    raw = {"num-node-list": [2] * NODES, "num-edge-list": [1] * NODES, "graph-label": Y}
    raw |= {"edge": [[0, 1]] * NODES, "node-feat": np.ones((2 * NODES, 9), int)}
    words = f"train --dataset ogbg-molhiv --data-dir {tmp_path} --hidden 8 --layers 2 --lr 0.03"

    def score(name):
        assert main(f"{words} --epochs 20 --out {tmp_path / name}".split()) == 0
        return json.loads((tmp_path / name / "results.json").read_text())["test_mean"]

    write_ogb(tmp_path / "ogbg_molhiv", "scaffold", raw)
    assert score("without") == 0.5
    assert "warning: training without bond features" in capsys.readouterr().err
    write_ogb(tmp_path / "ogbg_molhiv", "scaffold", {"edge-feat": np.outer(Y, [2, 0, 1])})
    assert score("with") == 1
    assert load_model(tmp_path / "with/model.pt")(ETHANOL[0].repeat(1, 9), *ETHANOL[1:]).isfinite()
