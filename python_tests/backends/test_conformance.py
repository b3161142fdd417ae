"""Every build of the kernels against known masks and a materialised float64 computation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels import mask

from .. import oracle
from ..cases import DTYPES, REDUCTIONS, assert_matches, random_case

VECTORS = json.loads((Path(__file__).parents[1] / "mask_vectors.json").read_text())
WIDTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 31, 33, 40, 48, 56, 64, 65, 80, 96, 100, 112, 128, 129)
WIDE = (255, 256, 257, 500, 1433)
HEADS = ((2, 1), (8, 8), (3, 7), (4, 16), (19, 3), (2, 40), (3, 100), (300, 1), (2, 300), (5, 12))
SHAPES = [(width,) for width in WIDTHS + WIDE] + list(HEADS)


def numbered(shapes, first):
    return [pytest.param(first + i, shape, id=str(shape)) for i, shape in enumerate(shapes)]


def test_splitmix():
    seed, outputs = VECTORS["splitmix64"].values()
    assert oracle.splitmix(np.uint64(seed), np.arange(3, dtype=np.uint64)).tolist() == outputs
    result = mask.splitmix(torch.tensor(seed), torch.arange(3))
    assert [word % 2**64 for word in result.tolist()] == outputs


@pytest.mark.parametrize("vector", VECTORS["masks"])
def test_known_masks(build, vector):
    """Two sources send under the same id, at the threshold of a draw and at the next one."""
    ids, seed, step = torch.tensor([vector["id"]] * 2), vector["seed"], vector["step"]
    graph = dm.Graph(torch.arange(2).expand(2, -1), edge_id=ids).to(build.device)
    x = torch.ones(2, 19, dtype=float, device=build.device)
    for mode, draws in (
        ("message", vector["draws"]),
        ("edge", [vector["draw_of_a_whole_row"]] * 19),
    ):
        assert oracle.draws(ids, range(19), seed, step, mode == "message").tolist() == [draws] * 2
        thresholds = torch.tensor([draws[5], draws[5] + 1], dtype=float, device=build.device)
        keep = torch.tensor(draws, device=build.device) >= thresholds[:, None]
        options = {"p": thresholds / 65536, "seed": seed, "step": step, "mode": mode}
        assert torch.equal(dm.message_mask(graph, 19, **options), keep)
        out = dm.drop_message(x, graph, backend=build.backend, **options)
        scale = torch.full_like(thresholds, 65536) / (65536 - thresholds)
        assert torch.equal(out, keep * scale[:, None])


def test_the_lowest_and_highest_words_at_the_rates_0_and_1(build):
    """Under the seed 0, the first id has b = 0, and the second b = 2^32 - 1."""
    ids = torch.tensor([7018387773313254028, 191278713577885857])
    assert oracle.words(ids, [], 0, 0)[1].flatten().tolist() == [0, 2**32 - 1]
    graph = dm.Graph(torch.arange(2).expand(2, -1), edge_id=ids).to(build.device)
    x, p = torch.ones(2, 3, device=build.device), torch.tensor([0.0, 1.0], device=build.device)
    out = dm.drop_message(x, graph, p=p, seed=0, mode="edge", backend=build.backend)
    assert out.tolist() == [[1] * 3, [0] * 3]


def check_drop_message(build, number, shape, reduce):
    case = random_case(number, shape, build)
    graph, factors = case.graph(build.device), case.factors()
    inputs = [case.features(case.size[0])]
    if number % 3 or len(shape) == 2:
        heads = shape[:1] if len(shape) == 2 and number % 4 else ()
        inputs.append(torch.randn(case.edges, *heads).to(DTYPES[number % 5 % 4]))
    if reduce in ("max", "min"):  # exact products, so that rounding cannot change who wins
        case.constant = None if case.constant is None else (case.constant * 2).round()
        inputs = [(tensor * 4).round() / 4 for tensor in inputs]
        case.p = (case.p * 2).round() / 2 if torch.is_tensor(case.p) else 0.5 * (case.p > 0)
        graph, factors = case.graph(build.device), case.factors()
    if case.constant is not None:
        factors = factors * case.constant[:, None]

    def fused(x, weight=None):
        p = case.rate(build.device)
        return dm.drop_message(
            x, graph, weight, p, reduce=reduce, backend=build.backend, **case.mask
        )

    def materialised(x, weight=None):
        return oracle.aggregate(x, case.edge_index, case.size[1], factors, weight, reduce)

    assert_matches(fused, materialised, inputs, case.features(case.size[1]), build.device)


@pytest.mark.parametrize(("number", "shape"), numbered(SHAPES, 0))
def test_sum_and_mean(build, number, shape):
    check_drop_message(build, number, shape, "mean" if number % 5 < 2 else "sum")


@pytest.mark.parametrize(("number", "shape"), numbered(SHAPES[::3], 100))
def test_max_and_min(build, number, shape):
    check_drop_message(build, number, shape, "max" if number % 2 else "min")


@pytest.mark.parametrize(("number", "shape"), numbered([*HEADS, (1, 7), (1, 128), (1, 600)], 200))
def test_attention(build, number, shape):
    case = random_case(number, shape, build)
    graph, factors, slope = case.graph(build.device), case.factors(), (0.2, 0.0, 1.5)[number % 3]
    real = torch.promote_types(case.dtype, torch.float32)
    scores = [3 * torch.randn(nodes, shape[0], dtype=real) for nodes in case.size]

    def fused(x, src, dst):
        options = {"negative_slope": slope, "backend": build.backend, **case.mask}
        return dm.drop_attention(x, graph, src, dst, case.rate(build.device), **options)

    def materialised(x, src, dst):
        alpha = oracle.attention_weights(case.edge_index, src, dst, slope)
        return oracle.aggregate(x, case.edge_index, case.size[1], factors, alpha)

    # A score's gradient cancels against grad . out, so it carries the rounding of that sum's terms.
    inputs, grad = [case.features(case.size[0]), *scores], case.features(case.size[1])
    terms = grad * materialised(*(tensor.double() for tensor in inputs))
    slack = 4 * torch.finfo(case.dtype).eps * terms.norm(dim=2).max().item()
    assert_matches(fused, materialised, inputs, grad, build.device, slack)


@pytest.mark.parametrize(("number", "shape"), numbered([(), (7,), (64,), (3, 5), (300,)], 300))
@pytest.mark.parametrize("reduce", [*REDUCTIONS, "rows"])
def test_scatter_and_rows(target, number, shape, reduce):
    case = random_case(number, shape, target)
    case.ids.pop("source_id", None)
    if reduce in ("max", "min"):
        case.p = (case.p * 2).round() / 2 if torch.is_tensor(case.p) else 0.5
    factors = case.factors().view(case.edges, *shape)
    source, index = case.edge_index.to(target.device)
    options = {name: ids.to(target.device) for name, ids in case.ids.items()}
    options |= {"source": source, "backend": target.backend, **case.mask}

    def fused(messages):
        p = case.rate(target.device)
        if reduce == "rows":
            return dm.drop_rows(messages, p, **options)
        return dm.drop_scatter(messages, index, case.size[1], p, reduce=reduce, **options)

    def materialised(messages):
        if reduce == "rows":
            return messages * factors
        return oracle.reduce_rows(messages * factors, index.cpu().long(), case.size[1], reduce)

    grad = case.features(case.edges if reduce == "rows" else case.size[1])
    assert_matches(fused, materialised, [case.features(case.edges)], grad, target.device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_start_off_alignment(build, dtype):
    edge_index = torch.randint(9, (2, 30), device=build.device)
    x = torch.randn(9 * 16 + 1, device=build.device).to(dtype)[1:].view(9, 16)
    assert x.data_ptr() % 16
    out, aligned = (
        dm.drop_message(rows, edge_index, seed=1, backend=build.backend) for rows in (x, x.clone())
    )
    assert torch.equal(out, aligned)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_as_in_torch(build, dtype):
    if build.interpreted and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter misreads subnormal bfloat16")
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(64, -1).to(build.device)
    loops = torch.arange(64, device=build.device).expand(2, -1)
    for factor in (1.0, 1.5, 0.37):
        weight = torch.full((64,), factor, device=build.device)
        out = dm.drop_message(x, loops, weight, p=0.0, backend=build.backend)
        expected = (x.float() * weight[:, None]).to(dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_parity_with_torch_scatter(device, reduce):
    torch_scatter = pytest.importorskip("torch_scatter")
    edge_index = torch.randint(200, (2, 900))
    scale = dm.message_mask(edge_index, 40, 0.5, seed=3) * 2.0

    def fused(x, weight):
        return dm.drop_message(x, edge_index.to(device), weight, 0.5, reduce=reduce, seed=3)

    def unfused(x, weight):
        messages = x[edge_index[0]] * weight[:, None] * scale
        return torch_scatter.scatter(messages, edge_index[1], 0, dim_size=210, reduce=reduce)

    inputs = [torch.randn(210, 40, dtype=float), torch.randn(900, dtype=float)]
    assert_matches(fused, unfused, inputs, torch.randn(210, 40, dtype=float), device)
