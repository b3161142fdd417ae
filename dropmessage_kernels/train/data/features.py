"""Columns as model inputs: fitted on the training rows, and then applied unchanged."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from ..config import Config
from ..report import listed
from . import kinds
from .inputs import MAX_DENSE_ELEMENTS, Coded, Features, SparseRows
from .spelling import MISSING, NEW, codes_among, distinct_names
from .table import Table

VECTOR_WIDTH = 8
MAX_CATEGORIES = 2**20
MAX_DEVIATIONS = 60_000
"""Inputs are cut off here, so that an outlier stays finite."""
_QUANTILES = np.r_[0, ndtr(np.linspace(-4, 4, 127)), 1]  # closer together in the tails


def _ranks(ordered: np.ndarray, knots: Any) -> np.ndarray:
    """Equal values count half."""
    below, up_to = ordered.searchsorted(knots), ordered.searchsorted(knots, "right")
    return (below + up_to) / (2 * len(ordered))


@dataclass(frozen=True)
class Feature:
    """Numbers get a second input if some were missing. A few categories are one-hot, and the model
    learns a vector for each of many. What training never saw becomes 0, the mean.
    """

    column: str
    categories: list[str] | None = None  # of that kind only
    kind: str = "numbers"  # or "dates", "durations" or "categories"
    form: str | None = None  # the format that dates had
    had_missing: bool = False
    means: list[float] = field(default_factory=list)  # of each input
    scales: list[float] = field(default_factory=list)  # 0 for an input that was constant
    is_coded: bool = False
    knots: list[float] = field(default_factory=list)  # of numbers: some that training had
    ranks: list[float] = field(default_factory=list)  # the share of them below each knot
    by_rank: bool = False  # numbers are mapped to a normal distribution before they are scaled
    summarises: str | None = None  # what it is made from, if that is the edges

    @property
    def width(self) -> int:
        """Of its inputs, once it is fitted."""
        return len(self.means) + self.is_coded

    @property
    def inputs(self) -> list[str]:
        if self.categories is None or self.is_coded:
            return [self.column, *[f"{self.column} is missing"] * (len(self.means) > 1)]
        return [f"{self.column} = {name}" for name in self.categories]

    def read(self, table: Table) -> np.ndarray:
        """Numbers with NaN, or the codes of categories."""
        if self.categories is None:
            return kinds.read(table, self.column, self.kind, self.form)[1]
        codes = codes_among(table, self.column, self.categories)
        is_other = (
            codes.max() < 0
            and (codes == NEW).any()
            and not re.search(r"\d", "".join(self.categories))
        )
        if is_other and (kind := kinds.kind_of(table, self.column)) != "categories":
            why = f"is one of {kind}, but training had words, such as {listed(self.categories, 2)}"
            table.refuse(self.column, codes == NEW, why)
        return codes

    def is_missing(self, values: np.ndarray) -> np.ndarray:
        return np.isnan(values) if self.categories is None else values == MISSING

    def is_new(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(len(values), bool) if self.categories is None else values == NEW

    def drift(self, values: np.ndarray) -> str | None:
        """In words, if a quarter of the numbers have moved, or a tenth are out of range."""
        if not self.knots or not len(ordered := np.sort(values[~np.isnan(values)])):
            return None
        moved, noise = abs(_ranks(ordered, self.knots) - self.ranks).max(), len(ordered) ** -0.5
        outside = np.mean((ordered < self.knots[0]) | (ordered > self.knots[-1]))
        if moved < 0.25 + 1.5 * noise and outside < 0.1 + 1.5 * noise:
            return None
        before = np.array(self.knots)[
            np.searchsorted(self.ranks, [0.1, 0.9]).clip(max=len(self.knots) - 1)
        ]
        ends = (*np.quantile(ordered, [0.1, 0.9]), *before)
        shown = [kinds.shown(end, self.kind) for end in ends]
        return "{!r} (mostly {} to {}, was {} to {})".format(self.column, *shown)

    def _unscaled(self, values: np.ndarray) -> Iterator[np.ndarray]:
        if self.categories is None:
            is_ranked = self.by_rank and self.knots
            yield np.interp(values, self.knots, ndtri(self.ranks)) if is_ranked else values
            if self.had_missing:
                yield np.isnan(values).astype(float)
        elif not self.is_coded:
            unseen = self.is_new(values) if self.had_missing else values < 0
            for code in range(len(self.categories)):
                yield np.where(unseen, np.nan, values == code)

    def fitted(self, values: np.ndarray, seen: np.ndarray, config: Config) -> tuple["Feature", Any]:
        """On the rows `seen`. Also the values, with the codes that its categories then have."""
        feature = replace(self, had_missing=bool(self.is_missing(values[seen]).any()))
        if self.categories is not None:
            kept, counts = np.unique(values[seen & (values >= 0)], return_counts=True)
            is_coded = len(kept) > kinds.MAX_ONE_HOT and config.reader > 1
            kept = kept[np.argsort(-counts, kind="stable")] if is_coded else kept
            codes = np.array([*[NEW] * len(self.categories), MISSING])
            codes[kept] = range(len(kept))
            names, values = [self.categories[code] for code in kept], codes[values]
            feature = replace(feature, categories=names, is_coded=is_coded)
        elif len(ordered := np.sort(values[seen & ~np.isnan(values)])):
            knots = np.unique(ordered[np.rint(_QUANTILES * (len(ordered) - 1)).astype(int)])
            feature = replace(feature, knots=knots.tolist(), ranks=_ranks(ordered, knots).tolist())
        feature = replace(feature, by_rank=config.scaling == "quantile")
        means, scales = [], []
        for unscaled in feature._unscaled(values[seen]):
            known = unscaled[~np.isnan(unscaled)]
            varies = len(known) > 0 and known.min() < known.max()
            # In units of a power of two, exactly, so that squares of large numbers stay finite.
            unit = 2.0 ** (np.frexp(np.abs(known).max())[1] - 1) if varies else 1.0
            means.append(float((known / unit).mean() * unit) if varies else 0.0)
            scales.append(float((known / unit).std() * unit) if varies else 0.0)
        if feature.by_rank:  # a rare flag or word would otherwise become a huge number
            scales = [float(scale > 0) for scale in scales]
        return replace(feature, means=means, scales=scales), values

    def encode(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Each input."""
        if self.is_coded:
            yield np.where(values < 0, len(self.categories or ()), values)
        scaled = zip(self._unscaled(values), self.means, self.scales, strict=True)
        for unscaled, mean, scale in scaled:
            with np.errstate(over="ignore"):
                x = (unscaled - mean) / scale if scale else np.zeros(len(values))
            yield np.nan_to_num(x.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))


def asked_kind(table: Table, column: str) -> str:
    return "categories" if column in table.layout.categorical else kinds.kind_of(table, column)


def recognise(table: Table, column: str, kind: str) -> tuple[Feature, np.ndarray]:
    """Not yet fitted, and its values."""
    if kind != "categories":
        form, values = kinds.read(table, column, kind)
        return Feature(column, None, kind, form), values
    if len(categories := distinct_names(table, column)) > MAX_CATEGORIES:
        raise ValueError(
            f"{table.path}: the column {column!r} has {len(categories):,} different texts, more "
            f"than {MAX_CATEGORIES:,}; list it after --ignore, and not after --edge-features"
        )
    return Feature(column, categories, kind), codes_among(table, column, categories)


def degrees(edge_index: Tensor, weight: Tensor | None, nodes: int) -> np.ndarray:
    return edge_index[1].bincount(weight, minlength=nodes).double().numpy()


def log_degrees(features: Sequence[Feature], edge_index: Tensor, nodes: int) -> list[np.ndarray]:
    ends = (edge_index[0 if "out" in feature.column else 1] for feature in features)
    return [np.log1p(end.bincount(minlength=nodes).numpy()) for end in ends]


def encode(features: Sequence[Feature], values: Sequence[np.ndarray], matrix: Any) -> Features:
    """The model's input: the codes, the other columns, and then a matrix."""
    pairs = sorted(zip(features, values, strict=True), key=lambda pair: not pair[0].is_coded)
    nodes, width = matrix.shape[0], sum(feature.width for feature in features)
    if not width and not matrix.shape[1]:
        raise ValueError("every cell of the feature columns is missing; pass --featureless")
    if nodes * width > MAX_DENSE_ELEMENTS:
        raise ValueError(
            f"{nodes:,} nodes x {width:,} inputs is more than {MAX_DENSE_ELEMENTS:,} numbers; "
            "list columns after --ignore"
        )
    x: Any = np.empty((nodes, width), np.float32)
    for place, column in enumerate(own for f, cells in pairs for own in f.encode(cells)):
        x[:, place] = column
    if not width:
        return matrix
    if isinstance(matrix, SparseRows):
        x = SparseRows(scipy.sparse.hstack([scipy.sparse.csr_array(x), matrix.matrix], "csr"))
    else:
        x = torch.cat([torch.from_numpy(x), matrix], 1) if matrix.shape[1] else torch.from_numpy(x)
    vectors = [(len(f.categories or ()), VECTOR_WIDTH, 0.1) for f in features if f.is_coded]
    return Coded(x, vectors) if vectors else x
