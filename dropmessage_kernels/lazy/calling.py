"""Runs code in a session: the one that is open, if it can go on, and else one of its own."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..torch_internals import is_traced, is_transformed, is_under_dynamo, never_compiled
from .eager import Eager
from .functions import tensors_behind
from .mode import Following, is_edge_index
from .origins import is_same
from .session import INDEX_DTYPES, Session
from .sums import Call, Sum
from .traced import Traced

T = TypeVar("T")
Report = Callable[[list[Sum]], None]


class _Open(threading.local):
    """The compiler must not see an eager session, around the module that it is given."""

    def __init__(self) -> None:
        self.eager: Session | None = None
        self.traced: Session | None = None


_open = _Open()


def open_session() -> Session | None:
    return _open.traced if is_traced() else _open.eager


def listening_session() -> Session | None:
    session = open_session()
    return session if session is not None and session.is_listening() else None


def _expect_edges(session: Session, given: list[Tensor]) -> None:
    """An edge filter may be computed before anything is gathered."""
    vectors: list[int] = []
    for tensor in given:
        if is_edge_index(tensor):
            session.sets.expect(tensor.shape[1], True)
        elif tensor.dim() == 1 and tensor.dtype in INDEX_DTYPES and session.calls[-1].is_by_hand:
            if any(is_same(tensor.shape[0], other) for other in vectors):
                session.sets.expect(tensor.shape[0])
            vectors.append(tensor.shape[0])
    for tensor in given if len(session.calls) == 1 else ():
        is_rows = tensor.dim() > 1 and tensor.is_floating_point()
        if (
            is_rows
            and session.sets.count(tensor.shape[0]) is None
            and session.sets.is_any_certain()
        ):
            session.sets.note_nodes(tensor.shape[0])


def enter(session: Session, call: Call, given: list[Tensor]) -> None:
    with session.paused():
        call.start, call.is_lazy = session.tick(), call.is_lazy and not is_transformed()
        session.has_origins = session.has_origins or call.mask_of is not None
        session.has_origins = session.has_origins or (call.is_optional and not is_traced())
        if not session.calls:
            session.meet(given)
        session.calls.append(call)
        _expect_edges(session, given)


def _within(session: Session, call: Call, given: list[Tensor], body: Callable[[], T]) -> T:
    enter(session, call, given)
    depth = len(session.pauses)
    try:
        out = body()
        call.check()
        if len(session.calls) == 1:
            with session.paused():
                out = session.real(out)
                session.finish()
                session.account_for_the_rest()
    finally:
        session.calls.pop()
        while len(session.pauses) > depth:  # an interrupt skips the hook that steps back
            session.resume()
    return out


def follow(call: Call, given: list[Tensor], body: Callable[[], T], report: Report) -> T:
    """`given` are the tensors that `body` works on. The session's first call reports its sums."""
    outer = listening_session()
    if outer is not None and outer.is_at_home():
        if is_under_dynamo() and not torch.compiler.is_dynamo_compiling():
            return _within_uncompiled(outer, call, given, body)
        return _within(outer, call, given, body)
    return _in_a_new_session(call, given, body, report)


def _in_a_new_session(call: Call, given: list[Tensor], body: Callable[[], T], report: Report) -> T:
    """Dynamo cannot break its graph inside a `try`, and leaves this frame to Python instead."""
    if is_under_dynamo() and not torch.compiler.is_dynamo_compiling():
        if call.is_optional:
            return body()
        if call.is_by_hand:
            warn(f"{type(call.owner).__name__}.forward has a graph break, so it runs uncompiled")
        return _uncompiled(call, given, body, report)
    kind, outer = "traced" if is_traced() else "eager", open_session()
    session = Traced() if is_traced() else Eager()
    setattr(_open, kind, session)
    try:
        with contextlib.nullcontext() if outer is None else outer.paused(), Following(session):
            out = _within(session, call, given, body)
    finally:
        setattr(_open, kind, outer)
    report(session.sums)
    return out


def step_aside(owner: object, given: object, reason: str | None) -> None:
    """Hides from the open session what `owner` does next, which then needs real tensors."""
    if (session := listening_session()) is not None:
        session.pause(owner)
        session.real(tensors_behind(given), reason)


def step_back(owner: object, results: object) -> None:
    if (session := open_session()) is not None and session.pauses[-1] is owner:
        session.mark_as_summed(results)
        session.resume()


_uncompiled = never_compiled(_in_a_new_session)
_within_uncompiled = never_compiled(_within)


@torch.compiler.assume_constant_result
def warn(text: str) -> None:
    """Under the compiler, this warns while tracing and does not break the graph."""
    warnings.warn(text, RuntimeWarning, stacklevel=2)
