"""Columns as model inputs: fitted on the training tables, and then applied unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..table import Table
from .spelling import MISSING, NEW, codes_among, distinct_names

MAX_CATEGORIES = 256
MAX_DEVIATIONS = 60_000
"""Inputs are cut off here, so that an outlier stays finite. No training table gets this far."""
_REMEDY = "; fix it, set --decimal or --missing, or list the column after --categorical or --ignore"


@dataclass(frozen=True)
class Feature:
    """A column of words is one-hot. One of numbers gets a second input if it had missing values.

    Each input is standardised. What training never saw becomes 0, the mean.
    """

    column: str
    categories: list[str] | None  # None for numbers
    had_missing: bool
    means: list[float]  # of each input
    scales: list[float]  # 0 for an input that was constant

    @property
    def inputs(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.column} = {name}" for name in self.categories]
        return [self.column, *[f"{self.column} is missing"] * self.had_missing]

    def read(self, table: Table, exact_spelling: bool) -> np.ndarray:
        """Numbers with NaN, or the codes of categories."""
        if self.categories is None:
            return table.numbers(self.column, _REMEDY)
        return codes_among(table, self.column, self.categories, exact_spelling)

    def is_missing(self, values: np.ndarray) -> np.ndarray:
        return np.isnan(values) if self.categories is None else values == MISSING

    def is_new(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(len(values), bool) if self.categories is None else values == NEW

    def _unscaled(self, values: np.ndarray) -> Iterator[np.ndarray]:
        if self.categories is None:
            yield values
            if self.had_missing:
                yield np.isnan(values).astype(float)
            return
        unseen = self.is_new(values) if self.had_missing else values < 0
        for code in range(len(self.categories)):
            yield np.where(unseen, np.nan, values == code)

    def fitted(self, values: np.ndarray) -> "Feature":
        feature = replace(self, had_missing=bool(self.is_missing(values).any()))
        means, scales = [], []
        for unscaled in feature._unscaled(values):
            known = unscaled[~np.isnan(unscaled)]
            varies = len(known) > 0 and known.min() < known.max()
            # In units of a power of two, exactly, so that squares of large numbers stay finite.
            unit = 2.0 ** (np.frexp(np.abs(known).max())[1] - 1) if varies else 1.0
            means.append(float((known / unit).mean() * unit) if varies else 0.0)
            scales.append(float((known / unit).std() * unit) if varies else 0.0)
        return replace(feature, means=means, scales=scales)

    def encode(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Each input, as float32."""
        scaled = zip(self._unscaled(values), self.means, self.scales, strict=True)
        for unscaled, mean, scale in scaled:
            with np.errstate(over="ignore"):
                x = (unscaled - mean) / scale if scale else np.zeros(len(values))
            yield np.nan_to_num(x.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)).astype(np.float32)


def numeric(column: str) -> Feature:
    return Feature(column, None, False, [], [])


def recognise(table: Table, column: str, categorical: bool, exact_spelling: bool) -> Feature:
    """A feature of the column's kind, not yet fitted. One number makes it a column of numbers."""
    if not categorical:
        if table.has_number_type(column):
            return numeric(column)
        present = table.text(column)[~table.is_missing(column)]
        if present.empty or present.str.match(r"\W*\d").any():
            return numeric(column)
    categories = distinct_names(table, column, exact_spelling)
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"{table.path}: the column {column!r} has {len(categories):,} different texts, more "
            f"than the {MAX_CATEGORIES} that are one-hot encoded; list it after --ignore"
        )
    return Feature(column, categories, False, [], [])


def log_degrees(edge_index: Tensor, nodes: int, directed: bool) -> dict[str, np.ndarray]:
    ends = {"log in-degree": 1, "log out-degree": 0} if directed else {"log degree": 1}
    return {
        name: np.log1p(edge_index[end].bincount(minlength=nodes).numpy())
        for name, end in ends.items()
    }
