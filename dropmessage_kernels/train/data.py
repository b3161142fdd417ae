"""The two kinds of data: one graph with labelled nodes, and many labelled molecules."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from sklearn.model_selection import train_test_split
from torch import Tensor

if TYPE_CHECKING:
    from .reading.features import Feature
    from .reading.preparation import Preparation

UNLABELLED = -1
MAX_CLASSES = 1000
MAX_DENSE_ELEMENTS = 2**32
EMBEDDING_WIDTH = 64


class Split(NamedTuple):
    train: Tensor  # indices
    val: Tensor
    test: Tensor

    @staticmethod
    def of_masks(*masks: Tensor) -> "Split":
        return Split(*(mask.nonzero().flatten() for mask in masks))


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

    def take(self, rows: np.ndarray) -> "SparseRows":
        return SparseRows(self.matrix[rows])

    def after(self, columns: np.ndarray) -> "SparseRows":
        """With dense columns in front."""
        parts = [scipy.sparse.csr_array(columns), self.matrix]
        return SparseRows(scipy.sparse.hstack(parts, format="csr"))


@dataclass(frozen=True)
class NodeNumbers:
    """In place of features, each node's row of an embedding that the model learns."""

    numbers: Tensor
    known: int  # this number, the last row's, is for the nodes that training did not see

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.numbers), EMBEDDING_WIDTH

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        return self.numbers[rows]


Features = Tensor | RandomFeatures | SparseRows | NodeNumbers


def feature_rows(x: Any, rows: slice | Tensor, device: Any, dtype: torch.dtype) -> Tensor:
    """Some rows of `Features`, as a model takes them."""
    gathers = isinstance(x, Tensor) and isinstance(rows, Tensor)
    taken = x.index_select(0, rows) if gathers else x[rows]
    return taken.to(device, dtype if taken.is_floating_point() else None)


@dataclass
class NodeData:
    name: str
    family: str  # selects the default settings
    edge_index: Tensor
    x: Features
    y: Tensor  # a class, or UNLABELLED
    splits: list[Split] = field(default_factory=list)  # without any, each run draws one
    metric: str = "accuracy"
    ids: list[str] | None = None
    classes: list[str] = field(default_factory=list)
    features: list[str] | None = None
    rates: Tensor | None = None
    edge_weight: Tensor | None = None
    preparation: "Preparation | None" = None  # of a user's tables
    degrees: "list[Feature]" = field(default_factory=list)  # if `x` was made from the edges
    raw_x: Tensor | None = None  # if `x` is this with its rows normalised

    def __post_init__(self) -> None:
        self.classes = self.classes or [str(number) for number in range(int(self.y.max()) + 1)]

    @property
    def nodes(self) -> int:
        return self.x.shape[0]

    @property
    def embedded(self) -> int:
        """For how many nodes the model learns an embedding."""
        return self.x.known if isinstance(self.x, NodeNumbers) else 0

    def split(self, seed: int) -> Split:
        """One of the given splits, or 60%, 20% and 20% of each class."""
        if self.splits:
            return self.splits[seed % len(self.splits)]
        y = self.y.numpy()
        labelled = np.flatnonzero(y != UNLABELLED)
        for name, count in zip(self.classes, np.bincount(y[labelled]), strict=True):
            if count < 5:
                raise ValueError(f"class {name!r} has {count} nodes, and a split needs 5 of each")
        train, rest = train_test_split(
            labelled, test_size=0.4, stratify=y[labelled], random_state=seed
        )
        val, test = train_test_split(rest, test_size=0.5, stratify=y[rest], random_state=seed)
        return Split(*map(torch.from_numpy, (train, val, test)))


def _spans(ptr: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The elements of some spans, the span of each, and where each span starts among them."""
    counts = ptr[chosen + 1] - ptr[chosen]
    span, starts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    return torch.arange(len(span)) + (ptr[chosen] - starts)[span], span, starts


@dataclass
class Molecules:
    name: str
    family: str
    x: Tensor  # [atoms, features], categories
    bonds: Tensor  # [2, bonds], numbered within each molecule, in one direction
    atom_ptr: Tensor
    bond_ptr: Tensor
    y: Tensor  # [molecules, tasks]: 0, 1 or NaN
    split: Split
    metric: str
    bond_kinds: Tensor | None = None  # [bonds, features], categories

    def batch_bonds(self, chosen: Tensor) -> Tensor:
        """The categories of each edge that `batch` gives."""
        assert self.bond_kinds is not None
        return self.bond_kinds[_spans(self.bond_ptr, chosen)[0]].repeat(2, 1)

    def batch(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Some molecules as one graph: features, edge_index, and each atom's place in `chosen`."""
        atoms, molecule, first_atom = _spans(self.atom_ptr, chosen)
        bonds, of_bond, _ = _spans(self.bond_ptr, chosen)
        edge_index = self.bonds[:, bonds] + first_atom[of_bond]
        return self.x[atoms], torch.cat([edge_index, edge_index.flip(0)], dim=1), molecule


def standardised(x: Tensor) -> Tensor:
    """Each column with mean 0 and variance 1, and with 0 for NaN."""
    x = x.double()
    x = x - x.nanmean(dim=0)
    return (x / x.square().nanmean(dim=0).sqrt()).nan_to_num(0, 0, 0).float()
