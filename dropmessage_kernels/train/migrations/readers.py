"""How releases before 0.3 read a column. Their runs keep these rules, and so their scores."""

import re

import numpy as np
import pandas as pd

from ..config import Layout

_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d?\.\d\d?\.\d{4}"
    r"|(?:\d\d?[ -][A-Z][a-z]{2,8}[ -]|[A-Z][a-z]{2,8} \d\d?, )\d{4})(?:$|[ T]\d)"
)


def kind_of(cells: pd.Series, layout: Layout) -> str:
    if pd.to_numeric(cells.str.replace(str(layout.decimal), "."), errors="coerce").notna().all():
        return "numbers"
    return "dates" if cells.str.match(_DATE).mean() >= 0.5 else "categories"


def form_of(cells: pd.Series, kind: str, layout: Layout) -> str:
    if kind == "numbers":
        return str(layout.decimal)
    if layout.date_format and not cells.str.match(r"\d{4}-").all():
        return layout.date_format
    return "mixed" if cells.str.contains("[A-Za-z]{3}").all() else "ISO8601"


def is_id(column: str, values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    if len(values) < 20 or (values % 1).any():
        return False
    distinct, low, high = len(np.unique(values)), values.min(), values.max()
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
    if (last := set(words[-1:]) & {"id", "uuid", "guid", "key", "idx", "index"}) and distinct > 2:
        return last != {"index"} or distinct == len(values)
    is_long = low >= 1e6 and high < 10 * low and low % 1000 + high % 1000 > 0
    return distinct == len(values) and (high - low < 2 * distinct or is_long)
