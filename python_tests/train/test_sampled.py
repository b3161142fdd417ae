"""Sampled blocks and layer-wise inference, against the layers on the whole graph."""

import json

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import dropmessage_kernels as dm
from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import MODELS, Config
from dropmessage_kernels.train.data.edges import distinct_edges
from dropmessage_kernels.train.data.inputs import node_vectors
from dropmessage_kernels.train.data.record import NodeData
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.generated import communities
from dropmessage_kernels.train.model import build_model, ranges
from dropmessage_kernels.train.model.adjacency import Adjacency
from dropmessage_kernels.train.model.blocks import ThroughBlocks
from dropmessage_kernels.train.tasks.sampled import SampledTask

NODES = 50
SHAPES = [
    *({"model": model} for model in MODELS),
    {"model": "gcn", "weighted": True},
    {"model": "residual", "weighted": True},
    {"model": "gcn", "aggregate_first": False, "layers": 1},
    {"model": "gcn", "embedded": True},
    {"model": "appnp", "weighted": True, "aggregate_first": False},
    {"model": "gat", "aggregate_first": False},
]


def awkward_edges(weighted):
    """Directed, with a hub, self-loops, nodes without edges, and repeats or zero weights."""
    edge_index = torch.randint(NODES - 5, (2, 200))
    edge_index[1, :40], edge_index[:, -3:] = 7, torch.tensor([1, 1, 2])
    if not weighted:
        return edge_index, None
    weight = torch.rand(200) * (torch.rand(200) < 0.9)
    edge_index, weight = distinct_edges(edge_index.numpy(), weight.numpy(), directed=True)
    order = torch.randperm(len(weight))
    return edge_index[:, order], weight[order].double()


def task_and_network(weighted=False, embedded=False, **chosen):
    shape = {"layers": 3, "hidden": 6, "heads": 2, "hops": 2, "dtype": "float64", "drop": "none"}
    settings = settings_for("tables", **shape | {"fanout": [-1]} | chosen)
    edge_index, weight = awkward_edges(weighted)
    x = node_vectors(torch.arange(NODES), NODES) if embedded else torch.randn(NODES, 4).double()
    data = NodeData("", "", edge_index, x, torch.arange(NODES) % 2, edge_weight=weight)
    network = build_model(x.shape[1], 2, settings, vectors=data.vectors).eval()
    for value in network.state_dict().values():  # no bias of 0, and no variance of 1
        value += 0.3 * torch.rand_like(value) if value.is_floating_point() else 0
    expected = network(x[:], dm.Graph(edge_index, NODES, edge_weight=weight))
    return SampledTask(data, settings, 0), network, expected


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_blocks_of_all_edges_give_the_whole_graphs_outputs_and_gradients(shape):
    task, network, expected = task_and_network(**shape)
    batch = torch.tensor([49, 7, 3, 1, 20])
    blocks = task.sample(batch)
    out = network(task.data.x[blocks[0].sources], ThroughBlocks(blocks, 0.0, task.config))
    torch.testing.assert_close(out, expected[batch])
    gradients = (
        torch.autograd.grad(y.square().sum(), network.parameters()) for y in (out, expected[batch])
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("in_place", [True, False], ids=["as on the host", "as on a GPU"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_inference_by_ranges_is_exact(monkeypatch, shape, in_place):
    monkeypatch.setattr(ranges, "RANGE_EDGES", 30)
    monkeypatch.setattr(ranges, "_reads_host_memory", lambda _: in_place)
    task, network, expected = task_and_network(**shape)
    out, _ = ranges.infer(network, task.data.x, task.adjacency)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(
    ("shape", "stock"),
    [
        ({"model": "gcn"}, lambda: pyg.GCNConv(4, 2)),
        ({"model": "sage"}, lambda: pyg.SAGEConv(4, 2)),
        ({"model": "gat"}, lambda: dm.nn.InputGATConv(4, 2)),
        ({"model": "gat", "aggregate_first": False}, lambda: pyg.GATConv(4, 2)),
    ],
)
def test_a_layer_is_the_one_that_it_is_named_after(shape, stock):
    task, network, expected = task_and_network(**shape, layers=1)
    (layer := stock().double()).load_state_dict(network.layers[0].state_dict())
    torch.testing.assert_close(layer(task.data.x, task.data.edge_index), expected)


def test_inference_never_asks_for_all_rows_of_wide_features(monkeypatch):
    class Wide:
        def __getitem__(self, rows):
            asked.append(rows.stop - rows.start)
            return torch.ones(asked[-1], 100)

    monkeypatch.setattr(ranges, "RANGE_ELEMENTS", 1000)
    network, asked = build_model(100, 2, settings_for("tables", model="gcn")), []
    ranges.infer(network, Wide(), Adjacency(awkward_edges(False)[0], NODES, None, network.config))
    assert asked == [10] * 5


def dense(block):
    (source, target), matrix = block.graph.edge_index, torch.zeros(NODES, NODES).double()
    return matrix.index_put_((target, block.sources[source]), block.graph.edge_weight, True)


def test_a_sample_is_an_unbiased_choice_of_distinct_edges():
    edge_index, weight = awkward_edges(weighted=True)
    adjacency = Adjacency(edge_index, NODES, weight, Config(dtype="float64"))
    (source, target), normalised = gcn_norm(edge_index, weight, NODES)
    expected = torch.zeros(NODES, NODES).double().index_put_((target, source), normalised)
    blocks = [adjacency.sample(torch.arange(NODES), 3) for _ in range(1000)]
    for block in blocks[:20]:
        assert block.graph.edge_index.unique(dim=1).shape[1] == block.graph.num_edges
        assert torch.equal(block.graph.edge_index[1].bincount(), target.bincount().clamp(max=4))
    samples = torch.stack([dense(block) for block in blocks])
    assert ((samples.mean(0) - expected).abs() <= 4.5 * samples.std(0) / 1000**0.5 + 1e-12).all()


def test_any_two_edges_of_a_row_can_come_together():
    star = torch.stack([torch.arange(1, 7), torch.zeros(6, dtype=int)])
    adjacency = Adjacency(star, 7, None, Config())
    samples = (adjacency.sample(torch.tensor([0]), 2).sources.tolist() for _ in range(300))
    assert len(set(map(frozenset, samples))) == 15


def test_fanouts_count_from_the_batch_outwards():
    task, _, _ = task_and_network(fanout=[5, 2, 1])
    blocks = task.sample(torch.tensor([7]))
    assert [int(block.graph.edge_index[1].bincount().max()) for block in blocks] == [2, 3, 6]


def test_an_epochs_losses_are_those_of_the_whole_graph():
    task, network, expected = task_and_network(batch_size=7, metric="f1")
    losses, train = torch.stack(list(task.losses(network))), task.split.train
    assert len(losses) == 5
    torch.testing.assert_close(losses.mean(), task.loss_of(expected[train], task.data.y[train]))


def test_per_node_rates_follow_the_nodes_into_a_block():
    edge_index, x, y = communities(NODES, 0, 4, 2)
    data = NodeData("", "", edge_index, x, y, rates=(torch.arange(NODES) % 2).float())
    settings = settings_for("cora", p="column", fanout=[2], layers=1)
    task, batch = SampledTask(data, settings, 0), torch.tensor([9, 4, 30, 11])
    blocks = task.sample(batch)
    out = build_model(4, 2, settings)(x[batch], ThroughBlocks(blocks, task.rate, settings))
    assert out.any(dim=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    "options",
    [
        *(f"--model {model}" for model in MODELS),
        "--drop edge --dtype bfloat16",
        "--drop node --dtype float16 --fanout 5 all",
        "--p diversity --model gat --dtype bfloat16",
    ],
)
def test_it_learns(arrays, tmp_path, options):
    quick = "--epochs 8 --batch-size 40 --lr 0.02 --hidden 16 --layers 2 --hops 2 --no-baseline"
    assert main(f"train --dataset {arrays} --out {tmp_path} {quick} {options}".split()) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["settings"]["fanout"]
    assert results["test_mean"] > 0.5
