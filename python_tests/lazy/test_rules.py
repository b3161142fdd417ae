"""Whatever a layer's `message` does with its lazy values, the result is stock PyG's."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_geometric.typing import OptTensor
from torch_geometric.utils import softmax

import dropmessage_kernels as dm

from ..nn.test_zoo import ALMOST_NONE, run

pytestmark = [
    pytest.mark.filterwarnings("ignore:dm.convert", "ignore:.*builds its message matrix"),
    pytest.mark.usefixtures("tiny_tiles"),
]
NODES, EDGES, WIDTH = 7, 20, 6


class Any(pyg.MessagePassing):
    """Its message is `body(layer, x_j, x_i, edge features, edge weight)`."""

    def __init__(self, body, **options):
        super().__init__(**{"node_dim": 0} | options)
        self.body, self.kept = body, None
        self.lin, self.att = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Parameter(torch.randn(1, 2, 3))

    def forward(self, x, edge_index, e, w):
        self.x, self.kept = x * 1, None
        out = self.propagate(edge_index, x=self.x, e=e * 1 if self.body in CHANGING else e, w=w * 1)
        self.x = None
        return out if self.kept is None else (out, self.kept * 1)

    def message(self, x_j, x_i, e: OptTensor, w: OptTensor, index):
        self.index = index
        return self.body(self, x_j, x_i, e, w)


def inputs():
    shapes = {"x": (NODES, WIDTH), "e": (EDGES, WIDTH), "w": (EDGES,)}
    leaves = {
        name: torch.randn(shape, dtype=float).requires_grad_() for name, shape in shapes.items()
    }
    return {**leaves, "edge_index": torch.randint(NODES, (2, EDGES))}


def check(body, backend=None, **options):
    """Returns the report on the converted layer."""
    stock, given = Any(body, **options).double(), inputs()
    ours, built = (dm.convert(copy.deepcopy(stock), 0.3, verbose=False) for _ in range(2))
    built.register_message_forward_hook(lambda *_: None)
    torch.compiler.reset()
    function = backend and torch.compile(ours, backend=backend, fullgraph=True)
    dropped = run(ours, given, function)
    torch.testing.assert_close(dropped, run(built, given))
    assert not torch.allclose(dropped[0][0], run(stock, given)[0][0])
    if not backend:
        ours.message_dropout = ALMOST_NONE
        torch.testing.assert_close(run(ours, given), run(stock, given))
    return dm.explain(ours, **given)[0]


def heads(value):
    return value.view(-1, 2, 3)


FUSED = {
    "scaled": lambda m, j, i, e, w: -(2 * j / 3) * w[:, None],
    "difference": lambda m, j, i, e, w: (1 - j) - i + e,
    "gate": lambda m, j, i, e, w: w.unsqueeze(1) * F.leaky_relu(j + i + e, 0.3) * 2,
    "by head": lambda m, j, i, e, w: heads(j) * heads(e)[:, :, :1] * w.view(-1, 1, 1),
    "dot": lambda m, j, i, e, w: heads(j) * (heads(i) * heads(j + e)).sum(-1, keepdim=True),
    "gated dot": lambda m, j, i, e, w: (
        heads(j) * (heads(i + j + e).relu() * m.att).sum(2)[..., None]
    ),
    "score": lambda m, j, i, e, w: heads(j) * (heads(j) * m.att).sum(-1).exp().unsqueeze(-1),
    "linear": lambda m, j, i, e, w: m.lin(j) @ m.lin.weight - i,
    "in-place relu": lambda m, j, i, e, w: F.relu(j + e, inplace=True),
    "on nodes": lambda m, j, i, e, w: F.dropout(j.tanh(), 0.5, False).contiguous(),
    "broadcast": lambda m, j, i, e, w: j[:, None] * heads(e)[:, :, :1],
    "divided": lambda m, j, i, e, w: j / (i.sum(-1, keepdim=True).abs() + 1),
    "cast": lambda m, j, i, e, w: (j.to(torch.float64) * (w > 0)[:, None]).type_as(i),
    "used twice": lambda m, j, i, e, w: j + j * 3,
    "shape": lambda m, j, i, e, w: j.reshape(j.size(0), *j.shape[1:]) * j.new_ones(len(i), 1),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("options", [{}, {"aggr": "mean", "flow": "target_to_source"}], ids=str)
def test_these_run_in_a_kernel(name, options):
    is_by_hand = name in (
        "score",
        "scaled",
        "by head",
        "on nodes",
        "broadcast",
        "cast",
        "used twice",
        "shape",
    )
    assert check(FUSED[name], **options).way == ("kernel" if is_by_hand else "generated")


def changes_the_value(m, j, i, e, w):
    earlier, view = j * 2, heads(j)
    j.mul_(3)[:, 0] = 1
    return earlier + view.flatten(1)


def assigns(m, j, i, e, w):
    heads(j)[:, 0] = 0
    return j


def changes_the_nodes(m, j, i, e, w):
    out = j + e
    m.x[:, :2].data.zero_()
    m.x += 1
    return out


def changes_an_operand(m, j, i, e, w):
    out = j + e
    e[0] = 5
    return out


CHANGING = (changes_an_operand,)


def keeps_a_value(m, j, i, e, w):
    m.kept = j - i
    return j


def keeps_the_message(m, j, i, e, w):
    m.kept = j * w[:, None]
    return m.kept


def gathers_without_grad(m, j, i, e, w):
    with torch.no_grad():
        scale = (j * 2).norm()
    return j / scale


def hooks_late(m, j, i, e, w):
    out = 2 * j
    if j.requires_grad:
        j.register_hook(torch.neg)
    return out


def softmax_by_target(m, j, i, e, w):
    return softmax(m.lin(j - i), m.index, num_nodes=NODES) * j


def adds_in_place(m, j, i, e, w):
    out = m.lin(j - i)
    out += e
    return out.tanh_()


TILED = {
    "a map of a difference": lambda m, j, i, e, w: m.lin(j - i) @ m.lin.weight,
    "another order of terms": lambda m, j, i, e, w: j + e + i,
    "changes the nodes": changes_the_nodes,
    "keeps a value": keeps_a_value,
    "keeps the message": keeps_the_message,
    "in a list": lambda m, j, i, e, w: torch.cat(tensors=[j, i], dim=1),
    "a filter": lambda m, j, i, e, w: j * e,
    "edge features alone": lambda m, j, i, e, w: F.silu(m.lin(e)),
    "parts": lambda m, j, i, e, w: (
        torch.stack((j * i).chunk(2, -1), 1)[:, 1, ::2] * (i + j)[..., :1]
    ),
    "along columns": lambda m, j, i, e, w: F.layer_norm(F.normalize(j - e).softmax(1), [WIDTH]),
    "a matrix for each edge": lambda m, j, i, e, w: heads(j).bmm(heads(e).transpose(1, 2)),
    "einsum": lambda m, j, i, e, w: torch.einsum("eab,eab,cab->ea", heads(j), heads(i), m.att),
    "a table": lambda m, j, i, e, w: j * m.lin.weight[(w > 0).long() - 1],
    "where": lambda m, j, i, e, w: j.where(j > i, 2**e).masked_fill(e < -1, 0.0).clamp(max=1),
    "softmax by target": softmax_by_target,
    "in place": adds_in_place,
}


@pytest.mark.parametrize("name", TILED)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_these_run_in_tiles(name, backend):
    assert check(TILED[name], backend).way == "generated"


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


HAZARDS = {
    "changes the value": changes_the_value,
    "assigns": assigns,
    "changes an operand": changes_an_operand,
    "used twice": lambda m, j, i, e, w: j * j.sin().mean(0),
    "all elements": lambda m, j, i, e, w: j * i.std(True),
    "no grad": gathers_without_grad,
    "a Function": lambda m, j, i, e, w: Reversed.apply(j),
    "a checkpoint": lambda m, j, i, e, w: checkpoint(torch.sin, j * 2, use_reentrant=False),
    "mixes edges": lambda m, j, i, e, w: j.view(WIDTH, -1).cumsum(0).view(-1, WIDTH),
    "a later Function": lambda m, j, i, e, w: e + Reversed.apply(m.lin(j) * w[:, None]),
    "a gate in a checkpoint": lambda m, j, i, e, w: checkpoint(
        torch.sin, (j + i).relu(), use_reentrant=False
    ),
    "a copy": lambda m, j, i, e, w: j.to(torch.float64, False, True).zero_() + j,
}


@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_these_are_gathered_and_right(name, backend):
    row = check(HAZARDS[name], backend)
    assert not row.fused
    assert row.reason


class Keeping(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.results.append(func(*args, **kwargs or {}))
        return self.results[-1]

    def __exit__(self, *error):
        super().__exit__(*error)
        assert all(type(result).__name__ != "Placeholder" for result in self.results)


WATCHERS = {
    "a profiler": lambda: torch.autograd.profiler.profile(record_shapes=True),
    "hooks on saved tensors": torch.autograd.graph.save_on_cpu,
    "a dispatch mode": Keeping,
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_whoever_keeps_the_results_of_ops_changes_nothing(watcher):
    def escapes_and_is_built(m, j, i, e, w):
        return Reversed.apply(j) + j.flip(0)

    def builds_what_is_saved(m, j, i, e, w):
        return (j - i).sigmoid().flip(0)

    for body in (*TILED.values(), *HAZARDS.values(), escapes_and_is_built, builds_what_is_saved):
        with WATCHERS[watcher]():
            check(body)


def test_scripted_code_gets_real_tensors():
    script = torch.jit.trace(torch.sin, torch.ones(1))
    assert "compiled code" in check(lambda m, j, i, e, w: script(j)).reason


def test_a_late_hook_sees_the_gradient():
    check(hooks_late)  # compares the gradients


def test_a_kept_value_gets_its_gradient():
    def body(m, j, i, e, w):
        m.gathered = j
        return 2 * j

    layer = dm.convert(Any(body).double(), verbose=False)
    out = layer(**inputs())
    layer.gathered.retain_grad()
    out.sum().backward()
    assert layer.gathered.grad.unique().tolist() == [2]


def test_a_hook_that_a_fused_product_has_bypassed_raises():
    def body(m, j, i, e, w):
        score = (i * j).sum(-1, keepdim=True).softmax(0)
        j.retain_grad()
        return j * score

    with pytest.raises(RuntimeError, match="would miss a part of the gradient"):
        dm.convert(Any(body).double(), verbose=False)(**inputs())


@pytest.mark.parametrize("reentrant", [False, True])
def test_message_runs_once_and_a_checkpoint_sees_the_same(reentrant):
    calls, given, gradients = [], inputs(), []

    def body(m, j, i, e, w):
        calls.append(1)
        return Reversed.apply(F.dropout(e) + m.lin(j))

    stock = Any(body).double()
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        layer, x = dm.convert(copy.deepcopy(stock), 0.3, verbose=False), given["x"].detach()
        torch.manual_seed(1)
        out = wrap(lambda x, layer=layer: layer(**given | {"x": x}), x.requires_grad_())
        out.sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)
    assert len(calls) == 3


def test_an_error_is_stock_pygs():
    layer = dm.convert(Any(lambda m, j, i, e, w: j + e[:, :4]).double(), 0.3, verbose=False)
    with pytest.raises(RuntimeError, match="must match the size"):
        layer(**inputs())
