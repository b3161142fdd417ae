"""A matrix in memory, in an .npy file, or in an .npz file of `scipy.sparse.save_npz`."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

UNREADABLE = (ValueError, TypeError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)
"""What NumPy and SciPy raise for a file that is not theirs, or is cut short."""


def name_of(source: object, role: str) -> str:
    return str(source) if isinstance(source, Path) else f"the matrix of {role}"


def is_matrix(source: Any) -> bool:
    if isinstance(source, Path):
        return source.suffix.lower() in (".npy", ".npz")
    return isinstance(source, np.ndarray) or scipy.sparse.issparse(source)


def read_matrix(source: Any, name: str) -> Any:
    """As float32, in an array or a CSR matrix."""
    is_file = isinstance(source, Path)
    sparse = source.suffix.lower() == ".npz" if is_file else scipy.sparse.issparse(source)
    try:
        matrix = (scipy.sparse.load_npz if sparse else np.load)(source) if is_file else source
        if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
            raise ValueError(f"it holds {matrix.dtype} of shape {list(matrix.shape)}")
        with np.errstate(over="ignore"):  # the row is named below
            matrix = matrix.astype(np.float32, copy=False)
        if sparse:
            matrix = scipy.sparse.csr_array(matrix)
            matrix.check_format()
    except (*UNREADABLE, AttributeError) as error:
        writer = "scipy.sparse.save_npz" if sparse else "numpy.save"
        raise ValueError(f"{name} is not a matrix of numbers from {writer}: {error}") from error
    if not np.isfinite(matrix.data if sparse else matrix).all():
        row = np.flatnonzero(~np.isfinite(matrix.sum(axis=1, dtype=np.float64)))[0]
        raise ValueError(f"{name} is not finite in row {row}")
    return matrix if sparse else np.ascontiguousarray(matrix)
