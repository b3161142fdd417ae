"""The steps that row-wise functions become.

A rule takes the session, the function and its arguments, in which steps stand for lazy values. It
returns steps, a real tensor, or None to have the values built. A function without a rule of its own
gets `pointwise`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.rowwise import REDUCTIONS, at_path
from .functions import Function, Kind, is_pointwise, rule
from .origins import NOWHERE, is_same
from .placeholders import Placeholder
from .record import Record, Step

WIDENING = (
    "linear", "matmul", "__matmul__", "mm", "bmm", "einsum", "cat", "concat", "concatenate",
    "stack", "repeat", "repeat_interleave", "layer_norm",
)  # fmt: skip
"""These may make a wide value of real tensors, such as edge features."""
_ARITHMETIC = {  # what the kernels know, in each spelling
    **{name: name for name in ("add", "sub", "mul", "neg", "relu", "leaky_relu")},
    **{f"__{name}__": name for name in ("add", "sub", "mul", "truediv", "neg")},
    **dict.fromkeys(("div", "divide", "true_divide", "__div__"), "truediv"),
    **{"multiply": "mul", "subtract": "sub", "negative": "neg"},
}
_REFLECTED = {f"__r{name}__": name for name in ("add", "sub", "mul", "truediv")}
_REFLECTED |= {"__rdiv__": "truediv", "rsub": "sub"}
_ORDINARY = (Tensor, torch.nn.Parameter, Placeholder)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def is_shared(record: Record, value: Any) -> bool:
    """Whether a step can take it as it is: None, a number, or an ordinary tensor."""
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, _NUMBERS)
    ordinary = type(value) in _ORDINARY or torch.compiler.is_compiling()
    here = value.device == record.device or value.dim() == 0
    return ordinary and here and value.layout == torch.strided and not value.is_complex()


def as_step(record: Record, value: Any, axis: int = 0) -> Step | None:
    """A step, or a real tensor that has a row for each edge."""
    if isinstance(value, Step):
        return value if value.axis == axis else None
    fits = isinstance(value, Tensor) and is_shared(record, value) and value.dim() > axis
    if not (fits and is_same(value.shape[axis], record.edges)):
        return None
    # Tiles would keep a matrix that was built, where the function itself may not.
    return None if record.origin_of(value).is_built else record.leaf(value, axis)


def _first(record: Record, value: Any) -> Step | None:
    return value if isinstance(value, Step) else as_step(record, value)


def _rank(value: Any) -> int:
    if isinstance(value, Step):
        return len(value.columns) + 1
    return value.dim() if isinstance(value, Tensor) else 0


def _column_axis(x: Step | None, dim: Any, rank: int = 0) -> int | None:
    """The dimension, if it comes after the edges'. It is then the same with the edges first."""
    if x is None or type(dim) is not int:
        return None
    rank = rank or _rank(x)
    return dim % rank if -rank <= dim < rank and dim % rank > x.axis else None


def _broadcast(record: Record, values: Any) -> list[Any] | None:
    """Each value as a step or as shared, for an operation that broadcasts them together."""
    rank, found = max([_rank(value) for value in values]), []
    axis = next(iter([value.axis for value in values if isinstance(value, Step)]), 0)
    for value in values:
        if isinstance(value, Step):
            if _rank(value) != rank or value.axis != axis:
                return None
        elif not is_shared(record, value):
            return None
        elif _rank(value) > 0:
            value = value[(None,) * (rank - value.dim())] if axis else value
            if value.dim() == rank and value.shape[axis] != 1:
                value = as_step(record, value, axis)
                if value is None:
                    return None
            elif axis:
                value = value.movedim(axis, 0)
        found.append(value)
    return found if any(isinstance(value, Step) for value in found) else None


def _are_constants(options: dict[str, Any]) -> bool:
    return all(isinstance(value, (*_NUMBERS, str)) for value in options.values())


def _kind(value: Any) -> Kind:
    if isinstance(value, (Step, Tensor)):
        return value.dtype
    if isinstance(value, (bool, str)) or value is None:
        return value
    return 1 if isinstance(value, (int, torch.SymInt)) else 0.5


def pointwise(record: Record, function: Function, *args: Any, **options: Any) -> Step | None:
    operands = _broadcast(record, args) if args and _are_constants(options) else None
    if operands is None or function.path is None:
        return None
    kinds = tuple([_kind(value) for value in args])
    named = tuple([(name, _kind(value)) for name, value in options.items()])
    fits = is_pointwise(function.path, kinds, named)
    return record.call(function.path, at_path(function.path), operands, options) if fits else None


@rule(*_ARITHMETIC, *_REFLECTED)
def arithmetic(record: Record, function: Function, *args: Any, **options: Any) -> Step | None:
    op = _REFLECTED.get(function.name) or _ARITHMETIC[function.name]
    if not _are_constants(options) or (options and op != "leaky_relu"):
        return pointwise(record, function, *args, **options)
    operands = _broadcast(record, args[::-1] if function.name in _REFLECTED else args)
    return None if operands is None else record.step(op, *operands, **options)


@rule("detach", "clone")
def _same_values(record: Record, function: Function, x: Any, **options: Any) -> Step | None:
    return record.step(function.name, x) if isinstance(x, Step) and not options else None


@rule("zeros_like", "ones_like", "full_like")
def _like(record: Record, function: Any, x: Any, *args: Any, **options: Any) -> Step | None:
    """It has nothing to do with what `x` comes from."""
    if not isinstance(x, Step) or options.get("requires_grad") or "memory_format" in options:
        return None
    one = function.pure(record.nothing(x.dtype).new_empty([1] * _rank(x)), *args, **options)
    rows = record.leaf(one.expand(*[1] * x.axis, x.count, *[1] * (_rank(x) - x.axis - 1)), x.axis)
    filled = record.step("clone", record.step("expand", rows, list(x.columns)))
    filled.origin, filled.is_narrow = NOWHERE, x.is_narrow
    return filled if one.device == record.device else None


@rule("to", "float", "double", "half", "bfloat16", "type_as", "type")
def _cast(record: Record, function: Any, x: Any, *args: Any, **options: Any) -> Any:
    copies = "copy" in options or sum([isinstance(value, bool) for value in args]) > 1
    others = [record.nothing(value.dtype) if isinstance(value, Step) else value for value in args]
    if not isinstance(x, Step):
        return function.pure(x, *others, **options)
    result = (
        None
        if copies or "memory_format" in options
        else function.pure(x.sample, *others, **options)
    )
    if not isinstance(result, Tensor) or result.device != record.device or result.is_complex():
        return None
    return x if result.dtype == x.dtype else record.step("cast", x, result.dtype)


@rule("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
def _new(record: Record, function: Any, x: Any, *args: Any, **options: Any) -> Tensor | None:
    lazy_arguments = any(isinstance(value, Step) for value in args)
    return None if lazy_arguments else function.pure(record.nothing(x.dtype), *args, **options)


@rule("contiguous")
def _contiguous(record: Record, function: Any, x: Step, **options: Any) -> Step | None:
    source = x
    while source.op in ("reshape", "detach") and source.parents:
        source = source.parents[0]
    return None if options else x if source is source.base() else record.step("clone", x)


def _reshaped(record: Record, x: Step, shape: Any) -> Step | None:
    """To a shape with as many elements, if that keeps each edge's row to itself."""
    axis = x.axis
    if len(shape) <= axis or tuple(shape[:axis]) != x.columns[:axis]:
        return None
    columns = [*shape[:axis], *shape[axis + 1 :]]
    return record.step("reshape", x, columns) if math.prod(columns) == x.width else None


@rule("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze")
def _view(record: Any, function: Any, x: Any, *args: Any, **options: Any) -> Step | None:
    others = [*args, *options.values()]
    if not isinstance(x, Step) or any(isinstance(a, (torch.dtype, Tensor, Step)) for a in others):
        return None
    return _reshaped(record, x, function.pure(record.blank(x), *args, **options).shape)


def _expanded(record: Record, x: Any, shape: Any) -> Any:
    if not isinstance(x, Step):
        return x.expand(shape)
    fits = x.axis == 0 and len(shape) == _rank(x) and (shape[0] == -1 or shape[0] == record.edges)
    return record.step("expand", x, list(shape[1:])) if fits else None


@rule("view_as", "reshape_as", "expand_as")
def _shape_as(record: Record, function: Any, x: Any, other: Any) -> Any:
    shape = other.shape() if isinstance(other, Step) else other.shape
    if function.name == "expand_as":
        return _expanded(record, x, shape)
    if not isinstance(x, Step):
        return x.view(shape) if function.name == "view_as" else x.reshape(shape)
    return _reshaped(record, x, shape) if math.prod(shape) == x.width * record.edges else None


@rule("expand", "repeat", "permute")
def _by_sizes(record: Record, function: Any, x: Any, *sizes: Any, **options: Any) -> Step | None:
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes
    name, x = function.name, as_step(record, x)
    if x is None or options or len(sizes) != _rank(x):
        return None
    if name == "repeat":
        return record.step("repeat", x, list(sizes[1:])) if sizes[0] == 1 else None
    if name == "permute":
        return record.step("permute", x, list(sizes)) if sizes[0] % len(sizes) == 0 else None
    return _expanded(record, x, sizes)


@rule("transpose")
def _transpose(record: Record, function: Any, x: Any, dim0: Any, dim1: Any) -> Step | None:
    x = _first(record, x)
    a, b = _column_axis(x, dim0), _column_axis(x, dim1)
    if a is None or b is None:
        return None
    return record.step("permute", x, [b if i == a else a if i == b else i for i in range(_rank(x))])


def is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and all(
        b is None for b in (entry.start, entry.stop, entry.step)
    )


def _look_up(record: Record, table: Any, index: Any) -> Step | None:
    """table[index], for a lazy index. gathers.py has the others."""
    if not (isinstance(table, Tensor) and is_shared(record, table) and table.is_floating_point()):
        return None
    if (
        not isinstance(index, Step)
        or index.columns
        or index.dtype not in (torch.int32, torch.int64)
    ):
        return None
    is_table = table.dim() > 1 and table.shape[0] < record.edges
    return record.step("look_up", index, table) if is_table else None


@rule("index_select")
def _index_select(record: Record, function: Any, table: Any, dim: Any, index: Any) -> Step | None:
    return _look_up(record, table, index) if dim in (0, -_rank(table)) else None


@rule("__getitem__")
def _getitem(record: Any, function: Any, x: Any, index: Any) -> Step | None:
    if not isinstance(x, Step):
        return _look_up(record, x, index)
    entries = list(index) if isinstance(index, tuple) else [index]
    if all(entry is None or entry is Ellipsis or is_whole(entry) for entry in entries):
        return _reshaped(record, x, function.pure(record.blank(x), index).shape)
    named = len([entry for entry in entries if entry is not None and entry is not Ellipsis])
    listed: list[Any] = []
    for entry in entries:
        bounds = [entry.start, entry.stop, entry.step] if isinstance(entry, slice) else [entry]
        if entry is Ellipsis:
            listed += [[None, None, None]] * (_rank(x) - named)
        elif all(bound is None or type(bound) is int for bound in bounds):
            listed.append(bounds if isinstance(entry, slice) else entry)
        else:
            return None
    keeps_edges = x.axis == 0 and listed[0] == [None, None, None]
    return record.step("index", x, listed) if keeps_edges else None


@rule("chunk", "split", "split_with_sizes", "unbind")
def _split(record: Any, function: Any, x: Any, *args: Any, **options: Any) -> Any:
    unbinds = function.name == "unbind"
    dim = _column_axis(x if isinstance(x, Step) else None, [*args, options.get("dim")][1 - unbinds])
    if dim is None:
        return None
    parts, start, before = [], 0, [[None, None, None]] * dim
    for part in function.pure(record.blank(x), *args, **options):
        size = 1 if unbinds else part.shape[dim]
        parts.append(
            record.step("index", x, [*before, start if unbinds else [start, start + size]])
        )
        start += size
    return tuple(parts)


@rule("cat", "concat", "concatenate", "stack")
def _cat(
    record: Record, function: Any, tensors: Any, dim: Any = 0, axis: Any = None
) -> Step | None:
    edges_at = next(iter([value.axis for value in tensors if isinstance(value, Step)]), 0)
    parts: Any = [as_step(record, value, edges_at) for value in tensors]
    if any(part is None for part in parts):
        return None
    stacks = function.name == "stack"
    dim = _column_axis(parts[0], dim if axis is None else axis, _rank(parts[0]) + stacks)
    if dim is not None and stacks:
        shapes = [[*part.columns[: dim - 1], 1, *part.columns[dim - 1 :]] for part in parts]
        parts = [record.step("reshape", *pair) for pair in zip(parts, shapes, strict=True)]
    return None if dim is None else record.step("cat", *parts, dim=dim)


_ALONG = {  # a function's operation, its number of tensors, and its other parameters
    **{name: (name, 1, ("dim", "keepdim")) for name in REDUCTIONS},
    **{name: (name, 1, ("dim",)) for name in ("softmax", "log_softmax", "cumsum", "glu")},
    **{name: (name, 1, ("dim", "unbiased", "keepdim")) for name in ("std", "var")},
    **dict.fromkeys(("cross", "linalg.cross"), ("cross", 2, ("dim",))),
    "norm": ("norm", 1, ("p", "dim", "keepdim")),
    "linalg.norm": ("vector_norm", 1, ("ord", "dim", "keepdim")),
    "linalg.vector_norm": ("vector_norm", 1, ("ord", "dim", "keepdim")),
    "normalize": ("normalize", 1, ("p", "dim", "eps")),
    "cosine_similarity": ("cosine_similarity", 2, ("dim", "eps")),
    "repeat_interleave": ("repeat_interleave", 1, ("repeats", "dim")),
}
_DEFAULT_DIM = {"normalize": 1, "cosine_similarity": 1, "linalg.cross": -1, "glu": -1}


@rule(*_ALONG)
def _along_columns(record: Record, function: Any, *args: Any, **given: Any) -> Step | None:
    op, count, names = _ALONG[function.name]
    operands = (
        _broadcast(record, args[:count]) if count <= len(args) <= count + len(names) else None
    )
    if operands is None:
        return None
    options = {names[i]: value for i, value in enumerate(args[count:]) if value is not None}
    options.update({key: value for key, value in given.items() if key != "_stacklevel"})
    x = next(operand for operand in operands if isinstance(operand, Step))
    dim = _column_axis(x, options.pop("axis", options.pop("dim", _DEFAULT_DIM.get(function.name))))
    if dim is None or not _are_constants(options):
        return None
    return record.step(op, *operands, dim=dim, **options)


def _with_parameters(record: Record, op: str, x: Any, axes: int, *args: Any) -> Step | None:
    """An operation on the last `axes` axes, with arguments that all edges share."""
    x = _first(record, x)
    shared = all(isinstance(value, list) or is_shared(record, value) for value in args)
    return record.step(op, x, *args) if shared and _column_axis(x, -axes) is not None else None


@rule("linear")
def _linear(
    record: Record, function: Any, input: Any, weight: Any, bias: Any = None
) -> Step | None:
    usual = _rank(weight) == 2 and _rank(bias) < 2
    return _with_parameters(record, "linear", input, 1, weight, bias) if usual else None


@rule("layer_norm")
def _layer_norm(
    record: Record,
    function: Any,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Step | None:
    shape = list(normalized_shape)
    return _with_parameters(record, "layer_norm", input, len(shape), shape, weight, bias, eps)


@rule("rms_norm")
def _rms_norm(
    record: Record,
    function: Any,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    eps: Any = None,
) -> Step | None:
    shape = list(normalized_shape)
    return _with_parameters(record, "rms_norm", input, len(shape), shape, weight, eps)


@rule("prelu")
def _prelu(record: Record, function: Any, input: Any, weight: Any) -> Step | None:
    return _with_parameters(record, "prelu", as_step(record, input), 1, weight)


@rule("matmul", "__matmul__", "mm", "bmm")
def _matmul(record: Record, function: Any, a: Any, b: Any) -> Step | None:
    if not isinstance(b, Step) and _rank(b) in (1, 2):
        if _rank(b) == 2 and is_shared(record, b):
            return _with_parameters(record, "linear", a, 1, b.t(), None)
        return _with_parameters(record, "matmul", a, 1, b)
    operands = _broadcast(record, [a, b]) if min(_rank(a), _rank(b)) > 2 else None
    lazy = [] if operands is None else [value for value in operands if isinstance(value, Step)]
    return record.step("matmul", *operands) if operands and lazy[0].axis == 0 else None


@rule("einsum")
def _einsum(record: Record, function: Any, equation: Any, *values: Any) -> Step | None:
    values = tuple(values[0]) if isinstance(values[0], (list, tuple)) else values
    if not isinstance(equation, str) or "->" not in equation or "." in equation:
        return None
    given, result = equation.replace(" ", "").split("->")
    operands = []
    for letters, value in zip(given.split(","), values, strict=True):
        if result[:1] in letters[1:] or not (result[:1] == letters[:1] or is_shared(record, value)):
            return None
        operands.append(as_step(record, value) if result[:1] == letters[:1] else value)
    fits = all(value is not None for value in operands)
    lazy = any(isinstance(value, Step) for value in operands)
    return record.step("einsum", equation, *operands) if fits and lazy else None
