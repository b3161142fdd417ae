"""Which columns are the ids and the ends of edges. A guess is made only if no other would fit."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from ..config import Layout
from ..report import listed
from .spelling import as_ids
from .table import LAYOUT, Table

_ID_NAMES = ("id", "node id", "nodeid", "node")
_END_NAMES = {"source": ("source", "src", "from"), "target": ("target", "dst", "to")}


def words(column: str) -> list[str]:
    """
    Example:
        >>> words("FromNodeId"), words("from_node_ID")
        (['from', 'node', 'id'], ['from', 'node', 'id'])
    """
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())


def _called(columns: Sequence[str], usual: Sequence[str]) -> list[str]:
    return [column for column in columns if " ".join(words(column)) in usual]


def _cells(table: Table, column: str) -> Any:
    """No cells for lists and the like, which are no ids."""
    try:
        return as_ids(table.strings(column), table.layout)
    except ValueError:
        return pa.chunked_array([], pa.string())


def _among(cells: Any, ids: Any, layout: Layout) -> bool:
    """Whether cells are ids, allowing for the faults that are reported, or skipped, later."""
    found = len(pc.unique(pc.filter(ids, pc.is_in(ids, cells.combine_chunks()))))
    return found > 0 and (layout.skip_unknown or 2 * found >= len(pc.unique(cells)))


def _refuse(table: Table, what: str, candidates: Sequence[str], options: str) -> NoReturn:
    raise ValueError(
        f"{table.path}: {what} could be in the columns {listed(candidates)}; choose with {options}"
    )


def _end_candidates(edges: Table, layout: Layout) -> list[str]:
    def counts_rows(column: str) -> bool:
        first = _cells(edges.runs([0], 1000), column).to_pylist()
        numbers = [int(cell) for cell in first if cell.isdecimal()]
        return len(numbers) == len(first) == len(set(numbers))

    named = [column for column in edges.columns if column not in edges.unnamed]
    return [
        column
        for column in edges.columns
        if column != layout.weight_column
        and not (column in edges.unnamed and len(named) >= 2 and counts_rows(column))
    ]


def id_column(table: Table, option: str, edges: Table, layout: Layout, taken: Sequence[Any]) -> str:
    """The only column with a usual name, else the only one whose cells the edges name."""
    columns = [column for column in table.columns if column not in taken]
    candidates = _called(columns, _ID_NAMES)
    if len(candidates) != 1:
        sample = edges.sample
        ends = [
            _cells(sample, column)
            for column in _end_candidates(edges, layout)
            if column in (layout.source, layout.target) or not (layout.source and layout.target)
        ]
        fitting: dict[str, Any] = {}
        for column in sorted(candidates or columns, key=lambda column: column in table.unnamed):
            ids = _cells(table, column)
            if (
                sum(_among(cells, ids, layout) for cells in ends) >= min(2, len(ends))
                and 2 * len(pc.unique(ids)) > len(table)
                and not any(ids.equals(other) for other in fitting.values())
            ):
                fitting[column] = ids
        candidates = list(fitting) or candidates or [c for c in columns if c not in table.unnamed]
        if not fitting and (len(candidates) > 1 or len(table.columns) == 1):
            hint = f". {LAYOUT}" if table.has_header_line else ""
            raise ValueError(
                f"{table.path}: none of the columns ({listed(candidates)}) holds the ids in "
                f"{edges.path}; name the ids with {option}{hint}"
            )
    if not candidates:
        raise ValueError(f"{table.path} has no column of ids, only {listed(table.columns)}")
    if len(candidates) > 1:
        _refuse(table, "the node ids", candidates, option)
    return candidates[0]


def _refuse_edge_as_header(edges: Table, ends: Sequence[str], ids: Any) -> None:
    if ids is None:
        ids = pa.chunked_array([chunk for end in ends for chunk in edges.strings(end).chunks])
    names = [end for end in ends if not _called([end], sum(_END_NAMES.values(), ()))]
    if all(map(str.isdecimal, ends)) or any(pc.index(ids, name).as_py() >= 0 for name in names):
        raise ValueError(
            f"{edges.path} starts with the edge {list(ends)}, not with a header; pass "
            "--no-header edges, or confirm these column names with --source and --target"
        )


def end_columns(edges: Table, ids: Any, layout: Layout) -> tuple[str, str]:
    """By name, and else the two columns that hold ids. Without `ids`, any column may."""
    ends = {"source": layout.source, "target": layout.target}
    ends = {end: column and edges.require(column) for end, column in ends.items()}
    if None in ends.values():
        columns, sample = _end_candidates(edges, layout), edges.sample
        fitting = [c for c in columns if ids is None or _among(_cells(sample, c), ids, layout)]
        if len(fitting) < 2:  # so some ends are unknown, and the first will be named
            fitting = columns
        for end, usual in _END_NAMES.items():
            free = [column for column in fitting if column not in ends.values()]
            named = _called(free, usual) or [c for c in free if set(words(c)) & set(usual)]
            if ends[end] is None and len(named) == 1:
                ends[end] = named[0]
        open_ends = [end for end, column in ends.items() if column is None]
        free = [column for column in fitting if column not in ends.values()]
        has_title = edges.has_header_line and set(free) & set(edges.unnamed)
        if open_ends and (len(free) != len(open_ends) or has_title):
            options = " and ".join(f"--{end}" for end in open_ends)
            hint = f". {LAYOUT}" if edges.has_header_line and edges.unnamed else ""
            _refuse(edges, f"each edge's {' and '.join(open_ends)}", free, options + hint)
        ends |= zip(open_ends, free, strict=False)
        if edges.has_header_line:
            _refuse_edge_as_header(edges, [str(column) for column in ends.values()], ids)
    if ends["source"] == ends["target"]:
        raise ValueError(f"{edges.path}: --source and --target name the same column")
    return str(ends["source"]), str(ends["target"])
