"""A text file's rows and cells, from pyarrow's CSV parser."""

import codecs
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ..config import Layout
from ..report import listed, note

LAYOUT = "The first line must be the header, with no title above it, and --sep sets the separator"
_FIRST_ROW = re.compile(rb'(?:"[^"]*"|[^\r\n])*')
_STRAY_QUOTE = "Close it, or pass --quotes text to read quotes as ordinary characters"
# zipfile raises RuntimeError for a password, and for a method that it lacks.
_BROKEN = (OSError, EOFError, ValueError, RuntimeError)
_BROKEN_ARCHIVE = (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error)


def _unpacked(path: Path, file: Any) -> bytes:
    if not (ending := re.search(r"\.(zip|tgz|tar(\.\w+)?)$", path.name.lower())):
        return (lzma.open(file) if path.suffix == ".xz" else pa.input_stream(path)).read()
    kind = "zip" if ending[1] == "zip" else "tar"
    archive = fsspec.filesystem(kind, fo=file, skip_instance_cache=True)
    # macOS adds a hidden file for each one that it packs.
    names = [name for name in archive.find("") if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it must hold one file, but holds {listed(names) or 'none'}")
    return archive.cat_file(names[0])


def _utf8(path: Path, encoding: str) -> bytes:
    with path.open("rb") as file:
        try:
            content = _unpacked(path, file) if file.seekable() else file.read()
        except (*_BROKEN, *_BROKEN_ARCHIVE) as error:
            raise ValueError(f"{path} cannot be unpacked: {error}") from error
    try:
        if codecs.lookup(encoding).name == "utf-8" and content.isascii():
            return content
        return content.decode(encoding).removeprefix("\ufeff").encode()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not {encoding} text; set --encoding ({error})") from error


def _parse_by_pattern(path: Path, content: bytes, sep: str, quoted: bool) -> pa.Table:
    """pyarrow takes only separators of one byte."""
    sep = r"\s+" if sep == " " else sep if "\\" in sep else re.escape(sep)
    how: dict[str, Any] = {"header": None, "dtype": str, "na_filter": False}
    how |= {"engine": "c" if sep == r"\s+" else "python", "quoting": 0 if quoted else 3}
    try:
        cells = pd.read_csv(io.BytesIO(content), sep=sep, skip_blank_lines=False, **how).fillna("")
    except (ValueError, re.error) as error:
        raise ValueError(f"{path} is not a table: {error}. {LAYOUT}") from error
    if quoted and how["engine"] == "python":  # which leaves them in
        cells = cells.replace(r'^"(.*)"$', r"\1", regex=True)
    return pa.table({str(name): pa.array(cells[name], pa.string()) for name in cells})


def _parse(content: Any, width: int, sep: str, quoted: bool, odd_rows: list[Any]) -> pa.Table:
    """Rows with another number of cells than the first go to `odd_rows`."""

    def set_aside(row: Any) -> str:
        odd_rows.append(row)
        return "skip" if row.actual_columns < row.expected_columns else "error"

    return csv.read_csv(
        pa.BufferReader(content),
        # pyarrow knows the number of a row only when it reads on one thread.
        csv.ReadOptions(use_threads=False, block_size=1 << 24, autogenerate_column_names=True),
        csv.ParseOptions(
            delimiter=sep,
            quote_char='"' if quoted else False,
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(
            column_types={f"f{i}": pa.string() for i in range(width)}, check_utf8=False
        ),
    )


def _with_short_rows(path: Path, cells: pa.Table, short: list[Any], sep: str, quoted: bool) -> Any:
    """Puts back the rows that end early, filled up with empty cells."""
    width, unclosed = cells.num_columns, list[Any]()
    lines = [sep * (width - 1), *(row.text + sep * (width - row.actual_columns) for row in short)]
    filled = _parse(("\n".join(lines) + "\n").encode(), width, sep, quoted, unclosed)[1:]
    if unclosed:
        raise ValueError(f"{path}: a quote is still open at the end of the file. {_STRAY_QUOTE}")
    if written := [row.text for row in short if row.text.strip(sep + " \t")]:
        note(
            f"{path}: {len(written):,} row(s) have fewer than {width} cells, and the rest count "
            f"as empty; the first is {written[0][:60]!r}"
        )
    is_short = np.zeros(len(cells) + len(short), bool)
    is_short[[row.number - 1 for row in short]] = True
    place = np.where(is_short, len(cells) + is_short.cumsum(), (~is_short).cumsum()) - 1
    return pa.concat_tables([cells, filled]).take(place)


def _refuse_swallowed_rows(path: Path, cells: pa.Table, sep: str, first_row: int) -> None:
    """Two stray quotes make one valid cell of all between them. Its lines have a row's shape."""
    cell = rf"[^\r\n]*\x{{{ord(sep):x}}}"
    for before, column in enumerate(cells.columns):
        after = cells.num_columns - 1 - before
        # RE2 repeats at most 1,000 times.
        opening, closing = (f"(?:{cell}){{{min(count, 1000)}}}" for count in (after, before))
        swallowed = pc.match_substring_regex(column, rf"^{opening}[^\r\n]*[\r\n]+{closing}")
        if (place := pc.index(swallowed, True).as_py()) >= 0:
            raise ValueError(
                f"{path}, row {first_row + place}: a quote opens a cell that takes in the next "
                f"rows, {column[place].as_py()[:60]!r}. {_STRAY_QUOTE}, or --quotes enclose if "
                "this is one cell"
            )


def read_cells(path: Path, layout: Layout) -> tuple[pa.Table, int]:
    """All rows as text, empty ones too, and the number of the first, as in a spreadsheet."""
    sep, quotes, comment = layout.sep, layout.quotes, layout.comment
    content = _utf8(path, layout.encoding)
    quoted = quotes != "text" and b'"' in content
    sep = "\t" if sep == r"\t" or (sep is None and ".tsv" in path.name.lower()) else sep or ","
    remark = f"|{re.escape(comment)}[^\r\n]*" if comment else ""
    lines_above = re.match(f"(?:(?:[ \t,;]*{remark})(?:\r\n|\r|\n))*".encode(), content)
    assert lines_above is not None
    first_row, content = len(lines_above[0].splitlines()) + 1, content[lines_above.end() :]
    if not content:
        raise ValueError(f"{path} is empty")
    if sep == " " or len(sep.encode()) > 1:
        return _parse_by_pattern(path, content, sep, quoted), first_row
    if not content.endswith((b"\n", b"\r")):  # pyarrow takes no single row without a line end
        content += b"\n"

    first_line: Any = _FIRST_ROW.match(content)
    odd_rows: list[Any] = []
    try:
        cells = _parse(content, first_line[0].count(sep.encode()) + 1, sep, quoted, odd_rows)
    except pa.ArrowInvalid as error:
        remedy = f"{LAYOUT}. A quote may be open: {_STRAY_QUOTE.lower()}" if quoted else LAYOUT
        if not odd_rows or (row := odd_rows[-1]).actual_columns < row.expected_columns:
            raise ValueError(f"{path} is not a table: {error}. {remedy}") from error
        raise ValueError(
            f"{path}, row {first_row + row.number - 1} has {row.actual_columns} cells, but row "
            f"{first_row} has {row.expected_columns}: {row.text[:60]!r}. {remedy}"
        ) from error
    if odd_rows:
        cells = _with_short_rows(path, cells, odd_rows, sep, quoted)
    if quoted and quotes != "enclose" and content.count(b"\n") + content.count(b"\r") > len(cells):
        _refuse_swallowed_rows(path, cells, sep, first_row)
    return cells, first_row
