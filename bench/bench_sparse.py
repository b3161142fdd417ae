"""Features that are mostly zero, against the same features as a dense matrix."""

from typing import Any

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels.train.data.datasets import load_dataset
from dropmessage_kernels.train.data.record import NodeData
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.generated import communities
from dropmessage_kernels.train.model import build_model
from dropmessage_kernels.train.tasks import NodeTask

from .bench_cpu import _cpu_only  # noqa: F401
from .bench_op import Load
from .contenders import P
from .race import Race, Step, machine


@pytest.fixture(scope="module")
def cora(pytestconfig: pytest.Config) -> NodeData:
    folder, shrink = pytestconfig.getoption("data_dir"), pytestconfig.getoption("shrink")
    if folder and shrink == 1 and (folder / "Cora").exists():
        data = load_dataset("cora", folder)
        assert isinstance(data, NodeData)
        return data
    nodes = max(2708 // shrink, 100)
    edge_index, x, y = communities(nodes, 2 * nodes, 1433, 7)
    words = (torch.rand_like(x) < 0.013) / 18
    return NodeData("generated like cora", "cora", edge_index, words, y)


@pytest.mark.parametrize("threads", [1, None], ids=["one thread", "all threads"])
@pytest.mark.parametrize("model", ["gcn", "gat", "appnp"])
def bench_epoch(race: Race, cora: NodeData, model: str, threads: int | None) -> None:
    """The trainer's own model and rate: forward, loss, backward and Adam."""
    settings, every = settings_for("cora", model=model), torch.get_num_threads()
    machine(race.device)  # which is described with all its threads
    torch.set_num_threads(threads or every)
    task = NodeTask(cora, settings, seed=0)
    network = build_model(cora.x.shape[1], task.outputs, settings, task.rate)
    optimiser = torch.optim.Adam(network.parameters(), settings.lr, fused=True)
    inputs, outs = {"sparse": task.x, "dense": task.x.dense}, []
    for x in inputs.values():
        torch.manual_seed(0)
        outs.append(network(x, task.graph))
    torch.testing.assert_close(outs[0], outs[1], rtol=1e-4, atol=1e-4)

    def on(x: object) -> Step:
        def step() -> None:
            task.x = x
            optimiser.zero_grad()
            next(task.losses(network)).backward()
            optimiser.step()

        return step

    repeats = 30 if model == "gcn" else 3  # the first one finds the cache cold
    facts: dict[str, Any] = {"graph": cora.name, "model": model, "threads": threads or every}
    race({name: on(x) for name, x in inputs.items()}, repeats=repeats, **facts)


@pytest.mark.parametrize("density", [0.002, 0.02, 0.1])
def bench_sparse(race: Race, load: Load, density: float) -> None:
    """The forward pass. Both write a dense result."""
    work = load("flickr")
    x = work.features(500)
    x *= torch.rand_like(x) < density
    steps = {
        name: lambda x=features: dm.drop_message(x, work.graph, p=P, seed=0)
        for name, features in (("sparse", x.to_sparse_csr()), ("dense", x))
    }
    torch.testing.assert_close(steps["sparse"](), steps["dense"](), rtol=1e-4, atol=1e-4)
    race(dict(steps), width=500, density=density, **work.facts)
