"""Columns as model inputs: fitted on the training rows, and then applied unchanged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from ..config import Config
from .inputs import MAX_DENSE_ELEMENTS, Coded, Features, SparseRows
from .spelling import MISSING, NEW, codes_among, distinct_names, present
from .table import Table

MAX_ONE_HOT, VECTOR_WIDTH = 16, 8
MAX_CATEGORIES = 2**20
MAX_DEVIATIONS = 60_000
"""Inputs are cut off here, so that an outlier stays finite."""
_OTHERWISE = "list the column after --categorical or --ignore"
# Also with a currency or the wrong marks, which is then refused and not made a category. The
# ranges are the letters of other scripts; \pL takes milliseconds to compile.
_SIGN = r"(?:[^\w\x{c0}-\x{1fff}\x{2e80}-\x{d7ff}]|USD|EUR|GBP|CHF)*"
_NUMBER = rf"{_SIGN}\d[\d.,' \xa0\x{{202f}}]*(?:[eE][-+]?\d+)?{_SIGN}$"
_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d?\.\d\d?\.\d{4}"
    r"|(?:\d\d?[ -][A-Z][a-z]{2,8}[ -]|[A-Z][a-z]{2,8} \d\d?, )\d{4})(?:$|[ T]\d)"
)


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
    categories: list[str] | None = None  # None for numbers and dates
    had_missing: bool = False
    means: list[float] = field(default_factory=list)  # of each input
    scales: list[float] = field(default_factory=list)  # 0 for an input that was constant
    is_date: bool = False
    is_coded: bool = False
    knots: list[float] = field(default_factory=list)  # of numbers: some that training had
    ranks: list[float] = field(default_factory=list)  # the share of them below each knot
    by_rank: bool = False  # numbers are mapped to a normal distribution before they are scaled

    @property
    def inputs(self) -> list[str]:
        if self.categories is None or self.is_coded:
            return [self.column, *[f"{self.column} is missing"] * (len(self.means) > 1)]
        return [f"{self.column} = {name}" for name in self.categories]

    def read(self, table: Table) -> np.ndarray:
        """Numbers with NaN, or the codes of categories."""
        if self.categories is not None:
            return codes_among(table, self.column, self.categories)
        if self.is_date:
            return table.days(self.column, f"; or {_OTHERWISE}")
        return table.numbers(self.column, f"; fix it, set --decimal or --missing, or {_OTHERWISE}")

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
        shown = [np.datetime64(int(v), "D") if self.is_date else f"{v:,.6g}" for v in ends]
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
            is_coded = len(kept) > MAX_ONE_HOT and config.reader > 1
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


def kind_of(table: Table, column: str) -> str:
    """What most of its cells are: "numbers", "dates" or "text"."""
    if table.has_number_type(column) or table.sample.plain_numbers(column) is not None:
        return "numbers"
    if pa.types.is_date(kind := table.stored_type(column)) or pa.types.is_timestamp(kind):
        return "dates"
    cells = present(table.sample, column).dropna()
    cells = pa.array(cells if len(cells) > 20 else present(table, column).dropna())
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    for name, pattern in (("dates", _DATE), ("numbers", _NUMBER)):
        count = pc.sum(pc.match_substring_regex(cells, f"^{pattern}"), min_count=0).as_py()
        if 2 * count >= len(cells) and (count or name == "numbers"):
            return name
    return "text"


def recognise(table: Table, column: str, kind: str) -> Feature:
    """Not yet fitted."""
    if kind != "text":
        return Feature(column, is_date=kind == "dates")
    if len(categories := distinct_names(table, column)) > MAX_CATEGORIES:
        raise ValueError(
            f"{table.path}: the column {column!r} has {len(categories):,} different texts, more "
            f"than {MAX_CATEGORIES:,}; list it after --ignore"
        )
    return Feature(column, categories)


def log_degrees(features: Sequence[Feature], edge_index: Tensor, nodes: int) -> list[np.ndarray]:
    ends = (edge_index[0 if "out" in feature.column else 1] for feature in features)
    return [np.log1p(end.bincount(minlength=nodes).numpy()) for end in ends]


def encode(features: Sequence[Feature], values: Sequence[np.ndarray], matrix: Any) -> Features:
    """The model's input: the codes, the other columns, and then a matrix."""
    pairs = sorted(zip(features, values, strict=True), key=lambda pair: not pair[0].is_coded)
    nodes, width = matrix.shape[0], sum(len(f.means) + f.is_coded for f in features)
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
