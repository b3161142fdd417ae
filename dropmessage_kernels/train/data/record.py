"""The two kinds of data: one graph with labelled nodes, and many labelled molecules."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from torch import Tensor

from ..config import Config
from .edges import Period
from .features import Feature, encode, log_degrees
from .inputs import Coded, Features

UNLABELLED = -1
MAX_CLASSES = 1000


class Tables(NamedTuple):
    """What a graph keeps of the tables that it came from."""

    ids: Any  # as text
    given: pd.DataFrame  # "id", and "label" if there is one, in their own types and spellings
    label_type: str
    layout: dict[str, Any]  # with the columns that were guessed
    matrix_width: int  # the inputs from an .npy or .npz file, which come last and are not scaled
    edge_columns: list[Feature]  # those that are summarised


class Split(NamedTuple):
    train: Tensor  # indices
    val: Tensor
    test: Tensor

    @staticmethod
    def of_masks(*masks: Tensor) -> "Split":
        return Split(*(mask.nonzero().flatten() for mask in masks))


@dataclass
class NodeData:
    name: str
    family: str  # selects the default settings
    edge_index: Tensor
    x: Features  # until `fitted`, only what follows the columns
    y: Tensor  # a class, or UNLABELLED
    splits: list[Split] = field(default_factory=list)  # without any, each run draws one
    metric: str = "accuracy"
    classes: list[str] = field(default_factory=list)
    rates: Tensor | None = None
    edge_weight: Tensor | None = None
    raw_x: Tensor | None = None  # if `x` is this with its rows normalised
    featureless: str | None = None  # "degrees", "embedding" or "random"
    features: list[Feature] = field(default_factory=list)  # of columns and summaries, or degrees
    values: list[np.ndarray] = field(default_factory=list)  # of each column, until `fitted`
    summaries: list[np.ndarray] = field(default_factory=list)  # of the edges' columns
    tables: Tables | None = None
    held_out: Tensor | None = None  # with a given split, also the unlabelled nodes of val and test
    earlier: dict[str, Period] = field(default_factory=dict)  # all that "train" and "val" may see
    encoder: Callable[[list[np.ndarray]], Features] | None = None  # once fitted: from `_of_edges`

    def __post_init__(self) -> None:
        self.classes = self.classes or [str(number) for number in range(int(self.y.max()) + 1)]

    @property
    def nodes(self) -> int:
        return len(self.y)

    @property
    def ids(self) -> Any:
        return pd.RangeIndex(self.nodes) if self.tables is None else self.tables.given["id"].array

    @property
    def whole(self) -> Period:
        return Period(self.edge_index, self.edge_weight, self.summaries)

    @property
    def vectors(self) -> list[tuple[int, int, float]]:
        return self.x.vectors if isinstance(self.x, Coded) else []

    def fitted(self, held_out: Tensor | None, config: Config) -> "NodeData":
        """With the inputs made from the columns. The held-out rows have no part in the fit."""
        if config.raw_features and self.raw_x is not None:
            return replace(self, x=self.raw_x)
        if not self.features:
            return self
        seen = np.ones(self.nodes, bool)
        if held_out is not None and config.reader > 1:
            seen[held_out.numpy()] = False
        values = [*self.values, *self._of_edges()]
        pairs = [f.fitted(own, seen, config) for f, own in zip(self.features, values, strict=True)]
        features, values = map(list, zip(*pairs, strict=True))

        def encoder(of_edges: list[np.ndarray]) -> Features:
            return encode(features, values[: len(self.values)] + of_edges, self.x)

        x = encode(features, values, self.x)
        return replace(self, x=x, features=features, values=[], encoder=encoder)

    def _of_edges(self) -> list[np.ndarray]:
        """The values of the features that depend on the edges."""
        if self.featureless == "degrees":
            return log_degrees(self.features, self.edge_index, self.nodes)
        return self.summaries

    def within(self, period: Period) -> "NodeData":
        edge_index, weight, summaries = period
        data = replace(self, edge_index=edge_index, edge_weight=weight, summaries=summaries)
        if self.encoder and (of_edges := data._of_edges()):
            data.x = self.encoder(of_edges)
        return data

    def split(self, seed: int) -> Split:
        """One of the given splits, or 60%, 20% and 20% of each class."""
        if self.splits:
            return self.splits[seed % len(self.splits)]
        y = self.y.numpy()
        labelled = np.flatnonzero(y != UNLABELLED)
        for name, count in zip(self.classes, np.bincount(y[labelled]), strict=True):
            if count < 5:
                raise ValueError(
                    f"class {name!r} has {count} nodes, and a split needs 5 of each; remove a row "
                    "of totals, or name what is no class after --missing"
                )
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
    vectors = ()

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
