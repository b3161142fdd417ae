"""The mask as a source of randomness. Seeds are fixed, and bounds are five standard errors."""

import pytest
import torch

import dropmessage_kernels as dm

EDGES, HEADS, WIDTH = 4000, 4, 16


def kept(p=0.3, **options):
    """[EDGES, HEADS, WIDTH] from the kernels: 1 where an element was kept."""
    x, loops = torch.ones(EDGES, HEADS, WIDTH), torch.arange(EDGES).expand(2, -1)
    return dm.drop_message(x, loops, p=p, **options).sign().double()


@pytest.mark.parametrize("p", [0.001, 0.3, 0.5, 0.9, 0.999])
def test_keep_rate(p):
    keep = kept(p)
    assert keep.mean() == pytest.approx(1 - p, abs=5 * (p * (1 - p) / keep.numel()) ** 0.5)


def test_each_node_has_its_own_rate_and_stays_unbiased():
    p, edges = torch.tensor([0.0, 0.2, 0.7], dtype=float), torch.arange(3).repeat(2, 1000)
    out = dm.drop_message(torch.ones(3, 100, dtype=float), edges, p=p, reduce="mean").mean(dim=1)
    assert ((out - 1).abs() <= 5 * (p / (1 - p) / 100_000).sqrt()).all()


def test_every_pair_of_columns_and_heads_is_independent():
    correlation = kept().flatten(1).t().corrcoef().fill_diagonal_(0)
    assert correlation.abs().max() < 5 / EDGES**0.5


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (kept(seed=0)[1:], kept(seed=0)[:-1]),
        lambda: (kept(seed=0)[256:], kept(seed=0)[:-256]),
        lambda: (kept(seed=0, step=0), kept(seed=0, step=1)),
        lambda: (kept(seed=0), kept(seed=1)),
        lambda: (kept(seed=0), kept(seed=2**32)),
        lambda: (kept(), kept()),
    ],
    ids=["next edges", "distant edges", "steps", "seeds", "high seeds", "calls"],
)
def test_independence(pair):
    both = torch.stack(pair()).flatten(1)
    assert both.corrcoef()[0, 1].abs() < 5 / both.shape[1] ** 0.5


@pytest.mark.parametrize("mode", ["message", "feature", "edge", "node"])
def test_the_variances_of_theorem_2(mode):
    n, d, c, p, samples = 20, 4, 8, 0.25, 2000
    node = torch.arange(n).repeat(d // 2)
    ring = torch.stack([node, (node + torch.arange(len(node)) // n + 1) % n])
    ids = torch.arange(len(node)).repeat(2) if mode == "edge" else None
    graph, x = dm.Graph(torch.cat([ring, ring.flip(0)], 1), edge_id=ids), torch.ones(n, c)
    sums = [dm.drop_message(x, graph, p=p, mode=mode, seed=s).sum() for s in range(samples)]
    factor = {"message": c * d, "feature": c * d**2, "edge": 2 * c**2 * d, "node": c**2 * d**2}[
        mode
    ]
    variance = (torch.stack(sums) * (1 - p)).var()
    assert variance == pytest.approx(p * (1 - p) * n * factor, rel=5 * (2 / samples) ** 0.5)
