"""Every MessagePassing class of the installed PyG, with inputs for it.

`python -m python_tests.nn.zoo` rewrites the table of what is fused in docs/layers.md.
"""

import importlib
import inspect
import pkgutil
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch_geometric.nn as pyg
from torch.nn import Linear

import dropmessage_kernels as dm
from bench.tables import fill_page, markdown

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"
METADATA = (["a"], [("a", "to", "a")])
NEEDS = {  # packages that pip cannot install for every torch
    "DynamicEdgeConv": "pyg-lib", "GravNetConv": "pyg-lib", "SplineConv": "pyg-lib",
    "PANConv": "torch-sparse", "FusedGATConv": "dgNN",
}  # fmt: skip


def _subclasses(base):
    for found in base.__subclasses__():
        if found.__module__.startswith("torch_geometric."):
            yield found.__name__, found
            yield from _subclasses(found)


for module in pkgutil.walk_packages(pyg.__path__, f"{pyg.__name__}."):
    importlib.import_module(module.name)
CLASSES = dict(sorted(_subclasses(pyg.MessagePassing), key=lambda named: named[0]))


def _required(function, values):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return {
        p.name: values[p.name]
        for p in parameters
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    }


def make_layer(name, width=8):
    wide = ("in_channels", "out_channels", "channels", "hidden_channels", "num_filters", "num_rbf")
    few = ("K", "num_layers", "num_relations", "num_node_types", "num_edge_types", "kernel_size")
    values = dict.fromkeys((*wide, "edge_dim", "dim", "node_dim", "edge_attr_emb_dim"), width)
    values |= dict.fromkeys((*few, "num_heads", "edge_type_emb_dim"), 2)
    values |= {
        "alpha": 0.2,
        "cutoff": 5.0,
        "dropout": 0.0,
        "first_aggr": True,
        "metadata": METADATA,
    }
    values |= {"aggregators": ["mean", "std"], "scalers": ["identity"], "deg": torch.tensor([1, 2])}
    values |= {"vecnorm_type": None, "trainable_vecnorm": False, "nn": Linear(width, width)}
    values |= {"mlp_h": Linear(width, 3), "mlp_f": Linear(width + 3, width), "mlp_g": values["nn"]}
    options = {
        "EdgeConv": {"nn": Linear(2 * width, width)},
        "NNConv": {"nn": Linear(width, width * width)},
        "Encoder": {"in_channels": 3 * width},
        "Decoder": {"in_channels": 4 * width},
        "SparseLinear": {"in_channels": 12},
        "GATv2Conv": {"heads": 2, "out_channels": width // 2},
        "GATConv": {"heads": 2, "out_channels": width // 2},
        "TransformerConv": {"heads": 2, "out_channels": width // 2},
        "LPAttLayer": {"node_dim": None, "num_heads": 1},
        "EGConv": {"num_heads": 2},
    }.get(name, {})
    layer = CLASSES[name](**_required(CLASSES[name].__init__, values) | options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, 1.0 * (parameter is getattr(layer, "sigma", None)), 0.3)
    return layer


def make_inputs(name, width=8, nodes=12, edges=48):
    """Keywords for `forward`. The float tensors among them require grad."""

    def leaf(*shape):
        return torch.randn(shape).requires_grad_()

    edge_index = torch.randint(nodes, (2, edges))
    if name == "MeshCNNConv":
        edge_index[1] = torch.arange(nodes).repeat_interleave(4)
    x = leaf(nodes, 2, width) if name == "DNAConv" else leaf(nodes, width)
    values = {"x": x, "edge_index": edge_index, "hyperedge_index": edge_index}
    values |= {"pos_edge_index": edge_index, "neg_edge_index": edge_index.flip(0)}
    values |= {"x_dict": {"a": x}, "edge_index_dict": {METADATA[1][0]: edge_index}}
    values |= {key: leaf(nodes, width) for key in ("x_0", "x_label", "y", "node_feats")}
    values |= {key: leaf(edges, width) for key in ("edge_attr", "f_ij", "ppr_rpes")}
    values |= {"pos": leaf(nodes, 3), "normal": leaf(nodes, 3), "vec": leaf(nodes, 3, width)}
    values |= {"edge_weight": leaf(edges), "r_ij": leaf(edges), "d_ij": leaf(edges, 3)}
    values |= {"edge_type": torch.randint(2, (edges,)), "edge_feats": leaf(nodes, 2 * width)}
    values |= {key: torch.randint(2, (nodes,)) for key in ("node_type", "z")}
    values["mask"] = torch.rand(edges, 1)
    inputs = _required(CLASSES[name].forward, values)
    if name in ("GINEConv", "NNConv", "PDNConv", "HEATConv", "GENConv"):
        inputs["edge_attr"] = values["edge_attr"]
    if name == "GMMConv":
        inputs["edge_attr"] = torch.full((edges, width), 0.1, requires_grad=True)
    if "RG" in name or name == "FiLMConv":
        inputs["edge_type"] = values["edge_type"]
    return inputs


def table():
    by_outcome = defaultdict(list)
    for name in CLASSES:
        if name in NEEDS:
            by_outcome[f"not tried: needs {NEEDS[name]}"].append(name)
            continue
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            layer = dm.convert(make_layer(name, 44), {"*#*": 0.3}, verbose=False)
            rows = dm.explain(layer, **make_inputs(name, 44))
        row = max(rows, key=lambda row: (not row.fused, row.way == "tiles", row.way != "kernel"))
        reason = str(row.reason).partition(" at ")[0]
        by_outcome[f"**{row.way}**" if row.fused else f"built: {reason}"].append(name)
    outcomes = sorted(by_outcome, key=lambda outcome: (outcome.startswith("not tried"), outcome))
    rows = [(o, ", ".join(f"`{name}`" for name in by_outcome[o])) for o in outcomes]
    return markdown(["way", "layers"], rows)


if __name__ == "__main__":
    fill_page(PAGE, {"fused": table()})
