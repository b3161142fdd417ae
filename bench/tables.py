"""Markdown tables, and pages with places for them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def from_dicts(rows: Sequence[Mapping[str, object]]) -> str:
    header = list(dict.fromkeys(name for row in rows for name in row))
    return markdown(header, [[row.get(name, "") for name in header] for row in rows])


def fill_page(page: Path, tables: Mapping[str, str]) -> None:
    """Rewrites the text between `<!-- NAME -->` and `<!-- end -->`. A new page gets every table."""
    blank = "".join(f"## {name}\n\n<!-- {name} -->\n<!-- end -->\n\n" for name in tables)
    text = page.read_text(encoding="utf-8") if page.exists() else blank
    for name, table in tables.items():
        place = re.compile(rf"<!-- {re.escape(name)} -->\n.*?<!-- end -->", re.DOTALL)
        filled = f"<!-- {name} -->\n{table}\n<!-- end -->"
        text = place.sub(filled.replace("\\", r"\\"), text)
    page.write_text(text, encoding="utf-8")
