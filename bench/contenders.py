"""The fused op and its peers. Each maker runs its step once, and checks the result."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dropmessage_kernels as dm

from .graphs import Workload
from .race import Step

P = 0.3
_CHECKED_EDGES = 5000


def embedding_bag(matrix: Tensor, x: Tensor) -> Tensor:
    """A CSR product through FBGEMM's generated kernel, which is torch's fastest on a CPU."""
    bags = (matrix.col_indices(), x, matrix.crow_indices())
    return F.embedding_bag(
        *bags, mode="sum", per_sample_weights=matrix.values(), include_last_offset=True
    )


class Contenders:
    """A step gives the output and, with `backward`, the gradient of `x`."""

    def __init__(self, work: Workload, width: int, dtype: str, backward: bool = True) -> None:
        self.work, self.width, self.backward = work, width, backward
        self.x = work.features(width, dtype).requires_grad_(backward)
        self.grad = work.features(width, dtype)
        self.facts: dict[str, Any] = dict(work.facts, width=width, dtype=dtype, backward=backward)

    def _step(self, forward: Callable[[Tensor], Tensor]) -> Step:
        def step() -> tuple[Tensor, ...]:
            out = forward(self.x)
            return (out, *torch.autograd.grad(out, self.x, self.grad)) if self.backward else (out,)

        return step

    def _check(self, results: Sequence[Tensor], p: float, tolerance: float | None = None) -> None:
        """Compares some rows with a materialised float64 sum, under the mask of seed 0."""
        work, edges = self.work, len(self.work.weight)
        for result, sent, side in zip(results, (self.x, self.grad), (1, 0), strict=False):
            chosen = torch.rand(work.nodes, device=sent.device) < _CHECKED_EDGES / edges
            ids = chosen[work.edge_index[side]].nonzero().flatten()
            ends = work.edge_index[:, ids].long()
            keep = dm.message_mask(dm.Graph(ends, edge_id=ids), self.width, p, seed=0)
            messages = sent.detach()[ends[1 - side]].double() * work.weight[ids, None] * keep
            rows, row = ends[side].unique(return_inverse=True)
            expected = messages.new_zeros(len(rows), self.width).index_add(0, row, messages) / (
                1 - p
            )
            error = (result.detach()[rows] - expected).norm() / expected.norm()
            assert error < (tolerance or 1e-4 + 8 * torch.finfo(sent.dtype).eps), "a wrong result"

    def fused(self, backend: str = "auto", p: float = P) -> Step:
        graph = self.work.graph
        self._check(
            self._step(lambda x: dm.drop_message(x, graph, p=p, seed=0, backend=backend))(), p
        )
        return self._step(lambda x: dm.drop_message(x, graph, p=p, backend=backend))

    def spmm(self) -> dict[str, Step]:
        """Every plain product that torch has here, without dropout or autograd."""
        x = self.x.detach()
        steps: dict[str, Step] = {}
        products: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}
        if x.is_cuda or x.dtype == torch.float32:
            products["A @ x"] = torch.matmul
        if x.is_cpu:
            products["sparse.mm sum"] = lambda a, x: torch.sparse.mm(a, x, "sum")
            products["embedding_bag"] = embedding_bag
        for index in (torch.int32, torch.int64):
            a, transpose = (
                torch.sparse_csr_tensor(
                    m.crow_indices().to(index),
                    m.col_indices().to(index),
                    m.values().to(x.dtype),
                    m.shape,
                )
                for m in self.work.matrices
            )
            pairs = [(a, x), (transpose, self.grad)][: 1 + self.backward]
            for name, product in products.items():

                def step(product: Callable = product, pairs: list = pairs) -> list[Tensor]:
                    return [product(*pair) for pair in pairs]

                # A peer may sum in half precision.
                self._check(step(), 0.0, None if x.dtype == torch.float32 else 0.25)
                steps[f"spmm: {name}, int{8 * index.itemsize}"] = step
        return steps

    def unfused(self, compiled: bool) -> dict[str, Step]:
        """Gather, `F.dropout` and scatter: torch-scatter's, or without that package torch's own."""
        (source, target), weight = self.work.edge_index.long(), self.work.weight.to(self.x.dtype)
        if has_scatter := importlib.util.find_spec("torch_scatter") is not None:
            import torch_scatter

        def forward(x: Tensor) -> Tensor:
            messages = F.dropout(x.index_select(0, source) * weight[:, None], P)
            if has_scatter:
                return torch_scatter.scatter(messages, target, 0, dim_size=x.shape[0])
            return torch.zeros_like(x).scatter_add_(
                0, target[:, None].expand_as(messages), messages
            )

        torch.compiler.reset()
        step = self._step(torch.compile(forward, dynamic=False) if compiled else forward)
        clean = self._step(lambda x: dm.drop_message(x, self.work.graph, p=0.0))()
        for noisy, mean in zip(step(), clean, strict=True):  # its mask is its own, but unbiased
            slope = (noisy.float() * mean).sum() / mean.float().square().sum()
            assert 0.9 < slope.item() < 1.1, "a wrong result"
        name = "torch-scatter" if has_scatter else "scatter_add"
        return {f"{'compiled' if compiled else 'unfused'}: {name}": step}
