"""Models that gather and scatter in plain torch."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.utils import scatter, softmax, to_torch_csr_tensor

import dropmessage_kernels as dm
from bench import bench_whole, whole_models

from .. import oracle
from .test_convert import drawn_seed

pytestmark = [
    pytest.mark.filterwarnings("error:.*builds its message matrix", "error:.*dropped nothing"),
    pytest.mark.usefixtures("small_tiles"),
]
NODES, EDGES, WIDTH, P = 11, 70, 12, 0.3


@pytest.fixture
def small_tiles():
    with dm.set_tile_bytes(2048):
        yield


@pytest.fixture
def may_build():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*builds its message matrix")
        yield


class Model(nn.Module):
    """Its `forward` is `body(model, x, source, target)`."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.keep, self.lin = body, 1.0, nn.Linear(WIDTH, WIDTH)
        self.parts = nn.ModuleDict(parts)

    def forward(self, x, edge_index):
        return self.body(self, x, edge_index[0], edge_index[1])


def total(rows, target):
    return rows.new_zeros(NODES, *rows.shape[1:]).index_add(0, target, rows)


def hop(m, x, j, i):
    return total(m.lin(x[j] * x[i]).tanh() * m.keep, i)


def inputs():
    return torch.randn(NODES, WIDTH, dtype=float).requires_grad_(), torch.randint(NODES, (2, EDGES))


def converted(model, p=P, **options):
    return dm.convert(copy.deepcopy(model.double()), p, verbose=False, **options)


def run(model, given, function=None):
    out = (model if function is None else function)(*given)
    leaves = [t for t in (*given, *model.parameters()) if t.requires_grad]
    return out, torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)


def check(stock, ours, function=None, columns=WIDTH):
    """In training, `ours` is `stock` with the oracle's mask."""
    given = inputs()
    keep = oracle.factors(given[1][0], columns, P, drawn_seed())
    actual = run(ours, given, function)
    for module in stock.modules():
        module.keep = keep
    assert_close(actual, run(stock, given))
    return given


@pytest.mark.parametrize(
    ("name", "compiled"), [*[(name, False) for name in bench_whole.RATES], ("MeshGraphNet", True)]
)
def test_published_shapes_are_the_same_models(name, compiled):
    element, pos, edge_index = bench_whole.inputs_of(name, 2000)
    stock, given = getattr(whole_models, name)(WIDTH, 2), (element, pos.double(), edge_index)
    ours = converted(stock, bench_whole.RATES[name]).eval()
    torch.compiler.reset()
    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else None
    assert_close(run(ours, given, function), run(stock, given))
    assert not torch.allclose(ours.train()(*given), stock(*given))


@pytest.mark.parametrize("example", [EDGES, 5], ids=["more edges", "more nodes"])
@pytest.mark.usefixtures("may_build")
def test_export_with_named_dimensions(example):
    def body(m, x, j, i):
        return torch.zeros_like(x).index_add(0, i, m.lin(x[j] * x[i]).tanh() * x[j].sin())

    stock, (x, edges) = Model(body), inputs()
    shapes = ({0: torch.export.Dim("nodes")}, {1: torch.export.Dim("edges")})
    given = x.detach(), edges[:, :example].clone()
    program = torch.export.export(converted(stock).eval(), given, dynamic_shapes=shapes)
    for fewer in (edges[:, :20] % 9, edges[:, :4] % 9):
        assert_close(program.module()(x[:9], fewer), stock(x[:9], fewer))


def test_a_class_that_belongs_to_no_module():
    names = {"Model": Model, "hop": hop}
    exec("class Own(Model):\n def forward(m, x, edges): return hop(m, x, *edges)", names)
    stock = names["Own"](None)
    check(stock, converted(stock))

    names = {"LGConv": pyg.LGConv}
    exec("class Own(LGConv):\n def forward(m, x, edges): return LGConv.forward(m, x, edges)", names)
    given = inputs()
    assert_close(converted(names["Own"](), 0.0)(*given), pyg.LGConv()(*given))


@pytest.mark.parametrize(
    ("name", "matrices"), [("SchNet", 0), ("PaiNN", 0), ("EGNN", 0), ("MeshGraphNet", 2)]
)
def test_backward_gets_only_the_edge_states(name, matrices):
    given, saved = bench_whole.inputs_of(name, 2000), {}
    ours = dm.convert(getattr(whole_models, name)(WIDTH, 3), {"*#*": P}, verbose=False)

    def pack(tensor):
        if tensor.shape[:1] == given[2].shape[1:] and tensor.shape[1:].numel() > 8:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        ours(*given)
    assert len(saved) == matrices


def test_a_small_graph_is_built_at_any_width(monkeypatch):
    """Were only its widest values deferred, each layer would compute all earlier ones again."""
    model = dm.convert(whole_models.MeshGraphNet(256, 2), P, verbose=False)
    monkeypatch.setattr("dropmessage_kernels.lazy.lowering.run_program", None)
    with dm.set_tile_bytes(None):
        assert model(*bench_whole.inputs_of("MeshGraphNet", 100)).isfinite().all()


def with_others(m, x, j, i):
    """A degree, a virtual node and two poolings are no sums of messages."""
    batch = torch.arange(NODES) // 4
    x = x + scatter(x, batch, reduce="mean")[batch]
    degree = total(x.new_ones(EDGES), i).clamp(min=1)
    pooled = scatter(m.lin.weight[batch], batch).sum() + total(x[i], i).mean()
    return hop(m, x, j, i) / degree[:, None] + pooled


def batched(m, x, j, i):
    rows = torch.stack([x, -x])[:, j] * torch.stack([x, x])[:, i]
    keep = m.keep if isinstance(m.keep, float) else m.keep.view(EDGES, 2, -1).transpose(0, 1)
    return rows.new_zeros(2, NODES, WIDTH).index_add(1, i, rows * keep)


def onto_the_nodes(m, x, j, i):
    return x.clone().index_add_(0, i, x[j].sin() * m.keep).tanh()


def by_both_ends(m, x, j, i):
    """Gathered by the targets, and summed by the sources."""
    return total(m.lin(x[j] - x[i])[:, :6].repeat(1, 2) * m.keep, j)


def negative(m, x, j, i):
    return total(x[j - NODES].tanh() * x[i, None, :1][:, 0] * x.repeat(1, 2)[i, 3:15] * m.keep, i)


def changes_the_nodes(m, x, j, i):
    x = x * 1
    rows = x[j] * 2
    x += 1
    return total(rows * m.keep, i) + x


@pytest.mark.parametrize(
    "body", [hop, with_others, batched, onto_the_nodes, by_both_ends, negative, changes_the_nodes]
)
@pytest.mark.parametrize("way", ["tiles", "small", "compiled"])
def test_the_mask_is_on_the_sum_of_messages_alone(body, way):
    if body is changes_the_nodes and way == "compiled":
        warnings.filterwarnings("ignore", ".*builds")  # a tracer cannot go back for a copy
    stock = Model(body)
    ours, columns = converted(stock), WIDTH * (1 + (body is batched))
    torch.compiler.reset()
    function = (
        torch.compile(ours, backend="aot_eager", fullgraph=True) if way == "compiled" else None
    )
    with dm.set_tile_bytes(None if way == "small" else 2048):
        given = check(stock, ours, function, columns)
    (row,) = dm.explain(ours, *given)
    assert row.fused
    assert row.bytes_avoided == EDGES * columns * 8
    assert row.line.startswith(__file__)


def near_edges(m, x, j, i):
    is_near = (x[j, 0] - x[i, 0]).abs() < 1
    return total(x[j][is_near], i[is_near])


def in_segments(m, x, j, i):
    return torch.segment_reduce(x[j[i.argsort()]], "sum", lengths=i.bincount(minlength=NODES))


def in_pairs(m, x, j, i):
    return total(x[torch.stack([j, i]).t()].prod(1), i)


@pytest.mark.usefixtures("may_build")
@pytest.mark.parametrize("body", [near_edges, in_segments, in_pairs])
def test_a_sum_that_is_built_still_drops(body):
    stock, given = Model(body), inputs()
    assert_close(run(converted(stock, 0.0), given), run(stock, given))
    assert not torch.allclose(converted(stock)(*given), stock(*given))


def test_forces_that_are_summed_from_the_edges_are_no_messages():
    def body(m, x, j, i):
        gap = x[:, :3][j] - x[:, :3][i]
        energy = total(gap.square().sum(1, True) * x[j] * m.keep, i).sin().sum()
        return total(torch.autograd.grad(energy, gap, create_graph=True)[0], i)

    stock = Model(body)
    check(stock, converted(stock))


@pytest.mark.usefixtures("may_build")
@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("start", ["zeros", "ones", "nodes"])
def test_what_the_result_starts_from_takes_part_as_in_torch(how, include_self, start):
    def body(m, x, j, i):
        out = {"zeros": torch.zeros_like(x), "ones": torch.zeros_like(x).add_(1), "nodes": x * 1}
        index, rows = i[:, None].expand(-1, WIDTH), x[j] - x[i]
        return out[start].scatter_reduce_(0, index, rows, how, include_self=include_self)

    x, edge_index = inputs()
    given, stock = (x.detach().round().requires_grad_(), edge_index % (NODES - 1)), Model(body)
    assert_close(run(converted(stock, 0.0), given), run(stock, given))
    assert dm.explain(converted(stock), *given)[0].fused
    assert dm.explain(converted(stock, 0.0), *given)[0].fused or start != "zeros"


def test_a_slice_of_a_linear_map_may_be_summed_by_either_end():
    def body(m, x, j, i):
        part = (m.lin(torch.cat([x[j], x[i]], 1)[:, 4:16]) * x[j]).tanh()[:, 2:11]
        return total(part, i) - 2 * total(part, j)

    stock, given = Model(body), inputs()
    assert_close(run(converted(stock, 0.0), given), run(stock, given))


def attention(m, x, j, i):
    weight = softmax((x[j] * x[i]).sum(1), i, num_nodes=NODES)
    return total(weight[:, None] * x[j] * m.keep, i)


def test_several_sums_need_names():
    stock = Model(attention)
    with pytest.raises(ValueError, match=r"(?s)#0  \S*test_by_hand.py:\d+.*#1.*#2"):
        converted(stock)(*inputs())
    converted(stock).eval()(*inputs())
    given = check(stock, ours := converted(stock, {"#2": P}))
    assert [row.name for row in dm.explain(ours, *given)] == ["#0", "#1", "#2"]


def test_a_helper_module_cannot_hide_a_normaliser():
    class Total(nn.Module):
        def forward(self, rows, target):
            return total(rows, target)

    def body(m, x, j, i):
        gate = (x[j] + x[i]).sigmoid()
        return m.parts.total(gate * x[j], i) / (m.parts.total(gate, i) + 1)

    with pytest.raises(ValueError, match=r"parts\.total#1"):
        converted(Model(body, total=Total()))(*inputs())


def test_a_loop_of_hops_needs_no_names_and_has_a_mask_for_each():
    def body(m, x, j, i):
        found = []
        for _ in range(2):
            found.append(total((x * 0 + 1)[j], i))
            x = found[-1]
        return found

    assert not torch.equal(*converted(Model(body))(*inputs()))


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"*#0": 0.1}, [{"#0": 0.1}] * 2),
        ({"parts.a#1": 0.0, "*": 0.2}, [0.2, {"#1": 0.0, "#*": 0.2}]),
        ({"*": 0.2, "parts.a#1": 0.0}, [0.2, 0.2]),
        ({"#*": 0.3}, [{"#*": 0.3}, 0.0]),
    ],
)
def test_patterns_choose_sums(rates, expected):
    ours = converted(Model(hop, a=Model(hop)), rates)
    assert [module.message_dropout for module in (ours, ours.parts.a)] == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"p": {"parts.b#0": 0.1}}, ValueError, "matches no layer"),
        ({"p": lambda *_: {"first": 0.1}}, ValueError, 'names its sums "#0"'),
        ({"layers": "*#0"}, ValueError, "matches no layer"),
        ({"by_hand": "yes"}, TypeError, "got 'yes'"),
    ],
)
def test_bad_choices_are_named(options, error, message):
    with pytest.raises(error, match=message):
        converted(Model(hop, a=Model(hop)), **options)


def test_each_sum_has_its_mode():
    def body(m, x, j, i):
        return total(x[j], i), total(x[j] * 1, i)

    ours = converted(Model(body), {"#*": 0.5}, drop_mode={"#1": "edge"})
    elements, edges = ours(torch.ones(NODES, WIDTH), inputs()[1])
    assert elements.std(1).max() > 0 == edges.std(1).max()


def test_a_model_that_drops_nothing_says_so():
    with pytest.warns(RuntimeWarning, match="dropped nothing"):
        converted(Model(lambda m, x, j, i: m.lin(x)))(*inputs())


def calls_its_part(m, x, j, i):
    return m.parts.a(x, torch.stack([j, i])) + hop(m, x, j, i)


@pytest.mark.parametrize(
    "part",
    [
        lambda: Model(lambda m, x, j, i: total(x[j].tanh(), i)),
        lambda: pyg.GATConv(WIDTH, WIDTH),
        lambda: pyg.GCNConv(WIDTH, WIDTH),
        lambda: pyg.TransformerConv(WIDTH, WIDTH),
    ],
)
@pytest.mark.parametrize("options", [{"layers": lambda name, _: not name}, {"p": {"#*": P}}])
def test_the_sums_of_a_part_are_not_its_parents(part, options):
    stock = Model(calls_its_part, a=part())
    check(stock, converted(stock, by_hand=True, **options))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_our_own_ops_are_left_alone(backend):
    def body(m, x, j, i):
        graph = dm.Graph(torch.stack([j, i]), NODES, edge_weight=x[:, 0].detach()[j])
        options = {"p": 0.0, "backend": backend}
        mapped = dm.map_messages(
            lambda a: softmax(a, i, num_nodes=NODES), graph, source=x, **options
        )
        return hop(m, x, j, i) + dm.drop_message(x, graph, **options) + mapped

    stock = Model(body)
    check(stock, converted(stock))


def test_beside_pygs_layers_it_has_to_be_asked_for():
    stock, given = Model(calls_its_part, a=pyg.GCNConv(WIDTH, WIDTH)).double(), inputs()
    ours = converted(stock, {"*": 0.0})
    assert type(ours) is Model
    assert list(dm.explain(ours, *given).by_hand) == [""]
    assert not torch.allclose(dm.convert(ours, {"#*": P}, by_hand=True)(*given), stock(*given))
    assert type(dm.convert(ours, P)) is not Model
    assert type(dm.convert(ours, P, by_hand=False)) is Model


def test_it_is_pickled_and_reverted():
    stock = Model(calls_its_part, a=pyg.GCNConv(WIDTH, WIDTH))
    ours = pickle.loads(pickle.dumps(converted(stock, {"#*": P}, by_hand=True)))
    assert list(ours.state_dict()) == list(stock.state_dict())
    check(copy.deepcopy(stock), ours)
    with pytest.raises(RuntimeError, match=r"dm\.revert"):
        torch.jit.trace(ours, inputs())
    assert vars(dm.revert(ours)).keys() == vars(stock).keys()
    assert b"dropmessage_kernels" not in pickle.dumps(ours)


def test_under_torch_func_it_builds_and_says_so():
    (x, edge_index), stock = inputs(), Model(hop).double()
    with pytest.warns(RuntimeWarning, match=r"torch\.func is active"):
        found = [
            torch.func.grad(lambda x, m=m: m(x, edge_index).sum())(x)
            for m in (converted(stock, 0.0), stock)
        ]
    assert_close(*found)


def test_an_interrupt_leaves_no_mode_behind():
    def interrupted(*_):
        raise KeyboardInterrupt

    ours = converted(Model(calls_its_part, a=Model(interrupted)), layers=lambda name, _: not name)
    with pytest.raises(KeyboardInterrupt):
        ours(*inputs())
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_edge_features_in_a_batch_object_are_no_messages():
    class OnBatch(nn.Module):
        def forward(self, batch):
            source, target = batch.edge_index
            return total(batch.x[source], target), total(batch.edge_attr, target)

    batch = Data(*inputs(), torch.randn(EDGES, WIDTH))
    assert_close(converted(OnBatch())(batch)[1], OnBatch()(batch)[1])


def test_under_autocast():
    (x, edge_index), stock = inputs(), Model(hop)
    ours = dm.convert(copy.deepcopy(stock), verbose=False)
    with torch.autocast("cpu"):
        found = [run(model, (x.float(), edge_index)) for model in (ours, stock)]
    assert_close(*found, atol=0.2, rtol=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_module_draws_the_same_mask(reentrant):
    def body(m, x, j, i):
        return checkpoint(m.parts.a, x, torch.stack([j, i]), use_reentrant=reentrant)

    (x, edge_index), stock = inputs(), Model(body, a=Model(hop))
    ours, stock.parts.a.keep = (
        converted(stock),
        oracle.factors(edge_index[0], WIDTH, P, drawn_seed()),
    )
    leaves = [x.detach().requires_grad_() for _ in range(2)]
    for model, leaf in zip((ours, stock), leaves, strict=True):
        model(leaf, edge_index).sin().sum().backward()
    assert_close(*[leaf.grad for leaf in leaves])


def test_a_checkpoint_around_a_plain_function_is_refused():
    ours = converted(Model(lambda m, *given: checkpoint(hop, m, *given, use_reentrant=False)))
    with pytest.raises(NotImplementedError, match=r"test_by_hand\.py:\d+, inside an autograd"):
        ours(*inputs())


class Doubling(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


@pytest.mark.parametrize(
    "opaque",
    [
        Doubling.apply,
        torch.jit.trace(torch.sin, torch.ones(1)),
        lambda rows: torch.fft.irfft(torch.fft.rfft(rows).conj()),
    ],
)
def test_what_is_not_followed_is_built_and_masked_with_one_warning(opaque):
    stock = Model(lambda m, x, j, i: total(opaque(x[j] * x[i]).tanh() * m.keep, i))
    ours = converted(stock)
    with pytest.warns(RuntimeWarning, match=r"builds its message .*test_by_hand\.py:\d+") as seen:
        given = check(stock, ours)
    assert len(seen) == 1
    assert dm.explain(ours, *given)[0].way == "built"
    ours(*given)  # and no further warning


def test_several_edge_sets_and_triplets():
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randint(EDGES, (2, 300), generator=generator)
    far = torch.randint(NODES, (2, 45), generator=generator)

    def body(m, x, j, i):
        state = m.lin(x[j] * x[i])
        angles = (state[first] * state[second]).tanh()
        state = state + torch.zeros_like(state).index_add(0, second, angles)
        return total(state, i) + total(x[far[0]].sin() * x[far[1]], far[1])

    stock, given = Model(body), inputs()
    ours = converted(stock, {"#*": P})
    assert_close(run(ours.eval(), given), run(stock, given))
    assert [row.fused for row in dm.explain(ours, *given)] == [True] * 3


def test_a_filter_in_a_pyg_layers_forward_is_deferred():
    filters = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh())
    stock = pyg.models.schnet.CFConv(WIDTH, WIDTH, WIDTH, filters, 5.0)
    given = (*inputs(), torch.rand(EDGES, dtype=float), torch.randn(EDGES, 4, dtype=float))
    ours = converted(stock, 0.0)
    assert_close(run(ours, given), run(stock, given))
    assert dm.explain(ours, *given)[0].bytes_kept < EDGES * WIDTH * 8


@pytest.mark.usefixtures("may_build")
def test_explain_sees_into_a_batch_object():
    class OnBatch(pyg.MessagePassing):
        def forward(self, batch):
            batch.x = self.propagate(batch.edge_index, x=batch.x)
            batch.edge_attr = batch.edge_attr.roll(1).tanh()
            return batch

    (x, edge_index), e = inputs(), torch.randn(EDGES, WIDTH, dtype=float, requires_grad=True)
    (row,) = dm.explain(converted(OnBatch()), Data(x, edge_index, e))
    assert row.bytes_kept >= EDGES * WIDTH * 8


@pytest.mark.parametrize("make", [pyg.GCNConv, pyg.TAGConv])
def test_explain_claims_nothing_where_stock_multiplies(make):
    (x, edge_index), layer = inputs(), converted(make(WIDTH, WIDTH))
    adj_t = to_torch_csr_tensor(edge_index, torch.ones(EDGES, dtype=float), NODES)
    assert dm.explain(layer, x, adj_t)[0].bytes_avoided == 0
    assert dm.explain(layer, x, edge_index)[0].bytes_avoided > 0


def test_explain_takes_no_virtual_node_for_edges():
    def body(m, x, j, i):
        batch = torch.arange(NODES) // 4
        return m.parts.a(x + scatter(x, batch)[batch], torch.stack([j, i]))

    assert dm.explain(converted(Model(body, a=pyg.LGConv())), *inputs()).by_hand == {}


@pytest.mark.slow
def test_it_needs_no_pyg(pytestconfig):
    code = """if True:
        import pickle, sys
        sys.modules["torch_geometric"] = None
        import dropmessage_kernels as dm, torch
        from bench.whole_models import MeshGraphNet
        model = pickle.loads(pickle.dumps(dm.convert(MeshGraphNet(16, 2), 0.5)))
        given = torch.zeros(9, dtype=int), torch.randn(9, 3), torch.randint(9, (2, 40))
        assert not torch.equal(model(*given), dm.revert(model)(*given))
        assert len(dm.explain(dm.convert(model), *given)) == 2
    """
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)
