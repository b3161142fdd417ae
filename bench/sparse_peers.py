"""Sparse products without dropout, bare and as a model would have to call them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .contenders import Contenders
from .cusparse import ALGORITHMS, Cusparse, Product
from .race import Step

Linear = Callable[[Tensor], Tensor]


class Spmm(torch.autograd.Function):
    """The least that makes a product differentiable."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Linear, transposed: Linear) -> Tensor:
        ctx.transposed = transposed
        return product(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(*grads), None, None


def _torchs_product(matrix: Tensor, like: Tensor) -> Linear:
    indices = matrix.crow_indices().int(), matrix.col_indices().int()
    matrix = torch.sparse_csr_tensor(*indices, matrix.values().to(like.dtype), matrix.shape)
    return matrix.matmul if like.is_cuda else lambda x: torch.sparse.mm(matrix, x, "sum")


class SparsePeers(Contenders):
    def products(self, cusparse: Cusparse | None) -> dict[str, Step]:
        """torch's product and each algorithm of cuSPARSE, on a prebuilt matrix and transpose."""
        makers: dict[str, Callable[[Tensor, Tensor], Linear]] = {"torch": _torchs_product}
        if cusparse:
            makers |= {name: functools.partial(Product, cusparse, name) for name in ALGORITHMS}
        steps: dict[str, Step] = {}
        for name, make in makers.items():
            try:
                steps |= self._both_ways(name, *(make(m, self.grad) for m in self.work.matrices))
            except NotImplementedError:
                self.facts.setdefault("unsupported", []).append(name)
        return steps

    def _both_ways(self, name: str, product: Linear, transposed: Linear) -> dict[str, Step]:
        x = self.x.detach()
        steps = {
            f"spmm: {name}": lambda: (product(x), transposed(self.grad)),
            f"autograd: {name}": self._step(lambda x: Spmm.apply(x, product, transposed)),
        }
        for step in steps.values():  # a peer may sum in half precision
            self._check(step(), 0.0, None if x.dtype == torch.float32 else 0.25)
        return steps
