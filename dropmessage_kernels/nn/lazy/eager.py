"""The session of an eager call: applies the rules to placeholders, or else gathers them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .placeholders import Node, Placeholder, placeholders, stand_in
from .recipe import Recipe, recipe_of
from .rules import RULES
from .session import Ends, Session

_METADATA = frozenset((
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point",
    "is_complex", "__len__", "__hash__", "shape", "ndim", "dtype", "device", "layout", "itemsize",
    "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_sparse_csr", "is_nested",
))  # fmt: skip
_REACHES_MEMORY = frozenset((  # besides the names that end in one underscore
    "__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__",
    "__ifloordiv__", "__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__",
    "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage",
))  # fmt: skip
_WANTS_GRADIENT = frozenset(("register_hook", "retain_grad", "grad", "backward"))
_FLAT = frozenset((Tensor, torch.nn.Parameter, torch.Size, type(None), bool, int, float, str))
_ESCAPED = "it hands a gathered value to an autograd.Function, a checkpoint or compiled code"


def _autograd_context() -> tuple[Any, ...]:
    """Differs inside an autograd.Function's forward, and inside a checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._is_fwd_grad_enabled(), hooks, torch.is_inference_mode_enabled()


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


class Eager(Session):
    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self._device = ends.edge_index.device.type
        self._modes, self._context = self._read_modes(), _autograd_context()
        self._nodes: list[Node] = []
        self._replayed: set[Node] = set()

    def _read_modes(self) -> tuple[bool, torch.dtype | None]:
        casts = self._device in ("cpu", "cuda") and torch.is_autocast_enabled(self._device)
        return torch.is_grad_enabled(), torch.get_autocast_dtype(self._device) if casts else None

    def _add(self, recipe: Recipe, func: Any, args: Any, kwargs: Any) -> Placeholder:
        self._nodes.append(Node(self.ends, recipe, func, args, kwargs))
        return stand_in(self._nodes[-1])

    def lift(self, nodes: Tensor, end: str, node_dim: int) -> Tensor:
        ends = self.ends

        def select(rows: Tensor) -> Tensor:
            return rows.index_select(node_dim, getattr(ends, end))

        return self._add(recipe_of(nodes, end, node_dim), select, (nodes,), {})

    def node(self, value: Any) -> Node | None:
        """That of a placeholder of this session which is still lazy."""
        if type(value) is not Placeholder or not value.node.is_lazy:
            return None
        value.node.check_unchanged()
        return value.node if value.node.ends is self.ends else None

    def shape_after(self, view: Any, recipe: Recipe, args: Any, kwargs: Any) -> tuple[int, ...]:
        with torch._C._DisableTorchDispatch():
            probe = torch.empty(recipe.shape(self.edges), dtype=torch.bool, device="meta")
            return tuple(view(probe, *args, **kwargs).shape)

    def note_dot(self, recipe: Recipe) -> None:
        self.avoided += self.edges * recipe.width * recipe.dtype.itemsize

    def kept(self) -> list[Node]:
        """The lazy values that someone refers to."""
        return [node for node in self._nodes if node.is_lazy and node.placeholder() is not None]

    def gather_family(self, nodes: list[Node], reason: str) -> list[Tensor]:
        """Makes these real, with every kept value that shares an ancestor with them."""
        family = set().union(*[node.ancestry() for node in nodes])
        wanted, others = list(nodes), self.kept()
        while related := [node for node in others if node.ancestry() & family]:
            family.update(*[node.ancestry() for node in related])
            wanted, others = wanted + related, [node for node in others if node not in related]
        self._replayed |= family
        self.gathered += [(node.recipe.width, reason) for node in family]

        done: dict[Node, Tensor] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._C.DisableTorchFunction())
            if self._modes != self._read_modes():
                grad, dtype = self._modes
                stack.enter_context(torch.set_grad_enabled(grad))
                stack.enter_context(torch.autocast(self._device, dtype, dtype is not None))
            return [node.replay(done) for node in wanted][: len(nodes)]

    def finish(self) -> None:
        """Gathers the values that the layer has kept, and notes those that were filled."""
        if kept := self.kept():
            self.gather_family(kept, "it keeps a gathered value")
        filled = [node for node in self._nodes if not node.is_lazy and node not in self._replayed]
        self.gathered += [(node.recipe.width, _ESCAPED) for node in filled]

    def _force(self, values: list[Any], reason: str) -> None:
        inside = _autograd_context() != self._context
        nodes = [node for node in map(self.node, values) if node is not None and not inside]
        if nodes:
            self.gather_family(nodes, reason)
        for value in placeholders(values):
            value.fill()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        if name in _METADATA:
            return func(*args, **kwargs)

        kinds = {*map(type, args), *map(type, kwargs.values())}
        if Placeholder in kinds and name in RULES:
            result = self._apply(name, func, args, kwargs)
            if result is not None:
                return result
        if not kinds <= _FLAT and (values := list(placeholders((args, kwargs)))):
            if name in _WANTS_GRADIENT and any(value.node.is_bypassed for value in values):
                raise RuntimeError(
                    f"{name} comes after a fused product has used this gathered value, so it would "
                    "miss a part of the gradient; call retain_grad() on the value before using it"
                )
            self._force(values, f"it calls {name} on gathered values")
        writes = (name[-1:] == "_" and name[-2:] != "__") or name in _REACHES_MEMORY
        if writes or kwargs.get("inplace") or "out" in kwargs:
            self._before_write(kwargs.get("out", args[0] if args else kwargs.get("input")), name)
        return func(*args, **kwargs)

    def _before_write(self, written: Any, name: str) -> None:
        tensors = written if isinstance(written, (tuple, list)) else (written,)
        memory = {_memory(tensor) for tensor in tensors if isinstance(tensor, Tensor)}
        stale = [
            n.placeholder() for n in self.kept() if not memory.isdisjoint(map(_memory, n.reads))
        ]
        if stale:
            self._force(stale, f"it calls {name} on what they are gathered from")

    def _apply(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if self._read_modes() != self._modes or _autograd_context() != self._context:
            return None
        nodes = [self.node(value) or value for value in args]
        if Placeholder in map(type, nodes) or (kwargs and list(placeholders(kwargs))):
            return None
        recipes = [value.recipe if type(value) is Node else value for value in nodes]
        result = RULES[name](self, func, *recipes, **kwargs)
        if isinstance(result, Recipe):
            return args[0] if result is recipes[0] else self._add(result, func, nodes, kwargs)
        if result is not None and name == "sum":
            for node in nodes[0].ancestry():
                node.is_bypassed = True
        return result
