"""Four models in the shapes of published ones, in plain torch. None knows of this package.

Each gathers and sums in another idiom.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BASIS, CUTOFF, ELEMENTS = 20, 5.0, 10


def mlp(
    inputs: int, width: int, outputs: int, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), activation(), nn.Linear(width, outputs))


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x) - math.log(2)


def radial_basis(distance: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussians `[E, BASIS]`, and a cosine envelope `[E, 1]`."""
    centres = torch.linspace(0, CUTOFF, BASIS, dtype=distance.dtype, device=distance.device)
    gaussians = torch.exp(-0.5 * ((distance - centres) * (BASIS / CUTOFF)).square())
    return gaussians, 0.5 * (torch.cos(distance * (math.pi / CUTOFF)) + 1) * (distance < CUTOFF)


class Interaction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = mlp(BASIS, width, width, ShiftedSoftplus)
        self.before = nn.Linear(width, width, bias=False)
        self.after = mlp(width, width, width, ShiftedSoftplus)

    def forward(self, x: Tensor, basis: Tensor, envelope: Tensor, edge_index: Tensor) -> Tensor:
        weight = self.filter(basis) * envelope
        messages = self.before(x)[edge_index[0]] * weight
        return self.after(torch.zeros_like(x).index_add(0, edge_index[1], messages))


class SchNet(nn.Module):
    """Schütt et al. (2017). It returns the forces, so that training takes second derivatives."""

    def __init__(self, width: int, layers: int = 3) -> None:
        super().__init__()
        self.embedding, self.energy = nn.Embedding(ELEMENTS, width), mlp(width, width // 2, 1)
        self.layers = nn.ModuleList(Interaction(width) for _ in range(layers))

    def forward(self, element: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        pos, x = pos.detach().requires_grad_(), self.embedding(element)
        distance = (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=1, keepdim=True)
        basis, envelope = radial_basis(distance)
        for layer in self.layers:
            x = x + layer(x, basis, envelope, edge_index)
        return -torch.autograd.grad(self.energy(x).sum(), pos, create_graph=True)[0]


class PaiNNLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.context, self.mix = mlp(width, width, 3 * width), nn.Linear(width, 2 * width, False)
        self.update = mlp(2 * width, width, 3 * width)

    def forward(
        self,
        s: Tensor,
        v: Tensor,
        weight: Tensor,
        direction: Tensor,
        source: Tensor,
        target: Tensor,
    ) -> tuple[Tensor, Tensor]:
        scalar, along, scale = (weight * self.context(s).index_select(0, source)).chunk(3, dim=-1)
        vector = along * direction[..., None] + scale * v.index_select(0, source)
        s = s + torch.zeros_like(s).index_add_(0, target, scalar)
        v = v + torch.zeros_like(v).index_add_(0, target, vector)

        first, second = self.mix(v).chunk(2, dim=-1)
        length = (first.square().sum(dim=1, keepdim=True) + 1e-8).sqrt()
        shift, gate, gain = self.update(torch.cat([s, length], dim=-1)).chunk(3, dim=-1)
        return s + shift + gain * (first * second).sum(dim=1, keepdim=True), v + gate * second


class PaiNN(nn.Module):
    """Schütt, Unke and Gastegger (2021). One linear map makes the filters of all layers."""

    def __init__(self, width: int, layers: int = 3) -> None:
        super().__init__()
        self.embedding, self.energy = nn.Embedding(ELEMENTS, width), mlp(width, width // 2, 1)
        self.filters = nn.Linear(BASIS, layers * 3 * width)
        self.layers = nn.ModuleList(PaiNNLayer(width) for _ in range(layers))

    def forward(self, element: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        source, target = edge_index
        offset = pos[source] - pos[target]
        distance = offset.norm(dim=1, keepdim=True)
        basis, envelope = radial_basis(distance)
        weights = (self.filters(basis) * envelope)[:, None].chunk(len(self.layers), dim=-1)
        s = self.embedding(element)[:, None]
        v = s.new_zeros(len(s), 3, s.shape[-1])
        for layer, weight in zip(self.layers, weights, strict=True):
            s, v = layer(s, v, weight / 8, offset / distance, source, target)
        return self.energy(s[:, 0])


def segment_sum(rows: Tensor, index: Tensor, count: int) -> Tensor:
    out = rows.new_zeros(count, rows.shape[1])
    return out.scatter_add_(0, index[:, None].expand(-1, rows.shape[1]), rows)


class EGNNLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge = nn.Sequential(*mlp(2 * width + 1, width, width), nn.SiLU())
        self.pull, self.node = mlp(width, width, 1), mlp(2 * width, width, width)

    def forward(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        source, target = edge_index
        offset = pos[target] - pos[source]
        m = self.edge(torch.cat([h[target], h[source], offset.square().sum(1, keepdim=True)], 1))
        degree = segment_sum(torch.ones_like(offset), target, len(h)).clamp(min=1)
        pos = pos + segment_sum(offset * self.pull(m), target, len(h)) / degree
        return h + self.node(torch.cat([h, segment_sum(m, target, len(h)) / 8], dim=1)), pos


class EGNN(nn.Module):
    """Satorras, Hoogeboom and Welling (2021)."""

    def __init__(self, width: int, layers: int = 4) -> None:
        super().__init__()
        self.embedding, self.energy = nn.Embedding(ELEMENTS, width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(EGNNLayer(width) for _ in range(layers))

    def forward(self, element: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        h = self.embedding(element)
        for layer in self.layers:
            h, pos = layer(h, pos, edge_index)
        return torch.cat([self.energy(h), pos], dim=1)


def normed_mlp(inputs: int, width: int) -> nn.Sequential:
    hidden = mlp(inputs, width, width, nn.ReLU)
    return nn.Sequential(*hidden, nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width))


class MeshLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge, self.node = normed_mlp(3 * width, width), normed_mlp(2 * width, width)

    def forward(self, h: Tensor, e: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        source, target = edge_index
        e = e + self.edge(torch.cat([e, h[source], h[target]], dim=1))
        total = torch.zeros_like(h).scatter_reduce(0, target[:, None].expand_as(e), e, "sum")
        return h + self.node(torch.cat([h, total], dim=1)), e


class MeshGraphNet(nn.Module):
    """Pfaff et al. (2021), which carries a state for each edge."""

    def __init__(self, width: int, layers: int = 15) -> None:
        super().__init__()
        self.embedding, self.edges = nn.Embedding(ELEMENTS, width), normed_mlp(4, width)
        self.layers = nn.ModuleList(MeshLayer(width) for _ in range(layers))
        self.decode = mlp(width, width, 3, nn.ReLU)

    def forward(self, kind: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        offset = pos[edge_index[0]] - pos[edge_index[1]]
        h = self.embedding(kind)
        e = self.edges(torch.cat([offset, offset.norm(dim=1, keepdim=True)], dim=1))
        for layer in self.layers:
            h, e = layer(h, e, edge_index)
        return self.decode(h)
