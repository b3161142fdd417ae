"""explain: how each layer of a model sends its messages on given inputs, and what it keeps."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..lazy import calling
from ..lazy.eager import Eager
from ..lazy.functions import tensors_behind
from ..lazy.mode import Following
from ..lazy.sums import KEPT, Call, Sum
from ..mask import KEEP_ALL
from .by_hand import outside_layers
from .context import Log, setting
from .settings import Settings, is_layer

_WAYS = ("kernel", "generated", "tiles", "built")
_UNSEEN = "its forward builds an edges x columns tensor before it sums"
Kept = list[tuple[torch.Size, int]]  # shapes and bytes


class LayerReport(NamedTuple):
    name: str  # with "#k" for sum k, if the module has several
    layer: str  # the class
    fused: bool  # it built no message matrix
    reason: str | None  # why it is in tiles or built, or that it keeps its messages
    bytes_avoided: int  # of edges x columns matrices that the forward pass did not build
    way: str | None  # "kernel", "generated", "tiles" or "built"; None if it sent nothing
    bytes_kept: int  # by the module for backward, beyond inputs and parameters; in its first row
    line: str = ""  # of the sum, unless it is one of PyG's aggregations


class Report(tuple[LayerReport, ...]):
    """One `LayerReport` for each sum of messages, and each layer without one. It prints as a table.

    Attributes:
        by_hand: For each module that sums messages and is not converted, the lines of those sums.
    """

    by_hand: dict[str, list[str]]

    def __repr__(self) -> str:
        rows = [("name", "layer", "way", "bytes kept", "bytes avoided", "reason")]
        for row in self:
            sizes = f"{row.bytes_kept:,}", f"{row.bytes_avoided:,}"
            notes = [
                note for note in (row.reason, row.line and f"the sum is at {row.line}") if note
            ]
            rows.append((_label(row.name), row.layer, row.way or "-", *sizes, "; ".join(notes)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [
            f"{_label(name)} sums messages outside any layer, at {' and '.join(sums)}. That drops "
            "nothing, and builds a matrix; convert it with by_hand=True."
            for name, sums in self.by_hand.items()
        ]
        return "\n".join(lines)


def _label(name: str) -> str:
    return (name if name.isprintable() else repr(name)) or "(the model)"


@contextlib.contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Puts back the generators, the buffers, and the attributes in which modules keep results."""
    modules = [
        module
        for module in model.modules()
        if any(is_layer(part) or isinstance(part, Settings) for part in module.modules())
    ]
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


def _kept(since: int, inputs: list[Tensor], results: list[Tensor]) -> Kept:
    """What the nodes of autograd hold that were made since then."""
    kept: dict[int | None, Tensor] = {}
    seen, waiting = set(), [tensor.grad_fn for tensor in results]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and internals.number_of(node) >= since:
            seen.add(node)
            kept |= {internals.memory_of(tensor): tensor for tensor in internals.saved_by(node)}
            waiting += [earlier for earlier, _ in node.next_functions]
    own = {None, *map(internals.memory_of, inputs)}
    return [(t.shape, t.untyped_storage().nbytes()) for key, t in kept.items() if key not in own]


class _Observer:
    """Measures what each module keeps, and follows those that are not converted, to find sums."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.kept: dict[torch.nn.Module, Kept] = defaultdict(list)
        self._entered: list[tuple[int, list[Tensor]]] = []
        self.session = Eager()
        self.session.calls.append(Call(model))
        self.session.has_origins = True

    def enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        with internals.without_modes():
            given = tensors_behind([args, kwargs])
            self._entered.append((internals.next_node_number(), given))
            if is_layer(module) or isinstance(module, Settings):
                self.session.pauses.append(module)
                return
            call = Call(module, lambda number, device: KEEP_ALL)
            call.is_by_hand = True
            if self.session.is_listening():
                self.session.meet(given)
                calling.enter(self.session, call, given)

    def leave(self, module: torch.nn.Module, args: Any, kwargs: Any, out: Any) -> None:
        with internals.without_modes():
            since, given = self._entered.pop()
            given += tensors_behind(module.state_dict(keep_vars=True))
            self.kept[module] += _kept(since, given, tensors_behind([out, args, kwargs]))
            if self.session.pauses[-1] is module:
                self.session.pauses.pop()
                self.session.mark_as_summed(out if self.session.is_listening() else None)
            elif self.session.is_listening():
                self.session.calls.pop()


def _holds(found: Sum) -> bool:
    return found.is_kept or found.is_stored


def _summarise(name: str, module: torch.nn.Module, sums: list[Sum], kept: Kept) -> LayerReport:
    """Of all the times that one sum was taken."""
    worst = max(sums, key=lambda found: _WAYS.index(found.way))
    way, reason = worst.way, worst.reason
    if way != "built" and (reason == KEPT or any(map(_holds, sums))):
        reason = reason or KEPT
    elif way != "built" and is_layer(module):
        sizes = {(s.edges, s.row_bytes) for s in sums if s.row_bytes and s.edges not in s.nodes}
        if any(s[:1] == (e,) and size >= e * row for s, size in kept for e, row in sizes):
            way, reason = "built", _UNSEEN
    avoided = sum(s.avoided + s.edges * s.row_bytes * (not _holds(s)) for s in sums)
    kind, fused = type(module).__name__, way != "built"
    return LayerReport(name, kind, fused, reason, avoided * fused, way, 0, sums[0].line)


def _rows(name: str, module: torch.nn.Module, log: Log, kept: Kept) -> list[LayerReport]:
    by_number: dict[int, list[Sum]] = defaultdict(list)
    for found in log.sums:
        if found.owner is module:
            by_number[found.number].append(found)
    rows = [
        _summarise(f"{name}#{number}" if len(by_number) > 1 else name, module, sums, kept)
        for number, sums in sorted(by_number.items())
    ]
    if not rows and is_layer(module):
        reason = "it sent no messages" if isinstance(module, Settings) else "it is not converted"
        rows = [LayerReport(name, type(module).__name__, False, reason, 0, None, 0)]
    if module in log.multiplying:
        rows = [row._replace(bytes_avoided=0) for row in rows]
    return [row._replace(bytes_kept=sum(size for _, size in kept)) for row in rows[:1]] + rows[1:]


def explain(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Report:
    """Runs a converted model's forward pass once, and reports on each sum of messages.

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
    log, observer = Log(), _Observer(model)
    # A hook on a part of a layer would change the way that the layer takes.
    watched = {model, *filter(is_layer, names), *dict(outside_layers(model)).values()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_unchanged(model))
        for module in watched:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(
                    module.register_forward_pre_hook(observer.enter, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(observer.leave, with_kwargs=True))
        stack.enter_context(setting("log", log))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        with Following(observer.session):
            model(*inputs, **keywords)
    report = Report(
        row for m, name in names.items() for row in _rows(name, m, log, observer.kept[m])
    )
    report.by_hand = {}
    for found in observer.session.sums:
        lines = report.by_hand.setdefault(names[found.owner], [])
        lines += [found.line] * (found.line not in lines)
    return report
