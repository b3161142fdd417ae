"""A text file's rows and cells, from pyarrow's CSV parser."""

import codecs
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ..config import Config
from ..report import listed, note
from .header import as_pattern, find_table

LAYOUT = "The table needs one row as its header, and --sep sets the separator"
_STRAY_QUOTE = "Close it, or pass --quotes text to read quotes as ordinary characters"
# zipfile raises RuntimeError for a password, and for a method that it lacks.
_BROKEN = (OSError, EOFError, ValueError, RuntimeError)
_BROKEN_ARCHIVE = (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error)


def _unpacked(path: Path, file: BinaryIO) -> bytes:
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


def _parse_unevenly(path: Path, content: bytes, sep: str, quoted: bool) -> pa.Table:
    """pandas is slower than pyarrow, but fills short rows, and takes any separator."""
    sep = as_pattern(sep) if sep == " " or len(sep) > 1 else sep
    how: dict[str, Any] = {"header": None, "dtype": str, "na_filter": False}
    is_simple = sep == r"\s+" or len(sep.encode()) == 1
    how |= {"engine": "c" if is_simple else "python", "quoting": 0 if quoted else 3}
    try:
        cells = pd.read_csv(io.BytesIO(content), sep=sep, skip_blank_lines=False, **how).fillna("")
    except ValueError as error:
        remedy = f"{LAYOUT}. A quote may be open. {_STRAY_QUOTE}" if quoted else LAYOUT
        raise ValueError(f"{path} is not a table: {str(error).strip()}. {remedy}") from error
    if quoted and not is_simple:  # that engine leaves them in
        cells = cells.replace(r'^"(.*)"$', r"\1", regex=True)
    return pa.table({str(name): pa.array(cells[name], pa.string()) for name in cells})


def _parse(path: Path, content: bytes, sep: str, quoted: bool, width: int) -> pa.Table:
    if sep == " " or len(sep.encode()) > 1:
        return _parse_unevenly(path, content, sep, quoted)
    as_text = {f"f{place}": pa.string() for place in range(width)}
    try:
        return csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(block_size=1 << 24, autogenerate_column_names=True),
            csv.ParseOptions(
                delimiter=sep,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(column_types=as_text, check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        cells = _parse_unevenly(path, content, sep, quoted)
        note(f"{path}: rows that end early are filled with empty cells ({error})")
        return cells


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


def read_cells(path: Path, config: Config, role: str) -> tuple[pa.Table, int, str]:
    """All rows as text, empty ones too, the number of the first in the file, and the separator."""
    content = _utf8(path, config.encoding)
    remark = f"|{re.escape(config.comment)}[^\r\n]*" if config.comment else ""
    blank = re.match(f"(?:(?:[ \t,;]*{remark})(?:\r\n|\r|\n))*".encode(), content)
    assert blank is not None
    if not (content := content[blank.end() :]):
        raise ValueError(f"{path} is empty")
    sep, width, above, start = find_table(content, config, role, str(path))
    content, first_row = content[start:], len(blank[0].splitlines()) + above + 1
    if above:
        note(f"{path}: the header is row {first_row}, and what stands above it is skipped")
    if not content.endswith((b"\n", b"\r")):  # pyarrow takes no single row without a line end
        content += b"\n"
    quoted = config.quotes != "text" and b'"' in content
    cells = _parse(path, content, sep, quoted, width)
    may_swallow = quoted and config.quotes != "enclose" and len(sep) == 1
    if may_swallow and content.count(b"\n") + content.count(b"\r") > len(cells):
        _refuse_swallowed_rows(path, cells, sep, first_row)
    return cells, first_row, sep
