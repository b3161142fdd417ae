"""Generated kernels against torch's tiles on the reference back end, and against the matrix."""

import functools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dropmessage_kernels as dm
from dropmessage_kernels.generated import cpu
from dropmessage_kernels.ops import program
from dropmessage_kernels.ops.rowwise import OPERATIONS

from .. import oracle
from ..conftest import Target, usable
from ..lazy import test_random_messages as properties

pytestmark = [
    pytest.mark.filterwarnings("error:a message runs in torch's tiles"),
    pytest.mark.usefixtures("small_graphs_compile"),
]
SOURCES, TARGETS, EDGES, WIDTH = 7, 11, 110, 18
CPU, TRITON = Target("cpu", "cpu"), Target("triton", "cpu")
GPU = pytest.param(Target("triton", "cuda"), marks=pytest.mark.gpu)


def on(*targets):
    return pytest.mark.parametrize("target", [*targets, GPU], ids="-".join)


def case(dtype=torch.float64, device="cpu"):
    """A hub beyond two chunks, repeated edges, and a node without edges on each side."""
    edge_index = torch.stack([torch.randint(n - 1, (EDGES,)) for n in (SOURCES, TARGETS)])
    edge_index[1, :100] = torch.where(torch.arange(100) < 97, 2, 0)
    shapes = [(SOURCES, WIDTH), (TARGETS, WIDTH), (EDGES, WIDTH), (WIDTH, WIDTH), (WIDTH,)]
    tensors = [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    ids = {"edge_id": torch.randperm(EDGES) << 33, "source_id": torch.randperm(SOURCES)}
    moved = {name: tensor.to(device) for name, tensor in ids.items()}
    return dm.Graph(edge_index.to(device), (SOURCES, TARGETS), **moved), tensors, ids


def run(monkeypatch, body, graph, tensors, backend, sinks, mask=None):
    """A program of one step, `body(j, i, e, weight, bias)`, with any sinks. Each takes the mask."""
    name = f"test.{id(body)}"
    monkeypatch.setitem(OPERATIONS, name, KEPT.setdefault(name, body))
    kinds = ["source", "target", "edge", "shared", "shared"]
    sample = body(*[t[:1] for t in tensors[:3]], *tensors[3:])
    step = [name, [{"input": place} for place in range(5)], []]
    fields, inputs = [None, 0, None, 0, "message"], list(tensors)
    if mask is not None:
        p, mode = mask
        rates = dm.mask.thresholds_of(torch.as_tensor(p)).to(sample.device)
        inputs += [torch.tensor([5], device=sample.device), rates]
        kinds += ["shared", "source" if rates.dim() else "shared"]
        by_value = [0, {"input": 6}] if rates.dim() else [int(rates), None]
        fields = [{"input": 5}, *by_value, 3, mode]
    typed = [list(sample.shape[1:]), {"dtype": str(sample.dtype).removeprefix("torch.")}]
    ends = [[how, [{"step": 0}] * (1 + (how in TWO_VALUES)), fields, *typed] for how in sinks]
    text = json.dumps([kinds, [step], ends, 8, None])
    return program.run_program(text, graph._plan, backend, inputs)


KEPT = {}  # so that no two bodies get one name
TWO_VALUES = ("var", "std", "softmax")


def derivatives(outs, tensors, order=1):
    found = list(outs)
    for left in reversed(range(order)):
        total = sum(
            (out * torch.arange(out.numel()).cos().view_as(out).to(out)).sum() for out in outs
        )
        outs = torch.autograd.grad(total, tensors, create_graph=left > 0, allow_unused=True)
        found += outs
        outs = [out for out in outs if out is not None]
    return found


def check(
    monkeypatch, target, body, sinks=("sum",), mask=None, order=1, dtype=torch.float64, **close
):
    graph, tensors, _ = case(dtype, usable(target).device)
    found = [
        derivatives(run(monkeypatch, body, graph, tensors, backend, sinks, mask), tensors, order)
        for backend in (target.backend, "reference")
    ]
    assert_close(*found, equal_nan=True, **close)


def heads(x):
    return x.view(len(x), 3, 6)


STEPS = [
    lambda a, b, w, c: a * b.sigmoid(), lambda a, b, w, c: F.softplus(a) - F.silu(b),
    lambda a, b, w, c: F.gelu(a) + F.elu(b) * c, lambda a, b, w, c: F.linear(a, w, c).tanh(),
    lambda a, b, w, c: F.layer_norm(a, [WIDTH], c, c), lambda a, b, w, c: F.normalize(a) + b.abs(),
    lambda a, b, w, c: (heads(a) * (heads(a) * heads(b)).sum(2, True)).flatten(1).sin(),
    lambda a, b, w, c: (heads(a).softmax(1) * heads(b).sum(1, True)).flatten(1),
    lambda a, b, w, c: torch.cat([a[:, 5:], b[:, :10:2]], 1).clamp(-0.5, 0.7),
    lambda a, b, w, c: F.linear(a[:, :2], w[:, :2]) + F.linear(b, w[:1]).cos(),
    lambda a, b, w, c: F.linear(heads(a), w[:6, :6]).flatten(1).relu(),
    lambda a, b, w, c: (heads(a)[:, :, :3] @ heads(b)).flatten(1).erf(),
    lambda a, b, w, c: torch.linalg.cross(heads(a), heads(b), dim=1).mT.flatten(1),
    lambda a, b, w, c: torch.maximum(a, b) - a.amax(1, True) + b.std(1, keepdim=True),
    lambda a, b, w, c: a.where(a > b, (b.square() + 1).rsqrt()) * (c.abs() + 1) ** 1.5,
    lambda a, b, w, c: a * F.embedding((b[:, 0] > 0).long() + (b[:, 1] > 0), w[:3]),
]  # fmt: skip
SINKS = [("sum", "edges"), ("mean", "max"), ("softmax", "min"), ("moments", "amax", "var")]
MASKS = [(0.3, "message"), None, (torch.linspace(0, 1, SOURCES), "node"), (0.2, "edge")]


@on(CPU, TRITON)
@pytest.mark.parametrize("seed", range(4))
def test_random_messages(monkeypatch, target, seed):
    """Between them, the seeds take every step and every sink."""
    order = random.Random(0).sample(STEPS, len(STEPS))

    def body(j, i, e, w, c):
        values, choice = [e, j * i], random.Random(seed).choice
        for step in order[seed % 4 :: 4]:
            values.append(step(values[-1], choice(values[:-1]), w, c))
        return values[-1]

    check(monkeypatch, target, body, SINKS[seed % 4], MASKS[seed % 4])


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(properties.PRECISIONS, 21)))
def test_a_converted_layer_keeps_what_stock_keeps(monkeypatch, backend, seed, precision):
    """The record's own property tests have graphs too small for a compiler."""
    usable(Target(backend, "cpu"))
    monkeypatch.setattr(dm, "convert", functools.partial(dm.convert, backend=backend))
    properties.test_it_keeps_what_stock_keeps(seed, precision)


@pytest.mark.parametrize("seed", [3, 10])
def test_its_dropout_has_the_gradient_of_finite_differences(seed):
    properties.test_with_random_dropout_the_gradient_is_the_finite_difference(seed)


@pytest.mark.filterwarnings("ignore:.*builds its message matrix")
@pytest.mark.parametrize("seed", range(1, 6))  # every mode, and both kinds of rate
def test_a_converted_layer_has_the_mask_of_the_built_matrix(seed):
    properties.test_the_mask_is_that_of_the_built_matrix(seed)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("seed", [2, 7, 15])
def test_a_message_by_hand(seed):
    properties.test_by_hand_in_each_idiom(seed)


def test_the_gather_for_older_tritons(monkeypatch):
    usable(TRITON)
    from dropmessage_kernels.generated import triton_template

    def body(j, i, e, w, c):
        return (heads(j) * (heads(i) * heads(e)).sum(2, True)).flatten(1)

    monkeypatch.setitem(triton_template.NAMES, "take", triton_template.take_flat)
    check(monkeypatch, TRITON, body)


def mlp(j, i, e, w, c):
    return F.linear(F.silu(F.linear(j * i + e.norm(dim=1, keepdim=True), w, c)), w)


@on(CPU, TRITON)
def test_forces_have_gradients(monkeypatch, target):
    """On Triton, the products are torch's, on several tiles."""
    with dm.set_tile_bytes(32 << 10):
        check(monkeypatch, target, mlp, ("max",), (0.3, "feature"), order=2)


@on(Target("cpu-baseline", "cpu"), Target("cpu-avx2", "cpu"), Target("cpu-avx512", "cpu"))
def test_each_instruction_set(monkeypatch, target):
    check(
        monkeypatch, target, mlp, mask=(0.3, "message"), dtype=torch.float32, atol=1e-3, rtol=1e-4
    )


def test_a_matrix_beyond_the_cache_is_torchs(monkeypatch):
    monkeypatch.setattr(cpu, "LIMITS", cpu.LIMITS._replace(weight_bytes=1000))
    with dm.set_tile_bytes(8 << 10), torch.profiler.profile() as profile:
        graph, tensors, _ = case()
        found = derivatives(run(monkeypatch, mlp, graph, tensors, "cpu", ["amin"]), tensors)
    assert sum(event.name == "aten::mm" for event in profile.events()) > 20
    assert_close(
        found, derivatives(run(monkeypatch, mlp, graph, tensors, "reference", ["amin"]), tensors)
    )


def edge_features(j, i, e, w, c):
    return e


@on(CPU, TRITON)
@pytest.mark.parametrize("mode", ["message", "node"])
def test_the_mask_is_the_oracles_at_every_rate(monkeypatch, target, mode):
    graph, tensors, ids = case(device=usable(target).device)
    for p in (0.0, 1 / 65536, 0.37, 1.0):
        (out,) = run(
            monkeypatch, edge_features, graph, tensors, target.backend, ["edges"], (p, mode)
        )
        factors = oracle.factors(graph.edge_index[0].cpu(), WIDTH, p, 5, 3, mode=mode, **ids)
        assert_close(out.cpu(), tensors[2].cpu() * factors)


@on(CPU, TRITON)
def test_ties_and_what_is_not_finite(monkeypatch, target):
    def body(j, i, e, w, c):
        return (
            (j + i.detach().round())
            .relu()
            .where(e < 1.3, c[:1] * 0 + torch.nan)
            .where(e > -1.3, -torch.inf)
        )

    check(monkeypatch, target, body, ("max", "min", "amax", "amin"))


@on(CPU, TRITON)
def test_the_gradient_of_a_tie_reaches_the_right_edges(monkeypatch, target):
    def body(j, i, e, w, c):
        return e - e.detach() + e.detach().round()

    check(monkeypatch, target, body, ("max", "amin"))


@on(CPU, TRITON)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_read_and_rounded_as_torch_does(monkeypatch, target, dtype):
    graph, tensors, _ = case(dtype, usable(target).device)
    bits = torch.randint(-(2**15), 2**15, (EDGES, WIDTH), dtype=torch.int16)
    if target.interpreted and dtype == torch.bfloat16:
        bits |= 1 << 7  # the interpreter misreads subnormals
    tensors[2] = bits.view(dtype).to(target.device)

    def body(j, i, e, w, c):
        return (e.float() * 1.5).to(e.dtype)

    (out,) = run(monkeypatch, body, graph, tensors, target.backend, ["edges"])
    assert_close(out, body(*tensors), rtol=0, atol=0, equal_nan=True)


@on(CPU, TRITON)
def test_half_precision_errs_at_most_twice_as_much_as_torch(monkeypatch, target):
    graph, tensors, _ = case(torch.bfloat16, usable(target).device)
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    ours, torchs, truth = (
        derivatives(run(monkeypatch, mlp, graph, given, backend, ["sum"]), given)
        for given, backend in (
            (tensors, target.backend),
            (tensors, "reference"),
            (exact, "reference"),
        )
    )
    for own, theirs, true in zip(ours, torchs, truth, strict=True):
        assert own.dtype == torch.bfloat16
        assert (own - true).abs().max() <= 2 * (theirs - true).abs().max()


@pytest.mark.parametrize("rows", [2, 32])
def test_the_thread_count_changes_no_bit(monkeypatch, set_threads, rows):
    """Products pay for staging the sources' rows, here in one round or in several."""
    chunking = cpu.CHUNKING._replace(least_chunks=rows, most_bytes=0)
    monkeypatch.setattr(cpu, "CHUNKING", chunking)
    monkeypatch.setattr(cpu, "_ROUND_CHUNKS", 1)
    (graph, tensors, _), found = case(torch.float32), []
    for threads in (1, 3):
        set_threads(threads)
        with dm.set_tile_bytes(1):
            outs = run(monkeypatch, mlp, graph, tensors, "cpu", ["sum"], (0.3, "message"))
            found.append(derivatives(outs, tensors))
    assert_close(*found, rtol=0, atol=0)
    outs = run(monkeypatch, mlp, graph, tensors, "reference", ["sum"], (0.3, "message"))
    assert_close(found[0], derivatives(outs, tensors), rtol=1e-4, atol=1e-3)


def test_an_index_outside_its_table_raises(monkeypatch):
    def body(j, i, e, w, c):
        return F.embedding((e[:, 0] > 9).long() * 3, w[:3])

    graph, tensors, _ = case()
    tensors[2].data[-1] = 10
    with pytest.raises(IndexError, match="out of range"):
        run(monkeypatch, body, graph, tensors, "cpu", ["sum"])
