"""The operations that a program of edges is made of. Row e of a result depends on row e alone."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

REDUCTIONS = ("sum", "mean", "prod", "amax", "amin", "logsumexp", "std", "var", "norm")
VIEWS = ("reshape", "index", "permute", "expand", "detach")
"""Their results share memory with their first argument."""


def _index(x: Tensor, entries: list[Any]) -> Tensor:
    """A list among the entries stands for a slice."""
    return x[tuple([slice(*entry) if isinstance(entry, list) else entry for entry in entries])]


def _look_up(index: Tensor, table: Tensor) -> Tensor:
    """table[index], with a gradient that needs no atomics."""
    rows = F.embedding(index.where(index >= 0, index + len(table)), table.flatten(1))
    return rows.view(*index.shape, *table.shape[1:])


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """On a CPU, torch's batched product of a row and a small matrix takes twice as long."""
    is_small = a.dim() == b.dim() == 3 and a.shape[1] == 1 and a.shape[2] == b.shape[1] <= 32
    if is_small and a.is_cpu and a.dtype == b.dtype == torch.float32:
        return a @ b if torch.is_autocast_enabled("cpu") else (a.mT * b).sum(1, keepdim=True)
    return a @ b


def _normalise(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(bias, x - mean, scale).to(x.dtype)


def at_path(path: str) -> Callable[..., Tensor]:
    """One of torch's functions, as "torch.special.expit"."""
    found: Any = torch
    for name in path.split(".")[1:]:
        found = getattr(found, name)
    return found


class _Operations(dict[str, Callable[..., Tensor]]):
    """A pointwise function of torch's goes by its path."""

    def __missing__(self, path: str) -> Callable[..., Tensor]:
        if not path.startswith("torch."):
            raise KeyError(path)
        return at_path(path)


NAMED: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    **{name: getattr(torch, name) for name in (*REDUCTIONS, "exp", "clone", "detach")},
    **{name: getattr(torch, name) for name in ("softmax", "log_softmax", "cumsum", "prelu")},
    **{name: getattr(torch, name) for name in ("einsum", "repeat_interleave")},
    **{name: getattr(F, name) for name in ("relu", "leaky_relu", "linear", "layer_norm")},
    **{name: getattr(F, name) for name in ("batch_norm", "normalize", "glu", "cosine_similarity")},
    "rms_norm": F.rms_norm,
    "cross": torch.linalg.cross,
    "vector_norm": torch.linalg.vector_norm,
    "cast": lambda x, dtype: x.to(dtype),
    "reshape": lambda x, columns: x.reshape(x.shape[0], *columns),
    "expand": lambda x, columns: x.expand(-1, *columns),
    "repeat": lambda x, counts: x.repeat(1, *counts),
    "permute": lambda x, order: x.permute(order),
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "index": _index,
    "matmul": _matmul,
    "look_up": _look_up,
    "normalise": _normalise,
}
OPERATIONS = _Operations(NAMED)
