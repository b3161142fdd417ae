"""The two kinds of data: one graph with labelled nodes, and many labelled molecules."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import Tensor

UNLABELLED = -1
MAX_CLASSES = 1000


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

    def __getitem__(self, rows: slice) -> Tensor:
        block, (start, stop, _) = 4096, rows.indices(self.shape[0])
        blocks = [
            torch.randn(block, self.shape[1], generator=torch.Generator().manual_seed(number))
            for number in range(start // block, stop // block + 1)
        ]
        return torch.cat(blocks)[start % block :][: stop - start]


@dataclass
class NodeData:
    name: str
    family: str  # selects the default settings
    edge_index: Tensor
    x: Tensor | RandomFeatures
    y: Tensor  # a class, or UNLABELLED
    splits: list[Split] = field(default_factory=list)  # without any, each run draws one
    metric: str = "accuracy"
    ids: list[str] | None = None
    classes: list[str] = field(default_factory=list)
    features: list[str] | None = None
    rates: Tensor | None = None

    def __post_init__(self) -> None:
        self.classes = self.classes or [str(number) for number in range(int(self.y.max()) + 1)]

    @property
    def nodes(self) -> int:
        return self.x.shape[0]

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
