"""A Parquet file's or a DataFrame's columns, with those that pandas keeps in its index."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

_PARQUET = re.compile(r"\.(parquet|pq)(\.(gz|gzip|zst|zstd|bz2|lz4|xz|snappy))?$")


def is_parquet(source: Path | pd.DataFrame) -> bool:
    """Also `.parquet.gzip` and the like, whose suffix names the codec inside the file."""
    return not isinstance(source, Path) or bool(_PARQUET.search(source.name.lower()))


def _storable(cells: pd.Series) -> pd.Series:
    """Intervals, and objects of several types, as the text that a CSV file would hold."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        if cells.dtype.kind != "O" or "interval" not in str(pa.array(cells).type):
            return cells
    return cells.astype(object).map(str, na_action="ignore")


def read_columns(source: Path | pd.DataFrame, name: str) -> list[tuple[str, Any]]:
    """Names and cells, the index first. An index without a name has the name ""."""
    try:
        if isinstance(source, Path):
            table = pq.read_table(source)
        else:
            table = pa.Table.from_pandas(source.apply(_storable))
    except FileNotFoundError as error:  # pyarrow's gives the path alone
        raise FileNotFoundError(f"{name} does not exist") from error
    except pa.ArrowException as error:
        raise ValueError(f"{name} cannot be read as a typed table: {error}") from error

    pandas = table.schema.pandas_metadata or {}
    levels = pandas.get("index_columns", [])
    names = {column.get("field_name"): column["name"] for column in pandas.get("columns", [])}
    fields = zip(table.column_names, table.columns, strict=True)
    columns = [(field, cells) for field, cells in fields if field not in levels]
    index = []
    for level in levels:
        if isinstance(level, dict):  # a range, which is stored as its bounds
            numbers = np.arange(level["start"], level["stop"], level["step"])
            label, cells = level["name"], pa.chunked_array([numbers])
        elif level in table.column_names:
            label, cells = names[level], table[level]
        else:
            continue
        # pyarrow keeps these notes through a filter, and set_index(drop=False) repeats a column.
        if len(cells) == len(table) and str(label) not in dict(columns):
            index.append(("" if label is None else str(label), cells))
    return index + columns
