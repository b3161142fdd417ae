"""Features in an .npy file, or in an .npz file of `scipy.sparse.save_npz`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..data import SparseRows

UNREADABLE = (ValueError, TypeError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)
"""What NumPy and SciPy raise for a file that is not theirs, or is cut short."""


def read_matrix(path: Path) -> Tensor | SparseRows:
    sparse = path.suffix.lower() == ".npz"
    try:
        matrix = scipy.sparse.load_npz(path) if sparse else np.load(path)
        if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
            raise ValueError(f"it holds {matrix.dtype} of shape {list(matrix.shape)}")
        with np.errstate(over="ignore"):  # the row is named below
            matrix = matrix.astype(np.float32, copy=False)
        if sparse:
            matrix = scipy.sparse.csr_array(matrix)
            matrix.check_format()
    except (*UNREADABLE, AttributeError) as error:
        writer = "scipy.sparse.save_npz" if sparse else "numpy.save"
        raise ValueError(f"{path} is not a matrix of numbers from {writer}: {error}") from error
    if not np.isfinite(matrix.data if sparse else matrix).all():
        row = np.flatnonzero(~np.isfinite(matrix.sum(axis=1, dtype=np.float64)))[0]
        raise ValueError(f"{path} is not finite in row {row}")
    return SparseRows(matrix) if sparse else torch.from_numpy(np.ascontiguousarray(matrix))
