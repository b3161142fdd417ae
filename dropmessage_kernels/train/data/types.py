"""Ids and labels are compared as text, and given back in the type that they came with."""

import uuid
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

UUID_TYPES = (pa.uuid(), pa.binary(16))
_SPELLINGS = {  # only those that the type writes in the same way
    "int64": r"0|-?[1-9]\d{0,17}|[1-8]\d{18}",
    "double": r"-?(0|[1-9]\d{0,14})\.0|-?(0|[1-9]\d{0,9})\.\d{0,3}[1-9]",
    "bool": "True|False",
}


def type_name(stored: pa.DataType | None, texts: Any) -> str:
    """Of a stored type, or without one, of what these texts spell."""
    if stored is None:
        for name, spelling in _SPELLINGS.items():
            parts = (texts[:10].drop_null(), texts)  # a few texts rule most types out
            if all(
                pc.all(pc.match_substring_regex(p, f"^({spelling})$"), min_count=0).as_py()
                for p in parts
            ):
                return name
        return "string"
    stored = stored.value_type if pa.types.is_dictionary(stored) else stored
    is_number = pa.types.is_integer(stored) or pa.types.is_floating(stored) or stored == pa.bool_()
    return str(stored) if is_number else "uuid" if stored in UUID_TYPES else "string"


def typed(texts: Any, name: str) -> Any:
    """An array for pandas."""
    if name == "uuid":
        return pd.array([text and uuid.UUID(text) for text in texts.to_pylist()], object)
    values = texts.cast(pa.type_for_alias(name))
    if values.null_count and name not in ("string", "double", "float"):  # NumPy would make floats
        return pd.Series(pd.arrays.ArrowExtensionArray(values)).convert_dtypes().array
    return values.to_pandas().array
