"""A sparse x gets the dense one's mask, in the op and in the trainer's first layers."""

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels.train.config import PAPER_MODELS
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.model import build_model, sparse

from .. import oracle
from ..backends.test_cpu_kernels import backend  # noqa: F401
from ..cases import assert_matches, random_case
from ..conftest import Target

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = (torch.sparse_csr, torch.sparse_coo, torch.sparse_csc)


def mostly_zero(rows, width, density=0.1, dtype=torch.float32):
    return (torch.randn(rows, width) * (torch.rand(rows, width) < density)).to(dtype)


@pytest.mark.parametrize("number", range(7))
def test_values_and_gradients(backend, number):  # noqa: F811
    width, density = ((150, 0.1), (1100, 0.01), (37, 0.03), (1500, 0.9))[number % 4]
    case = random_case(number, (width,), Target(backend, "cpu"))
    reduce = ("sum", "mean")[number % 2]
    place = (torch.rand(case.size[0], width) < density).nonzero().t()
    shape, factors = (case.size[0], width), case.factors()

    def fused(value, weight):
        x = torch.sparse_coo_tensor(place, value, shape, is_coalesced=True)
        options = {"reduce": reduce, "backend": backend, **case.mask}
        return dm.drop_message(x, case.graph("cpu"), weight, case.p, **options)

    def materialised(value, weight):
        x = value.new_zeros(shape).index_put(tuple(place), value)
        weight = weight if case.constant is None else weight * case.constant
        return oracle.aggregate(x, case.edge_index, case.size[1], factors, weight, reduce)

    inputs = [torch.randn(place.shape[1]).to(case.dtype), torch.randn(case.edges)]
    inputs[1] = inputs[1].to(torch.promote_types(case.dtype, torch.float32))
    assert_matches(fused, materialised, inputs, case.features(case.size[1]), "cpu")


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_passes_its_gradient_on(layout, name):
    x, edge_index = mostly_zero(9, 40).requires_grad_(), torch.randint(9, (2, 50))
    outs = [
        dm.drop_message(features, edge_index, p=0.4, seed=3, backend=name)
        for features in (x.to_sparse(layout=layout), x)
    ]
    torch.testing.assert_close(*outs)
    gradients = [
        torch.autograd.grad(out.square().sum(), x)[0].to_dense() * (x != 0) for out in outs
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("learned", [False, True])
def test_repeated_and_unsorted_entries_add_up(learned):
    value, edge_index = torch.randn(60, requires_grad=learned), torch.randint(5, (2, 30))
    x = torch.sparse_coo_tensor(torch.randint(5, (2, 60)), value, (5, 5))
    outs = [dm.drop_message(features, edge_index, seed=1) for features in (x, x.to_dense())]
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize(("nodes", "width", "edges"), [(0, 3, 0), (4, 0, 5), (4, 3, 0), (4, 3, 5)])
def test_without_a_non_zero(nodes, width, edges):
    x, edge_index = torch.zeros(nodes, width), torch.randint(4, (2, edges))
    assert torch.equal(dm.drop_message(x.to_sparse(), edge_index), x)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_second_derivatives(layout, name):
    x, edge_index = mostly_zero(5, 12, 0.3, torch.float64), torch.randint(5, (2, 14))
    inputs, results = (x.requires_grad_(), torch.randn(14).double().requires_grad_()), []
    for features in (x.to_sparse(layout=layout), x):
        out = dm.drop_message(
            features, edge_index, inputs[1], 0.3, reduce="mean", seed=1, backend=name
        )
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        penalty = (first[0] * (x != 0)).square().sum() + first[1].square().sum()
        second = torch.autograd.grad(penalty, inputs)
        results.append((second[0] * (x != 0), second[1]))
    torch.testing.assert_close(*results)


def test_layers_that_send_their_input():
    x, edge_index = mostly_zero(9, 40), torch.randint(9, (2, 50))
    for layer in (
        dm.nn.GCNConv(40, 3, aggregate_first=True, message_dropout=0.3),
        dm.nn.APPNP(2, 0.1, message_dropout=0.3),
        dm.nn.GINConv(torch.nn.Identity(), message_dropout=0.3),
    ):
        outs = [layer(features, edge_index, seed=1) for features in (x.to_sparse(), x)]
        torch.testing.assert_close(*outs)


def test_the_thread_count_changes_no_bit(set_threads):
    x, edge_index, outs = mostly_zero(500, 90).to_sparse_csr(), torch.randint(500, (2, 9000)), []
    for threads in (1, 3):
        set_threads(threads)
        outs.append(dm.drop_message(x, edge_index, seed=1))
    assert torch.equal(*outs)


def csr(ptr, column):
    return torch.sparse_csr_tensor(ptr, column, [1.0] * len(column), (2, 3), check_invariants=False)


def coo(row, column):
    return torch.sparse_coo_tensor([[row], [column]], [1.0], (2, 3), check_invariants=False)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: csr([0, 1, 2], [0, 3]), {}, IndexError, "the column 3, but only 3"),
        (lambda: csr(*torch.tensor([[0, 1, 3], [0, 1, 7]]).int()), {}, IndexError, "column 7"),
        (lambda: csr([0, 1, 2], [0, 2**32]), {}, IndexError, "the column 4294967296"),
        (lambda: csr([0, 3, 2], [0, 1]), {}, ValueError, "compressed indices"),
        (lambda: csr([0, 2], [0, 1]), {}, ValueError, "compressed indices"),
        (lambda: coo(-1, 0), {}, IndexError, "the row -1"),
        (lambda: coo(0, 0), {"reduce": "max"}, NotImplementedError, "pass x.to_dense"),
        (lambda: coo(0, 0).long(), {}, TypeError, "float"),
        (lambda: torch.ones(2, 3).to_sparse(1), {}, ValueError, "sparse in both dimensions"),
        (lambda: torch.ones(2, 2).to_sparse_bsr(1), {}, TypeError, "COO, CSR or CSC"),
    ],
)
def test_refusals(make, options, error, message, name):
    with pytest.raises(error, match=message):
        dm.drop_message(make(), torch.tensor([[0], [1]]), backend=name, **options)


def test_a_back_end_without_the_kernel_says_so():
    with pytest.raises(NotImplementedError, match="only the cpu back end"):
        dm.drop_message(coo(0, 0), torch.tensor([[0], [1]]), backend="triton")


def assert_same_on_sparse_features(x, graph, p=0.5, **chosen):
    network, results = build_model(x.shape[1], 3, settings_for("cora", **chosen), p), []
    listed = sparse.sparse_if_it_pays(x)
    assert isinstance(listed, sparse.SparseFeatures)
    for features in (x, listed):
        torch.manual_seed(1)
        out = network(features, graph)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", [*PAPER_MODELS, "sage"])
@pytest.mark.parametrize("drop", ["none", "edge", "node", "message"])
def test_the_trainers_models_give_what_they_do_on_dense_features(model, drop):
    graph = dm.Graph(torch.randint(30, (2, 90)), 30)
    assert_same_on_sparse_features(mostly_zero(30, 100, 0.03), graph, model=model, drop=drop)


@pytest.mark.parametrize("limit", [0.0, 1.0])
@pytest.mark.parametrize("model", ["gcn", "gat", "appnp"])
def test_sums_that_stay_sparse(backend, monkeypatch, set_threads, model, limit):  # noqa: F811
    """In several tasks, whose rows are then moved together."""
    monkeypatch.setattr(sparse, "MAX_SENT_DENSITY", limit)
    monkeypatch.setattr(sparse, "MAX_PRODUCT_DENSITY", limit)
    set_threads(2)
    x, graph = mostly_zero(200, 50, 0.03), dm.Graph(torch.randint(200, (2, 600)), 200)
    chosen = {"model": model, "backend": backend, "hidden": 4, "heads": 2, "hops": 2}
    assert_same_on_sparse_features(x, graph, torch.rand(200) * 0.7, **chosen)
