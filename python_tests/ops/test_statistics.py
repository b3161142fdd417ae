"""The mask as a source of randomness. Seeds are fixed, and bounds are five standard errors."""

import pytest
import torch

import dropmessage_kernels as dm

from .. import oracle

EDGES, HEADS, WIDTH = 20_000, 2, 16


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


def deviations(keep, p):
    """Statistics of one call's mask, each in standard errors from that of independent draws."""
    z = (keep.flatten(1).float() - (1 - p)) / (p * (1 - p)) ** 0.5
    rows, columns = z.shape

    def of_mean(values):
        return values.double().sum() / values.numel() ** 0.5

    def of_spread(dim):
        return of_mean(z.sum(dim).square() / z.shape[dim] - 1) / 2**0.5

    first, second = torch.triu_indices(columns, columns, 1)
    pairs = z[:, first] * z[:, second]
    by_edge = z[0::2] * z[1::2]
    found = {
        "rate": of_mean(z),
        "sums of rows": of_spread(1),
        "sums of columns": of_spread(0),
        "pairs of columns": pairs.sum(0) / rows**0.5,
        "triples of columns": (pairs.T @ z)[second[:, None] < torch.arange(columns)] / rows**0.5,
        "fours of columns": (pairs.T @ pairs)[second[:, None] < first] / rows**0.5,
        "rectangles": of_mean(by_edge[:, 0::2] * by_edge[:, 1::2]),
    }
    return {name: float(value.abs().max()) for name, value in found.items()}


@pytest.mark.parametrize(("p", "seed"), [(0.3, 0), (0.5, 1), (0.7, 2**63)])
def test_one_call_looks_like_independent_draws(p, seed):
    found = deviations(kept(p, seed=seed), p)
    assert max(found.values()) < 5, found


def test_those_statistics_expose_a_mask_without_its_multiplier():
    _, b, r = oracle.words(torch.arange(EDGES), range(HEADS * WIDTH), seed=0, step=0)
    found = deviations(torch.from_numpy(r + b >= 0.3 * 2**32), 0.3)
    passed = {name for name, deviation in found.items() if deviation < 10}
    assert passed == {"rate", "sums of columns"}, found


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
