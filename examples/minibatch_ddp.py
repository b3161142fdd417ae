"""Mini-batch training with a PyG loader under DistributedDataParallel, on a generated graph.

torchrun --standalone --nproc-per-node 2 examples/minibatch_ddp.py

RandomNodeLoader needs no further package. With pyg-lib, NeighborLoader fits in its place.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data
from torch_geometric.loader import RandomNodeLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

import dropmessage_kernels as dm
from dropmessage_kernels.train.generated import communities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    edge_index, x, y = communities(nodes=20_000, edges=400_000, width=64, classes=8)
    data = Data(x, to_undirected(edge_index), y=y, train_mask=torch.arange(len(x)) < 15_000)

    # Masks come from torch's generator: a seed for each rank gives it its own masks and batches.
    # DistributedDataParallel copies the first rank's parameters to the others.
    torch.manual_seed(rank)
    model = dm.convert(GraphSAGE(64, 64, 2, 8), message_dropout=0.2, verbose=rank == 0).to(device)
    parallel = DistributedDataParallel(model)
    optimiser = torch.optim.Adam(parallel.parameters(), lr=0.01)

    for epoch in range(1, epochs + 1):
        parallel.train()
        for batch in RandomNodeLoader(data, num_parts=5, shuffle=True):
            batch = batch.to(device)
            graph = dm.Graph(batch.edge_index, batch.num_nodes)  # sorted once, for both layers
            optimiser.zero_grad()
            out = parallel(batch.x, graph)
            F.cross_entropy(out[batch.train_mask], batch.y[batch.train_mask]).backward()
            optimiser.step()
        if rank == 0:
            with torch.no_grad():
                out = model.eval()(data.x.to(device), data.edge_index.to(device)).cpu()
            accuracy = (out.argmax(dim=1) == y)[~data.train_mask].float().mean()
            print(f"epoch {epoch}: held-out accuracy {accuracy:.3f}")
    # If DDP outlives the group, it joins gloo's threads holding the GIL, which one may still need.
    dist.barrier()
    del parallel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
