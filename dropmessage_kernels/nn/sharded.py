"""Any converted layer on a Shard.

Its `forward` gets this rank's rows of the features, and an edge_index whose sources count the
borrowed rows too. Each `x_j` borrows those. Whatever else needs other ranks' nodes is refused.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..distributed import Shard
from ..lazy.ends import Identity
from ..lazy.functions import Role, describe
from ..torch_internals import tree_leaves


def refusal(layer: Any, why: str) -> NotImplementedError:
    return NotImplementedError(f"{type(layer).__name__} cannot run on a Shard: {why}")


class OnShard(TorchFunctionMode):
    """Watches a `forward` for work by source, such as GCN's degrees, which one rank cannot do."""

    def __init__(self, layer: Any, shard: Shard) -> None:
        super().__init__()
        if layer.flow != "source_to_target":
            raise refusal(layer, "its flow is target_to_source")
        self.layer, self.shard, self.edge_index = layer, shard, shard.graph.edge_index
        self.is_paused = False
        self._with_sources = [self.edge_index]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, role, *_), given = describe(func), tree_leaves((args, kwargs))
        unread = self.is_paused or role in (Role.METADATA, Role.CREATES)
        if unread or not any(value is known for value in given for known in self._with_sources):
            return func(*args, **kwargs or {})
        floats = any(isinstance(value, Tensor) and value.is_floating_point() for value in given)
        if floats or role is Role.SCATTERS or name in ("bincount", "unique", "unique_consecutive"):
            raise refusal(self.layer, f"its forward calls {name} on the sources' indices")
        out = func(*args, **kwargs or {})
        made = list(out) if isinstance(out, tuple) else [out]
        if args and getattr(args[0], "shape", ())[:1] == (2,) and args[0].dim() == 2:
            is_target = name == "__getitem__" and type(args[1]) is int and args[1] in (1, -1)
            made = [] if is_target else made[:1] if name == "unbind" else made
        self._with_sources += [t for t in made if isinstance(t, Tensor) and t.dtype != torch.bool]
        return out

    def identity(self, edge_index: Any, drops: bool) -> Identity:
        """The positions that one process would have for these edges, if they are the shard's with
        or without new self-loops."""
        shard, own, plan = self.shard, self.edge_index, self.shard.graph._plan
        _, edge_id, source_id = unchanged = Identity(plan, plan.edges.edge_id, shard.sources)
        if not drops:
            return Identity(None, None, source_id)
        assert edge_id is not None
        node, is_loop = torch.arange(len(shard.nodes), device=own.device), own[0] == own[1]
        looped, kept = (
            torch.cat([part, node.expand(2, -1)], 1) for part in (own, own[:, ~is_loop])
        )
        # A rank without loops or nodes fits several of these, so all ranks decide together.
        fits = [torch.equal(edge_index, other) for other in (own, looped, kept)]
        agreed = torch.tensor(fits, dtype=torch.int32, device=own.device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN, group=shard.group)
        is_same, has_loops, has_new_loops = agreed.tolist()
        if is_same:
            return unchanged
        if not (has_loops or has_new_loops):
            raise refusal(self.layer, "its forward changes the edges by more than self-loops")
        count, removed = shard.survey_loops()
        if not has_loops:
            edge_id = (edge_id - torch.searchsorted(removed, edge_id))[~is_loop]
            count -= len(removed)
        return Identity(None, torch.cat([edge_id, count + shard.nodes.start + node]), source_id)
