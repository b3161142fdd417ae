"""The registered ops, and whole models under torch.compile."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dropmessage_kernels as dm

from .identities import IDENTITIES, loops_and_ones

MODELS = {
    "GCN": lambda: pyg.GCN(8, 8, 2),
    "GAT": lambda: pyg.GAT(8, 8, 2, heads=2),
    "GraphSAGE": lambda: pyg.GraphSAGE(8, 8, 2, aggr="max"),
    "GIN": lambda: pyg.GIN(8, 8, 2),
    "APPNP": lambda: pyg.APPNP(2, 0.1),
    "DAGNN": lambda: dm.nn.DAGNN(8, 2),
    "InputGATConv": lambda: dm.nn.InputGATConv(8, 4, 2),
}
FORMS = {"raw": lambda edge_index, nodes: edge_index, "Graph": dm.Graph}


@pytest.fixture(autouse=True)
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "dropmessage":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def test_opcheck(device):
    edge_index = torch.randint(5, (2, 12), device=device)
    shapes = [(5, 2, 3), (12, 2), (5, 2)]
    x, weight, score = (torch.randn(s, device=device, requires_grad=True) for s in shapes)
    rates = torch.rand(5, device=device)
    with Recorder() as recorder:
        outs = [
            dm.drop_message(x, edge_index, weight, rates, reduce="mean"),
            dm.drop_message(x, edge_index, weight, reduce="max"),
            dm.drop_attention(x, edge_index, score, score),
            dm.drop_rows(weight, rates, source=edge_index[0]),
        ]
        sum(out.sum() for out in outs).backward()
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("dropmessage::")}
    assert {op.name() for op in recorder.calls} == registered
    for op, args in recorder.calls.items():
        differentiable = not op.name().endswith(("thresholds", "attention_edges"))
        args = [
            a.detach().clone().requires_grad_(differentiable and a.is_floating_point())
            if torch.is_tensor(a)
            else a
            for a in args
        ]
        torch.library.opcheck(op, args)


def check_two_calls(op, x, backend):
    first, second = torch.compile(lambda x: (op(x), op(x)), fullgraph=True, backend=backend)(x)
    assert not first.equal(second)
    (first.sum() + 4 * second.sum()).backward()
    assert x.grad.equal(first + 4 * second)
    assert set(x.grad.flatten().tolist()) == {0, 2, 8, 10}


@pytest.mark.parametrize("name", IDENTITIES)
def test_compiled_calls_get_their_own_masks_and_backward_sees_them(device, name):
    loops, x = loops_and_ones(device)
    check_two_calls(IDENTITIES[name](loops, "auto"), x, "aot_eager")


@pytest.mark.parametrize("checkpointed", [False, True])
def test_masks_under_inductor(device, checkpointed):
    loops, x = loops_and_ones(device)
    op = IDENTITIES["GCNConv"](loops, "auto")
    run = (lambda x: checkpoint(op, x, use_reentrant=False)) if checkpointed else op
    check_two_calls(run, x, "inductor")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_twenty_batch_shapes_compile_once(counter, name, form):
    model = dm.convert(MODELS[name](), 0.3, verbose=False)
    compiled, counts = torch.compile(model, fullgraph=True, dynamic=True, backend=counter), set()
    for nodes in range(11, 31):
        x, results = torch.randn(nodes, 8, requires_grad=True), []
        graph = FORMS[form](torch.randint(nodes, (2, 3 * nodes + 1)), nodes)
        for run in (compiled, model):
            torch.manual_seed(nodes)
            results.append([out := run(x, graph), *torch.autograd.grad(out.sum(), x)])
        torch.testing.assert_close(*results)
        counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize("through", ["argument", "attribute"])
def test_twelve_rates_compile_at_most_twice(counter, through):
    loops, x = loops_and_ones("cpu")
    layer = dm.nn.APPNP(1, 0.0)

    def by_argument(p):
        return dm.drop_message(x, loops, p=p, seed=3)

    def by_attribute():
        return layer(x, loops, seed=3)

    function = by_argument if through == "argument" else by_attribute
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for p in torch.linspace(0.05, 0.9, 12).tolist():
        layer.message_dropout, args = p, [p] * (through == "argument")
        assert compiled(*args).equal(function(*args))
    assert counter.frame_count <= 2


def test_a_compiled_call_checks_and_never_reuses_a_changed_graph():
    compiled = torch.compile(dm.drop_message, fullgraph=True, backend="aot_eager")
    x, edge_index = torch.eye(3), torch.tensor([[0], [1]])
    assert compiled(x, edge_index, p=0.0)[1].tolist() == [1, 0, 0]
    edge_index[0] = 2
    assert compiled(x, edge_index, p=0.0)[1].tolist() == [0, 0, 1]
    edge_index[0] = 3
    with pytest.raises(IndexError, match="index 3"):
        compiled(x, edge_index, p=0.0)


def test_the_profiler_sees_the_op():
    loops, x = loops_and_ones("cpu")
    with torch.autograd.profiler.profile() as profile:
        dm.drop_message(x, loops)
    assert "dropmessage::gather_reduce" in {event.name for event in profile.function_events}
