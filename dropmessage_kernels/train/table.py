"""One CSV, TSV or Parquet file, and errors that name its rows and columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_LAYOUT = "The first line must be the header, with no title above it, and --sep sets the separator"


class Table:
    """Cells of a text file stay text until they are asked for. Rows count as in a spreadsheet."""

    def __init__(self, path: Path, sep: str | None, decimal: str, encoding: str) -> None:
        self.path, self._decimal = path, decimal
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
                frame = frame.reset_index(drop=frame.index.name is None)
                header = list(frame.columns)
            else:
                tab = sep == r"\t" or (sep is None and ".tsv" in path.name.lower())
                frame = pd.read_csv(
                    path,
                    sep="\t" if tab else sep or ",",
                    encoding=encoding,
                    header=None,
                    dtype=str,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                ).apply(lambda column: column.str.strip())
                frame = frame[(frame != "").any(axis=1)]
                header, frame = list(frame.head(1).to_numpy().ravel()), frame[1:]
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"{path} is not {encoding} text; set --encoding ({error})") from error
        except ValueError as error:
            raise ValueError(f"{path} is not a table: {str(error).strip()}. {_LAYOUT}") from error
        if frame.empty:
            raise ValueError(f"{path} has no rows below its header")
        self.frame = frame.set_axis(header, axis=1).set_axis(frame.index + 1)
        self.frame = self.frame.loc[
            :, self.frame.columns != ""
        ]  # a written index, a trailing comma
        self.columns = list(self.frame.columns)
        if repeated := [name for name in self.columns if self.columns.count(name) > 1]:
            raise ValueError(f"{path} has the column {repeated[0]!r} twice. {_LAYOUT}")

    def require(self, name: str) -> str:
        if name not in self.columns:
            raise ValueError(f"{self.path} has no column {name!r}, only {self.columns}. {_LAYOUT}")
        return name

    def choose(self, name: str | None, usual: Sequence[str], place: int) -> str:
        """The named column, else the first with a usual name, else the one at a place."""
        if name is not None:
            return self.require(name)
        if place >= len(self.columns):
            raise ValueError(f"{self.path} has only the columns {self.columns}. {_LAYOUT}")
        named = (column for column in self.columns if str(column).lower() in usual)
        return next(named, self.columns[place])

    def refuse(self, column: str, wrong: "pd.Series[bool]", why: str) -> NoReturn:
        row, more = wrong.index[wrong][0], int(wrong.sum()) - 1
        raise ValueError(
            f"{self.path}, row {row}, column {column!r}: {self.text(column)[row]!r} {why}"
            + (f" ({more:,} more rows have this fault)" if more else "")
        )

    def text(self, column: str) -> "pd.Series[str]":
        return self.frame[self.require(column)].astype("string").fillna("")

    def is_missing(self, column: str) -> "pd.Series[bool]":
        return self.text(column).str.lower().isin(_MISSING)

    def numbers(self, column: str, remedy: str = "") -> np.ndarray:
        """As float64, with NaN for missing values."""
        values, missing = self.frame[self.require(column)], self.is_missing(column)
        if not pd.api.types.is_numeric_dtype(values):
            values = self.text(column)
            if self._decimal == ",":  # swapped, so that a thousands point is refused
                values = values.str.translate(str.maketrans(",.", ".,"))
        numbers = pd.to_numeric(values, errors="coerce").to_numpy("float64", na_value=np.nan)
        if (wrong := ~missing & ~np.isfinite(numbers)).any():
            self.refuse(column, wrong, f"is not a finite number{remedy}")
        return numbers
