"""Eager lazy values: tensors with a shape and no memory, which become real when they must.

A placeholder turns into the gathered tensor in place, so every reference to it, and every view of
it, behaves from then on as if PyG had gathered at the start.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .recipe import Recipe, recipe_of
from .rules import RULES, VIEWS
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
_FLAT = frozenset((Tensor, torch.nn.Parameter, torch.Size, type(None), bool, int, float, str))


class Escaped(RuntimeError):
    """A placeholder has reached code that the session cannot see. The layer must run again."""


class Placeholder(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    session: "Eager"
    recipe: Recipe
    base: "Placeholder | None"  # what it is a view of
    tensors: list[Tensor]  # that gathering it would read
    versions: list[int]
    memory: list[int | None]
    views: "list[weakref.ref[Placeholder]]"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for value in _placeholders((args, kwargs)):
            value.session.escaped = f"it hands a gathered value to compiled code ({func.__name__})"
        raise Escaped("a lazy message was used outside its layer's `message`")


def _placeholders(values: Any) -> Iterator[Placeholder]:
    for value in values.values() if isinstance(values, dict) else values:
        if type(value) is Placeholder:
            yield value
        elif isinstance(value, (tuple, list, dict)):
            yield from _placeholders(value)


def _autograd_context() -> tuple[Any, ...]:
    """Differs inside an autograd.Function's forward, and inside a checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._is_fwd_grad_enabled(), hooks, torch.is_inference_mode_enabled()


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Eager(Session):
    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self.escaped: str | None = None
        self._grad_enabled, self._context = torch.is_grad_enabled(), _autograd_context()
        self._made: list[weakref.ref[Placeholder]] = []

    def lift(self, nodes: Tensor, end: str, node_dim: int) -> Tensor:
        return self._stand_in(recipe_of(nodes, end, node_dim))

    def _stand_in(self, recipe: Recipe, base: Placeholder | None = None) -> Placeholder:
        tensors = recipe.tensors()
        value: Any = Tensor._make_wrapper_subclass(
            Placeholder,
            recipe.shape(self.edges),
            dtype=recipe.dtype,
            device=tensors[0].device,
            requires_grad=self._grad_enabled and torch._C._any_requires_grad(*tensors),
        )
        value.session, value.recipe, value.base, value.views = self, recipe, base, []
        value.tensors = tensors = [*tensors, self.ends.edge_index]
        value.versions, value.memory = _versions(tensors), list(map(_memory, tensors))
        self._made.append(weakref.ref(value))
        if base is not None:
            base.views.append(self._made[-1])
        return value

    def recipe(self, value: Any) -> Recipe | None:
        if type(value) is not Placeholder or value.session is not self:
            return None
        if _versions(value.tensors) != value.versions:
            raise RuntimeError(
                "compiled code changed a tensor in place before `message` had used its gathered "
                "rows; change a copy instead"
            )
        return value.recipe

    def shape_after(self, view: Any, recipe: Recipe, args: Any, kwargs: Any) -> tuple[int, ...]:
        with torch._C._DisableTorchDispatch():
            probe = torch.empty(recipe.shape(self.edges), dtype=torch.bool, device="meta")
            return tuple(view(probe, *args, **kwargs).shape)

    def note_dot(self, recipe: Recipe) -> None:
        self.avoided += self.edges * recipe.width * recipe.dtype.itemsize

    def _check_context(self) -> None:
        if _autograd_context() != self._context:
            self.escaped = "it hands a gathered value to an autograd.Function or a checkpoint"
            raise Escaped(self.escaped)

    def _make_real(self, value: Placeholder, reason: str) -> None:
        root = value if value.base is None else value.base
        recipe = self.recipe(root)
        assert recipe is not None
        self._check_context()
        self.gathered.append((recipe.width, reason))
        with torch.set_grad_enabled(self._grad_enabled):
            real, views = self.gather(recipe), [view() for view in root.views]
            _become(root, real)
            for view in views:
                if view is not None:
                    _become(view, root.view(view.shape))

    def force(self, value: Any, reason: str) -> None:
        with torch._C.DisableTorchFunction():
            for found in _placeholders((value,)):
                found.session._make_real(found, reason)

    def force_all(self, reason: str, reading: Tensor | None = None) -> None:
        """Gathers each value that is still referred to, or only those computed from `reading`."""
        memory = None if reading is None else _memory(reading)
        for made in self._made:
            value = made()
            if type(value) is Placeholder and (reading is None or memory in value.memory):
                self.force(value, reason)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        if name in _METADATA:
            return func(*args, **kwargs)

        kinds = {*map(type, args), *map(type, kwargs.values())}
        if Placeholder in kinds:
            result = self._apply(name, func, args, kwargs) if name in RULES else None
            if result is not None:
                return result
        if not kinds <= _FLAT:
            self.force((args, kwargs), f"it calls {name} on gathered values")
        writes = (name[-1:] == "_" and name[-2:] != "__") or name in _REACHES_MEMORY
        if writes or kwargs.get("inplace") or "out" in kwargs:
            written = kwargs.get("out", args[0] if args else kwargs.get("input"))
            for tensor in written if isinstance(written, (tuple, list)) else (written,):
                if isinstance(tensor, Tensor):
                    self.force_all(f"it calls {name} on what they are gathered from", tensor)
        return func(*args, **kwargs)

    def _apply(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if torch.is_grad_enabled() != self._grad_enabled or (
            kwargs and list(_placeholders(kwargs))
        ):
            return None
        self._check_context()
        recipes = [self.recipe(value) or value for value in args]
        if Placeholder in map(type, recipes):  # an enclosing layer's
            return None
        result = RULES[name](self, func, *recipes, **kwargs)
        if not isinstance(result, Recipe):
            return result
        if name in VIEWS:
            return self._stand_in(result, args[0] if args[0].base is None else args[0].base)
        return args[0] if result is recipes[0] else self._stand_in(result)


def _become(value: Tensor, real: Tensor) -> None:
    """Takes over `real`'s memory and autograd history, and keeps its own identity."""
    value.__dict__.clear()
    value.__class__, real.__class__ = Tensor, Placeholder
    torch._C._swap_tensor_impl(value, real)
