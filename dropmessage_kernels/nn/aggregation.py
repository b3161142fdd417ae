"""PyG's aggregations, on messages that are not built."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import aggr

from ..lazy.ends import Ends
from ..lazy.lowering import Wanted, dropped, extremum, reduce
from ..lazy.record import Step
from ..lazy.session import Session
from ..mask import Mask
from ..torch_internals import is_hooked
from .pyg_internals import are_stock

REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
"""Those that the kernels have."""
_IN_TILES = {
    aggr.VarAggregation: "var",
    aggr.StdAggregation: "std",
    aggr.SoftmaxAggregation: "softmax",
}


def is_plain(module: Any) -> bool:
    """Whether calling one of PyG's modules is known to do what PyG wrote, and no more."""
    return not is_hooked(module) and are_stock(type(module).forward)


def _singles(module: Any) -> list[Any]:
    if type(module) is aggr.DegreeScalerAggregation:
        return _singles(module.aggr)
    if type(module) is aggr.MultiAggregation:
        return [single for part in module.aggrs for single in _singles(part)]
    return [module]


def why_built(module: Any) -> str | None:
    """Why the aggregation needs its messages in one tensor."""
    singles = [] if module is None else _singles(module)
    if not singles or any(
        type(one) not in REDUCTIONS and type(one) not in _IN_TILES for one in singles
    ):
        return f"it aggregates with {' '.join(str(module).split())}"
    # In a list, PyG applies one variance's semi_grad to all, or to none.
    if len(singles) > 1 and any(
        getattr(getattr(s, "var_aggr", s), "semi_grad", False) for s in singles
    ):
        return "it aggregates with semi_grad in a list"
    nested = [part for part in module.modules() if isinstance(part, aggr.Aggregation)]
    if not all(is_plain(part) and are_stock(type(part).reduce) for part in nested):
        return "its aggregation has hooks, or has been changed"
    return None


def _wanted(module: Any, session: Session, x: Step, mask: Mask) -> Wanted:
    if type(module) in REDUCTIONS:
        return Wanted(extremum(REDUCTIONS[type(module)], mask), [x])
    how, second = _IN_TILES[type(module)], x
    if how == "softmax" and (isinstance(module.t, Tensor) or module.t != 1):
        second = session.step("mul", x, module.t)
    if how == "softmax" and (dtype := session.step("exp", second).dtype) != x.dtype:
        x, second = session.step("cast", x, dtype), session.step("cast", second, dtype)  # autocast
    if getattr(module, "var_aggr", module).semi_grad:
        second = session.step("detach", second)
    return Wanted(how, [x, second])


class _Scaler:
    """Is `self` to DegreeScalerAggregation's `forward`, which then scales a finished result."""

    def __init__(self, module: Any, result: Tensor) -> None:
        self.module, self.result = module, result

    def aggr(self, *_: Any) -> Tensor:
        return self.result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _combine(module: Any, take: Callable[[], Tensor], index: Tensor, dim: int) -> Tensor:
    if type(module) is aggr.MultiAggregation:
        return module.combine([_combine(part, take, index, dim) for part in module.aggrs])
    if type(module) is not aggr.DegreeScalerAggregation:
        return take()
    out = _combine(module.aggr, take, index, dim)
    return type(module).forward(_Scaler(module, out), out, index, None, out.shape[dim], dim)


def aggregate_lazily(module: Any, session: Session, ends: Ends, step: Step, mask: Mask) -> Tensor:
    """All of a list's aggregations share one pass over the edges."""
    x = dropped(session, step, mask, ends)
    found = reduce(
        session, ends, [_wanted(single, session, x, mask) for single in _singles(module)]
    )
    found = [torch.movedim(out, 0, step.axis) if step.axis else out for out in found]
    return _combine(module, lambda: found.pop(0), ends.index("target"), step.axis)
