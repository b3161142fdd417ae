"""Which PyG will do: any that has what we need. Its number decides nothing."""

import ast
import functools
import hashlib
import inspect
import sys

import torch
import torch_geometric

from ..lazy.calling import warn
from .pyg_attributes import OF_EVERY_LAYER

_NEEDED = (
    "EdgeIndex", "nn.models.rev_gnn.InvertibleModule._fn_apply", "utils._trim_to_layer.TrimToLayer",
    "nn.MessagePassing._set_jittable_templates",
)  # fmt: skip
_NEEDED_IN_A_LAYER = (
    *OF_EVERY_LAYER, "_check_input", "_collect", "_lift", "_index_select", "_explain",
    "_decomposed_layers", "inspector._cls", "SUPPORTS_FUSED_EDGE_INDEX",
)  # fmt: skip
_MIRRORED = ("forward", "message", "message_and_aggregate", "edge_update", "gcn_norm")
_EARLIER_GAT = "f4acec7f"
_FINGERPRINTS: dict[str, tuple[str, ...]] = {
    "APPNP": ("38725470", "0975ed8e"),
    "GATConv": (_EARLIER_GAT, "2a69d364"),
    "GCN2Conv": ("231a981d",),
    "GCNConv": ("b538af65",),
    "GINConv": ("1062676f",),
    "GraphConv": ("c1290b33",),
    "RGCNConv": ("c7e8c138",),
    "SAGEConv": ("08094ae7",),
}
"""Of the code that our layers mirror, in PyG 2.6 to 2.8."""


def _has(owner: object, path: str) -> bool:
    try:
        functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        return False
    return True


class _Sample(torch_geometric.nn.MessagePassing):
    def _set_jittable_templates(self) -> None:
        """PyG would generate code for it."""


@functools.cache
def check_features() -> None:
    layer = _Sample()
    missing = [path for path in _NEEDED if not _has(torch_geometric, path)]
    missing += [f"MessagePassing.{path}" for path in _NEEDED_IN_A_LAYER if not _has(layer, path)]
    if missing:
        raise ImportError(
            f"torch_geometric {torch_geometric.__version__} lacks {', '.join(missing)}, which "
            "dropmessage-kernels needs; run pip install 'torch-geometric==2.8.*'"
        )


def _functions(stock: type) -> list[ast.FunctionDef]:
    """From its file, so that a patch on the class does not count."""
    body = ast.parse(inspect.getsource(sys.modules[stock.__module__])).body
    for node in list(body):
        body += node.body if isinstance(node, ast.ClassDef) and node.name == stock.__name__ else []
    return [node for node in body if isinstance(node, ast.FunctionDef) and node.name in _MIRRORED]


@functools.cache
def fingerprint(stock: type) -> str:
    """The same for any layout, comments, docstrings and annotations of arguments."""
    words = []
    for function in _functions(stock):
        statements = function.body[ast.get_docstring(function) is not None :]
        for node in (n for part in (*function.args.defaults, *statements) for n in ast.walk(part)):
            leaves = [v for _, v in ast.iter_fields(node) if isinstance(v, (str, int, float))]
            words.append((type(node).__name__, leaves))
        words.append((function.name, [argument.arg for argument in function.args.args]))
    return hashlib.sha256(repr(words).encode()).hexdigest()[:8]


@functools.cache
def _is_mirrored(stock: type) -> bool:
    known = _FINGERPRINTS.get(stock.__name__)
    if known is None or fingerprint(stock) in known:
        return True
    warn(
        f"{stock.__name__} of PyG {torch_geometric.__version__} is not the one that we mirror, so "
        "its own forward runs, which is slower"
    )
    return False


@torch.compiler.assume_constant_result
def is_mirrored(stock: type) -> bool:
    """Whether our class of that name does what this PyG's does."""
    return _is_mirrored(stock)


@torch.compiler.assume_constant_result
def gat_takes_false_for_true() -> bool:
    """Before PyG 2.8, `return_attention_weights=False` returns them."""
    return fingerprint(torch_geometric.nn.GATConv) == _EARLIER_GAT
