"""A MeshGraphNet (Pfaff et al., 2021) on `dm.map_messages`, without PyG.

It learns one step of heat diffusion on a jittered grid. Each block updates a state for each edge
and sums it in one pass. That state is the only matrix with a row for each edge that it holds.

    python -m examples.mesh_graph_net
"""

import argparse

import torch
from torch import Tensor, nn

import dropmessage_kernels as dm


def mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width)
    )


class Block(nn.Module):
    def __init__(self, width: int, p: float) -> None:
        super().__init__()
        self.edge, self.node, self.p = mlp(3 * width, width), mlp(2 * width, width), p

    def message(self, h_j: Tensor, h_i: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        state = state + self.edge(torch.cat([h_j, h_i, state], dim=1))
        return state, state

    def forward(self, h: Tensor, state: Tensor, mesh: dm.Graph) -> tuple[Tensor, Tensor]:
        total, state = dm.map_messages(
            self.message,
            mesh,
            source=h,
            target=h,
            edge=state,
            reduce=("sum", "none"),
            p=self.p,
            training=self.training,
        )
        return h + self.node(torch.cat([h, total], dim=1)), state


class MeshGraphNet(nn.Module):
    def __init__(self, width: int = 32, blocks: int = 2, p: float = 0.05) -> None:
        super().__init__()
        self.encode, self.decode = nn.Linear(1, width), nn.Linear(width, 1)
        self.edges = mlp(3, width)
        self.blocks = nn.ModuleList(Block(width, p) for _ in range(blocks))

    def first_state(self, pos_j: Tensor, pos_i: Tensor) -> Tensor:
        offset = pos_j - pos_i
        return self.edges(torch.cat([offset, offset.norm(dim=1, keepdim=True)], dim=1))

    def forward(self, heat: Tensor, pos: Tensor, mesh: dm.Graph) -> Tensor:
        h = self.encode(heat)
        state = dm.map_messages(self.first_state, mesh, source=pos, target=pos, reduce="none")
        for block in self.blocks:
            h, state = block(h, state, mesh)
        return self.decode(h)


def grid(side: int, device: str) -> tuple[Tensor, dm.Graph]:
    node = torch.arange(side * side).view(side, side)
    pairs = [(node[:-1], node[1:]), (node[:, :-1], node[:, 1:]), (node[:-1, :-1], node[1:, 1:])]
    edge_index = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], dim=1)
    pos = torch.cartesian_prod(*[torch.arange(float(side))] * 2) + 0.2 * torch.randn(side**2, 2)
    return pos.to(device), dm.Graph(torch.cat([edge_index, edge_index.flip(0)], dim=1)).to(device)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    (pos, mesh), model, losses = (
        grid(options.side, options.device),
        MeshGraphNet().to(options.device),
        [],
    )
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(options.steps):
        heat = torch.randn(len(pos), 1, device=pos.device)
        change = dm.drop_message(heat, mesh, p=0.0, reduce="mean") - heat
        loss = nn.functional.mse_loss(model(heat, pos, mesh), change)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        if step % 20 == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
