"""Computes a step that depends on one end alone for each node, instead of for each edge."""

from typing import Any

import torch
from torch import Tensor

from ..ops.rowwise import VIEWS
from .ends import Ends
from .record import Record, Step, ancestry
from .sizes import holds

_HARMLESS = (*VIEWS, "cast", "neg", "clone", "repeat", "cat")  # backward multiplies with nothing


def pays_on_nodes(ends: Ends, step: Step) -> bool:
    """The compiler may not know the count of edges, as after `remove_self_loops`."""
    return step.end != "edge" and holds(ends.nodes[step.end] < ends.count, if_unknown=True)


def on_nodes(record: Record, ends: Ends, step: Step) -> Tensor:
    for earlier in ancestry([step], lambda earlier: earlier.nodes is not None):
        if earlier.nodes is None and not earlier.parents:
            earlier.nodes = earlier.args[0], not torch.is_grad_enabled()
        elif earlier.nodes is None:
            earlier.nodes = _apply_to_nodes(record, ends, earlier)
    assert step.nodes is not None
    return step.nodes[0]


def safe_to_keep(record: Record, step: Step, nodes: Tensor) -> Tensor:
    """A gather keeps nothing for backward, so stock code allows `x += conv(x)`."""
    is_users = step.base().op == "gather" and step.modes.has_grad
    if not is_users or torch.compiler.is_compiling() or (nodes.is_leaf and nodes.requires_grad):
        return nodes
    return record.own_copy(nodes)


def _apply_to_nodes(record: Record, ends: Ends, step: Step) -> tuple[Tensor, bool]:
    """Also whether the result has no rows that could spoil a gradient without being read."""
    parents: Any = step.parents
    for parent in parents if step.op not in _HARMLESS else []:
        if not parent.nodes[1]:
            nodes = ends.without_unread(parent.nodes[0], step.end)
            is_same = nodes is parent.nodes[0]
            parent.nodes = safe_to_keep(record, parent, nodes) if is_same else nodes, True
    value = step.apply(lambda a: a.nodes[0] if isinstance(a, Step) else a)  # type: ignore[index]
    return value, all(parent.nodes[1] for parent in parents)
