"""The registered ops, and whole models under torch.compile."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import to_torch_csr_tensor

import dropmessage_kernels as dm
from dropmessage_kernels.backends.interface import Call
from dropmessage_kernels.ops import dispatch
from dropmessage_kernels.ops.arguments import read_graph, read_mask

from ..identities import IDENTITIES, loops_and_ones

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


def every_primitive(graph, x, weight, score, rates, tiles):
    call = Call(
        read_graph(graph, None, x, "auto")[0],
        read_mask(0.5, True, "node", 1, 0, 5, x.device),
        "auto",
    )
    peaks = x.detach()
    tied = dispatch.run("tied_sum", x, peaks, peaks, "source", "target", call)
    identity = (torch.arange(6), torch.arange(5, dtype=torch.int32), 5, False, "rows", call)
    on_cpu = (
        [dispatch.run("sparse_messages", score[:, 0], weight[:, 0], None, *identity)]
        if x.is_cpu
        else []
    )
    with dm.set_tile_bytes(64):
        in_tiles = [dm.map_messages(torch.mul, graph, source=x, target=x, seed=1)] if tiles else []
    return [
        *on_cpu,
        *in_tiles,
        dm.drop_message(x, graph, weight, rates, reduce="mean", seed=1),
        dm.drop_message(x, graph, weight, reduce="max", seed=1),
        dm.drop_attention(x, graph, score, score, seed=1),
        tied,
    ]


def is_peak(op, argument):
    return "tied_sum" in op.name() and argument.name in ("x", "best")


@pytest.mark.parametrize("overload", ["default", "sorted"])
@pytest.mark.slow
def test_opcheck(device, monkeypatch, overload):
    edge_index = torch.randint(5, (2, 12), device=device)
    shapes = [(5, 2, 3), (12, 2), (5, 2)]
    inputs = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
    rates, graph = torch.rand(5, device=device), edge_index
    expected = every_primitive(graph, *inputs, rates, overload != "sorted")
    with monkeypatch.context() as patch, Recorder() as recorder:
        if overload == "sorted":
            graph = dm.Graph(edge_index, 5).prepare()
            patch.setattr(torch.compiler, "is_compiling", lambda: True)
        outs = every_primitive(graph, *inputs, rates, overload != "sorted")
        gradients = torch.autograd.grad(outs, inputs, outs)
        dm.drop_rows(inputs[1], rates, source=edge_index[0])
    torch.testing.assert_close(outs, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, expected))

    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("dropmessage::")]
    names = [name for name in names if not name.startswith("dropmessage::program")]  # composite
    registered = {name for name in names if name.endswith(".sorted") == (overload == "sorted")}
    registered = {name for name in registered if device == "cpu" or "sparse" not in name}
    calls = {op: args for op, args in recorder.calls.items() if op.name() in registered}
    assert {op.name() for op in calls} == registered
    for op, args in calls.items():
        constant = "thresholds" in op.name() or "attention_gradients" in op.name()
        args = [
            value.detach().clone().requires_grad_(
                value.is_floating_point() and not constant and not is_peak(op, argument)
            )
            if torch.is_tensor(value)
            else value
            for value, argument in zip(args, op._schema.arguments, strict=True)
        ]  # fmt: skip
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_a_prepared_graph_can_be_captured_whole(name):
    """Inductor's CUDA graphs leave out an op that is tagged unsafe, and replay the others on
    copies of their inputs."""
    ops = []

    def on_copies(graph, _):
        ops.extend(n.target for n in graph.graph.nodes if "dropmessage" in str(n.target))
        return make_boxed_func(
            lambda *args: graph(*[a.clone() if torch.is_tensor(a) else a for a in args])
        )

    model, results = dm.convert(MODELS[name](), 0.3, verbose=False), []
    compiled = torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=on_copies))
    x, graph = torch.randn(9, 8, requires_grad=True), dm.Graph(torch.randint(9, (2, 40)), 9)
    for run in (compiled, model):
        torch.manual_seed(1)
        results.append([out := run(x, graph.prepare()), *torch.autograd.grad(out.sum(), x)])
    torch.testing.assert_close(*results)
    assert len(ops) >= 2
    assert not [op for op in ops if torch.Tag.cudagraph_unsafe in op.tags]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["GCN", "GAT", "GraphSAGE"])
def test_reduce_overhead_captures_a_prepared_graph(name):
    model = dm.convert(MODELS[name](), 0.3, verbose=False).cuda()
    compiled, skips = torch.compile(model, mode="reduce-overhead"), counters["inductor"]
    x, before, outs = torch.randn(50, 8, device="cuda"), skips["cudagraph_skips"], []
    graph = dm.Graph(torch.randint(50, (2, 900)), 50).prepare().to("cuda")
    for _ in range(5):
        model.zero_grad()
        (out := compiled(x, graph)).sum().backward()
        outs.append(out.detach().clone())
    assert skips["cudagraph_skips"] == before
    assert not torch.equal(*outs[-2:])
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(compiled.eval()(x, graph), model(x, graph))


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
@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GIN"])
def test_a_sparse_matrix_makes_no_more_pieces_than_stock(name):
    options = {"cached": True} if name == "GCN" else {}
    stock = getattr(pyg, name)(8, 16, 3, 4, norm="batch_norm", **options)
    x, adj_t = torch.randn(20, 8), to_torch_csr_tensor(torch.randint(20, (2, 60)), size=20)
    pieces = []
    for model in (dm.convert(copy.deepcopy(stock), 0.3, verbose=False), stock):
        model(x, adj_t)  # stock GCN fails to normalise under the compiler
        torch.compiler.reset()
        torch.compile(model, backend=(counter := CompileCounterWithBackend("eager")))(x, adj_t)
        pieces.append(counter.frame_count)
    assert 0 < pieces[0] <= pieces[1]
