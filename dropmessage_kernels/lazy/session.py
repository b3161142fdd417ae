"""Sees every torch function that a message function calls, and applies the rules to lazy values."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true
from torch.overrides import TorchFunctionMode

from ..backends.interface import REAL
from ..ops.rowwise import ACTIVATIONS, VIEWS
from ..ops.tiles import tile_bytes
from ..torch_internals import is_registered_op
from . import passes as passes  # registers its rules
from .ends import Ends
from .record import Record, Step
from .rules import ELEMENTWISE, REFLECTED, RULES, elementwise, is_shared

METADATA = frozenset((
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point",
    "is_complex", "__len__", "__hash__", "shape", "ndim", "dtype", "device", "layout", "itemsize",
    "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_sparse_csr", "is_nested",
))  # fmt: skip
_IN_PLACE = {f"{name}_": name for name in ELEMENTWISE if name != "detach" and name[-1] != "_"}
_IN_PLACE |= {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_BROADCASTS = ("view", "reshape", "unsqueeze", "expand", "expand_as", "long")
# These may make a wide value of real tensors, such as edge features.
_WIDENING = frozenset((
    "linear", "matmul", "__matmul__", "mm", "bmm", "einsum", "cat", "concat", "concatenate",
    "stack", "repeat", "repeat_interleave", "layer_norm", "index_select", "__getitem__",
))  # fmt: skip


@torch.compiler.assume_constant_result
def _as_constant(name: str) -> str:
    return name


def name_of(func: Any) -> str:
    name = _as_constant(getattr(func, "__name__", ""))  # which Dynamo cannot take apart otherwise
    return _as_constant(getattr(func.__self__, "__name__", name)) if name == "__get__" else name


def is_write(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = (name[-1:] == "_" and name[-2:] != "__") or name in _IN_PLACE
    return in_place or name == "__setitem__" or bool(kwargs.get("inplace"))


class Session(Record, TorchFunctionMode):
    """A subclass says what stands for a step in the caller's hands, and how that becomes real."""

    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self.features: list[Tensor] = []  # the function's own arguments with a row for each edge

    def step_of(self, value: Any) -> Step | None:
        """That of a lazy value."""
        raise NotImplementedError

    def value_of(self, step: Step) -> Tensor:
        raise NotImplementedError

    def blank(self, step: Step) -> Tensor:
        """A tensor of the step's shape, to see what a view does to that."""
        raise NotImplementedError

    def overwrite(self, value: Tensor, step: Step, run: Any) -> Tensor | None:
        """Makes a lazy value stand for another step, if it can. `run` is the write itself."""
        raise NotImplementedError

    def run_rule(self, rule: Any, *args: Any, **kwargs: Any) -> Any:
        return rule(self, *args, **kwargs)

    def run_real(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a function for which there is no rule."""
        raise NotImplementedError

    def before_write(self, tensors: Any, name: str) -> None:
        """Makes real whatever is yet to read them."""

    def can_compute(self, step: Step) -> bool:
        raise NotImplementedError

    def real(self, value: Any, reason: str | None = None) -> Any:
        """A value that leaves the function. With a reason, it counts as a built matrix."""
        raise NotImplementedError

    def finish(self) -> None:
        """Makes real the values that someone has kept."""

    def fits_one_tile(self, step: Step) -> bool:
        size = self.edges * step.width * step.dtype.itemsize
        return statically_known_true(size <= tile_bytes(self.device))

    def lift(self, nodes: Tensor, end: str, dim: int = 0, is_score: bool = False) -> Tensor:
        """The rows of `nodes` at each edge's "source" or "target": lazy, if they are floats."""
        usual = nodes.dtype in REAL and is_shared(self, nodes) and guard_or_true(nodes.numel() != 0)
        if not (usual and self.ends.fits(end, nodes.shape[dim])):
            return nodes.index_select(dim, self.ends.index(end))
        step = self.leaf(end, nodes, dim % nodes.dim())
        step.is_narrow = is_score
        return self.value_of(step)

    def why_built(self, width: int) -> str | None:
        """Why a value of at least that width was built, if one was that nobody keeps."""
        reasons = [reason for built, reason in self.built if reason and built >= width]
        return reasons[0] if reasons else None

    def _starts(self, name: str, args: Any) -> bool:
        """Whether a function of real tensors may be worth a step."""
        if (name not in ELEMENTWISE and name not in REFLECTED) or name == "detach":
            return name in _WIDENING
        shapes = [value.shape for value in args if isinstance(value, Tensor) and value.dim() > 1]
        given = any(value is own for value in args for own in self.features)
        return given or (len(shapes) > 1 and shapes[0] != shapes[1])

    def _is_worth_it(self, step: Any) -> bool:
        if not isinstance(step, Step) or step.op in VIEWS or step.dtype not in REAL:
            return False
        given = any(p.rows is own for p in step.parents for own in self.features)
        return step.width > max([1, *[0 if given else parent.width for parent in step.parents]])

    def _with_steps(self, value: Any, found: list[Step]) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._with_steps(entry, found) for entry in value])
        step = self.step_of(value)
        found += [] if step is None else [step]
        return value if step is None else step

    def _follow(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        found: list[Step] = []
        values = [self._with_steps(value, found) for value in args]
        options = {k: self._with_steps(v, found) for k, v in kwargs.items() if v is not None}
        writes = options.pop("inplace", False) or name in _IN_PLACE
        has_flag = name in ACTIVATIONS or (name == "dropout" and len(values) > 3)
        if has_flag and values and isinstance(values[-1], bool):
            writes = values.pop() or writes
        if not (found or (self._starts(name, args) and not writes)) or "out" in options:
            return None
        if self.read_modes() != self.modes or (writes and not isinstance(values[0], Step)):
            return None
        if name in _IN_PLACE:
            result = self.run_rule(elementwise, _IN_PLACE[name], False, values, options)
        else:
            result = self.run_rule(RULES[name], func, *values, **options)

        if not found:
            return self.value_of(result) if self._is_worth_it(result) else None
        if not isinstance(result, (Step, tuple)):
            return result
        if isinstance(result, tuple):
            return tuple([self.value_of(step) for step in result])
        if values and result is values[0]:
            return args[0]
        if not writes:
            return self.value_of(result)
        same = result.columns == values[0].columns and result.dtype == values[0].dtype
        return self.overwrite(args[0], result, lambda: func(*args, **kwargs)) if same else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in METADATA:
            return func(*args, **kwargs)
        result = None
        if (name in RULES or name in _IN_PLACE) and not is_registered_op(func):
            result = self._follow(name, func, args, kwargs)
        if result is None:
            result = self.run_real(name, func, args, kwargs)
        if args and (end := self.end_of(args[0])) is not None:
            if name in _BROADCASTS:
                self.indices.append((result, end))
            elif is_write(name, kwargs):
                self.indices = []
        return result
