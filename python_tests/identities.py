"""Each op and layer, set up so that on self-loops it returns its input times the scaled mask."""

import functools

import torch
import torch_geometric.nn as pyg

import dropmessage_kernels as dm

NODES, WIDTH = 6, 16


def loops_and_ones(device):
    loops = torch.arange(NODES, device=device).repeat(2, 1)
    return loops, torch.ones(NODES, WIDTH, device=device, requires_grad=True)


def _attention(loops, backend):
    score = torch.zeros(NODES, 1, device=loops.device)
    return lambda x: dm.drop_attention(x[:, None], loops, score, score, backend=backend)[:, 0]


def _message(reduce):
    return lambda loops, backend: (
        lambda x: dm.drop_message(x, loops, reduce=reduce, backend=backend)
    )


class Own(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return x_j


def _layer(make, loops, backend):
    layer = make()
    for name, parameter in layer.named_parameters():
        (torch.nn.init.eye_ if "weight" in name else torch.nn.init.zeros_)(parameter)
    layer = dm.convert(layer, 0.5, backend=backend, verbose=False).to(loops.device)
    return lambda x: layer(x, loops)


IDENTITIES = {
    "sum": _message("sum"),
    "max": _message("max"),
    "attention": _attention,
    "scatter": lambda loops, backend: (
        lambda x: dm.drop_scatter(x, loops[1], NODES, backend=backend)
    ),
    "rows": lambda loops, backend: lambda x: dm.drop_rows(x, backend=backend),
    "GCNConv": functools.partial(_layer, lambda: pyg.GCNConv(WIDTH, WIDTH)),
    "GATConv": functools.partial(_layer, lambda: pyg.GATConv(WIDTH, WIDTH)),
    "APPNP": functools.partial(_layer, lambda: pyg.APPNP(1, 0.0)),
    "SAGEConv": functools.partial(_layer, lambda: pyg.SAGEConv(WIDTH, WIDTH, root_weight=False)),
    "own layer": functools.partial(_layer, Own),
}
