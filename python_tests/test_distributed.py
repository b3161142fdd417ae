"""Two ranks on gloo against one process."""

import copy
import json
import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch_geometric.nn as pyg

import dropmessage_kernels as dm
from dropmessage_kernels.cli import main
from dropmessage_kernels.distributed import Shard, balanced_bounds

from .cases import MODES, REDUCTIONS
from .train import test_edge_features as payments

NODES = 40


def torchrun(*arguments, cwd):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*launcher, "--nproc-per-node=2", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=180)


def compare(shard, whole, split, x):
    """Outputs, and gradients of x, on this rank's rows."""
    rows, results = slice(shard.nodes.start, shard.nodes.stop), []
    for op, leaf in ((whole, x.clone()), (split, x[rows].clone())):
        out = op(leaf.requires_grad_())
        out.square().sum().backward()
        results.append([out, leaf.grad])
    torch.testing.assert_close(results[1], [result[rows] for result in results[0]])


def check_ops(edge_index, weight, x, **where):
    shard = Shard(edge_index, NODES, edge_weight=weight, **where)
    graph, rates = dm.Graph(edge_index, NODES, edge_weight=weight), torch.rand(NODES)
    needed = edge_index[0, shard.edges].tolist()
    assert sorted(shard.sources.tolist()) == sorted({*shard.nodes, *needed})
    for mode, reduce in zip(MODES, REDUCTIONS, strict=True):
        keep = [dm.message_mask(g, 9, 0.5, seed=1, mode=mode) for g in (graph, shard.graph)]
        assert keep[1].equal(keep[0][shard.edges])
        o = {"seed": 1, "mode": mode, "reduce": reduce}
        compare(
            shard,
            lambda x, o=o: dm.drop_message(x, graph, p=rates, **o),
            lambda x, o=o: dm.distributed.drop_message(x, shard, p=rates[shard.sources], **o),
            x,
        )
    compare(
        shard,
        lambda x: dm.drop_attention(x[:, None], graph, x[:, :1], x[:, 1:2], seed=1),
        lambda x: dm.distributed.drop_attention(x[:, None], shard, x[:, :1], x[:, 1:2], seed=1),
        x,
    )


def check_layer(layer, edge_index, x):
    shard, split = Shard(edge_index, NODES), copy.deepcopy(layer.double())
    compare(shard, lambda x: layer(x, edge_index, seed=2), lambda x: split(x, shard, seed=2), x)
    for own, whole in zip(split.parameters(), layer.parameters(), strict=True):
        dist.all_reduce(own.grad)
        torch.testing.assert_close(own.grad, whole.grad)


def check_converted(stock, edge_index, x, *edge_features):
    layer, shard = dm.convert(stock.double(), 0.4, verbose=False), Shard(edge_index, NODES)
    split, own = copy.deepcopy(layer), [e[shard.edges] for e in edge_features]

    def seeded(model, *inputs):
        torch.manual_seed(3)
        return model(*inputs)

    whole = lambda x: seeded(layer, x, edge_index, *edge_features)  # noqa: E731
    compare(shard, whole, lambda x: seeded(split, x, shard, *own), x)
    for part, parameter in zip(split.parameters(), layer.parameters(), strict=True):
        dist.all_reduce(part.grad)
        torch.testing.assert_close(part.grad, parameter.grad)


def check_any_layer(edge_index, x):
    e, shard = torch.randn(edge_index.shape[1], 6, dtype=float), Shard(edge_index, NODES)
    for size in (None, 512):
        with dm.set_tile_bytes(size):
            check_converted(pyg.GATv2Conv(6, 4, heads=2), edge_index, x)
            check_converted(pyg.GATv2Conv(6, 4, heads=2, edge_dim=6), edge_index, x, e)
            check_converted(pyg.GINEConv(torch.nn.Linear(6, 4)), edge_index, x, e)
            check_converted(pyg.EdgeConv(torch.nn.Linear(12, 4)), edge_index, x)
            compare(
                shard,
                lambda x: dm.map_messages(torch.mul, edge_index, source=x, target=x, seed=1),
                lambda x: dm.map_messages(torch.mul, shard, source=x, target=x, seed=1),
                x,
            )
    with pytest.raises(NotImplementedError, match="on the sources' indices"):
        dm.convert(pyg.LGConv(), verbose=False)(x[shard.nodes.start : shard.nodes.stop], shard)


def on_each_rank():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    edge_index = torch.randint(NODES - 2, (2, 90))
    weight, x = torch.randn(90, dtype=float), torch.randn(NODES, 6, dtype=float)
    check_ops(edge_index, weight, x)
    check_ops(edge_index, weight, x, bounds=[0, 0, NODES])
    drop = {"message_dropout": 0.4}
    for layer in (
        dm.nn.GCNConv(6, 4, aggregate_first=True, **drop),
        dm.nn.GATConv(6, 4, heads=2, **drop),
        dm.nn.InputGATConv(6, 4, heads=2, **drop),
        dm.nn.APPNP(3, 0.1, **drop),
        dm.nn.DAGNN(6, 2, **drop),
        dm.nn.SAGEConv(6, 4, **drop),
    ):
        check_layer(layer, edge_index, x)
    edge_index[0, 5::20] = edge_index[1, 5::20]
    check_any_layer(edge_index, x)

    torch.manual_seed(dist.get_rank())  # drawn seeds must agree all the same
    shard, outs = Shard(torch.tensor([[0, 0], [0, 1]]), 2), [torch.empty(1, 64) for _ in range(2)]
    dist.all_gather(outs, dm.distributed.drop_message(torch.ones(1, 64), shard, mode="feature"))
    assert torch.equal(*outs)
    dist.destroy_process_group()


def test_two_ranks_equal_one_process(pytestconfig):
    job = torchrun("-m", __name__, cwd=pytestconfig.rootpath)
    assert job.returncode == 0, job.stderr


def test_bounds_balance_the_edges():
    degree = torch.randint(50, (1000,))
    bounds = balanced_bounds(degree, 4)
    parts = torch.stack([part.sum() for part in degree.tensor_split(bounds[1:-1])])
    assert (parts - degree.sum() / 4).abs().max() <= 50


def train_arguments(data, model="residual"):
    # With weight decay, Adam blows up the rounding noise in a bias that a batch norm cancels.
    options = f"--model {model} --epochs 15 --dtype float64 --hidden 8 --p 0.3 --weight-decay 0"
    return ["train", *data, *options.split()]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["residual", "gcn"])
def test_training_under_torchrun_equals_one_process(pytestconfig, arrays, tmp_path, model):
    one, two = tmp_path / "one", tmp_path / "two"
    data = ["--dataset", str(arrays)]
    if model == "residual":
        payments.NODES.to_parquet(nodes := tmp_path / "nodes.parquet")
        payments.PAID.to_parquet(edges := tmp_path / "edges.parquet")
        data = f"--nodes {nodes} --edges {edges} --label y --edge-features amount way".split()
    assert main([*train_arguments(data, model), "--out", str(one)]) == 0
    job = torchrun(
        "-m",
        "--",
        "dropmessage_kernels",
        *train_arguments(data, model),
        "--out",
        two,
        cwd=pytestconfig.rootpath,
    )
    assert job.returncode == 0, job.stderr
    scores = [json.loads((out / "results.json").read_text())["test_mean"] for out in (one, two)]
    assert scores[0] == scores[1]
    states = [torch.load(out / "model.pt")["state_dict"] for out in (one, two)]
    for name in filter(lambda name: not name.endswith("tracked"), states[0]):
        torch.testing.assert_close(states[0][name], states[1][name])
    losses = [pd.read_csv(out / "importance.csv").set_index("column").loss for out in (one, two)]
    assert losses[1]["(the edges)"] == pytest.approx(losses[0]["(the edges)"])


DYING_RANK = """
import os, sys
from dropmessage_kernels import cli, distributed
if os.environ["RANK"] == "1":
    distributed._Return.apply = lambda *_: os._exit(0)  # so the launcher sees no failure
sys.exit(cli.main())
"""


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_with_an_error(pytestconfig, arrays, tmp_path):
    script = ["--no-python", "--", sys.executable, "-c", DYING_RANK]
    words = train_arguments(["--dataset", arrays])
    job = torchrun(*script, *words, "--out", tmp_path, cwd=pytestconfig.rootpath)
    assert job.returncode != 0
    assert "Connection" in job.stderr


@pytest.mark.slow
def test_the_minibatch_example(pytestconfig):
    job = torchrun("-m", "examples.minibatch_ddp", "--epochs", 2, cwd=pytestconfig.rootpath)
    assert job.returncode == 0, job.stderr
    assert float(job.stdout.split()[-1]) > 0.3  # of 8 classes


@pytest.mark.parametrize("bounds", [[0, 5], [0, 2, 3]])
def test_bad_bounds(monkeypatch, bounds):
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    with pytest.raises(ValueError, match="bounds must rise from 0 to 5 in 2 steps"):
        Shard(torch.zeros(2, 1, dtype=int), 5, bounds=bounds)


if __name__ == "__main__":
    on_each_rank()
