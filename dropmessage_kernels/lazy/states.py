"""Finds the edge state that a model carries from layer to layer.

Left lazy, each layer would compute all earlier ones again. So a value is stored once a later hop
reads it: one that gathers its sources from the result of a sum.
"""

from .origins import NARROW
from .record import Record, Step, ancestry


def carried_state(record: Record, steps: list[Step]) -> Step | None:
    """The oldest one that these steps read. They have been oriented."""
    earlier = ancestry(steps)
    hop = max([0, *[s.origin.after for s in earlier if s.end == "source" and not s.parents]])
    if not hop:
        return None
    wide: set[int] = set()  # those that come from a matrix of gathered rows
    known: set[int] = set()  # those that come from something which a pass has computed already
    found: list[Step] = []
    for step in earlier:
        is_leaf = step.rows is not None or not step.parents
        parents = [] if is_leaf else step.parents
        is_basis = step.op == "edge" and not step.origin.after  # of positions, and no state
        is_matrix = is_leaf and step.width > NARROW and step.origin.indices and not is_basis
        if is_matrix or any(parent.number in wide for parent in parents):
            wide.add(step.number)
        is_known = step.is_bypassed and step.end == "edge" and step.number in wide
        if not is_leaf and (is_known or any(parent.number in known for parent in parents)):
            known.add(step.number)
        if step.origin.gathered > hop:
            found += [p for p in parents if p.number in known and p.origin.gathered < hop]
    for step in sorted(found, key=lambda step: step.number):
        state = _oldest_held(record, step, known)
        if state.width > NARROW:
            return state
    return None


def _oldest_held(record: Record, step: Step, known: set[int]) -> Step:
    """A layer may have begun to work on the state before it gathers."""
    state = step
    while not step.is_bypassed:
        parents = [parent for parent in step.parents if parent.number in known]
        if len(parents) != 1:
            break
        step = parents[0]
        state = step if record.is_held(step) else state
    return state.base() if state.base().number in known else state
