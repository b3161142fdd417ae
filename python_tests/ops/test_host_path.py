"""What a call costs on the host, counted without a GPU, and the boundary that it passes."""

import gc
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg

import dropmessage_kernels as dm
from dropmessage_kernels import abi, seeds
from dropmessage_kernels.backends.interface import Call
from dropmessage_kernels.graph import csr, planner, streams, work
from dropmessage_kernels.mask import KEEP_ALL, Mask
from dropmessage_kernels.nn.gcn import normalised_hop
from dropmessage_kernels.nn.hop import send
from dropmessage_kernels.ops.linear import gather_reduce
from dropmessage_kernels.ops.primitive import PRIMITIVES

from .. import hosted
from ..conftest import Target, usable


def python_calls(function, x):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    function(x).sum().backward()
    gc.collect()
    sys.setprofile(profile)
    try:
        function(x).sum().backward()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(("name", "most"), [("drop_message", 30), ("GCNConv", 55)])
def test_python_calls_on_a_prepared_graph(monkeypatch, name, most):
    monkeypatch.undo()  # of the poisoned outputs
    graph, x = dm.Graph(torch.randint(9, (2, 30)), 9).prepare(), torch.ones(9, 8).requires_grad_()
    op = dm.drop_message if name == "drop_message" else dm.convert(pyg.GCNConv(8, 8), 0.3)
    assert python_calls(lambda x: op(x, graph), x) - python_calls(lambda x: x * 2, x) <= most


READS = (
    "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount",
    "_local_scalar_dense", "_unique2", "unique_consecutive",
)  # fmt: skip
FREE = (
    "empty", "empty_like", "new_empty", "view", "select", "slice", "unbind", "expand", "expand_as",
    "unsqueeze", "squeeze", "detach", "alias", "reshape", "t", "flatten", "contiguous",
    "resolve_conj", "resolve_neg",  # of `tolist`, which do nothing to integers
)  # fmt: skip


@pytest.fixture
def count_work(monkeypatch):
    """Runs a function as a GPU would: torch's planner, the CUDA kernels, and a seed by value.

    Counts reads from the device (each is also a wait), our launches, and torch's operations.
    """
    runner, counts = hosted.runner(usable(Target("emulated-cuda", "cpu")).backend), Counter()
    monkeypatch.undo()
    monkeypatch.setattr(planner, "cpu_library_for", lambda _: None)
    monkeypatch.setattr(csr.Csr, "measure_longest", lambda _: None)
    monkeypatch.setattr("dropmessage_kernels.ops.arguments.draw_seed", lambda _: 1)

    def counted(key, function):
        return lambda *args: counts.update([key]) or function(*args)

    monkeypatch.setattr(torch.Tensor, "tolist", counted("reads", torch.Tensor.tolist))
    for name, function in runner.functions.items():
        monkeypatch.setitem(runner.functions, name, counted("kernels", function))

    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("aten::") and is_outermost(parent))

    def count(step):
        counts.clear()
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            step()
        for event in profile.function_events:
            name = event.name.removeprefix("aten::")
            if name != event.name and is_outermost(event):
                converts = name != "to" or any("copy" in c.name for c in event.cpu_children)
                counts["reads" if name in READS else "torch"] += name not in FREE and converts
            counts["reads"] += name == "nonzero" and not is_outermost(event)  # a boolean index
        return counts["reads"], counts["kernels"], counts["torch"]

    return count


def hop(weight=None):
    """A GCN layer without its dense parts: forward and backward, on a graph that is passed in."""
    layer = dm.nn.APPNP(1, 0.0, message_dropout=0.3, backend="emulated-cuda")
    x = torch.ones(40, 8, requires_grad=True)
    return lambda graph: send(normalised_hop(layer, x, graph, weight, None)[0], x).backward(
        x.detach()
    )


@pytest.mark.parametrize(("hubs", "most"), [(False, 65), (True, 155)])
def test_a_fresh_graph_is_read_once(count_work, hubs, most):
    edge_index, step = torch.randint(40, (2, 900)), hop()
    if hubs:
        edge_index[:, :300] = torch.tensor([[3], [5]])
    reads, kernels, operations = count_work(lambda: step(edge_index))
    assert (reads, kernels) == (1, 2)
    assert operations <= most
    assert count_work(lambda: step(edge_index))[:2] == (1, 2)  # now to compare it


@pytest.mark.parametrize(("unsorted", "most"), [(work.UNSORTED_SLOTS, 25), (0, 31)])
def test_two_layers_share_the_planning_of_a_fresh_graph(count_work, monkeypatch, unsorted, most):
    monkeypatch.setattr(work, "UNSORTED_SLOTS", unsorted)
    edge_index, x = torch.randint(40, (2, 900)), torch.ones(40, 8, requires_grad=True)

    def step(graph):
        out = x
        for _ in range(2):
            out = dm.drop_message(out, graph, reduce="mean", backend="emulated-cuda")
        out.backward(x.detach())

    reads, kernels, operations = count_work(lambda: step(dm.Graph(edge_index, 40)))
    assert (reads, kernels) == (1, 4)
    assert operations <= most


def test_weights_add_no_read(count_work):
    assert count_work(lambda: hop(torch.rand(900))(torch.randint(40, (2, 900))))[:2] == (1, 2)


def test_a_graph_is_never_read_again_and_a_kept_one_only_launches(count_work):
    graph, step = dm.Graph(torch.randint(40, (2, 900)), 40), hop()
    assert count_work(lambda: step(graph))[:2] == (0, 2)
    assert count_work(lambda: step(graph)) == (0, 2, 1)  # autograd adds to x.grad


def test_other_streams_wait_for_an_event_and_the_host_does_not(monkeypatch):
    log, now = [], SimpleNamespace(stream=1)
    stream = SimpleNamespace(  # has no synchronize
        record_event=lambda: f"event of {now.stream}",
        wait_event=lambda event: log.append((now.stream, event)),
    )
    monkeypatch.setattr(streams, "current_stream", lambda _: now.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    fence, kept = streams.Fence(torch.device("cuda", 0)), {}
    for now.stream, key in [(1, "a"), (1, "b"), (2, "a"), (2, "a"), (2, "c"), (1, "c")]:
        fence.keep(kept, key, tuple)
        fence.wait()
    assert log[0] == (2, "event of 1")
    assert (1, "event of 2") in log
    assert len(log) == 5


class Philox:
    """A CUDA generator's interface on the host."""

    def __init__(self, seed, atomic):
        self.seed, self.offset = seed, 0
        self.initial_seed, self.get_offset = lambda: seed, lambda: self.offset
        if atomic:
            self.philox_state = self.reserve

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset

    def reserve(self, count):
        self.offset += count
        return torch.tensor([seeds.as_int64(self.seed), self.offset - count, 0]).split(1)


def test_seeds_by_value_follow_the_generator():
    def drawn(atomic):
        generators = [Philox(seed, atomic) for seed in (0, 1, 4, 2**64 - 1)]
        return [seeds.reserve_seed(generator) for generator in generators for _ in range(50)]

    assert drawn(True) == drawn(False)
    assert len(set(drawn(True))) == 200
    assert -(2**63) <= min(drawn(True)) < -(2**62) < 2**62 < max(drawn(True)) < 2**63


def test_the_declared_layouts_are_the_headers(pytestconfig, tmp_path):
    header = pytestconfig.rootpath / "csrc" / "dropmessage.h"
    traits = {"P": "is_pointer", "q": "is_integral", "d": "is_floating_point"}
    lines = [f'#include "{header}"', "#include <cstddef>", "#include <type_traits>"]
    checks = [f"DM_{name.upper()} == {n}" for name, n in abi.REDUCTIONS.items()]
    checks += [f"DM_TO_{name.upper()} == {n}" for name, n in abi.DESTINATIONS.items()]
    checks += [f"DM_{str(dtype)[6:].upper()} == {n}" for dtype, n in abi.DTYPES.items()]
    for name in abi.STRUCTS:
        checks.append(f"sizeof({name}) == {8 * len(abi.fields(name))}")
        for place, (path, code) in enumerate(abi.fields(name).items()):
            checks.append(f"offsetof({name}, {path}) == {8 * place}")
            checks.append(f"std::{traits[code]}_v<decltype({name}{{}}.{path})>")
    (tmp_path / "abi.cpp").write_text("\n".join(lines + [f"static_assert({c});" for c in checks]))
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", tmp_path / "abi.cpp"], check=True)


def test_an_integer_gain_is_a_number(target):
    x = torch.ones(2, 4, device=target.device)
    call = Call(dm.Graph(x.new_tensor([[0, 1], [1, 0]]).long())._plan, KEEP_ALL, target.backend)
    assert gather_reduce(call, x, None, None, x, gain=2, residual_gain=1).equal(3 * x)


X, Y, WEIGHT = torch.ones(3, 2, 4), torch.ones(5, 2, 4), torch.ones(6, 2)
SCORES = [torch.ones(3, 2), torch.ones(5, 2)]
INPUTS = {
    "gather_reduce": [X, WEIGHT, Y, Y.int(), 1.0, 1.0, False, False],
    "gather_extremum": [X, WEIGHT, "max", False],
    "edge_dot": [X, Y, Y.int(), True, False],
    "attention": [X, *SCORES, 0.2],
    "attention_gradients": [X, Y, SCORES[1], *SCORES, SCORES[1], SCORES[1], 0.2, True],
    "tied_sum": [Y, X, Y, "target", "source"],
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t[:-1],
        lambda t: t[..., :1],
        lambda t: t.long() if t.dtype != torch.int64 else t.int(),
        lambda t: t.to("meta"),
    ],
    ids=["rows", "columns", "dtype", "device"],
)
def test_every_tensor_is_held_to_the_plan(name, spoil):
    plan = dm.Graph(torch.tensor([[0, 1, 2] * 2, [4, 3, 0, 1, 1, 1]]), (3, 5))._plan
    inputs = [*INPUTS[name], torch.tensor([1]), torch.zeros(3, dtype=torch.int32)]

    def launch(*values):
        call = Call(plan, Mask(values[-2], 0, values[-1]), "cpu")
        return PRIMITIVES[name].launch(*values[:-2], call)

    launch(*inputs)
    for place, value in enumerate(inputs):
        spoilt = spoil(value) if torch.is_tensor(value) else None
        if spoilt is None or (spoilt.shape, spoilt.type()) == (value.shape, value.type()):
            continue
        if name in ("gather_extremum", "attention") and spoilt.shape == (3, 2, 1):
            continue  # only x has its columns there, so it may have any
        if name == "tied_sum" and place >= len(INPUTS[name]):
            continue  # it draws no mask
        with pytest.raises(ValueError, match="does not fit the graph"):
            launch(*inputs[:place], spoilt, *inputs[place + 1 :])


def test_a_second_hop_on_a_rectangular_graph_raises():
    graph = dm.Graph(torch.tensor([[0, 1, 2], [0, 0, 0]]), (3, 1))
    with pytest.raises(ValueError, match=re.escape("shape [1, 8]")):
        dm.nn.DAGNN(8, 2, normalize=False, add_self_loops=False)(torch.ones(3, 8), graph)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
def test_a_traced_op_refuses_another_size():
    edge_index = torch.randint(5, (2, 9))
    traced = torch.jit.trace(lambda x: dm.drop_message(x, edge_index, p=0.0), torch.ones(50, 4))
    with pytest.raises(RuntimeError, match="does not fit the graph"):
        traced(torch.ones(5, 4))
