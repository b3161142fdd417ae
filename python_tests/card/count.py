"""Prints a GPU's peak memory and traffic by the stand-in's count: python -m python_tests.card

Each case is forward plus backward at width 128. It is counted with 1/32 of the nodes, the edges and
the tile, and scaled. Compiled stock's bytes are those of Inductor's schedule for the CPU.
"""

import copy
import warnings

import torch
from torch._inductor import config, metrics

import dropmessage_kernels as dm
from bench import bench_tiles
from bench.tables import from_dicts
from dropmessage_kernels.ops.tiles import GPU_TILE_BYTES

from . import ledger
from .eager import card

SCALE, DEGREE, EDGES, WIDTH = 32, 10, (250_000, 1_000_000), 128


def graph_of(edges):
    nodes = edges // SCALE // DEGREE
    return nodes, torch.randint(nodes, (2, edges // SCALE))


def count_layer(name, edges):
    (nodes, edge_index), stock = graph_of(edges), bench_tiles.LAYERS[name]()
    ours = dm.convert(copy.deepcopy(stock), bench_tiles.P, verbose=False)
    with card():
        x, edge_index, *others = bench_tiles.inputs_of(name, nodes, edge_index.to("cuda"))
        return [
            ledger.count(bench_tiles.step_of(layer.to("cuda"), [x, graph, *others]))
            for layer, graph in ((ours, dm.Graph(edge_index, nodes)), (stock, edge_index))
        ]


def count_pointwise(name, edges):
    nodes, edge_index = graph_of(edges)
    with card():
        ours, stock, step_of = bench_tiles.pointwise(name, nodes, edge_index.to("cuda"))
        counted = [ledger.count(step_of(function)) for function in (ours, stock)]
    _, stock, step_of = bench_tiles.pointwise(name, nodes, edge_index)
    torch.compiler.reset()
    metrics.reset()
    torch._logging.set_logs(inductor_metrics=True)  # or it does not count
    with config.patch(force_disable_caches=True):
        step_of(torch.compile(stock, dynamic=False))
    torch._logging.set_logs()
    return *counted, metrics.num_bytes_accessed


def row(name, edges, ours, stock, compiled=None):
    moved = [ours.moved, stock.moved, *([compiled] if compiled else [])]
    return {
        "message": name,
        "edges": f"{edges:,}",
        "peak MB: ours; stock": "; ".join(f"{SCALE * c.peak / 1e6:,.0f}" for c in (ours, stock)),
        "GB moved: ours; stock; compiled": "; ".join(f"{SCALE * m / 1e9:.1f}" for m in moved),
    }


def main():
    warnings.filterwarnings("ignore", ".*torch-scatter|dynamo_pgo")
    torch.manual_seed(0)
    bench_tiles.WIDTH = WIDTH
    with dm.set_tile_bytes(GPU_TILE_BYTES // SCALE):
        rows = [row(n, e, *count_pointwise(n, e)) for n in bench_tiles.POINTWISE for e in EDGES]
        rows += [row(n, e, *count_layer(n, e)) for n in bench_tiles.LAYERS for e in EDGES]
    print(from_dicts(rows))
