"""One CSV, TSV or Parquet file, and errors that name its rows and columns."""

import contextlib
import copy
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..config import Layout
from ..report import listed
from .codes import codes_and_values
from .delimited import LAYOUT, read_cells
from .parquet import is_parquet, read_columns
from .types import UUID_TYPES, type_name

MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null")
_UNNAMED = re.compile(r"|Unnamed: \d+")  # the second is the first, once pandas has read it
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC").as_unit("us")


def _tidy(cells: Any) -> Any:
    """Without surrounding spaces, and without the quotes that a space hid from the parser."""
    if pc.any(pc.ends_with(cells, '"')).as_py():
        cells = pc.replace_substring_regex(cells, r'^ +"(.*)"$', r"\1")
    return pc.utf8_trim_whitespace(cells)


def _is_blank(cells: Any) -> Any:
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))


def _filled_rows(cells: pa.Table) -> np.ndarray | None:
    """Which rows have anything in them. None if all have."""
    blank = True
    for column in cells.columns:
        blank = pc.and_(blank, _is_blank(column))
        if not pc.any(blank).as_py():
            return None
    return pc.invert(blank).to_numpy()


class Table:
    """Cells of a text file stay text until they are asked for. Rows count as in a spreadsheet.

    A DataFrame reads as its Parquet file would. Without a header, the columns are "1", "2", ...

    Attributes:
        unnamed: The columns that had no name, such as a saved index: "unnamed_1" and so on.
        rows: The number of each row in the file.
    """

    def __init__(self, path: Path | pd.DataFrame, layout: Layout, role: str) -> None:
        if not isinstance(path, (Path, pd.DataFrame)):
            raise TypeError(f"{role} must be a path or a DataFrame, got {type(path).__name__}")
        self.path = path if isinstance(path, Path) else Path(f"the DataFrame of {role}")
        self.layout, self.is_text = layout, not is_parquet(path)
        self.has_header_line = self.is_text and role not in layout.no_header
        self.rows: pd.Index
        if self.is_text:
            columns = self._read_text(*read_cells(self.path, layout))
        else:
            columns = read_columns(path, str(self.path))
            self.rows = pd.RangeIndex(1, len(columns[0][1]) + 1 if columns else 1)
        if self.rows.empty:
            raise ValueError(f"{self.path} has no rows below its header")

        self._cells: dict[str, Any] = {}
        self.unnamed: list[str] = []
        for column, cells in columns:
            if _UNNAMED.fullmatch(column):
                self.unnamed.append(column := f"unnamed_{len(self.unnamed) + 1}")
            self._cells[column] = cells
        if len(self._cells) < len(columns):
            repeated = Counter(column for column, _ in columns if column).most_common(1)[0][0]
            raise ValueError(f"{self.path} has the column {repeated!r} twice. {LAYOUT}")
        self.columns = list(self._cells)

    def _read_text(self, cells: pa.Table, first_row: int) -> list[tuple[str, Any]]:
        self.rows = pd.RangeIndex(first_row, first_row + len(cells))
        if (filled := _filled_rows(cells)) is not None:
            cells, self.rows = cells.filter(filled), self.rows[filled]
        names = [str(place + 1) for place in range(cells.num_columns)]
        if self.has_header_line and len(cells):
            names = _tidy(pa.array([column[0] for column in cells.columns])).to_pylist()
            cells, self.rows = cells[1:], self.rows[1:]
        return [
            (name, column)
            for name, column in zip(names, cells.columns, strict=True)
            # A separator at the end of each line makes a column of nothing.
            if (name and self.has_header_line) or not pc.all(_is_blank(column)).as_py()
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: np.ndarray) -> "Table":
        """The rows at these places, and an empty row for -1."""
        part, index = copy.copy(self), pa.array(places, mask=places < 0)
        part._cells = {column: cells.take(index) for column, cells in self._cells.items()}
        part.rows = self.rows[places].where(places >= 0, 0)
        vars(part).pop("sample", None)
        return part

    def runs(self, starts: Sequence[int], length: int) -> "Table":
        """So many rows from each of these places on, without a copy."""
        part, spans = copy.copy(self), [slice(start, start + length) for start in starts]
        part._cells = {
            column: pa.chunked_array([c for span in spans for c in cells[span].chunks], cells.type)
            for column, cells in self._cells.items()
        }
        part.rows = self.rows[:0].append([self.rows[span] for span in spans])
        return part

    @cached_property
    def sample(self) -> "Table":
        """Runs of rows from all over the table. pyarrow's `take` would first copy each column."""
        return self.runs(range(0, len(self), max(len(self) // 10, 100)), 100)

    def require(self, name: str) -> str:
        if name not in self._cells:
            hint = f". {LAYOUT}" if self.has_header_line else ""
            raise ValueError(
                f"{self.path} has no column {name!r}, only {listed(self.columns)}{hint}"
            )
        return name

    def refuse(self, column: str, wrong: Any, why: str) -> NoReturn:
        """Raises for the first of the rows where `wrong` is true."""
        places = np.flatnonzero(wrong)
        row, value = next(iter(self.take(places[:1]).text(column).items()))
        more = f" ({len(places) - 1:,} more rows have this fault)" if len(places) > 1 else ""
        raise ValueError(f"{self.path}, row {row}, column {column!r}: {value!r} {why}{more}")

    def _as_text(self, column: str, cells: Any) -> Any:
        if pa.types.is_boolean(cells.type):
            cells = pc.if_else(cells, "True", "False")
        elif cells.type in UUID_TYPES:
            stored = cells.cast(pa.binary(16)).to_pylist()
            texts = pa.array([own and str(uuid.UUID(bytes=own)) for own in stored], pa.string())
            cells = texts if isinstance(cells, pa.Array) else pa.chunked_array([texts])
        elif pa.types.is_floating(cells.type):  # whole ones get all their digits, if they have them
            numbers = np.nan_to_num(np.asarray(cells))
            if (abs(numbers) <= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)).all():
                cells = (
                    cells
                    if (numbers % 1).any()
                    else pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
                )
        try:
            text = cells.cast(pa.string()).fill_null("")
        except pa.ArrowException as error:
            raise ValueError(
                f"{self.path}: the column {column!r} holds {cells.type}, not numbers or text; "
                "list it after --ignore"
            ) from error
        return _tidy(text) if self.is_text else text

    def strings(self, column: str) -> pa.ChunkedArray:
        return self._as_text(column, self._cells[self.require(column)])

    def text(self, column: str) -> "pd.Series[str]":
        return pd.Series(pd.arrays.ArrowStringArray(self.strings(column)), self.rows)

    def factorised(self, *columns: str) -> tuple[np.ndarray, pa.Array]:
        """int32 codes of shape [columns, rows], and the text of each code.

        Each text is converted and tidied once, not once a row. So two codes may share a text.
        """
        parts = [self._cells[self.require(column)] for column in columns]
        kind = parts[0].type
        is_plain = kind in (pa.string(), pa.large_string(), *UUID_TYPES) or pa.types.is_integer(
            kind
        )
        if not is_plain or any(part.type != kind for part in parts):
            parts = [self.strings(column) for column in columns]
        elif kind in UUID_TYPES:
            parts = [part.cast(pa.binary(16)) for part in parts]
        cells = pa.chunked_array([chunk for part in parts for chunk in part.chunks])
        codes, values = codes_and_values(cells)
        return codes.reshape(len(columns), -1), self._as_text(columns[0], values)

    def stored_type(self, column: str) -> pa.DataType:
        return self._cells[self.require(column)].type

    def type_name(self, column: str, texts: Any) -> str:
        """The type to give these cells of a column back in."""
        return type_name(None if self.is_text else self.stored_type(column), texts)

    def has_number_type(self, column: str) -> bool:
        kind = self.stored_type(column)
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)

    def plain_numbers(self, column: str) -> np.ndarray | None:
        """If every cell is a finite number as it stands, which is quick to find."""
        is_plain = self.layout.decimal == "." and not self.layout.missing and self.layout.reader > 1
        if self.is_text and is_plain:
            with contextlib.suppress(pa.ArrowInvalid):
                numbers = self._cells[self.require(column)].cast(pa.float64()).to_numpy()
                return numbers if np.isfinite(numbers).all() else None
        return None

    def _parsed(self, text: "pd.Series[str]") -> np.ndarray:
        if self.layout.decimal == ",":  # swapped, so that a thousands point is refused
            text = text.str.translate(str.maketrans(",.", ".,"))
        return pd.to_numeric(text, errors="coerce").to_numpy("float64", na_value=np.nan)

    def is_missing(self, column: str) -> np.ndarray:
        layout, text = self.layout, self.text(column)
        kept = {word.lower() for word in layout.not_missing}
        words = {*MISSING_WORDS, *map(str.lower, layout.missing)} - kept
        missing = text.str.lower().isin(words).to_numpy()
        if layout.missing and layout.reader > 1 and not layout.exact_spelling:
            numbers = self._parsed(pd.Series(layout.missing))
            return missing | np.isin(self._parsed(text), numbers)
        return missing

    def numbers(self, column: str, remedy: str = "") -> np.ndarray:
        """As float64, with NaN for missing values."""
        if (numbers := self.plain_numbers(column)) is not None:
            return numbers
        missing = self.is_missing(column)
        if self.has_number_type(column):
            numbers = self._cells[column].cast(pa.float64(), safe=False).to_numpy()
        else:
            numbers = self._parsed(self.text(column))
        if (wrong := ~missing & ~np.isfinite(numbers)).any():
            self.refuse(column, wrong, f"is not a finite number{remedy}")
        return np.where(missing, np.nan, numbers)

    def days(self, column: str, remedy: str = "") -> np.ndarray:
        """Dates as days since 1970, with NaN for missing ones. Without a zone, a time is UTC."""
        missing, text = self.is_missing(column), self.text(column)
        form = self.layout.date_format
        if form is None or text[~missing].str.match(r"\d{4}-").all():
            # A month's name tells which number is the day.
            form = "mixed" if text[~missing].str.contains("[A-Za-z]{3}").all() else "ISO8601"
        dates = pd.to_datetime(text.mask(missing), format=form, errors="coerce", utc=True)
        if (wrong := dates.isna().to_numpy() & ~missing).any():
            why = "is no date that starts with its year, or that fits --date-format"
            self.refuse(column, wrong, f"{why} (such as %d/%m/%Y){remedy}")
        return (dates.dt.as_unit("us") - _EPOCH).dt.total_seconds().to_numpy() / 86_400
