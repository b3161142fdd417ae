"""explain: which layers of a model are fused on given inputs, and why the others are not."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch_geometric.nn import MessagePassing

from .context import Sending, context
from .dropping import Dropping


class LayerReport(NamedTuple):
    name: str
    layer: str  # the class
    fused: bool
    reason: str | None  # what forced a gather
    bytes_avoided: int  # of edges x columns matrices that the forward pass did not build


class Report(tuple[LayerReport, ...]):
    """One `LayerReport` for each message-passing layer. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("name", "layer", "fused", "bytes avoided", "reason")]
        for name, layer, fused, reason, avoided in self:
            cells = (name or "(the model)", layer, "yes" if fused else "no", f"{avoided:,}")
            rows.append(tuple(map(_printable, (*cells, reason or ""))))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


@contextlib.contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Puts back the generators, the buffers, and the attributes in which layers keep caches."""
    states = [(module, dict(module.__dict__)) for module in model.modules()]
    buffers = [(b, b.clone()) for b in model.buffers() if not torch.nn.parameter.is_lazy(b)]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            yield
    finally:
        for module, state in states:
            if isinstance(module, (MessagePassing, Dropping)):
                module.__dict__.clear()
                module.__dict__.update(state)
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.data.copy_(saved)


def _summarise(name: str, layer: torch.nn.Module, log: list[Sending]) -> LayerReport:
    own = [sending for sending in log if sending.layer is layer]
    reason = next((sending.reason for sending in own if sending.reason), None)
    if not own:
        reason = "it sent no messages" if isinstance(layer, Dropping) else "it is not converted"
    avoided = sum(sending.avoided for sending in own)
    return LayerReport(name, type(layer).__name__, reason is None, reason, avoided)


def explain(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Report:
    """Runs a converted model's forward pass once, and reports on each layer.

    The model's parameters, buffers and caches, and the random generators, stay as they were.

    Example:
        >>> from dropmessage_kernels import convert
        >>> from torch_geometric.nn import LGConv
        >>> model = convert(LGConv(), 0.2, verbose=False)
        >>> explain(model, torch.ones(3, 16), torch.tensor([[0, 1], [1, 2]]))
        name         layer   fused  bytes avoided  reason
        (the model)  LGConv  yes    128
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    log: list[Sending] = []
    outer, context.log = context.log, log
    try:
        with _unchanged(model), torch.compiler.set_stance("force_eager"):
            model(*inputs, **keywords)
    finally:
        context.log = outer
    modules = model.named_modules()
    layers = [named for named in modules if isinstance(named[1], (MessagePassing, Dropping))]
    return Report(_summarise(name, layer, log) for name, layer in layers)
