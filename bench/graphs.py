"""The graphs of the benchmarks: symmetrised, with self-loops and GCN weights."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_undirected

import dropmessage_kernels as dm
from dropmessage_kernels.train.generated import power_law_edges

# Nodes and undirected edges of each real graph, and its place in the data folder.
REAL = {
    "ogbn-arxiv": (169_343, 1_157_799, "graphs/ogbn-arxiv.npz"),
    "flickr": (89_250, 449_878, "graphs/flickr.npz"),
    "tolokers": (11_758, 519_000, "tolokers/raw"),
    "pubmed": (19_717, 44_324, "PubMed/raw"),
    "molecules": (92_066, 98_693, "ogbg_molhiv/raw"),
}
MOLECULES = 4096
STAR_NODES = 500_000


@dataclass
class Workload:
    name: str
    edge_index: Tensor
    weight: Tensor
    nodes: int

    @functools.cached_property
    def graph(self) -> dm.Graph:
        graph = dm.Graph(self.edge_index, self.nodes, edge_weight=self.weight)
        return graph.prepare(self_loops=False)

    @functools.cached_property
    def matrices(self) -> list[Tensor]:
        """The CSR matrix and its transpose."""
        shape, ends = (self.nodes, self.nodes), (self.edge_index.flip(0), self.edge_index)
        return [torch.sparse_coo_tensor(e, self.weight, shape).to_sparse_csr() for e in ends]

    def features(self, width: int, dtype: str = "float32") -> Tensor:
        return torch.randn(self.nodes, width, device=self.weight.device).to(getattr(torch, dtype))

    @property
    def facts(self) -> dict[str, Any]:
        return {"graph": self.name, "nodes": self.nodes, "edges": len(self.weight)}


def _read(name: str, folder: Path) -> Tensor:
    if (path := folder / REAL[name][2]).suffix == ".npz":
        return torch.from_numpy(np.load(path)["edge_index"]).long()
    # Needs pandas and scikit-learn, which a bare GPU machine may lack.
    from dropmessage_kernels.train.data.datasets import load_dataset
    from dropmessage_kernels.train.data.record import Molecules

    data = load_dataset("ogbg-molhiv" if name == "molecules" else name, folder)
    if isinstance(data, Molecules):
        return data.batch(torch.arange(MOLECULES))[1].long()
    return data.edge_index


def load(name: str, folder: Path | None, device: torch.device, shrink: int = 1) -> Workload:
    """A name of REAL, "star", or "100M" for a directed power-law graph of that many edges."""
    if name.endswith("M"):
        edges = int(name[:-1]) * 10**6 // shrink
        weight = torch.rand(edges, device=device) / 5
        edge_index = power_law_edges(edges // 10, edges, device)
        return Workload(f"power law, {edges:,} edges", edge_index, weight, edges // 10)
    if name == "star":
        leaves = torch.arange(1, STAR_NODES // shrink)
        edge_index = torch.stack([leaves, torch.zeros_like(leaves)])
    elif folder and shrink == 1 and (folder / REAL[name][2]).exists():
        edge_index = _read(name, folder)
    else:
        nodes, edges, _ = REAL[name]
        edge_index = power_law_edges(nodes // shrink, edges // shrink).long()
        name = f"generated like {name}" + (f", {shrink} times smaller" if shrink > 1 else "")
    nodes = int(edge_index.max()) + 1
    edge_index, weight = gcn_norm(to_undirected(edge_index.to(device)), None, nodes)
    return Workload(name, edge_index, weight, nodes)
