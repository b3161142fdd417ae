"""Bad input raises an error that names the argument and the value, and the next call works."""

import re

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels.library import CpuLibrary

X, EDGES = torch.ones(3, 4), torch.tensor([[0, 1, 2], [1, 2, 0]])
NAN = float("nan")
ENTRIES = {
    "Graph": lambda x, edges: dm.Graph(edges, len(x)),
    "drop_message": dm.drop_message,
    "drop_attention": lambda x, edges: dm.drop_attention(x[:, None], edges, x[:, :1], x[:, :1]),
    "GCNConv": lambda x, edges: dm.nn.GCNConv(4, 2).to(x.device)(x, edges),
    "GATConv": lambda x, edges: dm.nn.GATConv(4, 2).to(x.device)(x, edges),
    "SAGEConv": lambda x, edges: dm.nn.SAGEConv(4, 2).to(x.device)(x, edges),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("index", [-1, 3, 2**32 + 1])
def test_an_index_out_of_range(device, entry, row, index):
    x, edges = X.to(device), EDGES.to(device, copy=True)
    edges[row, 1] = index
    with pytest.raises(IndexError, match=rf"edge_index\[{row}\].* {index}\b"):
        ENTRIES[entry](x, edges)
    edges[row, 1] = EDGES[row, 1]
    assert dm.drop_message(x, edges, p=0.0).equal(x)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_malformed_edge_index(entry):
    with pytest.raises(TypeError, match=r"edge_index.*float32"):
        ENTRIES[entry](X, EDGES.float())
    with pytest.raises(ValueError, match=r"\[2, E\], got \[3, 2\]"):
        ENTRIES[entry](X, EDGES.t())


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"p": NAN}, "p must be in [0, 1], got nan"),
        ({"p": -0.1}, "got -0.1"),
        ({"p": 1.5, "training": False}, "got 1.5"),
        ({"p": "0.5"}, "p must be a float"),
        ({"p": torch.tensor([0.5, NAN, 0.5])}, "got nan at index 1"),
        ({"p": torch.tensor([0.5, 0.5, 2])}, "got 2.0 at index 2"),
        ({"p": torch.ones(2)}, "2 rates, but there are 3 sources"),
        ({"p": dm.Rates(torch.ones(4))}, "4 rates"),
        ({"p": torch.ones(3, requires_grad=True)}, "p requires grad"),
        ({"x": X.long()}, "x must have dtype"),
        ({"x": X.numpy()}, "x must be a tensor, got ndarray"),
        ({"x": X[0]}, "x must have shape [N, F] or [N, H, F], got [4]"),
        ({"x": X.to("meta")}, "the graph is on device cpu, but x on meta"),
        ({"x": torch.ones(1).expand(3, 2**24 + 1)}, "width must be in [0, 16,777,216]"),
        ({"graph": dm.Graph(EDGES[:, :1])}, "size="),
        ({"graph": dm.Graph(EDGES), "size": 4}, "size=4 does not match"),
        ({"size": (3, 2**31)}, "at most 2,147,483,647 nodes"),
        ({"size": -1}, "size must not be negative"),
        ({"size": 3.0}, "size must be an integer"),
        ({"edge_weight": torch.ones(2)}, "edge_weight must have shape [3] or [3, 1], got [2]"),
        ({"edge_weight": torch.ones(3, dtype=int)}, "edge_weight must have dtype"),
        ({"edge_weight": torch.ones(3, device="meta")}, "edge_weight is on device meta"),
        ({"reduce": "mul"}, "reduce must be one of"),
        ({"mode": "row"}, "mode must be one of"),
        ({"backend": "metal"}, "backend must be one of"),
        ({"seed": 2**64}, "seed must be in"),
        ({"seed": 0.5}, "seed must be an int"),
        ({"seed": torch.tensor([1, 2])}, "seed must hold one element"),
        ({"step": 2**32}, "step must be in"),
        ({"step": -1}, "step must be in"),
    ],
)
def test_arguments_of_drop_message(changed, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        dm.drop_message(**{"x": X, "graph": EDGES} | changed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dm.Graph(torch.tensor([[0], [10**12]])), "index 1000000000000"),
        (lambda: dm.Graph(EDGES, 10**12), "at most 2,147,483,647 nodes"),
        (lambda: dm.Graph(EDGES[:, :1].expand(2, 2**31)), "at most 2,147,483,647 edges"),
        (lambda: dm.Graph(EDGES, edge_weight=torch.ones(3, requires_grad=True)), "requires grad"),
        (lambda: dm.Graph(EDGES, edge_id=EDGES), "edge_id must have shape [3]"),
        (lambda: dm.Graph(EDGES, 4, source_id=EDGES[0]), "source_id must have shape [4]"),
        (lambda: dm.Graph(EDGES, (3, 4)).with_self_loops(), "square graph"),
        (lambda: dm.Graph.from_csr(torch.tensor([0, 2, 1, 3]), EDGES[0]), "must not fall"),
        (lambda: dm.Graph.from_csr(torch.tensor([0, 1, 2, 4]), EDGES[0]), "run from 0 to 3"),
        (lambda: dm.drop_scatter(X, torch.tensor([0, 1, 10**12])), "index 1000000000000"),
        (lambda: dm.drop_scatter(X, torch.tensor([0, 1, 2]), 2), "index holds the index 2"),
        (lambda: dm.drop_scatter(X, torch.tensor([0, -1, 2])), "negative index -1"),
        (lambda: dm.drop_scatter(X, torch.tensor([0, 1])), "index must have shape [3]"),
        (lambda: dm.drop_rows(X, mode="node"), "needs source="),
        (lambda: dm.drop_rows(X, torch.ones(2), source=EDGES[0]), "source holds the index 2"),
        (lambda: dm.drop_attention(X, EDGES, X, X), "[N, H, F]"),
        (lambda: dm.drop_attention(X[:, None], EDGES, X, X), "score_src must have shape [3, 1]"),
        (lambda: dm.nn.GCNConv(2, 2, message_dropout=2), "p must be in [0, 1], got 2"),
        (lambda: dm.Rates(torch.tensor([NAN])), "got nan"),
    ],
)
def test_other_arguments(call, message):
    with pytest.raises((IndexError, ValueError), match=re.escape(message)):
        call()


def test_a_named_back_end_runs_or_raises():
    with pytest.raises(RuntimeError, match="backend='cuda' cannot run"):
        dm.drop_message(X, EDGES, backend="cuda")


def test_an_unknown_instruction_set():
    with pytest.raises(ValueError, match="DROPMESSAGE_ISA='sse9'"):
        CpuLibrary("sse9")
