"""One CSV, TSV or Parquet file, and errors that name its rows and columns."""

import copy
import re
import uuid
from collections import Counter
from collections.abc import Iterable, KeysView
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..config import Config
from ..report import listed
from .delimited import LAYOUT, read_cells
from .parquet import is_parquet, read_columns
from .types import UUID_TYPES, type_name

MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null")
_UNNAMED = re.compile(r"|Unnamed: \d+")  # the second is the first, once pandas has read it


def _tidy(cells: Any) -> Any:
    """Without surrounding spaces, and without the quotes that a space hid from the parser."""
    if pc.any(pc.ends_with(cells, '"')).as_py():
        cells = pc.replace_substring_regex(cells, r'^ +"(.*)"$', r"\1")
    return pc.utf8_trim_whitespace(cells)


def _is_blank(cells: Any) -> Any:
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))


class Table:
    """Cells of a text file stay text until they are asked for. Rows count as in a spreadsheet.

    A DataFrame reads as its Parquet file would. Without a header, the columns are "1", "2", ...

    Attributes:
        unnamed: The columns that had no name, such as a saved index: "unnamed_1" and so on.
        rows: The number of each row in the file.
    """

    def __init__(self, path: Path | pd.DataFrame, config: Config, role: str) -> None:
        if not isinstance(path, (Path, pd.DataFrame)):
            raise TypeError(f"{role} must be a path or a DataFrame, got {type(path).__name__}")
        self.path = path if isinstance(path, Path) else Path(f"the DataFrame of {role}")
        self.layout, self.is_text, self.sep = config, not is_parquet(path), ""
        self.has_header_line = self.is_text and role not in config.no_header
        self.rows: pd.Index
        if self.is_text:
            cells, first_row, self.sep = read_cells(self.path, config, role)
            columns = self._read_text(cells, first_row)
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

    @property
    def columns(self) -> KeysView[str]:
        return self._cells.keys()

    def spell_as(self, names: Iterable[str]) -> None:
        """Gives each of these names to the one column that has it in another letter case."""
        spellings = Counter(column.casefold() for column in self._cells)
        new = {name.casefold(): name for name in sorted(names) if spellings[name.casefold()] == 1}
        self._cells = {new.get(old.casefold(), old): cells for old, cells in self._cells.items()}

    def _read_text(self, cells: pa.Table, first_row: int) -> list[tuple[str, Any]]:
        self.rows = pd.RangeIndex(first_row, first_row + len(cells))
        if pc.any(_is_blank(cells.column(0))).as_py():
            filled = pc.invert(reduce(pc.and_, map(_is_blank, cells.columns))).to_numpy()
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
        return part

    def cells(self, column: str) -> pa.ChunkedArray:
        """As they are stored."""
        if column not in self._cells:
            hint = f". {LAYOUT}" if self.has_header_line else ""
            raise ValueError(
                f"{self.path} has no column {column!r}, only {listed(self.columns)}{hint}"
            )
        return self._cells[column]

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
            cells = pa.chunked_array([[own and str(uuid.UUID(bytes=own)) for own in stored]], "str")
        elif pa.types.is_floating(cells.type):  # whole ones get all their digits, if they have them
            numbers = np.nan_to_num(np.asarray(cells))
            is_exact = abs(numbers) <= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
            if is_exact.all() and not (numbers % 1).any():
                cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
        try:
            text = cells.cast(pa.string()).fill_null("")
        except pa.ArrowException as error:
            raise ValueError(
                f"{self.path}: the column {column!r} holds {cells.type}, not numbers or text; "
                "list it after --ignore"
            ) from error
        return _tidy(text) if self.is_text else text

    def strings(self, column: str, most: int | None = None) -> pa.ChunkedArray:
        return self._as_text(column, self.cells(column)[:most])

    def text(self, column: str) -> "pd.Series[str]":
        return pd.Series(pd.arrays.ArrowStringArray(self.strings(column)), self.rows)

    def present(self, column: str) -> "pd.Series[str]":
        """The text, with a null for each missing value."""
        layout, text = self.layout, self.text(column)
        kept = {word.lower() for word in layout.not_missing}
        missing = text.str.lower().isin({*MISSING_WORDS, *map(str.lower, layout.missing)} - kept)
        if layout.missing_numbers:
            numbers = pd.to_numeric(text.str.replace(layout.decimal or ".", "."), errors="coerce")
            missing |= numbers.isin(layout.missing_numbers)
        return text.mask(missing) if missing.any() else text  # without a copy

    def factorised(self, column: str) -> tuple[np.ndarray, pa.ChunkedArray]:
        """Each row's code, and each code's text. That is tidied last, so two codes may share it."""
        if (cells := self.cells(column)).type in UUID_TYPES:
            cells = cells.cast(pa.binary(16))
        elif not (self.is_text or pa.types.is_integer(cells.type)):
            cells = self.strings(column)
        coded = cells.dictionary_encode(null_encoding="encode").chunks
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in coded])
        return codes, self._as_text(column, pa.chunked_array([coded[-1].dictionary]))

    def type_name(self, column: str, texts: pa.Array) -> str:
        """The type to give these cells of a column back in."""
        return type_name(None if self.is_text else self.cells(column).type, texts)
