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
    """Rewrites the text between `<!-- NAME -->` and `<!-- end -->`, or else appends the table."""
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for name, table in tables.items():
        place = re.compile(rf"<!-- {re.escape(name)} -->\n.*?<!-- end -->", re.DOTALL)
        filled = f"<!-- {name} -->\n{table}\n<!-- end -->"
        text, count = place.subn(filled.replace("\\", r"\\"), text)
        text += "" if count else f"\n## {name}\n\n{filled}\n"
    page.write_text(text, encoding="utf-8")
