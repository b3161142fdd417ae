"""Numerical checks of the paper's theorems, with the kernels' own masks on a real graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import dropmessage_kernels as dm
from dropmessage_kernels.train.data.record import NodeData

MODES = {"dropout": "feature", "edge": "edge", "node": "node", "message": "message"}
WIDTH, SAMPLES = 16, 1000


def _states(data: NodeData) -> Tensor:
    """Dense node states of unit variance: the leading principal components of the features."""
    torch.manual_seed(0)
    states = torch.pca_lowrank(data.x[:].double(), WIDTH)[0]
    return states / states.std()


def regulariser(data: NodeData, method: str, p: float) -> dict[str, Any]:
    """Theorem 1: the expected rise of the loss under dropping, against z (1 - z) Var(h) / 2.

    The model is the theorem's: one GCN layer and a sigmoid, fitted to tell the largest class.
    """
    edge_index, weight = gcn_norm(data.edge_index, num_nodes=data.nodes)
    graph, x = dm.Graph(edge_index, data.nodes, edge_weight=weight), _states(data)
    y, clean = (data.y == data.y.mode().values).double(), dm.drop_message(x, graph, p=0.0)
    w = torch.zeros(WIDTH, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([w], lr=0.05)
    for _ in range(200):
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(clean @ w, y).backward()
        optimiser.step()
    w = w.detach()
    h, z = clean @ w, (clean @ w).sigmoid()
    masks = (dm.drop_message(x, graph, p=p, mode=MODES[method], seed=s) for s in range(SAMPLES))
    noisy = torch.stack([out @ w for out in masks])
    rise = F.binary_cross_entropy_with_logits(noisy, y.expand_as(noisy), reduction="none").mean(1)
    rise -= F.binary_cross_entropy_with_logits(h, y)
    predicted = (z * (1 - z) * noisy.var(dim=0) / 2).mean()
    error = rise.std() / SAMPLES**0.5
    return {"measured": float(rise.mean()), "error": float(error), "predicted": float(predicted)}


def diversity(data: NodeData, method: str, p: float | str) -> dict[str, Any]:
    """Definition 1, as shares of the undropped graph's, at the width of the input features."""
    graph, width = dm.Graph(data.edge_index, data.nodes), data.x.shape[1]
    rate = dm.diversity_rates(graph, width) if isinstance(p, str) else p
    keep = dm.message_mask(graph, width, rate, seed=0, mode=MODES[method])
    source = data.edge_index[0]
    sent = dm.drop_scatter(keep.float(), source, data.nodes, p=0.0)[source.unique()] > 0
    return {"feature": float(sent.double().mean()), "topology": float(keep.any(1).double().mean())}


def entropy(data: NodeData, method: str, p: float) -> dict[str, Any]:
    """Appendix 8.5: the Shannon entropy, in bits, of the distinct rows of the message matrix."""
    source = data.edge_index[0]
    messages = _states(data).round(decimals=6)[source]
    if method != "none":
        messages = dm.drop_rows(messages, p, source=source, mode=MODES[method], seed=0)
    share = messages.unique(dim=0, return_counts=True)[1] / len(messages)
    return {"bits": float(-(share * share.log2()).sum())}
