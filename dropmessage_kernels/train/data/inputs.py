"""The forms that a model's input takes. Each gives dense rows when they are asked for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MAX_DENSE_ELEMENTS = 2**32


@dataclass(frozen=True)
class RandomFeatures:
    """Normal noise that is made block by block, so that a rank makes only its own rows."""

    shape: tuple[int, int]

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        if isinstance(rows, Tensor):
            return self._all.index_select(0, rows)
        block, (start, stop, _) = 4096, rows.indices(self.shape[0])
        blocks = [
            torch.randn(block, self.shape[1], generator=torch.Generator().manual_seed(number))
            for number in range(start // block, stop // block + 1)
        ]
        return torch.cat(blocks)[start % block :][: stop - start]

    @cached_property
    def _all(self) -> Tensor:
        return self[:]


@dataclass(frozen=True)
class SparseRows:
    """A CSR matrix of SciPy's, whose rows become dense when they are asked for."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        part = self.matrix[rows if isinstance(rows, slice) else rows.numpy()]
        if part.shape[0] * part.shape[1] > MAX_DENSE_ELEMENTS:
            raise ValueError(
                f"a step needs {part.shape[0]:,} rows of {part.shape[1]:,} features, more than "
                f"{MAX_DENSE_ELEMENTS:,} numbers; pass a smaller --batch-size or --fanout"
            )
        return torch.from_numpy(part.toarray())


@dataclass(frozen=True)
class Coded:
    """Rows whose first columns hold codes, for which the model learns vectors."""

    rows: Tensor | SparseRows
    vectors: list[tuple[int, int, float]]  # as `Network` takes them

    @property
    def shape(self) -> tuple[int, int]:
        """With the vectors in place of the codes."""
        nodes, width = self.rows.shape
        return nodes, width + sum(own - 1 for _, own, _ in self.vectors)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        return self.rows[rows]


Features = Tensor | RandomFeatures | SparseRows | Coded


def node_vectors(numbers: Tensor, known: int) -> Coded:
    """In place of features, a vector for each of `known` nodes."""
    return Coded(numbers.float()[:, None], [(known, 64, 1.0)])


def feature_rows(x: Features, rows: slice | Tensor, device: Any, dtype: torch.dtype) -> Tensor:
    """Some rows of `Features`, as a model takes them."""
    if isinstance(x, Coded):  # half precision would round the codes
        x, dtype = x.rows, torch.float32
    if isinstance(x, Tensor) and isinstance(rows, Tensor):
        return x.index_select(0, rows).to(device, dtype)
    return x[rows].to(device, dtype)
