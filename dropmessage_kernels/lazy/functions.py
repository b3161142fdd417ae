"""The one table of torch's functions, keyed by the function objects: what each does to rows.

Every mode of ours asks it. Someone else's function is unknown, whatever it is called.
"""

import enum
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_internals as internals
from ..ops.rowwise import at_path

Rule = Callable[..., object]
R = TypeVar("R", bound=Rule)


class Role(enum.Enum):
    OTHER = enum.auto()
    METADATA = enum.auto()  # it reads no element
    CREATES = enum.auto()  # it takes at most a shape, a dtype and a device from its arguments
    ADAPTS = enum.auto()  # so does this, from all but the first
    GATHERS = enum.auto()
    SCATTERS = enum.auto()  # it reduces rows by an index
    PLACES = enum.auto()  # it moves rows by an index
    REGROUPS = enum.auto()  # it may merge or split the axis of the edges
    RESIZES = enum.auto()  # it may take some rows, or append more
    EXPOSES = enum.auto()  # it hands out a tensor's memory
    DIFFERENTIATES = enum.auto()


class Function(NamedTuple):
    name: str  # in torch, Tensor or F, or as "linalg.norm"; of the function that does not write
    role: Role = Role.OTHER
    writes: bool = False  # to its first argument
    inplace_at: int | None = None  # the place of its parameter `inplace`
    path: str | None = None  # from torch to the function that does not write

    def pure(self, *args: object, **kwargs: object) -> Tensor:
        """Calls that one. A field could hold no function, since Dynamo cannot guard it there."""
        assert self.path is not None
        return at_path(self.path)(*args, **kwargs)


class Use(NamedTuple):
    """One call of a function."""

    function: Function
    func: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def argument(self, place: int, *names: str, default: object = None) -> object:
        if place < len(self.args):
            return self.args[place]
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return default

    def writes(self) -> bool:
        place = self.function.inplace_at
        return self.function.writes or (place is not None and bool(self.argument(place, "inplace")))

    def run(self) -> object:
        return self.func(*self.args, **self.kwargs)


UNKNOWN = Function("a function that is not torch's")
WRITING_OP = Function("an op that writes to its arguments", Role.EXPOSES)
_NAMESPACES = {  # a path: what stands there, and the prefix of its functions' names
    "torch.Tensor": ((Tensor, internals.TENSOR_METHODS), ""),
    "torch": ((torch, internals.FUNCTIONS), ""),  # PyG, for one, replaces torch.index_select
    "torch.nn.functional": ((F,), ""),
    "torch.nn.init": ((torch.nn.init,), "init."),
    "torch.autograd": ((torch.autograd,), "autograd."),
    "torch.fft": ((torch.fft,), "fft."),
    "torch.linalg": ((torch.linalg,), "linalg."),
    "torch.sparse": ((torch.sparse,), "sparse."),
    "torch.special": ((torch.special,), "special."),
}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_AUGMENTED = {f"__i{name}__": f"__{name}__" for name in (*_OPERATORS, "lshift", "rshift")}
_TORCH_SCATTER = [
    *[f"scatter_{how}" for how in ("mul", "min", "max")],
    *[f"segment_{how}_{by}" for how in ("sum", "mean", "min", "max") for by in ("coo", "csr")],
]
_ROLES = {
    Role.METADATA: (
        "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point",
        "is_complex", "__len__", "__hash__", "shape", "ndim", "dtype", "device", "layout",
        "itemsize", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_sparse_csr",
        "is_nested",
    ),
    Role.CREATES: (
        "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "empty_like", "zeros_like",
        "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
    ),
    Role.ADAPTS: (
        "to", "type", "type_as", "expand_as", "view_as", "reshape_as", "long", "int", "contiguous",
        "clone", "repeat",
    ),
    Role.GATHERS: ("__getitem__", "index_select", "gather", "embedding", "take_along_dim"),
    Role.SCATTERS: (
        "scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_put",
        "segment_reduce", "_segment_reduce", *[f"torch_scatter::{name}" for name in _TORCH_SCATTER],
    ),
    Role.PLACES: ("__setitem__", "index_copy", "masked_scatter", "sparse_coo_tensor"),
    Role.REGROUPS: ("view", "reshape", "unflatten", "mm", "matmul", "spmm", "sparse.mm"),
    Role.RESIZES: (
        "cat", "concat", "concatenate", "narrow", "split", "split_with_sizes", "chunk", "unbind",
        "masked_select", "repeat_interleave",
    ),
    Role.EXPOSES: ("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"),
    Role.DIFFERENTIATES: (
        "register_hook", "retain_grad", "backward", "autograd.grad", "autograd.backward",
    ),
}  # fmt: skip
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}


def _inplace_at(func: object) -> int | None:
    code = func.__code__ if inspect.isfunction(func) else None
    parameters = () if code is None else code.co_varnames[: code.co_argcount]
    return parameters.index("inplace") if "inplace" in parameters else None


def _is_torchs(func: object) -> bool:
    """A wrapper can copy `__module__`, but not the globals."""
    return not inspect.isfunction(func) or func.__globals__["__name__"].split(".")[0] == "torch"


def _entries(path: str, space: object, prefix: str) -> Iterator[tuple[object, Function]]:
    for own in dir(space):
        member = inspect.getattr_static(space, own, None)
        member = member.__func__ if isinstance(member, staticmethod) else member
        if inspect.isdatadescriptor(member):
            descriptor: Any = member
            yield descriptor.__get__, Function(own, _ROLE_OF.get(own, Role.OTHER))
            yield descriptor.__set__, Function(own, Role.OTHER, True)
        elif inspect.isroutine(member) and _is_torchs(member):
            # torch ends the name of a function that works in place with an underscore.
            name = _AUGMENTED.get(own, own if own.endswith("__") else own.removesuffix("_"))
            writes, pure = name != own or own == "__setitem__", getattr(space, name, None)
            role = _ROLE_OF.get(prefix + name, Role.OTHER)
            role = Role.OTHER if writes and role is Role.METADATA else role
            where = f"{path}.{name}" if callable(pure) else None
            yield member, Function(prefix + name, role, writes, _inplace_at(member), where)


_TABLE: dict[object, Function] = {}
_SPELLINGS: dict[str, list[object]] = {}
RULES: dict[str, Rule] = {}  # by the name that the table gives a function; see rules.py
for _path, (_spaces, _prefix) in _NAMESPACES.items():
    for _func, _function in (e for space in _spaces for e in _entries(_path, space, _prefix)):
        _TABLE.setdefault(_func, _function)
        _SPELLINGS.setdefault(_function.name, []).append(_func)


def rule(*names: str) -> Callable[[R], R]:
    """Makes a function the rule for what torch, Tensor and F have under these names."""

    def register(function: R) -> R:
        for name in names:
            for func in _SPELLINGS[name]:
                _TABLE[func] = _TABLE[func]._replace(name=name)
            RULES[name] = function
        return function

    return register


def _describe(func: object) -> Function:
    if (known := _TABLE.get(func)) is not None:
        return known
    if (name := internals.registered_name(func)) is None:
        return UNKNOWN
    if name not in _ROLE_OF and internals.declares_writes(func):
        return WRITING_OP
    return Function(name, _ROLE_OF.get(name, Role.OTHER))


@torch.compiler.assume_constant_result
def _as_constants(func: object) -> tuple[Any, ...]:
    name, role, *others = _describe(func)
    return name, role.name, *others


def describe(func: object) -> Function:
    if not torch.compiler.is_dynamo_compiling():
        return _describe(func)
    name, role, *others = _as_constants(func)  # Dynamo could guard nothing else that this returns
    return Function(name, getattr(Role, role), *others)


_aten = torch.ops.aten
_UNTAGGED = (
    _aten.hardswish, _aten.log_sigmoid_forward, _aten.rsub, _aten.floor_divide, _aten.ones_like,
    _aten.scalar_tensor, _aten.lift_fresh, _aten._to_copy, _aten.detach,
)  # fmt: skip
"""Pointwise functions are made of these too, and torch has not tagged them."""


class _OnlyPointwise(internals.TorchDispatchMode):
    """Stops a function before its first op that is not pointwise."""

    has_computed = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN204
        if torch.Tag.pointwise not in func.tags and func.overloadpacket not in _UNTAGGED:
            raise NotImplementedError(func)
        self.has_computed = True
        return func(*args, **kwargs or {})


Kind = torch.dtype | bool | int | float | str | None
"""Stands for an argument: a tensor by its dtype, and a number by any of its type."""


@functools.lru_cache(1024)
def _is_pointwise(
    path: str, kinds: tuple[Kind, ...], options: tuple[tuple[str, Kind], ...]
) -> bool:
    with internals.without_modes(), internals.without_dispatch_modes():
        args = [torch.ones(2, 3, dtype=k) if isinstance(k, torch.dtype) else k for k in kinds]
        try:
            with _OnlyPointwise() as probe:
                out = at_path(path)(*args, **dict(options))
        except (TypeError, ValueError, IndexError, AttributeError, RuntimeError):
            return False
        is_new = isinstance(out, Tensor) and not any(out.is_set_to(t) for t in tensors_in(args))
        return probe.has_computed and is_new and out.shape == (2, 3)


@torch.compiler.assume_constant_result
def is_pointwise(path: str, kinds: tuple[Kind, ...], options: tuple[tuple[str, Kind], ...]) -> bool:
    """Whether torch tags each op as pointwise that one of its functions runs on such arguments.

    Not if someone has put another function in its place, which a program would call.
    """
    return at_path(path) in _TABLE and _is_pointwise(path, kinds, options)


def tensors_in(values: object) -> list[Tensor]:
    """Those in nested tuples, lists and dicts."""
    if isinstance(values, Tensor):
        return [values]
    found: list[Tensor] = []
    if isinstance(values, (tuple, list, dict)):
        for entry in values.values() if isinstance(values, dict) else values:
            if isinstance(entry, Tensor):
                found.append(entry)
            elif isinstance(entry, (tuple, list, dict)):
                found += tensors_in(entry)
    return found


def tensors_behind(value: object, depth: int = 6) -> list[Tensor]:
    """Also those in the attributes of objects, such as a batch. A module is no such object."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or value is None or isinstance(value, (int, float, str, type, torch.nn.Module)):
        return []
    if isinstance(value, (tuple, list, dict)):
        entries = list(value.values() if isinstance(value, dict) else value)
    else:
        entries = (
            [] if torch.compiler.is_compiling() else [*getattr(value, "__dict__", {}).values()]
        )
    return [tensor for entry in entries for tensor in tensors_behind(entry, depth - 1)]


_LIBRARIES = {
    **dict.fromkeys(("torch", "torch_scatter", __name__.partition(".")[0]), ("",)),
    "torch_geometric": ("utils/", "nn/aggr/", "nn/dense/", "nn/conv/message_passing.py"),
}


@torch.compiler.assume_constant_result
def library_folders() -> tuple[str, ...]:
    """A line in one of these is not the model's own."""
    folders = []
    for name, parts in _LIBRARIES.items():
        for part in parts if sys.modules.get(name) else ():
            folders.append(os.path.join(sys.modules[name].__path__[0], *part.split("/")))
    return tuple(folders)
