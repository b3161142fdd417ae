"""Each of PyG's layers, converted: against stock PyG, and against its own message matrix."""

import copy
import warnings

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import add_self_loops, degree

import dropmessage_kernels as dm

from ..cases import Allocations
from . import zoo

pytestmark = [
    pytest.mark.filterwarnings("ignore:dm.convert", "ignore:.*builds its message matrix"),
    pytest.mark.usefixtures("tiny_tiles"),
]
ALMOST_NONE = 1e-7  # rounds to a threshold of 0


def run(layer, inputs, function=None):
    """The outputs, and the gradients of all inputs and parameters."""
    torch.manual_seed(1)
    function = layer if function is None else function
    outs = [out for out in tree_leaves(function(**inputs)) if torch.is_tensor(out)]
    leaves = [t for t in (*tree_leaves(inputs), *layer.parameters()) if t.requires_grad]
    losses = [
        (o.flatten() * torch.arange(o.numel(), device=o.device).cos()).sum()
        for o in outs
        if o.requires_grad
    ]
    return outs, losses and torch.autograd.grad(sum(losses), leaves, materialize_grads=True)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


BREAKS_IN_STOCK = ("HEATConv", "NeighborEmbedding", "RGCNConv", "SuperGATConv")
BREAKS_IN_STOCK += ("HGTConv",) if torch.__version__ < "2.12" else ()


@pytest.mark.parametrize("name", zoo.CLASSES)
def test_every_layer_of_pyg(name):
    if name in zoo.NEEDS:
        pytest.skip(f"needs {zoo.NEEDS[name]}")
    stock, inputs = zoo.make_layer(name), zoo.make_inputs(name)
    for module in stock.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    rate = {"*#*": 0.3} if name.startswith("ViS") else 0.3
    ours, materialised = (dm.convert(copy.deepcopy(stock), rate, verbose=False) for _ in range(2))
    materialised.register_message_forward_hook(lambda *_: None)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=name not in BREAKS_IN_STOCK)

    expected, dropped = run(stock, inputs), run(materialised, inputs)
    assert not torch.allclose(dropped[0][0], expected[0][0])
    assert_close(run(ours, inputs), dropped)
    assert_close(run(ours, inputs, compiled), dropped)
    ours.message_dropout = 0.0
    assert_close(run(ours, inputs), expected)
    with dm.set_tile_bytes(None):  # as one tile
        assert_close(run(ours, inputs), expected)


@pytest.mark.skipif(
    not torch_geometric.__version__.startswith("2.8."), reason="they list its layers"
)
def test_the_docs_say_what_is_fused():
    assert zoo.table() in zoo.PAGE.read_text("utf-8")


class Tutorial(pyg.MessagePassing):
    """A GCN layer that normalises for itself."""

    def __init__(self, width):
        super().__init__(aggr="add")
        self.lin = torch.nn.Linear(width, width)

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        factor = degree(edge_index[1], len(x)).rsqrt()
        return self.propagate(edge_index, x=self.lin(x), norm=factor[edge_index].prod(0))

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class Bonds(Tutorial):
    """A molecule layer in OGB's manner: weighted, with the bond's features inside the ReLU."""

    def forward(self, x, edge_index, edge_attr):
        norm = (degree(edge_index[0], len(x)) + 1).rsqrt()[edge_index].prod(0)
        return self.propagate(edge_index, x=self.lin(x), edge_attr=edge_attr, norm=norm)

    def message(self, x_j, edge_attr, norm):
        return norm.view(-1, 1) * torch.nn.functional.relu(x_j + edge_attr)

    def update(self, aggr_out):
        return aggr_out


MUST_FUSE = [
    "LGConv", "SGConv", "SSGConv", "TAGConv", "ChebConv", "ARMAConv", "MixHopConv",
    "GatedGraphConv", "LEConv", "ClusterGCNConv", "RGCNConv", "GATv2Conv", "TransformerConv",
    "AGNNConv", "GINEConv", "Tutorial", "Bonds", "GCNConv", "GATConv", "SAGEConv", "EdgeConv",
    "CGConv", "ResGatedGraphConv", "PNAConv", "GENConv", "EGConv", "PointTransformerConv",
]  # fmt: skip
NODES, EDGES, WIDTH = 10, 3000, 32


def dense_case(name):
    own = {"Tutorial": (Tutorial, "LGConv"), "Bonds": (Bonds, "GINEConv")}
    layer = own[name][0](WIDTH) if name in own else zoo.make_layer(name, WIDTH)
    inputs = zoo.make_inputs(own[name][1] if name in own else name, WIDTH, NODES, EDGES)
    return dm.convert(layer, 0.3, verbose=False), inputs


def large_allocations(*arguments):
    """Of a quarter of the bytes of a message matrix, or more."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run(*arguments)
    return [e.name for e in profile.function_events if e.self_cpu_memory_usage >= EDGES * WIDTH]


@pytest.fixture
def small_tiles(tiny_tiles):
    with dm.set_tile_bytes(EDGES * WIDTH // 4):
        yield


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", MUST_FUSE)
def test_no_message_matrix_is_allocated(name):
    layer, inputs = dense_case(name)
    with Allocations() as allocations, warnings.catch_warnings():
        warnings.simplefilter("error")
        run(layer, inputs)
    large = [size for size in allocations.sizes if size >= EDGES * WIDTH // 4]
    assert len(large) == ("edge_attr" in inputs)  # its gradient
    assert len(large_allocations(layer, inputs)) == len(large)  # a mode cannot see into our ops


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "name", ["EdgeConv", "PNAConv", "GENConv", "LEConv", "GATv2Conv", "TransformerConv", "Bonds"]
)
def test_the_compiler_removes_the_gathers(name):
    layer, inputs = dense_case(name)
    if name == "GATv2Conv":
        layer.add_self_loops = False  # removing the old ones is a graph break in PyG's own code
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(run(layer, inputs, compiled), run(layer, inputs))
    assert len(large_allocations(layer, inputs, compiled)) == ("edge_attr" in inputs)
