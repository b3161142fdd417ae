"""One run of `message` or `edge_update`: what its eager and its traced kind have in common."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...backends.interface import Call
from ...graph.plan import Plan
from ...mask import KEEP_ALL
from .recipe import Recipe, gather


class Ends:
    """The edges of one `propagate`. They are planned only if a kernel needs them."""

    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        sources: int | None,
        targets: int | None,
        make_plan: Callable[[], Plan],
    ) -> None:
        self.source, self.target, self.sources, self.targets = source, target, sources, targets
        self.make_plan = make_plan
        self._plan: Plan | None = None

    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self.make_plan()
        return self._plan


class Session(TorchFunctionMode):
    """Sees every torch function that the layer calls, and applies rules.py to lazy values."""

    def __init__(self, ends: Ends, backend: str) -> None:
        super().__init__()
        self.ends, self.backend, self.edges = ends, backend, ends.source.shape[0]
        self.can_plan = ends.sources is not None and ends.targets is not None
        self.targets = 1 if ends.targets is None else ends.targets
        self.gathered: list[tuple[int, str]] = []  # each gather's width, and what forced it
        self.avoided = 0  # bytes of products that became dots

    def unmasked_call(self) -> Call:
        return Call(self.ends.plan(), KEEP_ALL, self.backend)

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
