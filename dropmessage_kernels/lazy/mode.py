"""Sees every torch function that followed code calls, and applies the rules to lazy values."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends.interface import REAL
from ..ops.rowwise import VIEWS
from . import gathers, scatters
from . import statistics as statistics  # registers its rules
from .functions import RULES, Role, Use, describe, tensors_in
from .origins import NARROW, created_by, is_same
from .record import Step, read_modes
from .rules import WIDENING, arithmetic, pointwise
from .session import INDEX_DTYPES, Session
from .sizes import are_few


def _with_steps(session: Session, value: object, found: list[Step]) -> object:
    """Also with Python's numbers in the place of NumPy's."""
    if isinstance(value, Tensor):
        step = session.step_of(value)
        found += [] if step is None else [step]
        return value if step is None else step
    if type(value) is list or type(value) is tuple:
        return type(value)([_with_steps(session, entry, found) for entry in value])
    if type(value) is slice:
        return slice(
            *[_with_steps(session, b, found) for b in (value.start, value.stop, value.step)]
        )
    return value.item() if isinstance(value, np.generic) else value


def _broadcasts(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or not all(is_same(a, b) for a, b in pairs)


def _beginning(session: Session, use: Use) -> Tensor | None:
    """The edges' tensor among real arguments, if the function may make a wide value of it."""
    call, function = session.calls[-1], use.function
    is_pointwise = RULES.get(function.name, arithmetic) is arithmetic
    if not call.is_lazy or not (is_pointwise or function.name in WIDENING) or use.writes():
        return None
    tensors = tensors_in(use.args)
    if is_pointwise and not any(t is own for t in tensors for own in call.features):
        shapes = [tensor.shape for tensor in tensors if tensor.dim()]
        if len(shapes) < 2 or not _broadcasts(*shapes[:2]):
            return None
    for tensor in tensors:
        if tensor.dim() and session.sets.is_likely(tensor.shape[0]):
            is_small = call.ends is None and are_few(tensor.shape[0], tensor.device)
            return None if is_small and not call.is_exact else tensor
    return None


def _is_worth_it(session: Session, step: object) -> bool:
    """Whether a step of real tensors is better deferred."""
    if not isinstance(step, Step) or step.op in VIEWS or step.dtype not in REAL:
        return False
    call = session.calls[-1]
    if call.ends is None:
        return step.width > NARROW
    given = any(p.rows is own for p in step.parents for own in call.features)
    return step.width > max([1, *[0 if given else parent.width for parent in step.parents]])


def _by_rule(session: Session, use: Use) -> object:
    function, writes = use.function, use.writes()
    found: list[Step] = []
    values = [_with_steps(session, value, found) for value in use.args[: function.inplace_at]]
    options = {k: _with_steps(session, v, found) for k, v in use.kwargs.items() if v is not None}
    options.pop("inplace", None)
    if found:
        session.edges, session.device = found[0].count, found[0].sample.device
        modes = read_modes(session.device)
        if not all(is_same(s.count, session.edges) and s.modes == modes for s in found):
            return None
    elif (first := _beginning(session, use)) is not None:
        session.edges, session.device = first.shape[0], first.device
    else:
        return None
    if "out" in options or (writes and not (values and isinstance(values[0], Step))):
        return None
    if not session.is_at_home():
        return None
    rule = RULES.get(function.name, pointwise)
    result = session.attempt(rule, session, function, *values, **options)

    if not found:
        return session.value_of(cast(Step, result)) if _is_worth_it(session, result) else None
    if isinstance(result, tuple):
        return tuple([session.value_of(step) for step in result])
    if not isinstance(result, Step):
        if isinstance(result, Tensor):
            session.meet([result], created_by(function.name))
        return result
    if values and result is values[0]:
        return use.args[0]
    if not writes:
        return session.value_of(result)
    same = result.columns == found[0].columns and result.dtype == found[0].dtype
    return session.overwrite(cast(Tensor, use.args[0]), result, use) if same else None


class Following(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        session, kwargs = self.session, kwargs or {}
        function = describe(func) if session.is_listening() else None
        if function is None or function.role is Role.METADATA:
            return func(*args, **kwargs)
        use, role, result = Use(function, func, args, kwargs), function.role, None
        if role is Role.SCATTERS or role is Role.PLACES:
            return scatters.follow(session, use)
        _expect_edges(session, args[0] if args else None)
        if role is Role.GATHERS:
            result = gathers.follow(session, use)
        if result is None and function.path is not None:
            result = _by_rule(session, use)
        if result is None:
            regroups = role in (Role.GATHERS, Role.REGROUPS, Role.RESIZES)
            result = scatters.regroup(session, use) if regroups else session.run(use)
        _expect_edges(session, result)
        return result


def _expect_edges(session: Session, value: object) -> None:
    if isinstance(value, Tensor) and is_edge_index(value) and session.is_at_home():
        session.sets.expect_pairs(value.shape[1])


def is_edge_index(value: object) -> bool:
    is_index = isinstance(value, Tensor) and value.dtype in INDEX_DTYPES and value.dim() == 2
    return is_index and is_same(cast(Tensor, value).shape[0], 2)
