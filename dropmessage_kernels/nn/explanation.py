"""explain: how each layer of a model sends its messages on given inputs, and what it keeps."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from ..lazy.session import name_of
from ..torch_internals import memory_of, saved_by, tree_leaves
from .context import Sent, setting
from .dropping import Dropping

_WAYS = ("kernel", "tiles", "built")
_GATHERS = ("__getitem__", "index_select", "gather")
_SCATTERS = ("scatter_add", "scatter_reduce", "index_add", "index_reduce", "scatter_max")


class LayerReport(NamedTuple):
    name: str
    layer: str  # the class
    fused: bool  # it built no message matrix
    reason: str | None  # why it is no kernel
    bytes_avoided: int  # of edges x columns matrices that the forward pass did not build
    way: str | None  # "kernel", "tiles" or "built"; None if it sent nothing
    bytes_kept: int  # for backward, beyond its inputs and parameters


class Report(tuple[LayerReport, ...]):
    """One `LayerReport` for each message-passing layer. It prints as a table.

    Attributes:
        by_hand: For each module that gathers or scatters along edges outside any layer, the names
            of those functions.
    """

    by_hand: dict[str, list[str]]

    def __repr__(self) -> str:
        rows = [("name", "layer", "way", "bytes kept", "bytes avoided", "reason")]
        for row in self:
            sizes = f"{row.bytes_kept:,}", f"{row.bytes_avoided:,}"
            rows.append((_label(row.name), row.layer, row.way or "-", *sizes, row.reason or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [
            f"{_label(name)} calls {' and '.join(functions)} along edges, outside any layer. That "
            "drops nothing, and builds a matrix; dm.map_messages does it without one."
            for name, functions in self.by_hand.items()
        ]
        return "\n".join(lines)


def _label(name: str) -> str:
    return (name if name.isprintable() else repr(name)) or "(the model)"


def _is_layer(module: torch.nn.Module) -> bool:
    return isinstance(module, (MessagePassing, Dropping))


@contextlib.contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Puts back the generators, the buffers, and the attributes in which modules keep results."""
    modules = [m for m in model.modules() if any(map(_is_layer, m.modules()))]
    states = [(module, dict(vars(module))) for module in modules]
    buffers = [(b, b.clone()) for b in model.buffers() if not torch.nn.parameter.is_lazy(b)]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for module, state in states:
            vars(module).clear()
            vars(module).update(state)
        for buffer, saved in buffers:
            buffer.data.copy_(saved)


def _kept(layer: torch.nn.Module, given: Any, out: Any) -> list[Tensor]:
    """What autograd holds between a layer's inputs and its outputs."""
    inputs = [
        t
        for t in (*tree_leaves(given), *layer.state_dict(keep_vars=True).values())
        if isinstance(t, Tensor)
    ]
    seen = {tensor.grad_fn for tensor in inputs} | {None}
    kept: dict[int | None, Tensor] = {}
    waiting: list[Any] = [
        tensor.grad_fn for tensor in tree_leaves(out) if isinstance(tensor, Tensor)
    ]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            kept |= {memory_of(tensor): tensor for tensor in saved_by(node)}
            waiting += [earlier for earlier, _ in node.next_functions]
    own = {None, *map(memory_of, inputs)}
    return [tensor for memory, tensor in kept.items() if memory not in own]


class _Observer(TorchFunctionMode):
    """Knows which module is running, and sees the gathers and scatters outside the layers."""

    def __init__(self, names: dict[torch.nn.Module, str]) -> None:
        super().__init__()
        self.names, self.running = names, [next(iter(names))]
        self.kept: dict[torch.nn.Module, list[tuple[torch.Size, int]]] = {}  # shapes and bytes
        self.edges: set[int] = set()  # the lengths of indices that are known to be edges'
        self.by_hand: dict[str, list[str]] = {}
        self._gathered: dict[tuple[str, int], str] = {}

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        self.running.append(module)

    def leave(self, module: torch.nn.Module, args: Any, kwargs: Any, out: Any) -> None:
        if _is_layer(module):
            kept = _kept(module, (args, kwargs), out)
            self.kept.setdefault(module, []).extend(
                (t.shape, t.untyped_storage().nbytes()) for t in kept
            )
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **kwargs or {}), name_of(func).strip("_")
        if any(map(_is_layer, self.running)) or not isinstance(out, Tensor):
            return out
        indices = [
            t
            for t in tree_leaves(args)
            if isinstance(t, Tensor) and t.dim() and t.dtype in (torch.int32, torch.int64)
        ]
        self.edges |= {t.shape[1] for t in indices if t.dim() == 2 and t.shape[0] == 2}
        if indices and out.is_floating_point() and out.dim() > 1:
            key = (self.names[self.running[-1]], indices[0].shape[0])
            found = ["indexing" if name == "getitem" else name]
            if name_of(func) in _GATHERS:
                self._gathered[key] = found[0]
                found *= key[1] in self.edges
            elif name in _SCATTERS and key in self._gathered:
                found.insert(0, self._gathered[key])
            else:
                found *= name in _SCATTERS and key[1] in self.edges
            if found:
                self.by_hand[key[0]] = list(dict.fromkeys(self.by_hand.get(key[0], []) + found))
        return out


def _summarise(name: str, layer: torch.nn.Module, log: list[Sent], kept: Any) -> LayerReport:
    own = [sent for sent in log if sent.layer is layer]
    worst = max(
        own, key=lambda sent: (_WAYS.index(sent.way), "keeps" in str(sent.reason)), default=None
    )
    way, reason = (None, None) if worst is None else (worst.way, worst.reason)
    if worst is None:
        reason = "it sent no messages" if isinstance(layer, Dropping) else "it is not converted"
    sizes = {
        (sent.edges, sent.row_bytes)
        for sent in own
        if sent.row_bytes and sent.edges not in sent.nodes
    }
    is_wide = any(s[:1] == (e,) and size >= e * row for s, size in kept for e, row in sizes)
    if is_wide and way != "built" and "keeps" not in str(reason):
        way, reason = "built", "its forward builds an edges x columns tensor before it propagates"
    avoided = sum(sent.edges * sent.row_bytes for sent in own) * (way != "built")
    kind, fused = type(layer).__name__, way in ("kernel", "tiles")
    return LayerReport(name, kind, fused, reason, avoided, way, sum(size for _, size in kept))


def explain(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Report:
    """Runs a converted model's forward pass once, and reports on each layer.

    The model's parameters, buffers and caches, and the random generators, stay as they were. A
    graph so small that a layer would build it as one tile is treated as a large one.

    Example:
        >>> from dropmessage_kernels import convert
        >>> from torch_geometric.nn import LGConv
        >>> model = convert(LGConv(), 0.2, verbose=False)
        >>> explain(model, torch.ones(3, 16), torch.tensor([[0, 1], [1, 2]]))
        name         layer   way     bytes kept  bytes avoided  reason
        (the model)  LGConv  kernel  0           128
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    names = {module: name for name, module in model.named_modules()}
    log: list[Sent] = []
    observer, layers = _Observer(names), [module for module in names if _is_layer(module)]
    # A hook on a part of a layer would change the way that the layer takes.
    inner = {part for layer in layers for part in layer.modules() if not _is_layer(part)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_unchanged(model))
        for module in names.keys() - inner:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(observer.enter))
                stack.enter_context(module.register_forward_hook(observer.leave, with_kwargs=True))
        with setting("log", log), torch.compiler.set_stance("force_eager"), observer:
            model(*inputs, **keywords)
    kept = observer.kept
    report = Report(_summarise(names[layer], layer, log, kept.get(layer, [])) for layer in layers)
    report.by_hand = observer.by_hand
    return report
