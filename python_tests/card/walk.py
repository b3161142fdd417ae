"""The Python that a GPU would run, on the stand-in. test_card.py gives it a process."""

import copy
import json

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import dropmessage_kernels as dm
from dropmessage_kernels.cli import main
from dropmessage_kernels.train.config import Config
from dropmessage_kernels.train.model.adjacency import Adjacency

from ..nn import zoo
from ..nn.test_zoo import run
from . import ledger
from .eager import card
from .stand_in import EVENTS, on_stream

EDGES = torch.randint(20, (2, 100), generator=torch.Generator().manual_seed(0))


def moved(values, device="cuda"):
    def move(t):
        return t.detach().to(device).requires_grad_(t.requires_grad) if torch.is_tensor(t) else t

    return tree_map(move, values)


def test_the_ops():
    x, score = torch.randn(20, 2, 4, requires_grad=True), torch.randn(20, 2)

    def each(x, edges, score, rates):
        graph, rows = dm.Graph(edges, 20).prepare(), x[edges[0]]
        outs = [
            dm.drop_message(x, graph, p=rates, reduce="mean", seed=1),
            dm.drop_message(x, edges, reduce="max", seed=1),
            dm.drop_attention(x, graph, score, score, seed=1),
            dm.drop_scatter(rows, edges[1], 20, rates, source=edges[0], seed=1),
            dm.map_messages(
                lambda j, i: (j * i).tanh(), graph, source=x, target=x, p=rates, seed=1
            ),
            dm.edge_dot(x, x, graph),
        ]
        return outs, torch.autograd.grad(outs, x, outs)

    rates = dm.Rates(torch.rand(20) / 2)
    expected = each(x, EDGES, score, rates)
    with card():
        found = moved(each(*moved((x, EDGES, score)), rates.to("cuda")), "cpu")
    assert_close(found, expected)


@pytest.mark.parametrize(
    "name",
    [name for name in zoo.CLASSES if name not in (*zoo.NEEDS, "MeshCNNConv", "GatedGraphConv")],
)
def test_every_layer(name):
    """MeshCNNConv allocates on the host, and a GRU on CUDA has an op that the host lacks."""
    layer, inputs = (
        dm.convert(zoo.make_layer(name), {"*#*": 0.3}, verbose=False),
        zoo.make_inputs(name),
    )
    with dm.set_tile_bytes(1024):
        expected = run(layer, inputs)
        with card():
            found = moved(run(layer.to("cuda"), moved(inputs)), "cpu")
    assert_close(found, expected, atol=1e-3, rtol=1e-3)


NODES, WIDTH = 500, 32
MANY = torch.randint(NODES, (2, 6000), generator=torch.Generator().manual_seed(0))
MANY[1, :3000] = 0  # a hub beyond one tile


class Typed(pyg.MessagePassing):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x, edge_index, kind):
        return self.propagate(edge_index, x=x, kind=kind)

    def message(self, x_j, kind):
        return x_j * self.table[kind]


class Gated(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, gate=x[:, :1].sigmoid())

    def message(self, x_j, gate_i):
        return x_j * gate_i


PROMISED = {
    "pointwise": lambda: pyg.CGConv(WIDTH),
    "two norms": lambda: pyg.EdgeConv(pyg.MLP([2 * WIDTH, WIDTH, WIDTH, WIDTH])),
    "a gate of the target": Gated,
    "shared ties": lambda: pyg.SAGEConv(WIDTH, WIDTH, "max"),
    "relations": lambda: pyg.RGCNConv(WIDTH, WIDTH, 4),
    "a table": Typed,
    "a softmax": lambda: pyg.TransformerConv(WIDTH, WIDTH // 4, heads=4),
}


@pytest.mark.parametrize("tile_edges", [2048, 8192])
@pytest.mark.parametrize("name", PROMISED)
def test_a_step_on_a_prepared_graph(name, tile_edges, monkeypatch):
    """It neither waits nor sorts, has no atomics, and holds no more memory than stock's."""
    monkeypatch.undo()  # filling fresh tensors with NaN would count
    stock = PROMISED[name]()
    ours = dm.convert(copy.deepcopy(stock), 0.2 * (name != "shared ties"), verbose=False)
    with card(), dm.set_tile_bytes(tile_edges * WIDTH * 4):
        x, edges = moved((torch.randn(NODES, WIDTH, requires_grad=True), MANY))
        others = [edges[0] % 4] * (name in ("relations", "a table"))

        def count(layer, graph):
            layer = layer.to("cuda")
            layer(x, graph, *others).sum().backward()
            return ledger.count(lambda: layer(x, graph, *others).sum().backward())

        own, theirs = count(ours, dm.Graph(edges, NODES).prepare()), count(stock, edges)
    assert theirs.atomics
    assert not own.atomics
    assert "sort" not in own.launches
    assert not own.waits or name == "a table"  # whose indices are checked
    assert own.peak <= theirs.peak
    assert own.moved < theirs.moved * (0.5 if name == "pointwise" else 2)


def test_a_built_matrix_borrows_its_graphs_sort():
    with card(), pytest.warns(RuntimeWarning, match="builds"):  # noqa: PT031
        x, graph = torch.ones(20, 16).to("cuda"), dm.Graph(EDGES.to("cuda"), 20).prepare()
        counted = ledger.count(lambda: dm.map_messages(lambda j: j.flip(0), graph, source=x))
    assert not counted.waits
    assert "sort" not in counted.launches


def test_edge_types_that_change_unseen_spoil_the_result():
    layer = dm.nn.RGCNConv(4, 4, 2)
    with card():
        x, kind = torch.ones(20, 4).to("cuda"), (EDGES[0] % 2).to("cuda")
        layer, graph = layer.to("cuda"), dm.Graph(EDGES.to("cuda"), 20)
        before = layer(x, graph, kind)
        kind.host.numpy()[:50] = 0
        assert layer(x, graph, kind).isnan().all()
        assert (layer(x, graph, kind.clone()) - before).abs().max() > 0


USES = {
    "edge_index": lambda graph, x: graph.edge_index,
    "edge_weight": lambda graph, x: graph.edge_weight,
    "prepare": lambda graph, x: graph.prepare(),
    "diversity_rates": lambda graph, x: dm.diversity_rates(graph, 8),
    "GATv2": lambda graph, x: dm.convert(pyg.GATv2Conv(8, 8).to("cuda"), 0.2)(x, graph),
    "GAT": lambda graph, x: dm.nn.GATConv(8, 8, dropout=0.2).to("cuda")(x, graph),
}


@pytest.mark.parametrize("name", USES)
def test_another_stream_waits_for_a_graph_and_keeps_its_memory(name):
    host = dm.Graph(EDGES, 20, edge_weight=torch.ones(100)).prepare()
    with card():
        with on_stream(7):
            graph = host.to("cuda", non_blocking=True)
            edges = graph._plan.edges
        EVENTS.clear()
        USES[name](graph, torch.ones(20, 8).to("cuda"))
    assert EVENTS[0] == ("waited", 0, 7)
    arrays = [edges.edge_index, edges.weight, *[a for form in edges.prepared for a in form]]
    assert {("recorded", 0, id(array)) for array in arrays} <= set(EVENTS)


def test_rates_are_read_once():
    rates = dm.Rates(torch.rand(20))
    with card():
        rows, source, rates = torch.ones(100, 4).to("cuda"), EDGES[0].to("cuda"), rates.to("cuda")
        dm.drop_rows(rows, rates, source=source)
        EVENTS.clear()
        dm.drop_rows(rows, rates, source=source)
        assert not EVENTS
        source[3] = 20
        with pytest.raises(IndexError, match="the index 20"):
            dm.drop_rows(rows, rates, source=source)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GATConv(8, 8), lambda: pyg.GCNConv(8, 8), lambda: pyg.SAGEConv(8, 8),
        lambda: pyg.GATv2Conv(8, 8), lambda: pyg.SimpleConv("softmax"), lambda: pyg.CGConv(8),
    ],
)  # fmt: skip
def test_autocast_gives_pygs_dtype(make):
    stock = make().bfloat16()
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    with card(), torch.autocast("cuda", torch.bfloat16):
        inputs = moved((torch.ones(20, 8).bfloat16(), EDGES))
        assert ours.to("cuda")(*inputs).dtype == stock.to("cuda")(*inputs).dtype


def test_whole_neighbourhoods_draw_nothing():
    with card():
        adjacency, state = Adjacency(EDGES, 20, None, Config(device="cuda")), torch.get_rng_state()
        adjacency.sample(torch.arange(5).to("cuda"), -1)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "options", [[], ["--batch-size", "64", "--fanout", "3"], ["--drop", "edge"]], ids=str
)
def test_the_trainer(arrays, tmp_path, options):
    words = f"train --dataset {arrays} --epochs 25 --device cuda --out {tmp_path} --no-baseline"
    with card():
        assert main([*words.split(), *options]) == 0
    assert json.loads((tmp_path / "results.json").read_text())["test_mean"] > 0.6  # of 3 classes


def test_a_shard_whose_edges_came_from_the_host():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with card():
        shard = dm.distributed.Shard(EDGES, 20, device="cuda")
        part = shard.select_edges((torch.arange(100) < 40).to("cuda"))
        assert part.graph.num_edges == 40
        assert dm.drop_message(torch.ones(20, 4).to("cuda"), part.graph).is_cuda
    torch.distributed.destroy_process_group()
