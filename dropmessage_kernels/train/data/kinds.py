"""A column's kind, and its cells as numbers.

A column has one form, which is its marks or its date format, and that form must fit all its cells.
"""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..migrations import readers
from . import dates
from .table import Table

MAX_ONE_HOT = 16
_WANTED = {
    "numbers": "a finite number",
    "dates": "a date like the others",
    "durations": "a duration",
}
_OTHERWISE = "--missing, or list the column after --categorical or --ignore"
_REMEDIES = {
    "numbers": f"pass --decimal, --thousands or {_OTHERWISE}",
    "dates": f"pass --date-format (such as %d/%m/%Y) or {_OTHERWISE}",
    "durations": f"write it like 2 days 10:30:00, pass {_OTHERWISE}",
}
_MARKS = (".", ",", ".,", ",.", ". ", ", ", ".'")  # of decimals, and then of thousands
_SIGN = r"(?:[-+\x{2212}<>~ %()\p{Sc}]|USD|EUR|GBP|CHF)*"
_GROUPED = r"\d{1,3}(?:[,' \xa0\x{202f}]\d{2,3})+(?:[.,]\d*)?|\d{1,3}(?:\.\d{3}){1,2}(?:,\d*)?"
_AMOUNT = rf"^{_SIGN}(?:{_GROUPED}|\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?{_SIGN}"
_CELLS_AT_ONCE = 1 << 20  # pandas makes an object of each


def _stored(table: Table, column: str) -> tuple[str, str] | None:
    """The kind that a typed column has, and the form of its text."""
    kind, types = table.cells(column).type, pa.types
    if types.is_date(kind) or types.is_timestamp(kind):
        return "dates", dates.ISO
    if types.is_duration(kind) or types.is_time(kind):
        return "durations", kind.unit if types.is_duration(kind) else dates.SPAN
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
    return ("numbers", ".") if is_number else None


def _plain_numbers(table: Table, column: str) -> np.ndarray | None:
    """If every cell is a number as it stands, which is quick to find."""
    cells, layout = table.cells(column), table.layout
    if _stored(table, column) == ("numbers", "."):
        numbers = cells.cast(pa.float64(), safe=False).to_numpy()
        if layout.missing:
            numbers = np.where(table.present(column).isna(), np.nan, numbers)
        return None if np.isinf(numbers).any() else numbers
    has_options = layout.decimal == "," or layout.thousands or layout.missing or layout.reader == 1
    may_group = table.sep == ";" and layout.decimal is None
    if not table.is_text or has_options:
        return None
    if may_group and pc.any(pc.match_substring_regex(cells, r"^-?[1-9]\d*\.\d{3}$")).as_py():
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        cells[:100].cast(pa.float64())  # a cast that fails is slow
        numbers = cells.cast(pa.float64()).to_numpy()
        return numbers if np.isfinite(numbers).all() else None
    return None


def _parsed(texts: pd.Series, kind: str, form: str) -> np.ndarray:
    """Not finite where the form does not fit."""
    values = np.empty(len(texts))
    for start in range(0, len(texts), _CELLS_AT_ONCE):
        codes, distinct = pd.factorize(texts.iloc[start : start + _CELLS_AT_ONCE])
        own = pd.Series(distinct)
        parsed = _numbers(own, form) if kind == "numbers" else dates.parsed(own, kind, form)
        values[start : start + len(codes)] = np.r_[parsed, np.nan][codes]
    return values


def _numbers(texts: pd.Series, form: str) -> np.ndarray:
    if thousands := form[1:]:
        texts = texts.str.replace("[\xa0\u202f]", " ", regex=True)
        groups = rf"[-+]?[1-9]\d?\d?([{thousands}]\d\d\d?)*[{thousands}]\d\d\d([{form[0]}]\d*)?"
        texts = texts.mask(texts.str.fullmatch(groups), texts.str.replace(thousands, ""))
    if form[0] == ",":
        texts = texts.str.replace(".", "?").str.replace(",", ".")
    texts = texts.str.lower().replace({"true": "1", "false": "0"})
    return pd.to_numeric(texts, errors="coerce").to_numpy("float64", na_value=np.nan)


def _marks(table: Table, texts: pd.Series) -> list[str]:
    """Those that the options allow. A lone point is a decimal one, unless semicolons separate."""
    decimal, thousands = table.layout.decimal, table.layout.thousands
    if thousands:
        return [mark + thousands for mark in decimal or ".," if mark != thousands]
    in_doubt = "[,' \xa0\u202f]" + r"|\." * (table.sep == ";" or decimal == ",")
    marks = [mark for mark in _MARKS if decimal in (None, mark[0])]
    return marks if texts.str.contains(in_doubt).any() else marks[:1]


def _formats(texts: pd.Series, kind: str, *given: str | None) -> list[str]:
    """A given one if it fits any cell, and else those that some cells' shapes suggest."""
    for form in filter(None, given if kind == "dates" else ()):
        if np.isfinite(dates.parsed(texts, kind, form)).any():
            return [form]
    return sorted({form for cell in _spread(texts, 5) for form in dates.formats(cell, kind)})


def _spread(texts: pd.Series, most: int) -> pd.Series:
    return texts.iloc[:: len(texts) // most + 1]


def _sample(texts: pd.Series) -> pd.Series:
    return _spread(_spread(texts, 100_000).drop_duplicates(), 1000)


def kind_of(table: Table, column: str) -> str:
    """What half of its different cells are: "numbers", "dates", "durations" or "categories"."""
    if table.layout.reader < 3:
        return readers.kind_of(table.present(column).dropna(), table.layout)
    given, stored = table.layout.date_format, _stored(table, column)
    if stored and stored[0] != "numbers":
        return stored[0]
    if not given and _plain_numbers(table, column) is not None:
        return "numbers"
    texts = _sample(table.present(column).dropna())
    if given and 2 * np.isfinite(dates.parsed(texts, "dates", given)).sum() > len(texts):
        return "dates"
    unit = "(?: [a-z]{1,3}| [A-Z]{1,3})?" * (len(texts) > MAX_ONE_HOT)
    amounts = pc.match_substring_regex(pa.array(texts, pa.string()), f"{_AMOUNT}{unit}$")
    if 2 * np.count_nonzero(amounts) >= len(texts):
        return "numbers"
    for kind in ("dates", "durations"):
        fits = [np.isfinite(dates.parsed(texts, kind, form)) for form in _formats(texts, kind)]
        if 2 * np.any(fits, axis=0).sum() >= len(texts):
            return kind
    return "categories"


def _forms(table: Table, column: str, texts: pd.Series, kind: str, saved: str | None) -> list[str]:
    """Those that fit a sample of the texts best."""
    layout, stored, sample = table.layout, _stored(table, column), _sample(texts)
    if layout.reader < 3:
        return [readers.form_of(texts, kind, layout)]
    if stored and (stored[0], kind) != ("numbers", "dates"):  # 20240131 may be a date
        return [stored[1]] * (stored[0] == kind)
    if kind == "numbers":
        forms = _marks(table, texts)
    else:
        forms = _formats(sample, kind, layout.date_format, saved)
    fits = {form: np.isfinite(_parsed(sample, kind, form)).sum() for form in forms}
    return [form for form in forms if fits[form] == max(fits.values())]


def read(table: Table, column: str, kind: str, saved: str | None = None) -> tuple[str, np.ndarray]:
    """The form, and float64 values with NaN for missing ones. `saved` is training's form."""
    if kind == "numbers" and (numbers := _plain_numbers(table, column)) is not None:
        return ".", numbers
    is_set = (texts := table.present(column)).notna().to_numpy()

    def refuse_any(wrong: np.ndarray, why: str) -> None:
        if (wrong & is_set).any():
            table.refuse(column, wrong & is_set, f"{why}; {_REMEDIES[kind]}")

    forms = _forms(table, column, texts.dropna(), kind, saved)
    readings = {form: _parsed(texts, kind, form) for form in forms}
    readings = readings or {"": np.full(len(texts), np.nan)}
    form = max(readings, key=lambda form: np.isfinite(readings[form]).sum())
    refuse_any(~np.isfinite(values := readings[form]), f"is not {_WANTED[kind]}")
    for other, its in readings.items():
        if np.array_equal(np.isfinite(its), np.isfinite(values)):
            refuse_any(its != values, f"can be read with {form!r} or with {other!r}")
    if "%Y" not in form and ("%d" in form) != ("%y" in form):
        is_given = form in (table.layout.date_format, saved)
        refuse_any(np.isfinite(values) & (not is_given), "could hold a day or a year")
    if kind == "numbers":  # also under marks that were not given
        values = np.where(np.isin(values, table.layout.missing_numbers), np.nan, values)
    return form, values


def shown(value: float, kind: str) -> str:
    if kind == "dates":
        return str(np.datetime64(round(value * 86_400), "s")).removesuffix("T00:00:00")
    return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"
