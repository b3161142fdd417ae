"""drop_message against the unfused op with dropout, and against plain SpMM without."""

from collections.abc import Callable

import pytest
import torch

from dropmessage_kernels.train.measure import peak_bytes

from .contenders import Contenders
from .graphs import Workload
from .race import Race

Load = Callable[[str], Workload]
WIDTHS = (7, 16, 40, 64, 128, 256)
CELLS = [(name, width) for name in ("ogbn-arxiv", "flickr") for width in WIDTHS]
OTHER_CELLS = [
    *((name, width) for name in ("tolokers", "molecules", "star") for width in (16, 128)),
    ("pubmed", 500),
]


@pytest.mark.parametrize(("name", "width"), CELLS + OTHER_CELLS)
def bench_spmm(race: Race, load: Load, name: str, width: int) -> None:
    contenders = Contenders(load(name), width, "float32")
    steps = {"fused": contenders.fused(), "p = 0": contenders.fused(p=0.0)}
    race(steps | contenders.spmm(), **contenders.facts)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("width", [64, 128])
def bench_unfused(race: Race, load: Load, width: int, backward: bool) -> None:
    contenders = Contenders(load("ogbn-arxiv"), width, "float32", backward)
    steps = {"fused": contenders.fused(), **contenders.spmm()}
    steps |= contenders.unfused(compiled=False) | contenders.unfused(compiled=True)
    result_bytes = contenders.x.nbytes * (1 + backward)
    race(steps, rounds=3, memory=True, result_bytes=result_bytes, **contenders.facts)


@pytest.mark.parametrize("name", ["1M", "10M", "100M"])
def bench_scale(race: Race, load: Load, device: torch.device, name: str) -> None:
    work = load(name)
    graph_bytes = peak_bytes(lambda: work.graph, device)
    contenders = Contenders(work, 64, "float32")
    facts = contenders.facts | {"graph_bytes": graph_bytes, "input_bytes": 2 * contenders.x.nbytes}
    race({"fused": contenders.fused()}, rounds=3, memory=True, **facts)
