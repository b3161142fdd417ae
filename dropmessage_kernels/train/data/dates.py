"""The formats that a date or a duration could have, and its value under one of them."""

import itertools
import re

import numpy as np
import pandas as pd

ISO, SPAN = "ISO8601", "span"
UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}  # the formats of a typed duration's count
_SPAN = r"-?\d+ days?|(-?\d+ days?,? )?[-+]?\d+:\d\d(:\d\d(\.\d+)?)?"
_CLOCK = r"(?<!\d)\d\d?:\d\d(:\d\d)?(\.\d+)?( ?)([AP]M)?( ?(?:UTC|GMT)? ?)(Z|[-+][\d:]+)?$"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_FIELDS = {"%d": r"\d\d?", "%m": r"\d\d?", "%b": _MONTH, "%B": rf"{_MONTH}\w*"}
_FIELDS |= {"%y": r"\d\d", "%Y": r"\d{4}"}
_ORDERS = "d[mbB][yY]|[mbB]d[yY]|[yY][mbB]d|[mbB]Y|[bB][yd]|[yYd][bB]"  # so 18-25 is no date
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC").as_unit("us")


def formats(cell: str, kind: str) -> list[str]:
    """Those that have this cell's shape.

    Example:
        >>> formats("Jan-24", "dates"), formats("9:30 PM", "durations")
        (['%b-%d', '%b-%y', '%B-%d', '%B-%y'], ['%I:%M %p'])
    """
    date, time = cell, ""
    if clock := re.search(_CLOCK, cell):
        seconds, fraction, space, half, zone, offset = clock.groups("")
        time = f"{'%I' if half else '%H'}:%M{seconds and ':%S'}{fraction and '.%f'}"
        date, time = cell[: clock.start()], f"{time}{space}{half and '%p'}{zone}{offset and '%z'}"
    if kind == "durations":
        return [SPAN] if re.fullmatch(_SPAN, cell) else [time] * (not date)
    if re.match(r"\d{4}\D", cell) and np.isfinite(parsed(pd.Series([cell]), kind, ISO)[0]):
        return [ISO]
    parts = re.split(r"(\d+|[A-Za-z]{2,})", date.replace("%", "%%"), maxsplit=3)
    fitting = [[f for f in _FIELDS if re.fullmatch(_FIELDS[f], part)] for part in parts[1::2]]
    return [
        "".join(map(str.__add__, parts[::2], [*fields, time]))
        for fields in itertools.product(*fitting)
        if re.fullmatch(_ORDERS, "".join(fields)[1::2])
    ]


def parsed(texts: pd.Series, kind: str, form: str) -> np.ndarray:
    """Days since 1970, or a duration's seconds. NaN where it does not fit. No zone means UTC."""
    if form in UNITS:
        return texts.astype(float).to_numpy() / UNITS[form]
    if form == SPAN:
        texts = texts.where(texts.str.fullmatch(_SPAN))
        texts = texts.mask(texts.str.count(":") == 1, texts + ":00")
        return pd.to_timedelta(texts, errors="coerce").dt.total_seconds().to_numpy()
    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True, cache=False)
    seconds = (dates.dt.as_unit("us") - _EPOCH).dt.total_seconds().to_numpy()
    return seconds / 86_400 if kind == "dates" else seconds % 86_400
