"""Each --drop method drops at its rate, in the network that the command really trains.

The network is caught in a training step and given positive weights, so that a node has the largest
output only if nothing on its way was dropped. After n draws, that is a share (1 - p)^n of nodes.
"""

import copy

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import METHODS, PAPER_MODELS
from dropmessage_kernels.train.data.record import Molecules, NodeData, Split
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.generated import communities
from dropmessage_kernels.train.model import Network, build_model, sparse
from dropmessage_kernels.train.model.blocks import ThroughBlocks
from dropmessage_kernels.train.model.whole import Whole
from dropmessage_kernels.train.tasks import build_task
from dropmessage_kernels.train.tasks.sampled import SampledTask

P, WIDTH, NODES = 0.15, 2, 20_000
SHAPE = f"--epochs 2 --layers 2 --hops 2 --hidden {WIDTH} --heads 1 --p {P}"
# With two layers and two hops: the layers, those of them that use the graph, and the hops.
SITES = {
    "gcn": (2, 2, 2),
    "gat": (2, 2, 2),
    "appnp": (2, 2, 4),
    "dagnn": (3, 1, 2),
    "gcnii": (4, 2, 2),
}
TASKS = {"node": "", "link": "--task link", "graph": "--task graph"}


def data_for(task):
    if task != "graph":
        return NodeData("nodes", "cora", *communities(40, 200, WIDTH, WIDTH))
    ptr, y = torch.arange(13), torch.arange(12.0)[:, None] % 2
    atoms, bonds = torch.ones(24, 1, dtype=int), torch.tensor([[0], [1]]).repeat(1, 12)
    split = Split(*torch.arange(12).view(3, 4))
    return Molecules("pairs", "cora", atoms, bonds, 2 * ptr, ptr, y, split, "roc_auc")


def with_positive_weights(network):
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(False).fill_(0 if "bias" in name else 0.5)
    return network


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """The network as it is in the second epoch's step, when it has been in eval mode once."""

    def train(task, options):
        seen, forward = [], Network.forward

        def spy(network, *arguments):
            if torch.is_grad_enabled():
                seen.append(copy.deepcopy(network))
            return forward(network, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr("dropmessage_kernels.train.data.load_dataset", lambda *_: data_for(task))
            patch.setattr(Network, "forward", spy)
            words = f"train --dataset cora {SHAPE} {TASKS[task]} {options}".split()
            assert main([*words, "--out", str(tmp_path)]) == 0
        return with_positive_weights(seen[-1])

    return train


def whole_graph(network, x, edge_index):
    return network(x, dm.Graph(edge_index, len(x)))


def check_rate(network, model, drop, apply=whole_graph, in_blocks=False):
    layers, graph_layers, hops = SITES[model]
    if drop == "edge":  # each node of the first half has one edge, from a larger node
        x = torch.cat([torch.ones(NODES, WIDTH), torch.full((NODES, WIDTH), 3.0)])
        edge_index = torch.arange(2 * NODES).view(2, -1).flip(0)
    else:  # each node has its self-loop alone
        x, edge_index = torch.ones(NODES, WIDTH), torch.zeros(2, 0, dtype=int)
    out = apply(network, x, edge_index)[:NODES].sum(dim=1)
    intact = (out > out.max() * (1 - 1e-5)).double().mean()
    draws = {"dropout": WIDTH * layers, "node": layers, "message": WIDTH * hops}
    draws |= {"none": 0, "edge": hops if in_blocks else graph_layers}
    assert float(intact) == pytest.approx((1 - P) ** draws[drop], abs=0.015)
    if drop != "edge" and model != "dagnn":  # what is kept is scaled up; DAGNN is not linear
        expected = apply(network.eval(), x, edge_index).sum(dim=1).mean()
        assert float(out.mean()) == pytest.approx(float(expected), rel=0.02)


@pytest.mark.parametrize("drop", METHODS)
@pytest.mark.parametrize(
    ("task", "model"),
    [*(("node", model) for model in PAPER_MODELS), ("link", "gat"), ("graph", "gcn")],
)
def test_on_each_model_and_each_task(trained, task, model, drop):
    check_rate(trained(task, f"--model {model} --drop {drop}"), model, drop)


@pytest.mark.parametrize("model", ["gcn", "gat", "appnp"])
def test_in_pygs_order(trained, model):
    check_rate(trained("node", f"--model {model} --no-aggregate-first"), model, "message")


@pytest.mark.parametrize("order", ["--aggregate-first", "--no-aggregate-first"])
@pytest.mark.parametrize("drop", ["dropout", "node", "message"])
@pytest.mark.parametrize("model", ["gcn", "appnp"])
def test_on_sparse_features(trained, monkeypatch, model, drop, order):
    def apply(network, x, edge_index):
        return network(sparse.sparse_if_it_pays(x), dm.Graph(edge_index, len(x)))

    monkeypatch.setattr(sparse, "MAX_DENSITY", 1)
    check_rate(trained("node", f"--model {model} --drop {drop} {order}"), model, drop, apply)


@pytest.mark.parametrize("drop", METHODS)
@pytest.mark.parametrize("model", PAPER_MODELS)
def test_in_sampled_training(monkeypatch, tmp_path, model, drop):
    seen, loss = [], SampledTask._loss

    def spy(task, network, batch):
        seen.append((task.config, copy.deepcopy(network)))
        return loss(task, network, batch)

    def apply(network, x, edge_index):
        task = SampledTask(NodeData("", "", edge_index, x, torch.arange(len(x)) % 2), settings, 0)
        blocks = task.sample(torch.arange(NODES))
        return network(x[blocks[0].sources], ThroughBlocks(blocks, P * network.training, settings))

    monkeypatch.setattr("dropmessage_kernels.train.data.load_dataset", lambda *_: data_for("node"))
    monkeypatch.setattr(SampledTask, "_loss", spy)
    words = f"train --dataset cora {SHAPE} --model {model} --drop {drop} --fanout 3"
    assert main([*words.split(), "--out", str(tmp_path)]) == 0
    settings, network = seen[-1]
    check_rate(with_positive_weights(network), model, drop, apply, in_blocks=True)


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("drop", ["none", "edge", "message"])
def test_a_mean_of_the_neighbours(drop, in_blocks):
    """Each node has one neighbour, so its mean is whole, or has lost something."""
    config = settings_for("tables", drop=drop, p=P, layers=1, fanout=[3] if in_blocks else None)
    x, edge_index = (
        torch.ones(NODES, WIDTH),
        torch.stack([torch.arange(NODES).roll(1), torch.arange(NODES)]),
    )
    task = build_task(NodeData("", "", edge_index, x, torch.arange(NODES) % 2), config, 0)
    if in_blocks:
        walk = ThroughBlocks(task.sample(torch.arange(NODES)), task.rate, config)
    else:
        (walk := Whole(build_model(WIDTH, 2, config, task.rate), x, task.graph)).begin_layer()
    draws = {"none": 0, "edge": 1, "message": WIDTH}[drop]
    assert float(walk.send(x).all(dim=1).double().mean()) == pytest.approx(
        (1 - P) ** draws, abs=0.015
    )
