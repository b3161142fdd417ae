"""Where a text file's table starts, what separates its cells, and the usual names of columns."""

import itertools
import re

from ..config import Config

SEPARATORS = (",", ";", "\t", "|")
_USUAL = {"source": "source|src|from", "target": "target|dst|to", "id": "id|node"}
_ROW = re.compile(rb'((?:"[^"]*"|[^\r\n])*)(?:\r\n|\r|\n|\Z)')
_MOST_ROWS = 30


def is_called(column: str, what: str, loosely: bool = False) -> bool:
    """Whether a name says "source", "target" or "id", and unless `loosely`, no more than that.

    Example:
        >>> is_called("FromNodeId", "source"), is_called("From Bank", "source")
        (True, False)
    """
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
    names = ["".join(words), *words * loosely]
    return any(re.fullmatch(f"({_USUAL[what]})(node)?(id)?", name) for name in names)


def as_pattern(sep: str) -> str:
    return r"\s+" if sep == " " else sep if "\\" in sep else re.escape(sep)


def _holds_names(cells: list[str], config: Config, role: str) -> bool:
    folded = {cell.casefold() for cell in cells}
    if role == "edges":
        return all(
            name.casefold() in folded if name else any(is_called(cell, end) for cell in cells)
            for end, name in (("source", config.source), ("target", config.target))
        )
    has_label = role == ("nodes" if config.labels is None else "labels") and any(cells[1:])
    names = (config.id, config.label_id, config.feature_id, config.label if has_label else None)
    return any(name.casefold() in folded for name in names if name)


def _fit(rows: list[str], sep: str, config: Config, role: str) -> tuple[tuple[int, ...], int]:
    """How well a separator splits the rows, and the place of the header under it."""
    try:
        between = re.compile(as_pattern(sep))
    except re.error as error:
        raise ValueError(f"--sep {sep} is no pattern: {error}") from error
    rows = [re.sub(r'"([^"]*)"', lambda quoted: between.sub("_", quoted[1]), row) for row in rows]
    split = [[cell.strip() for cell in between.split(row.strip(" "))] for row in rows]
    named = [place for place, cells in enumerate(split) if _holds_names(cells, config, role)]
    wide = [place for place, cells in enumerate(split) if any(cells[1:])]
    if not (headers := named or wide):
        return (0, 0, 1), 0
    width = len(split[headers[0]])
    return (bool(named), sum(len(cells) == width for cells in split), width), headers[0]


def find_table(content: bytes, config: Config, role: str, name: str) -> tuple[str, int, int, int]:
    """The separator, at least the number of columns, and the rows and bytes above the header.

    The header is the first row that holds the label, the id or the ends, else the first with a
    second cell. Of the separators that split it so, the one that fits the most rows is taken.
    """
    rows = list(itertools.islice(_ROW.finditer(content), _MOST_ROWS))
    given = "\t" if config.sep == r"\t" else config.sep
    texts = [row[1].decode() for row in rows]
    fits = {sep: _fit(texts, sep, config, role) for sep in ([given] if given else SEPARATORS)}
    best = max(fit for fit, _ in fits.values())
    sep, *others = (sep for sep, (fit, _) in fits.items() if fit == best)
    if others and best[-1] > 1:
        raise ValueError(f"{name}: {sep!r} or {others[0]!r} could separate its cells; pass --sep")
    above = 0 if role in config.no_header else fits[sep][1]
    return sep, texts[above].count(sep) + 1, above, rows[above].start()
