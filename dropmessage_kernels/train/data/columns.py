"""Which columns are the ids and the ends of edges. One is taken only if no other would fit."""

import pyarrow as pa
import pyarrow.compute as pc

from ..config import Config
from ..report import listed
from .delimited import LAYOUT
from .header import is_called
from .spelling import as_ids
from .table import Table

_EDGES_LOOKED_AT = 1000


def _cells(table: Table, column: str, most: int | None = None) -> pa.Array:
    """The different ones. None for lists and the like, which are no ids."""
    try:
        return pc.unique(as_ids(table.strings(column, most), table.layout))
    except ValueError:
        return pa.array([], pa.string())


def _possible_ends(edges: Table, config: Config) -> dict[str, pa.Array]:
    """Each with its first cells. A saved index is none, nor is a column with another use."""
    firsts = {column: _cells(edges, column, _EDGES_LOOKED_AT) for column in edges.columns}
    if len(edges.columns) - len(edges.unnamed) >= 2:
        rows = min(len(edges), _EDGES_LOOKED_AT)
        firsts = {c: own for c, own in firsts.items() if c not in edges.unnamed or len(own) < rows}
    used = (config.weight_column, config.edge_time_column, *config.edge_features)
    return {column: own for column, own in firsts.items() if column not in used}


def _are_among(cells: pa.Array, ids: pa.Array, config: Config) -> bool:
    """Allowing for the unknown ids that are reported, or skipped, later."""
    found = pc.sum(pc.is_in(ids, cells), min_count=0).as_py()
    return found > 0 and (config.skip_unknown or 2 * found >= len(cells))


def id_column(table: Table, option: str, edges: Table, config: Config) -> str:
    """The only column that is called so, else the only one whose cells the edges name."""
    taken = (*config.node_roles, *config.ignore, *config.categorical)
    columns = [column for column in table.columns if column not in taken]
    if len(called := [column for column in columns if is_called(column, "id")]) == 1:
        return called[0]
    ends, fitting = _possible_ends(edges, config), dict[str, pa.Array]()
    if config.source and config.target:
        ends = {end: _cells(edges, end, _EDGES_LOOKED_AT) for end in (config.source, config.target)}
    for column in sorted(called or columns, key=table.unnamed.__contains__):
        ids = _cells(table, column)
        is_named = sum(_are_among(cells, ids, config) for cells in ends.values()) >= 2
        if is_named and 2 * len(ids) > len(table) and not any(map(ids.equals, fitting.values())):
            fitting[column] = ids
    found = list(fitting) or [column for column in columns if column not in table.unnamed]
    if len(found) != 1 or (len(table.columns) == 1 and not fitting):
        where = f"the node ids could be in the columns {listed(found)}"
        where = where if fitting else f"none of {listed(found)} holds the ids in {edges.path}"
        hint = f". {LAYOUT}" if table.has_header_line and not fitting else ""
        raise ValueError(f"{table.path}: {where}; choose with {option}{hint}")
    return found[0]


def _refuse_edge_as_header(edges: Table, ends: list[str], ids: pa.Array | None) -> None:
    if ids is None:
        ids = pa.chunked_array([chunk for end in ends for chunk in edges.strings(end).chunks])
    names = [end for end in ends if not (is_called(end, "source") or is_called(end, "target"))]
    if all(map(str.isdecimal, ends)) or any(pc.index(ids, name).as_py() >= 0 for name in names):
        raise ValueError(
            f"{edges.path} starts with the edge {ends}, not with a header; pass "
            "--no-header edges, or confirm these column names with --source and --target"
        )


def end_columns(edges: Table, ids: pa.Array | None, config: Config) -> tuple[str, str]:
    """Among the columns that hold ids. Without `ids`, any column may.

    A name such as "From Bank" decides only if no two other columns could be the ends.
    """
    ends = {"source": config.source, "target": config.target}
    if None in ends.values():
        firsts = _possible_ends(edges, config)
        free = [c for c, cells in firsts.items() if ids is None or _are_among(cells, ids, config)]
        free = free if len(free) >= 2 else list(firsts)  # the first unknown id is named later
        for loosely in (False, len(free) < 4 or config.reader < 3):
            for end in ends:
                named = [c for c in free if c not in ends.values() and is_called(c, end, loosely)]
                ends[end] = ends[end] or (named[0] if len(named) == 1 else None)
        open_ends = [end for end, column in ends.items() if column is None]
        free = [column for column in free if column not in ends.values()]
        if open_ends and len(free) != len(open_ends):
            raise ValueError(
                f"{edges.path}: each edge's {' and '.join(open_ends)} could be in the columns "
                f"{listed(free)}; choose with --{' and --'.join(open_ends)}"
            )
        ends |= zip(open_ends, free, strict=False)
        if edges.has_header_line:
            _refuse_edge_as_header(edges, [str(column) for column in ends.values()], ids)
    if ends["source"] == ends["target"]:
        raise ValueError(f"{edges.path}: --source and --target name the same column")
    return str(ends["source"]), str(ends["target"])
