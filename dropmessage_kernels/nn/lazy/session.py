"""One run of `message` or `edge_update`: what its eager and its traced kind have in common."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...backends.interface import Call
from ...graph.cache import plan_for
from ...graph.edges import RawEdges
from ...graph.form import Form
from ...graph.plan import Plan
from ...mask import KEEP_ALL
from ..context import KnownEdges
from .recipe import Recipe, gather


class Ends:
    """The edges of one `propagate`. They are planned only if a kernel needs them."""

    def __init__(
        self,
        edge_index: Tensor,
        flipped: bool,
        sources: int | None,
        targets: int | None,
        backend: str,
        known: KnownEdges | None,
    ) -> None:
        self.edge_index, self.flipped, self.count = edge_index, flipped, edge_index.shape[1]
        self.sources, self.targets, self.backend, self.known = sources, targets, backend, known
        self._plan: Plan | None = None

    # As int64, because torch's scatter has a wrong gradient on the CPU for int32 indices.
    @property
    def source(self) -> Tensor:
        return self.edge_index[int(self.flipped)].long()

    @property
    def target(self) -> Tensor:
        return self.edge_index[int(not self.flipped)].long()

    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self._make_plan()
        return self._plan

    def _make_plan(self) -> Plan:
        known = self.known
        if known is not None and known.plan is not None:
            return known.plan.in_form(Form(self.flipped, False))
        ids = (None, None) if known is None else (known.edge_id, known.source_id)
        size: Any = (self.targets, self.sources) if self.flipped else (self.sources, self.targets)
        plan = plan_for(RawEdges(self.edge_index, None, *ids), size[0], size[1], self.backend)
        return plan.in_form(Form(True)) if self.flipped else plan


class Session(TorchFunctionMode):
    """Sees every torch function that the layer calls, and applies rules.py to lazy values."""

    def __init__(self, ends: Ends) -> None:
        super().__init__()
        self.ends, self.edges = ends, ends.count
        self.can_plan = ends.sources is not None and ends.targets is not None
        self.targets = 1 if ends.targets is None else ends.targets
        self.gathered: list[tuple[int, str]] = []  # each gather's width, and what forced it
        self.avoided = 0  # bytes of products that became dots

    def unmasked_call(self) -> Call:
        return Call(self.ends.plan(), KEEP_ALL, self.ends.backend)

    def gather(self, recipe: Recipe) -> Tensor:
        return gather(recipe, self.ends.source, self.ends.target)

    def note_dot(self, recipe: Recipe) -> None:
        """A rule has summed the recipe's columns without building them."""

    def lift(self, nodes: Tensor, end: str, node_dim: int) -> Tensor:
        """Stands for the rows of `nodes` at each edge's "source" or "target"."""
        raise NotImplementedError

    def recipe(self, value: Any) -> Recipe | None:
        """What a value stands for, if it is still lazy."""
        raise NotImplementedError

    def shape_after(self, view: Any, recipe: Recipe, args: Any, kwargs: Any) -> tuple[int, ...]:
        raise NotImplementedError

    def force(self, value: Any, reason: str) -> None:
        """Makes an ordinary tensor of a lazy value, or of those in a tuple, a list or a dict."""
