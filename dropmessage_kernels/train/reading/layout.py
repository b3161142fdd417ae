"""Which files make a graph, and how they are read. The fields are named as the options are."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..table import Table

Source = Path | pd.DataFrame


class Files(NamedTuple):
    edges: Source
    nodes: Source | None = None
    labels: Source | None = None
    features: Source | None = None  # a table, an .npy or a sparse .npz

    @property
    def matrix(self) -> Path | None:
        if isinstance(self.features, Path) and self.features.suffix.lower() in (".npy", ".npz"):
            return self.features
        return None


@dataclass(frozen=True)
class Layout:
    """A column that is None is guessed. A saved run holds the guesses, so it makes none again."""

    id: str | None = None
    source: str | None = None
    target: str | None = None
    label: str | None = None
    label_id: str | None = None
    feature_id: str | None = None
    feature_rows: str | None = None
    weight_column: str | None = None
    directed: bool = False
    skip_unknown: bool = False
    exact_spelling: bool = False
    sep: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    quotes: str | None = None
    comment: str | None = None
    no_header: Sequence[str] = ()  # of the fields of Files
    missing: Sequence[str] = ()

    @staticmethod
    def chosen_in(options: Namespace) -> dict[str, Any]:
        """The fields that options set."""
        chosen = {field.name: getattr(options, field.name, None) for field in fields(Layout)}
        return {name: value for name, value in chosen.items() if value is not None}

    def open(self, files: Files, role: str) -> Table:
        return Table(
            getattr(files, role),
            self.sep,
            self.decimal,
            self.encoding,
            header=role not in self.no_header,
            quotes=self.quotes,
            comment=self.comment,
            missing=self.missing,
            name=f"the DataFrame of {role}",
        )
